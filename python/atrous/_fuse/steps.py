"""What a program calls: a block that runs in our kernels if the real tensors let it."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from atrous import _backends
from atrous._backends import note_stock, tensor_reason
from atrous._block import (
    SUBCLASS,
    autocast_type,
    is_usual_input,
    is_usual_norm,
    keep_unless_saved,
    run_eagerly,
    run_kernels,
)
from atrous._fuse import slower
from atrous._fuse.graph import Location, Obstacle
from atrous._interception import PLAIN_TYPES, REAL_TYPES, are_plain
from atrous._journal import journal, note
from atrous._layer import Layer, same_padding
from atrous._norm import NO_NORM, NormState, read_norm
from atrous._stock import output_shape


class Site(NamedTuple):
    """A convolution or a forward, as `explain` shows it."""

    owner: int  # The serial number of the fused module that ran it.
    module: str  # A path below that one.
    steps: str = ""  # What its block does.
    notes: tuple[Obstacle, ...] = ()  # What was left out.
    location: Location | None = None


class FunctionalNorm:
    """The arguments of `F.batch_norm`, laid out as in the module that a block expects."""

    def __init__(
        self,
        mean: Tensor | None,
        var: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
    ) -> None:
        self._parameters = {"weight": weight, "bias": bias}
        self._buffers = {"running_mean": mean, "running_var": var, "num_batches_tracked": None}
        self.training = training
        self.momentum, self.eps, self.track_running_stats = momentum, eps, mean is not None


class Keep(Enum):
    """When the backward pass needs a copy of x, which stock PyTorch lets the forward change."""

    ALWAYS = auto()
    WITHOUT_GRADIENT = auto()  # The first step saves x whenever that step has a gradient.
    IF_COPIED = auto()  # The convolution saves x, unless it pads or casts it first.


@dataclass(slots=True)
class Step:
    site: Site
    layer: Layer
    pads_same: bool = False  # Adds the padding that keeps the length.
    adds: bool = False
    adds_in_place: bool = False
    keeps_x: Keep | None = None
    keeps_y: bool = False
    # The kernels check all shapes anyway, but they refuse slowly. Once they have, we check first.
    is_wary: bool = False

    def run(self, x: Any, weight: Any, bias: Any, norm: Any, residual: Any, usual: bool) -> Any:
        """The result, or None to leave the steps to PyTorch. `usual` is `is_usual_context()`."""
        state = NO_NORM if norm is None else read_norm(norm)
        if not (
            usual
            and not self.is_wary
            and is_usual_input(x)
            and type(weight) in REAL_TYPES
            and type(bias) in REAL_TYPES
            and (norm is None or is_usual_norm(norm, state))
            and (x.dtype is not torch.bfloat16 or slower.of_a_block(x, weight, x.dtype) is None)
            and (not self.adds or (type(residual) is Tensor and has_rows_in_order(residual)))
        ):
            return self._run_with_care(x, weight, bias, norm, state, residual)
        filters = weight.shape
        is_wide = len(filters) == 3 and filters[1] >= slower.LEAST_TO_NEED_TF32
        if is_wide and slower.block_needs_tf32(x, weight):
            return self._decline(x, weight, slower.EXACT_LAYER.reason)
        try:
            layer = self.layer_for(filters[-1]) if self.pads_same else self.layer
            kept = x if self.keeps_x is None else self._keep(x, state, filters[-1])
            y = run_eagerly(kept, weight, bias, state, residual, layer, _backends.forced)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # Nothing has changed.
            self.is_wary = True
            return self._run_with_care(x, weight, bias, norm, state, residual)
        if (entries := journal.entries) is not None:
            entries.append((self.site, y.numel() * filters[1] * filters[2], None))
        return y.clone() if self.keeps_y and is_grad_enabled() else y

    def _run_with_care(
        self, x: Any, weight: Any, bias: Any, norm: Any, state: NormState, residual: Any
    ) -> Any:
        if not are_plain(x, weight, bias, *state[:4]):
            return self._decline(x, weight, SUBCLASS)
        if (reason := tensor_reason(x)) is not None:
            return self._decline(x, weight, reason)
        if x.dim() != 3 or weight.dim() != 3:
            return self._decline(x, weight, "its input has no batch dimension")
        layer = self.layer_for(weight.shape[2])
        shape = output_shape(x, weight, layer)
        if x.shape[2] < 1 or shape[2] < 1:
            return self._decline(x, weight, "its output is empty")
        if obstacle := slower.of_a_block(x, weight, autocast_type(x) or x.dtype):
            return self._decline(x, weight, obstacle.reason)
        if self.adds and not self._can_add(x, residual, shape):
            return None
        kept = x if self.keeps_x is None else self._keep(x, state, weight.shape[2])
        if is_grad_enabled() and _autocast_narrows(weight):
            weight = weight.clone()  # Stock PyTorch saves a cast, so the optimiser may step early.
        try:
            y = run_kernels(kept, weight, bias, norm, residual, layer)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as refusal:  # Stock PyTorch runs it, or says why not.
            return self._decline(x, weight, str(refusal))
        if not is_dynamo_compiling():
            note(self.site, weight, y)
        return y.clone() if self.keeps_y and is_grad_enabled() else y

    def layer_for(self, taps: int) -> Layer:
        dilation, pad_left, pad_right, pre, mid, post = self.layer
        left, right = same_padding(taps, dilation) if self.pads_same else (0, 0)
        return Layer(dilation, pad_left + left, pad_right + right, pre, mid, post)

    def _decline(self, x: Any, weight: Any, reason: str) -> None:
        """A step that adds is followed by the same without the sum, which speaks for both."""
        if self.adds or is_dynamo_compiling():
            return
        note_stock()
        if (entries := journal.entries) is not None:
            entries.append((self.site, _multiply_adds(x, weight), reason))

    def _can_add(self, x: Tensor, residual: Any, shape: tuple[int, int, int]) -> bool:
        """Whether the sum has the convolution's own shape, type and layout."""
        return (
            type(residual) in PLAIN_TYPES
            and residual.shape == shape
            and residual.dtype is x.dtype
            and has_rows_in_order(residual)
            # `conv(x) += residual` keeps the narrower type.
            and not (self.adds_in_place and _autocast_narrows(x))
        )

    def _keep(self, x: Tensor, state: NormState, taps: int) -> Tensor:
        if not is_grad_enabled():
            return x
        if self.keeps_x is Keep.WITHOUT_GRADIENT:
            return keep_unless_saved(x, state)
        if self.keeps_x is Keep.IF_COPIED:
            left, right = same_padding(taps, self.layer.dilation)
            pads = self.pads_same and left != right
            return x.clone() if pads or (self.adds and _autocast_narrows(x)) else x
        return x.clone()


def has_rows_in_order(x: Tensor) -> bool:
    """Whether PyTorch would make a sum with `x` contiguous."""
    return x.is_contiguous() or (x.dim() == 3 and x.stride(0) > x.stride(1) > x.stride(2))


def _autocast_narrows(tensor: Tensor) -> bool:
    return autocast_type(tensor) not in (None, tensor.dtype)


def _multiply_adds(x: Any, weight: Any) -> int:
    """Of a convolution that keeps the length. A subclass must not see the question."""
    if not (isinstance(x, Tensor) and isinstance(weight, Tensor)):
        return 0
    with torch._C.DisableTorchFunction():
        return x.numel() * weight.numel() // max(1, weight.shape[1:2].numel())


def note_stock_convolution(site: Site, weight: Any, counted: Any) -> None:
    """`counted` is the output, or a transposed convolution's input."""
    if not is_dynamo_compiling() and type(weight) in PLAIN_TYPES and type(counted) in PLAIN_TYPES:
        note(site, weight, counted, site.notes[0].reason)
