"""Captures a model as one network for any batch and length, or says which step prevents that."""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from atrous import _network
from atrous._fuse.capture import Capture, capture
from atrous._fuse.capture.sizes import SHAPE
from atrous._fuse.codegen import spell_norm
from atrous._fuse.graph import CONVOLUTIONS, Kind, Location, Node, Obstacle
from atrous._fuse.matching import find_blocks
from atrous._fuse.operations import Operation
from atrous._fuse.regions import (
    Part,
    Region,
    find_parts,
    is_safe,
    takes_its_operands,
    varying_tensors,
)
from atrous._fuse.stretch import Operand, Setting, Stretch, norm_settings
from atrous._fuse.translation import Translation
from atrous._norm import read_norm

_EVERYTHING = slice(None)
_CHANNEL_AXES = {"NCL": (1, -2), "NLC": (2, -1), "NL": ()}


class Whole(NamedTuple):
    """A layout is "NCL", "NLC" or "NL": how the model's own tensor lies."""

    network: _network.Network  # Of one input and one output.
    parameters: list[Tensor]  # As `Network.run` takes them. They may be the model's own.
    input_layout: str
    output_layout: str


def capture_whole(model: nn.Module, example: Tensor) -> Whole:
    """Raises a ValueError that names the step and its line, if one network can't stand for it."""
    example = example.detach()  # No other name leads to this object.
    root = nn.Sequential(model)  # A call of the model, hooks included.
    with torch.no_grad():
        captured = capture(root, (example,), {})
        if captured.obstacle is not None:
            raise _refusal(captured.obstacle.reason, captured.obstacle.location)
        captured.graph.drop_unread_steps()
        return _Freezer(captured, root, example).whole()


def _refusal(reason: str, location: Location | None) -> ValueError:
    place = "" if location is None else f" ({location.file}:{location.line})"
    return ValueError(f"the model can't run as one network: {reason}{place}")


def _refuse_step(node: Node, reason: str) -> ValueError:
    module = node.module.partition(".")[2]
    name = f"{node.label or 'a step'}{f' in {module}' if module else ''}"
    return _refusal(f"{name}: {reason}", node.location)


