"""A report as Markdown tables."""

from collections.abc import Iterator, Sequence

from atrous._cli.bench.results import FLOOR, Report, Result

TITLES = {
    "inference": "Inference",
    "train-forward": "Training forward",
    "train-step": "Training step",
}
_NAME_COLUMNS = ("workload", "operation", "type")


def render(report: Report) -> str:
    sections = [_setting(report)]
    for mode in report.modes:
        results = report.select(mode, report.dtypes)
        peers = [peer for peer in report.peers if results[0].case.admits(peer)]
        for backend in report.backends:
            sections.append(f"{TITLES[mode]} on {backend}: µs, and its speed-up over each peer")
            sections.append(_markdown(list(_time_rows(report, results, backend, peers))))
        if any(result.peak_bytes for result in results):
            sections.append(f"{TITLES[mode]}: peak MiB beyond the inputs and parameters")
            sections.append(_markdown(list(_memory_rows(results, report.backends + peers))))
    uncounted = (r.case.workload for r in report.results if not report.counts_in_summary(r.case))
    if names := list(dict.fromkeys(uncounted)):
        sections.append(f"Too small to count in means and minima: {', '.join(names)}")
    return "\n\n".join(sections)


def _setting(report: Report) -> str:
    timer = "CUDA-graph replays" if report.timer == "graph" else "a Python loop"
    lines = [f"{report.hardware}; atrous {report.atrous}; PyTorch {report.pytorch}"]
    lines.append(f"Medians of {timer}")
    if report.device == "cuda":
        lines[-1] += f"; TF32 {'on' if report.tf32 else 'off'}"
    if report.shared_memory_limit:
        lines[-1] += f"; shared memory capped at {report.shared_memory_limit // 1024} KB"
    rates = [f"{flops / 1e12:.4g} TFLOP/s {name}" for name, flops in report.rates.flops.items()]
    if report.rates.bytes_per_second:
        rates.append(f"{report.rates.bytes_per_second / 1e12:.3g} TB/s")
    lines.append(f"The floor's rates: {', '.join(rates)}")
    return "\n".join(lines)


def _time_rows(
    report: Report, results: Sequence[Result], backend: str, peers: Sequence[str]
) -> Iterator[list[str]]:
    rivals = [FLOOR, *peers]
    yield [*_NAME_COLUMNS, "atrous", *rivals]
    for result in results:
        cells = [*_names(result), _time(result, backend)]
        for rival in rivals:
            speedup = result.speedup(backend, rival)
            cells.append(_time(result, rival) + (f" ({_ratio(speedup, rival)})" if speedup else ""))
        yield cells
    summaries = [report.summarise(results[0].case.mode, backend, rival) for rival in rivals]
    if summaries[0] and summaries[0].cases > 1:
        means = (_ratio(s.geometric_mean, s.over) if s else "" for s in summaries)
        yield ["geometric mean", "", "", "", *means]
        minima = (_ratio(s.minimum, s.over) if s else "" for s in summaries)
        yield ["minimum", "", "", "", *minima]


def _memory_rows(results: Sequence[Result], contenders: Sequence[str]) -> Iterator[list[str]]:
    yield [*_NAME_COLUMNS, *contenders]
    for result in results:
        peaks = (result.peak_bytes.get(contender) for contender in contenders)
        cells = ("failed" if peak is None else f"{peak / 2**20:.1f}" for peak in peaks)
        yield [*_names(result), *cells]


def _names(result: Result) -> list[str]:
    return [result.case.workload, result.case.operation, result.case.dtype]


def _time(result: Result, contender: str) -> str:
    time = result.microseconds.get(contender)
    return "failed" if time is None else f"{time:.{0 if time >= 100 else 1}f}"


def _ratio(speedup: float, over: str) -> str:
    return f"{speedup:.0%}" if over == FLOOR else f"{speedup:.2f}×"


def _markdown(rows: list[list[str]]) -> str:
    """Aligned, so that it reads as well in a terminal."""
    names = len(_NAME_COLUMNS)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * w if i < names else "-" * (w - 1) + ":" for i, w in enumerate(widths)]
    lines = (
        [
            cell.ljust(widths[i]) if i < names else cell.rjust(widths[i])
            for i, cell in enumerate(row)
        ]
        for row in [rows[0], rule, *rows[1:]]
    )
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
