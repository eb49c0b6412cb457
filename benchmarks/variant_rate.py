"""Times examples/score_variants.py from files to a file, beside itself on stock PyTorch.

The genome, its genes and the variants are made up. The time leaves out only Python's imports.
"""

import argparse
import random
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

import pysam
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))

import command_line
import delta_scores
import score_variants
from fasta import read_records
from genes import COLUMNS

SPACINGS = {"apart": 5000, "genome": 1000, "saturated": 1}  # Bases between variants.
INDEL_SHARE, GENE_BASES, LINE_BASES = 0.1, 100_000, 60
PEER_SHARE = 0.05  # Of the records, which stock PyTorch scores too.


def write_genome(folder: Path, dna: str) -> None:
    lines = (dna[start : start + LINE_BASES] for start in range(0, len(dna), LINE_BASES))
    (folder / "genome.fa").write_text(">chr1\n" + "\n".join(lines) + "\n")
    pysam.faidx(str(folder / "genome.fa"))
    rows = ["\t".join(COLUMNS)]
    for index, start in enumerate(range(0, len(dna), GENE_BASES)):
        span = f"{start}\t{min(start + GENE_BASES, len(dna))}"
        rows.append(f"GENE{index}\t1\t{'+-'[index % 2]}\t{span}\t{span}")
    (folder / "genes.txt").write_text("\n".join(rows) + "\n")


def write_variants(path: Path, dna: str, positions: range) -> None:
    draw = random.Random(0)
    lines = ["##fileformat=VCFv4.2", "##contig=<ID=1>", "#CHROM POS ID REF ALT QUAL FILTER INFO"]
    for position in positions:
        old = dna[position]
        new = draw.choice("ACGT".replace(old, ""))
        if draw.random() < INDEL_SHARE:
            longer = dna[position : position + draw.randint(2, 10)]
            old, new = draw.choice([(old, longer), (longer, old)])
        lines.append(f"1 {position + 1} . {old} {new} . . .")
    with pysam.BGZFile(str(path), "wb", None) as file:
        file.write("\n".join([*lines, ""]).replace(" ", "\t").encode())


def run(
    arguments: argparse.Namespace, folder: Path, dna: str, positions: range, *, stock: bool
) -> tuple[float, torch.Tensor]:
    """The variants a second, and their scores as written."""
    source, output = folder / "in.vcf.gz", folder / "out.vcf.gz"
    write_variants(source, dna, positions)
    files = arguments.checkpoint, folder / "genome.fa", source, "--genes", folder / "genes.txt"
    command = ["score_variants.py", *map(str, (*files, "-o", output, "--device", arguments.device))]
    with ExitStack() as patches:
        patches.enter_context(mock.patch("sys.argv", command))
        if stock:
            patches.enter_context(mock.patch("atrous.freeze", unfrozen))
            patches.enter_context(mock.patch.object(delta_scores, "CLUSTER_SIZE", sys.maxsize))
        start = time.perf_counter()
        score_variants.main()
        seconds = time.perf_counter() - start
    with output.open("rb") as file, pysam.VariantFile(file) as records:
        entries = [record.info["SpliceAI"][0].split("|")[2:6] for record in records]
    return len(entries) / seconds, torch.tensor([list(map(float, entry)) for entry in entries])


def unfrozen(network: torch.nn.Module, _: torch.Tensor) -> Any:
    return network.requires_grad_(False)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="such as model_10000nt_rs10.pt")
    parser.add_argument("fasta", help="real DNA: its first record, repeated, is the genome")
    parser.add_argument("--count", type=int, default=20_000, help="variants; default: %(default)s")
    command_line.add_device(parser)
    arguments = parser.parse_args()
    if arguments.count * PEER_SHARE < 1:
        parser.error(f"--count must be at least {1 / PEER_SHARE:.0f}")
    return arguments


@command_line.reporting_errors
def main() -> None:
    arguments = parse_arguments()
    gene = next(record.sequence for record in read_records(arguments.fasta) if record.sequence)
    first = len(gene) // 2
    dna = score_variants.canonical(gene) * (
        arguments.count * max(SPACINGS.values()) // len(gene) + 2
    )
    with tempfile.TemporaryDirectory() as name:
        write_genome(folder := Path(name), dna)
        for case, spacing in SPACINGS.items():
            positions = range(first, first + arguments.count * spacing, spacing)
            rate, scores = run(arguments, folder, dna, positions, stock=False)
            some = positions[: int(len(positions) * PEER_SHARE)]
            stock_rate, expected = run(arguments, folder, dna, some, stock=True)
            differences = (scores[: len(some)] - expected).abs()
            print(
                f"{case:10} {rate:8,.0f} variants a second, against stock's {stock_rate:,.0f}. "
                f"Of {expected.numel()} scores up to {expected.max():.2f}, "
                f"{differences.count_nonzero()} differ, by at most {differences.max():.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
