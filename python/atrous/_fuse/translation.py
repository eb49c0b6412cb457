"""Builds a network's graph from a stretch of a forward, one operation at a time.

It fuses nothing: the network does that. What it checks is that each operation, on the real
operands, means what the graph's node means, and has the type and layout that the network gives.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from atrous import _layer, _network
from atrous._fuse import convolutions
from atrous._fuse.graph import Geometry, Node, Obstacle, piece_sizes
from atrous._fuse.operations import Operation
from atrous._fuse.signals import ONE_POSITION, Extent, Layout, Lengths, Precision, Signal
from atrous._fuse.stretch import Operand, Stretch
from atrous._layer import IDENTITY, Activation, Layer
from atrous._network import Norm

_SHAPES = (
    "A network takes (batch, channel, position) tensors of one floating type. One operand of a "
    "sum or product may be a mask, or have one value for each channel."
)
_AXES = "A network takes this step over the channels of a (batch, channel, position) tensor."
_AUTOCAST = Obstacle("autocast keeps it in float32", "Convert the model and its input instead.")
_LAYOUT = Obstacle("its result has the layout of an unusual operand", "Make that contiguous.")
_TRANSPOSES = Obstacle("PyTorch is faster with a transposed operand", "Make that contiguous.")
_TF32 = Obstacle(
    "it would not use TF32 where the convolutions do, or the other way round",
    "Set torch.backends.cuda.matmul.allow_tf32 like torch.backends.cudnn.allow_tf32.",
)
_TRAINS = Obstacle("it uses batch statistics", "Call eval() on the model.")

Transform = Callable[[Tensor], Tensor]


class NormSettings(NamedTuple):
    norm: Norm
    statistics: int


class Setting(NamedTuple):
    """What one call tells of a stretch's operands."""

    signals: Sequence[Operand]
    # The stretch's parameters, and then each norm's gamma, beta, mean and variance.
    values: Sequence[Any]
    sizes: Sequence[Any]
    norms: Sequence[NormSettings]
    dtype: torch.dtype  # The network's.
    device: torch.device
    is_autocast: bool = False
    takes_linear_layers: bool = True
    is_frozen: bool = False  # Layouts don't matter, and parameters are prepared only once.


class Refusal(Exception):
    """Its arguments are an `Obstacle`'s."""


