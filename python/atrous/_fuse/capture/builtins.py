"""The native functions and methods whose effect the interpreter knows. Any other ends a capture."""

import abc
import itertools
import math
import operator
import sys
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any

import torch

from atrous._fuse.capture import operators
from atrous._fuse.capture.attributes import SIZE_METHODS, attribute, class_of, usual_lookup
from atrous._fuse.capture.integers import CONSTRUCTORS
from atrous._fuse.capture.machine import Args, Kwargs, Machine
from atrous._fuse.capture.operators import is_size, is_symbolic_constant, is_tensor_like, iterate
from atrous._fuse.capture.reader import ABSENT, CONTAINERS, DICTS
from atrous._fuse.capture.sizes import size_in
from atrous._fuse.capture.values import (
    Bound,
    Function,
    Missing,
    NativeMethod,
    Parent,
    Stop,
    Symbol,
    is_constant,
    is_numpy,
    is_plain,
)
from atrous._fuse.graph import Call, Kind

# Functions of numbers that return a number, so they can wait for a size's value.
_NUMERIC = (abs, divmod, float, int, max, min, pow, round, operator.index)
_OF_CONSTANTS = (format, range, repr, sorted, str, torch.Size, torch.device)
_NUMPY_FUNCTIONS = ("array", "asarray", "cumsum", "max", "min", "prod", "sum", "int64", "float32")
# Settings that stay the same throughout a forward that can be captured.
_SETTINGS = (torch.is_grad_enabled, torch.get_default_dtype, torch._C._is_tracing)
_METACLASSES = (type, abc.ABCMeta, type(torch.Tensor), type(torch.nn.Parameter))


