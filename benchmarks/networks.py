"""Networks shaped like HiFi-GAN, a TCN, BPNet and MS-TCN, and towers, in stock PyTorch."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.parametrizations import weight_norm

SLOPE = 0.1


def same_length(channels: tuple[int, int], kernel_size: int, dilation: int = 1) -> nn.Module:
    padding = dilation * (kernel_size - 1) // 2
    return weight_norm(nn.Conv1d(*channels, kernel_size, padding=padding, dilation=dilation))


class VocoderBlock(nn.Module):
    def __init__(self, channels: int, kernel_size: int) -> None:
        super().__init__()
        widths = channels, channels
        self.dilated = nn.ModuleList(same_length(widths, kernel_size, d) for d in (1, 3, 5))
        self.plain = nn.ModuleList(same_length(widths, kernel_size) for _ in self.dilated)

    def forward(self, x: Tensor) -> Tensor:
        for dilated, plain in zip(self.dilated, self.plain, strict=True):
            hidden = dilated(functional.leaky_relu(x, SLOPE))
            x = x + plain(functional.leaky_relu(hidden, SLOPE))
        return x


class Vocoder(nn.Module):
    """HiFi-GAN V1's generator (Kong et al. 2020): from (N, 80, L) to (N, 1, 256 L)."""

    def __init__(self, channels: int = 512) -> None:
        super().__init__()
        self.stem = same_length((80, channels), 7)
        self.upsamplers, self.stages = nn.ModuleList(), nn.ModuleList()
        for rate in (8, 8, 2, 2):
            upsampler = nn.ConvTranspose1d(channels, channels // 2, 2 * rate, rate, rate // 2)
            channels //= 2
            self.upsamplers.append(weight_norm(upsampler))
            self.stages.append(nn.ModuleList(VocoderBlock(channels, k) for k in (3, 7, 11)))
        self.head = same_length((channels, 1), 7)

    def forward(self, mel: Tensor) -> Tensor:
        x = self.stem(mel)
        for upsampler, blocks in zip(self.upsamplers, self.stages, strict=True):
            x = upsampler(functional.leaky_relu(x, SLOPE))
            first, *others = (block(x) for block in blocks)
            x = sum(others, first) / len(blocks)
        return torch.tanh(self.head(functional.leaky_relu(x)))


class DropFuture(nn.Module):
    """Makes a convolution causal, by dropping the outputs of its right padding."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def forward(self, x: Tensor) -> Tensor:
        return x[:, :, : -self.count].contiguous()


class TemporalLevel(nn.Module):
    def __init__(self, inputs: int, channels: int, kernel_size: int, dilation: int) -> None:
        super().__init__()
        reach = dilation * (kernel_size - 1)
        self.branch = nn.Sequential()
        for width in (inputs, channels):
            conv = nn.Conv1d(width, channels, kernel_size, padding=reach, dilation=dilation)
            self.branch.extend([weight_norm(conv), DropFuture(reach), nn.ReLU(), nn.Dropout(0.1)])
        self.shortcut = nn.Conv1d(inputs, channels, 1) if inputs != channels else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.branch(x) + self.shortcut(x))


def temporal_network(inputs: int = 32, channels: int = 128, levels: int = 8) -> nn.Module:
    """A temporal convolutional network (Bai et al. 2018), with kernel size 3."""
    return nn.Sequential(
        *(TemporalLevel(channels if i else inputs, channels, 3, 2**i) for i in range(levels))
    )


class ProfileNetwork(nn.Module):
    """BPNet's profile path (Avsec et al. 2021): from (N, 4, L) to (N, 2, L - 1114)."""

    def __init__(self, channels: int = 64, layers: int = 8, margin: int = 557) -> None:
        super().__init__()
        self.margin = margin
        self.stem = nn.Conv1d(4, channels, 21, padding=10)
        self.layers = nn.ModuleList(
            nn.Conv1d(channels, channels, 3, padding=2**i, dilation=2**i)
            for i in range(1, layers + 1)
        )
        self.head = nn.Conv1d(channels, 2, 75, padding=37)
        self.relu = nn.ReLU()  # A module, so that DeepLIFT's hooks see it.

    def forward(self, dna: Tensor) -> Tensor:
        x = self.relu(self.stem(dna))
        for layer in self.layers:
            x = x + self.relu(layer(x))
        profile: Tensor = self.head(x)
        return profile[:, :, self.margin : -self.margin]


class PreActivationBlock(nn.Module):
    def __init__(self, channels: int, dilation: int, activation: nn.Module) -> None:
        super().__init__()
        conv = nn.Conv1d(channels, channels, 3, padding=dilation, dilation=dilation)
        self.branch = nn.Sequential(nn.BatchNorm1d(channels), activation, conv)

    def forward(self, x: Tensor) -> Tensor:
        branch: Tensor = self.branch(x)
        return x + branch


def tower(channels: int, activation: type[nn.Module], blocks: int = 12) -> nn.Module:
    """The dilated residual block, with dilations of 1, 2, 4 and 8 in turn."""
    return nn.Sequential(
        *(PreActivationBlock(channels, 2 ** (i % 4), activation()) for i in range(blocks))
    )


class MaskedStage(nn.Module):
    """A stage of MS-TCN (Abu Farha and Gall 2019). The input's first channel gives the mask."""

    def __init__(self, channels: int = 64, layers: int = 10) -> None:
        super().__init__()
        self.branches = nn.ModuleList(
            nn.Sequential(
                nn.Conv1d(channels, channels, 3, padding=2**i, dilation=2**i),
                nn.ReLU(),
                nn.Conv1d(channels, channels, 1),
            )
            for i in range(layers)
        )

    def forward(self, x: Tensor) -> Tensor:
        mask = (x[:, :1] > -2).to(x.dtype)
        for branch in self.branches:
            x = (x + branch(x)) * mask
        return x
