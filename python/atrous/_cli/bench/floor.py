"""The least time that the hardware allows a case."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from atrous import _native
from atrous._cli.bench.cases import Case
from atrous._cli.bench.operations import OPERATIONS
from atrous._cli.options import DTYPES, Shape
from atrous._cli.timing import MOST_COPIES, median_seconds, peer_settings

_STREAMED_BYTES = 1 << 30
_MATMUL_SIZE = 8192
_SPECTRAL_PRODUCTS = 1.5  # For a whole filter, with endless segments and free transforms.
_HOPPER = (9, 0)
_HOPPER_FLOP_A_CYCLE = {"tf32": 2048, "fp16": 4096, "bf16": 4096}  # For each multiprocessor.


@dataclass(frozen=True)
class Rates:
    flops: dict[str, float]  # By the operands' type.
    bytes_per_second: float | None = None
    cache_bytes: int = 0

    def best_with(self, other: "Rates") -> "Rates":
        flops = {
            operands: max(rate, other.flops[operands]) for operands, rate in self.flops.items()
        }
        streaming = max(self.bytes_per_second or 0, other.bytes_per_second or 0) or None
        return Rates(flops, streaming, self.cache_bytes)


class Arithmetic(NamedTuple):
    """How a convolution multiplies."""

    operands: str
    products: float = 1  # For each one in the definition of a convolution.


def arithmetic_of(case: Case, backend: str, tf32: bool) -> list[Arithmetic]:
    """For the forward pass and, in a training step, the input's and the weight's gradients.

    Where a back end chooses by the shape, this is the fastest of its choices.
    """
    if backend.startswith("cpu"):
        direct = 0.5 if (backend, case.dtype) == ("cpu_avx512", "bf16") else 1
        spectral = _SPECTRAL_PRODUCTS / case.shape.kernel_size
        forward = input_gradient = weight_gradient = Arithmetic("fp32", min(direct, spectral))
    elif case.dtype != "fp32":
        forward = input_gradient = weight_gradient = Arithmetic(case.dtype)
    else:
        forward = input_gradient = weight_gradient = Arithmetic("tf32", 1 if tf32 else 3)
        if tf32 and backend == "cuda_wgmma" and OPERATIONS[case.operation].has_norm:
            forward = Arithmetic("fp16")
    return [forward, input_gradient, weight_gradient] if case.mode == "train-step" else [forward]


def floor_seconds(case: Case, backend: str, tf32: bool, rates: Rates) -> float:
    flop = 2 * _multiply_adds(case.shape)
    multiplying = sum(
        flop * products / rates.flops[operands]
        for operands, products in arithmetic_of(case, backend, tf32)
    )
    moving = _bytes_moved(case, rates.cache_bytes) / (rates.bytes_per_second or math.inf)
    return max(multiplying, moving)


def _multiply_adds(shape: Shape) -> int:
    """Those that read padding can be skipped, so they don't count."""
    left = (shape.kernel_size - 1) * shape.dilation // 2
    offsets = (tap * shape.dilation - left for tap in range(shape.kernel_size))
    reads = sum(max(shape.length - abs(offset), 0) for offset in offsets)
    return shape.batch * shape.channels**2 * reads


def _bytes_moved(case: Case, cache_bytes: int) -> int:
    size = math.prod(case.shape.of_input) * DTYPES[case.dtype].itemsize
    has_statistics = case.training and OPERATIONS[case.operation].has_norm
    is_step = case.mode == "train-step"
    passes = 4 if is_step else 2  # Over x and y, then dy and dx.
    if MOST_COPIES * passes * size <= cache_bytes:
        return 0
    # Reading a tensor again is free while the cache can hold it.
    if has_statistics and size > cache_bytes:
        passes += 1
    if is_step and 2 * size > cache_bytes:
        # The backward pass reads x. For the norm's sums, it first reads both x and dy.
        passes += 3 if has_statistics else 1
    return passes * size


def measure_rates(device: torch.device, operand_types: Iterable[str]) -> Rates:
    if device.type == "cpu":
        return Rates({"fp32": max(_native.cpu_fma_flops() for _ in range(3))})
    streaming = _streaming_rate(device)
    flops = {operands: _tensor_core_rate(device, operands) for operands in operand_types}
    return Rates(flops, streaming, torch.cuda.get_device_properties(device).L2_cache_size)


def _streaming_rate(device: torch.device) -> float:
    source = torch.randn(_STREAMED_BYTES // 4, device=device)
    target = torch.empty_like(source)
    ways = (lambda: target.copy_(source), lambda: torch.neg(source, out=target))
    return 2 * source.nbytes / min(median_seconds([way], device) for way in ways)


def _tensor_core_rate(device: torch.device, operands: str) -> float:
    gpu = torch.cuda.get_device_properties(device)
    if (gpu.major, gpu.minor) == _HOPPER:
        # A matrix product is no ceiling here: it meets the power limit, and long kernels beat it.
        cycles_a_second = gpu.multi_processor_count * gpu.clock_rate * 1e3
        return float(cycles_a_second * _HOPPER_FLOP_A_CYCLE[operands])
    dtype = torch.float32 if operands == "tf32" else DTYPES[operands]
    a, b = torch.randn(2, _MATMUL_SIZE, _MATMUL_SIZE, device=device, dtype=dtype)
    with peer_settings(tf32=True):
        return float(2 * _MATMUL_SIZE**3) / median_seconds([lambda: a @ b.T], device)
