"""Runs the blocks inside a user's own model in our kernels.

A fused module traces its forward on the first call. The user's code runs on stand-ins (`values`
for tensors, `objects` for everything else) inside a `sandbox`, so that whatever it reads becomes
one of the `guards`, and whatever it does becomes a node of a `graph` or ends the trace. `patterns`
finds the blocks in the graph, and `codegen` writes one Python function that checks the guards and
then does the work. A forward that can't be traced runs as written, and its children try in turn.
"""

from atrous._fuse.install import fuse, unfuse
from atrous._fuse.report import explain

__all__ = ["explain", "fuse", "unfuse"]
