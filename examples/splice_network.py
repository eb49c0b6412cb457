"""SpliceAI-10k (Jaganathan et al. 2019) in stock PyTorch, with OpenSpliceAI's state-dict names."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

CHANNELS = 32
FLANK = 5000  # The bases on each side that a prediction depends on.
GROUPS = ((11, 1), (11, 4), (21, 10), (41, 25))  # Kernel size and dilation.
UNITS_PER_GROUP = 4
KINDS = ("acceptor", "donor")  # Of the output's channels after the first.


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

    def __init__(self, groups: tuple[tuple[int, int], ...] = GROUPS, flank: int = FLANK) -> None:
        super().__init__()
        self.flank = flank
        self.initial_conv = nn.Conv1d(4, CHANNELS, 1)
        self.initial_skip = Tap()
        self.residual_units = nn.ModuleList()
        for kernel_size, dilation in groups:
            self.residual_units.extend(Unit(kernel_size, dilation) for _ in range(UNITS_PER_GROUP))
            self.residual_units.append(Tap())
        self.final_conv = nn.Conv1d(CHANNELS, 3, 1)

    def forward(self, dna: Tensor) -> Tensor:
        return self.logits(dna).softmax(dim=1)

    def logits(self, dna: Tensor) -> Tensor:
        trunk, side = self.initial_skip(self.initial_conv(dna))
        for unit in self.residual_units:
            trunk, side = unit(trunk, side)
        logits: Tensor = self.final_conv(side[:, :, self.flank : -self.flank])
        return logits


class SpliceLogits(nn.Module):
    """A network without its softmax."""

    def __init__(self, network: SpliceNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, dna: Tensor) -> Tensor:
        return self.network.logits(dna)


def load_network(checkpoint: Path) -> SpliceNetwork:
    network = SpliceNetwork()
    refusal = f"{checkpoint} is not a SpliceAI-10k state dict"
    with checkpoint.open("rb") as file:
        try:
            state = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # The unpickler raises many kinds, with pages of advice.
            raise ValueError(f"{refusal}: torch.load can't read it as plain tensors") from error
    if not isinstance(state, dict):
        raise ValueError(f"{refusal}: it holds a {type(state).__name__}")
    if difference := _difference(state, network.state_dict()):
        raise ValueError(f"{refusal}: {difference}")
    network.load_state_dict(state)
    return network.eval()


def _difference(state: dict[str, Any], expected: dict[str, Tensor]) -> str | None:
    missing = [key for key in expected if key not in state and "num_batches" not in key]
    extra = [key for key in state if key not in expected]
    if missing or extra:
        lists = (("missing", missing), ("unknown", extra))
        return "; ".join(f"{len(keys)} {kind}, such as {keys[0]!r}" for kind, keys in lists if keys)
    for key, value in state.items():
        if not isinstance(value, Tensor) or value.shape != expected[key].shape:
            return f"{key!r} is not a tensor of shape {tuple(expected[key].shape)}"
        if not value.isfinite().all():
            return f"{key!r} holds NaN or infinity"
    return None


def one_hot(sequence: str, device: torch.device | None = None) -> Tensor:
    """Shape (4, L), in the order A, C, G, T. U counts as T, and an uncertain base is all zeros."""
    letters = torch.frombuffer(bytearray(sequence, "ascii"), dtype=torch.uint8).to(device)
    letters = letters & ~0x20  # Upper case.
    letters.masked_fill_(letters == ord("U"), ord("T"))
    return torch.stack([letters == base for base in b"ACGT"]).float()
