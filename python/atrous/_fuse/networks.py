"""Runs a stretch of a forward as one network, if the real tensors let it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn
from torch._C import _any_requires_grad, _len_torch_dispatch_stack
from torch.compiler import is_compiling

from atrous import _backends
from atrous._backends import KERNEL_TYPES, STOCK, tensor_reason
from atrous._block import autocast_type
from atrous._fuse import slower
from atrous._fuse.graph import Node
from atrous._fuse.matching import later_writers, may_change
from atrous._fuse.planning import Choice, Divide, plan_for
from atrous._fuse.plans import NetworkCall, Plan, as_input, shapes_of
from atrous._fuse.signals import Layout, Signal
from atrous._fuse.steps import Site
from atrous._fuse.stretch import Operand, Setting, Stretch, batch_of, describe, norm_settings
from atrous._interception import REAL_TYPES
from atrous._journal import journal
from atrous._native import (
    RUNNING_STATISTICS,
    cudnn_uses_tf32,
    raise_if_out_of_memory,
    tf32_flag,
)
from atrous._norm import NormState, read_norm
from atrous._sync_norm import shares_statistics
from atrous._training import Change, Mask, Trainer, WeightNorm, may_train
from atrous._training.weight_norm import evaluate

# Paddings that depend on the length need one for each remainder of the total stride.
_MOST_PLANS = 512
_UNKNOWN = object()
_SIGNAL_TYPES = frozenset((Tensor, nn.Parameter))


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
        if not _SIGNAL_TYPES.issuperset(map(type, signals)):
            return None
        is_differentiated = is_grad_enabled() and _any_requires_grad(*signals)
        if is_differentiated and not self._pays_to_train(signals[0]):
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
        if not REAL_TYPES.issuperset(map(type, values)):
            return None
        needs_gradient = is_differentiated or (is_grad_enabled() and _any_requires_grad(*values))
        trains = needs_gradient or batch_norms or self._stretch.has_dropout
        if trains and not (is_differentiated or self._pays_to_train(signals[0])):
            return None
        if trains and not (may_train() and _statistics_are_constants(values[len(parameters) :])):
            return None
        narrow = None if usual else autocast_type(signals[0])
        try:
            factors = [(x.shape, x.dtype) for x in parameters[: self._stretch.factor_count]]
            use = bool(trains), self._stretch.has_linear_layers and _all_may_use_tf32()
            key = describe(signals), sizes, tuple(settings), narrow, use, *factors
        except (RuntimeError, AttributeError):  # Such as for a nested tensor, or None.
            return None
        if (plan := self._plans.get(key, _UNKNOWN)) is _UNKNOWN:
            plan = self._plan(key, signals, values)
        while type(plan) is not Plan:
            if not isinstance(plan, Choice):
                return plan
            plan = plan.choose(signals)
        outputs = self._run(plan, signals, values, batch_norms if trains else None)
        if outputs is None and plan.shapes != shapes_of(values):
            self._plans.pop(key, None)
            return self.run(signals, parameters, sizes, norms, usual)
        return outputs

    def _pays_to_train(self, x: Tensor) -> bool:
        stretch = self._stretch
        return slower.trains_as_a_network(x, len(stretch.operations), stretch.geometries)

    def _run(
        self,
        plan: Plan,
        signals: Sequence[Tensor],
        values: list[Any],
        batch_norms: list[NormState] | None,
    ) -> list[Tensor] | None:
        """`batch_norms` is None in inference."""
        protects = batch_norms is not None and is_grad_enabled()
        inputs = signals = _with_copies(signals, plan.fickle[0]) if protects else signals
        if plan.inputs is not None:
            batch = batch_of(signals)
            inputs = [as_input(signals[index], plan.dtype, batch) for index in plan.inputs]
        parameters = [values[place] for place in plan.places]
        for index, transform in plan.transforms:
            parameters[index] = transform(parameters[index])
        for index, place in plan.gains:
            parameters[index] = WeightNorm(values[place], parameters[index])
        flags = _backends.forced | plan.flags | tf32_flag(inputs[0])
        try:
            if batch_norms is not None:
                with_masks = _with_masks(plan, inputs, signals) if plan.dropouts else inputs
                outputs = self._trainer(plan).run(with_masks, parameters, batch_norms, flags)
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
        for index, dtype in plan.casts:
            outputs[index] = outputs[index].to(dtype)
        for index, margins in plan.margins.items():
            outputs[index] = torch.constant_pad_nd(outputs[index], margins)
        for index, y in plan.layouts:
            outputs[index] = _laid_out(outputs[index], y)
        return _with_copies(outputs, plan.fickle[1]) if protects else outputs

    def _trainer(self, plan: Plan) -> Trainer:
        if plan.trainer is None:
            signals = self._stretch.signals
            indices = range(len(signals)) if plan.inputs is None else plan.inputs
            inputs: list[Node | None] = [signals[index] for index in indices]
            for dropout in plan.dropouts:
                inputs.insert(dropout.place, None)
            own = {operation.node for operation in self._stretch.operations}
            changes = [_change_of(x, own) for x in (*inputs, *self._stretch.outputs)]
            plan.trainer = Trainer(plan.network, changes)
        return plan.trainer

    def _plan(self, key: tuple[Any, ...], signals: Sequence[Tensor], values: list[Any]) -> Any:
        described, sizes, settings, narrow, (trains, tf32) = key[:5]
        operands = [Operand(*fields) for fields in described]
        pairs = zip(signals, operands, strict=True)
        main = next((x for x, of in pairs if of.has_batch and of.dtype in KERNEL_TYPES), None)
        plan: Any = None
        if main is not None and tensor_reason(main) is None:
            norms = [norm_settings(*fields) for fields in settings]
            setting = Setting(
                operands,
                values,
                sizes,
                norms,
                dtype=narrow or main.dtype,
                device=main.device,
                autocast=narrow,
                trains=trains,
                linear_may_use_tf32=tf32,
            )
            plan = plan_for(self._stretch, setting, self._divide)
        if len(self._plans) >= _MOST_PLANS:
            self._plans = {}
        self._plans[key] = plan
        return plan


def _statistics_are_constants(of_norms: list[Any]) -> bool:
    """`of_norms` has each one's gamma, beta, mean and variance."""
    return not _any_requires_grad(*of_norms[2::4], *of_norms[3::4])


def _change_of(x: Node | None, own_steps: set[Node]) -> Change:
    """None is a mask."""
    if x is None or not may_change(x):
        return Change.NEVER
    return Change.SURELY if later_writers(x) - own_steps else Change.MAYBE


def _with_masks(plan: Plan, inputs: Sequence[Tensor], signals: Sequence[Tensor]) -> list[Any]:
    extents = [dropout.length for dropout in plan.dropouts]
    lengths = plan.lengths.evaluate(extents, [x.shape for x in signals])
    with_masks: list[Any] = list(inputs)
    for (place, _, p, in_place), length in zip(plan.dropouts, lengths, strict=True):
        with_masks.insert(place, Mask(length, p, in_place))
    return with_masks


def _with_copies(tensors: Sequence[Tensor], indices: list[int]) -> list[Tensor]:
    return [x.clone() if index in indices else x for index, x in enumerate(tensors)]


def _all_may_use_tf32() -> bool:
    """Both a GPU's convolutions and its linear layers."""
    return cudnn_uses_tf32() and torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"


def _laid_out(output: Tensor, y: Signal) -> Tensor:
    turned = output.mT.contiguous() if y.layout is Layout.CHANNELS_LAST else output.mT
    return turned if y.is_transposed else turned.mT
