"""The public functional."""

import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from atrous._block import run_layer
from atrous._checkpointing import recall
from atrous._interception import is_intercepted, layers_are_stock, operations_are_stock
from atrous._layer import LEAKY_RELU, Activation, Layer, same_padding
from atrous._norm import NORM_TYPES, Norm
from atrous._stock import check_shapes


def whole_number(name: str, value: Any, least: int) -> Any:
    """Returns `value` as an int, or unchanged if it is symbolic."""
    if not isinstance(value, (int, torch.SymInt)):
        if not hasattr(value, "__index__"):
            raise TypeError(f"{name} must be an integer, but is {value!r}")
        value = operator.index(value)
    if value < least:
        raise ValueError(f"{name} must be at least {least}, but is {value}")
    return value


def _leaky_relu(name: str, value: Any) -> Activation:
    if not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a number, but is {value!r}")
    slope = float(value)
    if not 0 <= slope < math.inf:
        raise ValueError(f"{name} must be finite and not negative, but is {value}")
    return Activation(LEAKY_RELU, slope)


def _left_and_right(padding: Any, taps: int, dilation: int) -> tuple[int, int]:
    if isinstance(padding, str):
        if padding == "same":
            return same_padding(taps, dilation)
        if padding == "causal":
            return (taps - 1) * dilation, 0
        if padding == "valid":
            return 0, 0
        raise ValueError(f'padding must be "same", "valid" or "causal", but is {padding!r}')
    sides = padding if isinstance(padding, (tuple, list)) else (padding,)
    if len(sides) not in (1, 2):
        raise ValueError(f"padding must be an integer or (left, right), but is {padding!r}")
    return whole_number("padding", sides[0], 0), whole_number("padding", sides[-1], 0)


def describe_layer(
    taps: int, dilation: Any, padding: Any, pre_slope: Any, mid_slope: Any, post_slope: Any
) -> Layer:
    """Checks the options of `conv_block`."""
    step = dilation[0] if isinstance(dilation, tuple) and len(dilation) == 1 else dilation
    spacing: int = whole_number("dilation", step, 1)
    return Layer(
        spacing,
        *_left_and_right(padding, taps, spacing),
        _leaky_relu("pre_slope", pre_slope),
        _leaky_relu("mid_slope", mid_slope),
        _leaky_relu("post_slope", post_slope),
    )


def conv_block(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    dilation: SupportsIndex | tuple[int] = 1,
    padding: SupportsIndex | Sequence[SupportsIndex] | str = 0,
    norm: Norm | None = None,
    pre_slope: float = 1.0,
    mid_slope: float = 1.0,
    post_slope: float = 1.0,
    residual: Tensor | None = None,
) -> Tensor:
    """Computes `post(mid(conv1d(pad(pre(norm(x))), weight, bias)) + residual)`, fused.

    Args:
        x: The input, of shape (N, in_channels, L).
        weight: Of shape (out_channels, in_channels, kernel_size).
        bias: Of shape (out_channels,).
        dilation: The distance between taps.
        padding: Zeros added after `pre`: one count for both sides, `(left, right)`, "same",
            "valid" or "causal".
        norm: A BatchNorm1d or SyncBatchNorm, used and updated as calling it would.
        pre_slope: The negative slope of the leaky ReLU before the convolution. 0 is ReLU, and 1
            is no activation.
        mid_slope: Likewise, between the convolution and the residual.
        post_slope: Likewise, after the residual.
        residual: A tensor of the result's shape: `x` itself, another tensor or a cropped view.
    """
    if not isinstance(weight, Tensor):
        raise TypeError(f"weight must be a tensor, but is a {type(weight).__name__}")
    taps = weight.shape[-1] if weight.dim() else 1  # A weight of another rank is refused later.
    layer = describe_layer(taps, dilation, padding, pre_slope, mid_slope, post_slope)
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, but is a {type(x).__name__}")
    if norm is not None and not isinstance(norm, NORM_TYPES):
        raise TypeError(
            f"norm must be a BatchNorm1d or a SyncBatchNorm, but is a {type(norm).__name__}"
        )
    if norm is not None:
        is_readable = type(norm) in NORM_TYPES and not is_intercepted(norm) and layers_are_stock()
        if not recall(norm, is_readable, is_readable):
            # A subclass or a hook may do anything, so the norm is called and the rest is fused.
            check_shapes(x, weight, residual, layer)
            x, norm = norm(x), None
    return run_layer(x, weight, bias, norm, residual, layer, not operations_are_stock())
