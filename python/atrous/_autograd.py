"""The backward pass, and the autograd function of eager mode."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils.checkpoint import CheckpointError

from atrous import _native
from atrous._checkpointing import saved_tensor_hooks
from atrous._interception import active_mode, are_plain
from atrous._layer import IDENTITY
from atrous._native import BATCH_STATISTICS, RUNNING_STATISTICS
from atrous._stock import Saved, stock_gradients

# Gradients are listed, and their bits in `wanted` are numbered, in this order.
X, WEIGHT, BIAS, RESIDUAL, GAMMA, BETA = range(6)
OPERAND_COUNT = 6

_is_batched = torch._C._functorch.is_legacy_batchedtensor


def kernel_gradients(
    kernel: Callable[..., list[Tensor]],
    dy: Tensor,
    saved: Saved,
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


def needs_stock_gradients(dy: Tensor) -> bool:
    """Whether the backward pass is itself differentiated, vectorised or intercepted."""
    return (
        torch.is_grad_enabled()
        or forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
        or not are_plain(dy)
        or (not is_dynamo_compiling() and _is_batched(dy))
        or active_mode() is not None
    )


class _Block(torch.autograd.Function):
    """Saves no operand that stock PyTorch leaves free to change before the backward pass."""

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
        mean, var, tracked, settings, layer, eps, flags = rest
        y, saved_norm, signs = _native.forward(
            x, weight, bias, residual, gamma, beta, mean, var, tracked, settings
        )
        _, _, _, _, mid, post = layer
        # The norm's values are in `saved_norm`, and only `mid` needs those of the bias.
        kept_bias = bias if bias is None or mid == IDENTITY else bias.clone()
        hooks, own_signs, mode = saved_tensor_hooks(False), None, None
        if hooks:  # A recomputation may run on another back end, which orders the signs otherwise.
            own_signs, signs = signs, None
        ctx.rest = settings, layer, eps, flags, kept_bias, beta, own_signs
        if saved_norm is not None:
            needed = ctx.needs_input_grad
            gamma = gamma if needed[X] or needed[GAMMA] or needed[BETA] else None
            mode = hooks and _mode(x, flags)
        kept_y = None if post == IDENTITY else y
        ctx.save_for_backward(x, weight, gamma, kept_y, saved_norm, mode, signs)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, gamma, y, saved_norm, mode, signs = ctx.saved_tensors
        settings, layer, eps, flags, bias, beta, own_signs = ctx.rest
        if mode is not None and mode.shape != _mode(x, flags).shape:  # Not every checkpoint looks.
            raise CheckpointError("a norm's mode changed between a forward and its recomputation")
        saved, needed = Saved(x, weight, bias, gamma, beta, y, saved_norm), ctx.needs_input_grad
        if needs_stock_gradients(dy):
            gradients = stock_gradients(dy, saved, layer, eps, flags, needed)
        elif is_dynamo_compiling() or torch._C._len_torch_dispatch_stack():  # Compiled autograd.
            operator = torch.ops.atrous.conv_block_backward.default
            scalars = (*layer.operator_arguments(), flags)
            gradients = kernel_gradients(operator, dy, saved, scalars, needed)
        else:
            others = own_signs if signs is None else signs, settings
            gradients = kernel_gradients(_native.backward, dy, saved, others, needed)
        return *gradients, None


def _mode(x: Tensor, flags: int) -> Tensor:
    """The norm's mode as a shape, so that a checkpoint refuses a recomputation in the other."""
    return x.new_empty((flags & (RUNNING_STATISTICS | BATCH_STATISTICS), 0))


# Function.apply adds microseconds of Python for torch.func, which never gets here.
differentiable_block: Callable[..., Tensor] = super(torch.autograd.Function, _Block).apply
