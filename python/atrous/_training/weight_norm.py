"""Weight norm for many layers, with one launch a direction."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from atrous import _backends, _native
from atrous._autograd import needs_stock_gradients

_forward: Callable[..., list[Tensor]] = _native._kernel("_normalize_weights")
_backward: Callable[..., list[Tensor]] = _native._kernel("_normalize_weights_backward")


class WeightNorm(NamedTuple):
    """Stands for `torch._weight_norm(direction, magnitude, 0)`."""

    magnitude: Tensor
    direction: Tensor

    @property
    def requires_grad(self) -> bool:
        return self.magnitude.requires_grad or self.direction.requires_grad


def normalized_weights(pairs: Sequence[WeightNorm]) -> Sequence[Tensor]:
    """All on one device that has kernels. Autograd sees them as one node."""
    tensors = [tensor for pair in pairs for tensor in pair]
    if torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors):
        return _apply(*tensors)
    return _forward(tensors, _backends.forced) if tensors else []


def evaluate(parameters: list[Any]) -> list[Tensor]:
    """Replaces each `WeightNorm` in the list by its weight."""
    places = [index for index, value in enumerate(parameters) if type(value) is WeightNorm]
    weights = normalized_weights([parameters[index] for index in places])
    for index, weight in zip(places, weights, strict=True):
        parameters[index] = weight
    return parameters


class _WeightNorms(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.flags = _backends.forced
        weights, needed = _forward(tensors, ctx.flags), ctx.needs_input_grad
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *[w for i, w in enumerate(weights) if not (needed[2 * i] or needed[2 * i + 1])]
        )
        ctx.save_for_backward(*tensors)
        return tuple(weights)

    @staticmethod
    def backward(ctx: Any, *dweights: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        given = [dweight for dweight in dweights if dweight is not None]
        places = [index for index in range(len(saved)) if dweights[index // 2] is not None]
        tensors = [saved[index] for index in places]
        is_traced = is_dynamo_compiling() or torch._C._len_torch_dispatch_stack()
        if not given or is_traced or needs_stock_gradients(given[0]):
            triples = zip(tensors[::2], tensors[1::2], given, strict=True)
            found = [gradient for triple in triples for gradient in _stock_gradients(*triple)]
        else:
            found = _backward(tensors, given, ctx.flags)
        gradients: list[Tensor | None] = [None] * len(saved)
        for index, gradient in zip(places, found, strict=True):
            gradients[index] = gradient
        return tuple(gradients)


def _stock_gradients(magnitude: Tensor, direction: Tensor, dweight: Tensor) -> list[Tensor]:
    axes = list(range(1, direction.dim()))
    norm = direction.float().square().sum(axes, keepdim=True).sqrt()
    unit = direction / norm
    dmagnitude = (dweight * unit).sum(axes, keepdim=True)
    ddirection = (dweight - unit * dmagnitude) * (magnitude.view_as(norm) / norm)
    return [dmagnitude.view_as(magnitude).to(magnitude.dtype), ddirection.to(direction.dtype)]


_apply: Callable[..., tuple[Tensor, ...]] = super(torch.autograd.Function, _WeightNorms).apply
