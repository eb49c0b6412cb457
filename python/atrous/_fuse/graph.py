"""What a forward does to tensors, as plain data. Capture writes it, and matching reads it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple


class Kind(Enum):
    INPUT = auto()  # Known before the forward runs: an argument, a parameter, a buffer or a layer.
    WEIGHT = auto()  # Updates or reads a computed weight.
    SIZE = auto()  # A tensor's shape or type, or arithmetic on those. Never mutable.
    CONV = auto()  # detail: Convolution
    STOCK_CONV = auto()  # detail: StockConvolution
    NORM = auto()  # detail: None for a module, or the arguments of F.batch_norm
    ACTIVATION = auto()  # detail: Activation
    ADD = auto()
    PAD = auto()  # detail: the zeros put on the left and the right
    TRIM = auto()  # detail: the positions taken from the left and the right
    CONTIGUOUS = auto()
    PURE = auto()  # Changes nothing, but may return a view.
    OTHER = auto()  # May change its arguments.


class Location(NamedTuple):
    file: str
    line: int


class Obstacle(NamedTuple):
    """Why something is left to PyTorch, and what the user can do about it."""

    reason: str
    advice: str
    location: Location | None = None


@dataclass(frozen=True)
class Convolution:
    weight: "Node"
    bias: "Node | None"
    dilation: int
    padding: tuple[int, int] | None  # None is "same".


@dataclass(frozen=True)
class StockConvolution:
    """One with options that our kernels lack."""

    weight: "Node"
    transposed: bool
    obstacle: Obstacle


@dataclass(eq=False)
class Node:
    """One call. `target` is a function, a layer, or the name of a method of the first argument."""

    name: str
    kind: Kind
    target: "Callable[..., Any] | Node | str | None" = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    detail: Any = None
    in_place: bool = False
    label: str = ""  # What the user would call it.
    module: str = ""  # The path of the module whose forward made the call.
    location: Location | None = None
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
        self.reads_statistics = False  # Whether an input might be a norm's buffer.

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
