"""Load, build, verify and time a KernelBench-style ModelNew file. This runs the file's code."""

import argparse
import json
import os
import pickle
import re
import signal
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from atrous._cli import options
from atrous._cli.check.verdict import PROBLEM_STAGE, Request, Verdict
from atrous._cli.options import DTYPES, Shape, UsageError

# GCC, Clang, nvcc and ptxas, with the quoted source line and its caret where they follow.
_COMPILER_ERROR = re.compile(
    r"^(?:\S.*[\d)]: (?:fatal |catastrophic )?error\b|ptxas .*(?:error|fatal) +:|nvcc fatal"
    r"|.*undefined reference|.*: cannot find -l).*(?:\n[ \t].*){0,2}",
    re.MULTILINE,
)
_MOST_MESSAGE_LINES = 12
_GRACE_SECONDS = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="defines ModelNew")
    add("--problem", type=Path, metavar="FILE", help="defines Model, get_inputs, get_init_inputs")
    add("--dtype", choices=DTYPES, default="fp32", help="default: fp32")
    options.add_device_arguments(parser)
    add("--timeout", type=options.positive_int, default=300, metavar="SECONDS", help="default: 300")
    add("--json", action="store_true", help="print the verdict alone, as JSON")
    options.add_shape_arguments(parser, "The unfused block to compare with, without --problem.")


def run(args: argparse.Namespace) -> int:
    for path in filter(None, (args.file, args.problem)):
        if not path.is_file():
            raise UsageError(f"there is no file {path}")
    sizes = options.given_sizes(args)
    if sizes and args.problem:
        raise UsageError("a problem file sets its own sizes: leave out the shape flags")
    shape = Shape(**sizes)
    shape.require_batch_statistics()
    device = options.choose_device(args.device)
    request = Request(args.file, args.problem, shape, DTYPES[args.dtype], device, args.tf32)

    setting = f"{args.problem or shape}, {args.dtype}, {device}"
    print(f"Checking {args.file} against {setting}", file=sys.stderr)
    verdict = _judge(request, args.timeout)
    where = f", line {verdict.line}" if verdict.line else ""
    if verdict.stage == PROBLEM_STAGE:
        raise UsageError(f"the reference ({setting}{where}) failed: {verdict.message}")
    print(json.dumps(asdict(verdict)) if args.json else _in_words(verdict, where))
    return 0 if verdict.right else 1


def _in_words(verdict: Verdict, where: str) -> str:
    if verdict.right:
        text = (
            f"RIGHT: {verdict.speedup:.2f}× eager's speed "
            f"({verdict.microseconds:.1f} µs against {verdict.eager_microseconds:.1f})"
        )
    else:
        text = f"WRONG at the {verdict.stage} stage{where}: {verdict.message}"
    return "\n".join(
        [text, *(f"KernelBench would fail it in {why}" for why in verdict.kernelbench)]
    )


def _judge(request: Request, timeout: int) -> Verdict:
    with tempfile.TemporaryDirectory(prefix="atrous-check-") as name:
        folder = Path(name)
        verdict_path, log_path = folder / "verdict.json", folder / "log"
        verdict_path.write_text("{}")
        status = _run_child(request, verdict_path, log_path, timeout)
        verdict = Verdict(**json.loads(verdict_path.read_text()))
        log = log_path.read_text(errors="replace")

    if verdict.cause == "exception":
        if error := _COMPILER_ERROR.search(f"{verdict.message}\n{log}"):
            verdict.cause, verdict.message = "compiler", f"the compiler's first error:\n{error[0]}"
    elif verdict.cause is None and not verdict.right:
        if status is None:
            verdict.cause, verdict.message = "timeout", f"no answer in {timeout} s (--timeout)."
        else:
            _explain_crash(verdict, request, status, log)
    lines = verdict.message.replace(f"{folder}/", "").splitlines()
    verdict.message = "\n".join(lines[:_MOST_MESSAGE_LINES])
    return verdict


def _explain_crash(verdict: Verdict, request: Request, status: int, log: str) -> None:
    printed, _, stack = log.partition("Fatal Python error")
    ending = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    verdict.cause = "crash"
    verdict.message = "\n".join([f"the process died: {ending}.", *printed.splitlines()[-5:]])
    if frame := re.search(rf'File "{re.escape(str(request.solution))}", line (\d+)', stack):
        verdict.line = int(frame[1])


def _run_child(request: Request, verdict_path: Path, log_path: Path, timeout: int) -> int | None:
    """Its exit status, or None if it ran out of time."""
    environment = {
        # A build that is cut short leaves a lock behind, on which the next one would wait for ever.
        "TORCH_EXTENSIONS_DIR": str(log_path.parent),
        **os.environ,
        # load_inline needs ninja, even if the virtual environment was not activated.
        "PATH": os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")]),
    }
    with log_path.open("wb") as log:
        child = subprocess.Popen(
            [sys.executable, "-u", "-m", "atrous._cli.check.child", verdict_path],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=environment,
            start_new_session=True,
        )
    try:
        child.communicate(pickle.dumps(request), timeout)
    except subprocess.TimeoutExpired:
        return None
    finally:
        # SIGTERM first: ninja passes it on to its compilers, which are in groups of their own.
        for stop in (signal.SIGTERM, signal.SIGKILL):
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(child.pid, stop)
                child.wait(_GRACE_SECONDS)
    return child.returncode
