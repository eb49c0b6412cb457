"""Cuts a graph into the pieces that become autograd nodes."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from atrous._network import BATCH, Entry
from atrous._training.node import Subgraph
from atrous._training.nodes import Node, count_channels

# A cut between these two kinds parts no steps that one kernel would run.
_ENDS = (Entry.LAYER, Entry.SUM)
_STARTS = (Entry.LAYER, Entry.NORMALIZE, Entry.ACTIVATE, Entry.PAD)


class Piece(NamedTuple):
    """All numbers are those of the whole graph."""

    graph: Subgraph
    inputs: list[int]
    outputs: list[int]
    parameters: list[int]
    norms: list[int]  # Among those with batch statistics.


def find_branches(nodes: Sequence[Node], needed: Sequence[int]) -> list[list[int]]:
    """Groups the needed nodes, so that two groups share only inputs."""
    steps = [number for number in needed if nodes[number].kind is not Entry.INPUT]
    leaders = {number: number for number in steps}

    def leader_of(number: int) -> int:
        while leaders[number] != number:
            number = leaders[number]
        return number

    for number in steps:
        for x in nodes[number].operands:
            if x in leaders:
                leaders[leader_of(number)] = leader_of(x)
    branches: dict[int, list[int]] = {}
    for number in steps:
        branches.setdefault(leader_of(number), []).append(number)
    return list(branches.values())


def cut(
    nodes: Sequence[Node], outputs: Sequence[int], branches: list[list[int]], weight_count: int
) -> list[Piece]:
    """Each piece but a branch's first has at least `weight_count` weights."""
    runs = [run for branch in branches for run in list(_runs(nodes, branch, weight_count))[::-1]]
    inputs = [_operands_from_elsewhere(nodes, run) for run in runs]
    passed_on = {*outputs, *itertools.chain(*inputs)}
    channels = count_channels(nodes)
    owners = [number for number, node in enumerate(nodes) for _ in node.parameter_names()]
    norms = [number for number, node in enumerate(nodes) if node.statistics() == BATCH]
    pieces = []
    for run, own_inputs in zip(runs, inputs, strict=True):
        numbers = {number: own for own, number in enumerate([*own_inputs, *run])}
        own_nodes = [Node(Entry.INPUT, (), (channels[x],)) for x in own_inputs]
        own_nodes += [nodes[number].renumbered(numbers) for number in run]
        own_outputs, members = [number for number in run if number in passed_on], set(run)
        graph = Subgraph(own_nodes, [numbers[y] for y in own_outputs])
        parameters, own_norms = (
            [index for index, number in enumerate(listed) if number in members]
            for listed in (owners, norms)
        )
        pieces.append(Piece(graph, own_inputs, own_outputs, parameters, own_norms))
    return pieces


def _runs(nodes: Sequence[Node], branch: list[int], weight_count: int) -> Iterator[list[int]]:
    """From the end, where the backward pass starts."""
    end, count = len(branch), 0
    for place in range(len(branch) - 1, 0, -1):
        node, previous = nodes[branch[place]], nodes[branch[place - 1]]
        count += node.weight_count()
        if count >= weight_count and node.kind in _STARTS and previous.kind in _ENDS:
            yield branch[place:end]
            end, count = place, 0
    yield branch[:end]


def _operands_from_elsewhere(nodes: Sequence[Node], run: list[int]) -> list[int]:
    return sorted({x for number in run for x in nodes[number].operands}.difference(run))
