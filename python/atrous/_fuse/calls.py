"""What a trace does with a call: record it, follow it, compute it now or give up."""

import inspect
import itertools
import operator
import sys
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from atrous._fuse.classify import returns_tensors
from atrous._fuse.graph import Kind, UntraceableError
from atrous._fuse.guards import is_constant, is_numpy
from atrous._fuse.objects import Subject, attribute, class_function
from atrous._fuse.sandbox import sandboxed
from atrous._norm import NORM_TYPES

# Hooks that only bring a weight up to date.
_WEIGHT_HOOKS = (WeightNorm, SpectralNorm, BasePruningMethod)
# PyTorch's layers that can be part of a block. Its others are called as they are.
_FOLLOWED = (
    *(nn.Conv1d, nn.ReLU, nn.LeakyReLU, nn.ConstantPad1d, nn.Identity, nn.Sequential),
    *(nn.Dropout, nn.Dropout1d, nn.Dropout2d),
)
# Layers that a forward can make on the spot, as in `nn.ReLU()(x)`.
_STATELESS = (nn.ReLU, nn.LeakyReLU, nn.GELU, nn.Sigmoid, nn.Tanh, nn.Softmax, nn.LogSoftmax)
_PURE_FUNCTIONS = (operator.index, itertools.chain, itertools.islice, itertools.repeat)
_NUMPY_FUNCTIONS = {"sum", "prod", "max", "min", "cumsum", "array", "asarray"}
_FUNCTIONAL_MODULES = {"torch.nn.functional", "torch.functional", "torch._jit_internal"}

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


def _home(function: Any) -> str:
    """The module that defines `function`. A wrapper's `__module__` names that of what it wraps."""
    if isinstance(function, FunctionType):
        return str(function.__globals__.get("__name__"))
    return str(getattr(function, "__module__", None))


def call(subject: Subject, args: Args, kwargs: Kwargs) -> Any:
    tracer, function = subject.tracer, subject.value
    if isinstance(function, nn.Module):
        return _call_module(subject, args, kwargs)
    if function is torch.is_tensor:
        return tracer.is_instance(args[0], tracer.adopt(torch.Tensor, "Tensor"))
    if _is_tensor_function(function):
        return tracer.record_call(function, *args, **kwargs)
    if is_arithmetic(function):
        return function(*args, **kwargs)
    if isinstance(function, FunctionType):
        return sandboxed(tracer, function)(*args, **kwargs)
    if any(function is cls for cls in _STATELESS) and is_constant((*args, *kwargs.values())):
        return tracer.adopt(function(*args, **kwargs), subject.label)
    raise UntraceableError(f"it calls {subject.label}")


def _is_tensor_function(function: Any) -> bool:
    if isinstance(function, FunctionType):
        return _home(function) in _FUNCTIONAL_MODULES and not function.__name__.startswith("is_")
    if not isinstance(function, BuiltinFunctionType):
        return False
    return _home(function).split(".")[0] == "torch" and returns_tensors(function.__name__)


def is_arithmetic(function: Any) -> bool:
    """Whether `function` only computes on plain numbers, or walks sequences."""
    if isinstance(function, BuiltinFunctionType) and function.__module__ == "math":
        return True
    numpy = sys.modules.get("numpy")
    known = [*_PURE_FUNCTIONS, *(getattr(numpy, name) for name in _NUMPY_FUNCTIONS if numpy)]
    return is_numpy(function, "ufunc") or any(function is other for other in known)


def _call_module(subject: Subject, args: Args, kwargs: Kwargs) -> Any:
    tracer = subject.tracer
    weight_hooks = _weight_hooks(subject)
    caller, tracer.graph.module = tracer.graph.module, subject.label
    forward = attribute(subject, "forward")
    if not isinstance(subject.value, _FOLLOWED) and _is_stock(subject):
        result = _record_layer(subject, args, kwargs, bool(weight_hooks))
    else:
        for hook in weight_hooks:
            tracer.record(Kind.WEIGHT, hook.node, (subject.node, None))
        result = forward(*args, **kwargs)
    tracer.graph.module = caller
    return result


def _weight_hooks(subject: Subject) -> list[Subject]:
    """The hooks that a call of the module runs. Any but PyTorch's weight hooks ends the trace."""
    tracer, guards, name = subject.tracer, subject.tracer.guards, subject.variable
    for method in ("__call__", "_call_impl"):
        if class_function(subject, method) is not vars(nn.Module)[method]:
            raise UntraceableError(f"{subject.label} overrides {method}")
    hooked = UntraceableError(f"{subject.label} has a hook")
    if guards.decide(
        f"{name}._forward_hooks or {name}._backward_hooks or {name}._backward_pre_hooks"
    ):
        raise hooked
    if not guards.decide(f"{name}._forward_pre_hooks"):
        return []
    hooks = guards.read(f"list({name}._forward_pre_hooks.values())")
    count = len(guards.evaluate(hooks))
    guards.require(f"len({hooks}) == {count}")
    subjects = [tracer.subject(f"{hooks}[{i}]", subject.label) for i in range(count)]
    if not all(isinstance(hook.value, _WEIGHT_HOOKS) for hook in subjects):
        raise hooked
    return subjects


def _is_stock(subject: Subject) -> bool:
    """Whether a call of the module runs only PyTorch's code, or ours."""
    module, home = subject.value, _home(class_function(subject, "forward"))
    if "forward" in vars(module) or not home.startswith(("torch.nn.modules.", "atrous.")):
        return False
    # A subclass can also take over through a private method that the forward calls.
    return not any(
        name.startswith("_") and not name.startswith("__") and inspect.isfunction(member)
        for cls in type(module).__mro__
        if not cls.__module__.startswith(("torch.", "atrous."))
        for name, member in vars(cls).items()
    )


def _require_stock_children(subject: Subject) -> None:
    tracer, children = subject.tracer, f"{subject.variable}._modules"
    for name in subject.value._modules:
        if name != "parametrizations":
            child = tracer.subject(f"{children}[{name!r}]", subject.child_label(name))
            _weight_hooks(child)
            attribute(child, "forward")
            if not _is_stock(child):
                raise UntraceableError(f"{child.label} is a custom layer inside one of PyTorch's")
            _require_stock_children(child)


def _record_layer(subject: Subject, args: Args, kwargs: Kwargs, has_hooks: bool) -> Any:
    tracer = subject.tracer
    _require_stock_children(subject)
    if isinstance(subject.value, nn.MultiheadAttention) and ("need_weights" in kwargs or args[4:]):
        raise UntraceableError(f"{subject.label} may return None")
    is_norm = type(subject.value) in NORM_TYPES and len(args) == 1 and not (kwargs or has_hooks)
    return tracer.record(
        Kind.NORM if is_norm else Kind.OTHER,
        subject.node,
        tracer.encode(args),
        kwargs=tracer.encode(kwargs),
        is_tensor=is_norm,
    )
