"""Reads a BatchNorm module as calling it would, and updates its running statistics."""

from typing import Any

from torch import Tensor, nn

from atrous._native import BATCH_STATISTICS, CUMULATIVE_AVERAGE, RUNNING_STATISTICS

Norm = nn.BatchNorm1d | nn.SyncBatchNorm
NORM_TYPES = (nn.BatchNorm1d, nn.SyncBatchNorm)

# gamma, beta, running_mean, running_var, num_batches_tracked, eps, momentum, flags
NormState = tuple[Any, Any, Any, Any, Any, float, float, int]
NO_NORM: NormState = (None, None, None, None, None, 0.0, 0.0, 0)


def read_norm(norm: Norm) -> NormState:
    """The buffers are None unless this call reads or updates them."""
    attributes = norm.__dict__  # Reading a module's attributes the usual way is slow.
    try:
        parameters, buffers = attributes["_parameters"], attributes["_buffers"]
        gamma, beta = parameters["weight"], parameters["bias"]
        mean, var = buffers["running_mean"], buffers["running_var"]
        tracked = buffers["num_batches_tracked"]
        is_elsewhere = (
            "weight" in attributes
            or "bias" in attributes
            or "running_mean" in attributes
            or "running_var" in attributes
            or "num_batches_tracked" in attributes
        )
    except KeyError:  # FSDP and DataParallel turn parameters into plain attributes.
        is_elsewhere = True
    if is_elsewhere:
        gamma, beta = norm.weight, norm.bias
        mean, var, tracked = norm.running_mean, norm.running_var, norm.num_batches_tracked
    eps = attributes["eps"]
    if not attributes["training"] and (mean is not None or var is not None):
        return gamma, beta, mean, var, None, eps, 0.0, RUNNING_STATISTICS
    if eps <= 0:
        raise ValueError(f"batch statistics need a positive eps, but it is {eps}")
    if not (attributes["training"] and attributes["track_running_stats"]):
        return gamma, beta, None, None, None, eps, 0.0, BATCH_STATISTICS
    momentum = attributes["momentum"]
    if momentum is not None:
        return gamma, beta, mean, var, tracked, eps, momentum, BATCH_STATISTICS
    flags = BATCH_STATISTICS if tracked is None else BATCH_STATISTICS | CUMULATIVE_AVERAGE
    return gamma, beta, mean, var, tracked, eps, 0.0, flags


def update_buffers(state: NormState, statistics: Tensor, count: Tensor) -> None:
    """Folds in the means and unbiased variances of `count` values, where the kernels could not."""
    _, _, mean, var, tracked, _, momentum, flags = state
    if tracked is not None:
        tracked.add_(1)
    if mean is not None:
        share = 1 / tracked if flags & CUMULATIVE_AVERAGE else momentum
        for buffer, value in ((mean, statistics[0]), (var, statistics[1])):
            average = (1 - share) * buffer.float() + share * value
            buffer.copy_(average.where(count > 0, buffer))
