"""Checkpoints, in-place steps and the rarer kinds of differentiation give stock's gradients."""

import contextlib
import copy

import pytest
import torch
from block_models import assert_close, make_pair, step
from fuse_checks import WIDTH, build, conv, norm, signal, stock_steps, twins
from fuse_models import Unit
from test_interception import SignedFunctions, pair_of
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.utils.checkpoint import CheckpointError, checkpoint

import atrous

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
KINDS = ["block", "fuse", "functional"]


def checkpointed(model):
    return lambda x: checkpoint(lambda t: model(model(t)), x, use_reentrant=False)


def gradient_of(model, x, call, between=lambda: None):
    x = x.clone().requires_grad_()
    loss = call(x).sin().sum()
    between()
    return torch.autograd.grad(loss, [x, *model.parameters()])


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_refuses_another_mode(kind, training):
    for model in pair_of(kind):
        with pytest.raises(CheckpointError):
            gradient_of(
                model.train(training),
                signal(),
                checkpointed(model),
                lambda model=model: model.train(not training),
            )


@pytest.mark.parametrize("kind", KINDS)
def test_another_mode_is_refused_even_if_the_checkpoint_does_not_look(kind):
    ours = pair_of(kind)[0]
    y = checkpoint(ours, signal(), use_reentrant=False, determinism_check="none")
    ours.eval()
    with pytest.raises(CheckpointError, match="mode changed"):
        y.sum().backward()


