"""Draws the masks of a network's dropouts."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from atrous import _backends, _native

_draw: Callable[..., None] = _native._kernel("_draw_mask")

_QUAD = 4  # Random numbers come so many at a time.
_WORD = 8  # Our kernel writes so many values at a time.
_MOST_VALUES = 2**31 - 1


class Mask(NamedTuple):
    """Stands for the input that holds the mask of `F.dropout(x, p, inplace=in_place)`."""

    length: int
    p: float
    in_place: bool = False

    @property
    def requires_grad(self) -> bool:
        return False

    def draw(self, like: Tensor, channels: int) -> Tensor:
        """Takes the same random numbers as stock PyTorch would, for a contiguous x."""
        shape = len(like), channels, self.length
        if self.in_place or not like.is_cuda:
            return like.new_empty(shape, dtype=torch.bool).bernoulli_(1 - self.p)
        if not torch.cuda.is_current_stream_capturing():  # A graph's replays advance the generator.
            dealer = find_dealer(like.device, like.dtype)
            if dealer is not None and dealer.takes(len(like) * channels * self.length):
                return dealer.draw(like.new_empty(shape, dtype=torch.bool), self.p)
        return torch.native_dropout(like.new_empty(shape), self.p, True)[1]


class Dealer(NamedTuple):
    """Draws as PyTorch's GPU kernel does, which also moves 4 or 8 idle bytes for each value."""

    generator: torch.Generator
    threads: int
    deals_pairs: bool

    def takes(self, values: int) -> bool:
        return self.threads <= values <= _MOST_VALUES and values % _WORD == 0

    def draw(self, mask: Tensor, p: float) -> Tensor:
        seed, offset = self.generator.initial_seed(), self.generator.get_offset()
        turns = -(-mask.numel() // (_QUAD * self.threads))
        self.generator.set_offset(offset + _QUAD * turns)
        signed_seed = seed - (seed >> 63 << 64)
        options = self.threads, self.deals_pairs, 1.0 - p, _backends.forced
        _draw(mask, signed_seed, offset // _QUAD, *options)
        return mask


@functools.cache
def find_dealer(device: torch.device, dtype: torch.dtype) -> Dealer | None:
    """PyTorch doesn't promise its order, so a dealer must first give its masks."""
    generator, gpu = (
        torch.cuda.default_generators[device.index],
        torch.cuda.get_device_properties(device),
    )
    threads = gpu.multi_processor_count * gpu.max_threads_per_multi_processor
    xs = [torch.empty(threads * n + _WORD, device=device, dtype=dtype) for n in (1, 4, 8)]
    start = generator.get_offset()

    def outcome(draw: Callable[[Tensor], Tensor]) -> Tensor:
        masks = torch.cat([draw(x) for x in (*xs, xs[0])])
        generator.set_offset(start)
        return masks

    def is_right(dealer: Dealer) -> bool:
        ours = outcome(lambda x: dealer.draw(torch.empty_like(x, dtype=torch.bool), 0.3))
        return torch.equal(ours, outcome(lambda x: torch.native_dropout(x, 0.3, True)[1]))

    return next(
        filter(is_right, (Dealer(generator, threads, pairs) for pairs in (False, True))), None
    )
