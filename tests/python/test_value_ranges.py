"""float32 values far from unit size, which Hopper may multiply as scaled float16.

tests/cpp/plan_test.cpp checks that these shapes are planned that way.
"""

import copy
import math

import pytest
import torch
from block_cases import Case, draw_inputs, fused, rounding_floor, stock_stages

SHAPES = [
    (3, 256, 4096, 3, 16),  # Aligned rows.
    (4, 96, 6001, 9, 3),  # Unaligned.
    (8, 32, 6000, 41, 5),  # Folded.
    (2, 203, 5003, 7, 2),  # Unaligned, with channels left over.
    (10, 32, 15000, 41, 25),  # Sliding.
]
each_shape = pytest.mark.parametrize("shape", SHAPES, ids=str)


@pytest.fixture(autouse=True)
def _no_cudnn(monkeypatch):
    """Its kernels are slow to load under the sanitizer."""
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)


def powers_of_ten(count, decades):
    return 10 ** torch.empty(count, device="cuda").uniform_(-decades, decades)


class Layer:
    """Has no bias, residual or shift that could hide a small result's error."""

    def __init__(self, shape, norm="running"):
        self.case = Case(*shape, norm=norm, bias=False, residual=None)
        tensors, self.norm = draw_inputs(self.case, torch.device("cuda"))
        self.x, self.weight = tensors["x"], tensors["weight"]
        self.gamma = self.norm.weight.data
        self.norm.bias.data.zero_()
        self.norm.running_mean.zero_()

    def fused(self, residual=None):
        with torch.no_grad():
            return fused(self.case, self.x, self.weight, None, self.norm, residual)

    def exact(self):
        """The output, and the size of its sums' terms."""
        norm = copy.deepcopy(self.norm).double().requires_grad_(False)
        weight = self.weight.double()
        normed, *_, y = stock_stages(self.case, self.x.double(), weight, None, norm, None)
        squares = stock_stages(self.case, normed.relu() ** 2, weight**2, None, None, None)[-1]
        return y, squares.sqrt()

    def check(self):
        """Each channel of each sample is judged against its own largest terms."""
        truth, terms = self.exact()
        errors, sizes = (self.fused() - truth).abs().amax(2), terms.maximum(truth.abs()).amax(2)
        wrong = ~(errors <= rounding_floor(torch.float32, tf32=True) * sizes)
        assert not wrong.any(), f"{wrong.sum()} rows, by up to {(errors / sizes).max():.3g}"


@each_shape
@pytest.mark.parametrize("scale", [0, 1e-30, 1e-8, 1e-4, 1, 300, 1e5, 1e30])
def test_input_that_the_running_statistics_do_not_fit(gpu_target, shape, scale):
    layer = Layer(shape)
    layer.x *= scale
    layer.check()


@each_shape
@pytest.mark.parametrize("scale", [1e-12, 1e12])
@pytest.mark.parametrize("norm", ["batch", "running"])
def test_one_sample_of_another_size(gpu_target, shape, scale, norm):
    layer = Layer(shape, norm)
    layer.x[-1] *= scale
    layer.check()


@each_shape
@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_one_channel_whose_weights_make_up_for_its_size(gpu_target, shape, scale):
    layer = Layer(shape)
    layer.x[:, -1] *= scale
    layer.weight[:, -1] /= scale
    layer.check()


@each_shape
@pytest.mark.parametrize("decades", [6, 15])
def test_gammas_and_weights_of_all_sizes(gpu_target, shape, decades):
    layer = Layer(shape, "batch")
    scales = powers_of_ten(len(layer.gamma), decades)
    layer.gamma *= scales
    layer.gamma[::5] = 0
    layer.weight /= scales[:, None]
    layer.weight *= powers_of_ten(len(layer.weight), decades)[:, None, None]
    layer.check()


@each_shape
@pytest.mark.parametrize("scale", [1e-12, 1])
def test_lone_values_among_zeros(gpu_target, shape, scale):
    for position in (0, 1, 2, 3, 4, 5, 1000, 1003, -2, -1):
        layer = Layer(shape)
        lone = layer.x[-1, :, position] * scale
        layer.x.zero_()[-1, :, position] = lone
        layer.check()


@each_shape
def test_vanishing_weights(gpu_target, shape):
    layer = Layer(shape)
    layer.weight[:, ::3] *= 1e-20
    layer.weight[1] = 0
    layer.weight[2] *= 1e-25
    layer.check()


@each_shape
@pytest.mark.memcheck
@pytest.mark.parametrize("spike", [1e7, math.inf, math.nan])
def test_a_spike_reaches_only_its_own_outputs(gpu_target, shape, spike):
    layer = Layer(shape)
    layer.x[1, 0, 2000] = spike
    y, truth = layer.fused(), layer.exact()[0]
    torch.testing.assert_close(y.double(), truth, rtol=2e-3, atol=5e-3, equal_nan=True)
    assert torch.equal(y.view(torch.int32), layer.fused().view(torch.int32))


@each_shape
@pytest.mark.parametrize("offset", [0, 1])
def test_a_block_that_starts_again_adds_its_residual(gpu_target, shape, offset):
    layer = Layer(shape)
    layer.x[1, 0, 2000] = 1e7
    batch, channels, length = layer.x.shape
    residual = torch.randn(batch, channels, length + offset, device="cuda")[:, :, offset:]
    truth = layer.exact()[0] + residual
    torch.testing.assert_close(layer.fused(residual).double(), truth, rtol=2e-3, atol=5e-3)
