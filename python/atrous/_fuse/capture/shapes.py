"""Works out the shapes of intermediate results from those that are known before the forward runs.

So a forward can branch on them, and asking for one doesn't force that result into memory. A size
that varies is an offset from another, which makes `x.shape[-1] - conv(x).shape[-1]` a plain number
at every length. Nothing is read, and so nothing is guarded, until the forward asks.
"""

import operator
from collections.abc import Callable, Generator
from typing import Any

from atrous._fuse.capture.axes import Fixed, Portion, axes_of
from atrous._fuse.capture.classify import ARITHMETIC, SAME_SHAPE, length_slice, listed
from atrous._fuse.capture.sizes import Length, Size, Sizes, size_in
from atrous._fuse.graph import CONVOLUTIONS, Kind, Node, nodes_in, piece_sizes

# A rule yields its questions, so that a deep model doesn't exhaust Python's stack.
Rule = Generator[tuple[Any, ...], Any, Any]

_ALIKE = {Kind.NORM, Kind.ACTIVATION, Kind.CONTIGUOUS}
_COPIES = {
    *("to", "type_as", "float", "half", "detach", "clone", "flip", "abs", "dropout", "_weight_norm")
}


class Shapes:
    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self._known: dict[tuple[Any, ...], Any] = {}

    def rank(self, tensor: Node) -> int | None:
        rank: int | None = self._answer(Shapes._rank, tensor)
        return rank

    def size(self, tensor: Node, index: int) -> Size:
        """`tensor.shape[index]`, which is read from the tensor itself if nothing else tells it."""
        rank = self.rank(tensor) if index >= 0 else None
        axis = index - rank if rank is not None and index < rank else index
        size: Size = self._answer(Shapes._size, tensor, axis, axis == -1)
        return size

    def count_pieces(self, pieces: Node) -> Size | None:
        """How many tensors a call of `chunk` or `split` gives."""
        call = pieces.call
        if call.name == "unpack":
            return int(call.options["count"])
        if any(nodes_in(call.options)) or type(call.options["dim"]) is not int:
            return None
        whole = self.size(pieces.source, call.options["dim"])
        return self._sizes.apply(lambda size: len(piece_sizes(call, size)), whole)

    def has_shape(self, tensor: Node, shape: tuple[Any, ...]) -> bool:
        """Whether it is sure to. One size may be -1."""
        if self.rank(tensor) != len(shape) or shape.count(-1) > 1:
            return False
        sizes = enumerate(map(size_in, shape))
        return all(size == -1 or size == self.size(tensor, axis) for axis, size in sizes)

    def relative_index(self, tensor: Node, index: Any) -> Any:
        """Turns the index of `y[..., : x.shape[-1]]` or `y[..., -x.shape[-1] :]` into a crop."""
        positions = length_slice(index)
        if positions is None:
            return index
        if positions.stop is None and (count := _negated(positions.start)) is not None:
            excess = self._excess(tensor, index, count)
            if excess is None or not self._sizes.holds(operator.gt, count, 0):
                return index
            return (*index[:-1], slice(max(excess, 0), None))
        stop = size_in(positions.stop)
        if not isinstance(stop, Length) or (excess := self._excess(tensor, index, stop)) is None:
            return index
        start = positions.start if type(positions.start) is int else 0
        # A negative stop counts from the end. Then the tensor is shorter than `excess`, so both
        # forms give nothing if the start is that far in.
        if stop.offset < 0 and start < excess and not self._sizes.is_not_negative(stop):
            return index
        return (*index[:-1], slice(positions.start, -excess if excess > 0 else None))

    def _excess(self, tensor: Node, index: Any, kept: Length) -> int | None:
        """How much longer the indexed axis is, if that is the same at every length."""
        # Where both indices are valid for a convolution's output, they mean the same axis.
        axes = (-1, 2) if _is_convolved(tensor) else (-1 if index[0] is ... else 2,)
        lengths = (self.size(tensor, axis) for axis in axes)
        related = (n for n in lengths if isinstance(n, Length) and n.origin is kept.origin)
        return next((length.offset - kept.offset for length in related), None)

    def _answer(self, rule: Callable[..., Rule], *args: Any) -> Any:
        waiting: list[tuple[tuple[Any, ...], Rule]] = []
        question = (rule, *args)
        while True:
            reply = self._known.get(question)
            if question not in self._known:
                waiting.append((question, question[0](self, *question[1:])))
            while waiting:
                try:
                    question = waiting[-1][1].send(reply)
                    break
                except StopIteration as end:
                    reply = self._known[waiting.pop()[0]] = end.value
            else:
                return reply

    def _rank(self, tensor: Node) -> Rule:
        if (rank := self._sizes.rank_of_input(tensor)) is not None:
            return rank
        if tensor.call.name in ARITHMETIC:
            ranks = []
            for operand in _operands(tensor):
                ranks.append((yield Shapes._rank, operand))
            return None if None in ranks else max(ranks, default=None)
        if _keeps_the_shape(tensor) or tensor.kind in (*CONVOLUTIONS, Kind.PAD, Kind.TRIM):
            return (yield Shapes._rank, tensor.source)
        found = yield from self._axes(tensor)
        return None if found is None else len(found[1])

    def _axes(self, tensor: Node) -> Rule:
        """The tensor that it is made from, and where each of its axes comes from."""
        if (rule := axes_of(tensor)) is None:
            return None
        source, arrange = rule
        rank = yield Shapes._rank, source
        axes = None if rank is None else arrange(list(range(-rank, 0)))
        return None if axes is None else (source, axes)

    def _size(self, tensor: Node, axis: int, is_last: bool) -> Rule:
        """`axis` counts from the end where the rank is known. `is_last`: it is the last axis."""
        size = yield from self._derive(tensor, axis, is_last)
        return self._sizes.read(tensor, axis) if size is None else size

    def _derive(self, tensor: Node, axis: int, is_last: bool) -> Rule:
        if _keeps_the_shape(tensor):
            return (yield Shapes._size, tensor.source, axis, is_last)
        if tensor.call.name in ARITHMETIC:
            return (yield from self._broadcast(_operands(tensor), axis, is_last))
        if tensor.kind in CONVOLUTIONS:
            return (yield from self._convolve(tensor, axis))
        if (sides := _sides(tensor)) is not None:
            if not is_last and axis >= 0:
                return None
            size = yield Shapes._size, tensor.source, axis, is_last
            return self._sizes.add(size, *sides) if is_last else size
        if axis >= 0:
            return None
        if tensor.call.name == "linear" and axis == -1:
            weight = tensor.call.options["weight"]
            is_matrix = isinstance(weight, Node) and (yield Shapes._rank, weight) == 2
            return (yield from self._operand_size(weight, -2, False)) if is_matrix else None
        if tensor.kind is Kind.TRIM:
            return (yield from self._trim(tensor, axis))
        found = yield from self._axes(tensor)
        origin = found[1][axis] if found is not None and -axis <= len(found[1]) else None
        if type(origin) is int:
            return (yield Shapes._size, found[0], origin, origin == -1)
        if isinstance(origin, Portion):
            whole = yield Shapes._size, found[0], origin.axis, origin.axis == -1
            is_known = self._sizes.can_evaluate(whole)
            return self._sizes.apply(origin.size, whole) if is_known else None
        return origin.size if isinstance(origin, Fixed) else None

    def _trim(self, tensor: Node, axis: int) -> Rule:
        if (yield Shapes._rank, tensor.source) != 3:
            return None
        size = yield Shapes._size, tensor.source, axis, axis == -1
        if axis != -1 or not any(tensor.detail):
            return size
        left = self._sizes.add(size, -sum(tensor.detail))
        return left if self._sizes.is_not_negative(left) else None

    def _operand_size(self, operand: Node, axis: int, is_last: bool) -> Rule:
        """A parameter's size is a plain number, and an axis that the operand lacks counts as 1."""
        rank = yield Shapes._rank, operand
        if rank is not None and -axis > rank:
            return 1
        size = yield Shapes._size, operand, axis, is_last
        return self._sizes.fix_if_state(size)

    def _broadcast(self, operands: list[Node], axis: int, is_last: bool) -> Rule:
        sizes, ranks = [], []
        for operand in operands:
            ranks.append((yield Shapes._rank, operand))
            sizes.append((yield from self._operand_size(operand, axis, is_last)))
        if len(set(sizes)) == 1:
            return sizes[0]
        if None in ranks or axis >= 0 or len(sizes) != 2:
            return None
        for size, other in (sizes, sizes[::-1]):
            if other == 1 or (type(size) is int and size != 1):
                return size
        return sizes[0] if self._sizes.are_equal(*sizes) else None

    def _convolve(self, tensor: Node, axis: int) -> Rule:
        found, sizes, weight = tensor.detail.geometry, self._sizes, tensor.detail.weight
        if axis == -3:
            return (yield Shapes._size, tensor.source, axis, False)
        if found is None or axis not in (-2, -1, 2):
            return None
        if axis != -2 and found.padding is None:
            return (yield Shapes._size, tensor.source, axis, True)
        of_weight = -1 if axis != -2 else -2 if found.transposed else -3
        count = sizes.fix_if_state((yield Shapes._size, weight, of_weight, of_weight == -1))
        if axis == -2:
            return sizes.apply(operator.mul, count, found.groups if found.transposed else 1)
        if type(count) is not int:
            return None
        length = yield Shapes._size, tensor.source, axis, True
        growth = sum(found.padding) - found.dilation * (count - 1)
        if found.transposed:
            spread = sizes.apply(operator.mul, length, found.stride)
            return sizes.add(spread, 1 - found.stride - growth)
        steps = sizes.apply(operator.floordiv, sizes.add(length, growth - 1), found.stride)
        return sizes.add(steps, 1)


def _operands(node: Node) -> list[Node]:
    values = (node.source, node.call.options.get("other"))
    return [value for value in values if isinstance(value, Node) and value.kind is not Kind.SIZE]


def _negated(value: Any) -> Length | None:
    is_negation = isinstance(value, Node) and value.target is operator.neg
    size = size_in(value.source) if is_negation else None
    return size if isinstance(size, Length) else None


def _keeps_the_shape(node: Node) -> bool:
    is_whole = node.kind is Kind.TRIM and not any(node.detail)
    is_alike = node.kind in _ALIKE or node.call.name in SAME_SHAPE or node.call.name in _COPIES
    return (is_alike or is_whole) and bool(node.args) and isinstance(node.source, Node)


def _sides(node: Node) -> list[Size] | None:
    """What a padding of the last axis adds."""
    is_pad = node.kind is Kind.STEP and node.call.name == "pad"
    given = node.detail if node.kind is Kind.PAD else is_pad and node.call.options["pad"]
    sides = [size_in(side) for side in listed((given,))]
    known = [side for side in sides if side is not None]
    return known if len(sides) == len(known) == 2 else None


def _is_convolved(node: Node) -> bool:
    while _keeps_the_shape(node):
        node = node.source
    return node.kind in CONVOLUTIONS
