"""Writes the graph and its blocks as the body of one straight-line Python function."""

from atrous._fuse.graph import Graph, Kind, Node, Obstacle
from atrous._fuse.matching import Block, may_change
from atrous._fuse.source import Source
from atrous._fuse.steps import FunctionalNorm, Keep, Site, Step, note_stock_convolution
from atrous._layer import IDENTITY, RELU, Activation, Layer

_ODD_RESIDUAL = (
    "the residual is added by PyTorch",
    "Give it the shape, type and layout of the convolution's output.",
)


class Body:
    """`lines` use the guards' variables, and `usual`, which is `is_usual_context()`."""

    def __init__(self, source: Source, graph: Graph, blocks: list[Block], owner: int) -> None:
        self._source, self._owner = source, owner
        self.sites: list[Site] = []  # Of the convolutions, for a report before the first call.
        owners = {node: block for block in blocks for node in block.nodes}
        steps = [node for node in graph.nodes if node not in owners or node is owners[node].y]
        groups = [(step, owners.get(step)) for step in steps]
        self.lines: list[str] = []
        for (step, block), dead in zip(groups, _last_uses(graph, groups), strict=True):
            self.lines += self._block(block) if block else self._single(step)
            self.lines += [f"del {', '.join(dead)}"] if dead else []
        self.lines.append(f"return {source.render(graph.output.source)}")

    def _stock(self, nodes: list[Node], chain: list[Node]) -> list[str]:
        """The calls as the forward made them. All of `chain` share one variable."""
        result = chain[-1].name

        def spell(node: Node) -> str:
            return result if node in chain else node.name

        return [f"{result} = {self._source.render_call(node, spell)}" for node in nodes]

    def _single(self, node: Node) -> list[str]:
        lines = self._stock([node], [node])
        if node.kind is Kind.STOCK_CONV:
            conv, name = node.detail, self._source.name
            self.sites.append(Site(self._owner, node.module, "", (conv.obstacle,), node.location))
            counted = node.source if conv.transposed else node
            operands = self._source.render((conv.weight, counted))
            lines.append(f"{name(note_stock_convolution)}({name(self.sites[-1])}, *{operands})")
        return lines

    def _block(self, block: Block) -> list[str]:
        nodes = block.nodes
        if block.add is None or block.residual is None:
            whole = self._step(block, nodes, Layer(post=_activation(block.mid)))
            self.sites.append(whole.site)
            return [*self._try(block, whole), *indent(self._stock(nodes, nodes))]
        head, tail = nodes[: nodes.index(block.add)], nodes[nodes.index(block.add) :]
        ends = Layer(mid=_activation(block.mid), post=_activation(block.post))
        whole = self._step(block, nodes, ends)
        branch = self._step(block, head, Layer(post=_activation(block.mid)))
        self.sites.append(whole.site)
        apart = [*self._try(block, branch), *indent(self._stock(head, nodes))]
        return [*self._try(block, whole), *indent([*apart, *self._stock(tail, nodes)])]

    def _try(self, block: Block, step: Step) -> list[str]:
        """Ends with the test for a step that declined."""
        source, conv, norm = self._source, block.conv.detail, block.norm
        if norm is not None and norm.detail is not None:
            spelled = f"{source.name(FunctionalNorm)}{source.render(norm.detail)}"
        else:
            spelled = source.render(norm and norm.target)
        tensors = ", ".join(map(source.render, (block.x, conv.weight, conv.bias)))
        residual = source.render(block.residual if step.adds else None)
        call = f"{source.name(step)}.run({tensors}, {spelled}, {residual}, usual)"
        return [f"{block.y.name} = {call}", f"if {block.y.name} is None:"]

    def _step(self, block: Block, nodes: list[Node], ends: Layer) -> Step:
        """For `nodes`, which are the block's, or those before its sum."""
        conv = block.conv.detail
        left, right = map(sum, zip(conv.padding or (0, 0), block.extra_padding, strict=True))
        layer = Layer(conv.dilation, left, right, _activation(block.pre), ends.mid, ends.post)
        adds = block.residual is not None and block.add in nodes
        notes = tuple(block.notes)
        if block.add is not None and block.residual is not None and not adds:
            notes += (Obstacle(*_ODD_RESIDUAL, block.add.location),)
        steps = _describe(layer, block.norm is not None, adds)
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


def indent(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _last_uses(graph: Graph, groups: list[tuple[Node, Block | None]]) -> list[list[str]]:
    """For each step, the tensors whose memory can be given back after it."""
    needed_later, dead = set(graph.output.inputs), []
    for step, block in reversed(groups):
        calls = block.nodes if block else [step]
        touched = {step, *(used for call in calls for used in call.inputs)} - set(calls[:-1])
        dead.append(sorted(n.name for n in touched - needed_later if n.kind is not Kind.INPUT))
        needed_later |= touched
    return dead[::-1]


def _activation(node: Node | None) -> Activation:
    return IDENTITY if node is None else node.detail


def _saves_its_input(node: Node) -> bool:
    is_leaky = node.kind is Kind.ACTIVATION and node.detail != RELU and not node.in_place
    return is_leaky or node.kind is Kind.NORM


def _keeps_x(block: Block) -> Keep:
    first = block.nodes[0]
    if first.in_place or not may_change(block.x):
        return Keep.NEVER
    if first is block.conv:
        return Keep.IF_COPIED
    return Keep.WITHOUT_GRADIENT if _saves_its_input(first) else Keep.ALWAYS


def _keeps_y(last: Node) -> bool:
    """Our backward pass reads y after an activation. Stock PyTorch's may let it change."""
    return (last.kind is not Kind.ACTIVATION or _saves_its_input(last)) and may_change(last)


def _describe(layer: Layer, has_norm: bool, adds: bool) -> str:
    options = [f"dilation {layer.dilation}"] if layer.dilation != 1 else []
    if layer.pad_left != layer.pad_right:
        options.append(f"padding {layer.pad_left} and {layer.pad_right}")
    pre, mid, post = (None if a.is_identity() else a.name() for a in layer[3:])
    conv = f"conv({', '.join(options)})" if options else "conv"
    steps = ("norm" * has_norm, pre, conv, mid, "add" * adds, post)
    return ", ".join(filter(None, steps))
