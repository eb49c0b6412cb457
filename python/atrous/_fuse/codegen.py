"""Writes the graph, its blocks and its networks as the body of one straight-line function."""

import functools
from collections.abc import Callable
from typing import Any

from atrous._backends import note_stock
from atrous._fuse import slower
from atrous._fuse.graph import Graph, Kind, Node, Obstacle
from atrous._fuse.matching import Block, may_change
from atrous._fuse.networks import NetworkStep
from atrous._fuse.regions import Part, Region, RegionFinder, find_parts
from atrous._fuse.sites import describe_block, network_sites, stock_site
from atrous._fuse.source import Source, indent
from atrous._fuse.steps import FunctionalNorm, Keep, Site, Step, note_stock_convolution
from atrous._fuse.stretch import Stretch
from atrous._layer import IDENTITY, RELU, Activation, Layer

_MOST_DIVISIONS = 32  # Each is a call inside the one before.
_ODD_RESIDUAL = (
    "the residual is added by PyTorch",
    "Give it the shape, type and layout of the convolution's output.",
)


class Body:
    """`lines` use the guards' variables, and `usual`, which is `is_usual_context()`."""

    def __init__(
        self,
        source: Source,
        finder: RegionFinder,
        owner: int,
        excluded: dict[Node, Obstacle],
        depth: int = 0,
    ) -> None:
        """No network takes the `excluded` nodes."""
        self._source, self._finder, self._owner = source, finder, owner
        self._excluded, self._depth = excluded, depth
        self._dead: dict[Node, list[Node]] = {}
        self._sites: dict[Node, Site] = {}  # By the result of the convolution's part.
        self._in_networks: dict[Node, Site] = {}
        self.lines: list[str] = []

    @property
    def sites(self) -> list[Site]:
        """Of the convolutions, for a report before the first call."""
        return list((self._sites | self._in_networks).values())

    def write(self, parts: list[Part], result: Node) -> None:
        """It returns the first argument of `result`."""
        steps = self._finder.find(parts, self._excluded)
        self._dead = _last_uses([part for step in steps for part in _parts_of(step)], result)
        if any(why in slower.AS_A_BLOCK_TOO for why in self._excluded.values()):
            self.lines.append(f"{self._source.name(note_stock)}()")
        for step in steps:
            self.lines += self._region(step) if isinstance(step, Region) else self._parts([step])
        self.lines.append(f"return {self._source.render(result.source)}")

    def _parts(self, parts: list[Part]) -> list[str]:
        lines = []
        for part in parts:
            for node in _results(part):
                lines += self._block(part.block) if part.block else self._single(node)
                lines += _delete(self._dead[node])
        return lines

    def _region(self, region: Region) -> list[str]:
        source, (outputs, views) = self._source, region.escaping()
        parts = region.one_by_one()
        prelude, apart = self._parts(region.prelude), self._parts(parts)
        sites = network_sites(region, self._sites, self._excluded, self._owner)
        results = (part.result for part in region.parts if part.convolves)
        self._in_networks.update(zip(results, sites, strict=True))
        operations = [operation for part in region.parts for operation in part.operations]
        stretch = Stretch(operations, self._finder.varying, outputs, region.weight_norms)
        used = (x for part in parts for node in part.nodes for x in node.inputs)
        operands = ", ".join(dict.fromkeys(x.name for x in used if x not in region.nodes))
        divide = functools.partial(self._divided, parts, f"{operands}, usual", outputs, {})
        step = source.name(NetworkStep(stretch, sites, divide))
        lists = (stretch.signals, stretch.passed, stretch.sizes)
        arguments = ", ".join(source.render(tuple(nodes)) for nodes in lists)
        norms = "".join(f"{spell_norm(source, norm)}, " for norm in stretch.norms)
        defined = {*outputs, *views}
        dead = [n for part in parts for node in _results(part) for n in self._dead[node]]
        together = [
            "if type(outputs) is not list:",
            f"    outputs = outputs({operands}, usual)",
            f"{source.render(outputs)} = outputs",
            *(line for view in views for line in self._stock([view], [view])),
            *_delete([n for n in dead if n in defined or n not in region.nodes]),
        ]
        choice = ["if outputs is None:", *indent(apart), "else:", *indent(together)]
        run = f"outputs = {step}.run({arguments}, ({norms}), usual)"
        return [*prelude, run, *choice, "del outputs"]

    def _divided(
        self,
        parts: list[Part],
        parameters: str,
        outputs: list[Node],
        known: dict[frozenset[Node], Callable[..., Any]],
        refused: dict[Node, Obstacle],
    ) -> Callable[..., Any] | None:
        """A function that runs a region's parts with networks around the `refused` nodes."""
        key = frozenset(refused)
        if key not in known and self._depth < _MOST_DIVISIONS:
            source, excluded = Source("d"), self._excluded | refused
            body = Body(source, self._finder, self._owner, excluded, self._depth + 1)
            body.write(parts, Node("output", Kind.OTHER, args=(outputs,)))
            known[key] = source.function(parameters, body.lines)
        return known.get(key)

    def _stock(self, nodes: list[Node], chain: list[Node]) -> list[str]:
        """The calls as the forward made them. All of `chain` share one variable."""
        result = chain[-1].name

        def spell(node: Node) -> str:
            return result if node in chain else node.name

        return [f"{result} = {self._source.render_call(node, spell)}" for node in nodes]

    def _single(self, node: Node) -> list[str]:
        lines = self._stock([node], [node])
        return [*lines, self._note(node, node)] if node.kind is Kind.OTHER_CONV else lines

    def _note(self, node: Node, result: Node) -> str:
        """That PyTorch ran this convolution, whose output is in `result`'s variable."""
        conv, name = node.detail, self._source.name
        site = self._sites[result] = stock_site(node, self._excluded, self._owner)
        tensors = self._source.render((conv.weight, node.source if conv.transposed else result))
        return f"{name(note_stock_convolution)}({name(site)}, *{tensors})"

    def _block(self, block: Block) -> list[str]:
        nodes, mid = block.nodes, _activation(block.mid)
        if self._excluded.get(block.conv) in slower.AS_A_BLOCK_TOO:  # Declining takes time.
            lines = self._stock(nodes, nodes)
            lines.insert(nodes.index(block.conv) + 1, self._note(block.conv, block.y))
            return lines
        add = None if block.residual is None else block.add
        # Without a sum, `mid` runs as `post`, whose backward pass repeats no convolution.
        last = Layer(post=mid)
        ends = last if add is None else Layer(mid=mid, post=_activation(block.post))
        whole = self._step(block, nodes, ends)
        self._sites[block.y] = whole.site
        if add is None:
            return [*self._try(block, whole), *indent(self._stock(nodes, nodes))]
        head, tail = nodes[: nodes.index(add)], nodes[nodes.index(add) :]
        branch = self._step(block, head, last)
        apart = [*self._try(block, branch), *indent(self._stock(head, nodes))]
        return [*self._try(block, whole), *indent([*apart, *self._stock(tail, nodes)])]

    def _try(self, block: Block, step: Step) -> list[str]:
        """Ends with the test for a step that declined."""
        source = self._source
        residual = source.render(block.residual if step.adds else None)
        arguments = f"{block.x.name}, {self._parameters(block)}, {residual}"
        call = f"{source.name(step)}.run({arguments}, usual)"
        return [f"{block.y.name} = {call}", f"if {block.y.name} is None:"]

    def _parameters(self, block: Block) -> str:
        """The weight, the bias and the norm."""
        source, conv, norm = self._source, block.conv.detail, block.norm
        spelled = "None" if norm is None else spell_norm(source, norm)
        return f"{conv.weight.name}, {source.render(conv.bias)}, {spelled}"

    def _step(self, block: Block, nodes: list[Node], ends: Layer) -> Step:
        """For `nodes`, which are the block's, or those before its sum."""
        conv = block.conv.detail.geometry
        left, right = map(sum, zip(conv.padding or (0, 0), block.extra_padding, strict=True))
        layer = Layer(conv.dilation, left, right, _activation(block.pre), ends.mid, ends.post)
        adds = block.residual is not None and block.add in nodes
        notes = tuple(block.notes)
        if block.add is not None and block.residual is not None and not adds:
            notes += (Obstacle(*_ODD_RESIDUAL, block.add.location),)
        steps = describe_block(layer, block.norm is not None, adds)
        site = Site(self._owner, block.conv.module, steps, notes, block.conv.location)
        return Step(
            site,
            layer,
            pads_same=conv.padding is None,
            adds=adds,
            adds_in_place=block.add is not None and block.add.in_place,
            keeps_x=_keeps_x(block),
            keeps_y=not layer.post.is_identity() and _keeps_y(nodes[-1]),
        )


