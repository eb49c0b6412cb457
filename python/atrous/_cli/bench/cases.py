"""One cell of the benchmark, and the modules that compete in it."""

from dataclasses import dataclass

import torch
from torch import nn

from atrous._cli.bench.operations import DEFAULT_OPERATION, OPERATIONS, Operation
from atrous._cli.options import DTYPES, Shape
from atrous._cli.timing import Call

MODES = ("inference", "train-forward", "train-step")
PEERS = ("eager", "compiled", "channels-last", "conv-alone")
COMPILED_PEERS = ("compiled", "channels-last")
_CHANNELS_LAST_PEERS = ("channels-last", "conv-alone")


@dataclass(frozen=True)
class Case:
    workload: str
    shape: Shape
    dtype: str
    mode: str
    operation: str = DEFAULT_OPERATION

    @property
    def training(self) -> bool:
        return self.mode != "inference"

    def __str__(self) -> str:
        return f"{self.workload}, {self.dtype}, {self.mode}"

    def admits(self, contender: str) -> bool:
        return not (self.training and contender in _CHANNELS_LAST_PEERS)

    def empty_input(self, device: torch.device) -> torch.Tensor:
        return torch.empty(self.shape.of_input, dtype=DTYPES[self.dtype], device=device)

    def input_for(self, contender: str, x: torch.Tensor) -> torch.Tensor:
        """A copy of `x`. Channels-last peers get theirs already transposed."""
        if contender in _CHANNELS_LAST_PEERS:
            return x.unsqueeze(2).clone(memory_format=torch.channels_last)
        return x.clone().requires_grad_(self.training)

    def module_for(self, contender: str, device: torch.device) -> nn.Module:
        """The module of a peer, before any compiling, or of one of our back ends."""
        operation = OPERATIONS[self.operation]
        with device:
            if contender in _CHANNELS_LAST_PEERS:
                module = _channels_last(operation, self.shape, conv_alone=contender == "conv-alone")
            elif contender in PEERS:
                module = operation.stock(*self.shape.of_block)
            else:
                module = operation.fused(*self.shape.of_block)
        return module.to(DTYPES[self.dtype]).train(self.training)

    def call(self, module: nn.Module, x: torch.Tensor, dy: torch.Tensor) -> Call:
        """The work to time. No autograd graph outlives it."""
        if self.mode == "inference":
            return lambda: module(x)
        if self.mode == "train-forward":
            return lambda: module(x).detach()
        leaves = (x, *module.parameters())
        return lambda: torch.autograd.grad(module(x), leaves, dy)


def _channels_last(operation: Operation, shape: Shape, conv_alone: bool) -> nn.Module:
    # PyTorch has a channels-last layout only in two dimensions, so the height is 1.
    channels, kernel_size, dilation = shape.of_block
    conv = nn.Conv2d(
        channels,
        channels,
        (1, kernel_size),
        dilation=(1, dilation),
        padding="same",
        bias=not conv_alone,
    )
    conv.weight.data = conv.weight.data.contiguous(memory_format=torch.channels_last)
    if conv_alone:
        return conv
    block = operation.stock(*shape.of_block)
    block.conv = conv
    if operation.has_norm:
        block.norm = nn.BatchNorm2d(channels)
    return block
