"""The operators that torch.compile, torch.export and dispatch modes see.

They change none of their inputs, and read the TF32 setting when they run, as PyTorch's do.
"""

from typing import Any

import torch
from torch import Tensor

from atrous import _native
from atrous._autograd import OPERAND_COUNT, kernel_gradients, needs_stock_gradients
from atrous._layer import layer_of_operator
from atrous._native import BATCH_STATISTICS, RESIDUAL_IS_X, RUNNING_STATISTICS, library, tf32_flag
from atrous._stock import Saved, check_shapes, output_shape, stock_gradients

_OPTIONS = (
    "SymInt dilation, SymInt pad_left, SymInt pad_right, "
    "float pre_slope, float mid_slope, float post_slope"
)
# `statistics` holds the batch's means and unbiased variances. It and `saved_norm` may be empty.
torch.library.define(
    "atrous::conv_block",
    "(Tensor x, Tensor weight, Tensor? bias, Tensor? residual, Tensor? gamma, Tensor? beta, "
    f"Tensor? running_mean, Tensor? running_var, {_OPTIONS}, float eps, int flags) "
    "-> (Tensor y, Tensor saved_norm, Tensor statistics)",
    lib=library,
    tags=(torch.Tag.pt2_compliant_tag,),
)
torch.library.define(
    "atrous::conv_block_backward",
    "(Tensor dy, Tensor x, Tensor weight, Tensor? bias, Tensor? gamma, Tensor? y, "
    f"Tensor? saved_norm, {_OPTIONS}, int flags, int wanted) -> Tensor[]",
    lib=library,
    tags=(torch.Tag.pt2_compliant_tag,),
)
conv_block = torch.ops.atrous.conv_block.default
conv_block_backward = torch.ops.atrous.conv_block_backward.default


def _new_statistics(x: Tensor, weight: Tensor, flags: int) -> Tensor:
    channels = weight.shape[1] if flags & BATCH_STATISTICS else 0
    return x.new_zeros((2, channels), dtype=torch.float32)


def _forward(x: Tensor, weight: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    bias, residual, gamma, beta, mean, var, *options, eps, flags = arguments
    statistics = _new_statistics(x, weight, flags)
    if flags & BATCH_STATISTICS:
        mean, var = statistics.unbind()  # A momentum of 1 leaves the batch's own values here.
    operands = (x, weight, bias, residual, gamma, beta, mean, var, None)
    settings = _native.pack_settings(layer_of_operator(*options), eps, 1.0, flags | tf32_flag(x))
    y, saved_norm, _ = _native.forward(*operands, settings)
    return y, statistics.new_empty((0, 4)) if saved_norm is None else saved_norm, statistics


def _fake_forward(x: Tensor, weight: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    _, residual, _, _, _, _, *options, _, flags = arguments
    layer = layer_of_operator(*options)
    check_shapes(x, weight, x if flags & RESIDUAL_IS_X else residual, layer)
    channels = x.shape[1] if flags & (RUNNING_STATISTICS | BATCH_STATISTICS) else 0
    return (
        x.new_empty(output_shape(x, weight, layer)),
        x.new_empty((channels, 4), dtype=torch.float32),
        _new_statistics(x, weight, flags),
    )


def _backward(dy: Tensor, *arguments: Any) -> list[Tensor]:
    operands, options, (flags, wanted) = arguments[:6], arguments[6:12], arguments[12:]
    settings = _native.pack_settings(layer_of_operator(*options), 0.0, 0.0, flags | tf32_flag(dy))
    return _native.backward(dy, *operands, None, settings, wanted)


def _fake_backward(
    dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, gamma: Tensor | None, *rest: Any
) -> list[Tensor]:
    per_channel = x.new_empty(x.shape[1], dtype=torch.float32) if gamma is None else gamma
    operands = (x, weight, bias, dy, per_channel, per_channel)
    wanted = rest[-1]
    return [
        operand.new_empty(operand.shape)
        for index, operand in enumerate(operands)
        if operand is not None and wanted >> index & 1
    ]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, weight, bias, _, gamma, beta, _, _, *options, ctx.eps, ctx.flags = inputs
    y, saved_norm, statistics = output
    ctx.layer = layer_of_operator(*options)
    has_norm = ctx.flags & (RUNNING_STATISTICS | BATCH_STATISTICS)
    ctx.mark_non_differentiable(saved_norm, statistics)
    ctx.save_for_backward(
        x,
        weight,
        bias,
        gamma,
        beta,
        None if ctx.layer.post.is_identity() else y,
        saved_norm if has_norm else None,
    )


def _differentiate(ctx: Any, dy: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    saved, needed = Saved(*ctx.saved_tensors), ctx.needs_input_grad
    if needs_stock_gradients(dy):
        gradients = stock_gradients(dy, saved, ctx.layer, ctx.eps, ctx.flags, needed)
    else:
        scalars = (*ctx.layer.operator_arguments(), ctx.flags)
        gradients = kernel_gradients(conv_block_backward, dy, saved, scalars, needed)
    return *gradients, *[None] * (len(needed) - OPERAND_COUNT)


torch.library.impl("atrous::conv_block", ("cpu", "cuda"), _forward, lib=library)
torch.library.impl("atrous::conv_block_backward", ("cpu", "cuda"), _backward, lib=library)
torch.library.register_fake(conv_block, _fake_forward, lib=library)
torch.library.register_fake(conv_block_backward, _fake_backward, lib=library)
torch.library.register_autograd(
    conv_block, _differentiate, setup_context=_setup_context, lib=library
)
