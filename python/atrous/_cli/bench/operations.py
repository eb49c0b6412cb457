"""The layers that a workload can be, each in stock PyTorch and on our kernels."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import atrous
from atrous._cli.reference import UnfusedBlock

_VOCODER_SLOPE = 0.1


class _Normless(nn.Module):
    def __init__(self, channels: int, kernel_size: int, dilation: int) -> None:
        super().__init__()
        self.dilation = dilation
        self.conv = nn.Conv1d(channels, channels, kernel_size, dilation=dilation, padding="same")

    def fused(self, x: Tensor, **slopes: float) -> Tensor:
        weight, bias = self.conv.weight, self.conv.bias
        return atrous.conv_block(
            x, weight, bias, dilation=self.dilation, padding="same", norm=None, residual=x, **slopes
        )


class _LeakyRelu(_Normless):
    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = x + self.conv(nn.functional.leaky_relu(x, _VOCODER_SLOPE))
        return y


class _FusedLeakyRelu(_Normless):
    def forward(self, x: Tensor) -> Tensor:
        return self.fused(x, pre_slope=_VOCODER_SLOPE)


class _ReluAfter(_Normless):
    def forward(self, x: Tensor) -> Tensor:
        return x + torch.relu(self.conv(x))


class _FusedReluAfter(_Normless):
    def forward(self, x: Tensor) -> Tensor:
        return self.fused(x, mid_slope=0)


@dataclass(frozen=True)
class Operation:
    """Both modules take the channels, kernel size and dilation, and have the same state dict."""

    stock: Callable[[int, int, int], nn.Module]
    fused: Callable[[int, int, int], nn.Module]
    has_norm: bool = False
    activates_result: bool = False


DEFAULT_OPERATION = "norm-relu"
OPERATIONS = {
    DEFAULT_OPERATION: Operation(UnfusedBlock, atrous.DilatedResidualBlock, has_norm=True),
    "leaky-relu": Operation(_LeakyRelu, _FusedLeakyRelu),
    "relu-after": Operation(_ReluAfter, _FusedReluAfter, activates_result=True),
}
