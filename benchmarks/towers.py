"""Networks shaped like Basenji's dilated tower, a 1-D ResNet, Vocos and SEGAN, in stock PyTorch."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional


class BasenjiBlock(nn.Module):
    def __init__(self, channels: int, dilation: int) -> None:
        super().__init__()
        inner = channels // 2
        self.branch = nn.Sequential(
            nn.GELU(),
            nn.Conv1d(channels, inner, 3, padding=dilation, dilation=dilation, bias=False),
            nn.BatchNorm1d(inner),
            nn.GELU(),
            nn.Conv1d(inner, channels, 1, bias=False),
            nn.BatchNorm1d(channels),
        )

    def forward(self, x: Tensor) -> Tensor:
        branch: Tensor = self.branch(x)
        return x + branch


def basenji_tower(channels: int = 768, blocks: int = 11) -> nn.Module:
    """Basenji2's dilated residual tower (Kelley 2020), without dropout."""
    return nn.Sequential(*(BasenjiBlock(channels, round(1.5**i)) for i in range(blocks)))


class ResNetBlock(nn.Module):
    def __init__(self, inputs: int, channels: int, kernel_size: int, stride: int) -> None:
        super().__init__()
        padding = kernel_size // 2
        self.conv1 = nn.Conv1d(inputs, channels, kernel_size, stride, padding, bias=False)
        self.norm1 = nn.BatchNorm1d(channels)
        self.conv2 = nn.Conv1d(channels, channels, kernel_size, 1, padding, bias=False)
        self.norm2 = nn.BatchNorm1d(channels)
        self.relu = nn.ReLU(inplace=True)
        self.shortcut: nn.Module = nn.Identity()
        if stride > 1:
            projection = nn.Conv1d(inputs, channels, 1, stride, bias=False)
            self.shortcut = nn.Sequential(projection, nn.BatchNorm1d(channels))

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.relu(self.norm1(self.conv1(x)))
        y = self.norm2(self.conv2(y))
        y += self.shortcut(x)
        return functional.relu(y, inplace=True)


def resnet(leads: int = 12, channels: int = 64, blocks: int = 3, classes: int = 71) -> nn.Module:
    """A ResNet (He et al. 2016) for electrocardiograms: from (N, leads, L) to (N, classes)."""
    network = nn.Sequential(
        nn.Conv1d(leads, channels, 15, 2, 7, bias=False),
        nn.BatchNorm1d(channels),
        nn.ReLU(inplace=True),
        nn.MaxPool1d(3, 2, 1),
    )
    for stride in (1, 2, 2, 2):
        network.append(ResNetBlock(channels, channels * stride, 5, stride))
        channels *= stride
        network.extend(ResNetBlock(channels, channels, 5, 1) for _ in range(blocks - 1))
    return network.extend([nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(channels, classes)])


class ConvNeXtBlock(nn.Module):
    def __init__(self, channels: int, scale: float) -> None:
        super().__init__()
        self.depthwise = nn.Conv1d(channels, channels, 7, padding=3, groups=channels)
        self.norm = nn.LayerNorm(channels, eps=1e-6)
        self.widen = nn.Linear(channels, 3 * channels)
        self.narrow = nn.Linear(3 * channels, channels)
        self.scale = nn.Parameter(torch.full((channels,), scale))

    def forward(self, x: Tensor) -> Tensor:
        y = self.norm(self.depthwise(x).transpose(1, 2))
        branch: Tensor = self.scale * self.narrow(functional.gelu(self.widen(y)))
        return x + branch.transpose(1, 2)


def convnext_stack(bands: int = 100, channels: int = 512, blocks: int = 8) -> nn.Module:
    """The ConvNeXt blocks of Vocos (Siuzdak 2024), after its stem."""
    stem = nn.Conv1d(bands, channels, 7, padding=3)
    return nn.Sequential(stem, *(ConvNeXtBlock(channels, 1 / blocks) for _ in range(blocks)))


SEGAN_CHANNELS = (1, 16, 32, 32, 64, 64, 128, 128, 256, 256, 512, 1024)


def segan_encoder() -> nn.Module:
    """The encoder of SEGAN (Pascual et al. 2017): long strided filters, on ever shorter rows."""
    network = nn.Sequential()
    for inputs, outputs in pairwise(SEGAN_CHANNELS):
        network.extend([nn.Conv1d(inputs, outputs, 31, 2, 15), nn.PReLU(outputs)])
    return network


def segan_decoder() -> nn.Module:
    """The encoder's mirror image, without SEGAN's skip connections and noise."""
    network = nn.Sequential()
    for inputs, outputs in pairwise(reversed(SEGAN_CHANNELS)):
        network.extend([nn.ConvTranspose1d(inputs, outputs, 32, 2, 15), nn.PReLU(outputs)])
    return network
