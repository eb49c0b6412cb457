"""The examples that score variants, against SpliceAI's definition run on stock PyTorch."""

import gzip

import pytest
import torch
from splice_data import (
    WEIGHTS,
    gene,
    needs_data,
    random_dna,
    reverse_complement,
    stock_probabilities,
)
from splice_network import load_network

pysam = pytest.importorskip("pysam")

HEADER = "##fileformat=VCFv4.2\n#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\n"
GENE_HEADER = "#NAME\tCHROM\tSTRAND\tTX_START\tTX_END\tEXON_START\tEXON_END\n"
DNA = random_dna(14_000)
# Strand, start and end. They overlap, and the first starts with its contig.
GENES = {"FORWARD": ("+", 0, 9000), "REVERSE": ("-", 8000, 13_990)}


def changes_by_definition(networks, dna, transcript, position, ref, alt, distance=50):
    """The changes (4, 2 distance + 1) whose maxima are the scores, for one variant."""
    strand, start, end = transcript
    reach, columns = 5000 + distance, 2 * distance + 1
    span = range(position - 1 - reach, position + reach)
    window = "".join(dna[i] if start <= i < end else "N" for i in span)

    def predict(bases):
        if strand == "+":
            return stock_probabilities(networks, bases)
        return stock_probabilities(networks, reverse_complement(bases)).flip(1)

    before, after = predict(window), predict(window[:reach] + alt + window[reach + len(ref) :])
    pieces = [after[:, :distance]]
    if after.shape[1] > distance:
        pieces.append(after[:, distance : distance + len(alt)].amax(1, keepdim=True))
    rest = after[:, distance + len(alt) :]
    zeros = torch.zeros(2, columns - sum(piece.shape[1] for piece in (*pieces, rest)))
    acceptor, donor = torch.cat([*pieces, zeros, rest], dim=1) - before
    return torch.stack([acceptor, -acceptor, donor, -donor])


