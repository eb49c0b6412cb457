"""Decides whether a network can be trained as a whole, and runs its pieces."""

import math
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.nn.parallel import DistributedDataParallel

from atrous import _backends, _layer
from atrous._checkpointing import saved_tensor_hooks
from atrous._interception import active_mode
from atrous._native import CUMULATIVE_AVERAGE
from atrous._network import BATCH, NO_STATISTICS, Entry, Network
from atrous._norm import NormState
from atrous._training.dropout import Draw, Mask
from atrous._training.node import MisfitError, list_kept
from atrous._training.nodes import Node, find_ancestors, read_nodes
from atrous._training.pieces import Piece, cut, find_branches
from atrous._training.weight_norm import WeightNorm, evaluate

# A piece's gradients all arrive at once, and its saved tensors all leave at once.
_PIECE_BYTES = 25 << 20
_WEIGHT_BYTES = 4
_SAVE_NOTHING = (Entry.INPUT, Entry.SUM, Entry.CROP, Entry.CHANNELS, Entry.PAD, Entry.SCALE)


class Change(Enum):
    """Whether something writes to a tensor between the two passes."""

    NEVER = auto()
    MAYBE = auto()
    SURELY = auto()


def may_train() -> bool:
    """False where something expects to see each step, or each saved tensor."""
    return not (
        is_compiling()
        or _backends.forced == _backends.STOCK
        or saved_tensor_hooks(False)
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or active_mode() is not None
    )


