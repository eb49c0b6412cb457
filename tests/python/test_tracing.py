"""torch.compile, torch.export and the operators that they see."""

import io

import pytest
import torch
from block_models import assert_close, assert_same_step, make_pair, step
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import atrous
from atrous import _native

pytestmark = pytest.mark.usefixtures("no_tf32")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def assert_kernels_ran(device):
    assert atrous.last_backend() == atrous.backends(device)[0]


def test_inductor_with_dynamic_shapes(device):
    block, stock = make_pair(device)
    compiled = torch.compile(block, fullgraph=True, dynamic=True)
    assert_same_step(block, stock, torch.randn(3, 8, 21, device=device), compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_step(block, stock, torch.randn(5, 8, 70, device=device), compiled)
    assert_kernels_ran(device)


@pytest.mark.parametrize("options", [{"momentum": None}, {"track_running_stats": False}], ids=str)
def test_compiled_norm_modes(options):
    block, stock = make_pair("cpu", **options)
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    for training in (True, True, False):
        block.train(training), stock.train(training)
        assert_same_step(block, stock, torch.randn(3, 8, 21), compiled)
    assert_kernels_ran("cpu")


def test_compiled_empty_batch_leaves_the_statistics():
    block, stock = make_pair("cpu")
    torch.compile(block, fullgraph=True, backend="aot_eager")(torch.empty(0, 8, 21))
    assert_close(block.norm.running_var, stock.norm.running_var, 0)


@pytest.mark.parametrize("autocast", [False, True])
def test_compiled_functional(autocast):
    def unit(x):
        with torch.autocast("cpu", enabled=autocast):
            weight, bias = block.conv.weight, block.conv.bias
            hidden = atrous.conv_block(x, weight, padding="causal", norm=block.norm, pre_slope=0.1)
            options = {"dilation": 2, "mid_slope": 0, "post_slope": 0.2, "residual": x[..., 2:-2]}
            return atrous.conv_block(hidden, weight, bias, **options)

    block, x = make_pair("cpu")[0].eval(), torch.randn(3, 8, 21)
    compiled = torch.compile(unit, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_close(step(block, x, compiled), step(block, x, unit), 1e-2 if autocast else 1e-5)


def test_compiled_checkpoint():
    block, stock = (model.eval() for model in make_pair("cpu"))
    compiled = torch.compile(
        lambda x: checkpoint(block, x, use_reentrant=False), fullgraph=True, backend="aot_eager"
    )
    assert_same_step(block, stock, torch.randn(3, 8, 21), compiled)


def test_compiled_block_follows_a_forced_back_end():
    compiled = torch.compile(make_pair("cpu")[0], fullgraph=True, backend="aot_eager")
    for name in atrous.backends("cpu"):
        with atrous.use_backend(name):
            y = compiled(torch.randn(3, 8, 21))
        y.sum().backward()
        assert atrous.last_backend() == name


def test_compiled_block_with_a_hook_or_float64():
    block, stock = make_pair("cpu", dtype=torch.float64)
    x = torch.randn(3, 8, 21, dtype=torch.float64)
    assert_same_step(block, stock, x, torch.compile(block, fullgraph=True, backend="aot_eager"))
    torch.compiler.reset()
    for model in (block, stock):
        model.conv.register_forward_hook(lambda _, __, y: 2 * y)
    assert_same_step(block, stock, x, torch.compile(block, fullgraph=True, backend="aot_eager"))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_export_saves_loads_and_trains(training, strict):
    block, stock = (model.train(training) for model in make_pair("cpu"))
    dims = {0: torch.export.Dim("batch", min=1), 2: torch.export.Dim("length", min=2)}
    program = torch.export.export(
        block, (torch.randn(3, 8, 21),), dynamic_shapes=(dims,), strict=strict
    )
    assert torch.ops.atrous.conv_block.default in [node.target for node in program.graph.nodes]
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    x = torch.randn(5, 8, 70)
    actual, expected = step(torch.export.load(file).module(), x), step(stock, x)
    if not training:  # Export may drop a buffer that the graph does not read.
        actual.setdefault("norm.num_batches_tracked", torch.tensor(0))
    assert_close(actual, expected)


def test_symbolic_trace():
    block, stock = make_pair("cpu")
    assert_same_step(block, stock, torch.randn(3, 8, 21), torch.fx.symbolic_trace(block))
    assert_kernels_ran("cpu")


def test_fake_tensors():
    with FakeTensorMode():
        x = torch.empty(3, 8, 21, requires_grad=True)
        y = atrous.conv_block(x, torch.empty(5, 8, 3), dilation=4, norm=torch.nn.BatchNorm1d(8))
        y.sum().backward()
    assert (y.shape, x.grad.shape) == ((3, 5, 13), x.shape)


@pytest.mark.parametrize("statistics", [0, _native.RUNNING_STATISTICS, _native.BATCH_STATISTICS])
def test_opcheck(statistics):
    x, weight, bias, residual, gamma, beta = (
        torch.randn(shape, requires_grad=True)
        for shape in ((2, 4, 9), (3, 4, 2), (3,), (2, 3, 8), (4,), (4,))
    )
    affine = (gamma, beta) if statistics else (None, None)
    running = (None, None)
    if statistics == _native.RUNNING_STATISTICS:
        running = (torch.randn(4), torch.rand(4) + 0.5)
    options = (2, 1, 0, 0.0, 0.2, 0.1)
    arguments = (x, weight, bias, residual, *affine, *running, *options, 1e-5, statistics)
    assert set(torch.library.opcheck(torch.ops.atrous.conv_block, arguments).values()) == {
        "SUCCESS"
    }

    y, saved_norm, _ = torch.ops.atrous.conv_block(*arguments)
    saved = (residual, x, weight, bias, affine[0], y, saved_norm if statistics else None)
    saved = tuple(None if tensor is None else tensor.detach() for tensor in saved)
    arguments = (*saved, *options, statistics, 0b111111 if statistics else 0b1111)
    report = torch.library.opcheck(torch.ops.atrous.conv_block_backward, arguments)
    assert set(report.values()) == {"SUCCESS"}