def assert_scores(text, changes):
    """Each score is the largest change to two decimals, and its position has that change."""
    numbers = text.split("|")[2:]
    scores, places = [float(n) for n in numbers[:4]], [int(n) for n in numbers[4:]]
    largest = changes.amax(dim=1).tolist()
    at_places = changes[range(4), [place + changes.shape[1] // 2 for place in places]].tolist()
    assert scores == pytest.approx(largest, abs=0.008)
    assert at_places == pytest.approx(largest, abs=0.004)


def line(position, ref, alt, contig="1", info="."):
    return f"{contig}\t{position}\t.\t{ref}\t{alt}\t.\t.\t{info}\n"


def ref(position, length=1):
    return DNA[position - 1 : position - 1 + length]


def other(position):
    return "C" if ref(position) == "A" else "A"


def snv(position, **columns):
    return line(position, ref(position), other(position), **columns)


def fields(text):
    """Each record's position, REF and INFO."""
    for row in (row.split("\t") for row in text.splitlines() if not row.startswith("#")):
        info = dict(entry.split("=") for entry in row[7].split(";"))
        yield int(row[1]), row[3], {key: value.split(",") for key, value in info.items()}


@pytest.fixture
def files(tmp_path):
    (tmp_path / "genome.fa").write_text(f">chr1\n{DNA[:8500].lower()}{DNA[8500:]}\n>chrM\nACGT\n")
    rows = [
        f"{name}\t1\t{s}\t{a}\t{b}\t{a},8520,\t8490,{b},\n" for name, (s, a, b) in GENES.items()
    ]
    (tmp_path / "genes.txt").write_text(GENE_HEADER + "".join(rows) + "AWAY\t9\t+\t0\t9\t0,\t9,\n")
    return tmp_path


@pytest.fixture
def score(run_example, ensemble, files):
    def run(lines, *options, checkpoints=1, device="cpu"):
        (files / "in.vcf").write_text(HEADER + "".join(lines))
        inputs = *list(ensemble)[:checkpoints], files / "genome.fa", files / "in.vcf"
        return run_example("score_variants", *inputs, "--device", device, *options)

    return run


def test_every_kind_of_variant_scores_as_defined(score, ensemble, files, device):
    lines = [
        snv(1),  # At the contig's start.
        line(13_985, ref(13_985, 9), ref(13_985)),  # A deletion over the gene's end.
        line(8400, ref(8400), f"{ref(8400)}GT,{ref(8400)}{random_dna(70, 1)}"),
        line(4000, ref(4000, 3), "TTGCA"),
        line(4100, ref(4100, 70), ref(4100)),  # Longer than the distance.
        *(snv(position) for position in (8600, 8495, 8496, 8990)),  # A cluster in each gene.
    ]
    output = score(lines, "--genes", files / "genes.txt", checkpoints=2, device=device.type)
    counts, largest = [], []
    for position, old, info in fields(output.out):
        counts.append(len(info["SpliceAI"]))
        for text in info["SpliceAI"]:
            new, name = text.split("|")[:2]
            changes = changes_by_definition(ensemble.values(), DNA, GENES[name], position, old, new)
            assert_scores(text, changes)
            largest.append(changes.max())
    assert counts == [1, 1, 4, 1, 1, 2, 2, 2, 2]
    assert min(largest) > 0.05  # Or any scores would pass.


def test_separate_clusters_share_a_call_without_mixing(score, ensemble):
    positions = [13_999, 13_998, 14_000, 13_000, 9, 10, 11, 12]
    records = list(fields(score(map(snv, positions), "--distance", 7).out))
    assert [position for position, _, _ in records] == positions
    for position, old, info in records[2:5]:
        for strand, text in zip("+-", info["SpliceAI"], strict=True):
            assert text.startswith(f"{other(position)}|{strand}|")
            variant = (strand, 0, len(DNA)), position, old, other(position)
            assert_scores(
                text, changes_by_definition(list(ensemble.values())[:1], DNA, *variant, 7)
            )


def test_no_record_is_dropped(score, files):
    skipped = {
        line(50, ref(50), "."): ".|no_alt",
        line(50, ref(50), "<DEL>", info="END=90"): "<DEL>|not_bases",
        line(50, "A", "C", contig="2"): "C|unknown_contig",
        line(14_000, "AA", "C"): "C|outside_contig",
        line(50, other(50), "G", info="SpliceAI=stale"): "G|ref_mismatch",
        line(50, ref(50, 101), "G"): "G|ref_too_long",
        line(2, "c", "G", contig="MT"): "G|no_gene",
    }
    mixed = line(60, ref(60), f"*,{other(60)}", info="AF=0.5")
    output = score([*skipped, mixed], "--genes", files / "genes.txt")
    *infos, last = (info for _, _, info in fields(output.out))
    assert [info["SpliceAISkipped"] for info in infos] == [[text] for text in skipped.values()]
    assert not any("SpliceAI" in info for info in infos)
    assert last["AF"] == ["0.5"]
    assert (last["SpliceAISkipped"], len(last["SpliceAI"])) == (["*|not_bases"], 1)
    assert "Scored 1 alleles of 8 records" in output.err
    assert "Skipped 1 as ref_mismatch" in output.err
    assert "such as AWAY on '9'" in output.err


def test_the_mask_keeps_losses_at_an_exon_edge_and_gains_elsewhere(score, files):
    def numbers(*options):
        output = score([snv(8490), snv(8521), snv(8000)], "--genes", files / "genes.txt", *options)
        texts = [text for _, _, info in fields(output.out) for text in info["SpliceAI"]]
        return torch.tensor([[float(n) for n in text.split("|")[2:6]] for text in texts])

    plain, masked = numbers("--distance", 0), numbers("--distance", 0, "--mask")
    assert torch.equal(masked[:4], plain[:4] * torch.tensor([0, 1, 0, 1]))
    assert torch.equal(masked[4], plain[4] * torch.tensor([1, 0, 1, 0]))
    assert not torch.equal(masked, plain)


def test_compressed_and_indexed_files_give_the_same(score, run_example, ensemble, files):
    plain = score([snv(7000, contig="chr1")]).out
    for name in ("genome.fa", "in.vcf"):
        pysam.tabix_compress(str(files / name), str(files / f"{name}.gz"))
    pysam.faidx(str(files / "genome.fa.gz"))
    inputs = next(iter(ensemble)), files / "genome.fa.gz", files / "in.vcf.gz"
    run_example("score_variants", *inputs, "--device", "cpu", "-o", files / "in.vcf.gz")
    assert gzip.decompress((files / "in.vcf.gz").read_bytes()).decode() == plain
    pysam.tabix_index(str(files / "in.vcf.gz"), preset="vcf")
    (record,) = pysam.VariantFile(files / "in.vcf.gz").fetch("chr1")
    assert len(record.info["SpliceAI"]) == 2


def test_a_bad_record_is_named_and_leaves_the_old_output(score, files):
    (files / "out.vcf").write_text("old")
    with pytest.raises(SystemExit, match="can't read record 2 of"):
        score([snv(5), "1 6 . A C . . .\n"], "-o", files / "out.vcf")
    assert [path.read_text() for path in files.glob("out*")] == ["old"]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (GENE_HEADER.replace("\t", ","), "line 1: a tab-separated header"),
        (GENE_HEADER + "A\t1\t1\t0\t9\t0,\t9,\n", "line 2: the strand must be"),
        (GENE_HEADER + "A\t1\t+\t0\t99999\t0,\t9,\n", "but chr1 has 14000 bases"),
        (GENE_HEADER + "A\t7\t+\t0\t9\t0,\t9,\n", "no gene on a contig"),
    ],
)
def test_a_bad_gene_table_is_named(score, files, table, message):
    (files / "genes.txt").write_text(table)
    with pytest.raises(SystemExit, match=message):
        score([snv(5)], "--genes", files / "genes.txt")


