"""Checks and times models from transformers and torchaudio, and others like them, after
atrous.fuse, beside eager PyTorch and torch.compile.

A case is named MODEL:MODE:BATCH:TYPE, such as hifigan:inference:single:fp16. A pattern picks the
cases that have all of its parts, so hifigan:fp16 picks four, and inference:fp32,fp16 picks a third.
"""

import argparse
import itertools
import json
import os
import statistics
import sys
from collections import defaultdict
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import torch
from suite_case import TYPES, Case
from suite_models import MODELS
from suite_workers import Result, run_here, run_in_workers

FORMAT_VERSION = 1
PEERS = ("eager", "compiled")
MODES, BATCHES = ("inference", "training"), ("batch", "single")
MOST_JOBS = 16

Pattern = list[set[str]]


def pattern(text: str) -> Pattern:
    parts = [] if text == "all" else [set(part.split(",")) for part in text.split(":")]
    known = [*MODELS, *MODES, *BATCHES, *TYPES]
    if unknown := set().union(*parts).difference(known):
        raise argparse.ArgumentTypeError(f"{min(unknown)!r} is none of all, {', '.join(known)}")
    return parts


def matches(case: Case, patterns: list[Pattern]) -> bool:
    words = case.name.split(":")
    return any(all(part.intersection(words) for part in parts) for parts in patterns)


def select(arguments: argparse.Namespace) -> list[Case]:
    every = (
        Case(model, mode, batch, dtype, arguments.device, search=not arguments.no_search)
        for mode, batch, dtype, model in itertools.product(MODES, BATCHES, TYPES, MODELS)
    )
    return [
        replace(case, compiled=matches(case, arguments.compile))
        for case in every
        if matches(case, arguments.cases)
    ]


def speed_ups(results: list[Result]) -> list[Result]:
    """Over each peer, for each mode, batch and type."""
    groups = defaultdict(list)
    for result, peer in itertools.product(results, PEERS):
        model, setting = result["case"].split(":", 1)
        if MODELS[model].in_means and peer in result.get("ms", ()):
            groups[setting, peer].append(result["ms"][peer] / result["ms"]["fused"])
    return [
        {
            "setting": setting,
            "peer": peer,
            "models": len(ratios),
            "geometric_mean": statistics.geometric_mean(ratios),
            "minimum": min(ratios),
        }
        for (setting, peer), ratios in groups.items()
    ]


def passed(result: Result) -> bool:
    return "failure" not in result and result["within_bound"]


def print_row(case: str, shape: str, gflop: str, share: str, fused: str, *cells: str) -> None:
    start = f"{case:42} {shape:13} {gflop:>6} {share:>6} {fused:>8}"
    print(start, *(f"{cell:>17}" for cell in cells), flush=True)


def print_result(result: Result) -> None:
    if "failure" in result:
        print(f"{result['case']:42} failed: {result['failure']}", flush=True)
        return
    ms = result["ms"]
    print_row(
        result["case"],
        "x".join(map(str, result["shape"])),
        f"{result['gflop']:.1f}",
        "" if result["share"] is None else f"{result['share']:.1%}",
        f"{ms['fused']:.3f}",
        *(f"{ms[p]:.3f} ({ms[p] / ms['fused']:.2f}x)" if p in ms else "" for p in PEERS),
        "{fused:.1e} / {eager:.1e}".format(**result["error"]),
        *(["({tf32:.1e} in TF32)".format(**result["error"])] if "tf32" in result["error"] else []),
        *(() if result["within_bound"] else ("above the bound",)),
    )


def environment(device: str) -> Result:
    threads = f"CPU, {torch.get_num_threads()} threads"
    installed = {package.name: package.version for package in metadata.distributions()}
    return {
        "device": torch.cuda.get_device_name() if device == "cuda" else threads,
        "torch": torch.__version__,
        **{name: installed.get(name) for name in ("transformers", "torchaudio")},
    }


def parse_arguments() -> argparse.Namespace:
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Models: {', '.join(MODELS)}.")
    add = parser.add_argument
    for option, default, text in (
        ("--cases", "all", "the cases to run"),
        ("--compile", "inference:fp32,fp16", "those in which torch.compile is a peer"),
    ):
        text = f"{text}; default: {default}"
        add(option, nargs="*", type=pattern, default=[pattern(default)], metavar="P", help=text)
    add("--no-search", action="store_true", help="leave cudnn.benchmark off, which is quicker")
    add("--device", choices=("cpu", "cuda"), default=default_device, help="the CPU's are smaller")
    add(
        "--jobs", type=int, metavar="N", help="processes that compile; default: a GPU's, one a core"
    )
    add("--seconds", type=float, default=0.2, help="to time each contender; default: %(default)s")
    add("--json", type=Path, metavar="FILE", help="write the results here too")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda was given, but PyTorch sees no GPU")
    if arguments.jobs is None:
        cores = min(len(os.sched_getaffinity(0)), MOST_JOBS)
        arguments.jobs = cores if arguments.device == "cuda" else 1
    if arguments.jobs < 1 or not 0 < arguments.seconds < 3600:
        parser.error("--jobs must be at least 1, and --seconds above 0 and below 3600")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"--json is in a folder that doesn't exist: {arguments.json}")
    if not select(arguments):
        parser.error("--cases picks no case")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    cases = select(arguments)
    jobs, seconds = min(arguments.jobs, len(cases)), arguments.seconds
    report: Result = {"version": FORMAT_VERSION, "search": not arguments.no_search}
    report |= environment(arguments.device)
    print("{device}; PyTorch {torch}".format(**report))
    times = (f"{peer} ms" for peer in ("fused", *PEERS))
    print_row("case", "input", "GFLOP", "ours", *times, "error / eager's")
    results = []
    runs = run_in_workers(cases, seconds, jobs) if jobs > 1 else run_here(cases, seconds)
    for case, result in runs:
        results.append({"case": case.name, "shape": case.shape, **result})
        print_result(results[-1])
        report |= {"results": results, "speed_ups": speed_ups(results)}
        if arguments.json:
            arguments.json.write_text(json.dumps(report, indent=2) + "\n")
    for row in speed_ups(results):
        mean = "{geometric_mean:.2f}x in geometric mean, at least {minimum:.2f}x".format(**row)
        print(f"{row['setting']:22} over {row['peer']:8} {mean} ({row['models']} models)")
    if bad := [result["case"] for result in results if not passed(result)]:
        sys.exit(f"Failed, or above the error bound: {', '.join(bad)}")


if __name__ == "__main__":
    main()
