"""The unfused block, and comparisons of whole modules."""

import copy

import torch
from block_cases import scramble
from torch import nn

import atrous


class StockBlock(nn.Module):
    def __init__(self, norm, conv):
        super().__init__()
        self.norm, self.conv = norm, conv

    def forward(self, x):
        return x + self.conv(torch.relu(self.norm(x)))


def make_pair(device, channels=8, kernel_size=3, dilation=2, **options):
    """A fused block with a scrambled norm, and an unfused copy of it."""
    block = atrous.DilatedResidualBlock(channels, kernel_size, dilation, device=device, **options)
    scramble(block.norm)
    return block, StockBlock(copy.deepcopy(block.norm), copy.deepcopy(block.conv))


def step(model, x, call=None):
    """One forward and backward pass: the output, all gradients and all buffers."""
    x = x.detach().requires_grad_()
    model.zero_grad()
    y = model(x) if call is None else call(x)
    dy = torch.arange(y.numel(), device=y.device).view(y.shape).float().sin()
    y.backward(dy.to(y.dtype))
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    return {"y": y.detach(), "dx": x.grad, **gradients, **buffers_of(model)}


def buffers_of(model):
    return {name: buffer.clone() for name, buffer in model.named_buffers()}


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def assert_identical(actual, expected):
    assert_close(actual, expected, tolerance=0)


def assert_same_step(block, stock, x, call=None):
    """Needs TF32 off."""
    assert_close(step(block, x, call), step(stock, x))
