"""SpliceAI-10k (Jaganathan et al. 2019) in stock PyTorch, with OpenSpliceAI's state-dict names."""

from pathlib import Path

import torch
from torch import Tensor, nn

CHANNELS = 32
FLANK = 5000  # The bases on each side that a prediction depends on.
GROUPS = ((11, 1), (11, 4), (21, 10), (41, 25))  # Kernel size and dilation.
UNITS_PER_GROUP = 4


class Unit(nn.Module):
    """Adds two dilated convolutions to the trunk."""

    def __init__(self, kernel_size: int, dilation: int) -> None:
        super().__init__()
        padding = dilation * (kernel_size - 1) // 2
        self.activation = nn.LeakyReLU(0.1)
        self.batchnorm1 = nn.BatchNorm1d(CHANNELS)
        self.conv1 = nn.Conv1d(CHANNELS, CHANNELS, kernel_size, padding=padding, dilation=dilation)
        self.batchnorm2 = nn.BatchNorm1d(CHANNELS)
        self.conv2 = nn.Conv1d(CHANNELS, CHANNELS, kernel_size, padding=padding, dilation=dilation)

    def forward(self, trunk: Tensor, side: Tensor) -> tuple[Tensor, Tensor]:
        branch = trunk
        for norm, conv in ((self.batchnorm1, self.conv1), (self.batchnorm2, self.conv2)):
            branch = conv(self.activation(norm(branch)))
        return trunk + branch, side


class Tap(nn.Module):
    """Adds a projection of the trunk to the side sum."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv1d(CHANNELS, CHANNELS, 1)

    def forward(self, trunk: Tensor, side: Tensor | None = None) -> tuple[Tensor, Tensor]:
        projection = self.conv(trunk)
        return trunk, projection if side is None else side + projection


class SpliceNetwork(nn.Module):
    """From one-hot DNA (N, 4, L) to the probabilities (N, 3, L - 10000) of no site, an acceptor
    and a donor."""

    def __init__(self, groups: tuple[tuple[int, int], ...] = GROUPS) -> None:
        super().__init__()
        self.initial_conv = nn.Conv1d(4, CHANNELS, 1)
        self.initial_skip = Tap()
        self.residual_units = nn.ModuleList()
        for kernel_size, dilation in groups:
            self.residual_units.extend(Unit(kernel_size, dilation) for _ in range(UNITS_PER_GROUP))
            self.residual_units.append(Tap())
        self.final_conv = nn.Conv1d(CHANNELS, 3, 1)

    def forward(self, dna: Tensor) -> Tensor:
        trunk, side = self.initial_skip(self.initial_conv(dna))
        for unit in self.residual_units:
            trunk, side = unit(trunk, side)
        logits: Tensor = self.final_conv(side[:, :, FLANK:-FLANK])
        return logits.softmax(dim=1)


def load_network(checkpoint: Path) -> SpliceNetwork:
    network = SpliceNetwork()
    network.load_state_dict(torch.load(checkpoint, map_location="cpu", weights_only=True))
    return network.eval()


def one_hot(sequence: str) -> Tensor:
    """Shape (4, L), in the order A, C, G, T. U counts as T, and an uncertain base is all zeros."""
    letters = bytearray(sequence.upper().replace("U", "T"), "ascii")
    return (
        torch.frombuffer(letters, dtype=torch.uint8) == torch.tensor([*b"ACGT"])[:, None]
    ).float()
