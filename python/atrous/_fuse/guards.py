"""The reads and conditions under which a trace stands for the forward, as Python source."""

import enum
import numbers
import sys
from collections.abc import Callable
from typing import Any

import torch

from atrous._fuse.graph import Node

_LITERALS = (type(None), bool, int, str, type(...))
_TORCH_CONSTANTS = (torch.dtype, torch.device, torch.layout, torch.memory_format)
_IMMUTABLE = (*_LITERALS, float, complex, bytes, range, torch.Size, *_TORCH_CONSTANTS)


def is_numpy(value: object, class_name: str) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, getattr(numpy, class_name))


def is_constant(value: object) -> bool:
    """Whether nothing can change `value`."""
    if type(value) is tuple:
        return all(map(is_constant, value))
    if type(value) in _IMMUTABLE or isinstance(value, enum.Enum):
        return True
    return is_numpy(value, "number") or is_numpy(value, "bool_")


class Guards:
    """Evaluates each line as it is added, so the trace sees just what the guards will check."""

    def __init__(self, **arguments: object) -> None:
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {}
        # Whether torch.compile can turn every line into a guard of its own.
        self.compilable = True
        self._variables = arguments
        self._constant_names: dict[int, str] = {}
        self._read_names: dict[str, str] = {}
        self._conditions: set[str] = set()

    def constant(self, value: object) -> str:
        if type(value) in _LITERALS or (type(value) is float and value - value == 0):
            return repr(value)
        return self._name(value)

    def _name(self, value: object) -> str:
        name = self._constant_names.setdefault(id(value), f"c{len(self._constant_names)}")
        self.constants[name] = value
        return name

    def evaluate(self, expression: str) -> Any:
        return eval(expression, self.constants, self._variables)

    def read(self, expression: str) -> str:
        """The name of a variable that holds the value of `expression`."""
        if expression.isidentifier():
            return expression
        if expression not in self._read_names:
            name = f"s{len(self._read_names)}"
            self._variables[name] = self.evaluate(expression)
            self._read_names[expression] = name
            self.lines.append(f"{name} = {expression}")
        return self._read_names[expression]

    def require(self, condition: str) -> None:
        if condition not in self._conditions:
            self._conditions.add(condition)
            self.lines.append(f"if not ({condition}): return MISS")

    def decide(self, condition: str) -> bool:
        """The truth of `condition`, which later calls must share."""
        truth = bool(self.evaluate(condition))
        self.require(condition if truth else f"not ({condition})")
        return truth

    def pin(self, expression: str) -> Any:
        """The value of `expression`, an immutable one that later calls must share."""
        value = self.evaluate(expression)
        if value is None or type(value) is bool:
            self.require(f"{expression} is {value}")
        else:
            name = self.read(expression)
            shortcut = f"eager and {name} is {self._name(value)}"
            self.require(f"({shortcut}) or ({self._equality(name, value)})")
        return value

    def _equality(self, expression: str, value: object) -> str:
        same_type = f"type({expression}) is {self.constant(type(value))}"
        if type(value) is tuple:
            items = (self._equality(f"{expression}[{i}]", item) for i, item in enumerate(value))
            return " and ".join([same_type, f"len({expression}) == {len(value)}", *items])
        if is_numpy(value, "generic"):
            # torch.compile sees NumPy scalars as tensors, and guards on one only as a size.
            if isinstance(value, numbers.Integral) and int(value) >= 0:
                size = f"{self.constant(torch.empty)}(({expression}, 0)).shape[0]"
                return (
                    f"(not eager or {same_type}) and ({expression} if eager else {size}) == {value}"
                )
            self.compilable = False
        if value != value:
            return f"{same_type} and {expression} != {expression}"
        return f"{same_type} and {expression} == {self.constant(value)}"

    def render(self, value: Any, spell: Callable[[Node], str] = lambda node: node.name) -> str:
        """Source for a structure of nodes and constants."""
        if isinstance(value, Node):
            return spell(value)
        if type(value) is slice:
            return f"slice{self.render((value.start, value.stop, value.step), spell)}"
        if type(value) is dict:
            pairs = (f"{self.constant(k)}: {self.render(v, spell)}" for k, v in value.items())
            return f"{{{', '.join(pairs)}}}"
        if type(value) in (tuple, list):
            items = "".join(f"{self.render(item, spell)}, " for item in value)
            return f"({items})" if type(value) is tuple else f"[{items}]"
        return self.constant(value)

    def render_call(self, node: Node, spell: Callable[[Node], str] = lambda node: node.name) -> str:
        args = [self.render(arg, spell) for arg in node.args]
        args += [f"{key}={self.render(arg, spell)}" for key, arg in node.kwargs.items()]
        if isinstance(node.target, str):
            return f"{args[0]}.{node.target}({', '.join(args[1:])})"
        return f"{self.render(node.target, spell)}({', '.join(args)})"
