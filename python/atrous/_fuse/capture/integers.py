"""Follows arithmetic on tensors that hold one integer, as far as Python's own numbers can do it.

Some models keep their strides in buffers, and work out paddings from them with tensor calls. Where
such a result becomes a padding, a slice or a condition, the graph gets a size in its place.
"""

import array
import math
import operator
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

from atrous._fuse.capture.guards import Guards
from atrous._fuse.capture.sizes import Size, Sizes, size_in
from atrous._fuse.graph import MAKE_A_TENSOR, Graph, Kind, Node, nodes_in

CONSTRUCTORS = (torch.IntTensor, torch.LongTensor)

_EXACT_IN_FLOAT32 = 2**24
_OF_INTEGERS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod")},
    "max": max,
    "min": min,
}
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_ROUNDINGS = {"ceil": math.ceil, "floor": math.floor}


class _Type(Enum):
    INDEX = auto()  # Python's integer, or a tensor that only stands in for one.
    INT64 = auto()
    BOOL = auto()
    FLOAT32 = auto()
    WHOLE_FLOAT32 = auto()  # It holds an integer, and no step has rounded it.


class _Number(NamedTuple):
    value: Size
    type: _Type


def values_of(tensors: Sequence[Tensor]) -> list[int] | None:
    """Waits for a GPU only once."""
    stacked = torch.stack(tuple(tensors))
    return stacked.tolist() if stacked.dtype is torch.int64 and stacked.dim() == 1 else None


def _float32(value: float) -> float:
    return array.array("f", (value,))[0]


def _divide(dividend: int, divisor: int) -> float:
    return _float32(_float32(dividend) / _float32(divisor))


def _add_to_float(value: float, other: int) -> float:
    return _float32(value + _float32(other))


def _is_exact(value: int) -> bool:
    return -_EXACT_IN_FLOAT32 <= value <= _EXACT_IN_FLOAT32


