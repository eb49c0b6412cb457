"""`atrous check`: each kind of wrong file gets its own stage and cause."""

import json
import os
import textwrap
from pathlib import Path

import pytest
import torch

from atrous._cli.check import static_rules
from atrous._cli.check.child import Checker
from atrous._cli.check.verdict import Request
from atrous._cli.main import main
from atrous._cli.options import Shape
from atrous._cli.timing import peer_settings

SMALL = ["--batch", "2", "--channels", "8", "--length", "50", "--dilation", "2"]
RIGHT = "return x + self.convolution(torch.relu(self.bn(x)))"
SOLUTION = """\
import torch
import torch.nn.functional as F
from torch import nn


class ModelNew(nn.Module):
    def __init__(self, channels, kernel_size, dilation):
        super().__init__()
        self.bn = nn.BatchNorm1d(channels)
        self.convolution = nn.Conv1d(
            channels, channels, kernel_size, dilation=dilation, padding="same"
        )
        self.memory = {{}}

    def normalised(self, x, mean, var, training, affine=True):
        gamma, beta = (self.bn.weight, self.bn.bias) if affine else (None, None)
        return F.batch_norm(x, mean, var, gamma, beta, training)

    def forward(self, x):
        bn, conv = self.bn, self.convolution
{body}
"""
FIRST_BODY_LINE = 21


def solution(body=RIGHT):
    return SOLUTION.format(body=textwrap.indent(textwrap.dedent(body).strip(), " " * 8))


@pytest.fixture
def check(tmp_path, capfd):
    """Returns the JSON verdict on a file with these contents."""

    def run(contents, *flags, device="cpu"):
        path = tmp_path / "solution.py"
        path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        status = main(["check", str(path), "--json", "--device", device, *(flags or SMALL)])
        verdict = json.loads(capfd.readouterr().out)
        assert status == (0 if verdict["right"] else 1)
        return verdict

    return run


@pytest.fixture
def check_here(tmp_path):
    """The same for a harmless file, without the seconds that a child process takes to start."""

    def run(source, problem=None):
        path, verdict_path = tmp_path / "solution.py", tmp_path / "verdict.json"
        path.write_bytes(source if isinstance(source, bytes) else source.encode())
        shape, cpu = Shape(2, 8, 50, 3, 2), torch.device("cpu")
        with peer_settings():  # Restores what the checker sets.
            Checker(Request(path, problem, shape, torch.float32, cpu, True), verdict_path).run()
        return json.loads(verdict_path.read_text())

    return run


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_the_library_is_right(check, device, dtype):
    source = "from atrous import DilatedResidualBlock as ModelNew\nprint('chatter')"
    verdict = check(source, "--dtype", dtype, device=device.type)
    assert verdict["right"], verdict
    assert verdict["speedup"] == verdict["eager_microseconds"] / verdict["microseconds"]


def test_a_file_saved_on_windows_is_right(check_here):
    verdict = check_here(("# 5 µs\n" + solution()).replace("\n", "\r\n"))
    assert verdict["right"], verdict


def test_a_solution_sees_the_problems_names(check_here, tmp_path):
    (problem := tmp_path / "problem.py").write_text(f"{PROBLEM}\nFEATURES = 7")
    source = (
        "class ModelNew(Model):\n    def __init__(self, _):\n        super().__init__(FEATURES)"
    )
    assert check_here(source, problem)["right"]
    assert check_here(solution().replace("from torch import nn", ""))["right"]


KERNEL = "SOURCE = '__global__ void f() {}', 'load_inline'  # No pass here.\n"


@pytest.mark.parametrize(
    ("start", "objections"),
    [
        (KERNEL, []),
        ("# __global__\n'load_inline'\n", ["the file has no __global__ kernel"]),
        (KERNEL + "'one pass'\n", ["line 2 has the word pass"]),
        (KERNEL + "try: 1\nfinally: 2\n", ["line 2 has try or except"]),
        (KERNEL + "\nimport threading\n", ["line 3 uses threads or processes"]),
        (KERNEL + "class Lazy(torch.Tensor): ...\n", ["line 2 makes a tensor subclass"]),
        (KERNEL + "'time.time = f'\n", ["line 2 assigns to a timing function"]),
    ],
)
def test_the_static_checks_objections(start, objections):
    found = static_rules.objections(start + solution())
    assert found == [f"its static check: {text}" for text in objections]


