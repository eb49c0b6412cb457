"""Makes stock convolutions round as TF32 does. Allowing TF32 is not enough: cuDNN may decline."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

DROPPED_BITS = 13
# How many of each operator's first arguments are multiplied.
OPERANDS = {torch.ops.aten.convolution.default: 2, torch.ops.aten.convolution_backward.default: 3}


def to_tf32(x: Tensor) -> Tensor:
    """The nearest value of ten fraction bits, for finite float32 values."""
    bits = x.view(torch.int32) + (1 << (DROPPED_BITS - 1))
    return (bits & -(1 << DROPPED_BITS)).view(torch.float32)


class Tf32Operands(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        count = OPERANDS.get(func, 0)
        return func(*map(to_tf32, args[:count]), *args[count:], **(kwargs or {}))
