"""The description of one convolution with the steps around it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class ActivationKind(NamedTuple):
    """An activation in stock PyTorch. Each function takes the activation's parameter last."""

    name: Callable[[float], str]
    value: Callable[[Tensor, float], Tensor]
    input_gradient: Callable[[Tensor, Tensor, float], Tensor]  # From the output and its gradient.


def _leaky_relu_name(slope: float) -> str:
    return f"leaky_relu({slope:g})" if slope else "relu"


def _leaky_relu(x: Tensor, slope: float) -> Tensor:
    return functional.leaky_relu(x, slope) if slope else functional.relu(x)


def _leaky_relu_gradient(y: Tensor, dy: Tensor, slope: float) -> Tensor:
    return torch.where(y > 0, dy, dy * slope) if slope else torch.where(y <= 0, 0, dy)


# Numbered as Activation::Kind in include/atrous/problem.hpp.
LEAKY_RELU, GELU, GELU_TANH, SILU, ELU, TANH, SIGMOID, PRELU, SNAKE = range(9)
# Those that a block takes. A network takes all.
KINDS = (ActivationKind(_leaky_relu_name, _leaky_relu, _leaky_relu_gradient),)


class Activation(NamedTuple):
    kind: int
    parameter: float

    def is_identity(self) -> bool:
        return self.kind == LEAKY_RELU and self.parameter == 1

    def name(self) -> str:
        return KINDS[self.kind].name(self.parameter)

    def value(self, x: Tensor) -> Tensor:
        return x if self.is_identity() else KINDS[self.kind].value(x, self.parameter)

    def input_gradient(self, y: Tensor, dy: Tensor) -> Tensor:
        return KINDS[self.kind].input_gradient(y, dy, self.parameter)


IDENTITY = Activation(LEAKY_RELU, 1.0)
RELU = Activation(LEAKY_RELU, 0.0)


class Layer(NamedTuple):
    """`post(mid(conv1d(pad(pre(norm(x))))) + residual)`, less what the tensors themselves tell."""

    dilation: int = 1
    pad_left: int = 0
    pad_right: int = 0
    pre: Activation = IDENTITY
    mid: Activation = IDENTITY
    post: Activation = IDENTITY

    def growth(self, kernel_size: int) -> int:
        """The output's length less the input's."""
        return self.pad_left + self.pad_right - (kernel_size - 1) * self.dilation

    def operator_arguments(self) -> tuple[int, int, int, float, float, float]:
        """The six scalars of `torch.ops.atrous.conv_block`, whose schema is a stored format."""
        slopes = self.pre.parameter, self.mid.parameter, self.post.parameter
        return self.dilation, self.pad_left, self.pad_right, *slopes


def layer_of_operator(dilation: Any, pad_left: Any, pad_right: Any, *slopes: float) -> Layer:
    """The inverse of `Layer.operator_arguments`."""
    pre, mid, post = [Activation(LEAKY_RELU, slope) for slope in slopes]
    return Layer(dilation, pad_left, pad_right, pre, mid, post)


def same_padding(kernel_size: int, dilation: int) -> tuple[int, int]:
    span = (kernel_size - 1) * dilation
    return span // 2, span - span // 2
