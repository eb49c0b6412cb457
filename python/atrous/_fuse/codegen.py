"""Writes the graph and its blocks as the body of one straight-line Python function."""

from atrous._fuse.graph import Graph, Kind, Node, Obstacle
from atrous._fuse.matching import Block, may_change
from atrous._fuse.networks import Add, Convolve, Crop, NetworkStep, Output
from atrous._fuse.regions import Part, Region, find_regions, operands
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
        steps = find_regions(graph, blocks)
        parts = [part for step in steps for part in _parts_of(step)]
        self._dead = dict(zip((node for node, _ in parts), _last_uses(graph, parts), strict=True))
        self._whole: dict[Node, Step] = {}  # By the block's result.
        self.lines: list[str] = []
        for step in steps:
            self.lines += self._region(step) if isinstance(step, Region) else self._parts([step])
        self.lines.append(f"return {source.render(graph.output.source)}")

    def _parts(self, parts: list[Part]) -> list[str]:
        lines = []
        for node, block in parts:
            lines += self._block(block) if block else self._single(node)
            lines += _delete(self._dead[node])
        return lines

    def _region(self, region: Region) -> list[str]:
        source, (outputs, views) = self._source, region.escaping()
        prelude = self._parts([(node, None) for node in region.prelude])
        apart = self._parts(region.parts)
        step = source.name(_network_step(region, outputs, self._whole))
        layers = "".join(f"({self._parameters(block)}), " for block in region.blocks)
        run = f"{step}.run({source.render(tuple(region.inputs))}, ({layers}), usual)"
        defined = {*outputs, *views}
        dead = [n for node, _ in region.parts for n in self._dead[node]]
        together = [
            f"{source.render(outputs)} = outputs",
            *(line for view in views for line in self._stock([view], [view])),
            *_delete([n for n in dead if n in defined or n not in region.nodes]),
        ]
        choice = ["if outputs is None:", *indent(apart), "else:", *indent(together)]
        return [*prelude, f"outputs = {run}", *choice, "del outputs"]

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
            tensors = self._source.render((conv.weight, counted))
            lines.append(f"{name(note_stock_convolution)}({name(self.sites[-1])}, *{tensors})")
        return lines

    def _block(self, block: Block) -> list[str]:
        nodes, mid = block.nodes, _activation(block.mid)
        add = None if block.residual is None else block.add
        # Without a sum, `mid` runs as `post`, whose backward pass repeats no convolution.
        last = Layer(post=mid)
        ends = last if add is None else Layer(mid=mid, post=_activation(block.post))
        whole = self._whole[block.y] = self._step(block, nodes, ends)
        self.sites.append(whole.site)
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
        if norm is not None and norm.detail is not None:
            spelled = f"{source.name(FunctionalNorm)}{source.render(norm.detail)}"
        else:
            spelled = source.render(norm and norm.target)
        return f"{conv.weight.name}, {source.render(conv.bias)}, {spelled}"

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


def _delete(nodes: list[Node]) -> list[str]:
    return [f"del {', '.join(sorted(node.name for node in nodes))}"] if nodes else []


def _parts_of(step: Region | Part) -> list[Part]:
    if isinstance(step, Region):
        return [*((node, None) for node in step.prelude), *step.parts]
    return [step]


def _last_uses(graph: Graph, parts: list[Part]) -> list[list[Node]]:
    """For each part, the tensors whose memory can be given back after it."""
    needed_later, dead = set(graph.output.inputs), []
    for node, block in reversed(parts):
        calls = block.nodes if block else [node]
        touched = {node, *(used for call in calls for used in call.inputs)} - set(calls[:-1])
        dead.append([used for used in touched - needed_later if used.kind is not Kind.INPUT])
        needed_later |= touched
    return dead[::-1]


def _network_step(region: Region, outputs: list[Node], steps: dict[Node, Step]) -> NetworkStep:
    numbers = {node: number for number, node in enumerate(region.inputs)}
    first = len(numbers)
    operations: list[Convolve | Add | Crop] = []
    for node, block in region.parts:
        x, *second = (numbers[tensor] for tensor in operands((node, block)))
        if block is not None:
            operations.append(Convolve(steps[node], x, second[0] if second else None))
        elif node.kind is Kind.ADD:
            operations.append(Add(x, *second))
        else:
            operations.append(Crop(x, *(node.detail if node.kind is Kind.TRIM else (0, 0))))
        numbers[node] = first + len(operations) - 1
    return NetworkStep(operations, [Output(numbers[y], _margins(y)) for y in outputs])


def _margins(y: Node) -> tuple[int, int]:
    is_only_trimmed = len(y.users) == 1 and y.users[0].kind is Kind.TRIM
    return y.users[0].detail if is_only_trimmed else (0, 0)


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


def _describe(layer: Layer, has_norm: bool, adds: bool) -> str:
    options = [f"dilation {layer.dilation}"] if layer.dilation != 1 else []
    if layer.pad_left != layer.pad_right:
        options.append(f"padding {layer.pad_left} and {layer.pad_right}")
    pre, mid, post = (None if a.is_identity() else a.name() for a in layer[3:])
    conv = f"conv({', '.join(options)})" if options else "conv"
    steps = ("norm" * has_norm, pre, conv, mid, "add" * adds, post)
    return ", ".join(filter(None, steps))
