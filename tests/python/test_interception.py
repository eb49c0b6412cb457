"""Whatever intercepts PyTorch gets the calls that our kernels would skip."""

import contextlib
import copy
import io
from unittest import mock

import pytest
import torch
from block_models import StockBlock, assert_close, make_pair, step
from fuse_checks import WIDTH, conv, signal, stock_steps, twins
from fuse_models import stack
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import atrous
from atrous import _native

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:atrous.fuse fused nothing"
)


class Functional(StockBlock):
    def forward(self, x):
        options = {"dilation": 2, "padding": "same", "pre_slope": 0, "residual": x}
        return atrous.conv_block(x, self.conv.weight, self.conv.bias, norm=self.norm, **options)


def pair_of(kind):
    """One of our three ways to run a block, and the block in stock PyTorch."""
    block, stock = make_pair("cpu", WIDTH)
    if kind == "fuse":
        return atrous.fuse(copy.deepcopy(stock)), stock
    return (block if kind == "block" else Functional(block.norm, block.conv)), stock


def with_signs(function, args):
    is_convolution = function is torch.conv1d or function is torch.ops.aten.convolution.default
    return (args[0], args[1].sign(), *args[2:]) if is_convolution else args


class SignedFunctions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*with_signs(function, args), **kwargs or {})


class SignedOperators(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*with_signs(function, args), **kwargs or {})


class Signed(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*with_signs(function, args), **kwargs or {})
            return result.as_subclass(cls) if function is torch.Tensor.detach else result


@contextlib.contextmanager
def replaced_code(function, other):
    original, function.__code__ = function.__code__, other.__code__
    try:
        yield
    finally:
        function.__code__ = original


def signed_forward(self, x):
    return self._conv_forward(x, self.weight.sign(), self.bias)


CONTEXTS = {
    "function mode": SignedFunctions,
    "dispatch mode": SignedOperators,
    "F.batch_norm": lambda: mock.patch.object(F, "batch_norm", lambda x, *_, **__: x),
    "torch.batch_norm": lambda: mock.patch.object(torch, "batch_norm", lambda x, *_: x),
    "F.conv1d": lambda: mock.patch.object(F, "conv1d", lambda x, *_: x),
    "torch.relu": lambda: mock.patch.object(torch, "relu", torch.tanh),
    "Tensor.__add__": lambda: mock.patch.object(torch.Tensor, "__add__", lambda a, b: a * b),
    "BatchNorm1d.__call__": lambda: mock.patch.object(nn.BatchNorm1d, "__call__", lambda _, x: x),
    "Conv1d.forward": lambda: mock.patch.object(nn.Conv1d, "forward", signed_forward),
    "Conv1d's code": lambda: replaced_code(nn.Conv1d.forward, signed_forward),
}
WAYS = [
    (kind, name)
    for kind in ("block", "fuse", "functional")
    for name in CONTEXTS
    if not (kind == "functional" and name.startswith("Conv1d"))  # It calls no Conv1d.
]


@pytest.mark.parametrize(("kind", "name"), WAYS)
def test_patches_and_modes(kind, name):
    ours, stock = (model.eval() for model in pair_of(kind))
    x = signal()
    before = ours(x)
    with CONTEXTS[name]():
        actual, expected = ours(x), stock(x)
    assert_close(actual, expected)
    assert not torch.allclose(actual, before, atol=1e-2)
    assert_close(ours(x), before)
    assert stock_steps(ours, x) == {}


@pytest.mark.parametrize("name", ["function mode", "F.batch_norm", "Conv1d.forward"])
@pytest.mark.parametrize("kind", ["block", "fuse"])
def test_patches_and_modes_after_compiling(kind, name):
    (ours, stock), x = (model.eval() for model in pair_of(kind)), signal()
    torch.compiler.reset()
    compiled = torch.compile(ours, backend="eager", fullgraph=True)
    compiled(x)
    with CONTEXTS[name]():
        assert_close(compiled(x), stock(x))


def subclass_weight(model):
    model.conv.weight = nn.Parameter(model.conv.weight.detach().as_subclass(Signed))


def freeze_as_buffers(model):
    for layer in (model.norm, model.conv):
        for name, parameter in list(layer.named_parameters()):
            delattr(layer, name)
            layer.register_buffer(name, 2 * parameter.detach())


CHANGES = {
    "_conv_forward": lambda m: setattr(m.conv, "_conv_forward", lambda x, w, b: x * b[:, None]),
    "weight of a subclass": subclass_weight,
    "more taps": lambda m: setattr(m.conv, "weight", conv(5).weight),
    "dilation as an int": lambda m: setattr(m.conv, "dilation", 3),
    "hidden child": lambda m: object.__setattr__(m, "norm", nn.Tanh()),
    "weights as buffers": freeze_as_buffers,
    "hidden weight": lambda m: vars(m.conv).update(weight=conv().weight),
}


@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.parametrize("kind", ["block", "fuse"])
def test_changed_children(kind, name):
    models, x = pair_of(kind), signal()
    for model in models:
        model(x)
        torch.manual_seed(1)
        CHANGES[name](model)
    assert_close(*(model(x) for model in models))


