"""Lists, forces and reports back ends, and decides what goes to stock PyTorch."""

import contextlib
import operator
import sys
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.autograd import forward_ad

from atrous import _native
from atrous._interception import active_mode

STOCK_NAME = "pytorch"
STOCK = -1
KERNEL_TYPES = (torch.float32, torch.bfloat16, torch.float16)
_OLDEST_CAPABILITY = (8, 0)

# The flag bits of the forced back end, or STOCK. Process-wide, like PyTorch's own back-end
# switches, so that it reaches a forward that checkpointing repeats on autograd's threads.
forced = 0
# Indices of the GPUs met so far.
usable_gpus: set[int] = set()
_old_gpus: set[int] = set()


def _ids_by_name(cuda_index: int) -> dict[str, int]:
    ids = _native.ops._list_backends(cuda_index)
    return {_native.ops._backend_name(backend): backend for backend in ids}


def backends(device: torch.device | str | int) -> list[str]:
    """The back ends that can run on `device`, fastest first. Empty if atrous has none for it."""
    device = torch.device(device)
    if device.type == "cpu":
        return list(_ids_by_name(-1))
    if device.type != "cuda" or not torch.cuda.is_available():
        return []
    index = torch.cuda.current_device() if device.index is None else device.index
    return list(_ids_by_name(index)) if index < torch.cuda.device_count() else []


def _flags_of(name: str, shared_memory_limit: int | None) -> int:
    ids = _ids_by_name(-1)
    if name not in ids and name != STOCK_NAME and torch.cuda.is_available():
        for index in range(torch.cuda.device_count()):
            ids |= _ids_by_name(index)
            if name in ids:
                break
    if name not in ids and name != STOCK_NAME:
        available = ", ".join([*ids, STOCK_NAME])
        raise ValueError(f"the back end {name!r} is not available. This machine has: {available}")
    limit = 0
    if shared_memory_limit is not None:
        limit = operator.index(shared_memory_limit)
        if not 0 < limit < 2**31:
            raise ValueError(f"shared_memory_limit must be 1 to 2**31 - 1 bytes, but is {limit}")
        if not name.startswith("cuda"):
            raise ValueError(f"shared_memory_limit is for CUDA back ends, not for {name!r}")
    if name == STOCK_NAME:
        return STOCK
    return ids[name] << _native.BACKEND_SHIFT | limit << _native.SHARED_MEMORY_SHIFT


@contextlib.contextmanager
def use_backend(name: str, *, shared_memory_limit: int | None = None) -> Iterator[None]:
    """Forces a back end, in all threads. A backward pass uses the back end of its forward.

    Args:
        name: One of `backends(device)`, or "pytorch" for stock PyTorch.
        shared_memory_limit: The most bytes of shared memory that a CUDA block may use.
    """
    global forced
    previous, forced = forced, _flags_of(name, shared_memory_limit)
    try:
        yield
    finally:
        forced = previous


def last_backend() -> str | None:
    """The back end of this process's latest pass: "pytorch" for stock, None before the first."""
    backend = _native.ops._last_backend()
    if backend == STOCK:
        return STOCK_NAME
    return str(_native.ops._backend_name(backend)) if backend else None


def note_stock() -> None:
    """Makes `last_backend` say "pytorch", without leaving an operator in a traced graph."""
    if not (torch.compiler.is_compiling() or torch._C._is_tracing()):
        with torch._C._DisableTorchDispatch():
            _native.ops._set_last_backend(STOCK)


def _is_old_gpu(index: int) -> bool:
    if index not in usable_gpus and index not in _old_gpus:
        if torch.cuda.get_device_capability(index) >= _OLDEST_CAPABILITY:
            usable_gpus.add(index)
        else:
            _old_gpus.add(index)
            warnings.warn(
                f"atrous needs compute capability 8.0 or later, so cuda:{index} "
                f"({torch.cuda.get_device_name(index)}) runs stock PyTorch",
                stacklevel=2,
            )
    return index in _old_gpus


# What torch.compiler.assume_constant_result does, without its second of imports.
_is_old_gpu._dynamo_marked_constant = True  # type: ignore[attr-defined]


def stock_reason(x: Tensor) -> str | None:
    """Why a block would run on stock PyTorch for this input, or None if it would not."""
    return context_reason() or tensor_reason(x)


def context_reason() -> str | None:
    """Why any block would run on stock PyTorch just now."""
    if forced == STOCK:
        return 'use_backend("pytorch") is active'
    if torch._C._are_functorch_transforms_active():
        return "a torch.func transform is active"
    if forward_ad._current_level >= 0:
        return "forward-mode differentiation is active"
    if not torch.compiler.is_compiling() and torch._C._is_tracing():
        return "torch.jit.trace is active"
    if _exports_to_onnx():
        return "torch.onnx.export is active"
    if (mode := active_mode()) is not None:
        return f"{mode} intercepts PyTorch's calls"
    return None


def _exports_to_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


_exports_to_onnx._dynamo_marked_constant = True  # type: ignore[attr-defined]


def tensor_reason(x: Tensor) -> str | None:
    """Why a block would always run on stock PyTorch for this input."""
    if x.dtype not in KERNEL_TYPES:
        return f"atrous has no kernels for {x.dtype}"
    if not (x.is_cpu or x.is_cuda):
        return f"atrous has no kernels for {x.device.type} devices"
    if x.is_cuda and torch.version.hip is not None:
        return "atrous has no kernels for ROCm devices"
    if x.is_cuda and _is_old_gpu(x.device.index):
        return "atrous needs a GPU of compute capability 8.0 or later"
    return None