@pytest.mark.parametrize("during", ["forward", "backward"])
@pytest.mark.parametrize("change", ["norm hook", "conv hook", "own hook", "back end"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_repeats_its_route(kind, change, during):
    (ours, stock), x = pair_of(kind), signal()
    with contextlib.ExitStack() as stack:

        def begin():
            layer = {"norm hook": ours.norm, "conv hook": ours.conv}.get(change, ours)
            hook = None if change == "back end" else layer.register_forward_hook(lambda *_: None)
            stack.enter_context(hook or atrous.use_backend("pytorch"))

        if during == "forward":
            begin()
        between = stack.close if during == "forward" else begin
        actual = gradient_of(ours, x, checkpointed(ours), between)
    assert_close(actual, gradient_of(stock, x, lambda t: stock(stock(t))), 1e-3)


def test_a_checkpoint_with_an_annealed_attribute():
    stock, fused = twins(build(lambda m, x: m.gain * m.unit(x), unit=Unit(), gain=1))
    x = signal(5)
    for count in range(130):  # Past the point where the credit for captures runs out and returns.
        stock.gain = fused.gain = 1 + count / 100
        actual = gradient_of(fused, x, checkpointed(fused))
    assert_close(actual, gradient_of(stock, x, checkpointed(stock)), 1e-2)
    expected = gradient_of(stock, x, checkpointed(stock))
    fused = atrous.fuse(copy.deepcopy(stock))
    assert_close(
        gradient_of(fused, x, checkpointed(fused), lambda: setattr(fused, "gain", 9)),
        expected,
        1e-2,
    )


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("kernel_size", [2, 3])
def test_a_checkpoint_inside_a_forward_that_runs_as_written(kernel_size, autocast):
    def forward(m, x):
        with torch.autocast("cpu", enabled=autocast):
            return checkpoint(
                lambda t: F.conv1d(t, m.conv.weight, m.conv.bias, padding="same").sin(),
                x,
                use_reentrant=False,
            )

    stock, fused = twins(build(forward, conv=conv(kernel_size)))
    x = signal()
    assert_close(*(gradient_of(m, x, m) for m in (stock, fused)), 0.3 if autocast else 1e-4)
    assert "conv" not in stock_steps(fused, x)


def test_a_checkpoint_keeps_the_blocks_fused():
    fused = atrous.fuse(Unit())
    with torch.autograd.profiler.profile() as profile:
        gradient_of(fused, signal(), checkpointed(fused))
    assert not {"aten::convolution", "aten::batch_norm"} & {e.name for e in profile.function_events}


def test_another_librarys_checkpoint_sees_the_same_tensors_whatever_changes():
    fused, runs = atrous.fuse(Unit()), []

    def checkpoint_pack(tensor):
        runs[-1].append(tensor.shape)
        return tensor

    for _ in range(2):
        runs.append([])
        with torch.autograd.graph.saved_tensors_hooks(checkpoint_pack, lambda tensor: tensor):
            fused(signal())
        fused.act1.register_forward_hook(lambda *_: None)
    assert runs[0] == runs[1]


@pytest.mark.parametrize("kind", KINDS)
def test_forward_mode_through_the_backward_pass(kind):
    x, tangents = signal().requires_grad_(), []
    for model in pair_of(kind):
        y = model(x)
        with forward_ad.dual_level():
            dy = forward_ad.make_dual(torch.ones_like(y), x.detach().cos())
            gradients = torch.autograd.grad(y, [x, *model.parameters()], dy)
            tangents.append([forward_ad.unpack_dual(g).tangent for g in gradients])
    assert_close(*tangents)


@pytest.mark.parametrize("kind", ["block", "fuse"])
def test_compiled_autograd(kind):
    (ours, stock), x = pair_of(kind), signal()
    compiler = torch.compile(backend="aot_eager", fullgraph=True)
    torch.compiler.reset()
    with torch._dynamo.compiled_autograd._enable(compiler):
        actual = step(ours, x)
    assert atrous.last_backend() == atrous.backends("cpu")[0]
    assert_close(actual, step(stock, x))


def test_a_mode_around_the_backward_pass_alone():
    (block, stock), x = make_pair("cpu", WIDTH), signal()
    with contextlib.ExitStack() as stack:
        actual = gradient_of(block, x, block, lambda: stack.enter_context(SignedFunctions()))
    assert_close(actual, gradient_of(stock, x, stock))


def overwrites_after_even_padding(m, x):
    x += m.even(x)
    return x


def overwrites_a_trimmed_copy(m, x):
    return m.conv(x).relu()[..., 1:-1].contiguous().mul_(2)


def overwrites_a_sum_from_zero(m, x):
    return (0 + m.conv(x).relu()).mul_(2)


def overwrites_the_biases(m, x):
    y = x + m.conv(m.norm(x)).relu()
    with torch.no_grad():
        m.conv.bias.add_(1), m.norm.bias.add_(1)
    return y


def overwrites_after_autocast(m, x):
    with torch.autocast("cpu", cache_enabled=False):
        y = m.inner(x)
    with torch.no_grad():
        m.inner.conv.weight.mul_(2)
    x += y
    return x


@pytest.mark.parametrize(
    "forward",
    [
        *(overwrites_after_even_padding, overwrites_a_trimmed_copy, overwrites_a_sum_from_zero),
        *(overwrites_the_biases, overwrites_after_autocast),
    ],
)
def test_in_place_steps_that_stock_allows(forward):
    inner = build(lambda m, x: x + m.conv(x), conv=conv())
    layers = {"conv": conv(), "even": conv(4, 1, padding="same"), "norm": norm(), "inner": inner}
    x, results = signal().requires_grad_(), []
    for model in twins(build(forward, **layers)):
        loss = model(x * 1).sin().mean()
        results.append(torch.autograd.grad(loss, [x, *model.parameters()], allow_unused=True))
    assert_close(*results, 1e-2 if forward is overwrites_after_autocast else 1e-4)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_biases_may_change_before_the_backward_pass(kind, create_graph):
    x, results = signal().requires_grad_(), []
    for model in pair_of(kind):
        loss = model(x).sin().sum()
        for bias in (model.conv.bias, model.norm.bias):
            nn.init.ones_(bias)
        leaves = [x, *model.parameters()]
        results.append(torch.autograd.grad(loss, leaves, create_graph=create_graph))
    assert_close(*results, 1e-3)


@pytest.mark.parametrize("context", [contextlib.nullcontext, lambda: torch.device("cpu")])
@pytest.mark.parametrize("kind", KINDS)
def test_an_input_that_a_frozen_norm_does_not_save_may_change(kind, context):
    results = []
    for model in pair_of(kind):
        model.norm.requires_grad_(False)
        x = torch.linspace(-1, 1, 5 * WIDTH).view(1, WIDTH, 5)
        with context():
            x += model(x)
        results.append(torch.autograd.grad(x.sum(), model.conv.weight))
    assert_close(*results)
