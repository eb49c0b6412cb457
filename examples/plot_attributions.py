"""Shows which bases make a splice site, with atrous.deep_lift.

Prints each nearby base's share of the site's log-odds, averaged over shuffles of the sequence as
references, and draws those shares as letters. The sequence is read on the strand given.
"""

import argparse
import re
from pathlib import Path

import command_line
import torch
from fasta import Genome
from genes import Gene
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.patches import PathPatch
from matplotlib.textpath import TextPath
from matplotlib.transforms import Bbox, BboxTransform
from splice_network import FLANK, KINDS, SpliceLogits, load_network, one_hot
from torch import Tensor, nn

import atrous

COLOURS = {"A": "#009e73", "C": "#0072b2", "G": "#e69f00", "T": "#d55e00"}
SITE = re.compile(r"(.+):(\d[\d,]*)")
MOST_REACH, MOST_SHUFFLES = 200, 1000


def find_site(genome: Genome, site: str) -> tuple[str, int]:
    """The contig, and the position counted from 0."""
    if (match := SITE.fullmatch(site)) is None:
        raise ValueError(f"the site must be NAME:POSITION, not {site!r}")
    if (contig := genome.find(match[1])) is None:
        raise ValueError(f"there is no sequence {match[1]!r}")
    position = int(match[2].replace(",", ""))
    if not 1 <= position <= genome.lengths[contig]:
        raise ValueError(f"{site} must lie within positions 1 to {genome.lengths[contig]}")
    return contig, position - 1


def attribute(network: nn.Module, dna: Tensor, kind: str, shuffles: int) -> Tensor:
    """Each position's share of the log-odds in the middle, less the shuffles' mean log-odds."""
    generator = torch.Generator().manual_seed(0)
    orders = [torch.randperm(dna.shape[1], generator=generator) for _ in range(shuffles)]
    references = torch.stack([dna[:, order] for order in orders])
    row = 1 + KINDS.index(kind)
    (multipliers,) = atrous.deep_lift(
        network, dna[None], references[None], lambda y: y[:, row, 0] - y[:, 0, 0], batch_size=32
    )
    return ((dna - references) * multipliers).sum(1).mean(0).cpu()


def plot(title: str, positions: range, bases: str, shares: list[float]) -> Figure:
    figure = Figure(figsize=(11, 2.8), layout="constrained")
    axes, bold = figure.subplots(), FontProperties(weight="bold")
    for position, base, share in zip(positions, bases, shares, strict=True):
        if base in COLOURS:
            letter = TextPath((0, 0), base, prop=bold)
            box = Bbox.from_bounds(position - 0.47, min(share, 0), 0.94, abs(share))
            fitted = letter.transformed(BboxTransform(letter.get_extents(), box))
            axes.add_patch(PathPatch(fitted, facecolor=COLOURS[base], linewidth=0))
    axes.axhline(0, color="grey", linewidth=0.8)
    axes.autoscale(axis="y")
    axes.set(xlim=(positions.start - 1, positions.stop), xlabel="Position", ylabel="Log-odds")
    axes.set_title(title, loc="left", parse_math=False)
    axes.ticklabel_format(axis="x", style="plain", useOffset=False)
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("checkpoint", type=Path, help="such as model_10000nt_rs10.pt")
    add("fasta", help="without an index (.fai) it is read into memory")
    add("site", help="NAME:POSITION, counted from 1, as find_splice_sites.py prints it")
    add("kind", choices=KINDS)
    add("--reach", type=int, default=30, help="bases shown a side; default: %(default)s")
    add("--shuffles", type=int, default=20, help="default: %(default)s")
    add("--plot", type=command_line.picture, required=True, metavar="FILE", help=".png, .svg, .pdf")
    command_line.add_device(parser)
    arguments = parser.parse_args()
    for name, most in (("reach", MOST_REACH), ("shuffles", MOST_SHUFFLES)):
        if not 1 <= getattr(arguments, name) <= most:
            parser.error(f"--{name} must be 1 to {most}")
    return arguments


@command_line.reporting_errors
def main() -> None:
    arguments = parse_arguments()
    genome = Genome(arguments.fasta)
    contig, site = find_site(genome, arguments.site)
    length = genome.lengths[contig]
    context = Gene(contig, contig, "+", 0, length).bases(genome, site - FLANK, site + FLANK + 1)
    network = SpliceLogits(load_network(arguments.checkpoint)).to(arguments.device)
    dna = one_hot(context, arguments.device)
    shares = attribute(network, dna, arguments.kind, arguments.shuffles)

    positions = range(
        max(site - arguments.reach, 0) + 1, min(site + arguments.reach + 1, length) + 1
    )
    shown = slice(FLANK + positions.start - 1 - site, FLANK + positions.stop - 1 - site)
    columns = positions, context[shown].upper().replace("U", "T"), shares[shown].tolist()
    title = f"The {arguments.kind} at {contig}:{site + 1}"
    plot(title, *columns).savefig(arguments.plot, dpi=150)
    print("sequence", "position", "base", "attribution", sep="\t")
    for position, base, share in zip(*columns, strict=True):
        print(contig, position, base, f"{share:.4f}", sep="\t")


if __name__ == "__main__":
    main()
