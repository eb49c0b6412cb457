"""The unfused block, and how far from its float64 result a right answer may be."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import nn

_NORMS = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)


class UnfusedBlock(nn.Module):
    def __init__(self, channels: int, kernel_size: int, dilation: int) -> None:
        super().__init__()
        self.norm: nn.Module = nn.BatchNorm1d(channels)
        self.conv: nn.Module = nn.Conv1d(
            channels, channels, kernel_size, dilation=dilation, padding="same"
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y: torch.Tensor = x + self.conv(torch.relu(self.norm(x)))
        return y


def scramble_norms(model: nn.Module) -> list[str]:
    """Moves every norm far from its defaults, at which a kernel can ignore it and still pass.

    Returns the names of the norms' tensors.
    """
    names = []
    for prefix, norm in model.named_modules():
        if not isinstance(norm, _NORMS):
            continue
        for name, tensor in norm.state_dict().items():
            names.append(f"{prefix}.{name}".lstrip("."))
            if tensor.is_floating_point():
                tensor.uniform_(0.5, 2.0)
                if name != "running_var":
                    tensor.mul_(torch.randint_like(tensor, 2) * 2 - 1)
    return names


def signed_like(x: torch.Tensor) -> torch.Tensor:
    """Random values of both signs, whose mean is not 0 and whose variance is not 1."""
    return torch.empty_like(x).normal_(0.5, 1.5)


@contextmanager
def without_cudnn() -> Iterator[None]:
    """For float64 runs, where cuDNN would spend seconds choosing among slow algorithms."""
    before = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before


def tolerance(dtype: torch.dtype, tf32: bool) -> float:
    """The error that rounding can explain, as a share of the largest right value."""
    if dtype == torch.bfloat16:
        return 2e-2
    if dtype == torch.float16:
        return 4e-3
    return 2e-3 if tf32 else 3e-5


@dataclass(frozen=True)
class Difference:
    """How a tensor differs from the right one, wherever that is finite."""

    actual: torch.Tensor
    right: torch.Tensor
    errors: torch.Tensor
    scale: float

    @classmethod
    def of(cls, actual: torch.Tensor, right: torch.Tensor) -> "Difference":
        actual, right = actual.detach(), right.detach().double()
        errors = (actual - right).abs().nan_to_num(nan=torch.inf, posinf=torch.inf)
        scale = float(right.nan_to_num(0, 0, 0).abs().max()) or 1.0
        return cls(actual, right, errors.where(right.isfinite(), 0), scale)

    @property
    def error(self) -> float:
        """The largest error, as a share of the largest right value."""
        return float(self.errors.max()) / self.scale

    def describe(self, allowed: float) -> str:
        wrong = self.errors > allowed * self.scale
        worst = tuple(map(int, torch.unravel_index(self.errors.argmax(), self.errors.shape)))
        text = (
            f"{int(wrong.sum())} of {wrong.numel()} values are off by more than "
            f"{allowed * self.scale:.2g}. The worst, at {list(worst)}, is "
            f"{float(self.actual[worst]):.6g} and should be {float(self.right[worst]):.6g}."
        )
        if wrong.dim() > 1:
            spans = (_spans(wrong.movedim(d, 0).flatten(1).any(1)) for d in range(wrong.dim()))
            text += f" All lie in [{', '.join(spans)}]."
        return text


def _spans(flags: torch.Tensor) -> str:
    """The set flags as slices, such as "0:2 and 1022:1024"."""
    edges = nn.functional.pad(flags.int(), (1, 1)).diff().nonzero().flatten().tolist()
    if len(edges) > 6:
        edges = [edges[0], edges[-1]]
    return " and ".join(f"{edges[i]}:{edges[i + 1]}" for i in range(0, len(edges), 2))
