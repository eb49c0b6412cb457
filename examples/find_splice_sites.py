"""Finds splice sites in DNA with a trained SpliceAI-10k network, sped up by atrous.fuse.

Prints one line a site: the sequence's name, the position counted from 1, the kind of site and its
probability. Sequences are read on the strand given. The weights are OpenSpliceAI's, from
github.com/Kuanhao-Chao/OpenSpliceAI, under models/openspliceai-mane/10000nt/.
"""

import argparse
import itertools
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import command_line
import torch
from fasta import Record, read_records
from matplotlib.figure import Figure
from site_plot import draw_sites
from splice_network import FLANK, KINDS, SpliceNetwork, load_network, one_hot
from torch import Tensor
from torch.nn import functional

import atrous

WINDOW = 200_000  # Bases scored in one call, which bounds the memory that a chromosome takes.
MOST_PLOTTED = 12


@torch.inference_mode()
def score(network: SpliceNetwork, sequence: str, device: torch.device) -> Tensor:
    """The probabilities (2, L) of an acceptor and a donor. Bases beyond the ends count as N."""
    probabilities = torch.empty(len(KINDS), len(sequence))
    for start in range(0, len(sequence), WINDOW):
        first, end = start - FLANK, min(start + WINDOW, len(sequence)) + FLANK
        dna = one_hot(sequence[max(first, 0) : end], device)
        dna = functional.pad(dna, (max(-first, 0), max(end - len(sequence), 0)))
        probabilities[:, start : start + WINDOW] = network(dna[None])[0, 1:]
    return probabilities


def score_records(
    network: SpliceNetwork, records: Iterable[Record], device: torch.device
) -> Iterator[tuple[str, Tensor]]:
    """Short records share a call, and the flank between them, across which nothing reaches."""
    for group in groups_of(records):
        joined = score(network, ("N" * FLANK).join(sequence for _, sequence in group), device)
        start = 0
        for name, sequence in group:
            yield name, joined[:, start : start + len(sequence)]
            start += len(sequence) + FLANK


def groups_of(records: Iterable[Record]) -> Iterator[list[Record]]:
    group: list[Record] = []
    length = 0
    for record in records:
        if not record.sequence:
            print(f"Skipped {record.name!r}, which has no bases", file=sys.stderr)
            continue
        if group and length + len(record.sequence) > WINDOW:
            yield group
            group, length = [], 0
        group.append(record)
        length += len(record.sequence) + FLANK
    yield group


def print_sites(name: str, probabilities: Tensor, threshold: float) -> None:
    is_site = probabilities >= threshold
    for index, kind in is_site.T.nonzero().tolist():
        print(f"{name}\t{index + 1}\t{KINDS[kind]}\t{probabilities[kind, index]:.3f}")


def plot(scores: list[tuple[str, Tensor]], threshold: float, path: Path) -> None:
    figure = Figure(figsize=(10, 0.6 + 2.2 * len(scores)), layout="constrained")
    panels = figure.subplots(len(scores), squeeze=False)[:, 0]
    for axes, (name, probabilities) in zip(panels, scores, strict=True):
        draw_sites(axes, 1, probabilities, threshold)
        axes.axhline(threshold, color="grey", linewidth=0.8, linestyle="--", label="threshold")
        axes.set_xlim(0, probabilities.shape[1] + 1)
        axes.set_title(name, loc="left", parse_math=False)
    panels[-1].set_xlabel("Position (bases)")
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside upper right", ncols=3, frameon=False)
    figure.savefig(path, dpi=150)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("checkpoint", type=Path, help="such as model_10000nt_rs10.pt")
    add("fasta", help="plain or compressed with gzip, or - for standard input")
    add("--threshold", type=float, default=0.5, help="default: %(default)s")
    add("--plot", type=command_line.picture, metavar="FILE", help="a .png, .svg or .pdf to draw")
    command_line.add_device(parser)
    add("--explain", action="store_true", help="say what is fused, on stderr")
    arguments = parser.parse_args()
    if not 0 < arguments.threshold <= 1:
        parser.error(f"--threshold must be above 0 and at most 1, not {arguments.threshold}")
    return arguments


@command_line.reporting_errors
def main() -> None:
    arguments = parse_arguments()
    records: Iterable[Record] = read_records(arguments.fasta)
    if arguments.plot:
        records = list(itertools.islice(records, MOST_PLOTTED + 1))
        if len(records) > MOST_PLOTTED:
            raise ValueError(f"--plot draws up to {MOST_PLOTTED} sequences, and there are more")
    network = atrous.fuse(load_network(arguments.checkpoint).to(arguments.device))
    if arguments.explain:
        print(atrous.explain(network), file=sys.stderr)

    scores = []
    for count, (name, probabilities) in enumerate(
        score_records(network, records, arguments.device)
    ):
        if count == 0:  # Not before, so that a file that can't be read gives no table.
            print("sequence\tposition\tsite\tprobability")
        print_sites(name, probabilities, arguments.threshold)
        if arguments.plot:
            scores.append((name, probabilities))
    if arguments.plot:
        plot(scores, arguments.threshold, arguments.plot)


if __name__ == "__main__":
    main()
