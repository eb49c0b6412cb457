"""Says what runs with each convolution, and what was left to PyTorch, for `explain`."""

from atrous._fuse import convolutions
from atrous._fuse.graph import CONVOLUTIONS, Geometry, Kind, Node, Obstacle
from atrous._fuse.matching import left_out
from atrous._fuse.regions import Part, Region
from atrous._fuse.steps import Site
from atrous._layer import Layer

_NO_NETWORK_STEP = "docs/fuse.md lists the steps that a network takes."
_NAMES = {"spelled_norm": "norm", "total": "sum"}


def describe_block(layer: Layer, has_norm: bool, adds: bool) -> str:
    geometry = Geometry(1, layer.dilation, None, 1, False)
    conv = convolutions.describe(geometry, (layer.pad_left, layer.pad_right))
    pre, mid, post = (None if a.is_identity() else a.name() for a in layer[3:])
    return ", ".join(filter(None, ("norm" * has_norm, pre, conv, mid, "add" * adds, post)))


def network_sites(
    region: Region, of_blocks: dict[Node, Site], excluded: dict[Node, Obstacle], owner: int
) -> list[Site]:
    """One for each convolution. A step goes with the next if it only feeds that, else the last."""
    feeders: set[Node] = set()
    for part in reversed(region.parts):
        is_unary = len(part.operations[0].operands) == 1 or part.operations[0].name == "snake"
        if part.convolves or (is_unary and feeders.issuperset(part.result.users)):
            feeders.update(part.nodes)
    groups: list[list[Part]] = [[]]
    for part in region.parts:
        if part.result in feeders and any(earlier.convolves for earlier in groups[-1]):
            groups.append([])
        groups[-1].append(part)
    if not any(part.convolves for part in groups[-1]):
        groups[-2:] = [groups[-2] + groups[-1]]
    return [_site(group, region, of_blocks, excluded, owner) for group in groups]


def stock_site(conv: Node, excluded: dict[Node, Obstacle], owner: int) -> Site:
    """Of a convolution that neither a block nor a network takes."""
    why = excluded.get(conv) or convolutions.outside_a_network(conv.detail.geometry)
    for later in _refused_after_a_view(conv, excluded):
        why = later._replace(reason=f"{why.reason}; {later.reason}")
    return Site(owner, conv.module, "", (why,), conv.location)


def _refused_after_a_view(y: Node, excluded: dict[Node, Obstacle]) -> list[Obstacle]:
    """A transpose stays out of a network with the steps after it, so those have the reason."""
    if len(y.users) != 1 or (node := y.users[0]).kind is not Kind.VIEW:
        return []
    while node not in excluded and len(node.users) == 1 and node.kind not in CONVOLUTIONS:
        node = node.users[0]
    return _notes_on(node, excluded) if node in excluded else []


def _notes_on(node: Node, excluded: dict[Node, Obstacle]) -> list[Obstacle]:
    notes = left_out([node], _NO_NETWORK_STEP)
    if (why := excluded.get(node)) is None:
        return notes
    return [n._replace(reason=f"{n.reason}: {why.reason}", advice=why.advice) for n in notes]


def _site(
    parts: list[Part],
    region: Region,
    of_blocks: dict[Node, Site],
    excluded: dict[Node, Obstacle],
    owner: int,
) -> Site:
    steps = [of_blocks[p.result].steps if p.block else p.operations[0].describe() for p in parts]
    neighbours = [x for part in parts for x in part.operands if len(x.users) == 1]
    neighbours += [part.result.users[0] for part in parts if len(part.result.users) == 1]
    strangers = [n for n in neighbours if n not in region.nodes and n.kind is not Kind.VIEW]
    notes = [note for node in strangers for note in _notes_on(node, excluded)]
    for part in parts:
        notes += _refused_after_a_view(part.result, excluded)
    main = next(part for part in parts if part.convolves)
    conv = main.block.conv if main.block else main.result
    text = ", ".join(_NAMES.get(step, step) for step in steps if step)
    return Site(owner, conv.module, text, tuple(dict.fromkeys(notes)), conv.location)
