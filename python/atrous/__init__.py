"""Fused dilated residual blocks for PyTorch."""

from atrous._backends import backends, last_backend, use_backend
from atrous._functional import conv_block
from atrous._fuse import explain, fuse, unfuse
from atrous._module import DilatedResidualBlock

__version__ = "0.1.0"

__all__ = [
    "DilatedResidualBlock",
    "backends",
    "conv_block",
    "explain",
    "fuse",
    "last_backend",
    "unfuse",
    "use_backend",
]
