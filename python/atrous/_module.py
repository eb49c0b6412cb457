"""The drop-in module."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _is_tracing
from torch._jit_internal import is_scripting
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy
from torch.nn import Conv1d, functional

from atrous._backends import note_stock
from atrous._block import run_block, run_layer
from atrous._checkpointing import recall
from atrous._functional import whole_number
from atrous._interception import is_intercepted, layers_are_stock
from atrous._layer import RELU, Layer, same_padding
from atrous._norm import NORM_TYPES

torch.fx.wrap("run_block")  # torch.fx records the call instead of following its branches.


class DilatedResidualBlock(nn.Module):
    """`x + conv(relu(norm(x)))`, fused, for `x` of shape (N, channels, L).

    `norm` is a BatchNorm1d and `conv` is a Conv1d with "same" padding. They take the arguments of
    the same names. While either has a hook or a patch, or is replaced by a layer of another kind,
    the block calls them one by one.
    """

    def __init__(
        self,
        channels: int,
        kernel_size: int = 3,
        dilation: int = 1,
        *,
        bias: bool = True,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        channels = whole_number("channels", channels, 1)
        self.norm = nn.BatchNorm1d(
            channels, eps, momentum, affine, track_running_stats, device=device, dtype=dtype
        )
        self.conv = nn.Conv1d(
            channels,
            channels,
            whole_number("kernel_size", kernel_size, 1),
            padding="same",
            dilation=whole_number("dilation", dilation, 1),
            bias=bias,
            device=device,
            dtype=dtype,
        )

    def forward(self, x: Tensor) -> Tensor:
        if not is_scripting():
            return self._forward_fused(x)
        return self._forward_unfused(x)

    def _forward_fused(self, x: Tensor) -> Tensor:
        state: dict[str, Any] = self.__dict__
        if type(self) is DilatedResidualBlock and "norm" not in state and "conv" not in state:
            children = state["_modules"]  # Module.__getattr__ is slow.
            norm, conv = children["norm"], children["conv"]
        else:
            norm, conv = self.norm, self.conv
        is_readable = _is_plain(conv) and type(norm) in NORM_TYPES and not is_intercepted(norm)
        is_readable = is_readable and layers_are_stock()
        if not recall(self, is_readable, is_readable):
            note_stock()
            return self._forward_unfused(x)
        layout = conv.__dict__
        parameters = layout["_parameters"]
        weight, bias = parameters.get("weight"), parameters.get("bias")
        # FSDP and DataParallel turn parameters into plain attributes.
        if weight is None or "bias" not in parameters or "weight" in layout or "bias" in layout:
            weight, bias = conv.weight, conv.bias
        if type(x) is Tensor and not is_dynamo_compiling() and not _is_tracing():
            layer = _known_layer(weight.shape[-1], layout["dilation"][0])
        else:
            layer = _layer(int(weight.shape[-1]), layout["dilation"][0])
        if isinstance(x, Proxy):
            return run_block(x, weight, bias, norm, x, *layer.operator_arguments())
        return run_layer(x, weight, bias, norm, x, layer)

    def _forward_unfused(self, x: Tensor) -> Tensor:
        if x.dim() != 3:
            raise RuntimeError(f"x has shape {_text(x)}, but must have shape (N, C, L)")
        branch: Tensor = self.conv(functional.relu(self.norm(x)))
        if branch.shape != x.shape:
            raise RuntimeError(f"conv returns shape {_text(branch)}, but x has shape {_text(x)}")
        return x + branch


def _is_plain(conv: Any) -> bool:
    """Whether the kernels do what calling `conv` would."""
    if type(conv) is not Conv1d:
        return False
    layout = conv.__dict__
    dilation = layout["dilation"]
    return (
        layout["padding"] == "same"
        and layout["padding_mode"] == "zeros"
        and layout["groups"] == 1
        and layout["stride"] == (1,)
        and isinstance(dilation, tuple)
        and len(dilation) == 1
        and not is_intercepted(conv)
    )


def _layer(kernel_size: int, dilation: int) -> Layer:
    return Layer(dilation, *same_padding(kernel_size, dilation), pre=RELU)


_known_layer = functools.lru_cache(maxsize=1024)(_layer)


def _text(tensor: Tensor) -> str:
    """The shape as a tuple, in a way that TorchScript compiles."""
    return "(" + ", ".join([str(size) for size in tensor.shape]) + ")"
