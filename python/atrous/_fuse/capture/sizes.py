"""Arithmetic on sizes that exist only when the forward runs, and the guards that ask about them."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.compiler import is_compiling

from atrous._fuse.capture.guards import Guards
from atrous._fuse.graph import Kind, Node

SHAPE = object()  # The detail of a node that holds a whole shape.

_DIFFERENCES = {getattr(operator, name) for name in ("sub", "eq", "ne", "lt", "le", "gt", "ge")}


class Length(NamedTuple):
    """`origin + offset`. It is the detail of a node that holds one size."""

    origin: Node
    offset: int = 0


Size = int | Length


def size_in(value: Any) -> Size | None:
    """What an argument of a call is, if it is known to be one integer."""
    if isinstance(value, Node):
        return value.detail if isinstance(value.detail, Length) else None
    return value if type(value) is int else None


def is_a_size(size: Size) -> bool:
    """Whether it is sure not to be negative."""
    if isinstance(size, int):
        return size >= 0
    return size.offset >= 0 and size.origin.target is operator.getitem


def simplify(function: Callable[..., Any], left: Size | None, right: Size | None) -> Size | None:
    """The result of an operator on two sizes, if it needs no new origin."""
    if isinstance(left, Length) and isinstance(right, Length):
        is_known = left.origin is right.origin and function in _DIFFERENCES
        return function(left.offset, right.offset) if is_known else None
    if type(left) is int and isinstance(right, Length) and function is operator.add:
        left, right = right, left
    if not (isinstance(left, Length) and type(right) is int):
        return None
    if function in (operator.add, operator.sub):
        return left._replace(offset=function(left.offset, right))
    return left if right == 1 and function in (operator.mul, operator.floordiv) else None


class Sizes:
    def __init__(
        self,
        guards: Guards,
        record: Callable[[Any, tuple[Any, ...]], Node],
        note_decision: Callable[[Node], None],
    ) -> None:
        """`record` adds a node that calls a function of sizes."""
        self._guards, self._record, self._note_decision = guards, record, note_decision
        self.probes: dict[Node, str] = {}  # Expressions that a guard can evaluate.
        # For a computed weight: a condition, and an expression that then has the weight's shape.
        self.shape_probes: dict[Node, tuple[str, str]] = {}
        self._origins: dict[tuple[Any, ...], Length] = {}
        self._of_state: dict[Node, tuple[Node, int]] = {}

    def node(self, size: Size) -> Node | int:
        """`size` as an argument of a call."""
        if not isinstance(size, Length):
            return size
        if size.offset == 0:
            return size.origin
        node = self._record(operator.add, (size.origin, size.offset))
        node.detail = size
        return node

    def shape(self, tensor: Node) -> Node:
        node = self._record(getattr, (tensor, "shape"))
        node.detail = SHAPE
        return node

    def read(self, tensor: Node, axis: int) -> Length:
        """`tensor.shape[axis]`, from the tensor itself."""
        if (tensor, axis) not in self._origins:
            size = self._new_origin((tensor, axis), operator.getitem, (self.shape(tensor), axis))
            if tensor.is_state or tensor.kind is Kind.WEIGHT:
                self._of_state[size.origin] = tensor, axis
        return self._origins[tensor, axis]

    def apply(self, function: Callable[..., Any], *sizes: Size) -> Size:
        if not any(isinstance(size, Length) for size in sizes):
            constant: int = function(*sizes)
            return constant
        if len(sizes) == 2 and (simple := simplify(function, *sizes)) is not None:
            return simple
        if (key := (function, *sizes)) not in self._origins:
            origin = self._new_origin(key, function, tuple(map(self.node, sizes))).origin
            if origin in self.probes:  # A name keeps expressions from nesting without end.
                self.probes[origin] = self._guards.read(self.probes[origin])
        return self._origins[key]

    def add(self, size: Size, *others: Size) -> Size:
        for other in others:
            size = self.apply(operator.add, size, other)
        return size

    def _new_origin(self, key: tuple[Any, ...], function: Any, args: tuple[Any, ...]) -> Length:
        node = self._record(function, args)
        node.detail = self._origins[key] = Length(node)
        return self._origins[key]

    def holds(self, function: Callable[..., Any], *sizes: Size) -> bool:
        """Whether a guard can evaluate the condition, and has found it true."""
        truth = self.apply(function, *sizes)
        if not isinstance(truth, Length):
            return bool(truth)
        return self.can_evaluate(truth) and self._guards.decide(self.probes[truth.origin])

    def can_evaluate(self, size: Size) -> bool:
        """Not for an exporter, which would make the question a limit on its dynamic shapes."""
        return not isinstance(size, Length) or (size.origin in self.probes and not is_compiling())

    def is_not_negative(self, size: Size) -> bool:
        return self.holds(operator.ge, size, 0)

    def are_equal(self, first: Size, second: Size) -> bool:
        truth = self.node(self.apply(operator.eq, first, second))
        if isinstance(truth, Node):
            self._note_decision(truth)
        return self.holds(operator.eq, first, second)

    def rank_of_input(self, tensor: Node) -> int | None:
        probe = self._probe_for_shape(tensor)
        return None if probe is None else self._pinned(f"{probe}.dim()")

    def fix_if_state(self, size: Size) -> Size:
        """A parameter's size as a plain number, which later calls must share."""
        if not isinstance(size, Length) or size.origin not in self._of_state:
            return size
        tensor, axis = self._of_state[size.origin]
        probe = self._probe_for_shape(tensor)
        return size if probe is None else self._pinned(f"{probe}.shape[{axis}]") + size.offset

    def _pinned(self, expression: str) -> int:
        value = int(self._guards.evaluate(expression))
        self._guards.require(f"{expression} == {value}")
        return value

    def _probe_for_shape(self, tensor: Node) -> str | None:
        if tensor in self.shape_probes and self._guards.decide(self.shape_probes[tensor][0]):
            return self.shape_probes[tensor][1]
        return self.probes.get(tensor) if tensor.kind is Kind.INPUT else None
