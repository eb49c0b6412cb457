"""The least time that a GPU allows a whole model's inference."""

import copy

import torch
from torch import Tensor, nn

from atrous._cli.bench.floor import Rates


def needed_multiply_adds(model: nn.Module, sample: Tensor) -> tuple[int, int]:
    """For one sample, with the size of its output. Positions that a crop makes useless don't count.

    A position is needed from the first to the last that the output has a gradient for.
    """
    model = copy.deepcopy(model).double()  # Far positions have tiny gradients.
    calls: list[tuple[nn.Module, Tensor]] = []
    for layer in model.modules():
        if isinstance(layer, nn.Conv1d | nn.ConvTranspose1d):
            layer.register_forward_hook(lambda layer, _, y: calls.append((layer, y)))
    with torch.backends.cudnn.flags(enabled=False):  # Its search is slow, and not all are exact.
        output = model(sample.double())
        gradients = torch.autograd.grad(output, [y for _, y in calls], torch.rand_like(output))
    total = 0
    for (layer, _), gradient in zip(calls, gradients, strict=True):
        positions = gradient.abs().sum((0, 1)).nonzero()
        length = int(positions[-1] - positions[0]) + 1
        total += length * layer.weight.numel() // (layer.stride[0] if layer.transposed else 1)
    return total, output.numel()


def floor_seconds(model: nn.Module, x: Tensor, rates: Rates) -> float:
    """Reading the input and writing the output once, or the multiply-adds in fp16."""
    multiply_adds, outputs = needed_multiply_adds(model, x[:1])
    moved = x.nbytes + len(x) * outputs * x.itemsize
    return max(2 * len(x) * multiply_adds / rates.flops["fp16"], moved / rates.bytes_per_second)
