"""The least time that the hardware allows a case, from rates measured in the same run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from atrous import _native
from atrous._cli.bench.cases import Case
from atrous._cli.options import DTYPES
from atrous._cli.timing import median_seconds

# Passes over an activation, and convolutions. Batch statistics cost the forward pass one more read
# of x. The backward pass reads x and dy for its own reductions, reads both again and writes dx.
_WORK = {"inference": (2, 1), "train-forward": (3, 1), "train-step": (8, 3)}
_STREAMED_BYTES = 1 << 30
_MATMUL_SIZE = 8192


@dataclass(frozen=True)
class Rates:
    flops: dict[str, float]
    bytes_per_second: float | None = None

    def floor_seconds(self, case: Case) -> float:
        passes, convolutions = _WORK[case.mode]
        elements = math.prod(case.shape.of_input)
        flop = 2 * convolutions * elements * case.shape.channels * case.shape.kernel_size
        traffic = passes * elements * DTYPES[case.dtype].itemsize
        return max(flop / self.flops[case.dtype], traffic / (self.bytes_per_second or math.inf))


def measure_rates(device: torch.device, dtypes: Sequence[str]) -> Rates:
    if device.type == "cpu":
        # The CPU kernels compute every type in fp32.
        return Rates(dict.fromkeys(dtypes, max(_native.cpu_fma_flops() for _ in range(3))))
    streaming = _streaming_rate(device)
    return Rates({dtype: _matmul_rate(device, DTYPES[dtype]) for dtype in dtypes}, streaming)


def _streaming_rate(device: torch.device) -> float:
    source = torch.randn(_STREAMED_BYTES // 4, device=device)
    target = torch.empty_like(source)
    ways = (lambda: target.copy_(source), lambda: torch.neg(source, out=target))
    return 2 * source.nbytes / min(median_seconds([way], device) for way in ways)


def _matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    a, b = torch.randn(2, _MATMUL_SIZE, _MATMUL_SIZE, device=device, dtype=dtype)
    return float(2 * _MATMUL_SIZE**3) / median_seconds([lambda: a @ b.T], device)
