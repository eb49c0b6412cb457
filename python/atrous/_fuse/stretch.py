"""What a network is built from: a run of operations, and what is known of its real operands."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from atrous import _network
from atrous._fuse.graph import Kind, Node, nodes_in
from atrous._fuse.operations import Operation
from atrous._fuse.steps import has_rows_in_order
from atrous._native import RUNNING_STATISTICS
from atrous._network import Norm


class Stretch:
    """Its operands from elsewhere come in four lists, in the order that a call passes them."""

    def __init__(
        self,
        operations: list[Operation],
        varying: set[Node],
        outputs: list[Node],
        weight_norms: Collection[Node] = (),
    ) -> None:
        """For each of the `weight_norms`, a call passes the direction, and later the gain."""
        self.operations, self.outputs = operations, outputs
        made = {operation.node for operation in operations}
        operands = _unique([x for op in operations for x in op.tensors if x not in made])
        options = _unique([node for op in operations for node in nodes_in(op.options)])
        self.signals = [x for x in operands if x in varying]
        # Those that arithmetic broadcasts come first: only we know what their shapes mean.
        factors = [x for x in operands if x not in varying]
        self.factor_count = len(factors)
        self.parameters = _unique([*factors, *(n for n in options if n.kind is not Kind.SIZE)])
        self.passed = [x.source if x in weight_norms else x for x in self.parameters]
        self.gains: dict[int, int] = {}  # The place of each direction's gain.
        for place, weight in enumerate(self.parameters):
            if weight in weight_norms:
                self.gains[place] = len(self.passed)
                self.passed.append(weight.call.options["g"])
        self.sizes = [node for node in options if node.kind is Kind.SIZE]
        self.norms = [operation.norm for operation in operations if operation.norm is not None]
        layers = [operation for operation in operations if operation.name in ("conv", "linear")]
        self.steps = sum(not operation.is_free for operation in operations)
        self.layers = [layer.node for layer in layers]
        self.geometries = [layer.options.get("geometry") for layer in layers]
        self.has_dropout = any(operation.name == "dropout" for operation in operations)
        self.has_linear_layers = any(operation.name == "linear" for operation in operations)


def _unique(nodes: list[Node]) -> list[Node]:
    return list(dict.fromkeys(nodes))


class Operand(NamedTuple):
    """All that a network may assume of a signal, which leaves its batch and length open."""

    dtype: torch.dtype
    device: torch.device
    has_batch: bool | None  # False if it broadcasts over the batch, and None if it doesn't fit.
    channels: int
    same_length_as: int | None  # The first signal of its length, or None for one position.
    has_rows: bool  # Whether PyTorch would give a contiguous result for it.


class NormSettings(NamedTuple):
    norm: Norm
    statistics: int


class Setting(NamedTuple):
    """What one call tells of a stretch's operands."""

    signals: Sequence[Operand]
    # The stretch's parameters, and then each norm's gamma, beta, mean and variance.
    values: Sequence[Any]
    sizes: Sequence[Any]
    norms: Sequence[NormSettings]
    dtype: torch.dtype  # The network's.
    device: torch.device
    autocast: torch.dtype | None = None  # Its type, if it is on.
    trains: bool = False
    linear_may_use_tf32: bool = False  # Set only where there are linear layers.
    is_frozen: bool = False  # Layouts don't matter, and parameters are prepared only once.
    is_small: bool = False  # The host sets the pace, so a slower kernel costs nothing.

    @property
    def is_narrowed(self) -> bool:
        """Whether the network has autocast's type, where stock PyTorch keeps some float32."""
        return self.autocast is self.dtype

    @property
    def is_widened(self) -> bool:
        """Whether the network has float32, where stock PyTorch has autocast's type in places."""
        return self.autocast is not None and not self.is_narrowed


def norm_settings(eps: float, has_gamma: bool, has_beta: bool, mode: int) -> NormSettings:
    statistics = _network.RUNNING if mode == RUNNING_STATISTICS else _network.BATCH
    return NormSettings(Norm(eps, has_gamma, has_beta), statistics)


def describe(signals: Sequence[Tensor]) -> tuple[tuple[Any, ...], ...]:
    """Each one's `Operand`, as a plain tuple, which is quicker to make."""
    if len(signals) == 1 and len(shape := (x := signals[0]).shape) == 3:
        length = None if shape[2] == 1 else 0
        return ((x.dtype, x.device, True, shape[1], length, has_rows_in_order(x)),)
    shapes = [(1, 1, *x.shape)[-2:] for x in signals]
    batch, lengths = batch_of(signals), [length for _, length in shapes]
    return tuple(
        (
            *(x.dtype, x.device, _has_batch(x, batch), channels),
            *(None if length == 1 else lengths.index(length), has_rows_in_order(x)),
        )
        for x, (channels, length) in zip(signals, shapes, strict=True)
    )


def batch_of(signals: Sequence[Tensor]) -> int:
    return max((x.shape[0] for x in signals if x.dim() == 3), default=0)


def _has_batch(x: Tensor, batch: int) -> bool | None:
    if x.dim() != 3:
        return False if x.dim() < 3 else None
    return True if x.shape[0] == batch else False if x.shape[0] == 1 else None
