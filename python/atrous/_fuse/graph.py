"""What a forward does to tensors, as plain data. Capture writes it, and matching reads it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple


class Kind(Enum):
    INPUT = auto()  # Known before the forward runs: an argument, a parameter, a buffer or a layer.
    WEIGHT = auto()  # Updates or reads a computed weight.
    SIZE = auto()  # A tensor's shape or type, or arithmetic on those. Never mutable.
    CONV = auto()  # One that a block can run. detail: Convolution
    OTHER_CONV = auto()  # Strided, grouped or transposed. detail: Convolution
    NORM = auto()  # detail: None for a module, or the arguments of F.batch_norm
    ACTIVATION = auto()  # A leaky ReLU. detail: Activation
    ADD = auto()
    PAD = auto()  # detail: the zeros put on the left and the right
    TRIM = auto()  # detail: the positions taken from the left and the right
    CONTIGUOUS = auto()
    STEP = auto()  # Any other known call that makes a tensor, or works in place. detail: Call
    VIEW = auto()  # Swaps axes or picks channels. detail: Call
    PURE = auto()  # Changes nothing, but may return a view. detail: Call or None
    OTHER = auto()  # May change its arguments. detail: Call or None


CONVOLUTIONS = {Kind.CONV, Kind.OTHER_CONV}
MAKE_A_TENSOR = {*CONVOLUTIONS, Kind.NORM, Kind.ACTIVATION, Kind.ADD, Kind.PAD, Kind.STEP}


class Location(NamedTuple):
    file: str
    line: int


class Obstacle(NamedTuple):
    """Why something is left to PyTorch, and what the user can do about it."""

    reason: str
    advice: str
    location: Location | None = None


class Geometry(NamedTuple):
    stride: int
    dilation: int
    padding: tuple[int, int] | None  # None is "same". A transposed convolution loses this much.
    groups: int
    transposed: bool

    @property
    def fits_a_block(self) -> bool:
        return self.stride == 1 and self.groups == 1 and not self.transposed


@dataclass(frozen=True)
class Convolution:
    weight: "Node"
    bias: "Node | None"
    transposed: bool
    geometry: Geometry | None  # None if it varies.


class Call(NamedTuple):
    """A call under one name for all its spellings, with each argument but the first."""

    name: str
    options: dict[str, Any]


def piece_sizes(call: Call, whole: int) -> list[int]:
    """Of a valid call of `chunk` or `split`, on an axis of that size."""
    given = call.options["chunks" if call.name == "chunk" else "sizes"]
    if not isinstance(given, int):
        return list(given)
    if whole == 0:
        return [0] * (given if call.name == "chunk" else 1)
    each = -(-whole // given) if call.name == "chunk" else given
    return [min(each, whole - start) for start in range(0, whole, each)]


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
    is_state: bool = False  # An input that is a parameter or a buffer.
    has_buffers: bool = False  # A call of a layer that might update some.
    is_optional: bool = False  # Like a size, it can be dropped if nothing uses it.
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
    def call(self) -> Call:
        """It has no name unless the detail gives one."""
        return self.detail if isinstance(self.detail, Call) else Call("", {})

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


def stacked_terms(node: Node) -> tuple[Any, ...]:
    """Empty unless it is `stack(terms).sum(0)` or `stack(terms).mean(0)`."""

    def is_over_first_axis(call: Node, *defaults: int) -> bool:
        axes = (*call.args[1:], *call.kwargs.values()) or defaults
        return bool(call.args) and axes == (0,) and call.kwargs.keys() <= {"dim"}

    if node.call.name not in ("sum", "mean") or not is_over_first_axis(node):
        return ()
    stack = node.source
    if not (
        isinstance(stack, Node) and stack.call.name == "stack" and is_over_first_axis(stack, 0)
    ):
        return ()
    return tuple(stack.args[0]) if isinstance(stack.args[0], tuple | list) else ()


class Graph:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.output = Node("output", Kind.OTHER)
        self.reads_statistics = False  # Whether an input might be a norm's buffer.
        self.decisions: list[tuple[Node, Location | None]] = []  # Sizes that steered the forward.

    def finish(self, result: Any) -> None:
        """Links nodes to their users, and drops the sizes that nothing uses."""
        self.output.args = (result,)
        live = []
        for node in [self.output, *reversed(self.nodes)]:
            if node.users or not (node.kind is Kind.SIZE or node.is_optional):
                live.append(node)
                for used in node.inputs:
                    used.users.append(node)
        self.nodes = live[:0:-1]

    def drop_unread_steps(self) -> None:
        """For a caller that wants only the result. Steps that might write to something stay."""
        for node in self.nodes:
            node.is_optional |= not (node.in_place or node.kind in (Kind.OTHER, Kind.WEIGHT))
        for node in [self.output, *self.nodes]:
            for used in node.inputs:
                used.users.clear()
        self.finish(self.output.source)
