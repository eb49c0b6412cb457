"""Each step that a network takes, in each spelling, and the code that only resembles one."""

import math

import pytest
import torch
from fuse_checks import WIDTH, assert_same, build, conv, norm, signal
from fuse_oracle import Twins, unsettle
from test_fuse_lifecycle import needs_torchscript
from torch import nn
from torch.nn import functional as F

pytestmark = pytest.mark.usefixtures("no_tf32")

HALF = WIDTH // 2
ROOT = math.sqrt(2 / math.pi)


def per_channel(*shape):
    return nn.Parameter(torch.rand(shape) + 0.5)


def around(step, layer=None, *, last=True):
    """`step` between two convolutions. `m.step` is `layer`, and `side` an argument."""

    def forward(m, x, side=None):
        m_side = (m, m.first(x)) if side is None else (m, m.first(x), side)
        y = step(*m_side)
        return F.conv1d(y, m.last[:, : y.shape[-2]]) if last else y

    parameters = {
        "alpha": per_channel(1, WIDTH, 1),
        "beta": per_channel(WIDTH, 1),
        "flat": per_channel(WIDTH),
        "one": per_channel(1),
        "last": nn.Parameter(torch.randn(2, WIDTH, 2)),
    }
    return unsettle(build(forward, first=conv(), step=layer, **parameters))


def depthwise(*args, **options):
    return nn.Conv1d(WIDTH, WIDTH, *args, groups=WIDTH, **options)


def transposed(*args, **options):
    return nn.ConvTranspose1d(WIDTH, WIDTH, *args, **options)


LAYERS = {
    **{cls.__name__: cls for cls in (nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid, nn.PReLU)},
    "GELU by tanh": lambda: nn.GELU("tanh"),
    "ELU": lambda: nn.ELU(0.7, inplace=True),
    "PReLU of each channel": lambda: nn.PReLU(WIDTH),
    "GLU": lambda: nn.GLU(1),
    "Softmax": lambda: nn.Softmax(1),
    "LogSoftmax": lambda: nn.LogSoftmax(-2),
    "norm after an activation": lambda: nn.Sequential(nn.ReLU(), norm(), nn.Tanh()),
    "GroupNorm": lambda: nn.GroupNorm(2, WIDTH, eps=0.1),
    "bare GroupNorm": lambda: nn.GroupNorm(1, WIDTH, affine=False),
    "reflection": lambda: nn.ReflectionPad1d((3, 1)),
    "replication": lambda: nn.ReplicationPad1d((0, 4)),
    "circle": lambda: nn.CircularPad1d(2),
    "padding mode": lambda: conv(4, padding="same", padding_mode="reflect"),
    "stride": lambda: conv(4, 1, stride=3, bias=False),
    "stride and dilation": lambda: conv(stride=2),
    "stride beyond the kernel": lambda: conv(1, stride=2),
    "transposed": lambda: transposed(4, 2, 1),
    "transposed, with output padding": lambda: transposed(6, 3, 2, 1),
    "depthwise": lambda: depthwise(4, padding="same", dilation=3),
    "depthwise, with a stride": lambda: depthwise(5, 2, 1),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(transposed(3)),
}


def snake_by_reshaping(m, x):
    shape = x.shape
    x = x.reshape(shape[0], shape[1], -1)
    return (x + (m.alpha + 1e-9).reciprocal() * torch.sin(m.alpha * x).pow(2)).reshape(shape)


def snake_in_log_scale(m, x):
    alpha, beta = m.flat.unsqueeze(0).unsqueeze(-1).exp(), torch.exp(m.beta)
    return x + (1.0 / (beta + 0.25)) * torch.pow(torch.sin(x * alpha), 2)


def gate_by_chunks(m, x):
    value, gate = x.chunk(2, dim=1)
    return torch.tanh(value) * torch.sigmoid(gate)


