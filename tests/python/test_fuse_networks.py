"""Without gradients, a fused model runs each stretch of layers as one network."""

import networks
import pytest
import torch
from fuse_checks import WIDTH, assert_same, build, conv, signal, stock_steps, twins
from fuse_models import GlobalsNetwork, PairNetwork, ProfileNetwork, Unit, VocoderBlock, stack
from torch import nn

import atrous

pytestmark = pytest.mark.usefixtures("no_tf32")


def calls_of_ours(model, *args):
    with torch.no_grad(), torch.autograd.profiler.profile() as profile:
        model(*args)
    names = (event.name.removeprefix("atrous::") for event in profile.function_events)
    return [name for name in names if name in ("_run_network", "_infer")]


def crops_by_length(m, x):
    start, end = 9, x.shape[2] - 9
    for layer in m.layers:
        x = x + layer(x).relu()
    return m.head(x)[:, :, start:end]


def profile_network():
    layers = nn.ModuleList(conv(3, 2**i) for i in range(3))
    return build(crops_by_length, layers=layers, head=conv(5, 1, outputs=1))


def sums_branches(m, x):
    total = m.first(x)
    total += m.second(x)
    return total, total[..., 2:]


MODELS = {
    "stack": stack,
    "side sum and crop": PairNetwork,
    "negative padding": GlobalsNetwork,
    "two heads": ProfileNetwork,
    "crop by length": profile_network,
    "weight norm": VocoderBlock,
    "causal": lambda: networks.temporal_network(WIDTH, 8, 3),
    "branches": lambda: build(sums_branches, first=Unit(), second=Unit()),
}


@pytest.mark.parametrize("name", MODELS)
def test_one_call_gives_stock_values_and_layout(name, device):
    stock, fused = (model.to(device).eval() for model in twins(MODELS[name]))
    for length in (300, 31, 12, 5):
        x = signal(length).to(device)
        if length > 8 or name not in ("two heads", "negative padding"):
            assert_same(stock, fused, x, gradients=False)
    x = signal().to(device)
    with torch.no_grad():
        torch.testing.assert_close(fused(x), stock(x), rtol=2e-4, atol=2e-4, check_stride=True)
    assert calls_of_ours(fused, x) == ["_run_network"] * (1 + (name == "two heads"))
    assert "layers in one call" in atrous.explain(fused)


@pytest.mark.parametrize("name", ["side sum and crop", "crop by length", "causal"])
@pytest.mark.parametrize("has_stem", [True, False])
def test_autocast_gives_stock_types(name, has_stem, device):
    def make():
        return nn.Sequential(*[conv()] * has_stem, MODELS[name]()).to(device).eval()

    stock, fused = twins(make)
    x = signal().to(device)
    with torch.no_grad(), torch.autocast(device.type, torch.bfloat16):
        torch.testing.assert_close(fused(x), stock(x), rtol=0.05, atol=0.1)
        if has_stem:
            assert calls_of_ours(fused, x) == ["_run_network"]


def test_a_default_device_keeps_the_network():
    stock, fused = (model.eval() for model in twins(stack))
    with torch.device("cpu"):
        assert_same(stock, fused, signal(), gradients=False)
        assert calls_of_ours(fused, signal()) == ["_run_network"]


CHANGES = {
    "weight in place": lambda m: m[1].conv1.weight.data.mul_(2),
    "statistics in place": lambda m: m[0].norm2.running_var.add_(1),
    "eps": lambda m: setattr(m[0].norm1, "eps", 2.0),
    "no gamma": lambda m: setattr(m[0].norm1, "weight", None),
    "other channels": lambda m: setattr(m[0].conv2, "weight", conv(outputs=1).weight),
    "one norm trains": lambda m: m[1].norm1.train(),
    "hook": lambda m: m[1].conv1.register_forward_hook(lambda _, __, y: 2 * y),
}


@pytest.mark.parametrize("name", CHANGES)
def test_changes_are_seen(name):
    stock, fused = (model.eval() for model in twins(stack))
    for model in (stock, fused):
        model[0].conv2.bias = None
    x = signal()
    assert_same(stock, fused, x, gradients=False)
    for model in (stock, fused):
        torch.manual_seed(3)
        CHANGES[name](model)
    assert_same(stock, fused, x, gradients=False)
    assert "conv" not in stock_steps(fused, x)


def test_a_gradient_of_anything_leaves_it_to_the_blocks():
    stock, fused = (model.eval().requires_grad_(False) for model in twins(stack))
    x = signal()
    assert not fused(x).requires_grad
    assert "layers in one call" in atrous.explain(fused)
    for wanted in (lambda m: x, lambda m: m[1].norm2.bias):
        gradients = []
        for model in (stock, fused):
            leaf = wanted(model).requires_grad_()
            gradients += torch.autograd.grad(model(x).sin().sum(), leaf)
            leaf.requires_grad_(False)
        torch.testing.assert_close(*gradients, rtol=2e-4, atol=2e-4)


def test_a_transposed_input_keeps_its_layout():
    stock, fused = (model.eval() for model in twins(stack))
    x = signal(WIDTH, 9).mT
    with torch.no_grad():
        torch.testing.assert_close(fused(x), stock(x), rtol=2e-4, atol=2e-4, check_stride=True)


def test_threads_take_a_large_batch_sample_by_sample():
    stock, fused = twins(networks.ProfileNetwork(16, 3, 9).eval())
    x, threads = torch.randn(67, 4, 2000), torch.get_num_threads()
    with torch.no_grad():
        results = []
        for count in (1, 3, threads):
            torch.set_num_threads(count)
            results += fused(x), atrous.freeze(stock, x)(x)
        torch.testing.assert_close(results[0], stock(x))
    assert all(torch.equal(result, results[0]) for result in results)
