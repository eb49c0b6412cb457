"""Fused dilated residual blocks for PyTorch."""

from atrous._backends import backends, last_backend, use_backend
from atrous._deep_lift import deep_lift
from atrous._engine import Engine, Stream, freeze, load
from atrous._functional import conv_block
from atrous._fuse import explain, fuse, unfuse
from atrous._module import DilatedResidualBlock

__version__ = "0.1.0"

__all__ = [
    "DilatedResidualBlock",
    "Engine",
    "Stream",
    "backends",
    "conv_block",
    "deep_lift",
    "explain",
    "freeze",
    "fuse",
    "last_backend",
    "load",
    "unfuse",
    "use_backend",
]
