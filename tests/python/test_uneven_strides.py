"""Where the stride doesn't divide the kernel size, a layer runs in two parts.

On the CPU, each reads the caller's weights up to 1024 positions, and derived ones beyond.
"""

import pytest
import torch
from fuse_checks import assert_same, stock_steps, twins
from fuse_oracle import Twins, unsettle
from test_fuse_small_calls import check_gradients
from torch import nn

each_layer = pytest.mark.parametrize(
    ("layer", "kernel_size", "stride"),
    [
        (layer, *sizes)
        for layer in (nn.Conv1d, nn.ConvTranspose1d)
        for sizes in ((5, 2), (7, 4), (25, 4), (11, 3))
    ],
)


def network(layer, kernel_size, stride):
    main = layer(6, 4, kernel_size, stride)
    return unsettle(nn.Sequential(nn.Conv1d(2, 6, 1), main, nn.BatchNorm1d(4), nn.Conv1d(4, 2, 1)))


def inputs(layer, kernel_size, stride):
    """At the second, a transposed layer's parts lie on both sides of the limit."""
    for positions in (20, 1024, 1100):
        length = (positions - 1) * stride + kernel_size
        if layer is nn.ConvTranspose1d:
            length = positions + 1 - kernel_size // stride
        yield torch.randn(1, 2, length)


@each_layer
def test_results_and_gradients(layer, kernel_size, stride, cpu_target):
    stock, fused = twins(network(layer, kernel_size, stride).eval())
    for x in inputs(layer, kernel_size, stride):
        assert_same(stock, fused, x)
        assert stock_steps(fused, x) == {}


@each_layer
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_in_bfloat16(layer, kernel_size, stride, stored):
    both = Twins(network(layer, kernel_size, stride).to(stored))
    for x in inputs(layer, kernel_size, stride):
        with torch.autocast("cpu", torch.bfloat16, enabled=stored is torch.float32):
            both.check(x.to(stored))
            check_gradients(both, x.to(stored))


@each_layer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_part_never_multiplies_the_others_weights(layer, kernel_size, stride, dtype):
    main = layer(6, 12, kernel_size, stride)
    with torch.no_grad():
        main.weight[1, 2, 1] = main.weight[3, 4, stride - 1] = torch.inf
    both = Twins(nn.Sequential(nn.Sigmoid(), main).to(dtype))
    x = torch.randn(2, 6, 60).to(dtype)
    with torch.no_grad():
        actual, expected = both.fused(x), both.exact(x.double())
    inside = slice(kernel_size, -kernel_size) if layer is nn.ConvTranspose1d else slice(None)
    assert expected.isinf().any()
    torch.testing.assert_close(
        actual[..., inside].double(), expected[..., inside], rtol=0.02, atol=0.02
    )
