"""Builds a network's graph from a stretch of a forward, one operation at a time.

It fuses nothing: the network does that. What it checks is that each operation, on the real
operands, means what the graph's node means, and has the type and layout that the network gives.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from atrous import _layer, _network
from atrous._fuse import convolutions, slower
from atrous._fuse.arithmetic import Arithmetic
from atrous._fuse.builder import AUTOCAST, SHAPES, Dropout, Refusal
from atrous._fuse.graph import Geometry, Node, Obstacle, piece_sizes
from atrous._fuse.operations import Operation
from atrous._fuse.signals import Extent, Layout, Precision, Signal
from atrous._fuse.stretch import NormSettings, Setting, Stretch
from atrous._layer import IDENTITY, Activation, Layer
from atrous._network import Norm

_AXES = "A network takes this step over the channels of a (batch, channel, position) tensor."
_LAYOUT = Obstacle("its result has the layout of an unusual operand", "Make that contiguous.")
_DRAWS = Obstacle("its input is not contiguous", "Make that contiguous.")
_TRAINS = Obstacle("it uses batch statistics", "Call eval() on the model.")


class Translation(Arithmetic):
    """The method of an operation's name takes its operands and options, and gives its result."""

    def __init__(self, stretch: Stretch, setting: Setting) -> None:
        super().__init__(stretch, setting)
        self.layers: list[tuple[Extent, int]] = []  # Multiply-adds: positions, and of each.
        self.convolution_of_layer: list[int] = []  # A linear layer goes with the one before.
        self.linear_layers: list[tuple[Extent, int]] = []
        self.dense_layers: list[tuple[Node, Extent, slower.Phases]] = []
        self.uneven_layers: dict[Node, Obstacle] = {}
        self._norms = itertools.count()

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

    def _translate(self, operation: Operation) -> Any:
        first, *others = map(self._operand, operation.operands)
        if operation.name in ("add", "sub", "mul", "div"):
            return self._arithmetic(operation.name, first, others[0])
        takes_a_fill = operation.name in ("neg", "exp", "fill")
        if isinstance(first, Signal) and (
            first.is_side or not (first.fill is None or takes_a_fill)
        ):
            raise Refusal("its input is not a batch of signals", SHAPES)
        if isinstance(first, Signal) == (operation.name in ("piece", "unpack")):
            raise Refusal("its input is not a tensor", SHAPES)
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

    def _check_output(self, y: Signal) -> None:
        if y.fill is not None:
            self._refuse(Obstacle("its result is a constant", SHAPES))
        elif y.precision not in (Precision.SAME, Precision.NARROWER):
            self._refuse(AUTOCAST)
        elif y.layout is Layout.UNKNOWN and not self._setting.is_frozen:
            self._refuse(_LAYOUT)

    def _refuse_if(self, is_slower: Obstacle | None) -> None:
        if is_slower is not None and not self._setting.is_frozen:
            self._refuse(is_slower)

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
        dtype, device = self._setting.dtype, self._setting.device
        self._refuse_if(slower.of_any_layer(dtype, device, shape))
        if len(self._stretch.operations) == 1:
            self._refuse_if(slower.of_a_lone_convolution(dtype, device, shape, geometry))
        if self._setting.trains and not self._setting.is_small:
            self._refuse_if(slower.of_a_trained_layer(dtype, device, shape, geometry))
        if why := slower.of_an_uneven_layer(dtype, device, shape, geometry, self._stretch.steps):
            self.uneven_layers[self._node] = why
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
        positions = x.length if geometry.transposed else length
        self.layers.append((positions, shape.numel()))
        if geometry.groups == 1:
            self.dense_layers.append((self._node, positions, slower.Phases.of(shape, geometry)))
        channels = shape[1 if geometry.transposed else 0]
        return Signal(y, channels, length, precision=self._precision_after_a_cast(x))

    def _linear(self, x: Signal, weight: Node, bias: Node | None) -> Signal:
        shape = self._tensor(weight).shape
        self._over_channels(x, -1 if len(shape) == 2 else None)
        setting = self._setting
        self._refuse_if(slower.of_any_layer(setting.dtype, setting.device, shape))
        self._refuse_if(
            slower.of_a_linear_layer(setting.dtype, setting.device, setting.linear_may_use_tf32)
        )
        if not setting.is_small:
            self._refuse_if(slower.of_a_large_linear_layer(setting.device, shape.numel()))
        self.picks.append((self._places[weight], _as_filters))
        self._pick(bias)
        self.convolution_of_layer.append(max(0, len(self.layers) - 1))
        y = self.graph.layer(Layer(), (*shape, 1), x.number, None, bias is not None)
        self.linear_layers.append((x.length, shape.numel()))
        precision = self._precision_after_a_cast(x)
        return Signal(y, shape[0], x.length, True, Layout.CHANNELS_LAST, precision)

    def _pad(self, x: Signal, sides: tuple[Any, Any], mode: str) -> Signal:
        sizes = dict(zip(self._stretch.sizes, self._setting.sizes, strict=True))
        left, right = (sizes[side] if isinstance(side, Node) else side for side in sides)
        if type(left) is not int or type(right) is not int or min(left, right) < 0:
            raise Refusal("it is negative on one side", "Crop with a slice.")
        y = self.graph.pad(self._in_rows(x), left, right, mode) if left or right else x.number
        x = x if mode == "constant" else self._maybe_promoted(x)
        return x.laid_out_anew()._replace(number=y, length=x.length.plus(left + right))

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
        if self._setting.is_widened:
            return x._replace(number=y, precision=self._precision_after_a_cast(x))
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

    def _dropout(self, x: Signal, p: float) -> Signal:
        if self._setting.is_frozen:
            raise Refusal("it is active", "Call eval() on the model.")
        if x.is_transposed or x.layout is not Layout.ROWS:
            self._refuse(_DRAWS)
        elif x.precision is not Precision.SAME:
            self._refuse(AUTOCAST)
        place = len(self.inputs) + len(self.dropouts)
        self.dropouts.append(Dropout(place, x.length, p, self._node.in_place))
        kept = self.graph.product(x.number, self.graph.input(x.channels))
        return x._replace(number=self.graph.scale(kept, 1 / (1 - p)))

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
        if types - {self._setting.dtype} and self._setting.autocast is None:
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


def _as_filters(matrix: Tensor) -> Tensor:
    return matrix.unsqueeze(-1)
