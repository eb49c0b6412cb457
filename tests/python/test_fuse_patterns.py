"""What fuse recognises. Each case also says which steps are left to stock PyTorch."""

import networks
import pytest
import torch
from fuse_checks import (
    WIDTH,
    assert_same,
    assert_same_in_both_modes,
    build,
    conv,
    norm,
    signal,
    stock_steps,
    twins,
)
from fuse_models import (
    Bottleneck,
    CausalBlock,
    GlobalsNetwork,
    PairNetwork,
    ProfileNetwork,
    Unit,
    VocoderBlock,
    old_weight_norm,
)
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")

MODELS = {
    "two stages": (Unit, {}),
    "tuples and NumPy integers": (PairNetwork, {}),
    "global arrays": (GlobalsNetwork, {"pad": 1}),
    "bottleneck": (Bottleneck, {}),
    "weight norm": (VocoderBlock, {}),
    "old weight norm": (lambda: VocoderBlock(old_weight_norm), {}),
    "pruned": (lambda: VocoderBlock(lambda c: prune.l1_unstructured(c, "weight", 0.3)), {}),
    "causal by padding": (CausalBlock, {}),
    "causal by trimming": (lambda: networks.temporal_network(WIDTH, 8, 3), {}),
    "profile": (ProfileNetwork, {}),
    "sequential": (lambda: nn.Sequential(norm(), nn.ConstantPad1d((4, 1), 0), conv()), {}),
}


@pytest.mark.parametrize("name", MODELS)
def test_model(name, device, no_tf32):
    make, left_over = MODELS[name]
    stock, fused = (model.to(device) for model in twins(make))
    x = signal().to(device)
    assert_same_in_both_modes(stock, fused, x)
    assert stock_steps(fused, x) == left_over
    assert stock_steps(stock, x)["conv"] > 0


def test_a_whole_vocoder_leaves_nothing(device, no_tf32):
    stock, fused = (model.to(device) for model in twins(lambda: networks.Vocoder(32)))
    mel = signal(2, 80, 1).to(device)
    assert_same(stock, fused, mel, gradients=False)
    assert stock_steps(fused, mel) == {}


def add_in_place(m, x):
    y = m.conv(F.relu_(m.norm(x)))
    y += x
    return y


def in_place_statements(m, x):
    y = m.norm(x)
    F.leaky_relu(y, 0.2, True)
    y = m.conv(y)
    y.add_(x)
    torch.relu_(y)
    return y


def functional_norm(m, x):
    n = m.norm
    y = F.batch_norm(x, n.running_mean, n.running_var, n.weight, n.bias, m.training, eps=1e-3)
    return x + F.conv1d(y.relu(), m.conv.weight, None, padding=3, dilation=3)


