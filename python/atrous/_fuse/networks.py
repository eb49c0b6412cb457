"""Runs a stretch of a forward as one network, if the real tensors let it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled, nn
from torch._C import _any_requires_grad, _len_torch_dispatch_stack
from torch.compiler import is_compiling

from atrous import _backends, _network
from atrous._backends import KERNEL_TYPES, STOCK, tensor_reason
from atrous._block import autocast_type
from atrous._fuse.graph import Kind, Node, Obstacle
from atrous._fuse.matching import may_change
from atrous._fuse.signals import Extent, Layout, Lengths, Signal
from atrous._fuse.steps import Site
from atrous._fuse.stretch import Operand, Stretch, batch_of, describe
from atrous._fuse.translation import NormSettings, Setting, Transform, Translation
from atrous._interception import REAL_TYPES
from atrous._journal import Entry, journal
from atrous._native import (
    AUTOCAST,
    RUNNING_STATISTICS,
    cudnn_uses_tf32,
    raise_if_out_of_memory,
    tf32_flag,
)
from atrous._norm import NormState, read_norm
from atrous._sync_norm import shares_statistics
from atrous._training import Trainer, WeightNorm, may_train
from atrous._training.weight_norm import evaluate

# Restoring a cropped output's margins is a pass over it, so it must be small beside its input.
_NARROW = 4
_MOST_PLANS = 64  # Paddings that depend on the length need one for each value.
_UNKNOWN = object()
_SIGNAL_TYPES = frozenset((Tensor, nn.Parameter))

# Gives what `NetworkStep.run` returns if a network can't take the given nodes.
Divide = Callable[[dict[Node, Obstacle]], Any]


@dataclass(slots=True)
class Plan:
    network: _network.Network
    dtype: torch.dtype
    inputs: list[int] | None  # Among the signals. None if it takes them all as they are.
    places: list[int]  # Of its parameters, among the values.
    transforms: list[tuple[int, Transform]]  # For some of its parameters.
    gains: list[tuple[int, int]]  # For those under weight norm, the gain's place.
    margins: dict[int, tuple[int, int]]  # Those that the network leaves out, by output.
    layouts: list[tuple[int, Signal]]  # The outputs that the forward doesn't see as rows.
    allows_tf32: bool
    shapes: list[Any]  # Of the values that it was built for. Only the kernels check them.
    lengths: Lengths
    layers: list[tuple[Extent, int]]
    convolution_of_layer: list[int]
    # The signals and outputs that stock PyTorch lets change, though training reads them.
    fickle: tuple[list[int], list[int]]
    trainer: Trainer | None = None


class NetworkStep:
    def __init__(self, stretch: Stretch, sites: list[Site], divide: Divide) -> None:
        """`sites` has one for each convolution."""
        self.sites, self._stretch, self._divide = sites, stretch, divide
        self._plans: dict[Any, Any] = {}

    def run(
        self,
        signals: tuple[Any, ...],
        parameters: tuple[Any, ...],
        sizes: tuple[Any, ...],
        norms: tuple[Any, ...],
        usual: bool,
    ) -> Any:
        """A list of the outputs, or what `divide` gave, or None to leave it all to the blocks."""
        if not usual and (
            is_compiling() or _len_torch_dispatch_stack() or _backends.forced == STOCK
        ):
            return None
        values, settings = list(parameters), []
        batch_norms = []
        for norm in norms:
            gamma, beta, mean, var, _, eps, _, mode = state = read_norm(norm)
            if type(eps) is not float:
                return None
            values += gamma, beta, mean, var
            settings.append((eps, gamma is not None, beta is not None, mode))
            if mode != RUNNING_STATISTICS:
                if type(norm) is nn.SyncBatchNorm and shares_statistics(norm):
                    return None
                batch_norms.append(state)
        if not (
            REAL_TYPES.issuperset(map(type, values))
            and _SIGNAL_TYPES.issuperset(map(type, signals))
        ):
            return None
        trains = batch_norms or (is_grad_enabled() and _any_requires_grad(*signals, *values))
        if trains and not (may_train() and _statistics_are_constants(values[len(parameters) :])):
            return None
        narrow = None if usual else autocast_type(signals[0])
        try:
            factors = [(x.shape, x.dtype) for x in parameters[: self._stretch.factor_count]]
            tf32 = _tf32_settings() if self._stretch.matrices else None
            key = describe(signals), sizes, tuple(settings), narrow, tf32, *factors
        except (RuntimeError, AttributeError):  # Such as for a nested tensor, or None.
            return None
        if (plan := self._plans.get(key, _UNKNOWN)) is _UNKNOWN:
            plan = self._plan(key, signals, values)
        if type(plan) is not Plan:
            return plan
        outputs = self._run(
            plan, signals, values, narrow is not None, batch_norms if trains else None
        )
        if outputs is None and plan.shapes != _shapes(values):
            self._plans.pop(key, None)
            return self.run(signals, parameters, sizes, norms, usual)
        return outputs

    def _run(
        self,
        plan: Plan,
        signals: Sequence[Tensor],
        values: list[Any],
        is_autocast: bool,
        batch_norms: list[NormState] | None,
    ) -> list[Tensor] | None:
        """`batch_norms` is None in inference."""
        protects = batch_norms is not None and is_grad_enabled()
        inputs = signals = _with_copies(signals, plan.fickle[0]) if protects else signals
        if plan.inputs is not None:
            batch = batch_of(signals)
            inputs = [_as_input(signals[index], plan.dtype, batch) for index in plan.inputs]
        parameters = [values[place] for place in plan.places]
        for index, transform in plan.transforms:
            parameters[index] = transform(parameters[index])
        for index, place in plan.gains:
            parameters[index] = WeightNorm(values[place], parameters[index])
        flags = _backends.forced | plan.allows_tf32 * tf32_flag(inputs[0]) | is_autocast * AUTOCAST
        try:
            if batch_norms is not None:
                outputs = self._trainer(plan).run(inputs, parameters, batch_norms, flags)
            else:
                parameters = evaluate(parameters) if plan.gains else parameters
                outputs = plan.network.run(inputs, parameters, flags)
        except (RuntimeError, ValueError) as refusal:  # The blocks run it, or say why not.
            if isinstance(refusal, RuntimeError):
                raise_if_out_of_memory(refusal)
            return None
        if outputs is None:
            return None
        if (entries := journal.entries) is not None:
            shapes, device = [x.shape for x in signals], inputs[0].device
            call = NetworkCall(self.sites, plan, shapes, device, flags, batch_norms is not None)
            entries.append((call, 0, None))
        for index, margins in plan.margins.items():
            outputs[index] = torch.constant_pad_nd(outputs[index], margins)
        for index, y in plan.layouts:
            outputs[index] = _laid_out(outputs[index], y)
        return _with_copies(outputs, plan.fickle[1]) if protects else outputs

    def _trainer(self, plan: Plan) -> Trainer:
        if plan.trainer is None:
            signals = self._stretch.signals
            inputs = signals if plan.inputs is None else [signals[index] for index in plan.inputs]
            plan.trainer = Trainer(plan.network, _steady(inputs), _steady(self._stretch.outputs))
        return plan.trainer

    def _plan(self, key: tuple[Any, ...], signals: Sequence[Tensor], values: list[Any]) -> Any:
        described, sizes, settings, narrow, tf32 = key[:5]
        operands = [Operand(*fields) for fields in described]
        pairs = zip(signals, operands, strict=True)
        main = next((x for x, of in pairs if of.has_batch and of.dtype in KERNEL_TYPES), None)
        plan: Any = None
        if main is not None and tensor_reason(main) is None:
            norms = [norm_settings(*fields) for fields in settings]
            dtype, is_autocast = narrow or main.dtype, narrow is not None
            setting = Setting(operands, values, sizes, norms, dtype, main.device, is_autocast)
            allows_tf32 = True
            if tf32 is not None and dtype is torch.float32 and main.is_cuda and tf32[0] != tf32[1]:
                # A network has one precision. It is exact if that speeds most of its work up.
                allows_tf32 = tf32[1] or not self._stretch.is_mostly_linear(values)
                setting = setting._replace(takes_linear_layers=not allows_tf32)
            translation = Translation(self._stretch, setting)
            translation.run()
            if translation.refused:
                plan = self._divide(translation.refused)
            else:
                plan = self._finish(translation, setting, allows_tf32)
        if len(self._plans) >= _MOST_PLANS:
            self._plans = {}
        self._plans[key] = plan
        return plan

    def _finish(self, translation: Translation, setting: Setting, allows_tf32: bool) -> Plan:
        outputs = self._stretch.outputs
        results = [translation.results[y] for y in outputs]
        ends = translation.output_numbers(results)
        margins = {i: sides for i, y in enumerate(outputs) if (sides := _margins(y, translation))}
        for index, sides in margins.items():
            ends[index] = translation.graph.crop(ends[index], *sides)
        are_ready = translation.inputs == list(range(len(setting.signals))) and all(
            operand.has_batch and operand.dtype is setting.dtype for operand in setting.signals
        )
        places, gains = [place for place, _ in translation.picks], self._stretch.gains
        return Plan(
            translation.graph.finish(ends),
            setting.dtype,
            None if are_ready else translation.inputs,
            places,
            [(i, transform) for i, (_, transform) in enumerate(translation.picks) if transform],
            [(index, gains[place]) for index, place in enumerate(places) if place in gains],
            margins,
            [
                (i, y)
                for i, y in enumerate(results)
                if y.is_transposed or y.layout is not Layout.ROWS
            ],
            allows_tf32,
            _shapes(setting.values),
            translation.lengths,
            translation.layers,
            translation.convolution_of_layer,
            (_fickle(self._stretch.signals, translation), _fickle(outputs, translation)),
        )


def norm_settings(eps: float, has_gamma: bool, has_beta: bool, mode: int) -> NormSettings:
    statistics = _network.RUNNING if mode == RUNNING_STATISTICS else _network.BATCH
    return NormSettings(_network.Norm(eps, has_gamma, has_beta), statistics)


def _statistics_are_constants(of_norms: list[Any]) -> bool:
    """`of_norms` has each one's gamma, beta, mean and variance."""
    return not _any_requires_grad(*of_norms[2::4], *of_norms[3::4])


