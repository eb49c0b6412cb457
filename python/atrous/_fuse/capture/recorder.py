"""Turns what the forward does to tensors and their sizes into nodes of the graph."""

import operator
from collections.abc import Callable
from typing import Any

from atrous._fuse.capture import lengths
from atrous._fuse.capture.classify import (
    call_name,
    classify,
    describe,
    is_idle_dropout,
    returns_one_tensor,
)
from atrous._fuse.capture.guards import Guards
from atrous._fuse.capture.reader import DICTS, Reader
from atrous._fuse.capture.values import Stop, Symbol, is_constant, is_numpy
from atrous._fuse.graph import Graph, Kind, Location, Node, nodes_in
from atrous._interception import operations_are_stock

_MOST_NODES = 20_000
_FUSED_STEPS = {Kind.NORM, Kind.ACTIVATION, Kind.PAD, Kind.TRIM, Kind.ADD}
_TENSOR_KINDS = {
    *(Kind.CONV, Kind.STOCK_CONV, Kind.NORM, Kind.ACTIVATION, Kind.PAD, Kind.TRIM, Kind.CONTIGUOUS)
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
        self._lengths = lengths.Lengths(self._taps)
        self._probes: dict[Node, str] = {}
        # For a computed weight: a condition, and an expression that then has the weight's shape.
        self.shape_probes: dict[Node, tuple[str, str]] = {}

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

    def call(self, target: Any, values: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Records a call of one of PyTorch's functions or methods, or an operator on a tensor."""
        keywords = dict(keywords)
        if keywords.get("out") is not None:
            raise Stop("it passes `out`, which can reshape a tensor")
        if not values and "input" in keywords:
            values = (keywords.pop("input"),)
        is_operator = getattr(target, "__module__", None) == "_operator"
        integers = not is_operator or target is operator.getitem
        args = self.encode(values, integers=integers)
        kwargs = {key: self.encode(value, integers=True) for key, value in keywords.items()}
        on_tensor = bool(values) and type(values[0]) is Symbol and values[0].is_tensor
        if is_idle_dropout(target, args, kwargs):
            return values[0]
        if target is operator.getitem:
            args = (args[0], self._lengths.relative_index(*args))
        meaning, name = classify(target, args, kwargs), call_name(target)
        self._graph.reads_statistics |= meaning.kind is Kind.NORM
        if is_operator:  # Comparing a tensor with something else gives a Boolean.
            is_tensor = on_tensor and name not in ("eq", "ne", "setitem")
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

    def operate(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        """Records a pure function of sizes, or an operator on a tensor."""
        args = self.encode(operands)
        if any(node.kind is not Kind.SIZE for node in nodes_in(args)):
            return self.call(function, operands, {})
        if function is operator.getitem and getattr(args[0], "detail", None) is lengths.SHAPE:
            return self._size(args[0].source, args[1])
        outcome = lengths.combine(function, args)
        if isinstance(outcome, int):
            return outcome
        return self.record(Kind.SIZE, function, args, detail=outcome)

    def shape(self, tensor: Node) -> Symbol:
        return self.record(Kind.SIZE, getattr, (tensor, "shape"), detail=lengths.SHAPE)

    def _size(self, tensor: Node, index: Any) -> Symbol:
        length = self._lengths.of(tensor, index)
        shape = self.shape(length.tensor if length else tensor)
        size = self.record(Kind.SIZE, operator.getitem, (shape.node, index), detail=length)
        if length is None or length.offset == 0:
            return size
        return self.record(Kind.SIZE, operator.add, (size.node, length.offset), detail=length)

    def _taps(self, weight: Node) -> int | None:
        probe = self._probes.get(weight)
        if weight in self.shape_probes and self._guards.decide(self.shape_probes[weight][0]):
            probe = self.shape_probes[weight][1]
        return None if probe is None else int(self._reader.load(f"int({probe}.shape[2])"))

    def probe(self, symbol: Symbol) -> str:
        """An expression for a size that decides what the forward does next."""
        if not symbol.is_size:
            raise Stop("it branches on the values in a tensor, or turns them into Python's")
        if symbol.probe is None:
            raise Stop("it branches on a shape or type that isn't known before it runs")
        return symbol.probe

    def pin(self, symbol: Symbol) -> Any:
        """A size's value, which later calls must share."""
        expression = self.probe(symbol)
        value = self._guards.evaluate(expression)
        if not is_constant(value):
            raise Stop("it needs the value of a symbolic size")
        self._guards.pin(self._guards.read(expression), value)
        return value
