"""The interpreter's only way to what existed before the forward began. Each read leaves a guard."""

from collections import OrderedDict
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import torch
from torch import nn

from atrous._fuse.capture.guards import Guards
from atrous._fuse.capture.values import Bound, Stop, Symbol, is_constant, is_numpy
from atrous._fuse.graph import Graph, Kind, Node
from atrous._interception import PLAIN_TYPES

ABSENT = object()
DICTS = (dict, OrderedDict)
CONTAINERS = (list, tuple, *DICTS)

# Takes the place of a tensor argument when there is no call to look at.
PLACEHOLDER = torch.empty(0, device="meta")

_MOST_ITEMS = 1024
_IMMUTABLE_CLASS = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_CELL_GETTER = (lambda contents: lambda: contents)(None).__code__
_DESCRIPTORS = (property, staticmethod, classmethod)
_CODE = (FunctionType, BuiltinFunctionType, MethodDescriptorType, ModuleType, type, *_DESCRIPTORS)


class Reader:
    """An object that it has read is *outer*. Any other was made by the forward, and is local."""

    def __init__(self, guards: Guards, graph: Graph, state: set[int]) -> None:
        """`state` has the ids of the module's parameters and buffers."""
        self._state = state
        self.has_placeholders = False
        self._guards, self._graph, self._source = guards, graph, guards.source
        self._outer: dict[int, tuple[str, object]] = {}  # Holding each keeps its id taken.
        self._loaded: dict[str, Any] = {}
        self._members: dict[tuple[int, str], Any] = {}
        self._classes: dict[int, tuple[Any, Any]] = {}  # Live views of members and their names.
        self._cells: dict[int, str] = {}

    def release(self) -> None:
        self._outer.clear()
        self._loaded.clear()
        self._members.clear()

    def is_outer(self, value: object) -> bool:
        return id(value) in self._outer

    def variable(self, value: object) -> str:
        """What the guards call an outer object."""
        return self._outer[id(value)][0]

    def adopt(self, value: Any) -> Any:
        """Makes an object outer that the guards already imply, such as an outer object's class."""
        if not self.is_outer(value) and not is_constant(value):
            self._outer[id(value)] = self._source.name(value), value
        return value

    def load(self, expression: str, compiled: str | None = None) -> Any:
        """The interpreter's value for `expression`. `compiled` spells it for torch.compile."""
        if expression not in self._loaded:
            self._loaded[expression] = self._load(expression, compiled or expression)
        return self._loaded[expression]

    def _load(self, expression: str, compiled: str) -> Any:
        guards, name_of = self._guards, self._source.name
        value = guards.evaluate(expression)
        cls = type(value)
        if is_constant(value):
            guards.pin(expression, value, compiled)
            return value
        if issubclass(cls, _CODE) or _is_numpy_function(value):
            identity = f"is {name_of(value)}"
            follows = not issubclass(cls, _DESCRIPTORS)
            guards.require(
                f"{expression} {identity}", f"{compiled} {identity}" if follows else None
            )
            return self.adopt(value)
        name = guards.read(expression, compiled)
        if issubclass(cls, torch.Tensor):
            return self._tensor(name, value)
        if self.is_outer(value):
            guards.require(f"{name} is {self.variable(value)}")
            return value
        guards.require(f"type({name}) is {name_of(cls)}")
        if cls is tuple:
            return tuple(self._items(name, value))
        if cls is MethodType:
            return Bound(self.load(f"{name}.__func__"), self.load(f"{name}.__self__"))
        if is_numpy(value, "ndarray"):
            return self._array(name, value)
        self._outer[id(value)] = name, value
        return value

    def _tensor(self, name: str, value: torch.Tensor) -> Symbol:
        if not self.is_plain_tensor(name):
            reason = f"it gets a {type(value).__name__}, which is a tensor subclass"
            raise Stop(reason, "Use plain tensors.")
        self._graph.reads_statistics |= value.dim() == 1 and type(value) is not nn.Parameter
        self.has_placeholders |= value is PLACEHOLDER
        node = Node(name, Kind.INPUT, is_state=id(value) in self._state)
        return Symbol(node, True, None if value is PLACEHOLDER else name)

    def is_plain_tensor(self, expression: str) -> bool:
        return self._guards.decide(f"type({expression}) in {self._source.name(PLAIN_TYPES)}")

    def _array(self, name: str, value: Any) -> Any:
        if type(value).__name__ != "ndarray" or value.dtype.kind not in "biuf":
            raise Stop("it reads an array of something other than numbers")
        if not self._guards.decide(f"{name}.size <= {_MOST_ITEMS}"):
            raise Stop(f"it reads an array of more than {_MOST_ITEMS} numbers")
        self._guards.compilable = False
        self.load(f"({name}.dtype.str, {name}.shape, {name}.tobytes())")
        frozen = value.copy()
        frozen.flags.writeable = False
        return frozen

    def _items(self, name: str, sequence: Any) -> list[Any]:
        self._guards.require(f"len({name}) == {len(sequence)}")
        _require_few(sequence)
        return [self.load(f"{name}[{i}]") for i in range(len(sequence))]

    def length(self, container: Any) -> int:
        if self.is_outer(container):
            self._guards.require(f"len({self.variable(container)}) == {len(container)}")
        return len(container)

    def contents(self, container: Any) -> Any:
        """A local container itself, or a local copy of an outer one."""
        if not self.is_outer(container):
            return container
        name = self.variable(container)
        if type(container) is list:
            return self._items(name, container)
        self.length(container)
        _require_few(container)
        if not is_constant(tuple(container)):
            raise Stop("it reads a dictionary whose keys are not constants")
        keys = self.load(f"tuple({name})") if container else ()
        return type(container)((key, self.item(container, key)) for key in keys)

    def has(self, dictionary: Any, key: Any) -> bool:
        """`key` is a constant."""
        if not self.is_outer(dictionary):
            return key in dictionary
        test = "in" if key in dictionary else "not in"
        self._guards.require(f"{self._source.render(key)} {test} {self.variable(dictionary)}")
        return key in dictionary

    def item(self, container: Any, key: Any) -> Any:
        """`container[key]` for a constant key, or ABSENT if a dictionary lacks it."""
        if type(container) in DICTS and key not in container and not self.has(container, key):
            return ABSENT
        if not self.is_outer(container):
            return container[key]
        return self.load(f"{self.variable(container)}[{self._source.render(key)}]")

    def state(self, instance: Any, *keys: str) -> dict[str, Any]:
        """An object's `__dict__`, or the dictionary that it holds under `keys`."""
        found = object.__getattribute__(instance, "__dict__")
        expression = f"{self.variable(instance)}.__dict__" if self.is_outer(instance) else None
        for key in keys:
            found = found[key]
            expression = expression and f"{self._guards.read(expression)}[{key!r}]"
        if type(found) not in DICTS:
            raise Stop(f"a {type(instance).__name__} keeps its state in a {type(found).__name__}")
        if expression:
            name = self._guards.read(expression)
            if self._outer.setdefault(id(found), (name, found))[0] != name:
                self._guards.require(f"{name} is {self.variable(found)}")
        state: dict[str, Any] = found
        return state

    def code(self, function: FunctionType) -> CodeType:
        """A function's code, which a notebook's autoreload replaces."""
        code = function.__code__
        self._guards.require(f"{self.variable(function)}.__code__ is {self._source.name(code)}")
        return code

    def cell_contents(self, cell: CellType) -> Any:
        """Through a function that shares the cell, which is the way that torch.compile knows."""
        if id(cell) not in self._cells:
            getter = FunctionType(_CELL_GETTER, globals(), closure=(cell,))
            self._cells[id(cell)] = self._source.name(getter)
        return self.load(f"{self._cells[id(cell)]}()")

    def lineage(self, cls: type) -> tuple[type, ...]:
        """The method resolution order."""
        if not cls.__flags__ & _IMMUTABLE_CLASS:
            name_of = self._source.name
            self._guards.require(f"{name_of(cls)}.__mro__ is {name_of(cls.__mro__)}", None)
        return cls.__mro__

    def member(self, cls: type, name: str) -> Any:
        """What a class or one of its bases defines as `name`, or ABSENT."""
        key = id(cls), name
        if key not in self._members:
            self._members[key] = self.inherited(self.lineage(cls), name)
        return self._members[key]

    def inherited(self, classes: tuple[type, ...], name: str) -> Any:
        """What the first of `classes` to define `name` gives it, or ABSENT."""
        for cls in classes:
            members = vars(cls)
            if cls.__flags__ & _IMMUTABLE_CLASS:
                if name in members:
                    return self.adopt(members[name])
                continue
            view, keys = self._classes.setdefault(id(cls), (members, members.keys()))
            if name in members:
                # Asking the nearest class also notices an override that is added later.
                nearest = classes[0] if classes == classes[0].__mro__ else cls
                compiled = f"getattr({self._source.name(nearest)}, {name!r})"
                return self.load(f"{self._source.name(view)}[{name!r}]", compiled)
            self._guards.require_absent(keys, name)
        return ABSENT


def _require_few(container: Any) -> None:
    if len(container) > _MOST_ITEMS:
        raise Stop(f"it reads more than {_MOST_ITEMS} items of a {type(container).__name__}")


def _is_numpy_function(value: object) -> bool:
    return is_numpy(value, "ufunc") or type(value).__name__ == "_ArrayFunctionDispatcher"
