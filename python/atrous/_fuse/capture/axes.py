"""Says where each axis of a call's result comes from, for the calls that rearrange or resize."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from atrous._fuse.capture.classify import listed
from atrous._fuse.capture.sizes import Size, is_a_size, size_in
from atrous._fuse.graph import Call, Node, nodes_in, piece_sizes, stacked_terms


class Fixed(NamedTuple):
    size: Size


class Portion(NamedTuple):
    """Some of the source's axis."""

    axis: int
    size: Callable[[int], int]  # From the size of all of it.


# The source's axis, counted from the end, or a size of its own, or None if it isn't known.
Axis = int | Fixed | Portion | None
# From the source's axes to the result's. It gives None for arguments that it doesn't know.
Arrange = Callable[[list[Any]], list[Axis] | None]

# The details of layers that are recorded whole, and change only the last axis.
RESIZES = Call("resize", {})
RECURRENT = Call("recurrent", {})  # The first of its results does.


def axes_of(node: Node) -> tuple[Node, Arrange] | None:
    """The tensor that `node` is made from, and how."""
    name, options = node.call
    if not node.args:
        return None
    source, rest = node.source, listed(node.args[1:])
    if name == "piece" or (name == "getitem" and options.get("index") == 0):
        return _of_an_item(source, options["index"])
    if name == "cat" and isinstance(source, list | tuple) and source and type(source[0]) is Node:
        # An empty tensor of one axis can be joined with any other.
        axis = (*rest, node.kwargs.get("dim", 0))[0]
        return source[0], lambda axes: _replace(axes, (axis,), None) if len(axes) > 1 else None
    if (terms := stacked_terms(node)) and type(terms[0]) is Node:
        return terms[0], lambda axes: axes
    rules: dict[str, Arrange] = {
        **dict.fromkeys(("resize", "linear"), lambda axes: [*axes[:-1], None]),
        "pad": lambda axes: _pad(axes, options["pad"]),
        "transpose": lambda axes: _swap(axes, options["dim0"], options["dim1"]),
        "permute": lambda axes: [axes[i] for i in rest] if _are_integers(*rest) else None,
        "unsqueeze": lambda axes: _unsqueeze(axes, options["dim"]),
        "getitem": lambda axes: _index(axes, options["index"]),
        "channels": lambda axes: _index(axes, (slice(None), options["picked"])),
        "glu": lambda axes: _portion(axes, options["dim"], lambda n: n // 2),
        **dict.fromkeys(("mean", "var"), lambda axes: _reduce(axes, options)),
        **dict.fromkeys(("view", "reshape"), lambda axes: _resize(rest, [None] * len(rest))),
        "expand": lambda axes: _resize(rest, [None] * (len(rest) - len(axes)) + axes),
    }
    is_bound = bool(options) or name == "resize" or not node.kwargs
    return (source, rules[name]) if name in rules and is_bound and type(source) is Node else None


def _of_an_item(items: Any, index: int) -> tuple[Node, Arrange] | None:
    while isinstance(items, Node) and items.call.name == "unpack":
        items = items.source
    name, options = items.call if isinstance(items, Node) else ("", {})
    if name in ("chunk", "split") and options:
        sizes = functools.partial(piece_sizes, items.call)
        is_known = not any(nodes_in(options))
        arrange = functools.partial(_portion, index=options["dim"], size=lambda n: sizes(n)[index])
        return (items.source, arrange) if is_known else None
    return (items.source, lambda axes: [*axes[:-1], None]) if name == RECURRENT.name else None


def _are_integers(*values: Any) -> bool:
    return all(type(value) is int for value in values)


def _replace(axes: list[Any], indices: tuple[Any, ...], axis: Axis) -> list[Axis] | None:
    if not _are_integers(*indices):
        return None
    for index in indices:
        axes[index] = axis
    return axes


def _portion(axes: list[Any], index: Any, size: Callable[[int], int]) -> list[Axis] | None:
    return _replace(axes, (index,), Portion(axes[index], size)) if _are_integers(index) else None


def _pad(axes: list[Any], sides: Any) -> list[Axis] | None:
    if not isinstance(sides, tuple | list):
        return None
    pairs = enumerate(zip(sides[::2], sides[1::2], strict=True), 1)
    return _replace(axes, tuple(-index for index, pair in pairs if pair != (0, 0)), None)


def _swap(axes: list[Any], first: Any, second: Any) -> list[Axis] | None:
    if not _are_integers(first, second):
        return None
    axes[first], axes[second] = axes[second], axes[first]
    return axes


def _unsqueeze(axes: list[Any], index: Any) -> list[Axis] | None:
    if not _are_integers(index):
        return None
    axes.insert(index % (len(axes) + 1), Fixed(1))
    return axes


def _reduce(axes: list[Any], options: dict[str, Any]) -> list[Axis] | None:
    indices = listed((options["dim"],))
    return _replace(axes, indices, Fixed(1)) if indices and options["keepdim"] is True else None


def _resize(sizes: tuple[Any, ...], unless_given: list[Any]) -> list[Axis] | None:
    known = [size_in(size) for size in sizes]
    if not sizes or len(sizes) != len(unless_given) or (len(sizes) == 1 and known[0] is None):
        return None
    return [
        default if size == -1 else Fixed(size) if size is not None and is_a_size(size) else None
        for size, default in zip(known, unless_given, strict=True)
    ]


def _index(axes: list[Any], index: Any) -> list[Axis] | None:
    items = list(index) if type(index) is tuple else [index]
    if not all(item is None or item is ... or type(item) is slice for item in items):
        return None
    skipped = [slice(None)] * (len(axes) - sum(type(item) is slice for item in items))
    gap = items.index(...) if ... in items else len(items)
    items[gap : gap + 1] = skipped
    remaining = iter(axes)
    sources = [None if item is None else next(remaining, None) for item in items]
    return [_sliced(source, item) for item, source in zip(items, sources, strict=True)]


def _sliced(axis: int | None, item: slice | None) -> Axis:
    if item is None or item == slice(None):
        return Fixed(1) if item is None else axis
    if axis is None or any(nodes_in(item)):
        return None
    return Portion(axis, lambda n: len(range(n)[item]))
