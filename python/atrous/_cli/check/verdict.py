"""What the checker's two processes tell each other."""

from dataclasses import dataclass, field
from pathlib import Path

import torch

from atrous._cli.options import Shape

# The stage before the solution is touched. A failure there is a bad call, not a wrong file.
PROBLEM_STAGE = "problem"


@dataclass(frozen=True)
class Request:
    solution: Path
    problem: Path | None
    shape: Shape
    dtype: torch.dtype
    device: torch.device
    tf32: bool


@dataclass
class Verdict:
    right: bool = False
    stage: str = PROBLEM_STAGE
    cause: str | None = None
    message: str = ""
    line: int | None = None
    microseconds: float | None = None
    eager_microseconds: float | None = None
    speedup: float | None = None
    kernelbench: list[str] = field(default_factory=list)  # What else it would refuse the file for.


class Rejection(Exception):
    def __init__(self, cause: str, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.cause = cause
        self.line = line
