"""The splice network with its real weights, on real DNA."""

import numpy as np
import torch
from fuse_checks import stock_steps
from splice_data import DATA, WEIGHTS, gene, needs_data
from splice_network import load_network, one_hot

import atrous


@needs_data
def test_the_real_network(device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    network = atrous.fuse(load_network(WEIGHTS).to(device))
    dna = one_hot(gene())[None].to(device)
    with torch.inference_mode():
        probabilities = network(dna)[0].cpu().numpy()
    error = np.abs(probabilities - np.load(DATA / "expected.npy")).max()
    assert error < (2e-3 if device.type == "cuda" else 1e-5)
    assert atrous.last_backend() in atrous.backends(device)
    assert stock_steps(network, dna[:, :, :10101]) == {}
    assert atrous.explain(network).count("norm, leaky_relu(0.1), conv") == 32
