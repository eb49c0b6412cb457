"""Notes where each convolution of a fused call ran, for `explain`."""

import threading
from typing import Any

from torch import Tensor

# What ran, its multiply-adds, and why stock PyTorch ran it, if it did. The first is whatever
# describes it best: a step of a program, or else the id of its weight.
Entry = tuple[Any, int, str | None]


class _Journal(threading.local):
    entries: list[Entry] | None = None  # None outside a fused call.


journal = _Journal()


def note(source: object, weight: Tensor, y: Tensor, reason: str | None = None) -> None:
    """`y` is the output, or a transposed convolution's input."""
    if (entries := journal.entries) is not None:
        entries.append((source, y.numel() * weight.shape[1:].numel(), reason))
