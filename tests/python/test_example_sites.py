"""The example that finds splice sites, and its readers of FASTA files and checkpoints."""

import gzip
import signal
import subprocess
import sys

import pytest
import torch
from splice_data import CHECKOUT, WEIGHTS, gene, needs_data, random_dna, stock_probabilities
from splice_network import SpliceNetwork, load_network, one_hot

fasta = pytest.importorskip("fasta", reason="needs pysam")
find_splice_sites = pytest.importorskip("find_splice_sites")


def rows(output):
    return [line.split("\t") for line in output.out.splitlines()[1:]]


@needs_data
def test_it_finds_the_known_sites(run_example, tmp_path):
    file, plot = tmp_path / "gene.fa", tmp_path / "sites.svg"
    file.write_bytes(f">$TUBB8_ part\r\nNNNN\r\n{gene()[10004:21000].lower()}\r\n".encode())
    output = run_example("find_splice_sites", WEIGHTS, file, "--plot", plot, "--threshold", 0.99)
    assert [site[:3] for site in rows(output)] == [
        ["$TUBB8_", "5149", "acceptor"],
        ["$TUBB8_", "5257", "donor"],
        ["$TUBB8_", "5336", "acceptor"],
        ["$TUBB8_", "5446", "donor"],
        ["$TUBB8_", "5947", "acceptor"],
    ]
    assert "$TUBB8_" in plot.read_text()


def test_records_that_share_or_span_calls_score_as_alone(
    run_example, ensemble, tmp_path, monkeypatch
):
    checkpoint, network = next(iter(ensemble.items()))
    monkeypatch.setattr(find_splice_sites, "WINDOW", 5300)
    records = {"a": random_dna(150), "empty": "", "b": "ACXGT", "long": random_dna(5400, 1)}
    text = "".join(f">{name}\n{bases}\n" for name, bases in records.items())
    (tmp_path / "in.fa.gz").write_bytes(gzip.compress(text.encode()))
    options = "--threshold", 1e-30, "--device", "cpu"
    output = run_example("find_splice_sites", checkpoint, tmp_path / "in.fa.gz", *options)
    assert "Skipped 'empty'" in output.err
    del records["empty"]
    for name, bases in records.items():
        expected = stock_probabilities([network], "N" * 5000 + bases + "N" * 5000)
        printed = [float(row[3]) for row in rows(output) if row[0] == name]
        assert printed == pytest.approx(expected.T.flatten().tolist(), abs=6e-4)


def test_it_reads_a_pipe_and_ends_quietly_when_its_reader_does(tmp_path):
    torch.save(SpliceNetwork().state_dict(), tmp_path / "model.pt")
    script = CHECKOUT / "examples" / "find_splice_sites.py"
    command = [sys.executable, script, tmp_path / "model.pt", "-", "--threshold", "1e-30"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*command, "--device", "cpu"], text=True, **pipes) as process:
        process.stdin.write(f">piped\n{random_dna(4000)}\n")
        process.stdin.close()
        process.stdout.readline()
        assert process.stdout.readline().startswith("piped\t1\tacceptor")
        process.stdout.close()
        assert process.stderr.read() == ""
        assert process.wait() == 128 + signal.SIGPIPE


def test_bases_are_read_as_users_save_them(tmp_path):
    file = tmp_path / "genes.fa"
    file.write_bytes(b"\xef\xbb\xbf\r\n>a premi\xe8re\r\nAc \r\n\r\ngU\r\n>b\r\nnRx")
    (a, first), (b, second) = fasta.read_records(str(file))
    assert (a, b) == ("a", "b")
    assert torch.equal(one_hot(first), torch.eye(4))
    assert torch.equal(one_hot(second), torch.zeros(4, 3))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no FASTA record"),
        (b"ACGT\n", "no FASTA record"),
        (">a\nACGT\n".encode("utf-16"), "in ASCII or UTF-8"),
        (b">protein\nMKLV\n", "'L' at position 3 of 'protein' is not a base"),
        (b">a\nAC\n+GT\n>b\nAA\n", "as in FASTQ"),
        (gzip.compress(f">a\n{random_dna(9000)}".encode())[:999], "cut or corrupt"),
    ],
    ids=["empty", "no name", "UTF-16", "protein", "plus", "cut"],
)
def test_a_bad_fasta_file_is_named(run_example, ensemble, tmp_path, content, message):
    (tmp_path / "input.fa").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        run_example("find_splice_sites", next(iter(ensemble)), tmp_path / "input.fa")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: {"model": state}, "missing, such as 'initial_conv.weight'; 1 unknown"),
        (lambda state: state | {"final_conv.bias": torch.ones(4)}, r"of shape \(3,\)"),
        (lambda state: state | {"final_conv.bias": torch.ones(3) / 0}, "NaN or infinity"),
        (lambda _: [1], "it holds a list"),
        (lambda _: torch.nn.ReLU(), "can't read it as plain tensors"),
    ],
)
def test_a_wrong_checkpoint_gets_one_line(ensemble, change, message):
    path, network = next(iter(ensemble.items()))
    torch.save(change(dict(network.state_dict())), path)
    with pytest.raises(ValueError, match=message) as error:
        load_network(path)
    assert len(str(error.value)) < len(str(path)) + 150
