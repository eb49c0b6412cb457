"""Read-only stand-ins for modules, functions and other Python objects."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.nn.utils.weight_norm import WeightNorm

from atrous._fuse.graph import Kind, Node, UntraceableError
from atrous._fuse.guards import is_constant
from atrous._norm import NORM_TYPES

if TYPE_CHECKING:
    from atrous._fuse.tracer import Tracer

_ABSENT = object()


@dataclass(frozen=True)
class Subject:
    """A real object, the guards' variable that holds it, and its name for the user."""

    tracer: "Tracer"
    value: Any
    variable: str
    label: str

    @property
    def node(self) -> Node:
        return Node(self.variable, Kind.INPUT)

    def child_label(self, name: object) -> str:
        return f"{self.label}.{name}" if self.label else str(name)


class Object:
    __slots__ = ("subject",)

    def __init__(self, subject: Subject) -> None:
        object.__setattr__(self, "subject", subject)

    def __getattribute__(self, name: str) -> Any:
        subject = subject_of(self)
        if name == "__class__":
            return subject.tracer.adopt(type(subject.value), type(subject.value).__name__)
        return attribute(subject, name)

    def __setattr__(self, name: str, *_: object) -> NoReturn:
        raise UntraceableError(f"it sets {subject_of(self).child_label(name)}")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        subject = subject_of(self)
        return subject.tracer.call(subject, args, kwargs)

    def __bool__(self) -> bool:
        subject = subject_of(self)
        if hasattr(type(subject.value), "__bool__"):
            return bool(_special_method(subject, "__bool__")())
        return not hasattr(type(subject.value), "__len__") or len(self) > 0

    def __len__(self) -> int:
        return int(_special_method(subject_of(self), "__len__")())

    def __iter__(self) -> Any:
        return _special_method(subject_of(self), "__iter__")()

    def __contains__(self, key: Any) -> Any:
        return _special_method(subject_of(self), "__contains__")(key)

    def __getitem__(self, key: Any) -> Any:
        subject = subject_of(self)
        if type(key) is slice and type(subject.value) is nn.ModuleList:
            return list(self)[key]
        return _special_method(subject, "__getitem__")(key)

    def __eq__(self, other: object) -> bool:
        # `layer == None` is the same for every layer of a class that keeps the default.
        if class_function(subject_of(self), "__eq__") is not object.__eq__ or not is_constant(
            other
        ):
            Object._refuse(self)
        return False

    def _refuse(self, *_: object) -> NoReturn:
        raise UntraceableError(f"it compares, prints or changes {subject_of(self).label or 'self'}")

    __hash__ = __repr__ = __format__ = _refuse
    __delattr__ = __setitem__ = __delitem__ = _refuse


def subject_of(stand_in: Object) -> Subject:
    subject: Subject = object.__getattribute__(stand_in, "subject")
    return subject


def _special_method(subject: Subject, name: str) -> Any:
    return class_attribute(subject, type(subject.value).__mro__, name)


def _find(classes: tuple[type, ...], name: str) -> Any:
    for cls in classes:
        # A fused class's forward stands for that of its base.
        if name in vars(cls) and not (name == "forward" and "_atrous_base" in vars(cls)):
            return vars(cls)[name]
    return _ABSENT


def _inherited(cls: type, name: str) -> Any:
    return inspect.getattr_static(cls, name, _ABSENT)


def class_function(subject: Subject, name: str) -> Any:
    """What the subject's class defines as `name`."""
    return _find(type(subject.value).__mro__, name)


def class_attribute(subject: Subject, classes: tuple[type, ...], name: str) -> Any:
    """What the first of `classes` to define `name` gives for the subject."""
    tracer, guards, label = subject.tracer, subject.tracer.guards, subject.child_label(name)
    found = _find(classes, name)
    if found is _ABSENT:
        raise UntraceableError(f"it needs {label}, which is missing")
    # Asking the nearest class that inherits it also notices an override added later.
    nearest = next(cls for cls in classes if _inherited(cls, name) is found)
    expression = f"{guards.constant(nearest)}.{name}"
    if isinstance(found, FunctionType):
        return _bound(tracer.wrap(expression, label), Object(subject))
    if isinstance(found, property):
        guards.require(f"not eager or {expression} is {guards.constant(found)}")
        return tracer.adopt(found.fget, label)(Object(subject))
    if isinstance(found, classmethod):
        return _bound(tracer.adopt(found.__func__, label), tracer.adopt(type(subject.value), label))
    if isinstance(found, MemberDescriptorType):
        return tracer.wrap(f"{subject.variable}.{name}", label)
    if isinstance(found, staticmethod) or not hasattr(type(found), "__get__"):
        return tracer.wrap(expression, label)
    raise UntraceableError(f"it uses {label}")


