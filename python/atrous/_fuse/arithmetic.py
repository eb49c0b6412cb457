"""Translates sums and products, of signals, parameters, numbers and constant tensors."""

import functools
import math
from typing import Any

import torch

from atrous import _network
from atrous._fuse.builder import AUTOCAST, SHAPES, Builder, Refusal
from atrous._fuse.graph import Node, Obstacle
from atrous._fuse.signals import ONE_POSITION, Layout, Precision, Signal
from atrous._network import Norm

_TRANSPOSES = Obstacle("PyTorch is faster with a transposed operand", "Make that contiguous.")
_ROUNDS_ONCE = Obstacle("it rounds once, and a network after each term", "Use Python's sum().")
_MOST_ROUNDINGS = 2


class Arithmetic(Builder):
    def _fill(self, x: Signal, value: float) -> Signal:
        return x._replace(fill=value)

    def _exp(self, x: Signal) -> Signal:
        if x.fill is None:
            raise Refusal("its input is not a constant", SHAPES)
        return self._maybe_wider(x)._replace(fill=math.exp(x.fill))

    def _neg(self, x: Signal) -> Signal:
        return self._scale(x, -1.0)

    def _square(self, x: Signal) -> Signal:
        return self._maybe_wider(x)._replace(number=self.graph.product(x.number, x.number))

    def _cube(self, x: Signal) -> Signal:
        squared = self._square(x)
        return squared._replace(number=self.graph.product(squared.number, x.number))

    def _scale(self, x: Signal, factor: float, offset: float = 0.0) -> Signal:
        if x.fill is not None:
            return x._replace(fill=x.fill * factor + offset)
        if factor == 1 and offset == 0:
            return x
        self._needs_no_cast(x)
        return x._replace(number=self.graph.scale(x.number, factor, offset))

    def _total(self, first: Signal, *others: Signal, is_mean: bool) -> Signal:
        """Of stacked terms, which never broadcast."""
        alike = first._replace(is_transposed=False, layout=Layout.ROWS)
        if any(x._replace(number=first.number) != alike for x in (first, *others)):
            raise Refusal("its terms differ in shape or type, or are not contiguous", SHAPES)
        if self._setting.dtype is not torch.float32 and len(others) > _MOST_ROUNDINGS:
            self._refuse(_ROUNDS_ONCE)
        y = first._replace(
            number=functools.reduce(self.graph.sum, (x.number for x in others), first.number)
        )
        return self._scale(y, 1 / (1 + len(others))) if is_mean else y

    def _arithmetic(self, name: str, first: Any, second: Any) -> Signal:
        if isinstance(first, Signal) and isinstance(second, Signal):
            return self._of_two_signals(name, first, second)
        x, other = (first, second) if isinstance(first, Signal) else (second, first)
        if not isinstance(x, Signal) or x.is_side or isinstance(other, list):
            raise Refusal("neither operand is a batch of signals", SHAPES)
        if name == "sub" and x is not first:
            name, x = "add", self._neg(x)
        if isinstance(other, Node):
            return self._with_a_parameter(name, x, other)
        if name in ("add", "sub"):
            return self._scale(x, 1.0, other if name == "add" else -other)
        return self._scale(x, other if name == "mul" else 1 / other)

    def _with_a_parameter(self, name: str, x: Signal, factor: Node) -> Signal:
        # The reciprocal of a small float16 is infinite.
        may_overflow = name == "div" and self._tensor(factor).dtype is torch.float16
        if x.fill is not None or (may_overflow and not self._setting.is_frozen):
            raise Refusal("it can't be made a scale or a shift of each channel", SHAPES)
        transforms = {"sub": [torch.neg], "div": [torch.reciprocal]}.get(name, [])
        self._pick_factor(x, factor, *transforms)
        scales = name in ("mul", "div")
        y = self.graph.normalize(x.number, _network.NO_STATISTICS, Norm(0.0, scales, not scales))
        tensor = self._tensor(factor)
        widens = tensor.dtype is torch.float32 and tensor.dim() > 0 and not self._node.in_place
        if widens and self._setting.is_widened:
            return x._replace(number=y, precision=Precision.SAME)
        return self._maybe_wider(x)._replace(number=y)

    def _of_two_signals(self, name: str, first: Signal, second: Signal) -> Signal:
        y = self._broadcast(first, second)
        if (first.is_side and second.is_side) or (
            name == "sub" and (first.is_side or second.is_side)
        ):
            raise Refusal("an operand is not a batch of signals", SHAPES)
        if y.precision is not Precision.SAME and self._setting.is_narrowed:
            # A sum might be a float32 trunk. A mask loses nothing by a cast.
            casts = (x for x in (first, second) if x.precision is Precision.CAST)
            if name != "mul" or any(x.channels > 1 for x in casts):
                self._refuse(AUTOCAST)
        if y.layout is Layout.ROWS and second.is_full and second.number in self._copied_for_one_use:
            self._refuse(_TRANSPOSES)
        if name == "sub":
            name, second = "add", self._neg(second)
        for x, other in ((first, second), (second, first)):
            if other.fill is not None:
                if x.fill is not None or (x.channels, x.length) != (y.channels, y.length):
                    raise Refusal("it broadcasts to the shape of a constant", SHAPES)
                terms = (1.0, other.fill) if name == "add" else (other.fill, 0.0)
                return y._replace(number=self._scale(x, *terms).number)
        combine = self.graph.sum if name == "add" else self.graph.product
        return y._replace(number=combine(first.number, second.number))

    def _broadcast(self, first: Signal, second: Signal) -> Signal:
        """All of the result but its number."""
        both, channels = (first, second), max(first.channels, second.channels)
        lengths = {x.length for x in both} - {ONE_POSITION}
        length = next(iter(lengths), ONE_POSITION)
        if len(lengths) == 2:
            length = self.lengths.derive(max, first.length, second.length)
        whole = [x for x in both if x.channels == channels and (x.length in lengths or not lengths)]
        fits = all(x.channels in (1, channels) for x in both) and bool(whole)
        if self._node.in_place:
            fits = fits and first in whole and not first.is_side
        if not fits or first.is_transposed != second.is_transposed:
            raise Refusal("neither operand has the shape of its result", SHAPES)
        # The first operand that tells the order of the axes decides it.
        layout = first.layout if first.is_full or first.layout is second.layout else Layout.UNKNOWN
        if second.is_full and not first.is_full and first.layout is not Layout.UNKNOWN:
            layout = second.layout
        precision = self._promoted(first.precision, second.precision)
        return Signal(-1, channels, length, first.is_transposed, layout, precision)

    def _promoted(self, first: Precision, second: Precision) -> Precision:
        if not self._setting.is_widened:
            return Precision.SAME if first is second is Precision.SAME else Precision.UNSURE
        if self._node.in_place or first is second:
            return first
        return Precision.SAME if Precision.SAME in (first, second) else Precision.UNSURE
