"""Lets torch.compile trace a fused module's program, guards included."""

import itertools
import weakref
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from atrous._fuse.codegen import AS_WRITTEN, MISS
from atrous._fuse.programs import analyse
from atrous._fuse.tracer import PLACEHOLDER

# Code that runs during compilation can take only constants and tensors, and return only constants.
# So a module is found by its tag, and its program by a name. An id in place of the tag would make
# torch.compile compile each instance of a class anew.
fused_modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
_prepared = SimpleNamespace()

_TENSOR, _UNKNOWN = "tensor", "unknown"
_serial_numbers = itertools.count()


def run_compiled(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The forward's result, or AS_WRITTEN."""
    tag = module._atrous_programs.tag
    name = _prepare(tag, _describe(args), tuple(kwargs), _describe(tuple(kwargs.values())))
    if name is None:
        return AS_WRITTEN
    result = getattr(_prepared, name)(module, args, kwargs, False)
    return AS_WRITTEN if result is MISS else result


def _describe(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return _TENSOR
    if type(value) is tuple:
        return tuple([_describe(item) for item in value])
    return value if value is None or type(value) is bool else _UNKNOWN


def _example(description: Any) -> Any:
    if type(description) is tuple:
        return tuple(map(_example, description))
    return {_TENSOR: PLACEHOLDER, _UNKNOWN: object()}.get(description, description)


def _prepare(tag: torch.Tensor, args: Any, keywords: tuple[str, ...], values: Any) -> str | None:
    """Stores a program for the module's present state, and returns the attribute that holds it."""
    modules: list[Any] = [m for m in fused_modules.values() if "_atrous_programs" in vars(m)]
    module = next((m for m in modules if m._atrous_programs.tag is tag), None)
    if module is None:
        return None
    call = _example(args), dict(zip(keywords, _example(values), strict=True))
    analysis = analyse(module, module._atrous_base, call)
    if not analysis.blocks or not analysis.tracer.guards.compilable:
        return None
    name = f"compiled_{next(_serial_numbers)}"
    setattr(_prepared, name, analysis.program())
    weakref.finalize(module, delattr, _prepared, name)
    return name


# What torch.compiler.assume_constant_result does, without its second of imports.
_prepare._dynamo_marked_constant = True  # type: ignore[attr-defined]
