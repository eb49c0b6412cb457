"""Builds graphs of layers, and runs each in one call, for inference."""

import array
import enum
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from atrous import _native
from atrous._layer import Activation, Layer

# A graph's table holds the version, and then each entry's kind and fields.
# bindings/torch/network_cache.cpp reads it.
VERSION = 2


class Entry(enum.IntEnum):
    INPUT, LAYER, SUM, CROP, OUTPUT = range(5)
    PRODUCT, CHANNELS, PAD, SCALE, ACTIVATE, NORMALIZE, SOFTMAX = range(5, 12)


# Numbered as in include/atrous/layer.hpp and graph.hpp.
DENSE, TRANSPOSED, DEPTHWISE = range(3)
PADDING_MODES = ("constant", "reflect", "replicate", "circular")
NO_STATISTICS, RUNNING, BATCH, GROUP, POSITION = range(5)

_run_network: Callable[..., list[Tensor]] = _native._kernel("_run_network")
_network_stages: Callable[..., list[int]] = _native._kernel("_network_stages")


class Norm(NamedTuple):
    """A norm's epsilon, and which of its parameters it has."""

    eps: float
    gamma: bool = True
    beta: bool = True


class Stage(NamedTuple):
    """The layers of one launch, numbered in the order of `Graph.layer`'s calls."""

    layers: tuple[int, ...]
    chained: bool


class Network:
    """A finished graph. It holds no parameters, and autograd does not see its calls."""

    def __init__(self, table: Sequence[float]) -> None:
        self._values = tuple(table)
        self._table = torch.frombuffer(array.array("d", table), dtype=torch.float64)

    def __reduce__(self) -> tuple[type["Network"], tuple[tuple[float, ...]]]:
        # A pickled tensor would follow `torch.load`'s map_location off the CPU.
        return Network, (self._values,)

    def run(
        self, inputs: Sequence[Tensor], parameters: Sequence[Tensor], flags: int
    ) -> list[Tensor] | None:
        """The outputs, or None if the inputs do not fit the graph.

        `parameters` has each node's weight, bias, gamma, beta, running mean and running variance
        in turn, less those that it lacks. Those with a value for each channel may have any shape.
        """
        return _run_network(self._table, inputs, parameters, flags) or None

    def stages(self, inputs: Sequence[Tensor], flags: int) -> list[Stage] | None:
        """How `run` would cut the graph into launches, or None if the inputs do not fit it."""
        listed = _network_stages(self._table, inputs, flags)
        if not listed:
            return None
        values = iter(listed)
        stages = []
        for _ in range(next(values)):
            chained, count = next(values), next(values)
            stages.append(Stage(tuple(itertools.islice(values, count)), bool(chained)))
        return stages


class Graph:
    """Each method but `finish` adds a tensor, and returns its number."""

    def __init__(self) -> None:
        self._table: list[float] = [VERSION]
        self._numbers = itertools.count()

    def input(self, channels: int) -> int:
        return self._add(Entry.INPUT, channels)

    def layer(
        self,
        layer: Layer,
        weight_shape: Sequence[int],
        x: int,
        residual: int | None = None,
        bias: bool = True,
        norm: Norm | None = None,
        stride: int = 1,
        form: int = DENSE,
        statistics: int = RUNNING,
    ) -> int:
        """The norm's `statistics` are RUNNING or BATCH."""
        mode = _native.BATCH_STATISTICS if statistics == BATCH else _native.RUNNING_STATISTICS
        first, second, kernel_size = weight_shape
        in_channels = second if form == DENSE else first
        out_channels = second if form == TRANSPOSED else first
        eps, gamma, beta = norm or (0.0, False, False)
        return self._add(
            Entry.LAYER,
            *(in_channels, out_channels, kernel_size),
            *(layer.dilation, layer.pad_left, layer.pad_right),
            *(0 if norm is None else mode, eps),
            *(*layer.pre, *layer.mid, *layer.post),
            *(stride, form),
            *(bias, gamma, beta),
            *((x, False) if residual is None else (x, True, residual)),
        )

    def sum(self, first: int, second: int) -> int:
        return self._add(Entry.SUM, first, second)

    def crop(self, x: int, left: int, right: int) -> int:
        return self._add(Entry.CROP, x, left, right)

    def product(self, first: int, second: int) -> int:
        return self._add(Entry.PRODUCT, first, second)

    def channels(self, x: int, first: int, count: int) -> int:
        return self._add(Entry.CHANNELS, x, first, count)

    def pad(self, x: int, left: int, right: int, mode: str = "constant") -> int:
        return self._add(Entry.PAD, x, left, right, PADDING_MODES.index(mode))

    def scale(self, x: int, factor: float, offset: float = 0.0) -> int:
        return self._add(Entry.SCALE, x, factor, offset)

    def activate(self, x: int, activation: Activation, shared: bool = False) -> int:
        """PReLU takes a weight, and Snake a weight and a beta: one in all if `shared`."""
        return self._add(Entry.ACTIVATE, x, *activation, shared)

    def normalize(self, x: int, statistics: int, norm: Norm, groups: int = 1) -> int:
        return self._add(Entry.NORMALIZE, x, statistics, groups, *norm)

    def softmax(self, x: int, log: bool = False) -> int:
        return self._add(Entry.SOFTMAX, x, log)

    def finish(self, outputs: Sequence[int]) -> Network:
        return Network([*self._table, *(value for y in outputs for value in (Entry.OUTPUT, y))])

    def _add(self, *entry: float) -> int:
        self._table += entry
        return next(self._numbers)
