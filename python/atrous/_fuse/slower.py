"""The shapes that PyTorch runs faster than our kernels. docs/fuse.md has the measurements."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from atrous._fuse.graph import Geometry, Obstacle
from atrous._native import cudnn_uses_tf32

HAS_AMX: bool = torch.cpu._is_amx_tile_supported()
HAS_BF16: bool = torch.cpu._is_avx512_bf16_supported()

ADVICE = "Nothing needs to change. docs/fuse.md lists such cases."

_FILLS_AMX = 64  # Channels, on both sides.
_FILLS_VECTORS = 32  # Input channels.
_SHORT_ROW, _LARGE_BATCH = 16, 16
_WIDE = 512  # Channels.
LEAST_TO_NEED_TF32 = 256  # Channels, on both sides.
_FILLS_A_GPU = 2**21  # Output values.
_WORTH_DECLINING = 2**31  # Multiply-adds. Handing a lone block back takes the host's time.
_MOST_LINEAR_WEIGHTS = 2**20
TF32_GAIN = 10  # Over float32 arithmetic.

_WIDE_STRIDE = Obstacle(
    "PyTorch is faster for a wide, strided float32 layer", "Use float16 or bfloat16."
)
_AMX = Obstacle("PyTorch is faster in bfloat16 on a CPU with AMX", ADVICE)
_SHORT_ROWS = Obstacle("PyTorch is faster in bfloat16 on many short rows", ADVICE)
_UNEVEN = Obstacle("PyTorch is faster, since the stride doesn't divide the kernel size", ADVICE)
_LARGE_LINEAR = Obstacle("PyTorch is faster for a large one", ADVICE)
SCRAPS = Obstacle("PyTorch is faster on a small input, since it runs most layers nearby", ADVICE)
EXACT_LAYER = Obstacle(
    "PyTorch is faster for a wide layer without TF32", "Use float16 or bfloat16, or allow TF32."
)
EXACT_LINEAR = Obstacle(
    "PyTorch is faster in float32 without TF32",
    "Use float16 or bfloat16, or allow TF32 for both convolutions and matrix products.",
)
AS_A_BLOCK_TOO = SCRAPS, EXACT_LAYER  # After other obstacles to a network, a block still pays.


def advice_for(reason: str) -> str | None:
    """Of a block that declined, which notes only its reason."""
    return dict(why[:2] for why in (_AMX, _SHORT_ROWS, EXACT_LAYER)).get(reason)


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


def of_an_uneven_layer(
    dtype: torch.dtype, device: torch.device, filters: Sequence[int], geometry: Geometry, steps: int
) -> Obstacle | None:
    """Holds only where such layers are most of a stretch, which has this many steps."""
    stride, (_, inputs, taps) = geometry.stride, filters
    is_uneven = not geometry.transposed and taps > stride and taps % stride != 0
    if not (is_uneven and device.type == "cpu" and inputs >= _FILLS_VECTORS):
        return None
    loses_pairs = HAS_BF16 and dtype is torch.bfloat16 and taps > 2 * stride
    return _UNEVEN if steps <= 2 or loses_pairs else None


def trains_as_a_network(x: Tensor, steps: int, layers: Sequence[Geometry | None]) -> bool:
    """Whether a stretch pays for its autograd node. Blocks, or PyTorch, take less of the host."""
    if len(layers) != 1:
        return x.is_cpu or steps > 2 or not layers
    (geometry,) = layers
    if not x.is_cpu or geometry is None or geometry.fits_a_block:
        return False
    return x.dim() == 3 and x.size(1) > 1  # A stem on raw audio has too little to multiply.


def of_a_linear_layer(
    dtype: torch.dtype, device: torch.device, may_use_tf32: bool
) -> Obstacle | None:
    is_exact = dtype is torch.float32 and not may_use_tf32  # A network has one precision, too.
    return EXACT_LINEAR if is_exact and device.type == "cuda" else None


def of_a_large_linear_layer(device: torch.device, weights: int) -> Obstacle | None:
    return _LARGE_LINEAR if device.type == "cuda" and weights > _MOST_LINEAR_WEIGHTS else None


def most_hidden_work(device: torch.device, trains: bool) -> float:
    """How many of a forward's multiply-adds the GPU does while the host issues one step."""
    if device.type != "cuda":
        return 0
    return 2e9 if trains else 4e9


class Phases(NamedTuple):
    """A dense layer as the kernels see it: of stride 1, with its phases as channels."""

    outputs: int
    inputs: int
    taps: int

    @staticmethod
    def of(filters: Sequence[int], geometry: Geometry) -> "Phases":
        stride, (first, second, taps) = geometry.stride, filters
        channels = (second * stride, first) if geometry.transposed else (first, second * stride)
        return Phases(*channels, -(-taps // stride))

    @property
    def may_need_tf32(self) -> bool:
        return min(self.outputs, self.inputs) >= LEAST_TO_NEED_TF32

    def needs_tf32(self, positions: int, trains: bool) -> bool:
        """Without it, each tile takes three turns for each 8 inputs, however few the taps."""
        if not self.may_need_tf32:
            return False
        is_short = positions * self.outputs < _FILLS_A_GPU
        if max(self.outputs, self.inputs) >= _WIDE:
            return is_short or self.taps <= 2 + trains
        return not trains if is_short else self.taps == 1  # A step saves more of the host's time.


def block_needs_tf32(x: Tensor, weight: Tensor) -> bool:
    """And doesn't get it."""
    if not (x.is_cuda and x.dtype is torch.float32 and x.dim() == 3) or cudnn_uses_tf32():
        return False
    phases, positions = Phases(*weight.shape), x.size(0) * x.size(2)
    if phases.inputs < 2 * _WIDE and positions * weight.numel() < _WORTH_DECLINING:
        return False
    trains = torch.is_grad_enabled() and (weight.requires_grad or x.requires_grad)
    return phases.needs_tf32(positions, trains)