def gate_by_a_tensor(m, x):
    half = torch.IntTensor([HALF])[0]
    x = x + torch.zeros_like(x)
    return x[:, :half, :].tanh() * x[:, half:, :].sigmoid()


def sums_pieces(m, x):
    total = 0.0
    for piece in torch.split(x, 2, 1):
        total += piece
    return total / 3


def adds_into_a_used_tensor(m, x):
    x += x.tanh()
    x *= 0.5
    return x.sub_(m.beta).sigmoid_()


def layer_norm_by_means(m, x):
    mean = x.mean(1, keepdim=True)
    variance = (x - mean).pow(2).mean(1, keepdim=True)
    return m.flat[:, None] * ((x - mean) / torch.sqrt(variance + 0.1)) + m.beta


def norm_over(axes, unbiased=False):
    def step(m, x):
        variance = torch.var(x, dim=axes, unbiased=unbiased, keepdim=True)
        return (x - torch.mean(x, dim=axes, keepdim=True)) * (variance + 1e-3).rsqrt()

    return step


def gelu_by_tanh(x, cubic=0.044715):
    return 0.5 * x * (1.0 + torch.tanh(ROOT * (x + cubic * torch.pow(x, 3.0))))


# A network takes all of each, but for the listed work on parameters alone.
SPELLINGS = {
    "functions": lambda m, x: F.gelu(F.silu(F.elu(F.tanh(x)), True), approximate="tanh"),
    "prelu": lambda m, x: F.prelu(x, m.flat),
    "swish": lambda m, x: x * torch.sigmoid(1.702 * x),
    "GELU by erf": lambda m, x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0))),
    "GELU by tanh": lambda m, x: gelu_by_tanh(x),
    "another cubic": lambda m, x: gelu_by_tanh(x, 0.3),
    "Snake by division": lambda m, x: x + torch.sin(m.alpha * x) ** 2 / m.alpha,
    "Snake by a square": lambda m, x: (1 / m.beta) * (x * m.alpha).sin().square() + x,
    "Snake by a product": lambda m, x: x + (s := torch.sin(m.one * x)) * s / m.one,
    "Snake with one alpha": lambda m, x: x + torch.sin(m.one * x) ** 2 / m.beta,
    "GLU by slices": lambda m, x: x[:, : x.size(1) // 2] * x[:, -HALF:].sigmoid(),
    "GLU by split": lambda m, x: (parts := x.split([HALF, HALF], 1))[0] * parts[-1].sigmoid(),
    "scalars": lambda m, x: 2 - (0.0 + x * 3 - 1) / 4 + -x,
    "scales and shifts": lambda m, x: m.beta - (m.alpha * x + m.one) / m.beta,
    "powers": lambda m, x: x**2 - x.pow(3),
    "constants": lambda m, x: x * torch.exp(-torch.zeros_like(x)) + torch.ones_like(x),
    "one channel as a mask": lambda m, x: x * x[:, :1].sigmoid(),
    "pad of all axes": lambda m, x: F.pad(x.tanh(), [2, 1, 0, 0, 0, 0]),
    "LayerNorm": lambda m, x: F.layer_norm(x.mT, (WIDTH,), m.flat, m.flat).transpose(1, 2),
    "LayerNorm by permute": lambda m, x: (
        F.layer_norm(x.permute(0, 2, 1), [WIDTH]).softmax(-1).mul(m.flat).permute(0, 2, 1)
    ),
    "Linear": lambda m, x: F.linear(x.mT, m.last.view(4, WIDTH), m.flat[:4]).mT,
    "sum of a stack": lambda m, x: torch.sum(torch.stack([x, x.tanh(), x, x * x]), dim=0),
    "mean of a stack": lambda m, x: torch.stack((x.relu(), x.tanh()), 0).mean(0),
    "clone": lambda m, x: x.clone().add_(x.tanh()) * x,
    "crop from the left": lambda m, x: (y := x[..., 1:-2].tanh()) + x[:, :, -y.size(2) :],
    "crop to a longer one": lambda m, x: x[..., -F.pad(x, (1, 1)).shape[-1] :].tanh(),
    "norm over channels": norm_over(1),
    "norm over positions": norm_over(-1),
    "norm over both": norm_over((1, 2)),
    **{
        step.__name__: step
        for step in (
            *(snake_by_reshaping, snake_in_log_scale, gate_by_chunks, gate_by_a_tensor),
            *(sums_pieces, adds_into_a_used_tensor, layer_norm_by_means),
        )
    },
}
ON_PARAMETERS = {
    "snake_in_log_scale": ["exp", "exp"],
    "scales and shifts": ["reciprocal"],
    "adds_into_a_used_tensor": ["neg"],
}


