"""Lengths as offsets from an earlier tensor's.

This makes `x.shape[-1] - conv(x).shape[-1]` a plain number at every length, and asking for the
length of a convolution's output doesn't force that output into memory.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from atrous._fuse.capture.classify import length_slice
from atrous._fuse.graph import Convolution, Kind, Node

SHAPE = object()  # The detail of a node that holds a whole shape.

_DIFFERENCES = {getattr(operator, name) for name in ("sub", "eq", "ne", "lt", "le", "gt", "ge")}


@dataclass(frozen=True)
class Length:
    """`tensor.shape[index] + offset`."""

    tensor: Node
    index: int
    offset: int

    def shares_origin(self, other: "Length") -> bool:
        return self.tensor is other.tensor and self.index == other.index


class Lengths:
    def __init__(self, taps_of: Callable[[Node], int | None]) -> None:
        """`taps_of` gives a weight's kernel size, if a guard can tell it."""
        self._taps_of = taps_of
        self._known: dict[tuple[Node, int, bool], Length] = {}

    def of(self, tensor: Node, index: Any) -> Length | None:
        """`tensor.shape[index]`, if that can be the length of a convolution's input or output."""
        return (
            self._of(tensor, index, index == -1)
            if type(index) is int and index in (2, -1)
            else None
        )

    def _of(self, tensor: Node, index: int, is_last: bool) -> Length:
        """`is_last` says that the index is known to be the last dimension's."""
        key = tensor, index, is_last
        if key not in self._known:
            self._known[key] = self._derive(*key) or Length(tensor, index, 0)
        return self._known[key]

    def _derive(self, tensor: Node, index: int, is_last: bool) -> Length | None:
        growth: int | None = 0
        if tensor.kind is Kind.ADD:  # Terms of one length can't broadcast along it.
            if len(tensor.args) != 2 or not all(isinstance(term, Node) for term in tensor.args):
                return None
            first, second = (self._of(term, index, is_last) for term in tensor.args)
            return first if first == second else None
        if tensor.kind is Kind.CONV:
            growth, is_last = self._growth(tensor.detail), True
        elif tensor.kind is Kind.PAD and is_last:
            growth = sum(tensor.detail)
        elif tensor.kind not in (Kind.NORM, Kind.ACTIVATION, Kind.CONTIGUOUS):
            return None
        if growth is None:
            return None
        length = self._of(tensor.source, index, is_last)
        return replace(length, offset=length.offset + growth)

    def _growth(self, conv: Convolution) -> int | None:
        if conv.padding is None:
            return 0
        taps = self._taps_of(conv.weight)
        return None if taps is None else sum(conv.padding) - conv.dilation * (taps - 1)

    def relative_index(self, tensor: Node, index: Any) -> Any:
        """Turns the index of `conv(x)[..., : x.shape[-1]]` into one that counts from the end."""
        positions = length_slice(index)
        stop = _length(positions.stop) if positions else None
        length = self.of(tensor, stop.index) if stop else None
        if positions is None or stop is None or length is None or not length.shares_origin(stop):
            return index
        excess = length.offset - stop.offset
        start = positions.start if type(positions.start) is int else 0
        # A negative stop counts from the end. Then the tensor is shorter than `excess`, so both
        # forms give nothing if the start is that far in.
        if stop.offset < 0 and start < excess:
            return index
        return (*index[:-1], slice(positions.start, -excess if excess > 0 else None))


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