def call_native(machine: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """The result, or ABSENT for a function that isn't known here."""
    if (known := _KNOWN.get(id(function))) is not None:
        return known(machine, *args, **kwargs)
    if _is_among(function, _SETTINGS) and not (args or kwargs):
        return machine.reader.load(f"{machine.guards.source.name(function)}()")
    if function is abs and len(args) == 1 and is_tensor_like(args[0]):
        return operators.operate(machine, operator.abs, *args)
    if _is_among(function, CONSTRUCTORS) or _is_among(function, (max, min)):
        made = None if kwargs else _integer_tensor(machine, function, args)
        if made is not None:
            return made
    numpy = sys.modules.get("numpy")
    is_math = type(function) is BuiltinFunctionType and function.__self__ is math
    if is_math or _is_among(function, _NUMERIC) or (numpy and function is numpy.prod):
        if not kwargs and is_symbolic_constant(args) and not is_constant(args):
            return machine.recorder.operate(function, args)
    elif not (
        _is_among(function, _OF_CONSTANTS)
        or is_numpy(function, "ufunc")
        or (numpy and _is_among(function, [getattr(numpy, name) for name in _NUMPY_FUNCTIONS]))
    ):
        return ABSENT
    return _compute(machine, function, args, kwargs)


def _integer_tensor(machine: Machine, function: Any, args: Args) -> Symbol | None:
    """`torch.IntTensor([1, 2])`, or the larger or smaller of two tensors that hold known sizes."""
    recorder = machine.recorder
    if function is max or function is min:
        if len(args) != 2 or not any(map(is_tensor_like, args)):
            return None
        args = recorder.encode(args)
        if any(size_in(recorder.integers.index(value)) is None for value in args):
            return None
        return recorder.record(Kind.PURE, function, args, detail=Call(function.__name__, {}))
    items = machine.reader.contents(args[0]) if len(args) == 1 and type(args[0]) is list else [None]
    if not all(type(item) is int and abs(item) < 2**31 for item in items):
        return None
    return recorder.record(Kind.PURE, function, (list(items),), True, is_optional=True)


def _is_among(function: Any, functions: Any) -> bool:
    return any(function is other for other in functions)


def _compute(machine: Machine, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    """Calls a pure function on copies, so its result must share nothing that can change."""
    args = tuple(list(a) if operators.is_local_iterator(machine, a) else a for a in args)
    result = function(*machine.plain(args), **machine.plain(kwargs))
    is_new_list = type(result) is list and function not in (min, max) and is_constant(tuple(result))
    if not (is_plain(result) or is_new_list):
        raise Stop(f"it computes a {type(result).__name__}")
    return result


def call_method(machine: Machine, method: NativeMethod, args: Args, kwargs: Kwargs) -> Any:
    value, name = method.instance, method.name
    if type(value) is Symbol:
        return _call_on_tensor(machine, value, name, args, kwargs)
    if name.startswith("_") or (is_numpy(value, "generic") and name not in ("item", "tolist")):
        raise Stop(f"it calls .{name} of a {type(value).__name__}")
    if type(value) not in CONTAINERS or name in ("index", "count"):
        return _compute(machine, getattr(machine.plain(value), name), args, kwargs)
    reader, is_dict = machine.reader, type(value) in DICTS
    if name in ("copy", "keys", "values", "items"):
        return getattr(reader.contents(value), name)(*args, **kwargs)
    if is_dict and name == "get" and len(args) in (1, 2) and not kwargs:
        found = reader.item(value, operators.key(machine, args[0]))
        return (*args, None)[1] if found is ABSENT else found
    operators.require_local(machine, value)
    if name in ("pop", "insert", "setdefault") and args:
        args = operators.key(machine, args[0]), *args[1:]
    elif name == "extend":
        args = tuple(list(iterate(machine, items)) for items in args)
    elif name == "update":
        args = tuple(make_dict(machine, items) for items in args)
    elif name not in ("append", "pop", "reverse", "clear"):
        raise Stop(f"it calls .{name} of a {type(value).__name__}")
    return getattr(value, name)(*args, **kwargs)


def _call_on_tensor(machine: Machine, tensor: Symbol, name: str, args: Args, kwargs: Kwargs) -> Any:
    if name not in SIZE_METHODS:
        return machine.recorder.call(name, (tensor, *args), kwargs)
    dims = (*args, *kwargs.values())
    if len(dims) > (name == "size") or not kwargs.keys() <= {"dim"}:
        raise Stop(f"it calls .{name} with unknown arguments")
    if name in ("dim", "ndimension"):
        return machine.recorder.rank(machine.recorder.encode(tensor))
    if name != "size":
        return machine.recorder.record(Kind.SIZE, name, (machine.recorder.encode(tensor),))
    shape = attribute(machine, tensor, "shape")
    if not dims or dims[0] is None:
        return shape
    return operators.get_item(machine, shape, operator.index(machine.plain(dims[0])))


def make_dict(machine: Machine, items: Any = (), /, **named: Any) -> dict[Any, Any]:
    if type(items) in DICTS:
        return dict(machine.reader.contents(items), **named)
    if type(items) not in CONTAINERS and not operators.is_local_iterator(machine, items):
        raise Stop(f"it makes a dictionary of a {type(items).__name__}")
    pairs = (operators.unpack(machine, pair, 2) for pair in iterate(machine, items))
    return dict(((operators.key(machine, key), item) for key, item in pairs), **named)


def _get_attribute(machine: Machine, value: Any, name: Any, /, *default: Any) -> Any:
    if type(name) is not str or len(default) > 1:
        raise Stop("it calls getattr wrongly")
    if default and is_tensor_like(value) and not value.is_tensor:
        raise Stop("it asks which attributes a result has")
    try:
        return attribute(machine, value, name)
    except Missing:
        if not default:
            raise
    return default[0]


def _is_instance(machine: Machine, value: Any, cls: Any, /) -> bool:
    if type(cls) is tuple:
        return any(_is_instance(machine, value, member) for member in cls)
    if not _is_among(type(cls), _METACLASSES):
        raise Stop(f"it calls isinstance with a {type(cls).__name__}")
    reader = machine.reader
    known = reader.variable(value) if reader.is_outer(value) else None
    if known := value.probe if type(value) is Symbol else known:
        return machine.guards.decide(f"isinstance({known}, {reader.variable(cls)})")
    is_tensor = is_tensor_like(value) and value.is_tensor
    if is_tensor and (cls is torch.Tensor or not issubclass(cls, torch.Tensor)):
        return issubclass(torch.Tensor, cls)
    return _is_subclass(machine, class_of(machine, value), cls)


def _is_subclass(machine: Machine, cls: Any, base: Any, /) -> bool:
    if type(base) is tuple:
        return any(_is_subclass(machine, cls, member) for member in base)
    if not _is_among(type(base), _METACLASSES):
        raise Stop(f"it calls issubclass with a {type(base).__name__}")
    variable = machine.reader.variable
    return machine.guards.decide(f"issubclass({variable(cls)}, {variable(base)})")


def _is_callable(machine: Machine, value: Any, /) -> bool:
    if type(value) in (Bound, Function, NativeMethod):
        return True
    return machine.reader.member(class_of(machine, value), "__call__") is not ABSENT


def _parent(machine: Machine, cls: Any, instance: Any, /) -> Parent:
    classes = machine.reader.lineage(class_of(machine, instance))
    if isinstance(instance, type) or not _is_among(cls, classes):
        raise Stop("it calls super() on a class")
    return Parent(instance, classes[classes.index(cls) + 1 :])


def _reversed(machine: Machine, value: Any, /) -> Any:
    if type(value) in CONTAINERS or is_plain(value):
        return reversed(machine.reader.contents(value))
    if (
        not is_size(value)
        and machine.reader.member(class_of(machine, value), "__reversed__") is not ABSENT
    ):
        raise Stop(f"it reverses a {type(value).__name__}")
    count = machine.plain(operators.length(machine, value))
    return (operators.get_item(machine, value, index) for index in reversed(range(count)))


def _sum(machine: Machine, items: Any, /, start: Any = 0) -> Any:
    terms = iterate(machine, items)
    head = []
    for term in terms:
        head.append(term)
        if not is_plain(term):
            break
    if is_plain(start) and all(map(is_plain, head)):
        return sum(head, start)  # Newer Pythons add floats more exactly than a loop does.
    if any(type(term) is float for term in head):
        raise Stop("it sums floats and results")
    for term in itertools.chain(head, terms):
        start = operators.operate(machine, operator.add, start, term)
    return start


def _next(machine: Machine, iterator: Any, /, *default: Any) -> Any:
    if not operators.is_local_iterator(machine, iterator):
        raise Stop("it advances an iterator that outlives the call")
    return next(iterator, *default)


def _tuple(machine: Machine, items: Any = (), /) -> Any:
    if is_size(items):
        return machine.recorder.operate(tuple, (items,))
    return tuple(iterate(machine, items))


def _over_iterables(function: Callable[..., Any], count: int | None) -> Callable[..., Any]:
    """For a function that passes on the items of its first `count` arguments unseen."""

    def call(machine: Machine, /, *args: Any, **kwargs: Any) -> Any:
        iterators = [iterate(machine, items) for items in args[:count]]
        return function(*iterators, *machine.plain(args[len(iterators) :]), **machine.plain(kwargs))

    return call


def _truths(machine: Machine, items: Any) -> Any:
    return (operators.truth(machine, item) for item in iterate(machine, items))


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    all: lambda machine, items, /: all(_truths(machine, items)),
    any: lambda machine, items, /: any(_truths(machine, items)),
    bool: lambda machine, value=False, /: operators.truth(machine, value),
    callable: _is_callable,
    dict: make_dict,
    enumerate: _over_iterables(enumerate, 1),
    getattr: _get_attribute,
    hasattr: lambda machine, value, name, /: (
        _get_attribute(machine, value, name, ABSENT) is not ABSENT
    ),
    isinstance: _is_instance,
    issubclass: _is_subclass,
    iter: lambda machine, items, /: iterate(machine, items),
    len: operators.length,
    list: _over_iterables(list, 1),
    map: lambda machine, function, /, *iterables: map(
        lambda *items: machine.call(function, *items), *(iterate(machine, i) for i in iterables)
    ),
    next: _next,
    reversed: _reversed,
    slice: lambda _, /, *bounds: slice(*bounds),
    sum: _sum,
    super: _parent,
    tuple: _tuple,
    type: lambda machine, value, /: class_of(machine, value),
    zip: _over_iterables(zip, None),
    object.__getattribute__: usual_lookup,
    itertools.chain: _over_iterables(itertools.chain, None),
    itertools.islice: _over_iterables(itertools.islice, 1),
    itertools.repeat: lambda machine, item, /, *count: itertools.repeat(
        item, *machine.plain(count)
    ),
    torch.is_tensor: lambda machine, value, /: _is_instance(
        machine, value, machine.reader.adopt(torch.Tensor)
    ),
}
_KNOWN = {id(function): known for function, known in _FUNCTIONS.items()}
