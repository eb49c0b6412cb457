"""The strongest peer: a model rewritten in fp16 and channels-last, to be compiled and replayed."""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional


class ChannelsLastConv(nn.Module):
    """PyTorch has a channels-last layout only in two dimensions, so the height is 1."""

    def __init__(self, conv: nn.Conv1d) -> None:
        super().__init__()
        weight = conv.weight.detach().unsqueeze(2)
        self.weight = nn.Buffer(weight.contiguous(memory_format=torch.channels_last))
        self.bias = conv.bias
        self.geometry = (1, *conv.stride), (0, *conv.padding), (1, *conv.dilation), conv.groups

    def forward(self, x: Tensor) -> Tensor:
        image = x.unsqueeze(2).contiguous(memory_format=torch.channels_last)
        return functional.conv2d(image, self.weight, self.bias, *self.geometry).squeeze(2)


def rewrite(model: nn.Module, x: Tensor) -> tuple[nn.Module, Tensor]:
    """The model for inference, and its input already cast and transposed."""
    model = copy.deepcopy(model)
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Conv1d):
                setattr(parent, name, ChannelsLastConv(child))
    return model.half(), x.half().mT.contiguous().mT
