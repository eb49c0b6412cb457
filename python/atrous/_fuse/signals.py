"""What a translation knows of each tensor that flows through a network."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple


class Extent(NamedTuple):
    """A length: an offset from one that `Lengths` has numbered, or else from 0."""

    origin: int | None
    offset: int = 0

    def plus(self, count: int) -> "Extent":
        return Extent(self.origin, self.offset + count)


ONE_POSITION = Extent(None, 1)


class Lengths:
    """The first are those of the signals. Each later one is a function of earlier ones."""

    def __init__(self, signals: int) -> None:
        self._signals = signals
        self._derived: dict[tuple[Any, ...], int] = {}

    def derive(self, function: Callable[..., int], *args: Any) -> Extent:
        """Each `Extent` among `args` stands for its value."""
        if all(arg.origin is None for arg in args if isinstance(arg, Extent)):
            return Extent(None, function(*_values(args, [])))
        number = self._signals + len(self._derived)
        return Extent(self._derived.setdefault((function, *args), number))

    def evaluate(self, extents: Sequence[Extent], shapes: Sequence[Sequence[int]]) -> list[int]:
        """`shapes` are those of the signals."""
        known = [shape[-1] if shape else 1 for shape in shapes]
        for function, *args in self._derived:
            known.append(function(*_values(args, known)))
        return _values(extents, known)


def _values(args: Sequence[Any], known: list[int]) -> list[Any]:
    return [
        arg.offset + (0 if arg.origin is None else known[arg.origin])
        if isinstance(arg, Extent)
        else arg
        for arg in args
    ]


class Precision(Enum):
    """The type that stock PyTorch gives a tensor. A network has one type throughout."""

    SAME = auto()
    UNSURE = auto()  # Autocast's type, or float32.
    CAST = auto()  # A wider input, which the network gets rounded.
    NARROWER = auto()  # Autocast's type, in a network of float32.


class Layout(Enum):
    """In stock PyTorch, of a tensor and of what elementwise steps make of it."""

    ROWS = auto()  # As a contiguous (batch, channel, position) tensor.
    CHANNELS_LAST = auto()
    UNKNOWN = auto()


class Signal(NamedTuple):
    number: int  # In the network's graph, where it is always (batch, channel, position).
    channels: int
    length: Extent
    is_transposed: bool = False  # The forward sees (batch, position, channel).
    layout: Layout = Layout.ROWS
    precision: Precision = Precision.SAME
    is_side: bool = False  # It lacks a batch or a floating type, which only arithmetic can give it.
    fill: float | None = None  # Its value everywhere. Then `number` only tells the shape.

    @property
    def is_full(self) -> bool:
        return self.channels > 1 and self.length != ONE_POSITION

    def made_contiguous(self) -> "Signal":
        return self._replace(layout=Layout.CHANNELS_LAST if self.is_transposed else Layout.ROWS)

    def laid_out_anew(self) -> "Signal":
        """For a step whose layout depends on the device, unless its input has rows."""
        return self if self.layout is Layout.ROWS else self._replace(layout=Layout.UNKNOWN)

    def is_channel_axis(self, axis: Any) -> bool:
        return type(axis) is int and axis in ((2, -1) if self.is_transposed else (1, -2))