class Translation:
    """The method of an operation's name takes its operands and options, and gives its result."""

    def __init__(self, stretch: Stretch, setting: Setting) -> None:
        self.graph, self.lengths = _network.Graph(), Lengths(len(stretch.signals))
        self.inputs: list[int] = []  # The signal that each of the graph's inputs is.
        self.picks: list[tuple[int, Transform | None]] = []  # Its parameters, among the values.
        self.layers: list[tuple[Extent, int]] = []  # Multiply-adds: positions, and of each.
        self.convolution_of_layer: list[int] = []  # A linear layer goes with the one before.
        self.refused: dict[Node, Obstacle] = {}
        self.results: dict[Node, Any] = {}
        # A backward pass may read these where stock PyTorch's reads a copy or another result.
        self.read_in_place_of_others: set[int] = set()
        self._stretch, self._setting = stretch, setting
        self._places = {node: place for place, node in enumerate(stretch.parameters)}
        self._copied_for_one_use: set[int] = set()
        self._norms = itertools.count()
        self._node = Node("", stretch.operations[0].node.kind)

    def run(self) -> None:
        """Stops at an operation whose result it can't tell. Other refusals are only listed."""
        for operation in self._stretch.operations:
            self._node = operation.node
            try:
                self.results[operation.node] = self._translate(operation)
            except Refusal as refusal:
                self.refused[operation.node] = Obstacle(*refusal.args)
                return
            self._note_stand_ins(operation)
        for node in self._stretch.outputs:
            self._node = node
            self._check_output(self.results[node])

    def output_numbers(self, signals: list[Signal]) -> list[int]:
        """Outputs share no memory with inputs or each other, even if they differ only by + 0."""
        taken = {self.results[self._stretch.signals[index]].number for index in self.inputs}
        numbers = []
        for x in signals:
            numbers.append(self.graph.scale(x.number, 1) if x.number in taken else x.number)
            taken.add(x.number)
        return numbers

    def add_input(self, node: Node, is_transposed: bool = False) -> Signal:
        index, setting = self._stretch.signals.index(node), self._setting
        dtype, device, has_batch, channels, same_length_as, has_rows = setting.signals[index]
        is_wider = setting.is_autocast and dtype is torch.float32
        is_mask = not (dtype.is_floating_point or dtype.is_complex)
        has_our_type = dtype is setting.dtype or is_wider or is_mask
        if has_batch is None or device != setting.device or not has_our_type or channels < 1:
            raise Refusal("an operand has another shape, type or device", _SHAPES)
        self.inputs.append(index)
        signal = self.results[node] = Signal(
            self.graph.input(channels),
            channels,
            ONE_POSITION if same_length_as is None else Extent(same_length_as),
            is_transposed,
            Layout.ROWS if has_rows else Layout.UNKNOWN,
            Precision.CAST if is_wider else Precision.SAME,
            is_side=is_mask or not has_batch,
        )
        if not has_rows and len(node.users) == 1:
            self._copied_for_one_use.add(signal.number)
        return signal

    def _translate(self, operation: Operation) -> Any:
        first, *others = map(self._operand, operation.operands)
        if operation.name in ("add", "sub", "mul", "div"):
            return self._arithmetic(operation.name, first, others[0])
        takes_a_fill = operation.name in ("neg", "exp", "fill")
        if isinstance(first, Signal) and (
            first.is_side or not (first.fill is None or takes_a_fill)
        ):
            raise Refusal("its input is not a batch of signals", _SHAPES)
        if isinstance(first, Signal) == (operation.name in ("piece", "unpack")):
            raise Refusal("its input is not a tensor", _SHAPES)
        first = self._maybe_wider(first) if operation.is_spelled_out else first
        return getattr(self, f"_{operation.name}")(first, *others, **operation.options)

    def _operand(self, value: Any) -> Any:
        """A signal, the pieces of one, a number, or the node of a parameter."""
        if not isinstance(value, Node):
            return float(value)
        if value in self.results:
            return self.results[value]
        return self.add_input(value) if value in self._stretch.signals else value

    def _note_stand_ins(self, operation: Operation) -> None:
        """A step that is spelled out saves other tensors, and one that is dropped made a copy."""
        if operation.is_free and operation.name != "contiguous":
            return
        result = self.results[operation.node]
        for x in filter(None, map(self.results.get, operation.tensors)):
            if operation.is_spelled_out or x.number == result.number:
                self.read_in_place_of_others.add(x.number)

    def _refuse(self, obstacle: Obstacle) -> None:
        self.refused.setdefault(self._node, obstacle)

    def _check_output(self, y: Signal) -> None:
        if y.fill is not None:
            self._refuse(Obstacle("its result is a constant", _SHAPES))
        elif y.precision is not Precision.SAME:
            self._refuse(_AUTOCAST)
        elif y.layout is Layout.UNKNOWN and not self._setting.is_frozen:
            self._refuse(_LAYOUT)

    def _maybe_wider(self, x: Signal) -> Signal:
        """For a step that autocast might widen, or that would magnify the rounding of a cast."""
        self._needs_no_cast(x)
        return x._replace(precision=Precision.UNSURE) if self._setting.is_autocast else x

    def _needs_no_cast(self, x: Signal) -> None:
        if x.precision is Precision.CAST:
            self._refuse(_AUTOCAST)

    def _tensor(self, parameter: Node) -> Tensor:
        tensor = self._setting.values[self._places[parameter]]
        if not isinstance(tensor, Tensor):
            raise Refusal("a weight is missing", _SHAPES)
        return tensor

    def _pick(self, *parameters: Node | None) -> None:
        self.picks += [(self._places[node], None) for node in parameters if node is not None]

    def _pick_factor(self, x: Signal, factor: Node, *transforms: Transform) -> None:
        """A parameter that broadcasts to one value for each of the channels of `x`."""
        tensor, setting = self._tensor(factor), self._setting
        shape = (1, 1, 1, *tensor.shape)[-3:]
        count = shape[2 if x.is_transposed else 1]
        if tensor.dim() > 3 or tensor.numel() != count or count not in (1, x.channels):
            raise Refusal("its parameter has other than one value for each channel", _SHAPES)
        is_wider = setting.is_autocast and tensor.dtype is torch.float32
        if not (tensor.dtype is setting.dtype or is_wider) or tensor.device != setting.device:
            raise Refusal("its parameter has another type or device", _SHAPES)
        if count != x.channels:
            transforms += (functools.partial(_repeat, x.channels),)
        transform = functools.partial(_in_turn, transforms) if transforms else None
        self.picks.append((self._places[factor], transform))

    def _in_rows(self, x: Signal) -> int:
        if x.is_transposed:
            raise Refusal("its input has the channels last", _AXES)
        return x.number

    def _over_channels(self, x: Signal, axis: Any) -> None:
        if not x.is_channel_axis(axis):
            raise Refusal("it doesn't work over the channels", _AXES)

    # Convolutions and their margins.

    def _conv(
        self,
        x: Signal,
        geometry: Geometry,
        weight: Node,
        bias: Node | None,
        has_norm: bool = False,
        pre: Activation = IDENTITY,
        padding: Sequence[int] = (0, 0),
    ) -> Signal:
        """The last three come from a block. `padding` is added to the convolution's own."""
        shape = self._tensor(weight).shape
        found = convolutions.form_of(geometry, shape)
        if isinstance(found, Obstacle):
            raise Refusal(*found)
        dilation, left, right = found.layer[:3]
        found = found._replace(layer=Layer(dilation, left + padding[0], right + padding[1], pre))
        layer, stride, form = found
        self._pick(weight, bias)
        norm, statistics = self._next_norm(x) if has_norm else (None, _network.RUNNING)
        options = bias is not None, norm, stride, form, statistics
        y = self.graph.layer(layer, shape, self._in_rows(x), None, *options)
        length = x.length.plus(found.output_length(1, shape[2]) - 1)
        if stride != 1:
            length = self.lengths.derive(convolutions.Form.output_length, found, x.length, shape[2])
        self.convolution_of_layer.append(len(self.layers))
        self.layers.append((x.length if geometry.transposed else length, shape.numel()))
        return Signal(y, shape[1 if geometry.transposed else 0], length)

    def _linear(self, x: Signal, weight: Node, bias: Node | None) -> Signal:
        shape = self._tensor(weight).shape
        self._over_channels(x, -1 if len(shape) == 2 else None)
        if not self._setting.takes_linear_layers:
            self._refuse(_TF32)
        self.picks.append((self._places[weight], _as_filters))
        self._pick(bias)
        self.convolution_of_layer.append(max(0, len(self.layers) - 1))
        y = self.graph.layer(Layer(), (*shape, 1), x.number, None, bias is not None)
        return Signal(y, shape[0], x.length, True, Layout.CHANNELS_LAST)

    def _pad(self, x: Signal, sides: tuple[Any, Any], mode: str) -> Signal:
        sizes = dict(zip(self._stretch.sizes, self._setting.sizes, strict=True))
        left, right = (sizes[side] if isinstance(side, Node) else side for side in sides)
        if type(left) is not int or type(right) is not int or min(left, right) < 0:
            raise Refusal("it is negative on one side", "Crop with a slice.")
        y = self.graph.pad(self._in_rows(x), left, right, mode) if left or right else x.number
        may_widen = mode != "constant" and self._setting.is_autocast
        precision = Precision.UNSURE if may_widen and x.precision is Precision.SAME else x.precision
        length = x.length.plus(left + right)
        return x.laid_out_anew()._replace(number=y, length=length, precision=precision)

    def _crop(self, x: Signal, sides: tuple[int, int]) -> Signal:
        if not any(sides):
            return x
        y = self.graph.crop(self._in_rows(x), *sides)
        return x._replace(number=y, length=x.length.plus(-sum(sides)))

    # Views.

    def _contiguous(self, x: Signal) -> Signal:
        return x.made_contiguous()

    def _transpose(self, x: Signal, dim0: Any, dim1: Any) -> Signal:
        if not any(a in (1, -2) and b in (2, -1) for a, b in ((dim0, dim1), (dim1, dim0))):
            raise Refusal("it moves the batch", _AXES)
        return x._replace(is_transposed=not x.is_transposed)

    def _channels(self, x: Signal, picked: slice) -> Signal:
        self._in_rows(x)
        return self._some_channels(x, range(x.channels)[picked])

    def _some_channels(self, x: Signal, kept: range) -> Signal:
        if not kept:
            raise Refusal("it leaves no channel", _AXES)
        y = self.graph.channels(x.number, kept.start, len(kept))
        return x._replace(number=y, channels=len(kept))

    def _split(self, x: Signal, dim: Any, **given: Any) -> list[Signal]:
        (counts,) = given.values()
        counts = counts if isinstance(counts, list | tuple) and "sizes" in given else [counts]
        if not all(type(count) is int and count > 0 for count in counts):
            raise Refusal("its sizes are not positive integers", _AXES)
        return self._pieces(x, piece_sizes(self._node.call, x.channels), dim)

    _chunk = _split

    def _pieces(self, x: Signal, sizes: list[int], dim: Any) -> list[Signal]:
        self._over_channels(x, dim)
        if sum(sizes) != x.channels:
            raise Refusal("its sizes don't fit the channels", _AXES)
        bounds = itertools.pairwise([0, *itertools.accumulate(sizes)])
        return [self._some_channels(x, range(start, stop)) for start, stop in bounds]

    def _unpack(self, pieces: list[Signal], count: int) -> list[Signal]:
        if len(pieces) != count:
            raise Refusal("it has another number of pieces", _AXES)
        return pieces

    def _piece(self, pieces: list[Signal], index: int) -> Signal:
        if not -len(pieces) <= index < len(pieces):
            raise Refusal("it has no such piece", _AXES)
        return pieces[index]

    # Activations.

    def _activate(self, x: Signal, activation: Activation, label: str = "") -> Signal:
        return x._replace(number=self.graph.activate(x.number, activation))

    def _prelu(self, x: Signal, weight: Node) -> Signal:
        shared = self._tensor(weight).numel() == 1
        number = x.number if shared else self._in_rows(x)
        self._pick(weight)
        y = self.graph.activate(number, Activation(_layer.PRELU, 0.0), shared)
        return self._maybe_wider(x)._replace(number=y)

    def _snake(self, x: Signal, alpha: Node, beta: Node, eps: float) -> Signal:
        shared = all(self._tensor(factor).numel() == 1 for factor in (alpha, beta))
        for factor in (alpha, beta):
            self._pick_factor(x._replace(channels=1) if shared else x, factor)
        y = self.graph.activate(x.number, Activation(_layer.SNAKE, eps), shared)
        return x._replace(number=y)

    def _glu(self, x: Signal, dim: Any) -> Signal:
        value, gate = self._pieces(x, [x.channels // 2] * 2, dim)
        opened = self.graph.activate(gate.number, Activation(_layer.SIGMOID, 1.0))
        return value.laid_out_anew()._replace(number=self.graph.product(value.number, opened))

    def _softmax(self, x: Signal, dim: Any, log: bool = False) -> Signal:
        self._over_channels(x, dim)
        y = self.graph.softmax(x.number, log)
        return self._maybe_wider(x).made_contiguous()._replace(number=y)

    _log_softmax = functools.partialmethod(_softmax, log=True)

    # Norms.

    def _next_norm(self, x: Signal) -> NormSettings:
        """Picks its parameters."""
        index = next(self._norms)
        norm, statistics = self._setting.norms[index]
        is_running = statistics == _network.RUNNING
        if self._setting.is_frozen and not is_running:
            self._refuse(_TRAINS)
        self._needs_no_cast(x)
        first = len(self._stretch.passed) + 4 * index
        places = enumerate((norm.gamma, norm.beta, is_running, is_running), first)
        self.picks += [(place, None) for place, is_there in places if is_there]
        return NormSettings(norm, statistics)

    def _norm(self, x: Signal) -> Signal:
        norm, statistics = self._next_norm(x)
        y = self.graph.normalize(self._in_rows(x), statistics, norm)
        return x.laid_out_anew()._replace(number=y)

    def _normalize(
        self, x: Signal, statistics: int, groups: int, eps: float, *affine: Node | None
    ) -> Signal:
        types = {self._tensor(parameter).dtype for parameter in affine if parameter is not None}
        if types - {self._setting.dtype} and not self._setting.is_autocast:
            self._refuse(Obstacle("its parameters have another type", "Convert them too."))
        self._pick(*affine)
        norm = Norm(float(eps), *(parameter is not None for parameter in affine))
        y = self.graph.normalize(x.number, statistics, norm, groups)
        return self._maybe_wider(x)._replace(number=y)

    def _group_norm(
        self, x: Signal, num_groups: Any, weight: Node | None, bias: Node | None, eps: float
    ) -> Signal:
        self._in_rows(x)
        if type(num_groups) is not int or num_groups < 1 or x.channels % num_groups:
            raise Refusal("its groups don't fit the channels", _AXES)
        return self._normalize(x, _network.GROUP, num_groups, eps, weight, bias).laid_out_anew()

    def _layer_norm(
        self, x: Signal, normalized_shape: Any, weight: Node | None, bias: Node | None, eps: float
    ) -> Signal:
        is_one_axis = normalized_shape in ((x.channels,), [x.channels])
        self._over_channels(x, -1 if is_one_axis else None)
        return self._normalize(x, _network.POSITION, 1, eps, weight, bias).made_contiguous()

    def _spelled_norm(self, x: Signal, axes: frozenset[int], eps: float) -> Signal:
        if axes not in ({1}, {2}, {1, 2}):
            raise Refusal("its statistics are over the batch", _AXES)
        if len(axes) == 1 and x.is_channel_axis(min(axes)):
            return self._normalize(x, _network.POSITION, 1, eps, None, None)
        groups = 1 if len(axes) == 2 else x.channels
        return self._normalize(x, _network.GROUP, groups, eps, None, None)

    # Arithmetic.

    def _fill(self, x: Signal, value: float) -> Signal:
        return x._replace(fill=value)

    def _exp(self, x: Signal) -> Signal:
        if x.fill is None:
            raise Refusal("its input is not a constant", _SHAPES)
        return self._maybe_wider(x)._replace(fill=math.exp(x.fill))

    def _neg(self, x: Signal) -> Signal:
        return self._scale(x, -1.0)

    def _square(self, x: Signal) -> Signal:
        return self._maybe_wider(x)._replace(number=self.graph.product(x.number, x.number))

    def _cube(self, x: Signal) -> Signal:
        squared = self._square(x)
        return squared._replace(number=self.graph.product(squared.number, x.number))

    def _scale(self, x: Signal, factor: float, offset: float = 0.0) -> Signal:
        if x.fill is not None:
            return x._replace(fill=x.fill * factor + offset)
        if factor == 1 and offset == 0:
            return x
        self._needs_no_cast(x)
        return x._replace(number=self.graph.scale(x.number, factor, offset))

    def _arithmetic(self, name: str, first: Any, second: Any) -> Signal:
        if isinstance(first, Signal) and isinstance(second, Signal):
            return self._of_two_signals(name, first, second)
        x, other = (first, second) if isinstance(first, Signal) else (second, first)
        if not isinstance(x, Signal) or x.is_side or isinstance(other, list):
            raise Refusal("neither operand is a batch of signals", _SHAPES)
        if name == "sub" and x is not first:
            name, x = "add", self._neg(x)
        if isinstance(other, Node):
            return self._with_a_parameter(name, x, other)
        if name in ("add", "sub"):
            return self._scale(x, 1.0, other if name == "add" else -other)
        return self._scale(x, other if name == "mul" else 1 / other)

    def _with_a_parameter(self, name: str, x: Signal, factor: Node) -> Signal:
        # The reciprocal of a small float16 is infinite.
        may_overflow = name == "div" and self._tensor(factor).dtype is torch.float16
        if x.fill is not None or (may_overflow and not self._setting.is_frozen):
            raise Refusal("it can't be made a scale or a shift of each channel", _SHAPES)
        transforms = {"sub": [torch.neg], "div": [torch.reciprocal]}.get(name, [])
        self._pick_factor(x, factor, *transforms)
        scales = name in ("mul", "div")
        y = self.graph.normalize(x.number, _network.NO_STATISTICS, Norm(0.0, scales, not scales))
        return self._maybe_wider(x)._replace(number=y)

    def _of_two_signals(self, name: str, first: Signal, second: Signal) -> Signal:
        y = self._broadcast(first, second)
        if (first.is_side and second.is_side) or (
            name == "sub" and (first.is_side or second.is_side)
        ):
            raise Refusal("an operand is not a batch of signals", _SHAPES)
        if y.precision is not Precision.SAME:
            # A sum might be a float32 trunk. A mask loses nothing by a cast.
            casts = (x for x in (first, second) if x.precision is Precision.CAST)
            if name != "mul" or any(x.channels > 1 for x in casts):
                self._refuse(_AUTOCAST)
        if y.layout is Layout.ROWS and second.is_full and second.number in self._copied_for_one_use:
            self._refuse(_TRANSPOSES)
        if name == "sub":
            name, second = "add", self._neg(second)
        for x, other in ((first, second), (second, first)):
            if other.fill is not None:
                if x.fill is not None or (x.channels, x.length) != (y.channels, y.length):
                    raise Refusal("it broadcasts to the shape of a constant", _SHAPES)
                terms = (1.0, other.fill) if name == "add" else (other.fill, 0.0)
                return y._replace(number=self._scale(x, *terms).number)
        combine = self.graph.sum if name == "add" else self.graph.product
        return y._replace(number=combine(first.number, second.number))

    def _broadcast(self, first: Signal, second: Signal) -> Signal:
        """All of the result but its number."""
        both, channels = (first, second), max(first.channels, second.channels)
        lengths = {x.length for x in both} - {ONE_POSITION}
        length = next(iter(lengths), ONE_POSITION)
        if len(lengths) == 2:
            length = self.lengths.derive(max, first.length, second.length)
        whole = [x for x in both if x.channels == channels and (x.length in lengths or not lengths)]
        fits = all(x.channels in (1, channels) for x in both) and bool(whole)
        if self._node.in_place:
            fits = fits and first in whole and not first.is_side
        if not fits or first.is_transposed != second.is_transposed:
            raise Refusal("neither operand has the shape of its result", _SHAPES)
        is_same = first.precision is second.precision is Precision.SAME
        # The first operand that tells the order of the axes decides it.
        layout = first.layout if first.is_full or first.layout is second.layout else Layout.UNKNOWN
        if second.is_full and not first.is_full and first.layout is not Layout.UNKNOWN:
            layout = second.layout
        precision = Precision.SAME if is_same else Precision.UNSURE
        return Signal(-1, channels, length, first.is_transposed, layout, precision)


def _as_filters(matrix: Tensor) -> Tensor:
    return matrix.unsqueeze(-1)


def _repeat(count: int, tensor: Tensor) -> Tensor:
    return tensor.reshape(1).expand(count)


def _in_turn(transforms: Sequence[Transform], tensor: Tensor) -> Tensor:
    for transform in transforms:
        tensor = transform(tensor)
    return tensor