def _bound(function: Any, instance: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: function(instance, *args, **kwargs)


def attribute(subject: Subject, name: str) -> Any:
    """Looks `name` up as Python would, but runs none of the user's code outside the sandbox."""
    tracer, guards = subject.tracer, subject.tracer.guards
    value, variable, label = subject.value, subject.variable, subject.child_label(name)
    if isinstance(value, nn.Module) and parametrize.is_parametrized(value, name):
        return _current_weight(subject, name)
    if isinstance(value, type):
        if _inherited(value, name) is _ABSENT:
            raise UntraceableError(f"it needs {label}, which is missing")
        return tracer.wrap(f"{variable}.{name}", label)
    if isinstance(class_function(subject, "__getattribute__"), FunctionType):
        raise UntraceableError(f"{label} is computed by __getattribute__")

    in_class = class_function(subject, name)
    own = getattr(value, "__dict__", None)
    if own is not None and not hasattr(type(in_class), "__set__"):
        if name in own:
            expression = f"{variable}.{name}" if name.isidentifier() else None
            return _own_attribute(subject, name, expression or f"getattr({variable}, {name!r})")
        if in_class is not _ABSENT:
            guards.require(f"{name!r} not in {variable}.__dict__")
    if in_class is not _ABSENT:
        return class_attribute(subject, type(value).__mro__, name)

    fallback = class_function(subject, "__getattr__")
    if fallback is vars(nn.Module)["__getattr__"]:
        for registry in ("_parameters", "_buffers", "_modules"):
            if name in getattr(value, registry):
                if registry == "_buffers" and isinstance(value, NORM_TYPES):
                    tracer.graph.reads_statistics = True
                return tracer.wrap(f"{guards.read(f'{variable}.{registry}')}[{name!r}]", label)
    elif fallback is not _ABSENT or isinstance(value, ModuleType):
        raise UntraceableError(f"{label} is computed by __getattr__")
    guards.require(f"not hasattr({variable}, {name!r})")
    raise AttributeError(f"{label} is missing")


def _own_attribute(subject: Subject, name: str, expression: str) -> Any:
    guards = subject.tracer.guards
    if isinstance(subject.value, nn.Module) and isinstance(vars(subject.value)[name], torch.Tensor):
        guards.require(f"isinstance({expression}, {guards.constant(torch.Tensor)})")
        return _current_weight(subject, name)
    label = subject.label if name == "_modules" else subject.child_label(name)
    return subject.tracer.wrap(expression, label)


def _current_weight(subject: Subject, name: str) -> Any:
    # Hooks and parametrizations compute it anew, so it is read where the forward reads it.
    return subject.tracer.record(
        Kind.WEIGHT, getattr, (subject.node, name), detail=_direction(subject, name), is_tensor=True
    )


def _direction(subject: Subject, name: str) -> str | None:
    """An expression for the direction of a weight under weight norm, which has the same shape."""
    module = subject.value
    if parametrize.is_parametrized(module, name):
        steps = [type(step) for step in module.parametrizations[name]]
        is_normed = steps == [parametrizations._WeightNorm]
        return f"{subject.variable}.parametrizations[{name!r}].original1" if is_normed else None
    hooks = module._forward_pre_hooks.values()
    is_normed = any(isinstance(hook, WeightNorm) and hook.name == name for hook in hooks)
    return f"{subject.variable}.{name}_v" if is_normed else None


class Parent:
    """The stand-in for `super()`."""

    def __init__(self, subject: Subject, classes: tuple[type, ...]) -> None:
        self.state = subject, classes

    def __getattribute__(self, name: str) -> Any:
        subject, classes = object.__getattribute__(self, "state")
        return class_attribute(subject, classes, name)
