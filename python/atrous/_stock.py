"""The operation in stock PyTorch, for the cases that have no kernels of ours."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from atrous._backends import note_stock
from atrous._native import BATCH_STATISTICS, RESIDUAL_IS_X, Options
from atrous._norm import Norm


def check_shapes(x: Tensor, weight: Tensor, residual: Tensor | None, options: Options) -> None:
    """Refuses what PyTorch would broadcast, or would refuse only after updating the norm."""
    if weight.dim() != 3:
        raise RuntimeError(
            f"weight has shape {tuple(weight.shape)}, "
            "but must have shape (out_channels, in_channels, kernel_size)"
        )
    if x.dim() != 3 or x.shape[1] != weight.shape[1]:
        raise RuntimeError(
            f"x has shape {tuple(x.shape)}, but a weight of shape {tuple(weight.shape)} "
            f"needs shape (N, {weight.shape[1]}, L)"
        )
    shape = output_shape(x, weight, options)
    if x.shape[2] < 1 or shape[2] < 1:
        raise RuntimeError(f"x has length {x.shape[2]}, which leaves no output")
    if residual is not None and tuple(residual.shape) != shape:
        raise RuntimeError(
            f"residual has shape {tuple(residual.shape)}, but must have shape {shape}"
        )
    if residual is not None and residual.device != x.device:
        raise RuntimeError(f"residual is on {residual.device}, but x is on {x.device}")


def output_shape(x: Tensor, weight: Tensor, options: Options) -> tuple[int, int, int]:
    dilation, pad_left, pad_right = options[:3]
    length = x.shape[2] + pad_left + pad_right - (weight.shape[2] - 1) * dilation
    return x.shape[0], weight.shape[0], length


def activate(x: Tensor, slope: float) -> Tensor:
    if slope == 1:
        return x
    return functional.relu(x) if slope == 0 else functional.leaky_relu(x, slope)


def _branch(normed: Tensor, weight: Tensor, bias: Tensor | None, options: Options) -> Tensor:
    dilation, pad_left, pad_right, pre_slope, mid_slope, _ = options
    activated = activate(normed, pre_slope)
    shared = min(pad_left, pad_right)
    if pad_left != pad_right:
        activated = functional.pad(activated, (pad_left - shared, pad_right - shared))
    convolved = functional.conv1d(activated, weight, bias, padding=shared, dilation=dilation)
    return activate(convolved, mid_slope)


def stock_block(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm: Norm | None,
    residual: Tensor | None,
    options: Options,
) -> Tensor:
    check_shapes(x, weight, residual, options)
    if norm is not None:
        _check_before_the_norm(x, weight, bias, norm)
    note_stock()
    y = _branch(x if norm is None else norm(x), weight, bias, options)
    return activate(y if residual is None else y + residual, options[5])


def _check_before_the_norm(x: Tensor, weight: Tensor, bias: Tensor | None, norm: Norm) -> None:
    """PyTorch refuses these too, but by then the norm has updated its buffers."""
    if x.shape[1] != norm.num_features:
        raise RuntimeError(
            f"x has shape {tuple(x.shape)}, but the norm has {norm.num_features} channels"
        )
    if norm.training and isinstance(norm, nn.BatchNorm1d) and x.shape[0] * x.shape[2] == 1:
        raise RuntimeError(
            f"batch statistics need more than 1 value per channel, but x has shape {tuple(x.shape)}"
        )
    any_type = torch._C._is_any_autocast_enabled()
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is None or (tensor.device == x.device and (any_type or tensor.dtype == x.dtype)):
            continue
        raise RuntimeError(
            f"{name} has type {tensor.dtype} on {tensor.device}, "
            f"but x has type {x.dtype} on {x.device}"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise RuntimeError(
            f"bias has shape {tuple(bias.shape)}, but must have shape ({weight.shape[0]},)"
        )


def _repeat_norm(
    x: Tensor, gamma: Tensor | None, beta: Tensor | None, saved_norm: Tensor, eps: float, flags: int
) -> Tensor:
    if flags & BATCH_STATISTICS:
        normed = functional.batch_norm(x.float(), None, None, training=True, eps=eps)
    else:
        mean, _, _, inv_std = saved_norm.detach()[:, :, None].unbind(1)
        normed = (x - mean) * inv_std
    if gamma is not None:
        normed = normed * gamma[:, None]
    if beta is not None:
        normed = normed + beta[:, None]
    return normed.to(x.dtype)


def stock_gradients(
    dy: Tensor,
    saved: Sequence[Tensor | None],
    options: Options,
    eps: float,
    flags: int,
    needed: Sequence[bool],
) -> list[Tensor | None]:
    """The gradients of x, weight, bias, residual, gamma and beta, themselves differentiable."""
    note_stock()
    create_graph = torch.is_grad_enabled()
    *operands, y, saved_norm = saved
    if y is not None:
        slope = options[5]
        dy = torch.where(y > 0, dy, dy * slope) if slope else torch.where(y <= 0, 0, dy)
    with torch.enable_grad(), torch.autocast(dy.device.type, enabled=False):
        # Aliases keep these derivatives partial when one operand was computed from another.
        x, weight, bias, gamma, beta = (None if t is None else t.view_as(t) for t in operands)
        assert x is not None
        assert weight is not None
        normed = x if saved_norm is None else _repeat_norm(x, gamma, beta, saved_norm, eps, flags)
        cast_bias = None if bias is None else bias.to(x.dtype)
        result = _branch(normed, weight.to(x.dtype), cast_bias, options)
        if flags & RESIDUAL_IS_X:
            result = result + x
    inputs = (x, weight, bias, None, gamma, beta)
    wanted = {index: t for index, t in enumerate(inputs) if t is not None and needed[index]}
    gradients: list[Tensor | None] = [None, None, None, dy if needed[3] else None, None, None]
    if wanted:
        found = torch.autograd.grad(result, list(wanted.values()), dy, create_graph=create_graph)
        for index, gradient in zip(wanted, found, strict=True):
            gradients[index] = gradient
    return gradients
