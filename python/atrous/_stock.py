"""The operation in stock PyTorch, for the cases that have no kernels of ours."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from atrous._backends import note_stock
from atrous._layer import Layer
from atrous._native import BATCH_STATISTICS, RESIDUAL_IS_X
from atrous._norm import Norm


def check_shapes(x: Tensor, weight: Tensor, residual: Tensor | None, layer: Layer) -> None:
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
    shape = output_shape(x, weight, layer)
    if x.shape[2] < 1 or shape[2] < 1:
        raise RuntimeError(f"x has length {x.shape[2]}, which leaves no output")
    if residual is not None and tuple(residual.shape) != shape:
        raise RuntimeError(
            f"residual has shape {tuple(residual.shape)}, but must have shape {shape}"
        )
    if residual is not None and residual.device != x.device:
        raise RuntimeError(f"residual is on {residual.device}, but x is on {x.device}")


def output_shape(x: Tensor, weight: Tensor, layer: Layer) -> tuple[int, int, int]:
    return x.shape[0], weight.shape[0], x.shape[2] + layer.growth(weight.shape[2])


def _convolution_input(normed: Tensor, layer: Layer) -> tuple[Tensor, int]:
    """The activated input, and the padding that is left for the convolution."""
    activated, shared = layer.pre.value(normed), min(layer.pad_left, layer.pad_right)
    if layer.pad_left != layer.pad_right:
        activated = functional.pad(activated, (layer.pad_left - shared, layer.pad_right - shared))
    return activated, shared


def stock_block(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm: Norm | None,
    residual: Tensor | None,
    layer: Layer,
) -> Tensor:
    check_shapes(x, weight, residual, layer)
    if norm is not None:
        _check_before_the_norm(x, weight, bias, norm)
    note_stock()
    activated, padding = _convolution_input(x if norm is None else norm(x), layer)
    y = layer.mid.value(functional.conv1d(activated, weight, bias, 1, padding, layer.dilation))
    return layer.post.value(y if residual is None else y + residual)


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


class Saved(NamedTuple):
    """What a backward pass gets from its forward."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    gamma: Tensor | None
    beta: Tensor | None
    y: Tensor | None  # Only for a `post` activation.
    norm: Tensor | None  # Each channel's mean, scale, shift and inverse standard deviation.


def _repeat_norm(
    x: Tensor, gamma: Tensor | None, beta: Tensor | None, table: Tensor, eps: float, flags: int
) -> Tensor:
    """The values come from the table, since the parameters may have changed."""
    mean, scale, shift, inv_std = table.detach()[:, :, None].unbind(1)
    if flags & BATCH_STATISTICS:
        normed = functional.batch_norm(x.float(), None, None, training=True, eps=eps)
    else:
        normed = (x - mean) * inv_std
    if gamma is not None:
        normed = normed * gamma[:, None]
    if beta is not None:
        normed = normed + beta[:, None]
    correction = ((x - mean) * scale + shift - normed).detach().nan_to_num(0, 0, 0)
    return (normed + correction).to(x.dtype)


def stock_gradients(
    dy: Tensor, saved: Saved, layer: Layer, eps: float, flags: int, needed: Sequence[bool]
) -> list[Tensor | None]:
    """The gradients of x, weight, bias, residual, gamma and beta, themselves differentiable."""
    note_stock()
    needs_x, needs_weight, needs_bias, needs_residual, needs_gamma, needs_beta = needed[:6]
    if saved.y is not None:
        dy = layer.post.input_gradient(saved.y, dy)
    with torch.autocast(dy.device.type, enabled=False):
        with torch.enable_grad():
            # Aliases keep these derivatives partial when one operand was computed from another.
            x = saved.x.view_as(saved.x)
            gamma, beta = (None if t is None else t.view_as(t) for t in (saved.gamma, saved.beta))
            normed = x
            if saved.norm is not None:
                normed = _repeat_norm(x, gamma, beta, saved.norm, eps, flags)
            activated, padding = _convolution_input(normed, layer)
        weight, dconvolved = saved.weight.to(x.dtype), dy
        if not layer.mid.is_identity():
            bias = None if saved.bias is None else saved.bias.to(x.dtype)
            convolved = torch.conv1d(activated, weight, bias, 1, padding, layer.dilation)
            dconvolved = layer.mid.input_gradient(layer.mid.value(convolved), dy)

        needs = (needs_x, needs_gamma, needs_beta)
        geometry = [1], [padding], [layer.dilation], False, [0], 1
        outputs = [any(needs), needs_weight, needs_bias]
        dactivated, dweight, dbias = torch.ops.aten.convolution_backward(
            dconvolved, activated, weight, [len(weight)], *geometry, outputs
        )
        leaves = [
            t for t, need in zip((x, gamma, beta), needs, strict=True) if need and t is not None
        ]
        found = iter(
            torch.autograd.grad(activated, leaves, dactivated, create_graph=torch.is_grad_enabled())
            if leaves
            else ()
        )
    dx, dgamma, dbeta = (next(found) if need else None for need in needs)
    if dx is not None and flags & RESIDUAL_IS_X:
        dx = dx + dy
    return [dx, dweight, dbias, dy if needs_residual else None, dgamma, dbeta]
