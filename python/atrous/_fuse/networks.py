"""Runs a region of a forward as one network, where no gradient is needed."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _any_requires_grad, _len_torch_dispatch_stack
from torch.compiler import is_compiling

from atrous import _backends, _network
from atrous._backends import STOCK, tensor_reason
from atrous._block import autocast_type, is_usual_input
from atrous._fuse.steps import Step, has_rows_in_order
from atrous._interception import REAL_TYPES
from atrous._journal import Entry, journal
from atrous._native import AUTOCAST, RUNNING_STATISTICS, raise_if_out_of_memory, tf32_flag
from atrous._norm import read_norm

# Restoring a cropped output's margins is a pass over it, so it must be small beside its input.
_NARROW = 4


class Convolve(NamedTuple):
    """Tensors are numbered: first the inputs, then one for each operation."""

    step: Step
    x: int
    residual: int | None


class Add(NamedTuple):
    first: int
    second: int


class Crop(NamedTuple):
    x: int
    left: int
    right: int


class Output(NamedTuple):
    tensor: int
    # Positions that nothing reads. They still have to exist, since the caller gets a view.
    margins: tuple[int, int] = (0, 0)


class Plan(NamedTuple):
    """A network, and what it was built for that the guards don't check."""

    signature: list[Any]
    network: _network.Network
    shapes: list[torch.Size]  # Of the layers' weights.
    margins: dict[int, tuple[int, int]]  # Those that the network leaves out, by output.


class NetworkStep:
    def __init__(self, operations: list[Convolve | Add | Crop], outputs: list[Output]) -> None:
        self.operations, self._outputs = operations, outputs
        self._plan: Plan | None = None

    def run(self, inputs: tuple[Any, ...], layers: tuple[tuple[Any, ...], ...], usual: bool) -> Any:
        """The outputs, or None to leave it to the blocks. A layer is a weight, bias and norm."""
        if not usual and (
            is_compiling() or _len_torch_dispatch_stack() or _backends.forced == STOCK
        ):
            return None
        if is_grad_enabled() and _any_requires_grad(layers[0][0]):  # The usual training step.
            return None
        signature: list[Any] = []
        shapes = []
        for x in inputs:
            # A GPU becomes usual once it has been looked at.
            has_kernels = is_usual_input(x) or (type(x) is Tensor and tensor_reason(x) is None)
            if not (has_kernels and len(shape := x.shape) == 3 and has_rows_in_order(x)):
                return None
            shapes.append(shape)
            signature.append(shape[1])
        parameters: list[Any] = []
        for weight, bias, norm in layers:
            parameters.append(weight)
            if type(weight) in REAL_TYPES:  # A subclass must not see the question.
                signature.append(weight.shape)
            if bias is not None:
                parameters.append(bias)
            if norm is not None:
                gamma, beta, mean, var, _, eps, _, mode = read_norm(norm)
                if mode != RUNNING_STATISTICS or type(eps) is not float:
                    return None
                signature += eps, gamma is None, beta is None
                if gamma is not None:
                    parameters.append(gamma)
                if beta is not None:
                    parameters.append(beta)
                parameters += mean, var
        if not REAL_TYPES.issuperset(map(type, parameters)):
            return None
        if is_grad_enabled() and _any_requires_grad(*inputs, *parameters):
            return None
        flags = _backends.forced | tf32_flag(inputs[0])
        if not usual and (narrow := autocast_type(inputs[0])) is not None:
            if any(
                inputs[index].dtype != narrow for index in self._uncast_inputs(len(inputs), layers)
            ):
                return None
            inputs, flags = tuple(x.to(narrow) for x in inputs), flags | AUTOCAST
        try:
            plan = self._plan
            if plan is None or plan.signature != signature:
                plan = self._plan = self._build(signature, inputs, layers)
            outputs = plan.network.run(inputs, parameters, flags)
        except (RuntimeError, ValueError) as refusal:  # The blocks run it, or say why not.
            if isinstance(refusal, RuntimeError):
                raise_if_out_of_memory(refusal)
            return None
        if outputs is None:
            return None
        if (entries := journal.entries) is not None:
            first = inputs[0]
            entries.append(
                (NetworkCall(self, plan, shapes, first.dtype, first.device, flags), 0, None)
            )
        for index, margins in plan.margins.items():
            outputs[index] = torch.constant_pad_nd(outputs[index], margins)
        return outputs

    def _uncast_inputs(self, count: int, layers: tuple[Any, ...]) -> set[int]:
        """Those that autocast leaves alone, because a norm or a sum reads them."""
        convolutions = (op for op in self.operations if isinstance(op, Convolve))
        uncast = set()
        for operation, (_, _, norm) in zip(convolutions, layers, strict=True):
            uncast |= {operation.residual, None if norm is None else operation.x}
        return {index for index in range(count) if index in uncast}

    def _build(
        self, signature: list[Any], inputs: tuple[Tensor, ...], layers: tuple[Any, ...]
    ) -> Plan:
        graph, remaining = _network.Graph(), iter(layers)
        narrows = dict.fromkeys([graph.input(x.shape[1]) for x in inputs], False)
        for operation in self.operations:
            if isinstance(operation, Convolve):
                weight, bias, norm = next(remaining)
                outputs, channels, taps = weight.shape
                layer, (_, x, residual) = operation.step.layer_for(taps), operation
                y = graph.layer(layer, weight.shape, x, residual, bias is not None, _norm_of(norm))
                narrows[y] = _NARROW * outputs <= channels
            else:
                add = graph.sum if isinstance(operation, Add) else graph.crop
                narrows[add(*operation)] = False
        margins = {
            index: sides
            for index, (y, sides) in enumerate(self._outputs)
            if any(sides) and narrows[y]
        }
        ends = [
            graph.crop(y, *margins[index]) if index in margins else y
            for index, (y, _) in enumerate(self._outputs)
        ]
        return Plan(signature, graph.finish(ends), [layer[0].shape for layer in layers], margins)


def _norm_of(norm: Any) -> _network.Norm | None:
    if norm is None:
        return None
    gamma, beta, _, _, _, eps, _, _ = read_norm(norm)
    return _network.Norm(eps, gamma is not None, beta is not None)


class NetworkCall(NamedTuple):
    """A journal's note of a whole network, which is worked out only if `explain` asks."""

    step: NetworkStep
    plan: Plan
    shapes: list[torch.Size]
    dtype: torch.dtype
    device: torch.device
    flags: int

    def entries(self) -> Iterator[Entry]:
        """One for each layer, with the arithmetic that the model as written would do."""
        lengths, weights = [shape[2] for shape in self.shapes], iter(self.plan.shapes)
        for operation in self.step.operations:
            if isinstance(operation, Convolve):
                weight = next(weights)
                growth = operation.step.layer_for(weight[2]).growth(weight[2])
                lengths.append(lengths[operation.x] + growth)
                yield operation.step.site, self.shapes[0][0] * lengths[-1] * weight.numel(), None
            else:
                crop = operation.left + operation.right if isinstance(operation, Crop) else 0
                lengths.append(lengths[operation[0]] - crop)

    def chains(self) -> list[tuple[int, ...]]:
        """The layers of each chain, numbered as in `entries`."""
        blank = torch.empty((), dtype=self.dtype, device=self.device)
        stages = self.plan.network.stages([blank.expand(s) for s in self.shapes], self.flags)
        return [stage.layers for stage in stages or () if stage.chained]
