"""Runs a user's function so that it reaches nothing outside itself but through the tracer."""

import builtins
import dis
import sys
from collections.abc import Callable
from functools import lru_cache
from types import CellType, CodeType, FunctionType
from typing import TYPE_CHECKING, Any

from atrous._fuse.graph import UntraceableError

if TYPE_CHECKING:
    from atrous._fuse.tracer import Tracer

# What a stand-in can't notice is looked for in the bytecode.
_HANDLES_EXCEPTIONS = "it has a `try` or `with` statement"
_REFUSED = {
    "STORE_GLOBAL": "it sets a global variable",
    "DELETE_GLOBAL": "it deletes a global variable",
    "IMPORT_NAME": "it imports a module",
    "LOAD_BUILD_CLASS": "it defines a class",
    **dict.fromkeys(("PUSH_EXC_INFO", "SETUP_FINALLY", "SETUP_WITH"), _HANDLES_EXCEPTIONS),
    **dict.fromkeys(("MATCH_CLASS", "MATCH_SEQUENCE", "MATCH_MAPPING"), "it matches patterns"),
}
_PURE_BUILTINS = {
    *("abs", "all", "any", "bool", "dict", "divmod", "enumerate", "filter", "float", "getattr"),
    *("hasattr", "int", "iter", "len", "list", "map", "max", "min", "next", "range", "reversed"),
    *("round", "slice", "sorted", "str", "sum", "tuple", "zip"),
}


@lru_cache(maxsize=1024)
def _objection(code: CodeType, outer_variables: tuple[str, ...]) -> str | None:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for i, step in enumerate(steps):
        if step.opname in _REFUSED:
            return _REFUSED[step.opname]
        if step.opname in ("STORE_DEREF", "DELETE_DEREF") and step.argval in outer_variables:
            return "it sets a variable of an enclosing function"
        if step.opname == "IS_OP" and not _tests_a_singleton(steps[i - 2], steps[i - 1]):
            return "it compares objects with `is`"
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return next(filter(None, (_objection(inner, outer_variables) for inner in nested)), None)


def _tests_a_singleton(left: dis.Instruction, right: dis.Instruction) -> bool:
    # No stand-in takes the place of None, or of a Boolean attribute.
    if right.opname == "LOAD_COMMON_CONSTANT":  # Python 3.14's own test for `tuple`, `any`, `all`.
        return True
    return right.opname == "LOAD_CONST" and (right.argval is None or left.opname == "LOAD_ATTR")


class _Globals(dict[str, Any]):
    def __init__(self, tracer: "Tracer", real: dict[str, Any]) -> None:
        super().__init__(__builtins__={})
        self._tracer = tracer
        self._real = tracer.guards.constant(real)

    def __missing__(self, name: str) -> Any:
        tracer = self._tracer
        if tracer.guards.evaluate(f"{name!r} in {self._real}"):
            return tracer.wrap(f"{self._real}[{name!r}]", name)
        if name == "isinstance":
            return tracer.is_instance
        if name == "super":
            return self._super
        if name in _PURE_BUILTINS:
            return getattr(builtins, name)
        raise UntraceableError(f"it uses {name}")

    def _super(self, *args: Any) -> Any:
        if not args:
            frame = sys._getframe(1)
            args = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
        return self._tracer.parent(*args)


def sandboxed(tracer: "Tracer", function: FunctionType) -> Callable[..., Any]:
    """A copy of `function` whose globals, closure and defaults are stand-ins."""
    code = function.__code__
    if objection := _objection(code, code.co_freevars):
        raise UntraceableError(objection)
    name = tracer.guards.constant(function)
    cells = tuple(
        CellType(
            tracer.adopt(cell.cell_contents, variable)
            if variable == "__class__"
            else tracer.wrap(f"{name}.__closure__[{i}].cell_contents", variable)
        )
        for i, (variable, cell) in enumerate(
            zip(code.co_freevars, function.__closure__ or (), strict=True)
        )
    )
    defaults = tuple(tracer.adopt(value, "a default") for value in function.__defaults__ or ())
    copy = FunctionType(code, _Globals(tracer, function.__globals__), None, defaults, cells)
    keywords = function.__kwdefaults__ or {}
    copy.__kwdefaults__ = {key: tracer.adopt(value, key) for key, value in keywords.items()}
    return copy