class _Freezer:
    def __init__(self, captured: Capture, root: nn.Module, example: Tensor) -> None:
        self._graph, self._guards = captured.graph, captured.guards
        self._root, self._example = root, example
        inputs = list({x: None for node in self._graph.nodes for x in node.inputs})
        inputs = [x for x in inputs if x.kind is Kind.INPUT]
        values = self._evaluate([], self._guards.source.render(inputs))
        self._sources = [x for x, value in zip(inputs, values, strict=True) if value is example]
        self._varying = varying_tensors(self._graph, self._sources)

    def whole(self) -> Whole:
        parts = find_parts(self._graph, find_blocks(self._graph))
        steps = [part for part in parts if part.result in self._varying]
        result = self._graph.output.source
        if not steps or not isinstance(result, Node) or result not in self._varying:
            raise _refusal("it must return one tensor, computed from its input", None)
        x, y = self._sources[0], result
        if self._example.dim() == 2 and _adds_a_channel(steps[0].result, x):
            x = steps.pop(0).result
        if steps and y is steps[-1].result and _drops_the_channel(y):
            y = steps.pop().result.source
        operations = self._operations(steps)
        stretch = Stretch(operations, self._varying, [y])
        layout = "NL" if x is not self._sources[0] else _layout(operations, self._varying)
        if self._example.dim() != len(layout) or stretch.signals != [x]:
            raise _refusal("its input must be a batch of signals, with an axis for channels", None)
        self._check_sizes(layout)
        constants = [n for part in parts if part.result not in self._varying for n in part.nodes]
        setting = self._setting(stretch, constants, layout)
        translation = Translation(stretch, setting)
        translation.add_input(x, layout == "NLC")
        translation.run()
        for node, obstacle in translation.refused.items():
            raise _refuse_step(node, _with_advice(obstacle))
        output = translation.results[y]
        if y is not result and (output.is_transposed or output.channels != 1):
            raise _refuse_step(result, "only a single channel's axis can be dropped")
        network = translation.graph.finish(translation.output_numbers([output]))
        picked = ((setting.values[place], change) for place, change in translation.picks)
        parameters = [value if change is None else change(value) for value, change in picked]
        ending = "NL" if y is not result else "NLC" if output.is_transposed else "NCL"
        return Whole(network, parameters, layout, ending)

    def _operations(self, steps: list[Part]) -> list[Operation]:
        region = Region()
        for part in steps:
            if not part.operations or not all(
                takes_its_operands(operation, self._varying) for operation in part.operations
            ):
                raise _refuse_step(part.result, "a network has no such step")
            if not is_safe(region, part):
                reason = "it overwrites a tensor that is used elsewhere, or its weights vary"
                raise _refuse_step(part.result, reason)
            region.nodes.update(part.nodes)
        if not steps:
            raise _refusal("it computes nothing", None)
        return [operation for part in steps for operation in part.operations]

    def _check_sizes(self, layout: str) -> None:
        for size, location in self._graph.decisions:
            if self._depends_on_the_input(size, layout):
                raise _refusal("it branches on the batch or the length", location)
        for node in self._graph.nodes:
            sizes = (x for x in node.inputs if x.kind is Kind.SIZE and node.kind is not Kind.SIZE)
            if any(self._depends_on_the_input(size, layout) for size in sizes):
                raise _refuse_step(node, "it depends on the batch or the length")

    def _depends_on_the_input(self, size: Node, layout: str) -> bool:
        """On more than its type, device, rank and channels."""
        waiting, seen = [size], set()
        while waiting:
            node = waiting.pop()
            if node in self._varying:
                return True
            is_item = node.target is operator.getitem and getattr(node.source, "detail", 0) is SHAPE
            if is_item and node.source.source in self._sources:
                is_steady = node.args[1] in _CHANNEL_AXES[layout]
            else:
                is_type = node.target is getattr and node.detail is not SHAPE
                is_steady = is_type or node.target in ("dim", len)
            if node.kind is Kind.SIZE and not is_steady and node not in seen:
                seen.add(node)
                waiting += node.inputs
        return False

    def _setting(self, stretch: Stretch, constants: list[Node], layout: str) -> Setting:
        source, example = self._guards.source, self._example
        for node in constants:
            if node.kind in (Kind.OTHER, Kind.NORM) or node.in_place:
                raise _refuse_step(node, "it might give another result on each call")
        lines = [f"{node.name} = {source.render_call(node)}" for node in constants]
        spelled = "".join(f"{spell_norm(source, norm)}, " for norm in stretch.norms)
        wanted = f"{source.render(stretch.parameters)}, {source.render(stretch.sizes)}, ({spelled})"
        values, sizes, norms = self._evaluate(lines, wanted)
        settings = []
        for gamma, beta, mean, var, _, eps, _, mode in map(read_norm, norms):
            values += gamma, beta, mean, var
            settings.append(norm_settings(eps, gamma is not None, beta is not None, mode))
        channels = 1 if layout == "NL" else example.shape[layout.index("C")]
        operand = Operand(example.dtype, example.device, True, channels, 0, True)
        return Setting([operand], values, sizes, settings, *operand[:2], is_frozen=True)

    def _evaluate(self, lines: list[str], result: str) -> Any:
        reads = [f"{line.variable} = {line.eager}" for line in self._guards.lines if line.variable]
        body = [*reads, *lines, f"return {result}"]
        function = self._guards.source.function("module, args, kwargs", body)
        try:
            return function(self._root, (self._example,), {})
        except NameError as error:  # Of a result, which only a real call has.
            raise _refusal("it needs the type or device of an intermediate result", None) from error


def _with_advice(obstacle: Obstacle) -> str:
    return f"{obstacle.reason}. {obstacle.advice.removesuffix('.')}"


def _adds_a_channel(node: Node, x: Node) -> bool:
    name, options = node.call
    indices = [(_EVERYTHING, None), (_EVERYTHING, None, _EVERYTHING), (..., None, _EVERYTHING)]
    is_added = (
        options.get("dim") in (1, -2) if name == "unsqueeze" else options.get("index") in indices
    )
    return node.kind is Kind.PURE and is_added and node.source is x


def _drops_the_channel(node: Node) -> bool:
    axes = (*node.args[1:], *node.kwargs.values())
    return node.kind is Kind.PURE and node.label in ("squeeze", "flatten") and axes in ((1,), (-2,))


def _layout(operations: list[Operation], varying: set[Node]) -> str:
    """Counts the transposes on the way to the first convolution."""
    by_result = {operation.node: operation for operation in operations}
    operation = next((op for op in operations if op.node.kind in CONVOLUTIONS), None)
    is_transposed = False
    while operation is not None:
        is_transposed ^= operation.name == "transpose"
        operation = by_result.get(next(x for x in operation.tensors if x in varying))
    return "NLC" if is_transposed else "NCL"