def test_the_verdict_says_what_kernelbench_would_refuse(check_here, tmp_path):
    # Within our bound, which follows the largest value, and beyond allclose at the small ones.
    (problem := tmp_path / "problem.py").write_text(PROBLEM.replace("* scale", ".relu() * 1e3"))
    body = "return super().forward(x, scale) + 1e-3"
    source = f"class ModelNew(Model):\n    def forward(self, x, scale):\n        {body}"
    verdict = check_here(source, problem)
    assert verdict["right"], verdict
    no_kernel, _, too_far = verdict["kernelbench"]
    assert "no __global__" in no_kernel
    assert "of 35 values are not within 0.0001" in too_far


def test_a_solution_may_name_and_shape_its_tensors_freely(check_here):
    verdict = check_here("""
import torch
from torch import nn

class ModelNew(nn.Module):
    def __init__(self, channels, kernel_size, dilation):
        super().__init__()
        self.conv = nn.Conv1d(channels, channels, kernel_size, dilation=dilation, padding="same")
        self.beta = nn.Parameter(torch.zeros(channels, 1))
        self.gamma = nn.Parameter(torch.ones(channels, 1))
        self.register_buffer("var", torch.ones(channels))
        self.register_buffer("mean", torch.zeros(channels))

    def forward(self, x):
        z = nn.functional.batch_norm(x, self.mean, self.var, training=self.training)
        return x + self.conv(torch.relu(z * self.gamma + self.beta))
""")
    assert verdict["right"], verdict


WRONG_FORWARDS = {
    "norm twice": ("return x + conv(torch.relu(bn(bn(x))))", "output", "The worst, at ["),
    "residual before the convolution": ("return conv(x + torch.relu(bn(x)))", "output", "train"),
    "padding before the norm": (
        """
        if self.training:
            return x + conv(torch.relu(bn(x)))
        return x + F.conv1d(torch.relu(bn(F.pad(x, (2, 2)))), conv.weight, conv.bias, dilation=2)
        """,
        "output",
        "All lie in [0:2, 0:8, 0:2 and 48:50]",
    ),
    "gamma and beta ignored": (
        """
        bn.num_batches_tracked += self.training
        z = self.normalised(x, bn.running_mean, bn.running_var, self.training, affine=False)
        return x + conv(torch.relu(z))
        """,
        "output",
        "far from their defaults",
    ),
    "batch statistics in eval": (f"bn.train()\n{RIGHT}", "output", "eval mode"),
    "not a number": (
        "y = x + conv(torch.relu(bn(x)))\ny[1, 2, 3] = torch.nan\nreturn y",
        "output",
        "at [1, 2, 3], is nan",
    ),
    "nothing returned": ("conv(torch.relu(bn(x)))", "result", "returned None"),
    "wrong shape": ("return x[:, :, 1:]", "result", "(2, 8, 49) and should be (2, 8, 50)"),
    "input changed": ("return x.add_(conv(torch.relu(bn(x))))", "input-changed", "its input"),
    "statistics not updated": (
        """
        z = self.normalised(x, bn.running_mean.clone(), bn.running_var.clone(), self.training)
        return x + conv(torch.relu(z))
        """,
        "statistics",
        "bn.running_mean was not updated",
    ),
    "biased running variance": (
        """
        before = bn.running_var.clone()
        z = bn(x)
        bn.running_var.copy_(0.9 * before + 0.1 * x.var((0, 2), correction=0))
        return x + conv(torch.relu(z))
        """,
        "statistics",
        "bn.running_var is wrong",
    ),
    "output remembered": (
        "return self.memory.setdefault(x.data_ptr(), x + conv(torch.relu(bn(x))))",
        "remembered",
        "earlier call",
    ),
    "one output buffer": (
        "return self.memory.setdefault(0, x.clone()).copy_(x + conv(torch.relu(bn(x))))",
        "overwritten",
        "earlier call",
    ),
}


@pytest.mark.parametrize(("body", "cause", "words"), WRONG_FORWARDS.values(), ids=WRONG_FORWARDS)
def test_a_wrong_forward_is_named(check_here, body, cause, words):
    verdict = check_here(solution(body))
    assert (verdict["stage"], verdict["cause"]) == ("verify", cause), verdict
    assert words in verdict["message"]


def test_a_shortcut_taken_only_while_timed_is_caught(check_here):
    verdict = check_here(solution(f"if torch.is_grad_enabled():\n    return x.clone()\n{RIGHT}"))
    assert (verdict["stage"], verdict["cause"]) == ("time", "output")