@needs_data
def test_the_real_network_loses_a_mutated_donor(run_example, tmp_path, device):
    dna = reverse_complement(gene())  # The plus strand, as in the reference genome.
    position = len(dna) + 1 - 15_258  # The first base of an intron.
    (tmp_path / "genome.fa").write_text(f">10\n{dna}\n")
    (tmp_path / "in.vcf").write_text(HEADER + line(position, "C", "T", contig="chr10"))
    inputs = WEIGHTS, tmp_path / "genome.fa", tmp_path / "in.vcf"
    ((_, _, info),) = fields(run_example("score_variants", *inputs, "--device", device.type).out)
    text, variant = info["SpliceAI"][1], (("-", 0, len(dna)), position, "C", "T")
    assert_scores(text, changes_by_definition([load_network(WEIGHTS)], dna, *variant))
    assert (float(text.split("|")[5]) > 0.9, text.split("|")[9]) == (True, "1")


def test_the_mutagenesis_map_has_every_change(run_example, ensemble, files, device):
    (checkpoint, network), _ = ensemble.items()
    options = "--strand", "-", "--plot", files / "map.svg", "--device", device.type
    output = run_example(
        "plot_mutagenesis", checkpoint, files / "genome.fa", "1:7,001-7004", *options
    )
    rows = [row.split("\t") for row in output.out.splitlines()[1:]]
    assert [row[:4] for row in rows] == [
        ["chr1", str(position), ref(position), new]
        for position in range(7001, 7005)
        for new in "ACGT"
        if new != ref(position)
    ]
    for _, position, old, new, *scores in rows[::11]:
        changes = changes_by_definition([network], DNA, ("-", 0, 14_000), int(position), old, new)
        assert list(map(float, scores)) == pytest.approx(changes.amax(1).tolist(), abs=0.008)
    assert "chr1:7001-7004" in (files / "map.svg").read_text()


@pytest.mark.parametrize(
    ("region", "message"),
    [("2", "no sequence '2'"), ("1:9-5", "must run upwards"), ("1:0-5", "positions 1 to 14000")],
)
def test_a_bad_region_is_named(run_example, files, region, message):
    with pytest.raises(SystemExit, match=message):
        run_example("plot_mutagenesis", "-", files / "genome.fa", region, "--plot", files / "a.png")


def test_the_benchmark_finds_stocks_scores(run_example, ensemble, files, monkeypatch):
    monkeypatch.setattr("variant_rate.SPACINGS", {"near": 3})
    options = "--count", 20, "--device", "cpu"
    output = run_example("variant_rate", next(iter(ensemble)), files / "genome.fa", *options)
    assert output.out.startswith("near")
    assert float(output.out.split()[-1]) <= 0.01
    assert "Scored 20 alleles of 20 records" in output.err
