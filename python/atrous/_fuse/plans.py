"""A finished network, with what a call must do to its operands and its results."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from atrous import _network
from atrous._fuse.builder import Dropout, Transform
from atrous._fuse.graph import Kind, Node
from atrous._fuse.matching import may_change
from atrous._fuse.signals import Extent, Layout, Lengths, Precision, Signal
from atrous._fuse.steps import Site
from atrous._fuse.stretch import Setting, Stretch, batch_of
from atrous._fuse.translation import Translation
from atrous._journal import Entry
from atrous._native import ALLOW_TF32, AUTOCAST
from atrous._training import Trainer

# Restoring a cropped output's margins is a pass over it, so it must be small beside its input.
_NARROW = 4


@dataclass(slots=True)
class Plan:
    network: _network.Network
    dtype: torch.dtype
    flags: int
    inputs: list[int] | None  # Among the signals. None if it takes them all as they are.
    dropouts: list[Dropout]
    places: list[int]  # Of its parameters, among the values.
    transforms: list[tuple[int, Transform]]  # For some of its parameters.
    gains: list[tuple[int, int]]  # For those under weight norm, the gain's place.
    margins: dict[int, tuple[int, int]]  # Those that the network leaves out, by output.
    layouts: list[tuple[int, Signal]]  # The outputs that the forward doesn't see as rows.
    casts: list[tuple[int, torch.dtype | None]]  # Those that it sees in autocast's type.
    shapes: list[Any]  # Of the values that it was built for. Only the kernels check them.
    lengths: Lengths
    layers: list[tuple[Extent, int]]
    convolution_of_layer: list[int]
    # The signals and outputs that stock PyTorch lets change, though training reads them.
    fickle: tuple[list[int], list[int]]
    trainer: Trainer | None = None


def finish(stretch: Stretch, translation: Translation, setting: Setting) -> Plan:
    outputs = stretch.outputs
    results = [translation.results[y] for y in outputs]
    ends = translation.output_numbers(results)
    margins = {i: sides for i, y in enumerate(outputs) if (sides := _margins(y, translation))}
    for index, sides in margins.items():
        ends[index] = translation.graph.crop(ends[index], *sides)
    are_ready = translation.inputs == list(range(len(setting.signals))) and all(
        operand.has_batch and operand.dtype is setting.dtype for operand in setting.signals
    )
    places, gains = [place for place, _ in translation.picks], stretch.gains
    return Plan(
        translation.graph.finish(ends),
        setting.dtype,
        (setting.autocast is not None) * AUTOCAST | setting.is_widened * ALLOW_TF32,
        None if are_ready else translation.inputs,
        translation.dropouts,
        places,
        [(i, transform) for i, (_, transform) in enumerate(translation.picks) if transform],
        [(index, gains[place]) for index, place in enumerate(places) if place in gains],
        margins,
        [(i, y) for i, y in enumerate(results) if y.is_transposed or y.layout is not Layout.ROWS],
        [(i, setting.autocast) for i, y in enumerate(results) if y.precision is Precision.NARROWER],
        shapes_of(setting.values),
        translation.lengths,
        translation.layers,
        translation.convolution_of_layer,
        (_fickle(stretch.signals, translation), _fickle(outputs, translation)),
    )


def _fickle(tensors: list[Node], translation: Translation) -> list[int]:
    read = translation.read_in_place_of_others
    return [
        i for i, x in enumerate(tensors) if translation.results[x].number in read and may_change(x)
    ]


def _margins(y: Node, translation: Translation) -> tuple[int, int] | None:
    """Positions that nothing reads. They still have to exist, since the caller gets a view."""
    if (
        translation.results[y].is_transposed
        or len(y.users) != 1
        or y.users[0].kind is not Kind.TRIM
        or not any(y.users[0].detail)
    ):
        return None
    widest = max(x.channels for x in translation.results.values() if not isinstance(x, list))
    sides: tuple[int, int] = y.users[0].detail
    return sides if _NARROW * translation.results[y].channels <= widest else None


def shapes_of(values: Sequence[Tensor | None]) -> list[torch.Size | None]:
    return [None if value is None else value.shape for value in values]


def as_input(x: Tensor, dtype: torch.dtype, batch: int) -> Tensor:
    x = x if x.dtype is dtype else x.to(dtype)
    is_whole = x.dim() == 3 and x.shape[0] == batch
    return x if is_whole else x.expand(batch, *(1, 1, *x.shape)[-2:])


class NetworkCall(NamedTuple):
    """A journal's note of a whole network, which is worked out only if `explain` asks."""

    sites: list[Site]
    plan: Plan
    shapes: list[torch.Size]  # Of the signals.
    device: torch.device
    flags: int
    trains: bool

    def _inputs(self) -> list[Tensor]:
        blank = torch.empty((), dtype=self.plan.dtype, device=self.device)
        signals = [blank.expand(shape) for shape in self.shapes]
        indices = range(len(signals)) if self.plan.inputs is None else self.plan.inputs
        return [as_input(signals[index], blank.dtype, batch_of(signals)) for index in indices]

    def entries(self) -> Iterator[Entry]:
        """One for each layer, with the arithmetic that the model as written would do."""
        batch, layers = self._inputs()[0].shape[0], self.plan.layers
        lengths = self.plan.lengths.evaluate([length for length, _ in layers], self.shapes)
        for site, length, (_, each) in zip(self.sites, lengths, layers, strict=True):
            yield site, batch * length * each, None

    def chains(self) -> list[tuple[int, ...]]:
        """The layers of each chain, numbered as in `entries`."""
        stages = None if self.trains else self.plan.network.stages(self._inputs(), self.flags)
        chains = (stage.layers for stage in stages or () if stage.chained)
        return [tuple(self.plan.convolution_of_layer[i] for i in layers) for layers in chains]
