"""The reads and conditions under which a graph stands for the forward, as Python source."""

import functools
import numbers
from collections.abc import KeysView
from typing import Any, NamedTuple

import torch

from atrous._fuse.capture.values import is_numpy, same
from atrous._fuse.source import Source

_SAME = "the same"


class Line(NamedTuple):
    """Reads a value into `variable`, or with no variable is a condition."""

    variable: str | None
    eager: str
    compiled: str | None  # What torch.compile can follow, and turns into guards of its own.


@functools.lru_cache(maxsize=4096)
def _compile(expression: str) -> Any:
    return compile(expression, "<atrous.fuse>", "eval")


class Guards:
    """Evaluates each read as it is added, so capture sees just what the guards will check."""

    def __init__(self, **arguments: object) -> None:
        self.source = Source()
        self.lines: list[Line] = []
        self.compilable = True
        self._variables = arguments
        self._known: dict[str, str] = {}
        self._absent: dict[int, list[str]] = {}

    def release(self) -> None:
        """Lets go of the call that was captured."""
        self._variables.clear()

    def evaluate(self, expression: str) -> Any:
        if expression in self._variables:
            return self._variables[expression]
        return eval(_compile(expression), self.source.constants, self._variables)

    def read(self, expression: str, compiled: str = _SAME) -> str:
        """The name of a variable that holds the value of `expression`."""
        if expression.isidentifier():
            return expression
        if expression not in self._known:
            name = f"s{len(self.lines)}"
            self._variables[name] = self.evaluate(expression)
            self._known[expression] = name
            self.lines.append(Line(name, expression, expression if compiled is _SAME else compiled))
        return self._known[expression]

    def require(self, condition: str, compiled: str | None = _SAME) -> None:
        if condition not in self._known:
            self._known[condition] = ""
            self.lines.append(Line(None, condition, condition if compiled is _SAME else compiled))

    def require_absent(self, keys: KeysView[str], key: str) -> None:
        """All that a class must not define are one line, which is twice as quick to check."""
        if id(keys) not in self._absent:
            absent = self._absent.setdefault(id(keys), [])
            self.require(f"{self.source.name(keys.isdisjoint)}({self.source.name(absent)})", None)
        if key not in self._absent[id(keys)]:
            self._absent[id(keys)].append(key)

    def decide(self, condition: str, *, compiled: bool = True) -> bool:
        """The truth of `condition`, which later calls must share, and compiled ones if so asked."""
        truth = bool(self.evaluate(condition))
        self.require(condition if truth else f"not ({condition})", _SAME if compiled else None)
        return truth

    def pin(self, expression: str, value: Any, compiled: str = _SAME) -> None:
        """Requires `expression` to stay equal to the constant `value`."""
        compiled = expression if compiled is _SAME else compiled
        if value is None or type(value) is bool:
            self.require(f"{expression} is {value}", f"{compiled} is {value}")
            return
        name, compare = self.source.name(value), self.source.name(same)
        condition = f"{expression} is {name} or {compare}({expression}, {name})"
        self.require(condition, self._equality(compiled, value))

    def _equality(self, expression: str, value: Any) -> str:
        same_type = f"type({expression}) is {self.source.name(type(value))}"
        if type(value) is tuple:
            items = (self._equality(f"{expression}[{i}]", item) for i, item in enumerate(value))
            return " and ".join([same_type, f"len({expression}) == {len(value)}", *items])
        if is_numpy(value, "generic"):
            # torch.compile sees NumPy scalars as tensors, and guards on one only as a size.
            if isinstance(value, numbers.Integral) and int(value) >= 0:
                return f"{self.source.name(torch.empty)}(({expression}, 0)).shape[0] == {value}"
            self.compilable = False
        if value != value:
            return f"{same_type} and {expression} != {expression}"
        return f"{same_type} and {expression} == {self.source.render(value)}"
