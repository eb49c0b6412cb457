"""The shapes that PyTorch runs faster than our kernels. docs/fuse.md has the measurements."""

from collections.abc import Sequence

import torch
from torch import Tensor

from atrous._fuse.graph import Geometry, Obstacle

HAS_AMX: bool = torch.cpu._is_amx_tile_supported()

ADVICE = "Nothing needs to change. docs/fuse.md lists such cases."

_FILLS_AMX = 64  # Channels, on both sides.
_SHORT_ROW, _LARGE_BATCH = 16, 16
_WIDE = 512  # Channels.
_MOST_LINEAR_WEIGHTS = 2**20

_WIDE_STRIDE = Obstacle(
    "PyTorch is faster for a wide, strided float32 layer", "Use float16 or bfloat16."
)
_AMX = Obstacle("PyTorch is faster in bfloat16 on a CPU with AMX", ADVICE)
_SHORT_ROWS = Obstacle("PyTorch is faster in bfloat16 on many short rows", ADVICE)
_LARGE_LINEAR = Obstacle("PyTorch is faster for a large one", ADVICE)
_EXACT_LINEAR = Obstacle(
    "PyTorch is faster in float32 without TF32",
    "Use float16 or bfloat16, or allow TF32 for both convolutions and matrix products.",
)


def of_any_layer(
    dtype: torch.dtype, device: torch.device, filters: Sequence[int]
) -> Obstacle | None:
    uses_amx = HAS_AMX and dtype is torch.bfloat16 and device.type == "cpu"
    return _AMX if uses_amx and min(filters[:2]) >= _FILLS_AMX else None


def of_a_block(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Obstacle | None:
    """`dtype` is the one that it computes in."""
    if not (dtype is torch.bfloat16 and x.is_cpu and x.dim() == weight.dim() == 3):
        return None
    if not (torch.is_grad_enabled() or torch.compiler.is_compiling()):
        batch, _, length = x.shape
        if batch >= _LARGE_BATCH and length <= _SHORT_ROW and weight.shape[2] > 1:
            return _SHORT_ROWS
    return of_any_layer(dtype, x.device, weight.shape)


def of_a_lone_convolution(
    dtype: torch.dtype, device: torch.device, filters: Sequence[int], geometry: Geometry
) -> Obstacle | None:
    is_dense = geometry.groups == 1 and not geometry.transposed
    is_wide_stride = is_dense and geometry.stride > 1 and filters[1] >= _WIDE and filters[2] > 1
    is_slower = is_wide_stride and device.type == "cuda" and dtype is torch.float32
    return _WIDE_STRIDE if is_slower else None


def of_a_trained_layer(
    dtype: torch.dtype, device: torch.device, filters: Sequence[int], geometry: Geometry
) -> Obstacle | None:
    """With one tap a phase, training stages each value for too little arithmetic."""
    has_one_tap = filters[2] < 2 * geometry.stride
    return of_a_lone_convolution(dtype, device, filters, geometry) if has_one_tap else None


def trains_as_a_network(x: Tensor, steps: int, layers: Sequence[Geometry | None]) -> bool:
    """Whether a stretch pays for its autograd node. Blocks, or PyTorch, take less of the host."""
    if len(layers) != 1:
        return x.is_cpu or steps > 2 or not layers
    (geometry,) = layers
    if not x.is_cpu or geometry is None or geometry.fits_a_block:
        return False
    return x.dim() == 3 and x.size(1) > 1  # A stem on raw audio has too little to multiply.


def of_a_linear_layer(
    dtype: torch.dtype, device: torch.device, weights: int, may_use_tf32: bool
) -> Obstacle | None:
    if device.type != "cuda":
        return None
    if dtype is torch.float32 and not may_use_tf32:  # A network has one precision throughout, too.
        return _EXACT_LINEAR
    return _LARGE_LINEAR if weights > _MOST_LINEAR_WEIGHTS else None
