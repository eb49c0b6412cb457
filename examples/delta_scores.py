"""SpliceAI's delta scores (Jaganathan et al. 2019), for many variants at once, on frozen networks.

A variant's four scores are the largest gain and loss of an acceptor's and a donor's probability
within a distance of it. Everything here is in the plus strand's order, whatever the gene's strand.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from fasta import Genome
from genes import Gene
from splice_network import FLANK, load_network, one_hot
from torch import Tensor

import atrous

SCORES = ("AG", "AL", "DG", "DL")
BATCH_BASES = {"cuda": 2_000_000, "cpu": 100_000}  # In one call on separate windows.
REGION_BASES = 100_000  # In one call of `substitute`, which keeps every layer's results.
# Single-base variants share their reference if this many lie within such steps of each other.
CLUSTER_SIZE, CLUSTER_STEP = 4, 2500


class Variant(NamedTuple):
    gene: Gene
    position: int  # Of the reference allele's first base, from 0.
    reference: str
    alternative: str


# The places in the list of some variants, and the changes (M, 2, columns) that these make to the
# probabilities of an acceptor and a donor.
Changes = tuple[list[int], Tensor]


class Scorer:
    def __init__(
        self, checkpoints: Sequence[Path], genome: Genome, distance: int, device: torch.device
    ) -> None:
        self.genome, self.distance, self.device = genome, distance, device
        self.columns, self.reach = 2 * distance + 1, FLANK + distance
        example = torch.zeros(1, 4, 2 * self.reach + 1, device=device)
        self.engines = [atrous.freeze(load_network(c).to(device), example) for c in checkpoints]

    def score(self, variants: Sequence[Variant]) -> tuple[Tensor, Tensor]:
        """The scores (M, 4) in the order of SCORES, and their distances from the variants."""
        if not variants:
            return torch.empty(0, len(SCORES)), torch.empty(0, len(SCORES), dtype=torch.long)
        order, maxima = [], []
        for indices, changes in self._changes(variants):
            order += indices
            maxima.append(torch.stack((changes, -changes), dim=2).flatten(1, 2).max(dim=2))
        places = torch.tensor(order).argsort()
        scores, columns = (torch.cat(parts).cpu()[places] for parts in zip(*maxima, strict=True))
        return scores, columns - self.distance

    def predict(self, dna: Tensor, strand: str) -> Tensor:
        """The ensemble's probabilities (N, 2, L - 10000) for one-hot DNA (N, 4, L)."""
        if strand == "-":  # In the order A, C, G, T, reversing the channels complements a base.
            return self.predict(dna.flip(1, 2), "+").flip(2)
        dna = dna.contiguous()
        return torch.stack([engine(dna)[:, 1:] for engine in self.engines]).mean(dim=0)

    def _changes(self, variants: Sequence[Variant]) -> Iterator[Changes]:
        clusters = list(_clusters(variants))
        for strand in "+-":
            on_strand = [
                cluster for cluster in clusters if variants[cluster[0]].gene.strand == strand
            ]
            for group in self._regions(variants, on_strand):
                yield self._by_substitution(variants, group, strand)

        clustered = {index for cluster in clusters for index in cluster}
        alike = defaultdict(list)
        for index, variant in enumerate(variants):
            if index not in clustered:
                # An insertion lengthens its window. A few sizes serve them all.
                inserted = max(len(variant.alternative) - len(variant.reference), 31)
                alike[variant.gene.strand, 1 << inserted.bit_length()].append(index)
        for (strand, spare), indices in alike.items():
            width = 2 * self.reach + 1 + spare
            count = max(BATCH_BASES[self.device.type] // (2 * width), 1)
            for start in range(0, len(indices), count):
                batch = indices[start : start + count]
                yield batch, self._by_windows([variants[i] for i in batch], strand, width)

    def _by_windows(self, variants: list[Variant], strand: str, width: int) -> Tensor:
        """Runs the network on a window around each variant, with and without it."""
        windows = []
        for gene, position, reference, alternative in variants:
            bases = gene.bases(self.genome, position - self.reach, position + self.reach + 1)
            changed = bases[: self.reach] + alternative + bases[self.reach + len(reference) :]
            windows += [bases.ljust(width, "N"), changed.ljust(width, "N")]
        sizes = torch.tensor([(len(v.reference), len(v.alternative)) for v in variants])
        removed, added = sizes.to(self.device).T[:, :, None, None]
        dna = one_hot("".join(windows), self.device).view(4, -1, width).transpose(0, 1)
        before, after = self.predict(dna, strand).unflatten(0, (-1, 2)).unbind(1)
        return torch.sub(self._aligned(after, removed, added), before[:, :, : self.columns])

    def _aligned(self, after: Tensor, removed: Tensor, added: Tensor) -> Tensor:
        """A changed sequence's probabilities, at the reference's positions.

        The first removed base gets the largest among the added ones, and the others get zero.
        """
        offsets = torch.arange(after.shape[2], device=self.device) - self.distance
        # SpliceAI's window shrinks with a deletion, and it counts what falls out as zero.
        after = after * (offsets <= self.distance + added - removed)
        largest = (after * ((offsets >= 0) & (offsets < added))).amax(dim=2, keepdim=True)
        offsets = offsets[: self.columns]
        sources = self.distance + torch.where(offsets < removed, offsets, offsets + added - removed)
        kept = after.gather(2, sources.expand(-1, 2, -1)) * ((offsets < 0) | (offsets >= removed))
        return torch.where(offsets == 0, largest, kept)

    def _regions(
        self, variants: Sequence[Variant], clusters: list[list[int]]
    ) -> Iterator[list[list[int]]]:
        group: list[list[int]] = []
        length = 0
        for cluster in clusters:
            group.append(cluster)
            length += (
                variants[cluster[-1]].position - variants[cluster[0]].position + 2 * self.reach
            )
            if length > REGION_BASES or cluster is clusters[-1]:
                yield group
                group, length = [], 0

    def _by_substitution(
        self, variants: Sequence[Variant], clusters: list[list[int]], strand: str
    ) -> Changes:
        """Runs the clusters' references once, end to end, and then only what each base reaches."""
        bases, places = "", []
        for cluster in clusters:
            first, last = variants[cluster[0]], variants[cluster[-1]]
            start = first.position - self.reach
            places += [len(bases) + variants[index].position - start for index in cluster]
            bases += first.gene.bases(self.genome, start, last.position + self.reach + 1)
        indices = [index for cluster in clusters for index in cluster]
        dna, positions = one_hot(bases, self.device)[None], torch.tensor(places)
        values = one_hot("".join(variants[index].alternative for index in indices), self.device).T
        starts = (positions - self.reach).to(self.device)
        before = self.predict(dna, strand)[0].unfold(1, self.columns, 1)[:, starts].transpose(0, 1)
        return indices, self._substitute(dna, positions, values, strand) - before

    def _substitute(self, dna: Tensor, positions: Tensor, values: Tensor, strand: str) -> Tensor:
        if strand == "-":
            mirrored = dna.shape[2] - 1 - positions
            return self._substitute(dna.flip(1, 2), mirrored, values.flip(1), "+").flip(2)
        outputs = [e.substitute(dna, positions, values, window=self.columns) for e in self.engines]
        return torch.stack(outputs).mean(dim=0)[:, 1:]


def _clusters(variants: Sequence[Variant]) -> Iterator[list[int]]:
    """Runs of single-base variants in one gene, each sorted by position."""
    by_gene = defaultdict(list)
    for index, variant in enumerate(variants):
        if len(variant.reference) == len(variant.alternative) == 1:
            by_gene[variant.gene].append((variant.position, index))
    for entries in by_gene.values():
        runs: list[list[int]] = []
        first = last = -REGION_BASES
        for position, index in sorted(entries):
            if position - last > CLUSTER_STEP or position - first > REGION_BASES:
                runs.append([])
                first = position
            runs[-1].append(index)
            last = position
        yield from (run for run in runs if len(run) >= CLUSTER_SIZE)
