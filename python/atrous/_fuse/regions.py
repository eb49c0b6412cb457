"""Finds the runs of convolutions, with the steps around them, that one network can stand for."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from atrous._fuse.compounds import find_compounds
from atrous._fuse.graph import CONVOLUTIONS, MAKE_A_TENSOR, Graph, Kind, Node, nodes_in
from atrous._fuse.matching import VIEWS, Block, is_scratch
from atrous._fuse.operations import Operation, operation_of, operations_of

_CHANNELS_LAST = ("transpose", "linear")
_CHANGE_NOTHING = {*MAKE_A_TENSOR, *VIEWS, Kind.VIEW, Kind.PURE} - {*CONVOLUTIONS, Kind.NORM}


class Part(NamedTuple):
    """Calls that stay together: a block, a step that is spelled out, or one call."""

    nodes: list[Node]
    operations: list[Operation]  # None at all if no network can stand for it.
    block: Block | None = None

    @property
    def result(self) -> Node:
        return self.nodes[-1]

    @property
    def operands(self) -> list[Node]:
        used = (tensor for operation in self.operations for tensor in operation.tensors)
        return [tensor for tensor in used if tensor not in self.nodes]

    @property
    def convolves(self) -> bool:
        return self.block is not None or self.result.kind in CONVOLUTIONS

    @property
    def is_free(self) -> bool:
        return self.block is None and any(operation.is_free for operation in self.operations)


@dataclass
class Region:
    parts: list[Part] = field(default_factory=list)
    # Calls from among the parts, which need none of them and so can come first.
    prelude: list[Part] = field(default_factory=list)
    nodes: set[Node] = field(default_factory=set)  # Of all parts.
    has_a_norm: bool = False
    has_dropout: bool = False
    # Weight norms that the network computes itself, all at once. They count among the nodes.
    weight_norms: dict[Node, Part] = field(default_factory=dict)

    def take_weight_norms(self) -> None:
        """From the prelude."""
        for part in self.prelude:
            node, (name, options) = part.result, part.result.call
            if name == "_weight_norm" and options["dim"] == 0 and len(node.users) == 1:
                (user,) = node.users
                is_weight = user.kind in CONVOLUTIONS and user.detail.weight is node
                if is_weight and user in self.nodes and all(x.is_state for x in node.inputs):
                    self.weight_norms[node] = part
        self.prelude = [part for part in self.prelude if part.result not in self.weight_norms]
        self.nodes.update(self.weight_norms)

    def one_by_one(self) -> list[Part]:
        """What runs in place of the network."""
        parts = []
        for part in self.parts:
            used = (x for node in part.nodes for x in node.inputs)
            parts += [*(self.weight_norms[x] for x in used if x in self.weight_norms), part]
        return parts

    def escaping(self) -> tuple[list[Node], list[Node]]:
        """What later steps need: the tensors to compute, and then the views to take of them."""
        outputs: list[Node] = []
        views: list[Node] = []
        for part in reversed(self.parts):
            if any(user not in self.nodes or user in views for user in part.result.users):
                (views if part.is_free else outputs).append(part.result)
        return outputs[::-1], views[::-1]


def find_parts(graph: Graph, blocks: list[Block]) -> list[Part]:
    """Each stands where its last call did."""
    parts = {block.y: Part(block.nodes, operations_of(block), block) for block in blocks}
    taken = {node for block in blocks for node in block.nodes}
    for compound in find_compounds(graph, taken):
        parts[compound.nodes[-1]] = Part(compound.nodes, [compound.operation])
        taken.update(compound.nodes)
    for node in graph.nodes:
        if node not in taken:
            operation = operation_of(node)
            parts[node] = Part([node], [] if operation is None else [operation])
    return [parts[node] for node in graph.nodes if node in parts]


def varying_tensors(graph: Graph, sources: Iterable[Node] | None = None) -> set[Node]:
    """All that depend on `sources`, by default the tensors that the module doesn't hold."""
    if sources is None:
        used = (tensor for node in graph.nodes for tensor in nodes_in((node.args, node.kwargs)))
        sources = [tensor for tensor in used if tensor.kind is Kind.INPUT and not tensor.is_state]
        sources += filter(_is_cut_to_size, graph.nodes)
    varying = set(sources)
    for node in graph.nodes:
        is_tensor = node.kind not in (Kind.WEIGHT, Kind.SIZE)
        if is_tensor and not varying.isdisjoint(nodes_in((node.args, node.kwargs))):
            varying.add(node)
    return varying


def _is_cut_to_size(node: Node) -> bool:
    """As a table of positions is. Its shape changes from call to call, unlike a parameter's."""
    return node.call.name == "getitem" and any(x.kind is Kind.SIZE for x in node.inputs)


