"""Bad input gets an error that names the cause, and changes no buffer."""

import math

import numpy as np
import pytest
import torch
from block_models import assert_identical, buffers_of, make_pair
from torch import nn

import atrous


def refused(error, message, norm, *arguments, **options):
    before = buffers_of(norm)
    with pytest.raises(error, match=message):
        atrous.conv_block(*arguments, norm=norm, **options)
    assert_identical(buffers_of(norm), before)


@pytest.mark.parametrize("route", ["kernels", "float64", "autocast"])
@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"x": (4, 4)}, r"x has shape \(4, 4\).*\(6, 4, 3\)"),
        ({"x": (2, 5, 9)}, r"x has shape \(2, 5, 9\).*\(6, 4, 3\)"),
        ({"x": (2, 4, 0)}, "length"),
        ({"x": (2, 4, 2)}, "length"),
        ({"x": (1, 4, 1), "weight": (6, 4, 1)}, "more than 1 value per channel"),
        ({"weight": (6, 4)}, r"weight has shape \(6, 4\)"),
        ({"bias": (5,)}, r"bias has shape \(5,\).*\(6,\)"),
        ({"residual": (2, 6, 1)}, r"residual has shape \(2, 6, 1\).*\(2, 6, 7\)"),
        ({"residual": (6, 7)}, r"residual has shape \(6, 7\).*\(2, 6, 7\)"),
    ],
    ids=str,
)
def test_wrong_shapes(device, shapes, message, route):
    kind = {"device": device, "dtype": torch.float64 if route == "float64" else torch.float32}
    shapes = {"x": (2, 4, 9), "weight": (6, 4, 3)} | shapes
    tensors = {name: torch.randn(shape, **kind) for name, shape in shapes.items()}
    with torch.autocast(device.type, torch.bfloat16, enabled=route == "autocast"):
        refused(RuntimeError, message, nn.BatchNorm1d(4, **kind), **tensors)


def test_x_as_a_residual_of_the_wrong_length(device):
    x, weight = torch.randn(2, 4, 9, device=device), torch.randn(4, 4, 3, device=device)
    norm = nn.BatchNorm1d(4, device=device)
    refused(RuntimeError, r"\(2, 4, 9\).*\(2, 4, 7\)", norm, x, weight, residual=x)


def test_norm_of_the_wrong_width(device):
    x, weight = torch.randn(2, 4, 9, device=device), torch.randn(4, 4, 3, device=device)
    refused(RuntimeError, r"\(5,\).*\(4,\)", nn.BatchNorm1d(5, device=device), x, weight)


@pytest.mark.parametrize("odd_type", [torch.float32, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("name", ["weight", "bias", "residual"])
def test_mixed_types(device, name, odd_type):
    shapes = {"x": (2, 4, 9), "weight": (4, 4, 1), "bias": (4,), "residual": (2, 4, 9)}
    tensors = {key: torch.randn(shape, device=device).bfloat16() for key, shape in shapes.items()}
    tensors[name] = tensors[name].to(odd_type)
    refused(RuntimeError, f"{name} has type", nn.BatchNorm1d(4, device=device), **tensors)


def test_norm_narrower_than_x(device):
    x, weight = torch.randn(2, 4, 9, device=device), torch.randn(4, 4, 3, device=device)
    norm = nn.BatchNorm1d(4, device=device).half()
    refused(RuntimeError, "norm's weight has type float16", norm, x, weight)


def test_integer_input():
    x = torch.ones(2, 4, 9, dtype=torch.int64)
    refused(RuntimeError, "int64", nn.BatchNorm1d(4), x, torch.randn(4, 4, 3))


@pytest.mark.gpu
def test_mixed_devices():
    x, weight = torch.randn(2, 4, 9), torch.randn(4, 4, 3)
    refused(RuntimeError, "weight is on cpu", nn.BatchNorm1d(4).cuda(), x.cuda(), weight)
    refused(RuntimeError, "is on cuda:0, but x is on cpu", nn.BatchNorm1d(4).cuda(), x, weight)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dilation": 0}, ValueError, "dilation must be at least 1"),
        ({"dilation": 1.5}, TypeError, "dilation must be an integer"),
        ({"dilation": 2**70}, RuntimeError, "dilation.*too large"),
        ({"padding": -1}, ValueError, "padding must be at least 0"),
        ({"padding": (1, 2, 3)}, ValueError, r"\(left, right\)"),
        ({"padding": "full"}, ValueError, "causal"),
        ({"pre_slope": -0.1}, ValueError, "pre_slope must be finite"),
        ({"mid_slope": math.nan}, ValueError, "mid_slope must be finite"),
        ({"post_slope": "relu"}, TypeError, "post_slope must be a number"),
        ({"padding": 2**39}, RuntimeError, "out of memory"),
    ],
    ids=str,
)
def test_bad_options(options, error, message):
    x, weight = torch.randn(200, 4, 9), torch.randn(4, 4, 3)
    refused(error, message, nn.BatchNorm1d(4), x, weight, **options)


@pytest.mark.gpu
def test_running_out_of_gpu_memory_raises_pytorchs_error():
    x, weight = torch.randn(4, 9, device="cuda"), torch.randn(4, 4, 3, device="cuda")
    x, norm = x.expand(2**20, 4, 9), nn.BatchNorm1d(4).cuda()
    refused(torch.OutOfMemoryError, "CUDA out of memory", norm, x, weight, padding=2**15)


def test_arguments_of_the_wrong_kind():
    x, weight = torch.randn(2, 4, 9), torch.randn(4, 4, 3)
    refused(TypeError, "x must be a tensor", nn.BatchNorm1d(4), x.numpy(), weight)
    refused(TypeError, "weight must be a tensor", nn.BatchNorm1d(4), x, nn.Conv1d(4, 4, 3))
    refused(TypeError, "norm must be a BatchNorm1d", nn.GroupNorm(2, 4), x, weight)


@pytest.mark.parametrize("hooked", [False, True])
def test_module_refuses_what_stock_would_broadcast(hooked):
    block = make_pair("cpu")[0]
    if hooked:
        block.conv.register_forward_hook(lambda *_: None)
    with pytest.raises(RuntimeError, match=r"\(8, 8\).*\(N, [8C], L\)"):
        block(torch.randn(8, 8))
    assert block.norm.num_batches_tracked.item() == 0


@pytest.mark.parametrize("name", ["channels", "kernel_size", "dilation"])
def test_module_refuses_sizes_below_one(name):
    with pytest.raises(ValueError, match=f"{name} must be at least 1"):
        atrous.DilatedResidualBlock(**{"channels": 4, name: 0})


def test_numpy_numbers_are_accepted():
    x, weight = torch.randn(2, 4, 9), torch.randn(4, 4, 3)
    two, half = np.int64(2), np.float32(0.5)
    y = atrous.conv_block(x, weight, dilation=two, padding=(two, np.int32(1)), pre_slope=half)
    assert_identical(y, atrous.conv_block(x, weight, dilation=2, padding=(2, 1), pre_slope=0.5))
    assert atrous.DilatedResidualBlock(two * two, two, two)(x).shape == x.shape