@pytest.mark.parametrize("name", [*LAYERS, *SPELLINGS])
def test_one_network_takes_it(name, device):
    layer = LAYERS[name]() if name in LAYERS else None
    twins = Twins(around(SPELLINGS.get(name, lambda m, x: m.step(x)), layer).to(device))
    for x in (signal(32), signal(7, batch=1)):
        twins.check(3 * x.to(device))
    on_parameters = ON_PARAMETERS.get(name, ["_normalize_weights"] * (name == "weight norm"))
    if name == "Linear" and device.type == "cuda":  # PyTorch keeps it without TF32.
        return
    assert twins.calls(x.to(device)) == (1, on_parameters), twins.report()
    assert_same(twins.stock.train(), twins.fused.train(), x.to(device))
    assert "layers in one call" in twins.report()


def overwrites_under_a_view(m, x):
    view = x[:, :HALF]
    x += x.tanh()
    return view


def overwrites_inside_a_snake(m, x):
    wave = torch.sin(m.alpha * x) ** 2 / m.alpha
    x.mul_(2)
    return x + wave


def changes_its_index(m, x):
    sizes = torch.IntTensor([2])
    half = sizes[0]
    sizes += 1
    return x[:, :half]


NEAR_MISSES = {
    "Snake by a cosine": lambda m, x: x + torch.cos(m.alpha * x) ** 2 / m.alpha,
    "Snake cubed": lambda m, x: x + torch.sin(m.alpha * x) ** 3 / m.alpha,
    "Snake times alpha": lambda m, x: x + torch.sin(m.alpha * x) ** 2 * m.alpha,
    "Snake twice as high": lambda m, x: x + 2 / m.alpha * torch.sin(m.alpha * x) ** 2,
    "Snake of another": lambda m, x: x + torch.sin(m.alpha * x.tanh()) ** 2 / m.alpha,
    "Snake along positions": lambda m, x: x + torch.sin(m.flat * x) ** 2 / m.flat,
    "Snake by a signal": lambda m, x: x + torch.sin(x * x) ** 2 / (x * x + 1),
    "Snake whose wave is used": lambda m, x: x + (s := torch.sin(m.alpha * x)) ** 2 / m.alpha + s,
    "GELU of another width": lambda m, x: x * 0.5 * (1.0 + torch.erf(x / 2)),
    "GELU of another height": lambda m, x: x * (1.0 + torch.erf(x / math.sqrt(2.0))),
    "unbiased norm": norm_over(1, unbiased=True),
    "norm over the batch": norm_over((0, 2)),
    "eps outside the root": lambda m, x: (
        (d := x - x.mean(1, True)) / (d.square().mean(1, True).sqrt() + 0.1)
    ),
    "two kinds of mean": lambda m, x: (
        (d := x - x.mean(2, True)) / (d.square().mean(1, True) + 0.1).sqrt()
    ),
    "LayerNorm over positions": lambda m, x: F.layer_norm(x, (WIDTH,), m.flat),
    "Linear over positions": lambda m, x: F.linear(x, m.last.view(4, WIDTH)),
    "LayerNorm over both": lambda m, x: F.layer_norm(x.mT, (WIDTH, WIDTH)).mT,
    "GroupNorm of positions": lambda m, x: F.group_norm(x.mT, 2, m.flat).mT,
    "PReLU of positions": lambda m, x: F.prelu(x.mT, m.flat).mT,
    "convolves the channels": lambda m, x: x.transpose(1, 2),
    "swaps the batch": lambda m, x: x.transpose(0, 2).tanh().transpose(0, 2),
    "pads the channels": lambda m, x: F.pad(x.mT[..., 1:], (1, 0), "reflect").mT,
    "pads and crops": lambda m, x: F.pad(x, (2, -1), "replicate"),
    "softmax over positions": lambda m, x: x.softmax(-1),
    "softmax with a type": lambda m, x: torch.softmax(x, 1, torch.float64).to(x.dtype),
    "GLU over positions": lambda m, x: F.glu(x),
    "chunks of positions": lambda m, x: x.chunk(2, -1)[1],
    "every other channel": lambda m, x: x[:, ::2],
    "scale of each position": lambda m, x: x * m.flat,
    "outer product": lambda m, x: x[:, :1] * x[..., :1],
    "division by a signal": lambda m, x: x / (x.sigmoid() + 1),
    "reciprocal": lambda m, x: 1 / (x.sigmoid() + 1),
    "floor division": lambda m, x: torch.div(x * 0 + 7, 2, rounding_mode="floor") * x,
    "scaled difference": lambda m, x: torch.sub(x, x.tanh(), alpha=3),
    "a constant of another shape": lambda m, x: x[:, :1] + torch.zeros_like(x),
    "a constant alone": lambda m, x: torch.ones_like(x) * 2,
    "stack summed over the batch": lambda m, x: torch.stack([x, x.tanh()]).sum(1),
    "stack along the channels": lambda m, x: torch.stack([x, x.tanh()], 1).sum(0),
    "stack of a transposed term": lambda m, x: torch.stack([x, x.mT]).sum(0),
    "stack that is used again": lambda m, x: (s := torch.stack([x, x.tanh()])).sum(0) * s[1],
    "crop to no length": lambda m, x: x[..., -x[..., 3:-3].size(2) :],
    "two groups": lambda m, x: F.conv1d(x, m.last.view(2, HALF, 4), groups=2),
    "two filters a channel": lambda m, x: F.conv1d(
        x[:, :2], m.last.view(4, 1, 6), None, 1, 2, 1, 2
    ),
    "transposed and dilated": lambda m, x: F.conv_transpose1d(x[:, :2], m.last, dilation=2),
    "transposed with gaps": lambda m, x: F.conv_transpose1d(x[:, :2], m.last, stride=3),
    "transposed and longer": lambda m, x: F.conv_transpose1d(x[:, :2], m.last, None, 2, 0, 1),
    **{
        step.__name__: step
        for step in (overwrites_under_a_view, overwrites_inside_a_snake, changes_its_index)
    },
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_miss(name):
    """The input is square, so that a step over the wrong axis would fit."""
    twins = Twins(around(NEAR_MISSES[name]))
    twins.check(3 * signal(WIDTH))
    assert "\n  first " in twins.report().partition("Not fused")[0]


SIDES = {
    "mask": lambda: torch.rand(2, 1, 9),
    "Boolean mask": lambda: torch.rand(2, 1, 9) > 0.5,
    "one mask for all": lambda: torch.rand(9),
    "condition": lambda: torch.randn(2, WIDTH, 1),
    "one value a sample": lambda: torch.randn(2, 1, 1),
    "one for the batch": lambda: torch.randn(1, WIDTH, 9),
    "scalar": lambda: torch.tensor(1.5),
    "transposed": lambda: torch.randn(2, 9, WIDTH).mT,
}


@pytest.mark.parametrize("name", SIDES)
def test_operands_that_broadcast(name, device):
    twins = Twins(around(lambda m, x, side: side * (x + side).tanh()).to(device))
    args = signal(9).to(device), SIDES[name]().to(device)
    twins.check(*args)
    assert twins.calls(*args) == (1, [])


@pytest.mark.parametrize(
    "side",
    [
        *(torch.randn(2, 9, WIDTH).mT, torch.randn(9, 2, WIDTH).permute(1, 2, 0)),
        *(torch.randn(3, 2, 1, 9), torch.randn(2, 1, 9).double(), torch.randn(2, WIDTH, 9)),
    ],
    ids=["transposed", "positions first", "four axes", "wider", "plain"],
)
@pytest.mark.parametrize("batch", [1, 2])
def test_a_result_has_its_operands_shape_type_and_layout(side, batch):
    def step(m, x, side):
        return side * x.tanh(), x.sigmoid() * side, F.layer_norm(x.mT, (WIDTH,)), x + 0.0, x * 1

    Twins(around(step, last=False)).check(signal(9, batch=batch), side)


def test_a_network_is_divided_around_what_it_cannot_take():
    twins = Twins(around(lambda m, x: m.step(F.gelu(x).softmax(2).tanh()), conv(stride=2)))
    twins.check(signal())
    assert twins.calls(signal()) == (2, ["softmax"])
    assert (
        "softmax runs separately, in PyTorch: it doesn't work over the channels" in twins.report()
    )


@pytest.mark.parametrize("name", [name for name in LAYERS if "stride" in name or "trans" in name])
@pytest.mark.parametrize("is_captured", [True, False])
def test_a_lone_convolution_is_a_network(name, is_captured, device):
    def as_written(m, x):
        m.calls = 1
        return m.layer.forward(x)

    layer = LAYERS[name]()
    twins = Twins((layer if is_captured else build(as_written, layer=layer)).to(device))
    x = signal(WIDTH, 20).mT.to(device)
    twins.check(x)
    assert twins.calls(x) == (1, [])
    assert "Latest call: 100.0%" in twins.report()


@pytest.mark.parametrize("name", [*LAYERS, "snake_by_reshaping", "scales and shifts"])
@pytest.mark.parametrize("last", [True, False])
def test_autocast_gives_stock_types(name, last, device):
    layer = LAYERS[name]() if name in LAYERS else None
    model = around(SPELLINGS.get(name, lambda m, x: m.step(x)), layer, last=last)
    twins, x = Twins(model.to(device)), signal().to(device)
    with torch.autocast(device.type, torch.bfloat16):
        twins.check(x)
        assert not last or twins.calls(x)[0] == 1


@pytest.mark.parametrize(
    ("owner", "name"),
    [(torch.Tensor, "__mul__"), (torch.Tensor, "__rtruediv__"), (torch, "group_norm")],
)
def test_a_patched_step_runs(owner, name, monkeypatch):
    twins = Twins(around(lambda m, x: F.group_norm(SPELLINGS["Snake by a square"](m, x), 2)))
    twins.check(signal())
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: original(*args).neg())
    twins.check(signal())


