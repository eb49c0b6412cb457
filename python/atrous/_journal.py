"""What a thread knows of its fused call: above all where each convolution ran, for `explain`."""

import threading
from typing import Any

from torch import Tensor

# What ran (a `Site`, a `NetworkCall` or the id of a weight), its multiply-adds (None for a forward
# that runs as written), and why stock PyTorch ran it, if it did.
Entry = tuple[Any, int | None, str | None]


class _Journal(threading.local):
    entries: list[Entry] | None = None  # None outside a fused call.
    suspended: str | None = None  # Why an enclosing module needs stock PyTorch throughout.


journal = _Journal()


def note(source: object, weight: Tensor, y: Tensor, reason: str | None = None) -> None:
    """`y` is the output, or a transposed convolution's input."""
    if (entries := journal.entries) is not None:
        entries.append((source, y.numel() * weight.shape[1:].numel(), reason))
