"""Reads FASTA files through pysam: record by record, or as a genome to look things up in."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pysam

BASES = b"ACGTUNRYSWKMBDHVXacgtunryswkmbdhvx"  # IUPAC's codes, and X for a masked base.
NOT_A_BASE = re.compile(f"[^{BASES.decode()}]")

# Descriptions that are not UTF-8 pass through unchanged.
pysam.set_encoding_error_handler("surrogateescape")


class Record(NamedTuple):
    name: str
    sequence: str


def read_records(source: str) -> Iterator[Record]:
    """From a plain or gzip file, or from standard input for "-". Some may have no bases."""
    if Path(source).is_dir():
        raise ValueError(f"{source} is a folder, not a FASTA file")
    has_bases = False
    try:
        with pysam.FastxFile(source) as file:
            for entry in file:
                if entry.quality is not None:
                    raise ValueError(f"{entry.name!r} has a line that starts with '+', as in FASTQ")
                record = _checked(entry.name or "", entry.sequence or "")
                has_bases |= bool(record.sequence)
                yield record
    except ValueError as error:
        cause = str(error).replace(f"unknown problem parsing {source}", "it is cut or corrupt")
        raise ValueError(f"can't read {source} as FASTA: {cause}") from error
    if not has_bases:
        raise ValueError(
            f"{source} holds no FASTA record with bases: a line such as '>name' and then the "
            "sequence, in ASCII or UTF-8, with lines that end in LF or CRLF"
        )


def _is_dna(sequence: str) -> bool:
    return sequence.isascii() and not sequence.encode().translate(None, BASES)


def _checked(name: str, sequence: str) -> Record:
    sequence = "".join(sequence.split())
    if not _is_dna(sequence) and (stray := NOT_A_BASE.search(sequence)):
        raise ValueError(f"{stray[0]!r} at position {stray.end()} of {name!r} is not a base")
    return Record(name, sequence)


def plain_name(contig: str) -> str:
    """The same for chr1 and 1, and for chrM and MT."""
    name = contig.upper().removeprefix("CHR")
    return "M" if name == "MT" else name


class Genome:
    """Read through its index (`samtools faidx`) if it has one, and otherwise held in memory."""

    def __init__(self, source: str) -> None:
        self._sequences: dict[str, str] = {}
        self._indexed = None
        if Path(f"{source}.fai").exists():
            self._indexed = pysam.FastaFile(source)
            self.lengths = dict(zip(self._indexed.references, self._indexed.lengths, strict=True))
        else:
            for name, sequence in read_records(source):
                if self._sequences.setdefault(name, sequence) is not sequence:
                    raise ValueError(f"{source} has two sequences named {name!r}")
            self.lengths = {name: len(sequence) for name, sequence in self._sequences.items()}
        self._by_plain_name = {plain_name(name): name for name in self.lengths}

    def find(self, contig: str) -> str | None:
        """This genome's name for a contig, which may have or lack the prefix chr."""
        return contig if contig in self.lengths else self._by_plain_name.get(plain_name(contig))

    def fetch(self, contig: str, start: int, end: int) -> str:
        """From `start`, counted from 0, to before `end`. Both must lie in the contig."""
        if self._indexed is None:
            return self._sequences[contig][start:end]
        sequence: str = self._indexed.fetch(contig, start, end)
        if len(sequence) != end - start or not _is_dna(sequence):
            place = f"{contig}:{start + 1}-{end}"
            raise ValueError(f"{place} is not all bases, or the FASTA file's index is out of date")
        return sequence
