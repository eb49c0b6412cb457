"""Reads a call of `conv1d` or `conv_transpose1d`, and says how our kernels can run it."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

from atrous._fuse.graph import Geometry, Obstacle
from atrous._layer import Layer, same_padding
from atrous._network import DENSE, DEPTHWISE, TRANSPOSED

_COMMON = {**dict.fromkeys(("input", "weight", "bias")), "stride": 1, "padding": 0}
PARAMETERS: dict[str, dict[str, Any]] = {
    "conv1d": {**_COMMON, "dilation": 1, "groups": 1},
    "conv_transpose1d": {**_COMMON, "output_padding": 0, "groups": 1, "dilation": 1},
}

_VARIES = Obstacle(
    "its stride, dilation, padding or groups are invalid or vary",
    "Give it constants that don't depend on the input's shape.",
)
_NEEDS_A_NETWORK = (
    "Strided, transposed and depthwise convolutions are fused in a plain eager call, on a batch of "
    "float32, bfloat16 or float16. In training they need a second layer, and no checkpoint."
)
_GROUPS = "Only groups=1, and one filter for each channel, are fused."
_TRANSPOSED = (
    "A transposed convolution is fused with groups=1, dilation=1, a stride of at most its "
    "kernel size, and an output_padding of at most its padding."
)


class Form(NamedTuple):
    """A bare convolution, as a network takes it."""

    layer: Layer
    stride: int
    form: int

    def output_length(self, length: int, taps: int) -> int:
        if self.form == TRANSPOSED:
            return (length - 1) * self.stride + taps - self.layer.pad_left - self.layer.pad_right
        return (length + self.layer.growth(taps) - 1) // self.stride + 1


def bind(
    parameters: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any] | None:
    """Each parameter's value, given its default. None if the arguments don't fit."""
    if len(args) > len(parameters) or not kwargs.keys() <= set(list(parameters)[len(args) :]):
        return None
    return {**parameters, **dict(zip(parameters, args, strict=False)), **kwargs}


def geometry(call: dict[str, Any]) -> Geometry | None:
    """None unless the call's options are valid constants."""
    transposed = "output_padding" in call
    named = call["padding"] if isinstance(call["padding"], str) and not transposed else None
    padding = 0 if named in ("same", "valid") else _single(call["padding"])
    stride, dilation, groups = (_single(call[name]) for name in ("stride", "dilation", "groups"))
    extra = _single(call.get("output_padding", 0))
    if min(stride, dilation, groups) < 1 or padding < 0 or not 0 <= extra < max(stride, dilation):
        return None
    if named == "same":
        return Geometry(1, dilation, None, groups, False) if stride == 1 else None
    return Geometry(stride, dilation, (padding, padding - extra), groups, transposed)


def _single(value: Any) -> int:
    """-1 for anything but one integer."""
    if isinstance(value, tuple | list) and len(value) == 1:
        value = value[0]
    is_integer = not isinstance(value, bool) and isinstance(value, numbers.Integral)
    return int(value) if is_integer else -1


def form_of(found: Geometry | None, weight_shape: Sequence[int]) -> Form | Obstacle:
    if found is None or len(weight_shape) != 3:
        return _VARIES
    filters, each, taps = weight_shape
    layer = Layer(found.dilation, *found.padding or same_padding(taps, found.dilation))
    if found.transposed:
        fits = found.groups == found.dilation == 1 and found.stride <= taps and layer.pad_right >= 0
        obstacle = Obstacle("it is transposed, with unusual options", _TRANSPOSED)
        return Form(layer, found.stride, TRANSPOSED) if fits else obstacle
    if found.groups == 1:
        return Form(layer, found.stride, DENSE)
    if found.groups == filters and each == 1:
        return Form(layer, found.stride, DEPTHWISE)
    return Obstacle(f"groups is {found.groups}", _GROUPS)


def outside_a_network(found: Geometry | None) -> Obstacle:
    """Why PyTorch runs a convolution that no block can, where no network has taken it."""
    if found is None:
        return _VARIES
    trait = f"stride is {found.stride}" if found.groups == 1 else f"groups is {found.groups}"
    trait = "it is transposed" if found.transposed else trait
    return Obstacle(f"{trait}, and no network took it", _NEEDS_A_NETWORK)


def describe(found: Geometry, padding: tuple[int, int] | None) -> str:
    left, right = padding or (0, 0)
    options = [
        *["transposed"] * found.transposed,
        *["depthwise"] * (found.groups != 1),
        *[f"stride {found.stride}"] * (found.stride != 1),
        *[f"dilation {found.dilation}"] * (found.dilation != 1),
        *[f"padding {left} and {right}"] * (left != right),
    ]
    return f"conv({', '.join(options)})" if options else "conv"
