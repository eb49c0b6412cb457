"""A graph as one autograd node."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from atrous import _native
from atrous._autograd import needs_stock_gradients
from atrous._native import AUTOCAST
from atrous._network import GROUP, POSITION, Entry
from atrous._training.dropout import Draw
from atrous._training.nodes import Node, find_ancestors, write_nodes
from atrous._training.replay import stock_gradients

list_kept: Callable[..., list[int]] = _native._kernel("_training_keeps")
run_forward: Callable[..., list[Tensor]] = _native._kernel("_train_forward")
_backward: Callable[..., list[Tensor]] = _native._kernel("_train_backward")

_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph

# What the kernels' backward pass may read. Stock PyTorch, too, lets the others change.
_SAVED_PARAMETERS = ("filters", "weight", "snake_beta", "gamma")


class MisfitError(Exception):
    """The inputs do not fit the graph."""


class Goals(NamedTuple):
    """What follows from which tensors need gradients. They are the inputs, then the parameters."""

    wanted: list[bool]
    saved: list[int]
    unsaved: list[int]
    kept_outputs: list[int]
    constant_outputs: list[int]


class Subgraph:
    def __init__(self, nodes: list[Node], outputs: list[int]) -> None:
        """Its inputs are its first nodes."""
        self.nodes, self.outputs = nodes, outputs
        self.input_count = sum(node.kind is Entry.INPUT for node in nodes)
        self.network = write_nodes(nodes, outputs)
        self.is_differentiated_twice = False
        owners = [(number, "input") for number in range(self.input_count)]
        owners += [(i, name) for i, node in enumerate(nodes) for name in node.parameter_names()]
        # The backward pass may repeat a norm that keeps no table of its terms.
        repeated = {i for i, node in enumerate(nodes) if node.statistics() in (GROUP, POSITION)}
        self._names = ["gamma" if i in repeated else name for i, name in owners]
        ancestors = find_ancestors(nodes)
        # For each output, whether it depends on each tensor.
        self.reach = [[bool(ancestors[y] >> owner & 1) for owner, _ in owners] for y in outputs]
        self._goals: dict[tuple[bool, ...], Goals] = {}

    def run(
        self,
        tensors: list[Tensor],
        flags: int,
        buffers: list[Tensor],
        norm_settings: list[float],
        draws: dict[int, Draw],
    ) -> tuple[Sequence[Tensor], list[int]]:
        """The outputs, and which of them the backward pass reads."""
        is_on = torch.is_grad_enabled()
        key = (bool(flags & AUTOCAST), *[is_on and tensor.requires_grad for tensor in tensors])
        goals = self._goals.get(key) or self._add_goals(key, tensors, flags)
        return _apply(
            *tensors, (self, goals, flags, buffers, norm_settings, draws)
        ), goals.kept_outputs

    def arguments(self, tensors: Sequence[Tensor], wanted: list[bool], flags: int) -> list[Any]:
        """Those that all three operators start with. The last is DeepLIFT's."""
        count = self.input_count
        return [self.network._table, tensors[:count], tensors[count:], wanted, flags, 0]

    def _add_goals(self, key: tuple[bool, ...], tensors: list[Tensor], flags: int) -> Goals:
        is_autocast, *wanted = key
        kept = list_kept(*self.arguments(tensors, wanted, flags))
        if not kept:
            raise MisfitError
        # Under autocast the kernels save a cast of the filters, as stock PyTorch does.
        names = {"input", *_SAVED_PARAMETERS} - ({"filters"} if is_autocast else set())
        self._goals[key] = Goals(
            wanted,
            [index for index, name in enumerate(self._names) if name in names],
            [index for index, name in enumerate(self._names) if name not in names],
            [index for index, is_kept in enumerate(kept) if is_kept],
            [i for i, reach in enumerate(self.reach) if not any(map(bool.__and__, reach, wanted))],
        )
        return self._goals[key]


