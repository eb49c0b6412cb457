"""Routes one call to the kernels, to the traceable operator or to stock PyTorch."""

import torch
from torch import Tensor, is_grad_enabled
from torch._C import (
    _any_requires_grad,
    _are_functorch_transforms_active,
    _is_any_autocast_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import SyncBatchNorm

from atrous import _backends, _operators
from atrous._autograd import differentiable_block
from atrous._backends import KERNEL_TYPES, STOCK, stock_reason, usable_gpus
from atrous._native import (
    ALLOW_TF32,
    AUTOCAST,
    BATCH_STATISTICS,
    CUMULATIVE_AVERAGE,
    RESIDUAL_IS_X,
    Options,
    infer,
    pack_settings,
    raise_if_out_of_memory,
    tf32_flag,
)
from atrous._norm import NO_NORM, Norm, read_norm, update_buffers
from atrous._stock import activate, check_shapes, stock_block
from atrous._sync_norm import shares_statistics, sync_block

__all__ = ["run_block", "stock_reason"]


def run_block(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm: Norm | None,
    residual: Tensor | None,
    dilation: int,
    pad_left: int,
    pad_right: int,
    pre_slope: float,
    mid_slope: float,
    post_slope: float,
) -> Tensor:
    """`conv_block` with its options resolved. `norm` is read, not called: its hooks do not run."""
    options = (dilation, pad_left, pad_right, pre_slope, mid_slope, post_slope)
    flags = _backends.forced
    # The usual call pays for these tests only. The rest take the longer way.
    if (
        is_dynamo_compiling()
        or type(x) is not Tensor
        or x.dtype not in KERNEL_TYPES
        or not (x.get_device() in usable_gpus if x.is_cuda else x.is_cpu)
        or flags == STOCK
        or _is_any_autocast_enabled()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _len_torch_dispatch_stack()
        or _is_tracing()
        or type(norm) is SyncBatchNorm
    ):
        return _run_any_call(x, weight, bias, norm, residual, options)
    return _run_eagerly(x, weight, bias, norm, residual, options, flags)


def _run_eagerly(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm: Norm | None,
    residual: Tensor | None,
    options: Options,
    flags: int,
) -> Tensor:
    gamma, beta, mean, var, tracked, eps, momentum, mode = (
        NO_NORM if norm is None else read_norm(norm)
    )
    flags |= mode | tf32_flag(x)
    if residual is x:
        residual = None
        flags |= RESIDUAL_IS_X
    settings = pack_settings(options, eps, momentum, flags)
    try:
        if is_grad_enabled() and _any_requires_grad(weight, x, bias, residual, gamma, beta):
            rest = (mean, var, tracked, settings, options, eps, flags)
            return differentiable_block(x, weight, bias, residual, gamma, beta, rest)
        return infer(x, weight, bias, residual, gamma, beta, mean, var, tracked, settings)
    except RuntimeError as error:
        raise_if_out_of_memory(error)
        raise


def _run_any_call(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm: Norm | None,
    residual: Tensor | None,
    options: Options,
) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, but is a {type(x).__name__}")
    if stock_reason(x) is not None:
        return stock_block(x, weight, bias, norm, residual, options)
    device_type = "cuda" if x.is_cuda else "cpu"
    if not torch.is_autocast_enabled(device_type):
        return _run_kernels(x, weight, bias, norm, residual, options, _backends.forced)

    # Stock PyTorch's convolution returns `narrow`, and adding the residual may promote that.
    narrow = torch.get_autocast_dtype(device_type)
    flags = _backends.forced | AUTOCAST | ALLOW_TF32
    if residual is not None and x.dtype == residual.dtype == torch.float32:
        return _run_kernels(x, weight, bias, norm, residual, options, flags)
    if norm is None and x.dtype != narrow:  # A norm must see x before it is rounded.
        x = x.to(narrow)
    if x.dtype == narrow and (residual is None or residual.dtype == narrow):
        return _run_kernels(x, weight, bias, norm, residual, options, flags)
    check_shapes(x, weight, residual, options)
    y = _run_kernels(x, weight, bias, norm, None, (*options[:5], 1.0), flags).to(narrow)
    return activate(y if residual is None else y + residual, options[5])


def _run_kernels(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm: Norm | None,
    residual: Tensor | None,
    options: Options,
    flags: int,
) -> Tensor:
    synchronised = isinstance(norm, SyncBatchNorm) and shares_statistics(norm)
    traced = is_dynamo_compiling() or type(x) is not Tensor or _len_torch_dispatch_stack() > 0
    if not (synchronised or traced):
        return _run_eagerly(x, weight, bias, norm, residual, options, flags)

    state = NO_NORM if norm is None else read_norm(norm)
    gamma, beta, mean, var, _, eps, _, mode = state
    if residual is x:
        residual = None
        flags |= RESIDUAL_IS_X
    operands = (x, weight, bias, residual, gamma, beta)
    if isinstance(norm, SyncBatchNorm) and synchronised:
        y: Tensor = sync_block(operands, state, options, flags, norm.process_group)
    elif mode & BATCH_STATISTICS:
        flags |= mode & ~CUMULATIVE_AVERAGE
        y, _, statistics = _operators.conv_block(*operands, None, None, *options, eps, flags)
        update_buffers(state, statistics.detach(), statistics.new_full((), x.numel()))
    else:
        y, _, _ = _operators.conv_block(*operands, mean, var, *options, eps, flags | mode)
    return y
