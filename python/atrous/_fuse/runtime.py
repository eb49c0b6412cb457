"""The tests that generated code makes on real tensors before it runs a block."""

import torch
from torch import Tensor, nn
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_compiling
from torch.nn import functional

_PLAIN = (Tensor, nn.Parameter)


class FunctionalNorm:
    """The arguments of `F.batch_norm`, laid out as in the module that a block expects."""

    def __init__(
        self,
        mean: Tensor | None,
        var: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
    ) -> None:
        self.bias, self.running_mean, self.running_var = bias, mean, var
        self.num_batches_tracked = None
        self._arguments = mean, var, weight, bias, training, momentum, eps
        self.weight, self.training, self.momentum, self.eps = weight, training, momentum, eps
        self.track_running_stats = mean is not None

    def __call__(self, x: Tensor) -> Tensor:
        return functional.batch_norm(x, *self._arguments)


def is_ordinary(x: Tensor, weight: Tensor, dilation: int, padding: int) -> bool:
    """Whether `x` is a batch that gives some output, and no subclass has a say in the result."""
    if not ((type(x) in _PLAIN and type(weight) in _PLAIN) or is_compiling()):
        return False
    shape = x.shape
    return len(shape) == 3 and 0 < shape[2] > dilation * (weight.shape[2] - 1) - padding


def can_add(x: Tensor, weight: Tensor, dilation: int, padding: int, residual: object) -> bool:
    """Whether the sum with `residual` has the convolution's own shape, type and layout."""
    if not isinstance(residual, Tensor) or (type(residual) not in _PLAIN and not is_compiling()):
        return False
    batch, _, length = x.shape
    channels, _, taps = weight.shape
    return (
        residual.shape == (batch, channels, length + padding - dilation * (taps - 1))
        and residual.dtype is x.dtype
        and (
            residual.is_contiguous() or residual.stride(0) > residual.stride(1) > residual.stride(2)
        )
    )


def autocast_narrows(x: Tensor) -> bool:
    """Whether `conv(x) += residual` has a narrower type than `conv(x) + residual`."""
    return _is_any_autocast_enabled() and x.dtype != torch.get_autocast_dtype(x.device.type)


def keep(x: Tensor) -> Tensor:
    """A copy for the backward pass, where stock PyTorch would let the forward overwrite `x`."""
    return x.clone() if torch.is_grad_enabled() else x


def keep_unless_saved(x: Tensor, norm: object) -> Tensor:
    """`keep`, before a step that saves `x` in stock PyTorch too whenever it has a gradient."""
    if not torch.is_grad_enabled() or x.requires_grad:
        return x
    gamma = getattr(norm, "weight", None)
    return x if gamma is not None and gamma.requires_grad else x.clone()