def write_forward(source: Source, graph: Graph, blocks: list[Block], owner: int) -> Body:
    body = Body(source, RegionFinder(graph), owner, {})
    body.write(find_parts(graph, blocks), graph.output)
    return body


def spell_norm(source: Source, norm: Node) -> str:
    """An expression for the module, or for what stands for it."""
    if norm.detail is None:
        return source.render(norm.target)
    return f"{source.name(FunctionalNorm)}{source.render(norm.detail)}"


def _delete(nodes: list[Node]) -> list[str]:
    return [f"del {', '.join(sorted(node.name for node in nodes))}"] if nodes else []


def _parts_of(step: Region | Part) -> list[Part]:
    return [*step.prelude, *step.one_by_one()] if isinstance(step, Region) else [step]


def _results(part: Part) -> list[Node]:
    """The nodes that have a variable where no network runs."""
    return [part.result] if part.block else part.nodes


def _last_uses(parts: list[Part], result: Node) -> dict[Node, list[Node]]:
    """After each of the parts' results, the tensors whose memory can be given back."""
    needed_later, dead = set(result.inputs), {}
    for part in reversed(parts):
        for node in reversed(_results(part)):
            calls = part.nodes if part.block else [node]
            touched = {node, *(used for call in calls for used in call.inputs)} - set(calls[:-1])
            dead[node] = [used for used in touched - needed_later if used.kind is not Kind.INPUT]
            needed_later |= touched
    return dead


def _activation(node: Node | None) -> Activation:
    return IDENTITY if node is None else node.detail


def _saves_its_input(node: Node) -> bool:
    is_leaky = node.kind is Kind.ACTIVATION and node.detail != RELU and not node.in_place
    return is_leaky or node.kind is Kind.NORM


def _keeps_x(block: Block) -> Keep | None:
    first = block.nodes[0]
    if first.in_place or not may_change(block.x):
        return None
    if first is block.conv:
        return Keep.IF_COPIED
    return Keep.WITHOUT_GRADIENT if _saves_its_input(first) else Keep.ALWAYS


def _keeps_y(last: Node) -> bool:
    """Our backward pass reads y after an activation. Stock PyTorch's may let it change."""
    return (last.kind is not Kind.ACTIVATION or _saves_its_input(last)) and may_change(last)
