"""Maps what every single-base change in a region does to splicing, with engine.substitute.

Prints SpliceAI's four delta scores for each change, and draws the larger gain and the larger loss.
Positions and bases are those of the plus strand, as in a VCF file.
"""

import argparse
import re
from pathlib import Path

import command_line
import torch
from delta_scores import SCORES, Scorer, Variant
from fasta import Genome
from genes import Gene
from matplotlib.figure import Figure
from site_plot import draw_sites
from splice_network import FLANK, one_hot
from torch import Tensor
from torch.nn import functional

BASES = "ACGT"
DISTANCE = 50
MOST_BASES, MOST_COLUMNS = 50_000, 1000
REGION = re.compile(r"(.+):([\d,]+)-([\d,]+)")


def find_region(genome: Genome, region: str) -> tuple[str, range]:
    """The contig, and the positions counted from 0."""
    match = REGION.fullmatch(region)
    name = match[1] if match else region
    if (contig := genome.find(name)) is None:
        raise ValueError(
            f"there is no sequence {name!r}: the first is {next(iter(genome.lengths))!r}"
        )
    length = genome.lengths[contig]
    first, last = (int(n.replace(",", "")) for n in match.groups()[1:]) if match else (1, length)
    if not 1 <= first <= last <= length:
        raise ValueError(f"{region} must run upwards, within positions 1 to {length}")
    if last - first >= MOST_BASES:
        raise ValueError(f"a map has up to {MOST_BASES} bases, and {region} has {last - first + 1}")
    return contig, range(first - 1, last)


def all_changes(gene: Gene, positions: range, bases: str) -> list[Variant]:
    return [
        Variant(gene, position, old, new)
        for position, old in zip(positions, bases.upper().replace("U", "T"), strict=True)
        for new in BASES
        if new != old
    ]


def plot(
    title: str, positions: range, sites: Tensor, variants: list[Variant], scores: Tensor
) -> Figure:
    figure = Figure(figsize=(11, 5), layout="constrained")
    top, *maps = figure.subplots(3, sharex=True, height_ratios=(1.3, 1, 1))
    draw_sites(top, positions.start + 1, sites, 0.5)
    top.set_title(title, loc="left", parse_math=False)
    top.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False)
    rows = [BASES.index(variant.alternative) for variant in variants]
    columns = [variant.position - positions.start for variant in variants]
    gains_and_losses = scores.view(-1, 2, 2).amax(dim=1).T
    extent = (positions.start + 0.5, positions.stop + 0.5, len(BASES) - 0.5, -0.5)
    labels = (("Gain", "Greens"), ("Loss", "Purples"))
    for axes, values, (label, colours) in zip(maps, gains_and_losses, labels, strict=True):
        grid = torch.zeros(len(BASES), len(positions))
        grid[rows, columns] = values
        # Where bases share a pixel, it shows the largest of their scores.
        grid = functional.adaptive_max_pool1d(grid, min(len(positions), MOST_COLUMNS))
        image = axes.imshow(grid.numpy(), colours, vmin=0, vmax=1, aspect="auto", extent=extent)
        image.set_interpolation("nearest")
        axes.set_yticks(range(len(BASES)), BASES)
        axes.set_ylabel("Changed to")
        figure.colorbar(image, ax=axes, label=label, pad=0.01, aspect=8)
    maps[-1].set_xlabel("Position (bases)")
    maps[-1].ticklabel_format(axis="x", style="plain", useOffset=False)
    return figure


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("checkpoints", nargs="+", type=Path, metavar="checkpoint", help="several make an ensemble")
    add("fasta", help="without an index (.fai) it is read into memory")
    add("region", help="a sequence's name, or NAME:FIRST-LAST with positions counted from 1")
    add("--strand", choices=("+", "-"), default="+", help="the gene's; default: %(default)s")
    add("--plot", type=command_line.picture, required=True, metavar="FILE", help=".png, .svg, .pdf")
    command_line.add_device(parser)
    return parser.parse_args()


@command_line.reporting_errors
def main() -> None:
    arguments = parse_arguments()
    genome, strand = Genome(arguments.fasta), arguments.strand
    contig, positions = find_region(genome, arguments.region)
    scorer = Scorer(arguments.checkpoints, genome, DISTANCE, arguments.device)
    gene = Gene(strand, contig, strand, 0, genome.lengths[contig])
    context = gene.bases(genome, positions.start - FLANK, positions.stop + FLANK)
    sites = scorer.predict(one_hot(context, arguments.device)[None], strand)[0].cpu()
    variants = all_changes(gene, positions, context[FLANK:-FLANK])
    scores, _ = scorer.score(variants)

    title = f"{contig}:{positions.start + 1}-{positions.stop}, strand {strand}"
    plot(title, positions, sites, variants, scores).savefig(arguments.plot, dpi=150)
    print("sequence", "position", "ref", "alt", *(f"DS_{name}" for name in SCORES), sep="\t")
    for (_, position, old, new), row in zip(variants, scores.clamp(min=0).tolist(), strict=True):
        print(contig, position + 1, old, new, *(f"{abs(score):.2f}" for score in row), sep="\t")


if __name__ == "__main__":
    main()