class _Network(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        """The last argument holds all but the tensors, out of autograd's sight."""
        *tensors, (graph, goals, flags, buffers, norm_settings, draws) = arguments
        fields = [field for place, draw in draws.items() for field in (place, *draw)]
        results = run_forward(
            *graph.arguments(tensors, goals.wanted, flags), buffers, norm_settings, fields
        )
        if not results:
            raise MisfitError
        outputs, blocks = results[: len(graph.outputs)], results[len(graph.outputs) :]
        unsaved = [tensors[index] for index in goals.unsaved]
        versions = [tensor._version for tensor in unsaved] if any(goals.wanted) else []
        ctx.rest = graph, goals, flags, unsaved, versions, draws
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[outputs[index] for index in goals.constant_outputs])
        ctx.save_for_backward(
            *[tensors[index] for index in goals.saved],
            *[outputs[index] for index in goals.kept_outputs],
            *blocks,
        )
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *dys: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        graph, goals, flags, unsaved, versions, draws = ctx.rest
        tensors: list[Any] = [None] * len(goals.wanted)
        for index, tensor in zip([*goals.unsaved, *goals.saved], [*unsaved, *saved], strict=False):
            tensors[index] = tensor
        wanted = _still_wanted(ctx, graph, goals, dys)
        given = [dy for dy in dys if dy is not None]
        is_last = not (is_dynamo_compiling() or _keeps_graph())
        if not any(wanted):
            found = []
        elif any(map(needs_stock_gradients, given)):
            if versions != [tensor._version for tensor in unsaved]:
                raise RuntimeError("a parameter was modified in place after the forward pass")
            graph.is_differentiated_twice |= torch.is_grad_enabled()
            for place, draw in draws.items():
                tensors[place] = draw.written(tensors[place])
            found = stock_gradients(graph.nodes, graph.outputs, tensors, dys, wanted)
        else:
            found = run_backward(
                *graph.arguments(tensors, goals.wanted, flags),
                *(
                    saved[len(goals.saved) :],
                    given,
                    [dy is not None for dy in dys],
                    is_last,
                    wanted,
                ),
            )
        if is_last:
            unsaved.clear()
        gradients = iter(found)
        return *[next(gradients) if is_wanted else None for is_wanted in wanted], None


def _still_wanted(
    ctx: Any, graph: Subgraph, goals: Goals, dys: Sequence[Tensor | None]
) -> list[bool]:
    """Less those that no output's gradient reaches, and those that this pass doesn't ask for."""
    wanted = goals.wanted
    if any(dy is None for dy in dys):
        reaches = [reach for reach, dy in zip(graph.reach, dys, strict=True) if dy is not None]
        wanted = [is_wanted and any(r[i] for r in reaches) for i, is_wanted in enumerate(wanted)]
    if is_dynamo_compiling() or torch.autograd._is_checkpoint_valid():  # No inputs were named.
        return wanted
    nodes, count = [node for node, _ in ctx.next_functions], graph.input_count
    if _seem_all_named(list(itertools.compress(nodes[count:], wanted[count:]))):
        nodes = nodes[:count]
    edges = zip(wanted, nodes, strict=False)
    answers = [is_wanted and _will_run(node) is not False for is_wanted, node in edges]
    return answers + wanted[len(answers) :]


def _seem_all_named(parameters: list[Any]) -> bool:
    """Asking about a named leaf costs a few launches, and autograd drops a spare gradient."""
    places = 0, len(parameters) // 2, -1
    return len(parameters) > len(places) and all(_will_run(parameters[i]) is None for i in places)


def _will_run(node: Any) -> bool | None:
    """None for a leaf that `torch.autograd.grad` names."""
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:
        return None


def run_backward(*arguments: Any) -> list[Tensor]:
    is_traced = is_dynamo_compiling() or torch._C._len_torch_dispatch_stack()  # Compiled autograd.
    try:
        return (torch.ops.atrous._train_backward.default if is_traced else _backward)(*arguments)
    except RuntimeError as error:
        _native.raise_if_out_of_memory(error)
        raise


def _fake_backward(_: Tensor, inputs: list[Tensor], parameters: list[Tensor], *rest: Any) -> Any:
    pairs = zip([*inputs, *parameters], rest[-1], strict=True)
    return [tensor.new_empty(tensor.shape) for tensor, is_wanted in pairs if is_wanted]


torch.library.register_fake("atrous::_train_backward", _fake_backward, lib=_native.library)

# Function.apply adds microseconds of Python for torch.func, which never gets here.
_apply: Callable[..., tuple[Tensor, ...]] = super(torch.autograd.Function, _Network).apply
