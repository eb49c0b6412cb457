"""Finds the calls around each convolution that one block can stand for."""

from dataclasses import dataclass, field

from atrous._fuse.graph import CONVOLUTIONS, MAKE_A_TENSOR, Graph, Kind, Node, Obstacle

VIEWS = {Kind.TRIM, Kind.CONTIGUOUS}
_MAY_SHARE_MEMORY = {*VIEWS, Kind.VIEW, Kind.PURE}
_BEFORE = {Kind.NORM, Kind.ACTIVATION, Kind.PAD}

_SHARED_INPUT = "the step before it is also used elsewhere", "Give each user a step of its own."
_SHARED_OUTPUT = "its output is used more than once", "Use only the sum."
_OVERWRITES = (
    "a step next to it overwrites a tensor that is used elsewhere",
    "Write that step out of place, such as `x = x + y`.",
)
_INTERRUPTED = "a step in between might change its operands", "Move that step out of the block."
_UNKNOWN_STEP = (
    "Outside a network, only BatchNorm, zero padding, ReLU or leaky ReLU and one add join "
    "a convolution."
)


@dataclass
class Block:
    """`post(mid(trim(conv(pad(pre(norm(x)))))) + residual)`, where any but `conv` may be absent."""

    conv: Node
    nodes: list[Node]  # In the order that they run.
    norm: Node | None = None
    pre: Node | None = None
    mid: Node | None = None
    add: Node | None = None
    post: Node | None = None
    residual: Node | None = None
    # Zeros to add to the convolution's own padding, or to take from it.
    extra_padding: list[int] = field(default_factory=lambda: [0, 0])
    # What stopped the block from growing, for the report.
    notes: list[Obstacle] = field(default_factory=list)

    @property
    def x(self) -> Node:
        return self.nodes[0].source

    @property
    def y(self) -> Node:
        return self.nodes[-1]


def is_scratch(node: Node) -> bool:
    """Whether only its one user can tell that the tensor exists."""
    return len(node.users) == 1 and _has_own_memory(node)


def _has_own_memory(node: Node) -> bool:
    if node.in_place or node.kind in VIEWS:
        return isinstance(node.source, Node) and is_scratch(node.source)
    return node.kind in MAKE_A_TENSOR


def may_change(node: Node) -> bool:
    """Whether the forward or its caller might write to the tensor after it is made."""
    return not _has_own_memory(node) or any(_may_write(user, node) for user in node.users)


def _may_write(user: Node, tensor: Node) -> bool:
    if user.kind in _MAY_SHARE_MEMORY:
        return any(_may_write(later, user) for later in user.users)
    return user.kind is Kind.OTHER or (user.in_place and user.source is tensor)


def later_writers(tensor: Node) -> set[Node]:
    """The in-place steps on any view of the tensor's memory, but for those that made the tensor."""
    makers = [tensor]
    while _is_alias(makers[-1]):
        makers.append(makers[-1].source)
    aliases = [makers[-1]]
    for alias in aliases:
        aliases += {user for user in alias.users if _is_alias(user) and user.source is alias}
    return {alias for alias in aliases if alias.in_place}.difference(makers)


def _is_alias(node: Node) -> bool:
    may_be = node.in_place or node.kind in _MAY_SHARE_MEMORY
    return may_be and bool(node.args) and isinstance(node.source, Node)


def _layout_is_hidden(view: Node) -> bool:
    """Whether a contiguous tensor can stand for `view`, which `.contiguous()` would copy."""

    def hides(user: Node) -> bool:
        if user.kind is Kind.CONTIGUOUS:
            return is_scratch(view)
        if user.kind is Kind.TRIM or (user.in_place and user.source is view):
            return _layout_is_hidden(user)
        return user.kind in MAKE_A_TENSOR or user.kind is Kind.SIZE

    return all(map(hides, view.users))


def find_blocks(graph: Graph) -> list[Block]:
    matcher = _Matcher(graph)
    blocks = [Block(node, [node]) for node in graph.nodes if node.kind is Kind.CONV]
    # An activation between two convolutions goes to the second, which then needn't store it.
    for block in blocks:
        matcher.grow_backwards(block)
    for block in reversed(blocks):
        matcher.grow_forwards(block)
    fused = {node for block in blocks for node in block.nodes}
    for block in blocks:
        if block.x.kind in _BEFORE and len(block.x.users) > 1 and block.x not in fused:
            block.notes.append(Obstacle(*_SHARED_INPUT, block.x.location))
        if not block.notes:
            block.notes += _neighbours_left_out(block, fused)
    return blocks