CHANGES = {
    "a scale along positions": lambda m: setattr(m, "beta", nn.Parameter(m.beta.data[:, 0])),
    "one slope": lambda m: setattr(m.step[0], "weight", nn.Parameter(m.one.data)),
    "gain": lambda m: m.step[1].parametrizations.weight.original0.data.mul_(2),
    "a second parametrization": lambda m: nn.utils.parametrize.register_parametrization(
        m.step[1], "weight", nn.Tanh()
    ),
    "a hook on weight norm": lambda m: (
        m.step[1].parametrizations.weight[0].register_forward_hook(lambda _, __, w: -w)
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_changes_are_seen(name):
    layers = nn.Sequential(nn.PReLU(WIDTH), LAYERS["weight norm"]())
    twins = Twins(around(lambda m, x: m.step(x * m.beta), layers))
    twins.check(signal(WIDTH))
    for model in (twins.stock, twins.fused, twins.exact):
        CHANGES[name](model)
    twins.check(signal(WIDTH))
    assert "conv1d" not in twins.calls(signal(WIDTH))[1]


@pytest.mark.parametrize(
    "step", [lambda m, x: x * 1, SPELLINGS["GELU by erf"], layer_norm_by_means], ids=range(3)
)
def test_the_caller_may_overwrite_what_stock_does_not_save(step):
    def forward(m, x):
        y = m.first(m.first(step(m, x))).tanh() + 0.0
        x.mul_(2)
        return y.clamp_(max=0.5)

    twins = Twins(build(forward, first=conv(), flat=per_channel(WIDTH), beta=per_channel(WIDTH, 1)))
    assert_same(twins.stock, twins.fused, signal())
    assert "in one call" in twins.report()


def test_a_stack_neither_broadcasts_nor_rounds_each_term():
    fused = Twins(around(lambda m, x: torch.stack([x, x[:, :1]]).sum(0))).fused
    with torch.no_grad(), pytest.raises(RuntimeError, match="stack expects"):
        fused(signal())
    twins = Twins(around(lambda m, x: torch.stack([x.tanh()] * 9).sum(0)).half())
    assert "stack" in twins.calls(signal().half())[1]


@pytest.mark.parametrize("is_channels_last", [False, True])
def test_a_stack_of_linear_layers_between_transposes(is_channels_last, device):
    def forward(m, x):
        x = m.norm(m.stem(x).mT).mT if is_channels_last else m.stem(x)
        for _ in range(2):
            branch = m.narrow(F.gelu(m.widen(m.norm(m.filter(x).transpose(1, 2)))))
            x = x + (m.flat * branch).transpose(1, 2)
        return x

    layers = {"stem": conv(1), "filter": depthwise(3, padding=1), "norm": nn.LayerNorm(WIDTH)}
    layers |= {"widen": nn.Linear(WIDTH, 16), "narrow": nn.Linear(16, WIDTH)}
    twins = Twins(unsettle(build(forward, flat=per_channel(WIDTH), **layers)).to(device))
    x = signal().to(device)
    twins.check(x)
    assert ("linear" in twins.calls(x)[1]) == (device.type == "cuda")  # Which has TF32 off.
    with torch.autocast(device.type, torch.bfloat16):
        twins.check(x)
    twins, x = Twins(twins.stock.bfloat16()), x.bfloat16()
    twins.check(x)
    assert twins.calls(x) == (1, [])


def gate(first, second, channels):
    total = first + second
    return torch.tanh(total[:, : channels[0], :]) * torch.sigmoid(total[:, channels[0] :, :])


def doubles(x):
    return 2 * x


def calls_a_helper(first, second, channels):
    return doubles(first)[:, : channels[0]]


@needs_torchscript
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("function", [gate, calls_a_helper])
def test_torchscript_functions(function, monkeypatch):
    scripted = torch.jit.script(function)
    monkeypatch.setitem(globals(), "doubles", torch.neg)  # The scripted one keeps the first.
    twins = Twins(around(lambda m, x: scripted(x, x.sigmoid(), torch.IntTensor([HALF]))))
    twins.check(signal())
    assert ("as written" in twins.report()) == (function is calls_a_helper)


@pytest.mark.parametrize("in_place", [False, True])
def test_dropout_draws_stock_masks(in_place, device):
    def step(m, x):
        y = F.dropout(m.step(F.dropout(x, 0.3, inplace=in_place)), 0.5)
        y += torch.rand_like(m.beta)
        return F.dropout(F.dropout(y.tanh(), 0.2)[..., 1:], 0.1)

    twins = Twins(around(step, conv(stride=2)).to(device))
    assert_same(twins.stock, twins.fused, signal().to(device))
    assert "dropout, conv(stride 2, dilation 2), dropout" in twins.report()


def test_a_parametrization_draws_in_its_turn():
    dropped = nn.utils.parametrize.register_parametrization(conv(), "weight", nn.Dropout())
    twins = Twins(around(lambda m, x: m.step(F.dropout(x)), dropped))
    assert_same(twins.stock.train(), twins.fused.train(), signal())
