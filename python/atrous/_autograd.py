"""The backward pass, and the autograd function of eager mode."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from atrous import _native
from atrous._stock import stock_gradients

# Gradients are listed, and their bits in `wanted` are numbered, in this order.
X, WEIGHT, BIAS, RESIDUAL, GAMMA, BETA = range(6)
OPERAND_COUNT = 6

_is_batched = torch._C._functorch.is_legacy_batchedtensor


def kernel_gradients(
    kernel: Callable[..., list[Tensor]],
    dy: Tensor,
    saved: Sequence[Any],
    scalars: tuple[Any, ...],
    needed: Sequence[bool],
) -> list[Tensor | None]:
    """Runs a backward operator for the gradients that are needed. The others are None."""
    x, weight, bias, gamma, _, y, saved_norm = saved
    gradients: list[Tensor | None] = [None] * OPERAND_COUNT
    indices = [index for index in range(OPERAND_COUNT) if needed[index]]
    if y is None and needed[RESIDUAL]:
        gradients[RESIDUAL] = dy
        indices.remove(RESIDUAL)
    if indices:
        wanted = sum([1 << index for index in indices])
        try:
            found = kernel(dy, x, weight, bias, gamma, y, saved_norm, *scalars, wanted)
        except RuntimeError as error:
            _native.raise_if_out_of_memory(error)
            raise
        for index, gradient in zip(indices, found, strict=True):
            gradients[index] = gradient
    return gradients


def gradients_of(
    ctx: Any, dy: Tensor, kernel: Callable[..., list[Tensor]], scalars: tuple[Any, ...]
) -> list[Tensor | None]:
    """Uses stock PyTorch if the backward pass is itself differentiated or vectorised."""
    saved, needed = ctx.saved_tensors, ctx.needs_input_grad
    if torch.is_grad_enabled() or _is_batched(dy) or torch._C._are_functorch_transforms_active():
        return stock_gradients(dy, saved, ctx.options, ctx.eps, ctx.flags, needed)
    return kernel_gradients(kernel, dy, saved, scalars, needed)


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        gamma: Tensor | None,
        beta: Tensor | None,
        rest: tuple[Any, ...],
    ) -> Tensor:
        """`rest` holds the other arguments, out of autograd's sight."""
        mean, var, tracked, settings, options, ctx.eps, ctx.flags = rest
        y, saved_norm = _native.forward(
            x, weight, bias, residual, gamma, beta, mean, var, tracked, settings
        )
        ctx.settings, ctx.options = settings, options
        kept_y = None if options[5] == 1 else y
        ctx.save_for_backward(x, weight, bias, gamma, beta, kept_y, saved_norm)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return *gradients_of(ctx, dy, _native.backward, (ctx.settings,)), None


# Function.apply adds microseconds of Python for torch.func, which never gets here.
differentiable_block: Callable[..., Tensor] = super(torch.autograd.Function, _Block).apply
