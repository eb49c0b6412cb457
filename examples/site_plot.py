"""Draws the probabilities of splice sites along a sequence."""

from matplotlib.axes import Axes
from splice_network import KINDS
from torch import Tensor

COLOURS = ("#0072b2", "#d55e00")


def draw_sites(axes: Axes, first: int, probabilities: Tensor, threshold: float) -> None:
    """`probabilities` is (2, L), from position `first`. Sites that reach `threshold` get a dot."""
    for kind, colour, values in zip(KINDS, COLOURS, probabilities, strict=True):
        (visible,) = (values >= 0.01).nonzero(as_tuple=True)
        axes.vlines(visible + first, 0, values[visible], colors=colour, linewidth=1, label=kind)
        (sites,) = (values >= threshold).nonzero(as_tuple=True)
        axes.plot(sites + first, values[sites], "o", color=colour, markersize=4)
    axes.set(ylim=(0, 1.05), ylabel="Probability")
    axes.spines[["top", "right"]].set_visible(False)
