"""Draws the masks of a network's dropouts."""

import bisect
import functools
from array import array
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from atrous import _backends, _native

_write: Callable[..., None] = _native._kernel("_draw_mask")

_QUAD = 4  # Random numbers come so many at a time.
_WORD = 8  # Our kernel writes so many values at a time.
_MOST_VALUES = 2**31 - 1


class Draw(NamedTuple):
    """A mask that the network's kernels will draw: MaskDraw in atrous/training.hpp."""

    seed: int
    first_counter: int
    streams: int
    deals_eight: int
    first_dropped: int

    def written(self, like: Tensor) -> Tensor:
        mask = like.new_empty(like.shape, dtype=torch.bool)
        _write(mask, [0, *self], _backends.forced)
        return mask


class Mask(NamedTuple):
    """Stands for the input that holds the mask of `F.dropout(x, p, inplace=in_place)`."""

    length: int
    p: float
    in_place: bool = False

    @property
    def requires_grad(self) -> bool:
        return False

    def draw(self, like: Tensor, channels: int) -> tuple[Tensor, Draw | None]:
        """Takes the same random numbers as stock PyTorch would, for a contiguous x.

        With a `Draw`, the tensor only has the mask's shape.
        """
        shape = len(like), channels, self.length
        values = len(like) * channels * self.length
        if (dealer := None if self.in_place else dealer_for(like, values)) is not None:
            return like.new_empty((), dtype=torch.bool).expand(shape), dealer.deal(values, self.p)
        if like.is_cuda and not self.in_place:
            return torch.native_dropout(like.new_empty(shape), self.p, True)[1], None
        return like.new_empty(shape, dtype=torch.bool).bernoulli_(1 - self.p), None


class Dealer(NamedTuple):
    """Takes from a generator as PyTorch's GPU kernel does, once that fills the GPU."""

    generator: torch.Generator
    threads: int
    deals_eight: bool

    def deal(self, values: int, p: float) -> Draw:
        seed, offset = self.generator.initial_seed(), self.generator.get_offset()
        turns = -(-values // (_QUAD * self.threads))
        self.generator.set_offset(offset + _QUAD * turns)
        signed_seed = seed - (seed >> 63 << 64)
        order = self.threads, int(self.deals_eight)
        return Draw(signed_seed, offset // _QUAD, *order, _first_dropped(p))


def dealer_for(like: Tensor, values: int) -> Dealer | None:
    # Only PyTorch's kernels can advance the generator on each replay of a graph.
    if not like.is_cuda or torch.cuda.is_current_stream_capturing():
        return None
    dealer = _find_dealer(like.device, like.dtype)
    fits = dealer is not None and dealer.threads <= values <= _MOST_VALUES and values % _WORD == 0
    return dealer if fits else None


@functools.lru_cache
def _first_dropped(p: float) -> int:
    """The least word whose float32 in (0, 1], as cuRAND makes it, is not below 1 - p."""

    def rounded(value: float) -> float:
        return array("f", [value])[0]

    words = range(2**32 - 1)
    return bisect.bisect_left(
        words, rounded(1 - p), key=lambda w: rounded((rounded(w) + 0.5) / 2**32)
    )


@functools.cache
def _find_dealer(device: torch.device, dtype: torch.dtype) -> Dealer | None:
    """PyTorch doesn't promise its order, so a dealer must first give its masks."""
    generator = torch.cuda.default_generators[device.index]
    gpu = torch.cuda.get_device_properties(device)
    threads = gpu.multi_processor_count * gpu.max_threads_per_multi_processor
    xs = [torch.empty(threads * n + _WORD, device=device, dtype=dtype) for n in (1, 4, 8)]
    start = generator.get_offset()

    def outcome(draw: Callable[[Tensor], Tensor]) -> Tensor:
        masks = torch.cat([draw(x) for x in (*xs, xs[0])])
        generator.set_offset(start)
        return masks

    def is_right(dealer: Dealer) -> bool:
        ours = outcome(lambda x: dealer.deal(len(x), 0.3).written(x))
        return torch.equal(ours, outcome(lambda x: torch.native_dropout(x, 0.3, True)[1]))

    dealers = (Dealer(generator, threads, deals_eight) for deals_eight in (False, True))
    return next(filter(is_right, dealers), None)
