"""A network's table, read back as nodes that can be looked at and regrouped."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from atrous import _layer, _native
from atrous._layer import Activation
from atrous._network import BATCH, DEPTHWISE, RUNNING, VERSION, Entry, Network

# How many operands and then options follow the kind. A layer's operands come last.
_COUNTS = {
    Entry.INPUT: (0, 1),
    Entry.SUM: (2, 0),
    Entry.CROP: (1, 2),
    Entry.OUTPUT: (1, 0),
    Entry.PRODUCT: (2, 0),
    Entry.CHANNELS: (1, 2),
    Entry.PAD: (1, 3),
    Entry.SCALE: (1, 2),
    Entry.ACTIVATE: (1, 3),
    Entry.NORMALIZE: (1, 5),
    Entry.SOFTMAX: (1, 1),
}
_LAYER_STATISTICS = {_native.RUNNING_STATISTICS: RUNNING, _native.BATCH_STATISTICS: BATCH}
_ACTIVATION_WEIGHTS = {_layer.PRELU: ("weight",), _layer.SNAKE: ("weight", "snake_beta")}


class LayerOptions(NamedTuple):
    in_channels: int
    out_channels: int
    kernel_size: int
    dilation: int
    pad_left: int
    pad_right: int
    norm: int
    eps: float
    pre_kind: int
    pre_parameter: float
    mid_kind: int
    mid_parameter: float
    post_kind: int
    post_parameter: float
    stride: int
    form: int
    has_bias: bool
    has_gamma: bool
    has_beta: bool

    def activations(self) -> list[Activation]:
        return [Activation(*self[first : first + 2]) for first in (8, 10, 12)]  # type: ignore[arg-type]


class Node(NamedTuple):
    kind: Entry
    operands: tuple[int, ...]
    options: Any  # As in the table.

    def statistics(self) -> int | None:
        """Of its norm, if it has one."""
        if self.kind is Entry.LAYER:
            return _LAYER_STATISTICS.get(self.options.norm)
        return self.options[0] if self.kind is Entry.NORMALIZE else None

    def parameter_names(self) -> tuple[str, ...]:
        if self.kind is Entry.ACTIVATE:
            return _ACTIVATION_WEIGHTS.get(self.options[0], ())
        present = {}
        if self.kind is Entry.LAYER:
            present = {"filters": True, "bias": self.options.has_bias}
        if (statistics := self.statistics()) is not None:
            present["gamma"], present["beta"] = self.options[-2:]
            present["mean"] = present["var"] = statistics == RUNNING
        return tuple(name for name, is_present in present.items() if is_present)

    def weight_count(self) -> int:
        if self.kind is not Entry.LAYER:
            return 0
        layer: LayerOptions = self.options
        inputs = 1 if layer.form == DEPTHWISE else layer.in_channels
        return inputs * layer.out_channels * layer.kernel_size

    def renumbered(self, numbers: Mapping[int, int]) -> "Node":
        return self._replace(operands=tuple(numbers[x] for x in self.operands))


def read_nodes(network: Network) -> tuple[list[Node], list[int]]:
    """The nodes, and the outputs."""
    entries = list(_entries(iter(network._values[1:])))
    outputs = [entry.operands[0] for entry in entries if entry.kind is Entry.OUTPUT]
    return [entry for entry in entries if entry.kind is not Entry.OUTPUT], outputs


def _entries(values: Iterator[Any]) -> Iterator[Node]:
    for kind in map(Entry, values):
        if kind is Entry.LAYER:
            layer = LayerOptions(*itertools.islice(values, len(LayerOptions._fields)))
            x, has_residual = next(values), next(values)
            yield Node(kind, (x, next(values)) if has_residual else (x,), layer)
        else:
            operands, options = (tuple(itertools.islice(values, n)) for n in _COUNTS[kind])
            yield Node(kind, operands, options)


def write_nodes(nodes: Sequence[Node], outputs: Sequence[int]) -> Network:
    table: list[float] = [VERSION]
    for kind, operands, options in (*nodes, *(Node(Entry.OUTPUT, (y,), ()) for y in outputs)):
        if kind is Entry.LAYER:
            table += kind, *options, operands[0], len(operands) > 1, *operands[1:]
        else:
            table += kind, *operands, *options
    return Network(table)


def count_channels(nodes: Sequence[Node]) -> list[int]:
    channels: list[int] = []
    for kind, operands, options in nodes:
        if kind is Entry.LAYER:
            channels.append(options.out_channels)
        elif kind in (Entry.INPUT, Entry.CHANNELS):
            channels.append(options[-1])
        else:
            channels.append(max(channels[x] for x in operands))
    return channels


def find_ancestors(nodes: Sequence[Node]) -> list[int]:
    """For each node, a bit for itself and for each node that it depends on."""
    ancestors: list[int] = []
    for number, node in enumerate(nodes):
        bits = 1 << number
        for x in node.operands:
            bits |= ancestors[x]
        ancestors.append(bits)
    return ancestors
