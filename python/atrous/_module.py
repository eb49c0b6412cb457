"""The drop-in module."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import Conv1d, functional

from atrous._backends import note_stock
from atrous._block import run_block
from atrous._functional import whole_number
from atrous._hooks import has_global_hooks, is_intercepted
from atrous._norm import NORM_TYPES

torch.fx.wrap("run_block")  # torch.fx records the call instead of following its branches.


class DilatedResidualBlock(nn.Module):
    """`x + conv(relu(norm(x)))`, fused, for `x` of shape (N, channels, L).

    `norm` is a BatchNorm1d and `conv` is a Conv1d with "same" padding. They take the arguments of
    the same names. While either has a hook, or is replaced by a layer of another kind, the block
    calls them one by one.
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
        children: dict[str, Any] = self._modules  # Module.__getattr__ is slow.
        norm, conv = children["norm"], children["conv"]
        if (
            type(conv) is not Conv1d
            or type(norm) not in NORM_TYPES
            or (layout := conv.__dict__)["padding"] != "same"
            or layout["groups"] != 1
            or layout["padding_mode"] != "zeros"
            or is_intercepted(norm)
            or is_intercepted(conv)
            or has_global_hooks()
        ):
            return self._forward_unfused(x)
        try:
            parameters = layout["_parameters"]
            weight, bias = parameters["weight"], parameters["bias"]
        except KeyError:  # FSDP and DataParallel turn parameters into plain attributes.
            weight, bias = conv.weight, conv.bias
        dilation = layout["dilation"][0]
        span = (layout["kernel_size"][0] - 1) * dilation
        left = span // 2
        return run_block(x, weight, bias, norm, x, dilation, left, span - left, 0.0, 1.0, 1.0)

    def _forward_unfused(self, x: Tensor) -> Tensor:
        if x.dim() != 3:
            raise RuntimeError(f"x has shape {tuple(x.shape)}, but must have shape (N, C, L)")
        branch: Tensor = self.conv(functional.relu(self.norm(x)))
        note_stock()
        if branch.shape != x.shape:
            raise RuntimeError(
                f"conv returns shape {tuple(branch.shape)}, but x has shape {tuple(x.shape)}"
            )
        return x + branch
