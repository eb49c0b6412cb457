"""What a benchmark run found, in memory and as JSON."""

import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from atrous._cli.bench.cases import Case
from atrous._cli.bench.floor import Rates, floor_seconds
from atrous._cli.bench.workloads import read_json
from atrous._cli.options import Shape, UsageError

FLOOR = "floor"
# Version 1 has no number and no operations. Its rates are by the tensors' type, not the operands'.
_FORMAT_VERSION = 2
# On a GPU, a smaller input measures launches and the L2 cache more than the kernel.
_LARGE_ELEMENTS = 1 << 22


@dataclass
class Result:
    """Each dictionary is keyed by contender: a back end, a peer, or the floor."""

    case: Case
    microseconds: dict[str, float] = field(default_factory=dict)
    peak_bytes: dict[str, int] = field(default_factory=dict)
    error: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    def fail(self, contender: str, error: Exception) -> None:
        self.failures[contender] = f"{type(error).__name__}: {error}".split("\n\n")[0].strip()

    def speedup(self, contender: str, over: str) -> float | None:
        if contender in self.microseconds and over in self.microseconds:
            return self.microseconds[over] / self.microseconds[contender]
        return None


@dataclass(frozen=True)
class Summary:
    """A back end's speed over a peer's, or over the floor's, in one mode."""

    mode: str
    backend: str
    over: str
    cases: int
    geometric_mean: float
    minimum: float


@dataclass
class Report:
    atrous: str
    pytorch: str
    device: str
    hardware: str
    timer: str
    tf32: bool
    shared_memory_limit: int | None
    backends: list[str]
    peers: list[str]
    rates: Rates
    results: list[Result] = field(default_factory=list)

    @property
    def modes(self) -> list[str]:
        return list(dict.fromkeys(result.case.mode for result in self.results))

    @property
    def dtypes(self) -> list[str]:
        return list(dict.fromkeys(result.case.dtype for result in self.results))

    def select(self, mode: str, dtypes: Sequence[str]) -> list[Result]:
        return [r for d in dtypes for r in self.results if (r.case.mode, r.case.dtype) == (mode, d)]

    def set_floors(self) -> None:
        """Back ends that are timed together share the lowest of their floors."""
        for result in self.results:
            floors = (floor_seconds(result.case, b, self.tf32, self.rates) for b in self.backends)
            result.microseconds[FLOOR] = min(floors) * 1e6

    def counts_in_summary(self, case: Case) -> bool:
        return self.device == "cpu" or math.prod(case.shape.of_input) >= _LARGE_ELEMENTS

    def summarise(self, mode: str, backend: str, over: str) -> Summary | None:
        counted = (r for r in self.select(mode, self.dtypes) if self.counts_in_summary(r.case))
        speedups = [speedup for r in counted if (speedup := r.speedup(backend, over))]
        if not speedups:
            return None
        mean = statistics.geometric_mean(speedups)
        return Summary(mode, backend, over, len(speedups), mean, min(speedups))

    def save(self, path: Path) -> None:
        summaries = [
            asdict(summary)
            for mode in self.modes
            for backend in self.backends
            for over in [FLOOR, *self.peers]
            if (summary := self.summarise(mode, backend, over))
        ]
        saved = {"version": _FORMAT_VERSION, **asdict(self), "summaries": summaries}
        path.write_text(json.dumps(saved, indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> "Report":
        saved = read_json(path)
        try:
            if (version := saved.pop("version", 1)) > _FORMAT_VERSION:
                raise UsageError(f"{path} has format version {version}: it needs a newer atrous")
            del saved["summaries"]
            for result in saved["results"]:
                case = result["case"]
                result["case"] = Case(**{**case, "shape": Shape(**case["shape"])})
            saved["results"] = [Result(**result) for result in saved["results"]]
            saved["rates"] = Rates(**saved["rates"])
            return cls(**saved)
        except (AttributeError, KeyError, TypeError):
            raise UsageError(f"{path} was not written by `atrous bench --json`") from None
