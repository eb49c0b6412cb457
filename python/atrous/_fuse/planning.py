"""Chooses between one network for a whole stretch, and networks around some of its steps."""

import operator
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence, Sized
from typing import Any

import torch
from torch import Tensor

from atrous._fuse import slower
from atrous._fuse.builder import AUTOCAST
from atrous._fuse.graph import Node, Obstacle
from atrous._fuse.plans import Plan, finish
from atrous._fuse.signals import Extent
from atrous._fuse.stretch import Setting, Stretch, batch_of
from atrous._fuse.translation import Translation
from atrous._native import cudnn_uses_tf32

# Gives what `NetworkStep.run` returns if a network can't take the given nodes.
Divide = Callable[[dict[Node, Obstacle]], Any]


class Choice(ABC):
    """Between plans, by what may change from call to call."""

    _latest: tuple[list[torch.Size], Any] = [], None

    def choose(self, signals: Sequence[Tensor]) -> Any:
        """As `plan_for` gives."""
        known, choice = self._latest
        if (shapes := [x.shape for x in signals]) != known:
            choice = self._for_shapes(batch_of(signals), shapes)
            self._latest = shapes, choice
        return choice

    @abstractmethod
    def _for_shapes(self, batch: int, shapes: list[torch.Size]) -> Any: ...


def plan_for(stretch: Stretch, setting: Setting, divide: Divide) -> Any:
    """A `Plan`, a `Choice`, or what `divide` gave."""
    translation = _translate(stretch, setting)
    if not (refused := translation.refused):
        return _whole(stretch, translation, setting, divide)
    if not (most := stretch.steps * slower.most_hidden_work(setting.device, setting.trains)):
        return divide(refused)
    setting = setting._replace(is_small=True)
    if setting.dtype is not torch.float32 and AUTOCAST in refused.values():
        setting = setting._replace(dtype=torch.float32, linear_may_use_tf32=True)
    small = _translate(stretch, setting)
    if not small.refused:
        return _BySize(small, most, _whole(stretch, small, setting, divide), divide(refused))
    if small.refused.keys() < refused.keys():  # These go at any size. Then each part chooses.
        return divide(small.refused)
    if _are_most(sum(why is slower.EXACT_LINEAR for why in refused.values()), stretch.layers):
        no_networks = divide(dict.fromkeys(stretch.layers, slower.SCRAPS) | refused)
        return _BySize(translation, most / slower.TF32_GAIN, no_networks, divide(refused))
    return divide(refused)


class _BySize(Choice):
    """Where the host sets the pace, few calls matter more than fast kernels."""

    def __init__(self, translation: Translation, most_work: float, small: Any, large: Any) -> None:
        self._lengths, self._weights = translation.lengths, Counter[Extent]()
        for extent, count in (*translation.layers, *translation.linear_layers):
            self._weights[extent] += count
        self._most_work, self._small, self._large = most_work, small, large

    def _for_shapes(self, batch: int, shapes: list[torch.Size]) -> Any:
        lengths = self._lengths.evaluate(list(self._weights), shapes)
        work = batch * sum(map(operator.mul, lengths, self._weights.values()))
        return self._small if work <= self._most_work else self._large


class _ByPrecision(Choice):
    """A few slow layers cost less than dividing the network would."""

    def __init__(self, translation: Translation, trains: bool, plan: Plan, divide: Divide) -> None:
        self._layers, self._trains = translation.dense_layers, trains
        self._plan, self._divide = plan, divide

    def choose(self, signals: Sequence[Tensor]) -> Any:
        return self._plan if cudnn_uses_tf32() else super().choose(signals)

    def _for_shapes(self, batch: int, shapes: list[torch.Size]) -> Any:
        lengths = self._plan.lengths.evaluate([extent for _, extent, _ in self._layers], shapes)
        slow = {
            node: slower.EXACT_LAYER
            for (node, _, phases), length in zip(self._layers, lengths, strict=True)
            if phases.needs_tf32(batch * length, self._trains)
        }
        return self._divide(slow) if _are_most(len(slow), self._plan.layers) else self._plan


def _whole(stretch: Stretch, translation: Translation, setting: Setting, divide: Divide) -> Any:
    if _are_most(len(translation.uneven_layers), stretch.layers):
        return divide(translation.uneven_layers)
    plan = finish(stretch, translation, setting)
    may_be_exact = setting.dtype is torch.float32 and setting.autocast is None
    wide = sum(phases.may_need_tf32 for _, _, phases in translation.dense_layers)
    if may_be_exact and setting.device.type == "cuda" and _are_most(wide, plan.layers):
        return _ByPrecision(translation, setting.trains, plan, divide)
    return plan


def _are_most(count: int, layers: Sized) -> bool:
    return 2 * count > len(layers)


def _translate(stretch: Stretch, setting: Setting) -> Translation:
    translation = Translation(stretch, setting)
    translation.run()
    return translation
