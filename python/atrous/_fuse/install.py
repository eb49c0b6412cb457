"""Gives modules a subclass of their class whose forward runs their programs.

A forward set on the instance would stay bound to it in DataParallel's replicas and in copies.
"""

import copyreg
import functools
import types
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils import parametrize

from atrous._fuse.codegen import AS_WRITTEN
from atrous._fuse.compiling import fused_modules, run_compiled
from atrous._fuse.programs import Programs

Model = TypeVar("Model", bound=nn.Module)

_fused_classes: WeakValueDictionary[type, type] = WeakValueDictionary()


def fuse(model: Model) -> Model:
    """Makes the convolutions in `model` run in our kernels, each with the steps around it.

    Changes `model` in place and returns it. Results, parameters and state dicts stay the same.
    `explain` reports what was fused, and `unfuse` undoes it.
    """
    for module in checked(model, "fuse").modules():
        if not is_fused(module) and why_never_fused(module) is None:
            if not hasattr(type(module), "_atrous_base"):
                module.__class__ = _fused_class(type(module))
            vars(module)["_atrous_programs"] = Programs()
        if is_fused(module):
            fused_modules[id(module)] = module
    return model


def unfuse(model: Model) -> Model:
    """Undoes `fuse`, in place, and returns `model`."""
    for module in checked(model, "unfuse").modules():
        vars(module).pop("_atrous_programs", None)
        if "_atrous_base" in vars(type(module)):
            module.__class__ = vars(type(module))["_atrous_base"]
    return model


def checked(model: Model, function: str) -> Model:
    if not isinstance(model, nn.Module):
        raise TypeError(f"atrous.{function} takes a torch.nn.Module, not {type(model).__name__}")
    return model


def is_fused(module: nn.Module) -> bool:
    return "_atrous_programs" in vars(module)


def why_never_fused(module: nn.Module) -> str | None:
    """Why the module keeps its class. A fused parent can still take in what it does."""
    cls = type(module)
    if isinstance(module, torch.jit.ScriptModule | torch.fx.GraphModule):
        return "it is a TorchScript or fx module"
    if not isinstance(cls.forward, types.FunctionType):
        return "its forward is not a Python function"
    is_library_code = str(cls.forward.__module__).startswith(("torch.", "atrous."))
    if is_library_code and not issubclass(cls, nn.Sequential):
        return "no fused forward calls it"
    if parametrize.is_parametrized(module):  # Removing the parametrization changes the class.
        return "it is parametrized, and no fused forward calls it"
    holds_weights = any(isinstance(child, nn.Conv1d) for child in module.modules()) or any(
        not nn.parameter.is_lazy(weight) and weight.dim() == 3 for weight in module.parameters()
    )
    return None if holds_weights else "it holds no convolution"


class _Unannounced:
    """Keeps fused classes out of the registries that `__init_subclass__` fills."""

    def __init_subclass__(cls) -> None:
        pass


def _fused_class(base: Any) -> Any:
    if (known := _fused_classes.get(base)) is not None:
        return known

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        result: Any = AS_WRITTEN
        if "_atrous_programs" in self.__dict__:
            if is_dynamo_compiling():
                result = run_compiled(self, args, kwargs)
            elif not torch._C._get_tracing_state():
                result = self._atrous_programs.run(self, base, args, kwargs)
        return base.forward(self, *args, **kwargs) if result is AS_WRITTEN else result

    # torch.compile limits the compilations of each code object, so classes don't share one.
    forward.__code__ = forward.__code__.replace()
    functools.update_wrapper(forward, base.forward)

    def reduce(self: Any, protocol: int) -> Any:
        rebuild, args, *rest = base.__reduce_ex__(self, max(protocol, 2))
        if rebuild is vars(copyreg)["__newobj__"] and args[0] is fused:
            return _new_module, (base, *args[1:]), *rest
        return (base if rebuild is fused else rebuild), args, *rest

    members = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {"forward": forward, "__reduce_ex__": reduce, "_atrous_base": base}
    fused = types.new_class(
        base.__name__, (_Unannounced, base), exec_body=lambda body: body.update(members)
    )
    _fused_classes[base] = fused
    return fused


def _new_module(base: type, *args: Any) -> nn.Module:
    """Pickles name this function."""
    cls = _fused_class(base)
    module: nn.Module = cls.__new__(cls, *args)
    fused_modules[id(module)] = module
    return module