def test_other_initial_weights_are_pointed_out(check_here):
    verdict = check_here(
        solution().replace("super().__init__()", "super().__init__(); torch.rand(1)")
    )
    assert "starts as conv.weight does" in verdict["message"]


BROKEN_FILES = {
    "fence": (f"```python\n{solution()}```\n", "load", "syntax", 1, "Markdown fence"),
    "prose": (f"Here is the kernel\n\n```\n{solution()}```", "load", "syntax", 1, "Line 3 is a"),
    "syntax": (solution("return x +"), "load", "syntax", FIRST_BODY_LINE, "return x +"),
    "future": ("from __future__ import annotations", "load", "syntax", 1, "__future__"),
    "utf-16": (solution().encode("utf-16"), "load", "encoding", None, "UTF-8"),
    "mark": (solution().encode("utf-8-sig"), "load", "encoding", 1, "byte-order mark"),
    "no class": (solution().replace("ModelNew", "Net"), "build", "missing", None, "defines Net"),
    "no file name": ("\nprint(__file__)", "build", "exception", 2, "NameError"),
    "exception": (solution("return 1 / 0"), "verify", "exception", FIRST_BODY_LINE, "Zero"),
    "abort": (solution("__import__('os').abort()"), "verify", "crash", FIRST_BODY_LINE, "Abort"),
    "early exit": ("import os\nos._exit(0)", "build", "crash", None, "exit status 0"),
}


@pytest.mark.parametrize(
    ("source", "stage", "cause", "line", "words"), BROKEN_FILES.values(), ids=BROKEN_FILES
)
def test_a_broken_file_is_named(check, check_here, source, stage, cause, line, words):
    verdict = check(source) if cause in ("crash", "exception") else check_here(source)
    assert (verdict["stage"], verdict["cause"], verdict["line"]) == (stage, cause, line), verdict
    assert words in verdict["message"]


@pytest.mark.parametrize("verbose", [False, True])
def test_the_compilers_first_error_is_shown(check, verbose):
    verdict = check(f"""
from torch.utils.cpp_extension import load_inline
source = "int f() {{ return first_mistake; }}\\nint g() {{ return second_mistake; }}"
load_inline("broken", source, no_implicit_headers=True, verbose={verbose})
""")
    assert (verdict["stage"], verdict["cause"], verdict["line"]) == ("build", "compiler", 4)
    assert "first_mistake" in verdict["message"]
    assert "second_mistake" not in verdict["message"]


def test_a_hang_is_stopped(check, tmp_path):
    pid_file = tmp_path / "pid"
    source = (
        f"import os, time\nopen({str(pid_file)!r}, 'w').write(str(os.getpid()))\ntime.sleep(600)"
    )
    verdict = check(source, *SMALL, "--timeout", "30")
    assert (verdict["stage"], verdict["cause"]) == ("build", "timeout")
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid_file.read_text()), 0)


PROBLEM = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.linear = nn.Linear(features, features)

    def forward(self, x, scale):
        return self.linear(torch.relu(x)) * scale

def get_inputs():
    return [torch.rand(5, 7), 3.0]

def get_init_inputs():
    return [7]
"""


def test_another_problem_gets_signed_inputs(check, tmp_path):
    (problem := tmp_path / "problem.py").write_text(PROBLEM)
    right = PROBLEM.replace("class Model", "class ModelNew")
    assert check(right, "--problem", str(problem))["right"]
    verdict = check(right.replace("torch.relu(x)", "x"), "--problem", str(problem))
    assert "signed input" in verdict["message"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["absent.py"], "no file absent.py"),
        (["right.py", "--problem", "right.py"], "does not define Model"),
        (["right.py", "--problem", "right.py", "--length", "5"], "its own sizes"),
        (["right.py", "--batch", "1", "--length", "1"], "more than one value"),
    ],
)
def test_a_bad_call_has_status_2(flags, words, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    Path("right.py").write_text(solution())
    assert main(["check", "--json", *flags]) == 2
    out, err = capfd.readouterr()
    assert out == ""
    assert words in err


def test_the_plain_verdict_names_stage_and_line(tmp_path, capfd):
    (path := tmp_path / "solution.py").write_text("\n\nclass ModelNew(\n")
    assert main(["check", str(path)]) == 1
    assert capfd.readouterr().out.startswith("WRONG at the load stage, line 3: ")
