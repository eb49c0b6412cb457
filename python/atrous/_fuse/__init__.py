"""Runs the blocks inside a user's own model in our kernels.

`install` gives each module that holds convolutions a `redirect`, which receives its calls. On the
first, `capture` turns the forward into a plain `graph` and its guards, `matching` finds the blocks
in that graph, and `codegen` writes a function that runs them as `steps`. These `programs` are the
fast tier. A forward that can't be captured runs `as_written`, and its children try in turn.

`regions` finds longer runs of `operations` and `compounds`. A program tries each as one of the
`networks`, whose `plans` come from a `translation` for the real tensors, before it falls back on
the blocks. `whole` makes one network of a model, for `freeze`.
"""

from atrous._fuse.install import fuse, unfuse
from atrous._fuse.report import explain

__all__ = ["explain", "fuse", "unfuse"]
