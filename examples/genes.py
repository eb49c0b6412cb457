"""The transcripts in which a variant is scored, from a table in SpliceAI's format."""

import csv
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from fasta import Genome

COLUMNS = ("#NAME", "CHROM", "STRAND", "TX_START", "TX_END", "EXON_START", "EXON_END")
BIN = 1 << 16  # Bases.
NAME = re.compile(r"[^\s,;=|]+")  # What can stand in a VCF's INFO field, between bars.


@dataclass(frozen=True, eq=False)
class Gene:
    """Positions count from 0, and `end` is the first one beyond the transcript."""

    name: str
    contig: str
    strand: str
    start: int
    end: int
    exon_edges: tuple[int, ...] = ()  # The first and last base of each exon, in order.

    def bases(self, genome: Genome, start: int, end: int) -> str:
        """On the plus strand, with N outside the transcript. The range must overlap it."""
        inside = genome.fetch(self.contig, max(start, self.start), min(end, self.end))
        return "N" * (self.start - start) + inside + "N" * (end - self.end)

    def to_nearest_edge(self, position: int) -> int:
        return min((edge - position for edge in self.exon_edges), key=abs)


class GeneIndex:
    def __init__(self, genes: Iterable[Gene]) -> None:
        self._bins: dict[tuple[str, int], list[Gene]] = defaultdict(list)
        for gene in genes:
            for index in range(gene.start // BIN, gene.end // BIN + 1):
                self._bins[gene.contig, index].append(gene)

    def at(self, contig: str, position: int) -> list[Gene]:
        nearby = self._bins.get((contig, position // BIN), ())
        return [gene for gene in nearby if gene.start <= position < gene.end]


def whole_strands(genome: Genome) -> Iterator[Gene]:
    """Stand-ins for genes, named + and -."""
    for contig, length in genome.lengths.items():
        yield from (Gene(strand, contig, strand, 0, length) for strand in "+-")


def read_genes(path: Path, genome: Genome) -> list[Gene]:
    """Those on the genome's contigs."""
    genes, elsewhere = [], []
    with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        rows = csv.DictReader(file, delimiter="\t", restval="")
        try:
            rows.fieldnames = [name.strip().upper() for name in rows.fieldnames or ()]
            if missing := [name for name in COLUMNS if name not in rows.fieldnames]:
                raise ValueError(f"a tab-separated header in UTF-8 must name {', '.join(missing)}")
            for row in rows:
                cells = [row[name].strip() for name in COLUMNS]
                if any(cells) and (gene := _gene(genome, *cells)):
                    genes.append(gene)
                elif any(cells):
                    elsewhere.append(f"{cells[0]} on {cells[1]!r}")
        except (ValueError, csv.Error) as error:
            raise ValueError(f"{path}, line {rows.line_num}: {error}") from error
    if not genes:
        raise ValueError(f"{path} has no gene on a contig of the FASTA file")
    if elsewhere:
        note = f"Left out {len(elsewhere):,} genes on contigs that the FASTA file lacks"
        print(f"{note}, such as {elsewhere[0]}", file=sys.stderr)
    return genes


def _gene(genome: Genome, name: str, chromosome: str, strand: str, *positions: str) -> Gene | None:
    if not (NAME.fullmatch(name) and name.isprintable()):
        raise ValueError(f"the name {name!r} must be printable, with no space and none of , ; = |")
    if strand not in ("+", "-"):
        raise ValueError(f"the strand must be + or -, not {strand!r}")
    start, end = map(int, positions[:2])
    firsts, ends = ([int(n) for n in cell.split(",") if n] for cell in positions[2:])
    if not firsts or len(firsts) != len(ends):
        raise ValueError(f"{name} has {len(firsts)} exon starts and {len(ends)} ends")
    if (contig := genome.find(chromosome)) is None:
        return None
    if not 0 <= start < end <= genome.lengths[contig]:
        raise ValueError(
            f"{name} spans {start} to {end}, but {contig} has {genome.lengths[contig]} bases"
        )
    return Gene(name, contig, strand, start, end, tuple(sorted(firsts + [n - 1 for n in ends])))
