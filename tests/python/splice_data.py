"""Weights and DNA for the splice network: real ones if present, and random ones."""

import os
import random
from pathlib import Path

import pytest
import torch
from splice_network import SpliceNetwork, one_hot

CHECKOUT = Path(__file__).resolve().parents[2]
DATA = Path(os.environ.get("ATROUS_SPLICE_DIR", CHECKOUT.parent / "shared" / "splice"))
WEIGHTS, GENE = DATA / "model_10000nt_rs10.pt", DATA / "tubb8.fa"

needs_data = pytest.mark.skipif(not WEIGHTS.exists(), reason="set ATROUS_SPLICE_DIR to run this")


def gene():
    return "".join(GENE.read_text().splitlines()[1:])


def random_dna(length, seed=0):
    return "".join(random.Random(seed).choices("ACGT", k=length))


def reverse_complement(bases):
    return bases.translate(str.maketrans("ACGT", "TGCA"))[::-1]


class SmallNetwork(SpliceNetwork):
    """A fortieth of the arithmetic, with a reach of 4,805 bases."""

    def __init__(self):
        super().__init__(groups=((3, 5), (3, 2395)))
        self.residual_units = self.residual_units[3:-4].append(self.residual_units[-1])


def random_network(seed):
    """With weights large enough that one base moves the probabilities near and far."""
    torch.manual_seed(seed)
    network = SmallNetwork().eval().requires_grad_(False)
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv1d):
            layer.weight *= 2.2
    return network


def stock_probabilities(networks, bases):
    """The ensemble's (2, L - 10000), in stock PyTorch on the CPU."""
    with torch.no_grad():
        return sum(network(one_hot(bases)[None])[0, 1:] for network in networks) / len(networks)
