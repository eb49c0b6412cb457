"""A NaN or an infinity in x reaches the gradients of only those taps that read it."""

import math

import pytest
import torch
from block_cases import TYPES, convolve, tf32_allowed, type_name
from plans import offered, steered
from torch.nn import functional

import atrous

TAPS, DILATION = 5, 3
SPAN = (TAPS - 1) * DILATION
PADDINGS = {"valid": (0, 0), "causal": (SPAN, 0), "same": (SPAN // 2, SPAN // 2)}

each_precision = pytest.mark.parametrize(
    ("dtype", "tf32"),
    [(torch.float32, False), *((dtype, True) for dtype in TYPES)],
    ids=type_name,
)


def spoiled_layer(channels, length, padding, dtype):
    """Channel c is spoiled at one place: c positions from the row's end, or from its start."""
    x = torch.randn(2, channels, length).to(dtype)
    for c in range(2 * SPAN):
        x[c % 2, c, -1 - c if c < SPAN else c - SPAN] = (math.nan, math.inf, -math.inf)[c % 3]
    weight = torch.randn(channels, channels, TAPS, dtype=torch.float64, requires_grad=True)
    y = convolve(functional.pad(x.double(), padding), weight, None, DILATION)
    dy = torch.randn(y.shape).to(dtype)
    (expected,) = torch.autograd.grad(y, weight, dy.double())
    assert expected[:, :SPAN].isfinite().any()
    assert not expected.isfinite().all()
    return x, dy, padding, expected


def check_gradient(device, x, dy, padding, expected):
    weight = torch.ones(expected.shape, dtype=x.dtype, device=device, requires_grad=True)
    y = atrous.conv_block(x.to(device), weight, dilation=DILATION, padding=padding, pre_slope=1.0)
    actual = torch.autograd.grad(y, weight, dy.to(device))[0].cpu().double()
    assert atrous.last_backend().startswith(device.type)
    finite = expected.isfinite()
    assert torch.equal(actual.isfinite(), finite), f"at length {x.shape[2]}"
    torch.testing.assert_close(actual[finite], expected[finite], rtol=0.01, atol=0.1)


@each_precision
@pytest.mark.parametrize("padding", PADDINGS)
def test_at_every_length(target, padding, dtype, tf32):
    with tf32_allowed(tf32):
        for length in (*range(30, 62), 1030):
            check_gradient(target, *spoiled_layer(24, length, PADDINGS[padding], dtype))


@each_precision
def test_with_every_plan(gpu_target, dtype, tf32):
    layer = spoiled_layer(184, 331, PADDINGS["same"], dtype)
    with tf32_allowed(tf32):
        with steered():
            check_gradient(gpu_target, *layer)
            plans = offered("weight_gradient")
        assert plans
        for plan in plans:
            with steered(weight_gradient=plan):
                check_gradient(gpu_target, *layer)