def _steady(tensors: list[Node]) -> list[int]:
    return [index for index, tensor in enumerate(tensors) if not may_change(tensor)]


def _fickle(tensors: list[Node], translation: Translation) -> list[int]:
    read = translation.read_in_place_of_others
    return [
        i for i, x in enumerate(tensors) if translation.results[x].number in read and may_change(x)
    ]


def _with_copies(tensors: Sequence[Tensor], indices: list[int]) -> list[Tensor]:
    return [x.clone() if index in indices else x for index, x in enumerate(tensors)]


def _tf32_settings() -> tuple[bool, bool]:
    """Whether a GPU's convolutions may use it, and whether its linear layers may."""
    return cudnn_uses_tf32(), torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"


def _laid_out(output: Tensor, y: Signal) -> Tensor:
    turned = output.mT.contiguous() if y.layout is Layout.CHANNELS_LAST else output.mT
    return turned if y.is_transposed else turned.mT


def _shapes(values: Sequence[Tensor | None]) -> list[torch.Size | None]:
    return [None if value is None else value.shape for value in values]


def _as_input(x: Tensor, dtype: torch.dtype, batch: int) -> Tensor:
    x = x if x.dtype is dtype else x.to(dtype)
    is_whole = x.dim() == 3 and x.shape[0] == batch
    return x if is_whole else x.expand(batch, *(1, 1, *x.shape)[-2:])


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
        return [_as_input(signals[index], blank.dtype, batch_of(signals)) for index in indices]

    def entries(self) -> Iterator[Entry]:
        """One for each layer, with the arithmetic that the model as written would do."""
        batch, layers = self._inputs()[0].shape[0], self.plan.layers
        given = [(1, *shape)[-1] for shape in self.shapes]
        lengths = self.plan.lengths.evaluate([length for length, _ in layers], given)
        for site, length, (_, each) in zip(self.sites, lengths, layers, strict=True):
            yield site, batch * length * each, None

    def chains(self) -> list[tuple[int, ...]]:
        """The layers of each chain, numbered as in `entries`."""
        stages = None if self.trains else self.plan.network.stages(self._inputs(), self.flags)
        chains = (stage.layers for stage in stages or () if stage.chained)
        return [tuple(self.plan.convolution_of_layer[i] for i in layers) for layers in chains]
