"""Keeps track of a network's inputs, parameters and refusals while its graph is built."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from atrous import _network
from atrous._fuse.graph import Node, Obstacle
from atrous._fuse.signals import ONE_POSITION, Extent, Layout, Lengths, Precision, Signal
from atrous._fuse.stretch import Setting, Stretch

SHAPES = (
    "A network takes (batch, channel, position) tensors of one floating type. One operand of a "
    "sum or product may be a mask, or have one value for each channel."
)
AUTOCAST = Obstacle("autocast keeps it in float32", "Convert the model and its input instead.")

Transform = Callable[[Tensor], Tensor]


class Dropout(NamedTuple):
    place: int  # Of its mask, among all inputs.
    length: Extent
    p: float
    in_place: bool


class Refusal(Exception):
    """Its arguments are an `Obstacle`'s."""


class Builder:
    def __init__(self, stretch: Stretch, setting: Setting) -> None:
        self.graph, self.lengths = _network.Graph(), Lengths(len(stretch.signals))
        self.inputs: list[int] = []  # The signal that each of the graph's inputs is.
        self.dropouts: list[Dropout] = []  # Their masks are further inputs.
        self.picks: list[tuple[int, Transform | None]] = []  # Its parameters, among the values.
        self.refused: dict[Node, Obstacle] = {}
        self.results: dict[Node, Any] = {}
        # A backward pass may read these where stock PyTorch's reads a copy or another result.
        self.read_in_place_of_others: set[int] = set()
        self._stretch, self._setting = stretch, setting
        self._places = {node: place for place, node in enumerate(stretch.parameters)}
        self._copied_for_one_use: set[int] = set()
        self._node = Node("", stretch.operations[0].node.kind)

    def output_numbers(self, signals: list[Signal]) -> list[int]:
        """Outputs share no memory with inputs or each other, even if they differ only by + 0."""
        taken = {self.results[self._stretch.signals[index]].number for index in self.inputs}
        numbers = []
        for x in signals:
            numbers.append(self.graph.scale(x.number, 1) if x.number in taken else x.number)
            taken.add(x.number)
        return numbers

    def add_input(self, node: Node, is_transposed: bool = False) -> Signal:
        index, setting = self._stretch.signals.index(node), self._setting
        dtype, device, has_batch, channels, same_length_as, has_rows = setting.signals[index]
        is_mask = not (dtype.is_floating_point or dtype.is_complex)
        has_our_type = self._takes(dtype) or is_mask
        if has_batch is None or device != setting.device or not has_our_type or channels < 1:
            raise Refusal("an operand has another shape, type or device", SHAPES)
        self.inputs.append(index)
        signal = self.results[node] = Signal(
            self.graph.input(channels),
            channels,
            ONE_POSITION if same_length_as is None else Extent(same_length_as),
            is_transposed,
            Layout.ROWS if has_rows else Layout.UNKNOWN,
            self._precision_of_input(dtype, has_batch),
            is_side=is_mask or not has_batch,
        )
        if not has_rows and len(node.users) == 1:
            self._copied_for_one_use.add(signal.number)
        return signal

    def _takes(self, dtype: torch.dtype) -> bool:
        autocast = self._setting.autocast
        return dtype in ((autocast, torch.float32) if autocast else (self._setting.dtype,))

    def _precision_of_input(self, dtype: torch.dtype, has_batch: bool) -> Precision:
        if not self._setting.is_widened:
            is_wider = self._setting.is_narrowed and dtype is torch.float32
            return Precision.CAST if is_wider else Precision.SAME
        if dtype is not torch.float32:  # A mask widens nothing either.
            return Precision.NARROWER
        return Precision.SAME if has_batch else Precision.UNSURE  # Nor does a tensor of no axes.

    def _refuse(self, obstacle: Obstacle) -> None:
        self.refused.setdefault(self._node, obstacle)

    def _maybe_wider(self, x: Signal) -> Signal:
        """For a step that autocast might widen, or that would magnify the rounding of a cast."""
        self._needs_no_cast(x)
        is_cast = x.precision is Precision.CAST
        return x._replace(precision=Precision.UNSURE) if is_cast else self._maybe_promoted(x)

    def _maybe_promoted(self, x: Signal) -> Signal:
        narrow = Precision.SAME if self._setting.is_narrowed else Precision.NARROWER
        return x._replace(precision=Precision.UNSURE) if x.precision is narrow else x

    def _precision_after_a_cast(self, x: Signal) -> Precision:
        """For a step whose operands autocast narrows, so that stock PyTorch saves a copy of `x`."""
        if not self._setting.is_widened:
            return Precision.SAME
        if x.precision is not Precision.NARROWER:
            self.read_in_place_of_others.add(x.number)
        return Precision.NARROWER

    def _needs_no_cast(self, x: Signal) -> None:
        if x.precision is Precision.CAST:
            self._refuse(AUTOCAST)

    def _tensor(self, parameter: Node) -> Tensor:
        tensor = self._setting.values[self._places[parameter]]
        if not isinstance(tensor, Tensor):
            raise Refusal("a weight is missing", SHAPES)
        return tensor

    def _pick(self, *parameters: Node | None) -> None:
        self.picks += [(self._places[node], None) for node in parameters if node is not None]

    def _pick_factor(self, x: Signal, factor: Node, *transforms: Transform) -> None:
        """A parameter that broadcasts to one value for each of the channels of `x`."""
        tensor, setting = self._tensor(factor), self._setting
        shape = (1, 1, 1, *tensor.shape)[-3:]
        count = shape[2 if x.is_transposed else 1]
        if tensor.dim() > 3 or tensor.numel() != count or count not in (1, x.channels):
            raise Refusal("its parameter has other than one value for each channel", SHAPES)
        if not self._takes(tensor.dtype) or tensor.device != setting.device:
            raise Refusal("its parameter has another type or device", SHAPES)
        if count != x.channels:
            transforms += (functools.partial(_repeat, x.channels),)
        transform = functools.partial(_in_turn, transforms) if transforms else None
        self.picks.append((self._places[factor], transform))


def _repeat(count: int, tensor: Tensor) -> Tensor:
    return tensor.reshape(1).expand(count)


def _in_turn(transforms: Sequence[Transform], tensor: Tensor) -> Tensor:
    for transform in transforms:
        tensor = transform(tensor)
    return tensor
