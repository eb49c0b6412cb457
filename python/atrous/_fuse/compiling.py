"""Lets torch.compile trace a fused module's program, guards included."""

import itertools
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn

from atrous._fuse.codegen import AS_WRITTEN, MISS
from atrous._fuse.programs import analyse
from atrous._fuse.tracer import PLACEHOLDER

# torch.compile passes only constants to code that it runs while compiling, such as an id.
fused_modules: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()

_TENSOR, _UNKNOWN = "tensor", "unknown"
_serial_numbers = itertools.count()


def run_compiled(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The forward's result, or AS_WRITTEN."""
    name = _prepare(id(module), _describe(args), tuple(kwargs), _describe(tuple(kwargs.values())))
    if name is None:
        return AS_WRITTEN
    result = getattr(module._atrous_programs, name)(module, args, kwargs, False)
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


def _prepare(key: int, args: Any, keywords: tuple[str, ...], values: Any) -> str | None:
    """Stores a program for the module's present state, and returns the attribute that holds it."""
    module: Any = fused_modules.get(key)
    if module is None:
        return None
    call = _example(args), dict(zip(keywords, _example(values), strict=True))
    analysis = analyse(module, module._atrous_base, call)
    if not analysis.blocks or not analysis.tracer.guards.compilable:
        return None
    name = f"compiled_{next(_serial_numbers)}"
    setattr(module._atrous_programs, name, analysis.program())
    return name


# What torch.compiler.assume_constant_result does, without its second of imports.
_prepare._dynamo_marked_constant = True  # type: ignore[attr-defined]
