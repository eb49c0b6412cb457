"""Looks attributes up as Python does."""

import collections
import functools
import types
from enum import Enum
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling
from torch.nn.utils import parametrize

from atrous._fuse.capture.classify import returns_tensors
from atrous._fuse.capture.machine import Machine
from atrous._fuse.capture.reader import ABSENT, CONTAINERS
from atrous._fuse.capture.values import (
    WRAPPERS,
    Bound,
    Function,
    Missing,
    NativeMethod,
    Parent,
    Stop,
    Symbol,
    is_constant,
    is_plain,
)
from atrous._fuse.capture.weights import current_weight, parametrized_weight
from atrous._fuse.graph import Kind
from atrous._interception import is_defined_in

SIZE_METHODS = {"size", "dim", "ndimension", "numel"}
# Methods that return a tensor, and have no ATen operator of their name.
_CONVERSIONS = {"bfloat16", "bool", "cpu", "cuda", "double", "float", "half", "int", "long"}
_SIZE_ATTRIBUTES = {"dtype", "device", "is_cuda", "is_cpu"}
_ARRAY_ATTRIBUTES = {"shape", "size", "ndim", "sum", "prod", "min", "max", "item", "tolist"}
_NAMES = ("__name__", "__qualname__", "__module__")
_FIELDS = (MemberDescriptorType, type(collections.namedtuple("Pair", "a b").a))  # type: ignore[attr-defined]
_METHODS = (FunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
_USUAL_LOOKUPS = [
    vars(cls).get("__getattribute__") for cls in (object, SimpleNamespace, tuple, str, int)
]


def class_of(machine: Machine, value: Any) -> type:
    """`type(value)`."""
    cls = type(value)
    if cls is Symbol and value.is_size:
        cls = type(machine.recorder.pin(value))
    elif cls is Symbol and value.probe:
        cls = machine.reader.load(f"type({value.probe})")
    elif cls is Bound or cls is Function:
        cls = MethodType if cls is Bound else FunctionType
    elif cls in WRAPPERS or (cls is types.GeneratorType and not machine.reader.is_outer(value)):
        raise Stop("it asks for the type of a result")
    adopted: type = machine.reader.adopt(cls)
    return adopted


def attribute(machine: Machine, value: Any, name: str) -> Any:
    cls = type(value)
    if cls is Symbol:
        return _of_symbol(machine, value, name)
    if cls is Parent:
        found = machine.reader.inherited(value.classes, name)
        if found is ABSENT or name == "__class__":
            raise Stop(f"it uses super().{name}")
        return _bind(machine, found, value.instance, name)
    if cls is Bound and name in ("__func__", "__self__"):
        return value.function if name == "__func__" else value.instance
    if cls is Bound and name in _NAMES:
        return attribute(machine, value.function, name)
    if cls in WRAPPERS:
        raise Stop(f"it uses a function's .{name}")
    if cls in CONTAINERS or is_plain(value):
        return _of_data(machine, value, name)
    if issubclass(cls, type):
        return _of_class(machine, value, name)
    if cls is ModuleType:
        found = machine.reader.item(machine.reader.adopt(vars(value)), name)
        if found is ABSENT or name == "__class__":
            raise Stop(f"it uses {value.__name__}.{name}")
        return found
    if cls is FunctionType and name in _NAMES:
        return machine.reader.load(f"{machine.reader.variable(value)}.{name}")
    return _of_instance(machine, value, name)


def special_method(machine: Machine, value: Any, name: str) -> Any:
    """The method that Python's syntax would call, or ABSENT."""
    if type(value) in WRAPPERS:
        raise Stop(f"it needs a function's {name}")
    found = machine.reader.member(type(value), name)
    if found is not ABSENT and type(found) is not FunctionType:
        raise Stop(f"it uses {name} of a {type(value).__name__}")
    return found if found is ABSENT else Bound(found, value)


def _of_symbol(machine: Machine, symbol: Symbol, name: str) -> Any:
    recorder = machine.recorder
    if symbol.is_size:
        return attribute(machine, recorder.pin(symbol), name)
    if name == "__class__":
        return class_of(machine, symbol)
    if name in ("values", "indices") and not symbol.is_tensor:  # As of `x.max(dim)`.
        return recorder.record(Kind.PURE, getattr, (symbol.node, name))
    member = machine.reader.member(torch.Tensor, name)
    if member is not getattr(torch._C.TensorBase, name, None) and not is_defined_in(
        member, torch._tensor
    ):
        raise Stop(f"it uses a tensor's .{name}")
    if name == "shape":
        return recorder.shape(recorder.encode(symbol))
    if name == "ndim":
        return recorder.rank(recorder.encode(symbol))
    if name in _SIZE_ATTRIBUTES:
        return recorder.record(Kind.SIZE, getattr, (recorder.encode(symbol), name))
    if name == "mT":
        return recorder.call("transpose", (symbol, -2, -1), {})
    if name == "T":
        return recorder.record(Kind.PURE, getattr, (symbol.node, name), True, label=name)
    if callable(member) and (name in SIZE_METHODS or name in _CONVERSIONS or returns_tensors(name)):
        return NativeMethod(symbol, name)
    raise Stop(f"it uses a tensor's .{name}")


def _of_data(machine: Machine, value: Any, name: str) -> Any:
    if name == "__class__":
        return class_of(machine, value)
    is_array = is_plain(value) and not is_constant(value)
    is_ordered = type(value) is collections.OrderedDict
    # An array's layout is not guarded, and an OrderedDict can have attributes of its own.
    if (is_array and name not in _ARRAY_ATTRIBUTES) or (is_ordered and not hasattr(dict, name)):
        raise Stop(f"it uses .{name} of a {type(value).__name__}")
    if not hasattr(value, name):
        raise Missing(f"a {type(value).__name__} has no .{name}")
    found = getattr(value, name)
    if is_constant(found):
        return found
    if not callable(found):
        raise Stop(f"it uses .{name} of a {type(value).__name__}")
    return NativeMethod(value, name)


def _of_class(machine: Machine, cls: type, name: str) -> Any:
    reader, metaclass = machine.reader, type(cls)
    if reader.member(metaclass, "__getattribute__") is vars(type)["__getattribute__"]:
        in_metaclass = reader.member(metaclass, name)
        if name in _NAMES and in_metaclass is vars(type).get(name):
            return reader.load(f"{reader.variable(cls)}.{name}")
        if in_metaclass is ABSENT or not _is_data_descriptor(machine, in_metaclass):
            found = reader.member(cls, name)
            if type(found) is staticmethod or type(found) is classmethod:
                function = _inner(machine, found, "__func__")
                return function if type(found) is staticmethod else Bound(function, cls)
            if found is not ABSENT and (
                type(found) in _METHODS or not _is_descriptor(machine, found)
            ):
                return found
    raise Stop(f"it uses {cls.__name__}.{name}")


def _of_instance(machine: Machine, value: Any, name: str) -> Any:
    reader, cls = machine.reader, type(value)
    lookup = reader.member(cls, "__getattribute__")
    try:
        if type(lookup) is FunctionType:
            return machine.call(lookup, value, name)
        if not any(lookup is usual for usual in _USUAL_LOOKUPS):
            raise Stop(f"it uses .{name} of a {cls.__name__}")
        return usual_lookup(machine, value, name)
    except Missing:
        fallback = reader.member(cls, "__getattr__")
        if fallback is ABSENT:
            raise
    return machine.call(fallback, value, name)


def usual_lookup(machine: Machine, value: Any, name: str) -> Any:
    """`object.__getattribute__`."""
    reader, cls = machine.reader, type(value)
    member = reader.member(cls, name)
    if name == "__class__" and member is vars(object)["__class__"]:
        return class_of(machine, value)
    if name == "__dict__" and cls.__dictoffset__ and type(member) is not property:
        return reader.state(value)
    if cls.__dictoffset__ and (member is ABSENT or not _is_data_descriptor(machine, member)):
        state = reader.state(value)
        if isinstance(value, nn.Module) and isinstance(state.get(name), torch.Tensor):
            if not reader.is_plain_tensor(f"{reader.variable(state)}[{name!r}]"):
                raise Stop(f"{name} is of a tensor subclass", "Use plain tensors.")
            machine.graph.reads_statistics |= state[name].dim() == 1
            return current_weight(machine, value, name)
        if (found := reader.item(state, name)) is not ABSENT:
            return found
    if member is ABSENT:
        raise Missing(f"a {cls.__name__} has no .{name}")
    return _bind(machine, member, value, name)


def is_modules_own(function: Any, name: str) -> bool:
    """Whether `function` is PyTorch's `Module.<name>`, or its exporter's wrapper for that."""
    if function is not vars(nn.Module)[name]:
        return False
    return is_defined_in(function, nn.modules.module) or is_compiling()


def registered(machine: Machine, module: nn.Module, name: str) -> Any:
    """`Module.__getattr__`."""
    for registry in ("_parameters", "_buffers", "_modules"):
        members = machine.reader.state(module, registry)
        if not members and not machine.reader.length(members):  # One guard for all names.
            continue
        if (found := machine.reader.item(members, name)) is not ABSENT:
            return found
    raise Missing(f"a {type(module).__name__} has no .{name}")


def _is_descriptor(machine: Machine, member: Any) -> bool:
    if type(member) in WRAPPERS or type(member) in CONTAINERS or is_plain(member):
        return False
    return machine.reader.member(type(member), "__get__") is not ABSENT


def _is_data_descriptor(machine: Machine, member: Any) -> bool:
    return _is_descriptor(machine, member) and any(
        machine.reader.member(type(member), name) is not ABSENT
        for name in ("__set__", "__delete__")
    )


def _inner(machine: Machine, descriptor: Any, field: str) -> Any:
    """The function in a property or a static or class method, which can't be replaced."""
    inner = getattr(descriptor, field)
    if type(inner) is not FunctionType:
        raise Stop(f"it uses a {type(descriptor).__name__} of a {type(inner).__name__}")
    return machine.reader.adopt(inner)


def _bind(machine: Machine, member: Any, instance: Any, name: str) -> Any:
    cls, reader = type(member), machine.reader
    if cls is FunctionType or member is object.__getattribute__:
        return Bound(member, instance)
    if cls is staticmethod:
        return _inner(machine, member, "__func__")
    if cls is classmethod:
        return Bound(_inner(machine, member, "__func__"), class_of(machine, instance))
    if cls is property and is_defined_in(member.fget, parametrize):
        return parametrized_weight(machine, instance, name)
    if cls is property:
        return machine.call(_inner(machine, member, "fget"), instance)
    if name in ("name", "value") and member is vars(Enum)[name]:
        return attribute(machine, instance, f"_{name}_")
    if cls in _FIELDS and reader.is_outer(instance):
        return reader.load(f"{reader.variable(instance)}.{name}")
    if _is_descriptor(machine, member) or cls is functools.partial:
        raise Stop(f"it uses .{name}, which is a {cls.__name__}")
    return member
