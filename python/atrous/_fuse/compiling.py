"""Lets torch.compile trace a fused module's program, guards included."""

import itertools
import weakref
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from atrous._fuse.capture import PLACEHOLDER, Args, Kwargs
from atrous._fuse.programs import AS_WRITTEN, MISS, Program, Programs

# Code that runs during compilation can take only constants and tensors, and return only constants.
# So a module is found by its tag, and its program by a name. An id in place of the tag would make
# torch.compile compile each instance of a class anew.
_modules_by_tag: weakref.WeakValueDictionary[tuple[int, int], nn.Module] = (
    weakref.WeakValueDictionary()
)
_prepared = SimpleNamespace()

_TENSOR, _UNKNOWN = "tensor", "unknown"
_serial_numbers = itertools.count()


def register(programs: Programs, module: nn.Module) -> None:
    _modules_by_tag[id(programs.tag), id(module)] = module


def run_compiled(programs: Programs, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
    """The forward's result, or AS_WRITTEN."""
    tag = programs.tag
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
    module = next((m for key, m in _modules_by_tag.items() if key[0] == id(tag)), None)
    if module is None:
        return None
    program = Program(module, _example(args), dict(zip(keywords, _example(values), strict=True)), 0)
    if not program.can_compile:
        return None
    name = f"compiled_{next(_serial_numbers)}"
    setattr(_prepared, name, program.compiled())
    weakref.finalize(module, delattr, _prepared, name)
    return name


# What torch.compiler.assume_constant_result does, without its second of imports.
_prepare._dynamo_marked_constant = True  # type: ignore[attr-defined]
