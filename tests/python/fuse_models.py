"""Small models written in the styles that published networks use."""

import warnings

import numpy as np
import torch
from fuse_checks import WIDTH, conv, norm
from torch import nn
from torch.nn import functional as F

SLOPE = 0.1
SIZES, RATES = np.array([3, 5]), np.array([1, 2])


def old_weight_norm(layer):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        return nn.utils.weight_norm(layer)


class Unit(nn.Module):
    def __init__(self, size=3, rate=2):
        super().__init__()
        self.norm1, self.act1, self.conv1 = norm(), nn.LeakyReLU(0.1), conv(size, rate)
        self.norm2, self.act2, self.conv2 = norm(), nn.ReLU(), conv(size, rate)

    def forward(self, x):
        hidden = self.conv1(self.act1(self.norm1(x)))
        return x + self.conv2(self.act2(self.norm2(hidden)))


def stack(units=2):
    return nn.Sequential(*(Unit() for _ in range(units)))


class PairUnit(Unit):
    def forward(self, trunk, side):
        return super().forward(trunk), side


class PairTap(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = conv(1, 1)

    def forward(self, trunk, side):
        return trunk, self.project(trunk) + side


class PairNetwork(nn.Module):
    """NumPy integers, tuples and a side sum that starts from 0."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([PairTap(), *map(PairUnit, SIZES, RATES), PairTap()])
        self.margins = (np.sum(RATES * (SIZES - 1)),) * 2

    def forward(self, x):
        state = x, 0
        for layer in self.layers:
            state = layer(*state)
        left, right = self.margins
        return state[1][:, :, left:-right].softmax(1)


class GlobalsNetwork(nn.Module):
    """Reads global arrays, adds in place and crops by negative padding."""

    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(norm() for _ in SIZES)
        self.convs = nn.ModuleList(map(conv, SIZES, RATES))

    def forward(self, x):
        for i in range(len(SIZES)):
            out = self.convs[i](torch.relu(self.norms[i](x)))
            out += x
            x = out
        context = 2 * np.sum(RATES * (SIZES - 1))
        return F.pad(x, (-context // 4, -context // 4))


class Bottleneck(nn.Module):
    def __init__(self):
        super().__init__()
        self.skip = nn.Sequential()
        self.body = nn.Sequential(
            *(norm(), nn.ReLU(inplace=True), conv(4, 3, outputs=3, padding="same", bias=False)),
            *(norm(3), nn.ReLU(inplace=True), conv(1, 1, inputs=3, padding="valid")),
        )

    def forward(self, x):
        return self.body(x) + self.skip(x)


class VocoderBlock(nn.Module):
    def __init__(self, reparametrize=nn.utils.parametrizations.weight_norm):
        super().__init__()
        self.first = nn.ModuleList(reparametrize(conv(3, rate)) for rate in (1, 3))
        self.second = nn.ModuleList(reparametrize(conv(3, 1)) for _ in self.first)

    def forward(self, x, mask=None):
        for first, second in zip(self.first, self.second, strict=True):
            hidden = F.leaky_relu(x, SLOPE)
            if mask is not None:
                hidden = hidden * mask
            x = second(F.leaky_relu(first(hidden), SLOPE)) + x
        return x if mask is None else x * mask


class CausalConv(nn.Conv1d):
    def forward(self, x):
        reach = self.dilation[0] * (self.kernel_size[0] - 1)
        return super().forward(F.pad(x, [reach, 0]))


class CausalBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(CausalConv(WIDTH, WIDTH, 3, dilation=d) for d in (2, 4))

    def forward(self, x):
        out = x
        for layer in self.convs:
            out = F.dropout(layer(out).relu(), 0.3, self.training)
        return F.relu(out + x)


class ProfileNetwork(nn.Module):
    """`x + relu(conv(x))`, an optional control track and two heads."""

    def __init__(self):
        super().__init__()
        self.depth, self.margin = 3, 4
        self.convs = nn.ModuleList(conv(3, 2**i) for i in range(self.depth))
        self.acts = nn.ModuleList(nn.ReLU() for _ in range(self.depth))
        self.profile, self.counts = conv(5, 1, outputs=2), nn.Linear(WIDTH, 1)

    def forward(self, x, control=None):
        end = x.shape[2] - self.margin
        for i in range(self.depth):
            x = torch.add(x, self.acts[i](self.convs[i](x)))
        total = self.counts(x[:, :, self.margin : end].mean(dim=2)).reshape(x.shape[0], 1)
        if control is not None:
            total = total * torch.log(control.abs().sum(dim=(1, 2)) + 1).unsqueeze(-1)
        return self.profile(x)[:, :, self.margin : end], total
