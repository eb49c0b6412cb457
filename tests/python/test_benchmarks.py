"""The whole-model benchmarks, on tiny cases."""

import json
import sys

import convergence
import models
import networks
import pytest
import suite
import suite_models
import tf32_operands
import torch
import towers
from model_floor import needed_multiply_adds
from rewritten import rewrite
from splice_data import random_dna

import atrous


@pytest.fixture(params=["training", "saliency"])
def run_benchmark(request, monkeypatch):
    shape = 1, 32, 40
    cases = {"tcn": models.Case(models.temporal_network, shape, shape, request.param)}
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


@pytest.fixture
def run_suite(monkeypatch, tmp_path):
    shape = 2, 12, 200
    tiny = suite_models.Model(lambda: towers.resnet(channels=4, blocks=1), shape, shape)
    monkeypatch.setitem(suite_models.MODELS, "resnet", tiny)

    def run(*arguments):
        options = "--device", "cpu", "--compile", "--seconds", "1e-4", "--json", tmp_path / "r.json"
        monkeypatch.setattr(sys, "argv", ["suite.py", *map(str, options), *arguments])
        suite.main()
        return json.loads((tmp_path / "r.json").read_text())

    return run


def test_the_suite_reports_each_case(run_suite, capsys):
    report = run_suite("--cases", "resnet:batch:fp32", "resnet:inference:single:bf16")
    batch, single, training = report["results"]
    assert report["version"] == 1
    assert (single["case"], single["shape"]) == ("resnet:inference:single:bf16", [1, 12, 200])
    assert batch["gflop"] == training["gflop"] == 2 * single["gflop"]
    assert 0 < batch["error"]["fused"] < 1e-5 < single["error"]["fused"]
    assert 0.3 < batch["share"] <= 1
    speed_up = batch["ms"]["eager"] / batch["ms"]["fused"]
    assert report["speed_ups"][0]["geometric_mean"] == pytest.approx(speed_up)
    assert f"({speed_up:.2f}x)" in capsys.readouterr().out


@pytest.mark.parametrize("mode", ["inference", "training"])
def test_the_suite_fails_on_a_wrong_result(run_suite, monkeypatch, mode):
    monkeypatch.setattr(atrous, "fuse", lambda model: model.append(torch.nn.Tanh()))
    with pytest.raises(SystemExit, match=f"above the error bound: resnet:{mode}:batch:fp32"):
        run_suite("--cases", f"resnet:{mode}:batch:fp32")


def test_tf32_operands_are_rounded_in_both_directions():
    step = 2.0**-10
    x = torch.tensor([[[1 + step / 4, -1 - 3 * step / 4]]], requires_grad=True)
    weight = torch.full((1, 1, 1), 2 + step / 2, requires_grad=True)
    with tf32_operands.Tf32Operands():
        y = torch.conv1d(x, weight)
        dx, dweight = torch.autograd.grad(y, (x, weight), torch.full_like(y, 4 + step))
    assert y.flatten().tolist() == [2, -2 - 2 * step]
    assert (dx.flatten().tolist(), dweight.item()) == ([8, 8], -4 * step)


def test_the_suite_goes_on_after_a_failure(run_suite, monkeypatch, capsys):
    monkeypatch.setitem(suite_models.MODELS, "hifigan", suite_models.Model(list, (1,), (1,)))
    with pytest.raises(SystemExit, match=r"bound: hifigan:inference:batch:fp32$"):
        run_suite("--cases", "hifigan,resnet:inference:batch:fp32")
    assert "resnet:inference:batch:fp32" in capsys.readouterr().out


def test_the_suite_names_an_unknown_word(run_suite, capsys):
    with pytest.raises(SystemExit):
        run_suite("--cases", "resnet:fp8")
    assert "'fp8' is none of" in capsys.readouterr().err


def test_the_loss_curves_fall_together(ensemble, tmp_path, run_example):
    (tmp_path / "gene.fa").write_text(f">gene\n{random_dna(300)}\n")
    options = ["--steps=10", "--seeds=2", "--batch=2", "--positions=100", "--groups=1"]
    files = next(iter(ensemble)), tmp_path / "gene.fa"
    output = run_example(convergence.__name__, *files, *options, "--device=cpu")
    rows = [list(map(float, line.split())) for line in output.out.splitlines()[1:]]
    assert [step for step, *_ in rows] == list(range(1, 11))
    assert all(row[1:3] == pytest.approx(row[3:], rel=0.01) for row in rows)
    assert rows[-1][1] < rows[0][1]