def crop_by_shapes(m, x):
    y = m.valid(F.relu(m.norm(x)))
    excess = x.shape[-1] - y.shape[-1]
    if excess > 0:
        x = x[..., excess // 2 : -excess // 2]
    return x + y


def crop_to_size(m, x):
    y = m.valid(x).relu()
    return y + x.narrow(2, 2, y.size(2))


def check_the_input(m, x):
    assert x.dim() == 3
    _, channels, length = x.shape
    if not isinstance(x, torch.Tensor) or channels != WIDTH or x.dtype == torch.int8:
        raise ValueError("wrong input")
    return x + m.wide(x)[:, :, :length]


SPELLINGS = {
    "functions": lambda m, x: torch.add(m.conv(torch.relu(m.norm(x))), x),
    "methods": lambda m, x: x.add(m.conv(m.norm(x).relu())).relu(),
    "keywords": lambda m, x: x + m.conv(input=F.leaky_relu(input=x, negative_slope=1.5)),
    "made on the spot": lambda m, x: x + nn.ReLU()(m.conv(x)),
    "activation on each side": lambda m, x: F.leaky_relu(x + F.leaky_relu(m.conv(x), 0.3)),
    "side sum": lambda m, x: sum(layer(x) for layer in (m.conv, m.conv)),
    "pad first": lambda m, x: x + m.valid(F.relu(F.pad(x, (1, 3)))),
    "fixed crop": lambda m, x: x[:, :, 2:-2] + m.valid(F.relu(m.norm(x))),
    "trim both ends": lambda m, x: x + m.wide(x).relu()[..., 1:-3],
    "trim by padding": lambda m, x: x + F.pad(m.wide(x), (0, -4)),
    "trim to the input": lambda m, x: x + m.wide(x)[:, :, : x.size(2)],
    "a norm used twice": lambda m, x: x + m.conv(m.norm(m.conv(m.norm(x)).relu()).relu()),
    **{
        function.__name__: function
        for function in (
            *(add_in_place, in_place_statements, functional_norm),
            *(crop_by_shapes, crop_to_size, check_the_input),
        )
    },
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spelling(name, route):
    layers = {"norm": norm(), "conv": conv(), "valid": conv(padding=0), "wide": conv(padding=4)}
    stock, fused = twins(build(SPELLINGS[name], **layers))
    for length in (31, 6):
        assert_same_in_both_modes(stock, fused, signal(length))
    assert stock_steps(fused, signal()) == {}


@pytest.mark.parametrize(
    "options", [{"affine": False}, {"momentum": None}, {"track_running_stats": False}]
)
def test_norm_options(options):
    stock, fused = twins(nn.Sequential(norm(**options), nn.ReLU(), conv()))
    assert_same_in_both_modes(stock, fused, signal())
    assert stock_steps(fused, signal()) == {}


@pytest.mark.parametrize("normalise", [old_weight_norm, nn.utils.parametrizations.weight_norm])
def test_crops_by_shape_under_weight_norm(normalise):
    stock, fused = twins(
        lambda: build(crop_by_shapes, norm=norm(), valid=normalise(conv(padding=0)))
    )
    assert_same(stock, fused, signal())
    assert stock_steps(fused, signal()) == {}


def test_optional_arguments_come_and_go():
    stock, fused = twins(VocoderBlock)
    x, mask = signal(), (signal(channels=1) > 0).float()
    for args, kwargs in [((), {}), ((mask,), {}), ((None,), {}), ((), {"mask": mask}), ((), {})]:
        assert_same(stock, fused, x, *args, **kwargs)
        assert "conv" not in stock_steps(fused, x, *args, **kwargs)
    assert_same(*twins(ProfileNetwork), x, mask)


def test_a_tuple_argument():
    def forward(m, pair):
        trunk, side = pair
        return {"trunk": trunk, "sums": [side + m.conv(trunk)]}

    stock, fused = twins(build(forward, conv=conv()))
    assert_same(stock, fused, (signal(), signal()))
    assert stock_steps(fused, (signal(), signal())) == {}


def test_ways_to_reach_a_layer():
    def forward(m, x):
        for layer in m.layers[1:]:
            if layer.__class__.__name__ == "Conv1d" and layer != None:  # noqa: E711
                x = x + layer(x)
        x = m.named["a"](m.chain[-1](x)).view(*m.sizes(x))
        return x if not hasattr(m, "missing") else -x

    layers = {
        "layers": nn.ModuleList([conv(), conv(), nn.Tanh()]),
        "chain": nn.Sequential(nn.Tanh(), conv()),
        "named": nn.ModuleDict({"a": conv()}),
    }
    stock, fused = twins(build(forward, sizes=lambda x: (x.size(0), -1), **layers))
    assert_same(stock, fused, signal())
    assert stock_steps(fused, signal()) == {}


def test_a_transformer_beside_a_block():
    head = nn.TransformerEncoderLayer(WIDTH, 2, 8, batch_first=True)
    stock, fused = twins(build(lambda m, x: m.head((x + m.conv(x)).mT), conv=conv(), head=head))
    assert_same_in_both_modes(stock, fused, signal())
    assert "conv" not in stock_steps(fused, signal())


def test_names_mean_nothing():
    class ReLU(nn.Module):
        def forward(self, x):
            return x.tanh()

    stock, fused = twins(build(lambda m, x: x + m.relu(m.conv(x)), conv=ReLU(), relu=conv()))
    assert_same(stock, fused, signal())
    assert stock_steps(fused, signal()) == {}


def test_gated_layers_keep_their_convolutions():
    def forward(m, x):
        gate, value = m.widen(x).chunk(2, dim=1)
        memory, _ = m.recur((gate.sigmoid() * value).permute(2, 0, 1))
        return x + m.conv(memory.permute(1, 2, 0))

    layers = {"widen": conv(outputs=2 * WIDTH), "recur": nn.GRU(WIDTH, WIDTH), "conv": conv()}
    stock, fused = twins(build(forward, **layers))
    assert_same(stock, fused, signal())
    assert "conv" not in stock_steps(fused, signal())
