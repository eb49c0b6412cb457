"""Finds splice sites in DNA with a trained SpliceAI-10k network, sped up by atrous.fuse.

Prints one line a site: the sequence's name, the position counted from 1, the kind of site and its
probability. Sequences are read on the strand given. The weights are OpenSpliceAI's, from
github.com/Kuanhao-Chao/OpenSpliceAI, under models/openspliceai-mane/10000nt/.
"""

import argparse
import pickle
import re
import sys
from pathlib import Path

import torch
from Bio import SeqIO
from matplotlib.figure import Figure
from splice_network import FLANK, SpliceNetwork, load_network, one_hot
from torch import Tensor
from torch.nn import functional

import atrous

KINDS = ("acceptor", "donor")
COLOURS = ("#0072b2", "#d55e00")
WINDOW = 200_000  # Bases scored in one call, which bounds the memory that a chromosome takes.
MOST_PLOTTED = 12
NOT_A_BASE = re.compile("[^ACGTUNRYSWKMBDHV]", re.IGNORECASE | re.ASCII)


def read_sequences(path: Path) -> list[tuple[str, str]]:
    # The Pearson dialect allows blank lines and comments before the first record.
    with path.open(encoding="utf-8-sig") as file:
        records = [(record.id, str(record.seq)) for record in SeqIO.parse(file, "fasta-pearson")]
    if not records:
        raise ValueError("it holds no FASTA record, which starts with a line such as '>name'")
    for name, sequence in records:
        if not sequence:
            raise ValueError(f"the sequence {name!r} is empty")
        if stray := NOT_A_BASE.search(sequence):
            raise ValueError(f"{stray[0]!r} at position {stray.end()} of {name!r} is not a base")
    return records


@torch.inference_mode()
def score(network: SpliceNetwork, sequence: str, device: torch.device) -> Tensor:
    """The probabilities (2, L) of an acceptor and a donor. Bases beyond the ends count as N."""
    windows = []
    for start in range(0, len(sequence), WINDOW):
        first, end = start - FLANK, min(start + WINDOW, len(sequence)) + FLANK
        dna = one_hot(sequence[max(first, 0) : end])
        dna = functional.pad(dna, (max(-first, 0), max(end - len(sequence), 0)))
        windows.append(network(dna[None].to(device))[0, 1:].cpu())
    return torch.cat(windows, dim=1)


def print_sites(name: str, probabilities: Tensor, threshold: float) -> None:
    is_site = probabilities >= threshold
    for index, kind in is_site.T.nonzero().tolist():
        print(f"{name}\t{index + 1}\t{KINDS[kind]}\t{probabilities[kind, index]:.3f}")


def plot(scores: list[tuple[str, Tensor]], threshold: float, path: Path) -> None:
    figure = Figure(figsize=(10, 0.6 + 2.2 * len(scores)), layout="constrained")
    panels = figure.subplots(len(scores), squeeze=False)[:, 0]
    for axes, (name, probabilities) in zip(panels, scores, strict=True):
        for kind, colour, values in zip(KINDS, COLOURS, probabilities, strict=True):
            (visible,) = (values >= 0.01).nonzero(as_tuple=True)
            axes.vlines(visible + 1, 0, values[visible], colors=colour, linewidth=1, label=kind)
            (sites,) = (values >= threshold).nonzero(as_tuple=True)
            axes.plot(sites + 1, values[sites], "o", color=colour, markersize=4)
        axes.axhline(threshold, color="grey", linewidth=0.8, linestyle="--", label="threshold")
        axes.set(xlim=(0, probabilities.shape[1] + 1), ylim=(0, 1.05), ylabel="Probability")
        axes.set_title(name, loc="left", parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel("Position (bases)")
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside upper right", ncols=3, frameon=False)
    figure.savefig(path, dpi=150)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="such as model_10000nt_rs10.pt")
    parser.add_argument("fasta", type=Path)
    parser.add_argument("--threshold", type=float, default=0.5, help="default: %(default)s")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="a .png, .svg or .pdf to draw")
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: cuda, if there is one")
    parser.add_argument("--explain", action="store_true", help="say what is fused, on stderr")
    arguments = parser.parse_args()
    if not 0 < arguments.threshold <= 1:
        parser.error(f"--threshold must be above 0 and at most 1, not {arguments.threshold}")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda was given, but PyTorch sees no GPU")
    if arguments.plot and arguments.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        parser.error(f"--plot must end in .png, .svg or .pdf: {arguments.plot}")
    if arguments.plot and not arguments.plot.parent.is_dir():
        parser.error(f"--plot is in a folder that doesn't exist: {arguments.plot}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    try:
        sequences = read_sequences(arguments.fasta)
    except (OSError, ValueError) as error:
        sys.exit(f"Can't read {arguments.fasta} as plain-text FASTA: {error}")
    if arguments.plot and len(sequences) > MOST_PLOTTED:
        sys.exit(f"--plot draws up to {MOST_PLOTTED} sequences, and there are {len(sequences)}")
    try:
        network = load_network(arguments.checkpoint)
    except (OSError, EOFError, RuntimeError, TypeError, pickle.UnpicklingError) as error:
        sys.exit(f"Can't load {arguments.checkpoint} as a SpliceAI-10k state dict: {error}")

    device = torch.device(arguments.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    atrous.fuse(network.to(device))
    if arguments.explain:
        print(atrous.explain(network), file=sys.stderr)

    print("sequence\tposition\tsite\tprobability")
    scores = []
    for name, sequence in sequences:
        probabilities = score(network, sequence, device)
        print_sites(name, probabilities, arguments.threshold)
        if arguments.plot:
            scores.append((name, probabilities))
    if arguments.plot:
        plot(scores, arguments.threshold, arguments.plot)


if __name__ == "__main__":
    main()