class RegionFinder:
    def __init__(self, graph: Graph) -> None:
        self.varying = varying_tensors(graph)
        self._reads_statistics = graph.reads_statistics

    def find(self, parts: list[Part], excluded: Container[Node]) -> list[Region | Part]:
        """The parts in order, with each run that is more than one block as a region."""
        possible = [part for part in parts if self._is_possible(part, excluded)]
        candidates = {part.result for part in possible}
        leading, comes_back = _lead_to_convolutions(possible), _come_back_to_rows(possible)
        steps: list[Region | Part] = []
        region = Region()
        run: list[Part] = []  # The same parts and prelude, in the forward's order.

        def close() -> None:
            is_one_block = len(region.parts) == 1 and region.parts[0].block is not None
            is_useful = any(part.convolves for part in region.parts) and not is_one_block
            region.take_weight_norms()
            steps.extend([region] if is_useful and region.escaping()[0] else run)

        def joins(part: Part) -> bool:
            if part.result not in candidates or not is_safe(region, part):
                return False
            follows = not region.nodes.isdisjoint(part.operands)
            if part.result.call.name in _CHANNELS_LAST:  # Else its results would need a copy.
                return follows and part.result in comes_back
            return follows or (not part.is_free and (part.convolves or part.result in leading))

        for part in parts:
            if not joins(part) and not self._can_precede(region, part):
                close()
                region, run = Region(), []
            if joins(part):
                region.parts.append(part)
                region.nodes.update(part.nodes)
                region.has_dropout |= part.result.call.name == "dropout"
                region.has_a_norm |= any(node.kind is Kind.NORM for node in part.nodes)
            elif self._can_precede(region, part):
                region.prelude.append(part)
            else:
                steps.append(part)
                continue
            run.append(part)
        close()
        return steps

    def _is_possible(self, part: Part, excluded: Container[Node]) -> bool:
        if not part.operations or any(node in excluded for node in part.nodes):
            return False
        return all(takes_its_operands(operation, self.varying) for operation in part.operations)

    def _can_precede(self, region: Region, part: Part) -> bool:
        if region.has_dropout and part.result.call.name == "parametrization":
            return False  # It might draw random numbers too.
        # A norm in training updates its statistics, which other calls might read.
        keeps_order = region.has_a_norm and self._reads_statistics
        return all(
            region.nodes.isdisjoint(node.inputs)
            and (
                node.kind in (Kind.WEIGHT, Kind.SIZE)
                or (node.kind in _CHANGE_NOTHING and not (node.in_place or keeps_order))
            )
            for node in part.nodes
        )


def takes_its_operands(operation: Operation, varying: set[Node]) -> bool:
    """Whether those that must be signals are, and those that must be parameters are."""
    first, *others = (isinstance(x, Node) and x in varying for x in operation.operands)
    if operation.name in ("add", "sub", "mul"):
        return first or others[0]
    return first and (all(others) if operation.name == "total" else not any(others))


def _lead_to_convolutions(parts: list[Part]) -> set[Node]:
    """The tensors that do so through `parts`, with their channels first all the way."""
    leading: set[Node] = set()
    for part in reversed(parts):
        if part.convolves or (
            part.result in leading and part.result.call.name not in _CHANNELS_LAST
        ):
            leading.update(part.operands)
    return leading


def _come_back_to_rows(parts: list[Part]) -> set[Node]:
    """The tensors that lead through `parts` to a convolution, or are transposed back into a sum."""
    turned, turned_back = set[Node](), set[Node]()
    for part in parts:
        is_turned = not (part.convolves or turned.isdisjoint(part.operands))
        if part.result.call.name == "transpose":
            (turned_back if is_turned else turned).add(part.result)
        elif is_turned:
            turned.add(part.result)
    leading: set[Node] = set()
    for part in reversed(parts):
        if part.convolves or part.result in leading:
            leading.update(part.operands)
        elif part.result.kind is Kind.ADD and len(part.operands) == 2:
            leading.update(x for x in part.operands if x in turned_back)
    return leading


def is_safe(region: Region, part: Part) -> bool:
    """Whether its weights exist before the region runs, and nothing can miss a write of its."""
    others = {used for node in part.nodes for used in node.inputs} - {*part.operands, *part.nodes}
    options = nodes_in([operation.options for operation in part.operations])
    if not region.nodes.isdisjoint([*others, *options]):
        return False
    node = part.result
    if len(part.nodes) > 1 or not node.in_place:
        return True
    source = node.source
    if not isinstance(source, Node):
        return False
    if source not in region.nodes:
        return source.kind in MAKE_A_TENSOR and is_scratch(source)
    if source.kind not in MAKE_A_TENSOR and source.call.name != "dropout":
        return False
    earlier = (user for user in source.users if user is not node)
    return all(user in region.nodes and user.kind in MAKE_A_TENSOR for user in earlier)
