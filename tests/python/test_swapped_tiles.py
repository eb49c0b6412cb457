"""Hopper's 96-channel tiles. Other back ends run the same shapes."""

import dataclasses
import math

import pytest
import torch
from block_cases import TYPES, Case, check, type_name
from block_models import make_pair
from plans import steered

each_16_bit_type = pytest.mark.parametrize("dtype", TYPES[1:], ids=type_name)

# Batch, input channels, output channels, length, taps and dilation.
SHAPES = {
    "two or three tiles a block": (7, 96, 96, 10001, 5, 3),
    "aligned rows": (5, 96, 96, 15000, 5, 3),
    "ragged rows that do not overlap": (130, 96, 96, 190, 5, 3),
    "weights with every stage": (8, 90, 90, 6002, 11, 3),
    "two channel tiles with spare rows": (8, 136, 136, 4346, 5, 3),
    "three channel tiles": (4, 264, 264, 7307, 5, 8),
    "one stage": (16, 16, 96, 5003, 21, 1),
    "one step": (8, 300, 96, 6000, 1, 1),
    "fewest channels": (8, 300, 65, 6000, 2, 7),
}


@pytest.fixture(autouse=True)
def _swapped(gpu_target, request):
    is_hopper = request.node.callspec.params["gpu_target"] == "cuda_wgmma"
    with steered("swapped=1" if is_hopper else ""):
        yield


def case_of(name, **options):
    batch, channels, out_channels, *rest = SHAPES[name]
    residual = "x" if channels == out_channels else "other"
    return dataclasses.replace(
        Case(batch, channels, *rest, out_channels, residual=residual), **options
    )


@each_16_bit_type
@pytest.mark.parametrize("name", SHAPES)
def test_shape(gpu_target, name, dtype):
    check(case_of(name, dtype=dtype, norm="running"), gpu_target)


@pytest.mark.parametrize("name", ["two or three tiles a block", "aligned rows"])
@pytest.mark.parametrize(
    "options",
    [
        {"residual": None, "bias": False, "norm": None},
        {"residual": "cropped", "padding": (12, 0)},
        {"slopes": (0.1, 0.2, 0.0)},
        {"offset": 3},
    ],
    ids=str,
)
def test_options(gpu_target, name, options):
    check(case_of(name, dtype=torch.bfloat16, **options), gpu_target)


@pytest.mark.gpu
@pytest.mark.parametrize("gpu_target", ["cuda_wgmma"], indirect=True)
@pytest.mark.parametrize("length", [369, 370, 371, 374, 375, 377, 497, 499])
def test_rows_that_end_inside_an_overlap(gpu_target, length):
    """Tiles of 184 positions share the next one's first few."""
    with steered("swapped=1 overlaps=1", multiprocessors=3):
        check(Case(4, 96, length, 5, 3, dtype=torch.bfloat16), gpu_target)


@pytest.mark.memcheck
@pytest.mark.parametrize("length", [1346, 1352])
def test_edges(gpu_target, length):
    # References on the CPU keep cuDNN's kernels from being loaded under the sanitizer.
    check(Case(8, 136, length, 5, 3, dtype=torch.bfloat16), gpu_target, torch.device("cpu"))


@each_16_bit_type
@torch.no_grad()
def test_nan_crosses_tiles_only_by_its_taps(gpu_target, dtype):
    block = make_pair(gpu_target, 96, 5, 3, dtype=dtype)[0].eval()
    x = torch.randn(7, 96, 10001, device=gpu_target, dtype=dtype)
    x[3, 70, 184] = math.nan
    expected = torch.zeros_like(x, dtype=torch.bool)
    expected[3, :, 178:191:3] = True
    assert torch.equal(block(x).isnan(), expected)


@torch.no_grad()
def test_repeated_calls_give_identical_bits(gpu_target):
    block = make_pair(gpu_target, 96, 5, 3, dtype=torch.bfloat16)[0].eval()
    x = torch.randn(24, 96, 10001, device=gpu_target, dtype=torch.bfloat16)
    first = block(x)
    assert all(torch.equal(block(x), first) for _ in range(300))
