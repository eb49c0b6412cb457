"""`atrous info` and `atrous bench`. Nothing here depends on how fast anything is."""

import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import atrous
from atrous._cli import timing
from atrous._cli.bench import command
from atrous._cli.bench.cases import MODES, PEERS, Case
from atrous._cli.bench.floor import Rates
from atrous._cli.bench.results import Report, Result
from atrous._cli.main import main
from atrous._cli.options import Shape

TINY = {"batch": 2, "channels": 8, "length": 101, "kernel_size": 3, "dilation": 2}
TINY_FLAGS = [f"--{key.replace('_', '-')}={size}" for key, size in TINY.items()]
QUICK = ["--device", "cpu", "--peers", "eager", "--json", "out.json"]


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved():
    return json.loads(Path("out.json").read_text())


def workloads_file(*names):
    Path("workloads.json").write_text(json.dumps([{"name": name, **TINY} for name in names]))
    return ["--workloads-file", "workloads.json"]


def test_info_runs_as_a_module():
    text = subprocess.check_output([sys.executable, "-m", "atrous", "info"], text=True)
    assert torch.__version__ in text
    assert ", ".join(atrous.backends("cpu")) in text


def test_every_mode_back_end_and_peer_is_timed(device, capsys):
    backends = atrous.backends(device)
    flags = ["--device", device.type, "--dtype", "fp32", "--json", "out.json", "--chart", "out.png"]
    choices = ["--mode", *MODES, "--peers", *PEERS, "--backend", *backends]
    assert main(["bench", *TINY_FLAGS, *flags, *choices]) == 0, capsys.readouterr().err
    inference, forward, step = saved()["results"]
    assert list(inference["microseconds"]) == ["floor", *backends, *PEERS]
    assert list(forward["microseconds"]) == ["floor", *backends, "eager", "compiled"]
    assert list(step["error"]) == backends
    assert min(step["peak_bytes"].values()) >= 2 * (2 * 8 * 101 * 4)  # y and dx
    assert Path("out.png").read_bytes().startswith(b"\x89PNG")


def test_16_bit_types_pass_the_check_in_a_loop(device):
    flags = ["--device", device.type, "--dtype", "bf16", "fp16", "--mode", "train-step", "--loop"]
    assert main(["bench", *TINY_FLAGS, *QUICK, *flags]) == 0
    assert saved()["timer"] == "loop"
    assert [result["case"]["dtype"] for result in saved()["results"]] == ["bf16", "fp16"]


@pytest.mark.parametrize(("flags", "batch"), [([], 2), (["--batch", "1"], 1)])
def test_shipped_workloads_are_resized_on_the_cpu(flags, batch):
    assert main(["bench", *QUICK, "--workload", "block-small", *flags]) == 0
    (result,) = saved()["results"]
    assert Shape(**result["case"]["shape"]) == Shape(batch, 64, 1024, 3, 2)


def test_a_wrong_result_is_never_timed(monkeypatch, capsys):
    forward = atrous.DilatedResidualBlock.forward
    monkeypatch.setattr(atrous.DilatedResidualBlock, "forward", lambda s, x: forward(s, x) * 1.001)
    assert main(["bench", *TINY_FLAGS, *QUICK]) == 1
    assert list(saved()["results"][0]["microseconds"]) == ["floor", "eager"]
    assert "WrongResult: y" in capsys.readouterr().err


def test_finished_cases_survive_an_interruption(monkeypatch):
    measure = command.measure

    def interrupted(case, plan, result):
        if case.workload == "second":
            raise KeyboardInterrupt
        measure(case, plan, result)

    monkeypatch.setattr(command, "measure", interrupted)
    assert main(["bench", *QUICK, *workloads_file("first", "second")]) == 130
    assert [result["case"]["workload"] for result in saved()["results"]] == ["first"]


