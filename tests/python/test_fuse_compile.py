"""torch.compile keeps a fused model's kernels, and notices when the model changes."""

import copy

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
    stack,
)
from test_fuse_patterns import functional_norm
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compile_and_watch(model, **options):
    """The compiled model, and a list that receives the name of each call in its graphs."""
    calls = []

    def backend(graph, _):
        calls.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    return torch.compile(model, backend=backend, **options), calls


def count(calls, name):
    return sum(name in call for call in calls)


MODELS = {
    "stack": stack,
    "tuples and NumPy integers": PairNetwork,
    "bottleneck": Bottleneck,
    "weight norm": VocoderBlock,
    "old weight norm": lambda: VocoderBlock(old_weight_norm),
    "causal by padding": CausalBlock,
    "causal by trimming": lambda: networks.temporal_network(WIDTH, 8, 1),
    "profile": ProfileNetwork,
    "functional": lambda: build(functional_norm, norm=norm(), conv=conv()),
}


@pytest.mark.parametrize("name", MODELS)
def test_one_graph_with_our_kernels(name):
    stock, fused = twins(MODELS[name])
    compiled, calls = compile_and_watch(fused, fullgraph=True)
    assert_same(stock.eval(), compiled.eval(), signal())
    assert count(calls, "atrous") > 0
    assert count(calls, "conv1d") == 0


def test_inductor_with_dynamic_shapes():
    stock, fused = twins(Unit)
    compiled = torch.compile(fused, fullgraph=True, dynamic=True)
    for length in (31, 20):
        assert_same(stock, compiled, signal(length))


def test_changes_after_compiling():
    stock, fused = twins(stack)
    compiled, _ = compile_and_watch(fused)
    assert_same_in_both_modes(stock, compiled, signal(), gradients=False)
    for change in (
        lambda m: setattr(m[0].act1, "negative_slope", 0.8),
        lambda m: setattr(m[1], "act2", nn.Tanh()),
        lambda m: vars(m[0].conv1).update(dilation=(1,), padding=(1,)),
    ):
        change(stock)
        change(fused)
        assert_same(stock, compiled, signal(), gradients=False)


@pytest.mark.parametrize("keeps_the_original", [True, False])
def test_a_shallow_copy_compiles_as_itself(keeps_the_original):
    stock, fused = twins(build(lambda m, x: m.conv(x) * m.gain, conv=conv(), gain=1))
    other = copy.copy(fused)
    other.gain = 3
    call, calls = compile_and_watch(lambda model, x: model(x), fullgraph=True)
    x = signal()
    if keeps_the_original:
        torch.testing.assert_close(call(fused, x), stock(x))
    else:
        del fused
    torch.testing.assert_close(call(other, x), 3 * stock(x))
    assert count(calls, "conv1d") == 0


def test_what_cannot_be_fused_still_compiles():
    def branches(m, x):
        y = m.unit(x)
        return y if x.sum() > 0 else -y

    stock, fused = twins(build(branches, unit=Unit()))
    compiled, calls = compile_and_watch(fused)
    for sign in (1, -1):
        assert_same(stock, compiled, sign * signal().abs(), gradients=False)
    assert count(calls, "conv1d") == 0
    stock, fused = twins(GlobalsNetwork)
    assert_same(stock, compile_and_watch(fused)[0], signal(), gradients=False)


def test_many_blocks_compile_one_by_one():
    stock, fused = twins(nn.Sequential(*(nn.Sequential(nn.ReLU(), conv()) for _ in range(12))))
    for i, block in enumerate(fused):
        fused[i] = torch.compile(block, backend="eager", fullgraph=True)
    assert_same(stock, fused, signal(), gradients=False)
