"""`fuse` and `unfuse`."""

import weakref
from typing import Any, TypeVar

import torch
from torch import nn

from atrous._fuse.as_written import LAYER_TYPES, convolves_itself
from atrous._fuse.redirect import SLOT, Redirect, redirect_of, warn_idle
from atrous._module import DilatedResidualBlock

Model = TypeVar("Model", bound=nn.Module)

_seen: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


def fuse(model: Model) -> Model:
    """Makes the convolutions in `model` run in our kernels, each with the steps around it.

    Changes `model` in place and returns it. Its classes, results, parameters and state dicts stay
    the same. `explain` reports what was fused, and `unfuse` undoes it. Warns once if it fuses
    nothing.
    """
    modules = list(checked(model, "fuse").modules())
    sources = {id(module) for module in modules if _convolves(module)}
    for module in modules:
        is_free = SLOT not in module.__dict__ and why_never_fused(module) is None
        if is_free and any(id(inner) in sources for inner in module.modules()):
            module.__dict__[SLOT] = Redirect(module)
    if id(model) not in _seen:
        _seen[id(model)] = model
        if not any(id(module) in sources and _may_fuse(module) for module in modules):
            warn_idle(model, ": it has no dense or depthwise Conv1d that atrous can reach", 2)
        elif redirect := redirect_of(model):
            redirect.programs.warns_if_idle = True
    return model


def unfuse(model: Model) -> Model:
    """Undoes `fuse`, in place, and returns `model`."""
    for module in checked(model, "unfuse").modules():
        module.__dict__.pop("_atrous_programs", None)  # From a pickle of format 1.
        if redirect_of(module):
            del module.__dict__[SLOT]
    return model


def checked(model: Model, function: str) -> Model:
    if not isinstance(model, nn.Module):
        raise TypeError(f"atrous.{function} takes a torch.nn.Module, not {type(model).__name__}")
    return model


def why_never_fused(module: nn.Module) -> str | None:
    """Why the module's own calls are left alone. A fused parent can still take in what it does."""
    cls = type(module)
    if isinstance(module, torch.jit.ScriptModule | torch.fx.GraphModule):
        return "it is a TorchScript or fx module"
    if any(base.__module__.startswith("torch.ao.") for base in cls.__mro__):
        return "it belongs to PyTorch's quantisation"
    home = str(getattr(cls.forward, "__module__", ""))
    is_library_code = home.startswith(("torch.", "atrous."))
    if is_library_code and not isinstance(module, (nn.Sequential, *LAYER_TYPES)):
        return "it only passes calls on"
    return None


def _convolves(module: nn.Module) -> bool:
    weights = (w for w in module.parameters(recurse=False) if not nn.parameter.is_lazy(w))
    has_filters = any(weight.dim() == 3 for weight in weights)
    return has_filters or (why_never_fused(module) is None and convolves_itself(module))


def _may_fuse(module: nn.Module) -> bool:
    if isinstance(module, LAYER_TYPES):
        is_depthwise = module.groups == module.in_channels == module.out_channels
        is_simple = module.groups == 1 or (is_depthwise and not module.transposed)
        return is_simple and redirect_of(module) is not None
    is_holder = isinstance(module, nn.ParameterList | nn.ParameterDict | DilatedResidualBlock)
    return is_holder or redirect_of(module) is not None


def _new_module(cls: Any, *args: Any) -> nn.Module:
    """Pickles of format 1 name this function."""
    module: nn.Module = cls.__new__(cls, *args)
    module.__dict__[SLOT] = Redirect(module)
    return module
