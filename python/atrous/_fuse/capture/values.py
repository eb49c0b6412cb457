"""The values of the interpreter, and how it gives up.

Most are the forward's own objects. These classes stand for the rest, and only our code sees them.
"""

import sys
from dataclasses import dataclass
from types import CellType, CodeType
from typing import Any

import torch

from atrous._fuse.graph import Kind, Node

MOVE_IT = "Move the convolutions and the steps around them into a child module without it."

_TORCH_CONSTANTS = (torch.dtype, torch.device, torch.layout, torch.memory_format)
_IMMUTABLE = frozenset(
    (type(None), type(...), bool, int, float, complex, str, bytes, range, *_TORCH_CONSTANTS)
)


class Stop(Exception):
    """The forward does something whose exact effect the interpreter doesn't know."""

    def __init__(self, reason: str, advice: str = MOVE_IT) -> None:
        super().__init__(reason)
        self.advice = advice


class Missing(Stop):
    """The forward would get an AttributeError."""


@dataclass(eq=False)
class Symbol:
    """A tensor, a size or another result that exists only when the forward really runs."""

    node: Node
    is_tensor: bool = False  # False where that isn't known.
    probe: str | None = None  # An expression for the value that a guard can evaluate.

    @property
    def is_size(self) -> bool:
        return self.node.kind is Kind.SIZE


@dataclass(eq=False)
class Bound:
    """A bound method of a Python class."""

    function: Any
    instance: Any


@dataclass(eq=False)
class NativeMethod:
    """A method of a symbol, a container or a constant."""

    instance: Any
    name: str


@dataclass(eq=False)
class Parent:
    """`super()`."""

    instance: Any
    classes: tuple[type, ...]


@dataclass(eq=False)
class OuterCell:
    """A variable of a function that ended before the forward began."""

    cell: CellType


@dataclass(eq=False)
class Function:
    """A function that the forward defined, or the parts of one that it found."""

    code: CodeType
    globals: dict[str, Any]
    builtins: dict[str, Any]
    closure: tuple[Any, ...] = ()
    defaults: tuple[Any, ...] | None = None
    keyword_defaults: dict[str, Any] | None = None


WRAPPERS = (Symbol, Bound, NativeMethod, Parent, Function)


def is_numpy(value: object, *class_names: str) -> bool:
    """Subclasses that NumPy didn't define don't count."""
    numpy, cls = sys.modules.get("numpy"), type(value)
    if numpy is None or cls.__module__ != "numpy":
        return False
    return any(issubclass(cls, getattr(numpy, name)) for name in class_names)


def is_constant(value: Any) -> bool:
    """Whether nothing can change `value`, and using it runs none of the user's code."""
    cls = type(value)
    if cls in _IMMUTABLE:
        return True
    if cls is tuple or cls is torch.Size or cls is frozenset:
        return all(map(is_constant, value))
    if cls is slice:
        return is_constant((value.start, value.stop, value.step))
    return is_numpy(value, "number", "bool_")


def is_plain(value: object) -> bool:
    """Whether `value` is a constant, or an array that only the interpreter holds."""
    return is_constant(value) or is_numpy(value, "ndarray")


def same(value: Any, constant: Any) -> bool:
    """Whether only `is` could tell the two apart."""
    if type(value) is not type(constant):
        return False
    if type(constant) is tuple:
        return len(value) == len(constant) and all(map(same, value, constant))
    if type(constant) in (int, str, bytes):
        return bool(value == constant)
    return repr(value) == repr(constant) and bool(value == constant or value != value)
