"""What the interpreter does with a call: record it, follow it, compute it now or stop."""

import dis
import functools
import inspect
import math
from types import BuiltinFunctionType, CodeType, FunctionType, MethodDescriptorType
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from atrous._functional import conv_block
from atrous._fuse.capture import builtins, layers, own_layers
from atrous._fuse.capture.attributes import is_modules_own, registered, special_method
from atrous._fuse.capture.bytecode import Frame
from atrous._fuse.capture.classify import PARAMETERS, returns_tensors
from atrous._fuse.capture.machine import TORCH_FOLDER, Args, Kwargs, Machine
from atrous._fuse.capture.operators import compared_as
from atrous._fuse.capture.reader import ABSENT
from atrous._fuse.capture.values import Bound, Function, NativeMethod, OuterCell, Stop, Symbol
from atrous._fuse.graph import Kind, Node
from atrous._interception import is_defined_in

# The parts of PyTorch that are followed like the user's code. The rest may depend on who calls.
_FOLLOWED = ("nn/modules/", "nn/utils/", "_jit_internal.py", "jit/_trace.py")
_SCRIPTS_MAY_USE = {id(module) for module in (torch, nn, functional, math)}
_UNUSUAL = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_ITERABLE_COROUTINE


def call(machine: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    cls, reader = type(function), machine.reader
    if cls is Bound:
        return call(machine, function.function, (function.instance, *args), kwargs)
    if cls is NativeMethod:
        return builtins.call_method(machine, function, args, kwargs)
    if cls is Function:
        return _run(machine, function, args, kwargs)
    if cls is Symbol:
        raise Stop("it calls a result")
    if (result := builtins.call_native(machine, function, args, kwargs)) is not ABSENT:
        return result
    if cls is FunctionType:
        return _call_python(machine, function, args, kwargs)
    if _is_tensor_function(function):
        return machine.recorder.call(function, args, kwargs)
    if cls is functools.partial:
        name = reader.variable(function)
        keywords = reader.contents(reader.load(f"{name}.keywords")) | kwargs
        inner, first = reader.load(f"{name}.func"), reader.load(f"{name}.args")
        return call(machine, inner, (*first, *args), keywords)
    if cls is getattr(torch._C, "ScriptFunction", None):
        return call(machine, _source_of(machine, function), args, kwargs)
    if (layer := layers.make_layer(machine, function, args, kwargs)) is not None:
        return layer
    if type(reader.member(cls, "__call__")) is not FunctionType:
        is_named = cls is BuiltinFunctionType or isinstance(function, type)
        raise Stop(f"it uses {function.__name__ if is_named else 'a ' + cls.__name__}")
    return call(machine, special_method(machine, function, "__call__"), args, kwargs)


def _source_of(machine: Machine, scripted: Any) -> FunctionType:
    """The Python that a TorchScript function was made from, if it is sure to do the same."""
    machine.guards.compilable = False
    source = machine.reader.load(
        f"getattr({machine.reader.variable(scripted)}, '_torchdynamo_inline', None)"
    )
    if type(source) is FunctionType and source.__closure__ is None:
        # Scripting froze whatever else it names, which may have changed since.
        steps, scope = list(dis.get_instructions(source)), source.__globals__
        used = [step.argval for step in steps if step.opname == "LOAD_GLOBAL"]
        uses_only_pytorch = all(
            id(scope[name]) in _SCRIPTS_MAY_USE for name in used if name in scope
        )
        is_flat = not any(type(constant) is CodeType for constant in source.__code__.co_consts)
        if uses_only_pytorch and is_flat and "jit" not in source.__code__.co_names:
            return source
    raise Stop("it calls a TorchScript function that uses more than PyTorch")


def _is_tensor_function(function: Any) -> bool:
    if type(function) is MethodDescriptorType:
        is_pytorchs = function.__objclass__ is torch._C.TensorBase
    else:
        home = function.__module__ if type(function) is BuiltinFunctionType else None
        is_pytorchs = home is not None and home.split(".")[0] == "torch"
    return is_pytorchs and returns_tensors(function.__name__)


def _call_python(machine: Machine, function: FunctionType, args: Args, kwargs: Kwargs) -> Any:
    code = machine.reader.code(function)
    if args and isinstance(args[0], nn.Module):
        if is_modules_own(function, "__call__"):
            return layers.call_module(machine, args[0], args[1:], kwargs)
        if is_modules_own(function, "__getattr__"):
            return registered(machine, *args, **kwargs)
    if function is conv_block:
        return _record_conv_block(machine, args, kwargs)
    if _is_functional(function):
        args = tuple(compared_as(machine, value) for value in args)  # Such as a mode of padding.
        kwargs = {key: compared_as(machine, value) for key, value in kwargs.items()}
        if code.co_name in PARAMETERS:  # Its defaults decide what it means.
            defaults, name_of = function.__defaults__, machine.guards.source.name
            machine.guards.require(f"{name_of(function)}.__defaults__ is {name_of(defaults)}", None)
            parts = Function(code, {}, {}, defaults=defaults)
            args, kwargs = tuple(_bind(parts, args, kwargs).values()), {}
        return machine.recorder.call(function, args, kwargs)
    file = code.co_filename
    if file.startswith(TORCH_FOLDER) and not file.removeprefix(TORCH_FOLDER).startswith(_FOLLOWED):
        raise Stop(f"it uses {function.__name__}")
    return _run(machine, _parts(machine, function, code, len(args)), args, kwargs)


def _is_functional(function: FunctionType) -> bool:
    """Whether it is one of PyTorch's Python functions from tensors to tensors."""
    name = function.__code__.co_name
    if is_defined_in(function, torch._jit_internal):  # It picks one of two by an argument.
        return getattr(functional, function.__name__, None) is function
    is_in_home = is_defined_in(function, functional) or is_defined_in(function, torch.functional)
    return is_in_home and not name.startswith(("_", "is_", "assert_", "broadcast_shapes"))


def _record_conv_block(machine: Machine, args: Args, kwargs: Kwargs) -> Any:
    recorder, norm = machine.recorder, kwargs.get("norm")
    if norm is not None:
        layers.require_stock(machine, norm)
    if (result := own_layers.follow_conv_block(machine, args, kwargs)) is not None:
        return result
    encoded = {key: recorder.encode(value) for key, value in kwargs.items() if key != "norm"}
    if norm is not None:
        encoded["norm"] = Node(machine.reader.variable(norm), Kind.INPUT)
    args = recorder.encode(args)
    return recorder.record(Kind.OTHER, conv_block, args, True, kwargs=encoded, has_buffers=True)


def _parts(machine: Machine, function: FunctionType, code: CodeType, arguments: int) -> Function:
    """Reads as much of an outer function as a call with that many positional arguments needs."""
    reader, name = machine.reader, machine.reader.variable(function)
    if type(function.__globals__) is not dict:
        raise Stop(f"the globals of {function.__name__} are not a plain dictionary")
    scope, builtin_scope = (
        reader.adopt(getattr(function, field)) for field in ("__globals__", "__builtins__")
    )
    parts = Function(code, scope, builtin_scope, tuple(map(OuterCell, function.__closure__ or ())))
    if arguments < code.co_argcount:
        parts.defaults = reader.load(f"{name}.__defaults__")
    if code.co_kwonlyargcount and (defaults := reader.load(f"{name}.__kwdefaults__")) is not None:
        parts.keyword_defaults = reader.contents(defaults)
    return parts


def _run(machine: Machine, function: Function, args: Args, kwargs: Kwargs) -> Any:
    if function.code.co_flags & _UNUSUAL:
        raise Stop("it calls a coroutine")
    running = Frame(machine, function, _bind(function, args, kwargs)).run()
    if function.code.co_flags & inspect.CO_GENERATOR:
        return running
    try:
        next(running)
    except StopIteration as end:
        return end.value
    raise AssertionError("only a generator yields")


def _bind(function: Function, args: Args, kwargs: Kwargs) -> dict[str, Any]:
    """Each parameter's value, in the order of the code's variables."""
    code, defaults = function.code, function.defaults or ()
    count = code.co_argcount + code.co_kwonlyargcount
    names, positional = code.co_varnames[:count], code.co_varnames[: code.co_argcount]
    given = dict(zip(positional, args, strict=False))
    named = {key: kwargs[key] for key in names[code.co_posonlyargcount :] if key in kwargs}
    values = dict(zip(reversed(positional), reversed(defaults), strict=False))
    values |= {k: v for k, v in (function.keyword_defaults or {}).items() if k not in positional}
    values |= given | named
    extras = (
        (inspect.CO_VARARGS, args[len(positional) :]),
        (inspect.CO_VARKEYWORDS, {k: v for k, v in kwargs.items() if k not in named}),
    )
    collected = [rest for flag, rest in extras if code.co_flags & flag]
    is_left_over = any(rest for flag, rest in extras if not code.co_flags & flag)
    if is_left_over or given.keys() & named.keys() or not values.keys() >= set(names):
        raise Stop(f"it calls {code.co_name} with the wrong arguments")
    bound = [*(values[name] for name in names), *collected]
    return dict(zip(code.co_varnames, bound, strict=False))
