"""`atrous info` and `atrous bench`. Nothing here depends on how fast anything is."""

import json
import math
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

import atrous
from atrous._cli import timing
from atrous._cli.bench import command, floor
from atrous._cli.bench.cases import MODES, PEERS, Case
from atrous._cli.bench.floor import Rates, floor_seconds
from atrous._cli.bench.operations import OPERATIONS
from atrous._cli.bench.results import Report, Result
from atrous._cli.bench.workloads import choose_workloads
from atrous._cli.main import build_parser, main
from atrous._cli.options import Shape

TINY = {"batch": 2, "channels": 8, "length": 101, "kernel_size": 3, "dilation": 2}
TINY_FLAGS = [f"--{key.replace('_', '-')}={size}" for key, size in TINY.items()]
QUICK = ["--device", "cpu", "--peers", "eager", "--json", "out.json"]


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _brief_timing(monkeypatch):
    monkeypatch.setattr(timing, "_CPU_BUDGET", 0.01)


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
    assert list(inference["microseconds"]) == [*backends, *PEERS, "floor"]
    assert list(forward["microseconds"]) == [*backends, "eager", "compiled", "floor"]
    assert list(step["error"]) == backends
    assert min(step["peak_bytes"].values()) >= 2 * (2 * 8 * 101 * 4)  # y and dx
    assert Path("out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("operation", OPERATIONS)
def test_every_type_passes_the_check_in_a_loop(operation, device):
    """On enough values that rounding flips some ReLUs."""
    flags = ["--device", device.type, "--operation", operation, "--mode", "train-step", "--loop"]
    shape = ["--batch=2", "--channels=16", "--length=2000", "--dtype", "fp32", "bf16", "fp16"]
    assert main(["bench", *QUICK, *flags, *shape, "--peers"]) == 0
    assert saved()["timer"] == "loop"
    assert [result["case"]["dtype"] for result in saved()["results"]] == ["fp32", "bf16", "fp16"]


@pytest.mark.parametrize("contender", ["eager", "compiled", "channels-last", "cpu_portable"])
@pytest.mark.parametrize(
    ("operation", "formula"),
    [
        ("norm-relu", lambda x, conv: x + conv(torch.relu(x / math.sqrt(1 + 1e-5)))),
        ("leaky-relu", lambda x, conv: x + conv(functional.leaky_relu(x, 0.1))),
        ("relu-after", lambda x, conv: x + torch.relu(conv(x))),
    ],
)
def test_each_contender_runs_the_named_operation(operation, formula, contender):
    case = Case("", Shape(**TINY), "fp32", "inference", operation)
    module = case.module_for(contender, torch.device("cpu"))
    assert hasattr(module, "norm") == (operation == "norm-relu")
    weight, bias = module.conv.weight.reshape(8, 8, 3), module.conv.bias
    x = torch.randn(case.shape.of_input)
    right = formula(x, lambda h: functional.conv1d(h, weight, bias, padding=2, dilation=2))
    torch.testing.assert_close(module(case.input_for(contender, x)).reshape(x.shape), right)


def test_shipped_workloads_have_their_models_operations():
    def operations(*flags):
        args = build_parser().parse_args(["bench", *flags])
        workloads = choose_workloads(args, torch.device("cpu"))
        return {(name.split("-")[0], listed.operation) for name, listed in workloads.items()}

    plain = {(family, "norm-relu") for family in ("block", "splice", "ragged")}
    assert operations() == plain | {("vocoder", "leaky-relu"), ("profile", "relu-after")}
    assert {operation for _, operation in operations("--operation", "norm-relu")} == {"norm-relu"}


def test_a_workloads_file_can_name_operations(capsys):
    Path("w.json").write_text(json.dumps([TINY, {**TINY, "operation": "relu-after"}]))
    assert main(["bench", *QUICK, "--workloads-file", "w.json"]) == 0
    cases = [result["case"] for result in saved()["results"]]
    assert [case["operation"] for case in cases] == ["norm-relu", "relu-after"]
    assert "| relu-after | fp32 |" in capsys.readouterr().out


@pytest.mark.parametrize(("flags", "batch"), [([], 2), (["--batch", "1"], 1)])
def test_shipped_workloads_are_resized_on_the_cpu(flags, batch):
    assert main(["bench", *QUICK, "--workload", "block-small", *flags]) == 0
    (result,) = saved()["results"]
    assert Shape(**result["case"]["shape"]) == Shape(batch, 64, 1024, 3, 2)


def test_a_wrong_result_is_never_timed(monkeypatch, capsys):
    forward = atrous.DilatedResidualBlock.forward
    monkeypatch.setattr(atrous.DilatedResidualBlock, "forward", lambda s, x: forward(s, x) * 1.001)
    assert main(["bench", *TINY_FLAGS, *QUICK]) == 1
    assert list(saved()["results"][0]["microseconds"]) == ["eager", "floor"]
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


def test_results_of_a_later_format_are_refused(capsys):
    Path("later.json").write_text('{"version": 3}')
    assert main(["bench", "--from-json", "later.json"]) == 2
    assert "format version 3: it needs a newer atrous" in capsys.readouterr().err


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
        (json.dumps([{**TINY, "operation": "gelu"}]), 'operation is "gelu"; choose from'),
        (json.dumps([{**TINY, "operation": []}]), "operation is []"),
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


GPU = Rates({"tf32": 400e12, "fp16": 800e12, "bf16": 800e12}, 3e12, cache_bytes=50 << 20)


@pytest.mark.parametrize(
    ("batch", "operation", "passes"),
    [
        (64, "norm-relu", [2, 3, 8]),
        (64, "leaky-relu", [2, 2, 5]),
        (64, "relu-after", [2, 2, 5]),
        (16, "norm-relu", [2, 2, 7]),  # x fits in the cache.
        (8, "norm-relu", [2, 2, 4]),  # So does dy.
        (1, "norm-relu", [0, 0, 0]),  # So do all the rotated tensors.
    ],
)
def test_the_floor_counts_passes_over_memory(batch, operation, passes):
    rates = Rates({"bf16": math.inf}, GPU.bytes_per_second, GPU.cache_bytes)
    shape = Shape(batch, 64, 16384, 3, 4)
    cases = (Case("", shape, "bf16", mode, operation) for mode in MODES)
    floors = [floor_seconds(case, "cuda_wgmma", True, rates) for case in cases]
    assert floors == pytest.approx([n * 2 * math.prod(shape.of_input) / 3e12 for n in passes])


@pytest.mark.parametrize(
    ("dtype", "operation", "backend", "tf32", "forward", "step"),
    [
        ("bf16", "norm-relu", "cuda_wgmma", True, 1, 3),
        ("fp32", "norm-relu", "cuda_wgmma", True, 1, 5),  # Scaled fp16, but not for gradients.
        ("fp32", "leaky-relu", "cuda_wgmma", True, 2, 6),
        ("fp32", "norm-relu", "cuda_mma", True, 2, 6),
        ("fp32", "norm-relu", "cuda_wgmma", False, 6, 18),
    ],
)
def test_the_floor_follows_the_gpus_arithmetic(dtype, operation, backend, tf32, forward, step):
    shape = Shape(64, 2048, 1000, 1, 1)
    in_16_bits = 2 * 64 * 2048**2 * 1000 / 800e12
    cases = (Case("", shape, dtype, mode, operation) for mode in MODES)
    floors = [floor_seconds(case, backend, tf32, GPU) / in_16_bits for case in cases]
    assert floors == pytest.approx([forward, forward, step])


@pytest.mark.parametrize(("taps", "share"), [(1, 1), (3, 1 / 2), (11, 1.5 / 11)])
@pytest.mark.parametrize("dilation", [1, 7, 30, 4096])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_the_cpus_floor_leaves_out_padding_and_what_spectra_save(taps, share, dilation):
    ones = torch.ones(2, 3, 50), torch.ones(3, 3, taps)
    multiply_adds = functional.conv1d(*ones, padding="same", dilation=dilation).sum().item()
    cases = (Case("", Shape(2, 3, 50, taps, dilation), "bf16", mode) for mode in MODES)
    floors = [floor_seconds(case, "cpu_avx2", True, Rates({"fp32": 2})) for case in cases]
    assert floors == pytest.approx([n * multiply_adds for n in (share, share, 3 * share)])


def test_hoppers_rates_are_its_data_sheets(monkeypatch):
    """An H100 SXM's are given at 1.83 GHz."""
    sizes = {"multi_processor_count": 132, "clock_rate": 1_830_000, "L2_cache_size": 50 << 20}
    gpu = SimpleNamespace(major=9, minor=0, **sizes)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    monkeypatch.setattr(floor, "_streaming_rate", lambda _: 3e12)
    rates = floor.measure_rates(torch.device("cuda"), ["tf32", "fp16", "bf16"])
    assert rates.flops == pytest.approx({"tf32": 495e12, "fp16": 989e12, "bf16": 989e12}, rel=1e-3)


def test_floors_use_the_better_of_the_rates_before_and_after(monkeypatch):
    rates = iter([Rates({"fp32": 1e9}), Rates({"fp32": 4e9})])
    monkeypatch.setattr(command, "measure_rates", lambda *_: next(rates))
    assert main(["bench", *QUICK, *TINY_FLAGS, "--kernel-size=1"]) == 0
    times = saved()["results"][0]["microseconds"]
    assert times["floor"] == pytest.approx(2 * (2 * 8 * 8 * 101) / 4e3)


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
