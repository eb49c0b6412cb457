"""Loads the compiled library, and names its operators and their flags."""

import array
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

# The bits of `flags`. bindings/torch/call.hpp has the same layout.
RUNNING_STATISTICS = 1
BATCH_STATISTICS = 2
CUMULATIVE_AVERAGE = 4
RESIDUAL_IS_X = 8
ALLOW_TF32 = 16
AUTOCAST = 32
BACKEND_SHIFT = 8
SHARED_MEMORY_SHIFT = 16

# dilation, pad_left, pad_right, pre_slope, mid_slope, post_slope
Options = tuple[int, int, int, float, float, float]

_LIBRARY_FILE = Path(__file__).with_name("libatrous_torch.so")
if not _LIBRARY_FILE.exists():
    raise ImportError(f"{_LIBRARY_FILE} is missing. Build atrous with `pip install .`")
torch.ops.load_library(str(_LIBRARY_FILE))

ops = torch.ops.atrous
library = torch.library.Library("atrous", "FRAGMENT")


def _kernel(name: str) -> Callable[..., Any]:
    """The operator, without the layers that only cost time: callers see to autograd."""
    library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    kernel: Callable[..., Any] = getattr(ops, name).default._op
    return kernel


infer: Callable[..., Tensor] = _kernel("_infer")
forward: Callable[..., tuple[Tensor, Tensor | None]] = _kernel("_forward")
backward: Callable[..., list[Tensor]] = _kernel("_backward")
batch_moments: Callable[..., Tensor] = _kernel("_batch_moments")
add_statistics_gradient: Callable[..., None] = _kernel("_add_statistics_gradient")


@functools.lru_cache(maxsize=4096)
def pack_settings(options: Options, eps: float, momentum: float, flags: int) -> Tensor:
    """A call's scalars as one operator argument, which is quicker to pass than nine."""
    values = array.array("d", (*options, eps, momentum, flags))
    return torch.frombuffer(values, dtype=torch.float64)


_precision_of = torch._C._get_fp32_precision_getter


def tf32_flag(x: Tensor) -> int:
    """ALLOW_TF32 if cuDNN could use TF32 for `x`, else 0."""
    # Both forms of the setting end up here, while reading `cudnn.allow_tf32` can raise.
    if x.is_cuda and _precision_of("cuda", "conv") == "tf32":
        return ALLOW_TF32
    return 0


def raise_if_out_of_memory(error: RuntimeError) -> None:
    """Restores the exception type that the stable ABI loses."""
    if str(error).startswith("CUDA out of memory"):
        raise torch.OutOfMemoryError(str(error)) from None


def cuda_version() -> str | None:
    """The CUDA toolkit that built the library, or None for a build without CUDA."""
    return str(ops._cuda_version()) or None


def cpu_fma_flops() -> float:
    """Measures the peak rate of fp32 multiply-adds on PyTorch's threads, in FLOP/s."""
    return float(ops._cpu_fma_flops())
