"""A user's classes, as the pickles in stored/ name them. Keep their names and their results."""

import torch
from torch import nn
from torch.nn import functional


class Unit(nn.Module):
    def __init__(self, channels, dilation):
        super().__init__()
        self.norm = nn.BatchNorm1d(channels)
        self.conv = nn.Conv1d(channels, channels, 3, padding=dilation, dilation=dilation)

    def forward(self, x):
        return x + self.conv(torch.relu(self.norm(x)))


class Network(nn.Module):
    def __init__(self, channels):
        super().__init__()
        inner = nn.Sequential(Unit(channels, 2), nn.Conv1d(channels, channels, 1), nn.ReLU())
        self.body = nn.Sequential(Unit(channels, 1), inner)
        self.head = nn.Conv1d(channels, 2, 5)

    def forward(self, x):
        return self.head(functional.leaky_relu(self.body(x), 0.1))
