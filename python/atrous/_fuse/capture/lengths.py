"""Lengths as offsets from an earlier tensor's.

This makes `x.shape[-1] - conv(x).shape[-1]` a plain number at every length, and asking for the
length of a convolution's output doesn't force that output into memory.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from atrous._fuse.capture.classify import length_slice
from atrous._fuse.graph import Kind, Node

SHAPE = object()  # The detail of a node that holds a whole shape.

# The kernel size of a weight, if a guard can tell it.
TapCounter = Callable[[Node], int | None]

_DIFFERENCES = {getattr(operator, name) for name in ("sub", "eq", "ne", "lt", "le", "gt", "ge")}


@dataclass(frozen=True)
class Length:
    """`tensor.shape[index] + offset`."""

    tensor: Node
    index: int
    offset: int

    def shares_origin(self, other: "Length") -> bool:
        return self.tensor is other.tensor and self.index == other.index


def length_of(taps_of: TapCounter, tensor: Node, index: Any) -> Length | None:
    """`tensor.shape[index]`, if that can be the length of a convolution's input or output."""
    if type(index) is not int or index not in (2, -1):
        return None
    offset, is_last = 0, index == -1
    while True:
        if tensor.kind is Kind.CONV:
            growth = _growth(taps_of, tensor)
            if growth is None:
                break
            offset, is_last = offset + growth, True
        elif tensor.kind is Kind.PAD and is_last:
            offset += sum(tensor.detail)
        elif tensor.kind not in (Kind.NORM, Kind.ACTIVATION, Kind.CONTIGUOUS):
            break
        tensor = tensor.source
    return Length(tensor, index, offset)


def _growth(taps_of: TapCounter, node: Node) -> int | None:
    conv = node.detail
    if conv.padding is None:
        return 0
    taps = taps_of(conv.weight)
    return None if taps is None else int(sum(conv.padding) - conv.dilation * (taps - 1))


def _length(value: Any) -> Length | None:
    return value.detail if isinstance(value, Node) and isinstance(value.detail, Length) else None


def combine(function: Callable[..., Any], args: tuple[Any, ...]) -> Length | int | None:
    """What is known about the result of an operator on sizes."""
    left, right = _length(args[0]), _length(args[-1])
    if left and right and left.shares_origin(right) and function in _DIFFERENCES:
        difference: int = function(left.offset, right.offset)
        return difference
    if left and type(args[-1]) is int and function in (operator.add, operator.sub):
        return replace(left, offset=function(left.offset, args[-1]))
    return None


def relative_index(taps_of: TapCounter, tensor: Node, index: Any) -> Any:
    """Turns the index of `conv(x)[..., : x.shape[-1]]` into one that counts from the end."""
    positions = length_slice(index)
    stop = _length(positions.stop) if positions else None
    # A stop that could be negative would count from the end already.
    if positions is None or stop is None or stop.offset < 0:
        return index
    length = length_of(taps_of, tensor, stop.index)
    if length is None or not length.shares_origin(stop):
        return index
    excess = length.offset - stop.offset
    return (*index[:-1], slice(positions.start, -excess if excess > 0 else None))
