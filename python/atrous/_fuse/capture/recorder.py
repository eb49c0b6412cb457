"""Turns what the forward does to tensors and their sizes into nodes of the graph."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from atrous._fuse.capture.classify import (
    ARITHMETIC,
    Meaning,
    call_name,
    classify,
    describe,
    is_idle_dropout,
    is_pieces,
    listed,
    returns_one_tensor,
)
from atrous._fuse.capture.guards import Guards
from atrous._fuse.capture.integers import Integers
from atrous._fuse.capture.reader import DICTS, Reader
from atrous._fuse.capture.shapes import Shapes
from atrous._fuse.capture.sizes import SHAPE, Length, Sizes, simplify, size_in
from atrous._fuse.capture.values import Stop, Symbol, is_constant, is_numpy
from atrous._fuse.graph import CONVOLUTIONS, Call, Graph, Kind, Location, Node, nodes_in
from atrous._interception import operations_are_stock, other_steps_are_stock

_MOST_NODES = 20_000
_FUSED_STEPS = {Kind.NORM, Kind.ACTIVATION, Kind.PAD, Kind.TRIM, Kind.ADD}
_TENSOR_KINDS = {*CONVOLUTIONS, Kind.NORM, Kind.ACTIVATION, Kind.PAD, Kind.TRIM, Kind.CONTIGUOUS}
_OF_INTEGERS = (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, max, min)
_OUT_OF_PLACE = {
    getattr(operator, f"i{name}"): getattr(operator, name)
    for name in ("add", "sub", "mul", "truediv")
}


def unpack(values: Any, count: int) -> tuple[Any, ...]:
    items = tuple(values)
    if len(items) != count:
        raise ValueError(f"expected {count} values to unpack, got {len(items)}")
    return items


class Recorder:
    def __init__(
        self, guards: Guards, reader: Reader, graph: Graph, locate: Callable[[], Location | None]
    ) -> None:
        self._guards, self._reader, self._graph, self._locate = guards, reader, graph, locate
        self.module = ""  # The path of the module that is running.
        self.sizes = Sizes(guards, self._record_size, self._note_decision)
        self.integers = Integers(guards, graph, self.sizes)
        self._shapes, self._probes = Shapes(self.sizes), self.sizes.probes

    def encode(self, value: Any, *, integers: bool = False) -> Any:
        """`value` with nodes for symbols. `integers` turns NumPy's into Python's."""
        cls = type(value)
        if cls is Symbol:
            if value.probe:
                self._probes[value.node] = value.probe
            return value.node
        if cls in (tuple, list):
            return cls(
                self.encode(item, integers=integers) for item in self._reader.contents(value)
            )
        if cls is slice:
            return slice(*self.encode((value.start, value.stop, value.step), integers=integers))
        if is_constant(value):
            return int(value) if integers and is_numpy(value, "integer") else value
        raise Stop(f"it hands PyTorch a {cls.__name__}, which is neither a tensor nor a constant")

    def encode_result(self, value: Any, seen: set[int]) -> Any:
        """Like `encode`, but the caller can also see which objects it gets."""
        cls = type(value)
        if self._reader.is_outer(value):
            return Node(self._reader.variable(value), Kind.INPUT)
        if cls in (list, *DICTS):
            if id(value) in seen or cls not in (list, dict):
                raise Stop(f"it returns one {cls.__name__} twice, or one that it can't rebuild")
            seen.add(id(value))
        if cls is dict:
            return {key: self.encode_result(item, seen) for key, item in value.items()}
        if cls in (tuple, list):
            return cls(self.encode_result(item, seen) for item in value)
        if cls is not Symbol and cls is not slice and not is_constant(value):
            raise Stop(f"it returns a {cls.__name__}")
        return self.encode(value)

    def record(
        self, kind: Kind, target: Any, args: tuple[Any, ...], is_tensor: bool = False, **fields: Any
    ) -> Symbol:
        nodes = self._graph.nodes
        if len(nodes) == _MOST_NODES:
            raise Stop(f"it makes more than {_MOST_NODES} calls")
        if kind in _FUSED_STEPS and not self._guards.decide(
            f"{self._guards.source.name(operations_are_stock)}()"
        ):
            raise Stop(
                "one of PyTorch's functions is patched", "Undo the patch once it has served."
            )
        fields |= {"module": self.module, "location": self._locate()}
        node = Node(f"v{len(nodes)}", kind, target, args, **fields)
        nodes.append(node)
        if kind is Kind.SIZE and all(used in self._probes for used in node.inputs):
            self._probes[node] = self._guards.source.render_call(node, self._probes.__getitem__)
        return Symbol(node, is_tensor, self._probes.get(node))

    def _record_size(self, function: Any, args: tuple[Any, ...]) -> Node:
        return self.record(Kind.SIZE, function, args).node

    def _symbol(self, size: Node | int) -> Any:
        return Symbol(size, False, self._probes.get(size)) if isinstance(size, Node) else size

    def call(self, target: Any, values: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Records a call of one of PyTorch's functions or methods, or an operator on a tensor."""
        keywords = dict(keywords)
        if keywords.get("out") is not None:
            raise Stop("it passes `out`, which can reshape a tensor")
        if not values and "input" in keywords:
            values = (keywords.pop("input"),)
        if target in _OUT_OF_PLACE and _is_number(values[0]):  # As in `total = 0; total += x`.
            target = _OUT_OF_PLACE[target]
        is_operator = getattr(target, "__module__", None) == "_operator"
        integers = not is_operator or target is operator.getitem
        args = self.encode(values, integers=integers)
        kwargs = {key: self.encode(value, integers=True) for key, value in keywords.items()}
        if is_idle_dropout(target, args, kwargs):
            return values[0]
        on_tensor = bool(values) and _is_tensor(values[0])
        target, args, kwargs = self._with_plain_sizes(target, args, kwargs, on_tensor)
        meaning, name = self._classify(target, args, kwargs), call_name(target)
        self._graph.reads_statistics |= meaning.kind is Kind.NORM
        if is_operator:  # Comparing a tensor with something else gives a Boolean.
            is_tensor = on_tensor and name not in ("eq", "ne", "setitem")
            is_arithmetic = isinstance(meaning.detail, Call) and meaning.detail.name in ARITHMETIC
            is_tensor |= is_arithmetic and _is_number(values[0]) and _is_tensor(values[1])
            is_tensor |= meaning.kind is Kind.VIEW and is_pieces(args[0])
        else:
            is_tensor = returns_one_tensor(name) and "as_tuple" not in kwargs
        result = self.record(
            meaning.kind,
            target,
            args,
            is_tensor or meaning.kind in _TENSOR_KINDS,
            kwargs=kwargs,
            detail=meaning.detail,
            in_place=meaning.in_place,
            label=describe(name, args, kwargs),
        )
        if meaning.in_place and result.is_tensor:
            # Every name for the tensor now means the changed one.
            values[0].node, values[0].probe = result.node, None
            return values[0]
        return result

    def _classify(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Meaning:
        meaning = classify(target, args, kwargs)
        if meaning.kind in (Kind.STEP, Kind.VIEW, Kind.PURE):
            # torch.compile gets these calls as they are, patched or not.
            are_stock = f"{self._guards.source.name(other_steps_are_stock)}()"
            if not self._guards.decide(are_stock, compiled=False):
                return Meaning(Kind.OTHER)
        return meaning

    def _with_plain_sizes(
        self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], on_tensor: bool
    ) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
        """The same call, spelled with constants or sizes where that is possible."""
        name = call_name(target)
        if name in ("view", "reshape") and on_tensor and not kwargs:
            shape = listed(args[1:])
            if len(shape) == 1 and _is_shape(shape[0]):
                shape = self._sizes_of(shape[0]) or ()
            if shape and self._shapes.has_shape(args[0], shape):
                return operator.getitem, (args[0], (..., slice(None))), {}
        elif target is operator.getitem:
            args = (args[0], self._shapes.relative_index(args[0], self._plain_index(args[1])))
        elif name == "pad" and len(args) > 1 and type(args[1]) in (tuple, list):
            args = (args[0], tuple(map(self._as_integer, args[1])), *args[2:])
            if args[2:3] == ("reflect",) and len(args[1]) == 2:
                self._forget_tests_for_shortness(args[0], args[1])
        elif isinstance(groups := kwargs.get("groups"), Node) and groups in self._probes:
            is_size = groups.kind is Kind.SIZE  # Such as the input's channels.
            kwargs = kwargs | {"groups": self.pin(self._symbol(groups)) if is_size else groups}
        return target, args, kwargs

    def _as_integer(self, value: Any) -> Any:
        """For a call that takes nothing else. So later shapes follow even from `math.ceil`."""
        value = self.integers.index(value)
        if isinstance(value, Node) and value.kind is Kind.SIZE and value.detail is None:
            value.detail = Length(value)
        return value

    def _forget_tests_for_shortness(self, tensor: Node, sides: tuple[Any, ...]) -> None:
        """Reflection fails on a short tensor, so a test for one doesn't limit the graph further."""
        decisions = self._graph.decisions
        if not (decisions and decisions[-1][0].target is operator.le):
            return
        length, limit = map(size_in, decisions[-1][0].args)
        is_wider = type(limit) is int and any(type(n) is int and n >= limit for n in sides)
        if is_wider and length == self._shapes.size(tensor, -1):
            decisions.pop()

    def _plain_index(self, index: Any) -> Any:
        if type(index) is tuple:
            return tuple(map(self._plain_index, index))
        if type(index) is slice:
            return slice(*map(self.integers.index, (index.start, index.stop, index.step)))
        return index

    def operate(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        """Records a pure function of sizes, or an operator on a tensor."""
        args = self.encode(operands)
        if any(node.kind is not Kind.SIZE for node in nodes_in(args)):
            return self.call(function, operands, {})
        if function is operator.getitem and _is_shape(args[0]) and type(args[1]) is int:
            return self._symbol(self.sizes.node(self._shapes.size(args[0].source, args[1])))
        outcome = simplify(function, *map(size_in, args)) if len(args) == 2 else None
        if outcome is not None:
            return self._symbol(self.sizes.node(outcome))
        result = self.record(Kind.SIZE, function, tuple(map(self._worked_out, args)))
        is_integer = None not in map(size_in, args) and function in _OF_INTEGERS
        result.node.detail = Length(result.node) if is_integer else None
        return result

    def shape(self, tensor: Node) -> Any:
        return self._symbol(self.sizes.shape(tensor))

    def rank(self, tensor: Node) -> Any:
        rank = None if tensor.kind is Kind.INPUT else self._shapes.rank(tensor)
        return self.record(Kind.SIZE, "dim", (tensor,)) if rank is None else rank

    def known_rank(self, tensor: Symbol) -> int | None:
        return self._shapes.rank(self.encode(tensor))

    def fixed_size(self, parameter: Symbol, axis: int) -> int | None:
        """None unless later calls must share it."""
        size = self.sizes.fix_if_state(self._shapes.size(self.encode(parameter), axis))
        return size if isinstance(size, int) else None

    def has_result_shape(self, tensor: Symbol, x: Symbol, channels: int, growth: int) -> bool:
        """Whether it is sure to have the shape of a convolution of `x`. Both have three axes."""
        own, source, size = self.encode(tensor), self.encode(x), self._shapes.size
        wanted = size(source, 0), channels, self.sizes.add(size(source, 2), growth)
        return all(self.sizes.holds(operator.eq, size(own, i), n) for i, n in enumerate(wanted))

    def length_of_shape(self, shape: Symbol) -> int | None:
        """None unless it is a shape, of a tensor whose rank is known."""
        return self._shapes.rank(shape.node.source) if _is_shape(shape.node) else None

    def count_pieces(self, pieces: Symbol) -> int | None:
        """None unless it is the result of `chunk` or `split`."""
        count = self._shapes.count_pieces(pieces.node) if is_pieces(pieces.node) else None
        return (
            self.pin(self._symbol(self.sizes.node(count))) if isinstance(count, Length) else count
        )

    def _sizes_of(self, shape: Node) -> tuple[Node | int, ...] | None:
        if (rank := self._shapes.rank(shape.source)) is None:
            return None
        return tuple(self.sizes.node(self._shapes.size(shape.source, i)) for i in range(rank))

    def _worked_out(self, value: Any) -> Any:
        """A result's shape from its sizes, if they are known without the result."""
        sizes = self._sizes_of(value) if _is_shape(value) and value not in self._probes else None
        return value if sizes is None else self._record_size(torch.Size, (sizes,))

    def truth(self, symbol: Symbol) -> bool:
        known = None if symbol.is_size else self.integers.truth(self.encode(symbol))
        if isinstance(known, int | float):
            return bool(known)
        return self._guards.decide(self._probe(symbol if known is None else self._symbol(known)))

    def _probe(self, symbol: Symbol) -> str:
        """An expression for a size that decides what the forward does next."""
        if not symbol.is_size:
            raise Stop("it branches on the values in a tensor, or turns them into Python's")
        node = self._worked_out(self.encode(symbol))
        if node not in self._probes:
            raise Stop("it branches on a shape or type that isn't known before it runs")
        self._note_decision(node)
        return self._probes[node]

    def _note_decision(self, size: Node) -> None:
        self._graph.decisions.append((size, self._locate()))

    def pin(self, symbol: Symbol) -> Any:
        """A size's value, which later calls must share."""
        expression = self._probe(symbol)
        value = self._guards.evaluate(expression)
        if not is_constant(value):
            raise Stop("it needs the value of a symbolic size")
        self._guards.pin(self._guards.read(expression), value)
        return value


def _is_tensor(value: Any) -> bool:
    return type(value) is Symbol and value.is_tensor


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is_shape(value: Any) -> bool:
    return isinstance(value, Node) and value.detail is SHAPE
