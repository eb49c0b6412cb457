"""Runs a module's forward on stand-ins."""

from collections import OrderedDict
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from atrous._fuse import calls
from atrous._fuse.graph import Kind, UntraceableError
from atrous._fuse.guards import Guards, is_constant, is_numpy
from atrous._fuse.objects import Object, Parent, Subject, class_attribute, subject_of
from atrous._fuse.values import Recorder, Value

_MOST_ITEMS = 1024
_GLOBAL_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
_KNOWN_BY_IDENTITY = (FunctionType, BuiltinFunctionType, ModuleType, type)

# Takes the place of a tensor argument when there is no call to look at.
PLACEHOLDER = torch.empty(0, device="meta")


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


class Tracer(Recorder):
    def __init__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__(Guards(module=module, args=args, kwargs=kwargs))
        self._stand_ins: dict[str, Any] = {}
        # The forward gets copies of lists and dicts: (copy, its contents, its label).
        self._copies: list[tuple[Any, list[Any], str]] = []

    def trace(self, base: type) -> None:
        """Fills the graph from the forward that class `base` gives the module."""
        guards = self.guards
        hooks = (
            guards.constant(getattr(torch_module, f"_global_{name}")) for name in _GLOBAL_HOOKS
        )
        if guards.decide(" or ".join(hooks)):
            raise UntraceableError("a global module hook is registered")
        # Such a hook sees the gradients of whichever operation came last.
        if guards.decide("module._backward_hooks and not module._is_full_backward_hook"):
            raise UntraceableError("it has a hook from register_backward_hook")
        subject = self.subject("module", "")
        classes = type(subject.value).__mro__
        forward = class_attribute(subject, classes[classes.index(base) :], "forward")
        result = forward(*self.wrap("args", "args"), **self.wrap("kwargs", "kwargs"))
        for copy, contents, label in self._copies:
            if list(map(id, _contents(copy))) != list(map(id, contents)):
                raise UntraceableError(f"it changes {label}")
        self._check_result(result)
        self.graph.finish(self.encode(result))

    def _check_result(self, result: Any) -> None:
        for copy, _, label in self._copies:
            if result is copy:
                raise UntraceableError(f"it returns {label}")
        if type(result) in (tuple, list, dict):
            for item in _contents(result):
                self._check_result(item)
        elif is_numpy(result, "integer"):
            raise UntraceableError("it returns a NumPy integer")

    def subject(self, expression: str, label: str) -> Subject:
        guards = self.guards
        variable = guards.read(expression)
        value = guards.evaluate(variable)
        if isinstance(value, _KNOWN_BY_IDENTITY) or calls.is_arithmetic(value):
            guards.require(f"{variable} is {guards.constant(value)}")
            return Subject(self, value, guards.constant(value), label)
        guards.require(f"type({variable}) is {guards.constant(type(value))}")
        return Subject(self, value, variable, label)

    def adopt(self, value: Any, label: str) -> Any:
        """The stand-in for an object that is part of the code."""
        return value if is_constant(value) else self.wrap(self.guards.constant(value), label)

    def wrap(self, expression: str, label: str) -> Any:
        """The stand-in for the value of `expression`, under guards that keep it true."""
        if expression not in self._stand_ins:
            self._stand_ins[expression] = self._stand_in(expression, label)
        return self._stand_ins[expression]

    def _stand_in(self, expression: str, label: str) -> Any:
        guards = self.guards
        value = guards.evaluate(expression)
        if is_constant(value):
            return guards.pin(expression)
        name = guards.read(expression)
        if isinstance(value, torch.Tensor):
            guards.require(f"isinstance({name}, {guards.constant(torch.Tensor)})")
            return self.input(name, probed=value is not PLACEHOLDER)
        subject = self.subject(name, label)
        if type(value) is MethodType:
            function = self.wrap(f"{name}.__func__", label)
            instance = self.wrap(f"{name}.__self__", label)
            return lambda *args, **kwargs: function(instance, *args, **kwargs)
        if type(value) in (tuple, list, dict, OrderedDict) and len(value) <= _MOST_ITEMS:
            return self._container(subject)
        if is_numpy(value, "ndarray") and value.dtype.kind in "biuf" and value.size <= _MOST_ITEMS:
            guards.compilable = False
            guards.pin(f"({name}.dtype.char, {name}.shape, {name}.tobytes())")
            frozen = value.copy()
            frozen.flags.writeable = False
            return frozen
        return Object(subject)

    def _container(self, subject: Subject) -> Any:
        guards, name, value = self.guards, subject.variable, subject.value
        copy: Any
        if isinstance(value, dict) and value:
            if not is_constant(tuple(value)):
                return Object(subject)
            guards.require(f"list({name}) == {guards.render(list(value))}")
            copy = type(value)(
                (key, self.wrap(f"{name}[{guards.constant(key)}]", subject.child_label(key)))
                for key in value
            )
        else:
            guards.require(f"len({name}) == {len(value)}")
            items = (self.wrap(f"{name}[{i}]", subject.child_label(i)) for i in range(len(value)))
            copy = type(value)(items)
        if type(copy) is not tuple:
            self._copies.append((copy, _contents(copy), subject.label))
        return copy

    def call(self, subject: Subject, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return calls.call(subject, args, kwargs)

    def parent(self, cls: Any, instance: Any) -> Parent:
        """Takes the place of `super`."""
        subject = subject_of(instance)
        classes = type(subject.value).__mro__
        return Parent(subject, classes[classes.index(subject_of(cls).value) + 1 :])

    def is_instance(self, value: Any, classes: Any) -> bool:
        """Takes the place of `isinstance`."""
        if type(classes) is tuple:
            return any(self.is_instance(value, cls) for cls in classes)
        cls = subject_of(classes).value if type(classes) is Object else classes
        if type(value) is Object:
            return isinstance(subject_of(value).value, cls)
        if type(value) is not Value:
            return isinstance(value, cls)
        node = value._node
        if node.kind is Kind.INPUT and node.probe:
            return self.guards.decide(f"isinstance({node.probe}, {self.guards.constant(cls)})")
        if not node.is_tensor or (cls is not torch.Tensor and issubclass(cls, torch.Tensor)):
            raise UntraceableError("it branches on the type of a result")
        return issubclass(torch.Tensor, cls)
