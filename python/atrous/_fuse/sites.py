"""Says what runs with each convolution, and what was left to PyTorch, for `explain`."""

from atrous._fuse import convolutions
from atrous._fuse.graph import Geometry, Kind, Node, Obstacle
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
    notes = [
        note._replace(
            reason=f"{note.reason}: {excluded[node].reason}", advice=excluded[node].advice
        )
        if node in excluded
        else note
        for node in strangers
        for note in left_out([node], _NO_NETWORK_STEP)
    ]
    main = next(part for part in parts if part.convolves)
    conv = main.block.conv if main.block else main.result
    text = ", ".join(_NAMES.get(step, step) for step in steps if step)
    return Site(owner, conv.module, text, tuple(notes), conv.location)
