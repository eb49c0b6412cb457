"""Check atrous against float64, then time it beside PyTorch."""

import argparse
import itertools
import sys
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

import atrous
from atrous._cli import info, options
from atrous._cli.bench import compiling, table
from atrous._cli.bench.cases import MODES, PEERS, Case
from atrous._cli.bench.floor import arithmetic_of, measure_rates
from atrous._cli.bench.measure import Plan, measure
from atrous._cli.bench.operations import OPERATIONS
from atrous._cli.bench.results import Report, Result
from atrous._cli.bench.workloads import choose_workloads
from atrous._cli.options import DTYPES, UsageError

_CHART_SUFFIXES = (".svg", ".png", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--mode", nargs="+", choices=MODES, help="default: inference")
    add("--dtype", nargs="+", choices=DTYPES, help="default: fp32, and on a GPU bf16 too")
    add("--workload", nargs="+", metavar="NAME", help="default: all")
    add("--workloads-file", type=Path, metavar="FILE", help="JSON, in place of the shipped list")
    add("--operation", choices=OPERATIONS, help="default: each workload's own, or norm-relu")
    add("--peers", nargs="*", choices=PEERS, default=PEERS[:2], help="default: eager compiled")
    add("--backend", nargs="+", metavar="NAME", help="see `atrous info`; default: the fastest")
    add("--shared-memory", type=options.positive_int, metavar="KB", help="cap a GPU block's")
    add("--loop", action="store_true", help="time a plain Python loop, not CUDA-graph replays")
    options.add_device_arguments(parser)
    add("--json", type=Path, metavar="FILE", help="save the results, after every case")
    add("--chart", type=Path, metavar="FILE", help=f"draw them: {', '.join(_CHART_SUFFIXES)}")
    add("--from-json", type=Path, metavar="FILE", help="show saved results instead of running")
    options.add_shape_arguments(parser, "Run one shape. --batch alone resizes the workloads.")


def run(args: argparse.Namespace) -> int:
    for path in filter(None, (args.json, args.chart)):
        options.require_file_path(path)
    if args.json and args.json.exists():
        for source in filter(None, (args.workloads_file, args.from_json)):
            if args.json.samefile(source):
                raise UsageError(f"--json would overwrite the input {source}")
    if args.chart and args.chart.suffix.lower() not in _CHART_SUFFIXES:
        raise UsageError(f"the chart's name must end in one of {', '.join(_CHART_SUFFIXES)}")

    report = _saved_report(args) if args.from_json else _new_report(args)
    print(table.render(report))
    if args.chart:
        from atrous._cli.bench import chart  # matplotlib takes a second to import.

        chart.draw(report, args.chart)
    failures = [(r.case, *failure) for r in report.results for failure in r.failures.items()]
    for case, contender, message in failures:
        print(f"{contender} failed on {case}: {message}", file=sys.stderr)
    return 1 if failures else 0


def _saved_report(args: argparse.Namespace) -> Report:
    report = Report.load(args.from_json)
    report.results = [
        result
        for result in report.results
        if result.case.mode in (args.mode or MODES)
        and result.case.dtype in (args.dtype or DTYPES)
        and (not args.workload or result.case.workload in args.workload)
    ]
    if not report.results:
        raise UsageError(f"{args.from_json} has no results for that mode, type and workload")
    if args.json:
        report.save(args.json)
    return report


def _plan(args: argparse.Namespace) -> Plan:
    device = options.choose_device(args.device)
    if not atrous.backends(device):
        reason = "this build of atrous has no kernels for the GPU (see `atrous info`)"
        if args.device:
            raise UsageError(reason)
        print(f"Running on the CPU: {reason}.", file=sys.stderr)
        device = torch.device("cpu")
    available = list(atrous.backends(device))
    backends = list(dict.fromkeys(args.backend or available[:1]))
    if unknown := [backend for backend in backends if backend not in available]:
        raise UsageError(f"no back end {unknown[0]!r} on {device}; it has {', '.join(available)}")
    on_gpu = device.type == "cuda"
    if args.shared_memory and not on_gpu:
        raise UsageError("--shared-memory needs a GPU")
    limit = args.shared_memory and args.shared_memory * 1024
    peers = [peer for peer in PEERS if peer in args.peers]
    return Plan(device, backends, peers, on_gpu and not args.loop, args.tf32, limit)


def _new_report(args: argparse.Namespace) -> Report:
    plan = _plan(args)
    default_dtypes = ["fp32", "bf16"] if plan.device.type == "cuda" else ["fp32"]
    dtypes = list(dict.fromkeys(args.dtype or default_dtypes))
    cases = [
        Case(name, workload.shape, dtype, mode, workload.operation)
        for name, workload in choose_workloads(args, plan.device).items()
        for dtype in dtypes
        for mode in dict.fromkeys(args.mode or MODES[:1])
    ]
    for case in cases:
        if case.training and OPERATIONS[case.operation].has_norm:
            case.shape.require_batch_statistics()
    operand_types = dict.fromkeys(
        arithmetic.operands
        for case, backend in itertools.product(cases, plan.backends)
        for arithmetic in arithmetic_of(case, backend, plan.tf32)
    )

    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    columns = (
        TimeElapsedColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.description}", markup=False),
    )
    # Refreshed by hand, because a drawing thread would disturb the timings.
    progress = Progress(*columns, console=console, auto_refresh=False, transient=True)
    task = progress.add_task("", total=len(cases))

    def announce(step: str, done: int = 0) -> None:
        progress.update(task, description=step, completed=done, refresh=True)
        if not console.is_terminal:
            console.print(f"{progress.tasks[0].elapsed:4.0f} s  {done}/{len(cases)}  {step}")

    def update(report: Report) -> None:
        report.set_floors()
        if args.json:
            report.save(args.json)

    with progress, compiling.compiler_settings(plan.tf32):
        announce("measuring the floor")
        report = Report(
            atrous=atrous.__version__,
            pytorch=str(torch.__version__),
            device=plan.device.type,
            hardware=info.describe(plan.device),
            timer="graph" if plan.graph else "loop",
            tf32=plan.tf32,
            shared_memory_limit=plan.shared_memory_limit,
            backends=plan.backends,
            peers=plan.peers,
            rates=measure_rates(plan.device, operand_types),
        )
        announce("compiling the peers")
        compiling.fill_cache(cases, plan.peers, plan.device, plan.tf32)
        for _, same_tensors in itertools.groupby(cases, lambda case: (case.workload, case.dtype)):
            torch.compiler.reset()  # Stays under the limit on recompiling one function.
            for case in same_tensors:
                announce(str(case), len(report.results))
                report.results.append(_result_of(case, plan))
                update(report)
        # On a shared machine, the first measurement may have met a busy moment.
        report.rates = report.rates.best_with(measure_rates(plan.device, operand_types))
        update(report)
    return report


def _result_of(case: Case, plan: Plan) -> Result:
    result = Result(case)
    try:
        measure(case, plan, result)
    except RuntimeError as error:  # Out of memory, usually. Later cases may still fit.
        result.fail("the float64 reference", error)
    return result
