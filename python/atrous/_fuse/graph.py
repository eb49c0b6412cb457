"""The record of what a forward does to tensors."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

_MOST_NODES = 20_000


class UntraceableError(Exception):
    """The forward does something that a trace can't stand for. The message tells the user what."""


class Kind(Enum):
    INPUT = auto()  # Read by the guards: an argument, a parameter or a buffer.
    WEIGHT = auto()  # Updates or reads a computed weight. detail: a probe of the same shape
    SIZE = auto()  # A tensor's shape or type, or arithmetic on those.
    CONV = auto()  # detail: Convolution
    NORM = auto()  # detail: None for a module, or the options of F.batch_norm
    ACTIVATION = auto()  # detail: the slope
    ADD = auto()
    PAD = auto()  # detail: the zeros put on the left and the right
    TRIM = auto()  # detail: the positions taken from the left and the right
    CONTIGUOUS = auto()
    PURE = auto()  # Changes nothing, but may return a view.
    OTHER = auto()  # May change its arguments.


@dataclass(frozen=True)
class Convolution:
    weight: "Node"
    bias: "Node | None"
    dilation: int
    padding: tuple[int, int] | None  # None is "same".


@dataclass(eq=False)
class Node:
    """One call. `target` is a function, or the name of a method of the first argument."""

    name: str
    kind: Kind
    target: Callable[..., Any] | str | None = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    detail: Any = None
    in_place: bool = False
    is_tensor: bool = False  # False where that isn't known.
    module: str = ""  # The path of the module whose forward made the call.
    probe: str | None = None  # An expression for the value that a guard can evaluate.
    obstacle: str | None = None  # Why a convolution can't run in our kernels.
    users: list["Node"] = field(default_factory=list)

    @property
    def source(self) -> "Node":
        """The tensor that a call of a known kind works on."""
        source: Node = self.args[0]
        return source

    @property
    def inputs(self) -> list["Node"]:
        return list(nodes_in((self.target, self.args, self.kwargs)))


def nodes_in(structure: Any) -> Iterator[Node]:
    if isinstance(structure, Node):
        yield structure
    elif isinstance(structure, slice):
        yield from nodes_in((structure.start, structure.stop, structure.step))
    elif isinstance(structure, dict):
        yield from nodes_in(tuple(structure.values()))
    elif isinstance(structure, tuple | list):
        for item in structure:
            yield from nodes_in(item)


class Graph:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.output = Node("output", Kind.OTHER)
        self.module = ""  # The path of the module that is running.
        self.reads_statistics = False  # Whether the forward touches a norm's buffers itself.

    def add(self, kind: Kind, target: Any, args: tuple[Any, ...], **fields: Any) -> Node:
        if len(self.nodes) == _MOST_NODES:
            raise UntraceableError(f"it makes more than {_MOST_NODES} calls")
        node = Node(f"v{len(self.nodes)}", kind, target, args, module=self.module, **fields)
        self.nodes.append(node)
        return node

    def finish(self, result: Any) -> None:
        """Links nodes to their users, and drops the sizes that nothing uses."""
        self.output.args = (result,)
        live = []
        for node in [self.output, *reversed(self.nodes)]:
            if node.kind is not Kind.SIZE or node.users:
                live.append(node)
                for used in node.inputs:
                    used.users.append(node)
        self.nodes = live[:0:-1]
