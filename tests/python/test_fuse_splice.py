"""The splice example and the whole-model benchmark, with a real network and real DNA if present."""

import json
import os
import sys
from pathlib import Path

import models
import networks
import numpy as np
import pytest
import torch
from fuse_checks import stock_steps
from model_floor import needed_multiply_adds
from rewritten import rewrite
from splice_network import SpliceNetwork, load_network, one_hot

import atrous

CHECKOUT = Path(__file__).resolve().parents[2]
DATA = Path(os.environ.get("ATROUS_SPLICE_DIR", CHECKOUT.parent / "shared" / "splice"))
WEIGHTS, GENE = DATA / "model_10000nt_rs10.pt", DATA / "tubb8.fa"

needs_data = pytest.mark.skipif(not WEIGHTS.exists(), reason="set ATROUS_SPLICE_DIR to run this")


def gene():
    return "".join(GENE.read_text().splitlines()[1:])


@needs_data
def test_the_real_network(device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    network = atrous.fuse(load_network(WEIGHTS).to(device))
    dna = one_hot(gene())[None].to(device)
    with torch.inference_mode():
        probabilities = network(dna)[0].cpu().numpy()
    error = np.abs(probabilities - np.load(DATA / "expected.npy")).max()
    assert error < (2e-3 if device.type == "cuda" else 1e-5)
    assert atrous.last_backend() in atrous.backends(device)
    assert stock_steps(network, dna[:, :, :10101]) == {}
    assert atrous.explain(network).count("norm, leaky_relu(0.1), conv") == 32


@pytest.fixture
def example():
    pytest.importorskip("Bio")
    return pytest.importorskip("find_splice_sites")


@pytest.fixture
def run_example(example, monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["find_splice_sites.py", *map(str, arguments)])
        example.main()
        return [line.split("\t") for line in capsys.readouterr().out.splitlines()[1:]]

    return run


@needs_data
def test_the_example_finds_the_known_sites(run_example, tmp_path):
    fasta, plot = tmp_path / "gene.fa", tmp_path / "sites.svg"
    fasta.write_bytes(f">$TUBB8_ part\r\nNNNN\r\n{gene()[10004:21000].lower()}\r\n".encode())
    sites = run_example(WEIGHTS, fasta, "--plot", plot, "--threshold", 0.99)
    assert [site[:3] for site in sites] == [
        ["$TUBB8_", "5149", "acceptor"],
        ["$TUBB8_", "5257", "donor"],
        ["$TUBB8_", "5336", "acceptor"],
        ["$TUBB8_", "5446", "donor"],
        ["$TUBB8_", "5947", "acceptor"],
    ]
    assert "$TUBB8_" in plot.read_text()


def test_windows_join_up(example, monkeypatch):
    network, cpu = SpliceNetwork(groups=((5, 3),)).eval(), torch.device("cpu")
    sequence = "".join("ACGTN"[i] for i in torch.randint(5, (250,)))
    whole = example.score(network, sequence, cpu)
    monkeypatch.setattr(example, "WINDOW", 100)
    torch.testing.assert_close(example.score(network, sequence, cpu), whole)
    assert whole.shape == (2, 250)


def test_bases_are_read_as_users_save_them(example, tmp_path):
    fasta = tmp_path / "genes.fa"
    fasta.write_bytes(b"\xef\xbb\xbf\r\n>a first\r\nAc \r\n\r\ngU\r\n>b\r\nnR")
    (a, first), (b, second) = example.read_sequences(fasta)
    assert (a, b) == ("a", "b")
    assert torch.equal(one_hot(first), torch.eye(4))
    assert torch.equal(one_hot(second), torch.zeros(4, 2))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no FASTA record"),
        (b"ACGT\n", "no FASTA record"),
        (b">a\n>b\nACGT\n", "'a' is empty"),
        (b">protein\nMKLV\n", "'L' at position 3 of 'protein' is not a base"),
        (b"\x1f\x8b\x08", "plain-text FASTA"),
        (b">a\nACGT\n", "as a SpliceAI-10k state dict"),
    ],
)
def test_the_example_names_a_bad_file(run_example, tmp_path, content, message):
    (tmp_path / "input.fa").write_bytes(content)
    torch.save({"weight": torch.ones(1)}, tmp_path / "other.pt")
    with pytest.raises(SystemExit, match=message):
        run_example(tmp_path / "other.pt", tmp_path / "input.fa")


@pytest.fixture
def run_benchmark(monkeypatch):
    shape = 1, 32, 40
    cases = {"tcn": models.Case(models.temporal_network, shape, shape, training=True)}
    monkeypatch.setattr(models, "CASES", cases)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["models.py", "--peers", "eager", *map(str, arguments)])
        models.main()

    return run


def test_the_benchmark_reports_each_peer(run_benchmark, tmp_path, capsys):
    run_benchmark("--device", "cpu", "--json", tmp_path / "times.json")
    (result,) = json.loads((tmp_path / "times.json").read_text())["results"]
    assert (result["case"], result["backend"]) == ("tcn", atrous.backends("cpu")[0])
    assert f"{result['ms']['eager'] / result['ms']['fused']:.2f}x" in capsys.readouterr().out


def test_the_floor_leaves_out_what_a_crop_makes_useless():
    model = networks.ProfileNetwork(channels=32, layers=1, margin=100)
    # The head needs 100 positions, the layer before it 74 more, and the stem 4 more again.
    expected = 100 * 2 * 32 * 75 + 174 * 32 * 32 * 3 + 178 * 32 * 4 * 21
    assert needed_multiply_adds(model, torch.randn(1, 4, 300)) == (expected, 200)


def test_the_rewritten_peer_is_the_same_model():
    model, x = networks.temporal_network(4, 8, 2).eval(), torch.randn(2, 4, 30)
    rewritten, transposed = rewrite(model, x)
    torch.testing.assert_close(rewritten(transposed).float(), model(x), rtol=1e-2, atol=1e-2)


def test_the_benchmark_refuses_a_wrong_result(run_benchmark, monkeypatch):
    monkeypatch.setattr(atrous, "fuse", lambda model: model.append(torch.nn.Tanh()))
    with pytest.raises(SystemExit, match="the fused model's error"):
        run_benchmark("--device", "cpu")