def _neighbours_left_out(block: Block, fused: set[Node]) -> list[Obstacle]:
    """The steps that only feed the block, or are all that it feeds, in a pass of their own."""
    users = block.y.users
    neighbours = [block.x] * (len(block.x.users) == 1) + users * (len(users) == 1)
    return left_out([node for node in neighbours if node not in fused], _UNKNOWN_STEP)


def left_out(nodes: list[Node], advice: str) -> list[Obstacle]:
    return [
        Obstacle(f"{node.label} runs separately, in PyTorch", advice, node.location)
        for node in nodes
        if node.label not in ("", "getitem") and node.kind not in (*CONVOLUTIONS, *VIEWS)
    ]


class _Matcher:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._position = {node: i for i, node in enumerate(graph.nodes)}
        self._taken: set[Node] = set()

    def grow_backwards(self, block: Block) -> None:
        while block.norm is None:
            node = block.x
            is_pre = node.kind is Kind.ACTIVATION and block.pre is None
            if not (is_pre or node.kind in (Kind.NORM, Kind.PAD)) or len(node.users) != 1:
                return
            if not self._take(block, node, [node, *block.nodes]):
                return
            if node.kind is Kind.NORM:
                block.norm = node
            elif is_pre:
                block.pre = node
            else:
                self._pad(block, node.detail)

    def grow_forwards(self, block: Block) -> None:
        while block.post is None:
            last = block.y
            if len(last.users) != 1:
                kinds = {Kind.CONV if user in self._taken else user.kind for user in last.users}
                if block.add is None and Kind.ADD in kinds and Kind.CONV not in kinds:
                    block.notes.append(Obstacle(*_SHARED_OUTPUT, last.location))
                return
            node = last.users[0]
            if not self._can_follow(block, node):
                return
            if not self._take(block, node, [*block.nodes, node]):
                return
            if node.kind is Kind.TRIM:
                self._pad(block, [-count for count in node.detail])
            elif node.kind is Kind.ACTIVATION and block.add is None:
                block.mid = node
            elif node.kind is Kind.ACTIVATION:
                block.post = node
            elif node.kind is Kind.ADD and (other := _other_term(node, last)) is not None:
                block.add, block.residual = node, other

    def _can_follow(self, block: Block, node: Node) -> bool:
        if node.kind is Kind.ACTIVATION:
            return block.add is not None or block.mid is None
        if block.add is not None:
            return False
        if node.kind is Kind.ADD:
            # A running sum often starts from the number 0.
            terms = node.args
            return len(terms) == 2 and all(
                isinstance(term, Node) or (type(term) is int and term == 0) for term in terms
            )
        if node.kind is Kind.TRIM and (padding := block.conv.detail.geometry.padding) is not None:
            fits = all(padding[i] + block.extra_padding[i] >= node.detail[i] for i in (0, 1))
            return fits and _layout_is_hidden(node)
        return node.kind is Kind.CONTIGUOUS

    @staticmethod
    def _pad(block: Block, counts: list[int]) -> None:
        block.extra_padding = [a + b for a, b in zip(block.extra_padding, counts, strict=True)]

    def _take(self, block: Block, node: Node, nodes: list[Node]) -> bool:
        """Adds `node` to the block, if running all of `nodes` at the last one's place is safe."""
        if node in self._taken:
            return False
        if node.in_place and not _overwrites_only(node, nodes):
            block.notes.append(Obstacle(*_OVERWRITES, node.location))
            return False
        span = self._graph.nodes[self._position[nodes[0]] : self._position[nodes[-1]]]
        has_norm = nodes[0].kind is Kind.NORM
        for other in span:
            if other not in nodes and not self._can_pass(other, has_norm):
                block.notes.append(Obstacle(*_INTERRUPTED, other.location))
                return False
        self._taken.add(node)
        block.nodes = nodes
        return True

    def _can_pass(self, node: Node, has_norm: bool) -> bool:
        if node.kind in (Kind.SIZE, Kind.WEIGHT):
            return True
        # A norm updates its statistics, so it keeps its order with whatever else touches some.
        if has_norm and (node.kind is Kind.NORM or self._graph.reads_statistics):
            return False
        if node.in_place:
            return isinstance(node.source, Node) and is_scratch(node.source)
        return node.kind is not Kind.OTHER


def _overwrites_only(node: Node, nodes: list[Node]) -> bool:
    """Whether skipping the write of an in-place call goes unnoticed."""
    if not isinstance(node.source, Node) or not is_scratch(node.source):
        return False
    return node.kind is not Kind.ADD or node.source in nodes


def _other_term(add: Node, term: Node) -> Node | None:
    return next((arg for arg in add.args if isinstance(arg, Node) and arg is not term), None)
