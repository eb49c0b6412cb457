"""Writes nodes and constants as Python source."""

from collections.abc import Callable
from typing import Any

from atrous._fuse.graph import Node

_LITERALS = (type(None), bool, int, str, type(...))

Spelling = Callable[[Node], str]


def indent(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _by_name(node: Node) -> str:
    return node.name


class Source:
    def __init__(self, prefix: str = "c") -> None:
        self._prefix = prefix
        self.constants: dict[str, Any] = {}  # The globals that the source needs.
        self._names: dict[int, str] = {}

    def name(self, value: object) -> str:
        """A global that holds this very object."""
        name = self._names.setdefault(id(value), f"{self._prefix}{len(self._names)}")
        self.constants[name] = value
        return name

    def function(self, parameters: str, lines: list[str], **names: object) -> Callable[..., Any]:
        """`names` are further globals."""
        namespace = {**names, **self.constants}
        text = "\n".join([f"def program({parameters}):", *indent(lines)])
        exec(compile(text, "<atrous.fuse>", "exec"), namespace)
        function: Callable[..., Any] = namespace.pop("program")
        return function

    def render(self, value: Any, spell: Spelling = _by_name) -> str:
        """Source for a structure of nodes and constants."""
        if isinstance(value, Node):
            return spell(value)
        if type(value) is slice:
            return f"slice{self.render((value.start, value.stop, value.step), spell)}"
        if type(value) is dict:
            pairs = (f"{self.render(k)}: {self.render(v, spell)}" for k, v in value.items())
            return f"{{{', '.join(pairs)}}}"
        if type(value) in (tuple, list):
            items = "".join(f"{self.render(item, spell)}, " for item in value)
            return f"({items})" if type(value) is tuple else f"[{items}]"
        if type(value) in _LITERALS or (type(value) is float and value - value == 0):
            return repr(value)
        return self.name(value)

    def render_call(self, node: Node, spell: Spelling = _by_name) -> str:
        args = [self.render(arg, spell) for arg in node.args]
        args += [f"{key}={self.render(arg, spell)}" for key, arg in node.kwargs.items()]
        if isinstance(node.target, str):
            return f"{args[0]}.{node.target}({', '.join(args[1:])})"
        return f"{self.render(node.target, spell)}({', '.join(args)})"