class Trainer:
    def __init__(self, network: Network, changes: Sequence[Change] = ()) -> None:
        """`changes` is empty, or has one for each input and then each output."""
        self._network = network
        nodes, outputs = self._nodes, self._outputs = read_nodes(network)
        self._inputs = [number for number, node in enumerate(nodes) if node.kind is Entry.INPUT]
        ends = [*self._inputs, *outputs]
        known = list(zip(ends, changes or [Change.MAYBE] * len(ends), strict=True))
        self._fickle = {x for x, change in known if change is not Change.NEVER}
        self._overwritten = {x for x, change in known if change is Change.SURELY}
        self._saved_by_stock = _find_saved_by_stock(nodes)
        self._convolved = {node.operands[0] for node in nodes if _is_bare_convolution(node)}
        self._ancestors = find_ancestors(nodes)
        used = [any(self._ancestors[y] >> i & 1 for y in outputs) for i in range(len(nodes))]
        self._branches = find_branches(nodes, [i for i, is_used in enumerate(used) if is_used])
        # Stock PyTorch updates a norm even if nothing reads its result.
        self._has_idle_norm = any(
            node.statistics() == BATCH and not is_used
            for node, is_used in zip(nodes, used, strict=True)
        )
        self._pieces: dict[int, list[Piece]] = {}
        self._verdicts: dict[tuple[bool, ...], bool] = {}

    def run(
        self,
        inputs: Sequence[Tensor | Mask],
        parameters: Sequence[Tensor | WeightNorm],
        norms: Sequence[NormState],
        flags: int,
    ) -> list[Tensor] | None:
        """As `Network.run`, but for autograd. None leaves the graph to the caller, unchanged.

        A norm with batch statistics has its gamma and beta in `parameters`, and its state in
        `norms`.
        """
        pieces = self._cut()
        if self._declines(pieces, inputs, parameters, norms):
            return None
        values: dict[int, Any] = dict(zip(self._inputs, inputs, strict=True))
        draws = self._draw_masks(values)
        is_whole = len(pieces) == 1 and len(pieces[0].graph.nodes) == len(self._nodes)
        if not (is_whole or self._fits(list(values.values()), parameters, flags)):
            return None
        try:
            for piece in pieces:
                tensors = [self._protect(x, values[x]) for x in piece.inputs]
                tensors += evaluate([parameters[index] for index in piece.parameters])
                own_norms = [norms[i] for i in piece.norms]
                own_draws = {i: draws[x] for i, x in enumerate(piece.inputs) if x in draws}
                self._run_piece(piece, tensors, own_norms, own_draws, flags, values)
        except MisfitError:
            return None
        seen = set(self._inputs)
        outputs = []
        for y in self._outputs:  # Each has memory of its own.
            outputs.append(values[y].clone() if y in seen else values[y])
            seen.add(y)
        return outputs

    def _draw_masks(self, values: dict[int, Any]) -> dict[int, Draw]:
        """Puts a tensor in each mask's place, and gives those that the kernels must still draw."""
        draws = {}
        for number, mask in values.items():
            if type(mask) is Mask:
                like, (channels,) = values[self._inputs[0]], self._nodes[number].options
                values[number], draw = mask.draw(like, channels)
                if draw is not None:
                    draws[number] = draw
        return draws

    def _cut(self) -> list[Piece]:
        """DistributedDataParallel reduces one piece's gradients while the next one runs."""
        parallel = DistributedDataParallel._active_ddp_module
        size = _PIECE_BYTES if parallel is None else parallel.bucket_bytes_cap // 2
        if size not in self._pieces:
            weight_count = max(1, size // _WEIGHT_BYTES)
            self._pieces[size] = cut(self._nodes, self._outputs, self._branches, weight_count)
        return self._pieces[size]

    def _declines(
        self,
        pieces: list[Piece],
        inputs: Sequence[Any],
        parameters: Sequence[Any],
        norms: Sequence[NormState],
    ) -> bool:
        updated = [id(mean) for _, _, mean, *_ in norms if mean is not None]
        return (
            self._has_idle_norm
            # Layers may change places, and a norm's updates must not.
            or len(set(updated)) < len(updated)
            # Each such pass repeats the forward, which the blocks need not do.
            or any(piece.graph.is_differentiated_twice for piece in pieces)
            or (len(self._outputs) > 1 and not self._goes_back_as_one([*inputs, *parameters]))
        )

    def _goes_back_as_one(self, tensors: Sequence[Any]) -> bool:
        """Whether stock PyTorch, too, would refuse a backward pass for each output in turn."""
        key = tuple([tensor.requires_grad for tensor in tensors])
        if key not in self._verdicts:
            nodes, ancestors = self._nodes, self._ancestors
            owners = [i for i, node in enumerate(nodes) for _ in node.parameter_names()]
            pairs = zip([*self._inputs, *owners], key, strict=True)
            sources = sum({1 << owner for owner, needs_gradient in pairs if needs_gradient})
            ends = [y for y in self._outputs if ancestors[y] & sources]

            def has_common_step(branch: list[int]) -> bool:
                own = [y for y in ends if y in branch]
                steps = (i for i in branch if nodes[i].kind not in _SAVE_NOTHING)
                return len(own) < 2 or any(
                    ancestors[i] & sources and all(ancestors[y] >> i & 1 for y in own)
                    for i in steps
                )

            self._verdicts[key] = all(map(has_common_step, self._branches))
        return self._verdicts[key]

    def _fits(self, inputs: Sequence[Tensor], parameters: Sequence[Any], flags: int) -> bool:
        """Checks all pieces before the first one updates a norm."""
        shaped = [p.direction if type(p) is WeightNorm else p for p in parameters]
        goals = [False] * (len(inputs) + len(shaped))
        return bool(list_kept(self._network._table, inputs, shaped, goals, flags, 0))

    def _protect(self, number: int, x: Tensor) -> Tensor:
        """A copy, where stock PyTorch would let the caller change x before the backward pass."""
        is_guarded = (
            x.dtype is torch.bool
            or number in self._convolved
            or (x.requires_grad and number in self._saved_by_stock)
        )
        # Stock PyTorch minds a write to what a step saved only if a gradient reaches that step.
        is_safe = number not in self._fickle or (is_guarded and number not in self._overwritten)
        return x if is_safe or not torch.is_grad_enabled() else x.clone()

    def _run_piece(
        self,
        piece: Piece,
        tensors: list[Tensor],
        norms: list[NormState],
        draws: dict[int, Draw],
        flags: int,
        values: dict[int, Tensor],
    ) -> None:
        buffers: list[Tensor] = []
        settings: list[float] = []
        counters = []
        for _, _, mean, var, tracked, _, momentum, mode in norms:
            share = math.nan if mode & CUMULATIVE_AVERAGE else float(momentum)
            settings += mean is not None, tracked is not None, share
            if mean is not None:
                buffers += mean, var
            if tracked is not None:
                buffers.append(tracked)
                counters.append(tracked)
        outputs, kept = piece.graph.run(tensors, flags, buffers, settings, draws)
        torch._C._increment_version(counters)
        values.update(zip(piece.outputs, outputs, strict=True))
        for index in kept:
            values[piece.outputs[index]] = self._protect(piece.outputs[index], outputs[index])


def _is_bare_convolution(node: Node) -> bool:
    """Whether stock PyTorch's convolution would get the node's x itself."""
    if node.kind is not Entry.LAYER or node.statistics() is not None:
        return False
    layer = node.options
    return bool(layer.activations()[0].is_identity() and layer.pad_left == layer.pad_right)


def _find_saved_by_stock(nodes: Sequence[Node]) -> set[int]:
    """The tensors that stock PyTorch is sure to save, if they have a gradient."""
    saved = set()
    for number, node in enumerate(nodes):
        if node.kind is Entry.ACTIVATE:
            activation = _layer.Activation(*node.options[:2])
            if activation == _layer.RELU or activation.kind in (_layer.TANH, _layer.SIGMOID):
                saved.add(number)
            elif activation.kind != _layer.SNAKE:
                saved.add(node.operands[0])
        elif node.kind is Entry.SOFTMAX:
            saved.add(number)
        elif node.statistics() not in (None, NO_STATISTICS):
            saved.add(node.operands[0])
    return saved
