"""SyncBatchNorm: the fused kernels, on statistics combined over all ranks."""

from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch._compile import _disable_dynamo
from torch.autograd.function import once_differentiable

from atrous import _native
from atrous._autograd import BETA, GAMMA, OPERAND_COUNT, X, kernel_gradients
from atrous._layer import Layer
from atrous._native import RUNNING_STATISTICS
from atrous._norm import NormState, update_buffers
from atrous._stock import Saved


def shares_statistics(norm: nn.SyncBatchNorm) -> bool:
    return (
        norm.training
        and distributed.is_available()
        and distributed.is_initialized()
        and distributed.get_world_size(norm.process_group) > 1
    )


def _moments_of_all_ranks(x: Tensor, flags: int, group: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Each channel's mean and biased variance, and the number of values behind them."""
    moments = _native.batch_moments(x, flags)
    own = torch.cat([moments, moments.new_full((1, x.shape[1]), x.shape[0] * x.shape[2])])
    gathered = own.new_empty((distributed.get_world_size(group), *own.shape))
    distributed.all_gather(list(gathered.unbind()), own, group)
    means, variances, counts = gathered.unbind(1)
    count = counts[:, 0].sum()
    shares = counts / count.clamp(min=1)
    mean = (shares * means).sum(0)
    return mean, (shares * (variances + (means - mean).square())).sum(0), count


class _SyncBlock(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        x, weight, bias, _, gamma, beta = operands = arguments[:OPERAND_COUNT]
        state, layer, flags, group = arguments[OPERAND_COUNT:]
        mean, var, count = _moments_of_all_ranks(x, flags, group)
        settings = _native.pack_settings(layer, state[5], 0.0, flags | RUNNING_STATISTICS)
        y, saved_norm, _ = _native.forward(*operands, mean.float(), var.float(), None, settings)
        unbiased = var * count / (count - 1).clamp(min=1)
        update_buffers(state, torch.stack([mean, unbiased]), count)
        ctx.settings, ctx.flags, ctx.group = settings, flags, group
        kept_y = None if layer.post.is_identity() else y
        ctx.save_for_backward(x, weight, bias, gamma, beta, kept_y, saved_norm, count)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, _, _, y, saved_norm, count = ctx.saved_tensors
        needed = list(ctx.needs_input_grad[:OPERAND_COUNT])
        if needed[X]:
            needed[GAMMA] = needed[BETA] = True
        # Without gamma, the sums are fp32.
        saved = Saved(x, weight, bias, None, None, y, saved_norm)
        no_signs = None, ctx.settings
        found: list[Any] = kernel_gradients(_native.backward, dy, saved, no_signs, needed)
        if needed[X]:
            sums = torch.stack([found[BETA], found[GAMMA]])
            distributed.all_reduce(sums, group=ctx.group)
            means = (sums / count.clamp(min=1)).float()
            _native.add_statistics_gradient(found[X], x, saved_norm, means, ctx.flags)
        return tuple(found[i] if need else None for i, need in enumerate(ctx.needs_input_grad))


@_disable_dynamo
def sync_block(
    operands: tuple[Tensor | None, ...], state: NormState, layer: Layer, flags: int, group: Any
) -> Tensor:
    """`operands` are x, weight, bias, residual, gamma and beta. `flags` name no statistics."""
    x = operands[X]
    assert x is not None
    flags |= _native.tf32_flag(x)
    y: Tensor = _SyncBlock.apply(*operands, state, layer, flags, group)  # type: ignore[no-untyped-call]
    return y