def test_saved_results_give_the_same_table_and_keep_names_as_text(capsys):
    name = r"[bold]$\nonsense$ :smile:"
    assert main(["bench", *QUICK, *workloads_file(name, "plain")]) == 0
    table, progress = capsys.readouterr()
    assert name in table
    assert name in progress
    assert main(["bench", "--from-json", "out.json", "--chart", "out.svg"]) == 0
    assert capsys.readouterr().out == table
    assert name in Path("out.svg").read_text()


def test_a_workloads_file_from_windows_is_read():
    text = json.dumps([TINY], indent=2).replace("\n", "\r\n")
    Path("w.json").write_bytes(text.encode("utf-8-sig"))
    assert main(["bench", *QUICK, "--workloads-file", "w.json"]) == 0
    assert saved()["results"][0]["case"]["shape"] == TINY


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        ("[{", "not valid JSON"),
        ("[]", "one or more"),
        (json.dumps([{"batch": 2}]), "workload 1: channels is missing"),
        (json.dumps([TINY, {**TINY, "length": "9"}]), 'workload 2: length is "9"'),
        (json.dumps([{**TINY, "dilation": 0}]), "dilation is 0"),
        (json.dumps([{**TINY, "stride": 2}]), "unknown key 'stride'"),
        (json.dumps([TINY, TINY]), "used twice"),
    ],
)
def test_a_bad_workloads_file_is_refused(contents, words, capsys):
    Path("w.json").write_text(contents)
    assert main(["bench", *QUICK, "--workloads-file", "w.json"]) == 2
    assert words in capsys.readouterr().err
    assert not Path("out.json").exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--workload", "block-65"], "choose from block-small, "),
        (["--workload", "block-64", "--length", "9"], "not both"),
        (["--backend", "cuda_wgmma"], "no back end 'cuda_wgmma' on cpu"),
        (["--json", "absent/out.json"], "no folder absent"),
        (["--chart", "out.txt"], "must end in"),
        (["--from-json", "workloads.json"], "not written by"),
        (["--workloads-file", "absent.json"], "absent.json"),
        (["--workloads-file", "workloads.json", "--json", "workloads.json"], "overwrite"),
        (["--mode", "train-step", "--batch", "1", "--length", "1"], "more than one value"),
    ],
)
def test_a_bad_call_is_refused(flags, words, capsys):
    workloads_file("tiny")
    assert main(["bench", *QUICK, *flags]) == 2
    assert words in capsys.readouterr().err


def test_the_floor_is_the_slower_of_memory_and_arithmetic():
    rates = Rates({"bf16": 800e12}, bytes_per_second=3.03e12)

    def microseconds(shape, mode):
        return round(1e6 * rates.floor_seconds(Case("", shape, "bf16", mode)))

    assert [microseconds(Shape(64, 64, 16384, 3, 4), mode) for mode in MODES] == [89, 133, 354]
    assert [microseconds(Shape(64, 512, 2114, 3, 64), mode) for mode in MODES] == [266, 266, 798]


def test_a_gpu_summary_leaves_out_small_workloads():
    def result(batch, eager):
        return Result(Case("", Shape(batch=batch), "fp32", "inference"), {"a": 1, "eager": eager})

    results = [result(16, eager=100), result(64, eager=2), result(128, eager=8)]
    report = Report("", "", "cuda", "", "graph", True, None, ["a"], ["eager"], Rates({}), results)
    summary = report.summarise("inference", "a", "eager")
    assert (summary.cases, summary.minimum) == (2, 2)
    assert math.isclose(summary.geometric_mean, 4)


def test_peak_memory_counts_temporaries_but_not_inputs(device):
    x = torch.ones(1024, device=device)
    assert timing.peak_bytes(lambda: (x + x) * x, x.device) == 2 * x.nbytes


def test_the_time_is_that_of_one_call(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])

    def call():
        now[0] += 0.001

    assert timing.median_seconds([call] * 3, torch.device("cpu")) == pytest.approx(0.001)
