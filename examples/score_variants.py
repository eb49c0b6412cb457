"""Adds SpliceAI's delta scores and positions to each record of a VCF file, with atrous.freeze.

Every record is written, in its order. An allele that can't be scored gets the reason in the field
SpliceAISkipped, and the counts go to standard error.
"""

import argparse
import itertools
import re
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import command_line
import vcf
from delta_scores import SCORES, Scorer, Variant
from fasta import Genome
from genes import Gene, GeneIndex, read_genes, whole_strands
from pysam import VariantRecord
from splice_network import FLANK

FORMAT = "|".join(["ALLELE", "SYMBOL", *(f"{kind}_{s}" for kind in ("DS", "DP") for s in SCORES)])
FIELDS = {
    "SpliceAI": "Delta scores (DS) and positions (DP) for acceptor gain (AG), acceptor loss (AL), "
    f"donor gain (DG) and donor loss (DL). Format: {FORMAT}",
    "SpliceAISkipped": "Why an allele has no delta scores. Format: ALLELE|REASON",
}
REASONS = {
    "no_alt": "the record has no ALT",
    "not_bases": "ALT is symbolic, a breakend or *",
    "unknown_contig": "the FASTA file has no such contig",
    "outside_contig": "the position is outside the contig",
    "ref_mismatch": "REF differs from the FASTA file. Are both of the same assembly?",
    "ref_too_long": "REF is longer than twice --distance",
    "no_gene": "no gene of --genes holds the position",
}
CHUNK = {"cuda": 4096, "cpu": 256}  # Records scored together.
PLAIN_ALLELE = re.compile("[ACGTN]+", re.IGNORECASE)
UNCERTAIN_AS_N = str.maketrans("URYSWKMBDHVX", "T" + "N" * 11)


class Annotator:
    def __init__(self, scorer: Scorer, genes: GeneIndex, mask: bool) -> None:
        self.scorer, self.genes, self.mask = scorer, genes, mask
        self.alleles: Counter[str] = Counter()  # By reason, or "scored".

    def annotate(self, records: list[VariantRecord]) -> None:
        variants = [self.variants_of(record) for record in records]
        scores, distances = self.scorer.score(list(itertools.chain.from_iterable(variants)))
        results = zip(scores.tolist(), distances.tolist(), strict=True)
        for record, own in zip(records, variants, strict=True):
            set_field(record, "SpliceAI", [self.describe(v, *next(results)) for v in own])

    def variants_of(self, record: VariantRecord) -> list[Variant]:
        """One for each allele and gene. The alleles that give none are marked in the record."""
        reference, skipped = record.ref or "", []
        variants: list[Variant] = []
        genes, obstacle = self.locate(record.contig, record.start, reference)
        for allele in record.alts or (".",):
            reason = obstacle
            if not PLAIN_ALLELE.fullmatch(allele):
                reason = "no_alt" if allele == "." else "not_bases"
            self.alleles[reason or "scored"] += 1
            if reason:
                skipped.append(f"{allele}|{reason}")
            else:
                variants += (Variant(gene, record.start, reference, allele) for gene in genes)
        set_field(record, "SpliceAISkipped", skipped)
        return variants

    def locate(self, name: str, start: int, reference: str) -> tuple[list[Gene], str | None]:
        """The genes at a reference allele, or why it can't be scored."""
        genome, end = self.scorer.genome, start + len(reference)
        if (contig := genome.find(name)) is None:
            return [], "unknown_contig"
        if start < 0 or end > genome.lengths[contig]:
            return [], "outside_contig"
        if canonical(genome.fetch(contig, start, end)) != canonical(reference):
            return [], "ref_mismatch"
        if len(reference) > max(2 * self.scorer.distance, 1):
            return [], "ref_too_long"
        genes = self.genes.at(contig, start)
        return genes, None if genes else "no_gene"

    def describe(self, variant: Variant, scores: list[float], distances: list[int]) -> str:
        if self.mask:  # Only a gain away from the nearest exon edge counts, or a loss at it.
            edge = variant.gene.to_nearest_edge(variant.position)
            for index, name in enumerate(SCORES):
                scores[index] *= (distances[index] == edge) == name.endswith("L")
        texts = "|".join([f"{score:.2f}" for score in scores]).replace("-0.00", "0.00")
        return "|".join([variant.alternative, variant.gene.name, texts, *map(str, distances)])

    def summary(self) -> Iterator[str]:
        for reason, text in REASONS.items():
            if self.alleles[reason]:
                yield f"Skipped {self.alleles[reason]:,} as {reason}: {text}"


def canonical(bases: str) -> str:
    return bases.upper().translate(UNCERTAIN_AS_N)


def set_field(record: VariantRecord, name: str, values: list[str]) -> None:
    if values:
        record.info[name] = ",".join(values)
    elif name in record.info:  # From an earlier run.
        del record.info[name]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("checkpoints", nargs="+", type=Path, metavar="checkpoint", help="several make an ensemble")
    add("fasta", help="the reference genome; without an index (.fai) it is read into memory")
    add("vcf", help="VCF or BCF, compressed or not, or - for standard input")
    add("--genes", type=Path, metavar="FILE", help="SpliceAI's table; default: score both strands")
    add("--distance", type=int, default=50, help="of a site from the variant; default: %(default)s")
    add("--mask", action="store_true", help="zero gains at known sites, and losses elsewhere")
    add("-o", "--output", type=command_line.new_file, metavar="FILE", help="a .vcf or .vcf.gz")
    command_line.add_device(parser)
    arguments = parser.parse_args()
    if not 0 <= arguments.distance < FLANK:
        parser.error(f"--distance must be from 0 to {FLANK - 1}, not {arguments.distance}")
    if arguments.mask and not arguments.genes:
        parser.error("--mask needs the exons of --genes")
    if arguments.output and arguments.output.suffix.lower() == ".bcf":
        parser.error("--output writes VCF: name a .vcf or .vcf.gz")
    return arguments


@command_line.reporting_errors
def main() -> None:
    arguments = parse_arguments()
    start, count = time.perf_counter(), 0
    source = vcf.reading(
        arguments.vcf, show_progress=bool(arguments.output) or not sys.stdout.isatty()
    )
    with source as (header, records), vcf.writing(arguments.output) as output:
        genome = Genome(arguments.fasta)
        genes = read_genes(arguments.genes, genome) if arguments.genes else whole_strands(genome)
        scorer = Scorer(arguments.checkpoints, genome, arguments.distance, arguments.device)
        annotator = Annotator(scorer, GeneIndex(genes), arguments.mask)
        for name, description in FIELDS.items():
            if name not in header.info:
                header.info.add(name, ".", "String", description)
        # As text, which unlike pysam's writer takes the contigs and fields that a header omits.
        output.write(str(header).encode(errors="surrogateescape"))
        while chunk := list(itertools.islice(records, CHUNK[arguments.device.type])):
            annotator.annotate(chunk)
            output.write("".join(map(str, chunk)).encode(errors="surrogateescape"))
            count += len(chunk)
    scored, seconds = annotator.alleles["scored"], time.perf_counter() - start
    print(f"Scored {scored:,} alleles of {count:,} records in {seconds:.1f} s", file=sys.stderr)
    for line in annotator.summary():
        print(line, file=sys.stderr)


if __name__ == "__main__":
    main()
