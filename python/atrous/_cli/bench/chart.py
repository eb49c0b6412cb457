"""A report as a bar chart: a panel for each mode and type."""

import math
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from atrous._cli.bench.cases import Case
from atrous._cli.bench.operations import DEFAULT_OPERATION
from atrous._cli.bench.results import FLOOR, Report, Result
from atrous._cli.bench.table import TITLES

_PEER_STYLES = {
    "eager": ("eager PyTorch", "#c4c4c4"),
    "compiled": ("torch.compile", "#7f7f7f"),
    "channels-last": ("torch.compile, channels-last", "#56b4e9"),
    "conv-alone": ("convolution alone, channels-last", "#0072b2"),
}
_BACKEND_COLOURS = ("#d55e00", "#e69f00", "#cc79a7")


def draw(report: Report, path: Path) -> None:
    modes, dtypes = report.modes, report.dtypes
    workloads = len({result.case.workload for result in report.results})
    # Workload names are text, never formulas. The salt makes a redrawn SVG the same file.
    with matplotlib.rc_context(
        {"text.parse_math": False, "svg.hashsalt": "atrous", "font.size": 9}
    ):
        width = max(7.5, (1 + 0.42 * workloads) * len(dtypes))
        figure = Figure(figsize=(width, 0.8 + 2.7 * len(modes)), layout="constrained")
        panels = figure.subplots(len(modes), len(dtypes), squeeze=False, sharey="row")
        baseline = (report.peers or [FLOOR])[0]
        for mode, row in zip(modes, panels, strict=True):
            row[0].set_ylabel(f"speed, relative to {baseline}")
            for dtype, panel in zip(dtypes, row, strict=True):
                panel.set_title(f"{TITLES[mode]}, {dtype}", loc="left")
                _draw_panel(panel, report, report.select(mode, [dtype]), baseline)
        legend = {
            label: handle
            for panel in panels.flat
            for handle, label in zip(*panel.get_legend_handles_labels(), strict=True)
        }
        columns = min(len(legend), int(width // 2))
        figure.legend(legend.values(), legend, loc="outside lower center", ncols=columns)
        figure.suptitle(f"{report.hardware}; PyTorch {report.pytorch}. Higher is faster.")
        undated = {"Date": None} if path.suffix.lower() == ".svg" else None
        figure.savefig(path, dpi=150, metadata=undated)


def _label(case: Case) -> str:
    is_plain = case.operation == DEFAULT_OPERATION
    return case.workload if is_plain else f"{case.workload}, {case.operation}"


def _draw_panel(panel: Axes, report: Report, results: list[Result], baseline: str) -> None:
    styles = {peer: _PEER_STYLES[peer] for peer in report.peers}
    for backend, colour in zip(report.backends, _BACKEND_COLOURS, strict=False):
        styles[backend] = (f"atrous, {backend}" if len(report.backends) > 1 else "atrous", colour)
    contenders = [name for name in styles if any(name in r.microseconds for r in results)]
    for index, contender in enumerate(contenders):
        width = 0.8 / len(contenders)
        starts = [position - 0.4 + index * width for position in range(len(results))]
        speeds = [result.speedup(contender, baseline) or math.nan for result in results]
        label, colour = styles[contender]
        panel.bar(starts, speeds, width, align="edge", label=label, color=colour)
    panel.set_xticks(range(len(results)), [_label(result.case) for result in results])
    for label_text in panel.get_xticklabels():
        label_text.set(rotation=40, horizontalalignment="right", rotation_mode="anchor")
    panel.yaxis.set_major_formatter("{x:g}×")
    panel.grid(axis="y", color="#e6e6e6")
    panel.set_axisbelow(True)
    panel.spines[["top", "right"]].set_visible(False)
