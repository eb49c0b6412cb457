"""Finds the runs of blocks, sums and crops that one network can stand for."""

from dataclasses import dataclass, field

from atrous._fuse.graph import Graph, Kind, Node
from atrous._fuse.matching import VIEWS, Block, is_scratch

# A node with the block that it ends, if any.
Part = tuple[Node, Block | None]


@dataclass
class Region:
    parts: list[Part] = field(default_factory=list)
    # Weights and sizes from among the parts, which need none of them and so can come first.
    prelude: list[Node] = field(default_factory=list)
    nodes: set[Node] = field(default_factory=set)  # Of all parts.

    @property
    def blocks(self) -> list[Block]:
        return [block for _, block in self.parts if block is not None]

    @property
    def inputs(self) -> list[Node]:
        used = (tensor for part in self.parts for tensor in operands(part))
        return list(dict.fromkeys(tensor for tensor in used if tensor not in self.nodes))

    def escaping(self) -> tuple[list[Node], list[Node]]:
        """What later steps need: the tensors to compute, and then the views to take of them."""
        outputs: list[Node] = []
        views: list[Node] = []
        for node, block in reversed(self.parts):
            if any(user not in self.nodes or user in views for user in node.users):
                (views if block is None and node.kind in VIEWS else outputs).append(node)
        return outputs[::-1], views[::-1]


def operands(part: Part) -> list[Node]:
    """The signals that a part reads."""
    node, block = part
    if block is None:
        return node.inputs
    return [block.x] if block.residual is None else [block.x, block.residual]


def find_regions(graph: Graph, blocks: list[Block]) -> list[Region | Part]:
    """The graph's steps in order, with each run of two or more blocks as one."""
    owners = {node: block for block in blocks for node in block.nodes}
    parts = [(n, owners.get(n)) for n in graph.nodes if n not in owners or n is owners[n].y]
    steps: list[Region | Part] = []
    region = Region()
    run: list[Part] = []  # The same parts and prelude, in the forward's order.

    def close() -> None:
        is_useful = len(region.blocks) > 1 and bool(region.escaping()[0])
        steps.extend([region] if is_useful else run)

    for part in parts:
        node, block = part
        if not _can_join(region, part) and not _can_precede(region, node):
            close()
            region, run = Region(), []
        if _can_join(region, part):
            region.parts.append(part)
            region.nodes.update(block.nodes if block else [node])
        elif _can_precede(region, node):
            region.prelude.append(node)
        else:
            steps.append(part)
            continue
        run.append(part)
    close()
    return steps


def _can_join(region: Region, part: Part) -> bool:
    node, block = part
    if block is not None:
        signals = operands(part)
        others = {used for call in block.nodes for used in call.inputs} - {*signals, *block.nodes}
        weights = {block.conv.detail.weight, block.conv.detail.bias}
        return region.nodes.isdisjoint(others | weights)
    if node.kind is Kind.ADD:
        # A term from elsewhere often broadcasts, which a network can't do.
        is_inner = len(node.args) == 2 and all(_is_in(region, term) for term in node.args)
        return is_inner and (not node.in_place or is_scratch(node.source))
    return node.kind in VIEWS and _is_in(region, node.source)


def _is_in(region: Region, value: object) -> bool:
    return isinstance(value, Node) and value in region.nodes


def _can_precede(region: Region, node: Node) -> bool:
    return node.kind in (Kind.WEIGHT, Kind.SIZE) and region.nodes.isdisjoint(node.inputs)
