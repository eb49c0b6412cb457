"""Loads the compiled library, and names its operators and their flags."""

import array
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from atrous._layer import Layer

# The bits of `flags`. bindings/torch/call.hpp has the same layout.
RUNNING_STATISTICS = 1
BATCH_STATISTICS = 2
CUMULATIVE_AVERAGE = 4
RESIDUAL_IS_X = 8
ALLOW_TF32 = 16
AUTOCAST = 32
KEEPS_SIGNS = 64
BACKEND_SHIFT = 8
SHARED_MEMORY_SHIFT = 16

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
forward: Callable[..., tuple[Tensor, Tensor | None, Tensor | None]] = _kernel("_forward")
backward: Callable[..., list[Tensor]] = _kernel("_backward")
batch_moments: Callable[..., Tensor] = _kernel("_batch_moments")
add_statistics_gradient: Callable[..., None] = _kernel("_add_statistics_gradient")


@functools.lru_cache(maxsize=4096)
def pack_settings(layer: Layer, eps: float, momentum: float, flags: int) -> Tensor:
    """A call's scalars as one operator argument, which is quicker to pass than twelve."""
    geometry = layer.dilation, layer.pad_left, layer.pad_right
    values = (*geometry, *layer.pre, *layer.mid, *layer.post, eps, momentum, flags)
    return torch.frombuffer(array.array("d", values), dtype=torch.float64)


_precision_of = torch._C._get_fp32_precision_getter
# os.environ's own dictionary, which is ten times as quick to ask.
_environment: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]
_TF32_OVERRIDE = b"NVIDIA_TF32_OVERRIDE"


def tf32_flag(x: Tensor) -> int:
    """ALLOW_TF32 if cuDNN could use TF32 for `x`, else 0."""
    return ALLOW_TF32 if x.is_cuda and cudnn_uses_tf32() else 0


def cudnn_uses_tf32() -> bool:
    return (
        # Both forms of the setting end up here, while reading `cudnn.allow_tf32` can raise.
        _precision_of("cuda", "conv") == "tf32"
        and torch._C._get_cudnn_enabled()
        and _environment.get(_TF32_OVERRIDE) != b"0"
    )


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