class Integers:
    def __init__(self, guards: Guards, graph: Graph, sizes: Sizes) -> None:
        self._guards, self._graph, self._sizes = guards, graph, sizes
        self._known: dict[Node, _Number | None] = {}
        self._buffers: dict[str, int] = {}  # By their probes.
        self._written: set[Node] = set()  # Whatever the forward may have changed so far.
        self._may_have_changed_buffers = False
        self._scanned = 0

    def index(self, value: Any) -> Any:
        """The size that a tensor holds, as an argument of a call. Or else `value` itself."""
        is_tensor = isinstance(value, Node) and value.kind is not Kind.SIZE
        number = self._number(value) if is_tensor else None
        is_integer = number is not None and number.type in (_Type.INDEX, _Type.INT64)
        return self._sizes.node(number.value) if number and is_integer else value

    def truth(self, tensor: Node) -> Node | int | None:
        number = self._number(tensor)
        return None if number is None else self._sizes.node(number.value)

    def require_the_same_buffers(self) -> None:
        """The last guard, for all that have been read."""
        if self._buffers:
            read = f"{self._guards.source.name(values_of)}(({', '.join(self._buffers)},))"
            self._guards.require(f"{read} == {list(self._buffers.values())}", None)
            self._guards.compilable = False

    def _number(self, value: Any) -> _Number | None:
        if (size := size_in(value)) is not None:
            return _Number(size, _Type.INDEX)
        if not isinstance(value, Node) or value.in_place or self._may_have_changed(value):
            return None
        if value not in self._known:
            self._known[value] = self._evaluate(value)
            value.is_optional |= self._known[value] is not None
        return self._known[value]

    def _evaluate(self, node: Node) -> _Number | None:
        if node.kind is Kind.INPUT:
            return self._buffer(node)
        name = node.call.name
        if name == "getitem":
            return self._item(*node.args)
        if node.kwargs:
            return None
        if name in _ROUNDINGS or name == "long" or (name, node.args[1:]) == ("to", (torch.int64,)):
            return self._round(name, self._number(node.source))
        is_known = name in _OF_INTEGERS or name in _COMPARISONS or name == "div"
        # The second operand is the one that rules out a long chain of sums at once.
        right = self._number(node.args[1]) if is_known and len(node.args) == 2 else None
        left = right and self._number(node.source)
        return self._combine(name, left, right) if left and right else None

    def _buffer(self, node: Node) -> _Number | None:
        probe = self._sizes.probes.get(node)
        if probe is None or not node.is_state or torch.compiler.is_compiling():
            return None
        tensor = self._guards.evaluate(probe)
        is_real = type(tensor) is Tensor and not tensor.is_meta
        if not (is_real and tensor.dtype is torch.int64 and tensor.dim() == 0):
            return None
        self._buffers[probe] = int(tensor)
        return _Number(self._buffers[probe], _Type.INT64)

    def _item(self, source: Node, index: Any) -> _Number | None:
        is_made_here = any(source.target is made for made in CONSTRUCTORS)
        if not is_made_here or type(index) is not int or self._may_have_changed(source):
            return None
        return _Number(source.args[0][index], _Type.INDEX)

    def _round(self, name: str, number: _Number | None) -> _Number | None:
        if number is None or number.type in (_Type.INDEX, _Type.BOOL):
            return None
        value = number.value
        if number.type is _Type.FLOAT32:
            value = self._sizes.apply(_ROUNDINGS.get(name, int), value)
        return _Number(value, number.type if name in _ROUNDINGS else _Type.INT64)

    def _combine(self, name: str, left: _Number, right: _Number) -> _Number | None:
        apply, types = self._sizes.apply, {left.type, right.type}
        if name == "div":  # By one of Python's numbers, a GPU multiplies by the reciprocal.
            default = f"{self._guards.source.name(torch.get_default_dtype)}()"
            is_float32 = f"{default} is {self._guards.source.name(torch.float32)}"
            if types != {_Type.INT64} or not self._guards.decide(is_float32):
                return None
            if right.value == 1 and self._sizes.holds(_is_exact, left.value):
                return _Number(left.value, _Type.WHOLE_FLOAT32)
            return _Number(apply(_divide, left.value, right.value), _Type.FLOAT32)
        if types <= {_Type.INDEX, _Type.INT64}:
            if name in _COMPARISONS:
                return _Number(apply(_COMPARISONS[name], left.value, right.value), _Type.BOOL)
            is_tensor = types == {_Type.INT64} or (
                _Type.INT64 in types and name not in ("max", "min")
            )
            value = apply(_OF_INTEGERS[name], left.value, right.value)
            return _Number(value, _Type.INT64 if is_tensor else _Type.INDEX)
        if name != "add" or right.type is not _Type.INDEX or left.type is _Type.BOOL:
            return None
        if left.type is _Type.WHOLE_FLOAT32 and self._sizes.holds(_is_exact, right.value):
            total = self._sizes.add(left.value, right.value)
            if self._sizes.holds(_is_exact, total):
                return _Number(total, _Type.WHOLE_FLOAT32)
        return _Number(apply(_add_to_float, left.value, right.value), _Type.FLOAT32)

    def _may_have_changed(self, tensor: Node) -> bool:
        for node in self._graph.nodes[self._scanned :]:
            # A norm counts its batches in a buffer.
            self._may_have_changed_buffers |= node.kind is Kind.NORM or node.has_buffers
            if node.in_place or node.kind is Kind.OTHER:
                self._mark(node.args[:1] if node.in_place else (node.args, node.kwargs))
        self._scanned = len(self._graph.nodes)
        return self._may_have_changed_buffers if tensor.is_state else tensor in self._written

    def _mark(self, operands: Any) -> None:
        """Marks them, and all that they might be views of."""
        waiting = list(nodes_in(operands))
        while waiting:
            node = waiting.pop()
            if node in self._written or node.kind is Kind.SIZE:
                continue
            self._written.add(node)
            self._may_have_changed_buffers |= node.kind in (Kind.INPUT, Kind.WEIGHT)
            if node.in_place or node.kind not in MAKE_A_TENSOR:
                waiting += nodes_in((node.args, node.kwargs))
