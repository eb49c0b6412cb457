"""Stand-ins for tensors and their sizes, which record what is done to them."""

import dis
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

from atrous._fuse import lengths
from atrous._fuse.classify import classify, is_idle_dropout, returns_tensors
from atrous._fuse.graph import Graph, Kind, Node, UntraceableError, nodes_in
from atrous._fuse.guards import Guards, is_constant, is_numpy

# Methods that return a tensor, and have no ATen operator of their name.
_CONVERSIONS = {"bfloat16", "bool", "cpu", "cuda", "double", "float", "half", "int", "long"}
_SIZE_METHODS = {"size", "dim", "ndimension", "numel"}
_SIZE_ATTRIBUTES = {"shape", "ndim", "dtype", "device"}
_FLAGS = {"is_cuda", "is_cpu"}
_TENSOR_KINDS = {Kind.CONV, Kind.NORM, Kind.ACTIVATION, Kind.PAD, Kind.TRIM, Kind.CONTIGUOUS}


def unpack(values: Any, count: int) -> tuple[Any, ...]:
    items = tuple(values)
    if len(items) != count:
        raise ValueError(f"expected {count} values to unpack, got {len(items)}")
    return items


class Recorder:
    def __init__(self, guards: Guards) -> None:
        self.guards = guards
        self.graph = Graph()

    def input(self, name: str, *, probed: bool = True) -> "Value":
        """A tensor that the guards have read. Unless `probed`, its sizes aren't known yet."""
        return Value(self, Node(name, Kind.INPUT, is_tensor=True, probe=name if probed else None))

    def encode(self, value: Any) -> Any:
        """`value` with nodes in place of stand-ins."""
        if type(value) is Value:
            return value._node
        if type(value) in (tuple, list):
            return type(value)(map(self.encode, value))
        if type(value) is slice:
            return slice(*self.encode((value.start, value.stop, value.step)))
        if type(value) is dict and is_constant(tuple(value)):
            return {key: self.encode(item) for key, item in value.items()}
        if is_constant(value):
            return int(value) if is_numpy(value, "integer") else value
        raise UntraceableError("it passes on an object that is neither a tensor nor a plain value")

    def record(self, kind: Kind, target: Any, args: tuple[Any, ...], **fields: Any) -> "Value":
        node = self.graph.add(kind, target, args, **fields)
        if kind is Kind.SIZE and all(used.probe for used in node.inputs):
            node.probe = self.guards.render_call(node, lambda used: str(used.probe))
        return Value(self, node)

    def record_call(self, target: Any, /, *values: Any, **keywords: Any) -> Any:
        if not values and "input" in keywords:
            values = (keywords.pop("input"),)
        args, kwargs = self.encode(values), self.encode(keywords)
        if is_idle_dropout(target, args, kwargs):
            return values[0]
        if target is operator.getitem:
            args = (args[0], lengths.relative_index(self.guards, *args))
        meaning = classify(target, args, kwargs)
        self.graph.reads_statistics |= meaning.kind is Kind.NORM
        on_tensor = bool(args) and isinstance(args[0], Node) and args[0].is_tensor
        result = self.record(
            meaning.kind,
            target,
            args,
            kwargs=kwargs,
            detail=meaning.detail,
            in_place=meaning.in_place,
            obstacle=meaning.obstacle,
            is_tensor=meaning.kind in _TENSOR_KINDS or (meaning.kind is Kind.ADD and on_tensor),
        )
        if meaning.in_place and result._node.is_tensor:
            # Every name for the tensor now means the changed one.
            values[0]._node = result._node
            return values[0]
        return result

    def operate(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Applies one of Python's operators."""
        args = self.encode(operands)
        if any(node.kind is not Kind.SIZE for node in nodes_in(args)):
            return self.record_call(function, *operands)
        if function is operator.getitem and args[0].detail is lengths.SHAPE:
            return self.size(args[0].source, args[1])
        outcome = lengths.combine(function, args)
        if isinstance(outcome, int):
            return outcome
        return self.record(Kind.SIZE, function, args, detail=outcome)

    def size(self, tensor: Node, index: Any) -> "Value":
        length = lengths.length_of(self.guards, tensor, index)
        shape = self.record(Kind.SIZE, getattr, (length.tensor if length else tensor, "shape"))
        size = self.record(Kind.SIZE, operator.getitem, (shape._node, index), detail=length)
        if length is None or length.offset == 0:
            return size
        return self.record(Kind.SIZE, operator.add, (size._node, length.offset), detail=length)

    def probe(self, node: Node) -> str:
        """An expression for a size that decides what the forward does next."""
        if node.kind is not Kind.SIZE:
            raise UntraceableError("it branches on the values in a tensor")
        if node.probe is None:
            raise UntraceableError("it branches on a shape or type that isn't known before it runs")
        return node.probe


class Value:
    __slots__ = ("_node", "_recorder")
    __array_ufunc__ = None  # Makes NumPy scalars defer to the reflected operators.

    def __init__(self, recorder: Recorder, node: Node) -> None:
        self._recorder = recorder
        self._node = node

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in Value.__slots__:
            raise UntraceableError(f"it sets a tensor's .{name}")
        object.__setattr__(self, name, value)

    def __getattr__(self, name: str) -> Any:
        recorder, node = self._recorder, self._node
        if name in _SIZE_ATTRIBUTES or name in _FLAGS:
            detail = lengths.SHAPE if name == "shape" else None
            value = recorder.record(Kind.SIZE, getattr, (node, name), detail=detail)
            return bool(value) if name in _FLAGS else value
        if name in _SIZE_METHODS:
            return lambda dim=None: self._measure(name, dim)
        if name in ("T", "mT"):
            return recorder.record(Kind.PURE, getattr, (node, name), is_tensor=True)
        is_method = callable(getattr(torch.Tensor, name, None))
        if is_method and (name in _CONVERSIONS or returns_tensors(name)):
            return lambda *args, **kwargs: recorder.record_call(name, self, *args, **kwargs)
        raise UntraceableError(f"it uses a tensor's .{name}")

    def _measure(self, method: str, dim: Any) -> Any:
        if method == "size":
            return self.shape if dim is None else self.shape[dim]
        return self._recorder.record(Kind.SIZE, method, (self._node,))

    def __bool__(self) -> bool:
        return self._recorder.guards.decide(self._recorder.probe(self._node))

    def __index__(self) -> int:
        return self._pin("int")

    def __len__(self) -> int:
        return int(self.shape[0]) if self._node.is_tensor else self._pin("len")

    def _pin(self, function: str) -> int:
        expression = f"{function}({self._recorder.probe(self._node)})"
        value: int = self._recorder.guards.evaluate(expression)
        self._recorder.guards.require(f"{expression} == {value}")
        return value

    def __iter__(self) -> Iterator[Any]:
        if self._node.kind is Kind.SIZE and self._node.probe:
            shape: Any = self
            return iter([shape[i] for i in range(len(self))])
        # Only `a, b = value` says how many items there are.
        frame = sys._getframe(1)
        step = next(i for i in dis.get_instructions(frame.f_code) if i.offset >= frame.f_lasti)
        if step.opname != "UNPACK_SEQUENCE":
            raise UntraceableError("it loops over a tensor or a shape")
        items = self._recorder.record(Kind.PURE, unpack, (self._node, step.argval))
        source: Any = self if self._node.kind is Kind.SIZE else items
        return iter([source[i] for i in range(step.argval)])

    def _refuse(self, *_: object) -> NoReturn:
        raise UntraceableError("it turns a tensor or its size into a Python value")

    __float__ = __hash__ = __repr__ = __format__ = __contains__ = __array__ = _refuse


def _define_operators() -> None:
    def define(name: str, function: Callable[..., Any], reflected: bool = False) -> None:
        def method(self: Value, *others: Any) -> Any:
            operands = (*others, self) if reflected else (self, *others)
            return self._recorder.operate(function, *operands)

        setattr(Value, f"__{name}__", method)

    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or"):
        define(name, getattr(operator, f"__{name}__"))
        define(f"r{name}", getattr(operator, f"__{name}__"), reflected=True)
        define(f"i{name}", getattr(operator, f"i{name}"))
    for name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "invert", "abs", "getitem", "setitem"):
        define(name, getattr(operator, name))


_define_operators()