def test_a_default_device_is_no_interception():
    ours = pair_of("fuse")[0]
    with torch.device("cpu"):
        assert stock_steps(ours, signal()) == {}
        torch.compiler.reset()
        assert "conv" not in stock_steps(torch.compile(ours, backend="eager"), signal())


def test_an_old_backward_hook_sees_stock_gradients():
    seen = []
    for model in twins(nn.Sequential(nn.ReLU(), conv())):
        model.register_backward_hook(lambda _, inputs, __: seen.append(inputs))
        model(torch.ones(2, WIDTH, 9, requires_grad=True)).sum().backward()
    assert_close(*seen)


@pytest.mark.parametrize("kind", ["block", "fuse", "functional"])
def test_flop_counter(kind):
    counts = []
    for model in pair_of(kind):
        with FlopCounterMode(display=False) as both:
            step(model, signal())
        y = model(signal().requires_grad_())
        with FlopCounterMode(display=False) as backward:
            y.sum().backward()
        counts.append((both.get_total_flops(), backward.get_total_flops()))
    forward = 2 * 2 * 31 * WIDTH * WIDTH * 3
    assert counts == [(3 * forward, 2 * forward)] * 2


def test_onnx_export():
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    model, x = (
        nn.Sequential(*(pair_of(kind)[0] for kind in ("block", "fuse", "functional"))),
        signal(),
    )
    proto = torch.onnx.export(model.eval(), (x,), verbose=False).model_proto
    assert {node.domain for node in proto.graph.node} == {""}
    session = runtime.InferenceSession(proto.SerializeToString())
    (y,) = session.run(None, {proto.graph.input[0].name: x.numpy()})
    assert_close(torch.from_numpy(y), model(x))


@pytest.mark.parametrize("kind", ["block", "fuse"])
def test_torchscript(kind):
    (ours, stock), file, x = pair_of(kind), io.BytesIO(), signal()
    # Newer PyTorch has dropped the public names.
    torch.jit._serialization.save(torch.jit._script.script(ours), file)
    file.seek(0)
    assert_close(step(torch.jit._serialization.load(file), x), step(stock, x))


@pytest.mark.parametrize("order", ["fuse first", "fuse last"])
@pytest.mark.parametrize("aware", [False, True])
def test_quantisation_is_stock(aware, order):
    quantization = pytest.importorskip("torch.ao.quantization")
    x, models = signal(), []
    for prepare in (lambda model: model, atrous.fuse):
        torch.manual_seed(1)
        model = nn.Sequential(conv(), nn.BatchNorm1d(WIDTH), nn.ReLU(), conv()).train(aware)
        model = prepare(model) if order == "fuse first" else model
        if aware:
            model = quantization.fuse_modules_qat(model, [["0", "1", "2"]])
            model.qconfig = quantization.get_default_qat_qconfig("fbgemm")
            model = prepare(quantization.prepare_qat(model))
            model.apply(torch.ao.nn.intrinsic.qat.freeze_bn_stats)
        else:
            model = quantization.fuse_modules(model, [["0", "1", "2"]])
            model.qconfig = quantization.default_qconfig
            model = prepare(quantization.prepare(model))
        models.append((list(map(type, model.modules())), model(x), model.state_dict()))
    assert models[0][0] == models[1][0]
    assert_close(models[0][1:], models[1][1:], tolerance=0 if aware else 1e-5)


@pytest.mark.parametrize("switch", ["cudnn.enabled", "NVIDIA_TF32_OVERRIDE"])
def test_tf32_is_off_where_cudnn_would_not_use_it(switch, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    assert _native.cudnn_uses_tf32()
    if switch == "cudnn.enabled":
        monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    else:
        monkeypatch.setenv(switch, "0")
    assert not _native.cudnn_uses_tf32()
    model, x = atrous.fuse(stack().to(device).eval()), signal().to(device)
    with torch.no_grad():
        assert_close(model(x).double(), copy.deepcopy(model).double()(x.double()), 2e-5)


@pytest.mark.parametrize("kind", ["block", "fuse"])
def test_a_momentum_that_changes_in_place(kind):
    models, x = pair_of(kind), signal()
    for model in models:
        model.norm.momentum = torch.tensor(0.1)
        model(x)
        model.norm.momentum.fill_(0.9)
        model(x)
    assert_close(*(model.state_dict() for model in models))


@pytest.mark.parametrize("kind", ["block", "fuse", "functional"])
def test_batch_statistics_refuse_an_eps_of_zero(kind):
    ours = pair_of(kind)[0]
    ours.norm.eps = 0.0
    with pytest.raises(ValueError, match="eps"):
        ours(signal())
    assert ours.norm.num_batches_tracked == 0


@pytest.mark.parametrize("kind", ["block", "fuse", "functional"])
def test_version_counters_move_as_in_stock(kind):
    moves = []
    for model in pair_of(kind):
        before = [buffer._version for buffer in model.buffers()]
        model(signal())
        moves.append([b._version > v for b, v in zip(model.buffers(), before, strict=True)])
    assert moves[0] == moves[1]
    assert moves[0][-1]
