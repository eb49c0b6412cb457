"""Draws the masks of a network's dropouts."""

from typing import NamedTuple

import torch
from torch import Tensor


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
        if like.is_cuda and not self.in_place:
            return torch.native_dropout(like.new_empty(shape), self.p, True)[1]
        return like.new_empty(shape, dtype=torch.bool).bernoulli_(1 - self.p)
