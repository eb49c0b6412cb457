"""A graph in stock PyTorch, for the backward passes that the kernels can't do."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from atrous import _layer
from atrous._backends import note_stock
from atrous._layer import Activation
from atrous._network import (
    BATCH,
    DEPTHWISE,
    GROUP,
    PADDING_MODES,
    POSITION,
    RUNNING,
    TRANSPOSED,
    Entry,
)
from atrous._training.nodes import LayerOptions, Node

Weights = dict[str, Tensor]


def stock_gradients(
    nodes: Sequence[Node],
    outputs: Sequence[int],
    tensors: Sequence[Tensor],
    dys: Sequence[Tensor | None],
    wanted: Sequence[bool],
) -> list[Tensor]:
    """Of the wanted `tensors`, which are the inputs and then the parameters."""
    note_stock()
    with torch.autocast(tensors[0].device.type, enabled=False):
        with torch.enable_grad():
            # Aliases keep these derivatives partial when one operand was computed from another.
            aliases = [tensor.view_as(tensor) for tensor in tensors]
            values = _evaluate(nodes, aliases)
        ends = [(values[y], dy) for y, dy in zip(outputs, dys, strict=True) if dy is not None]
        ys, given = zip(*((y, dy) for y, dy in ends if y.requires_grad), strict=True)
        leaves = [alias for alias, is_wanted in zip(aliases, wanted, strict=True) if is_wanted]
        return list(torch.autograd.grad(ys, leaves, given, create_graph=torch.is_grad_enabled()))


def _evaluate(nodes: Sequence[Node], tensors: Sequence[Tensor]) -> list[Tensor]:
    input_count = sum(node.kind is Entry.INPUT for node in nodes)
    inputs, parameters = iter(tensors[:input_count]), iter(tensors[input_count:])
    values: list[Tensor] = []
    for node in nodes:
        weights = {name: next(parameters) for name in node.parameter_names()}
        operands = [values[x] for x in node.operands]
        if node.kind is Entry.INPUT:
            values.append(next(inputs))
        elif node.kind is Entry.LAYER:
            values.append(_run_layer(node, weights, *operands))
        else:
            value = _STEPS[node.kind](weights, *operands, *node.options)
            values.append(value.to(operands[0].dtype))
    return values


def _run_layer(node: Node, weights: Weights, x: Tensor, residual: Tensor | None = None) -> Tensor:
    layer: LayerOptions = node.options
    pre, mid, post = layer.activations()
    if (statistics := node.statistics()) is not None:
        x = _normalize(weights, x, statistics, 1, layer.eps).to(x.dtype)
    y = _activate({}, _convolve(layer, weights, _activate({}, x, *pre)), *mid)
    return _activate({}, y if residual is None else y + residual, *post)


def _convolve(layer: LayerOptions, weights: Weights, x: Tensor) -> Tensor:
    filters = weights["filters"].to(x.dtype)
    bias = weights["bias"].to(x.dtype) if layer.has_bias else None
    sides = layer.pad_left, layer.pad_right
    if layer.form == TRANSPOSED:
        return _crop({}, functional.conv_transpose1d(x, filters, bias, layer.stride), *sides)
    groups, shared = x.shape[1] if layer.form == DEPTHWISE else 1, min(sides)
    if sides[0] != sides[1]:
        x = functional.pad(x, [side - shared for side in sides])
    return functional.conv1d(x, filters, bias, layer.stride, shared, layer.dilation, groups)


def _columns(weights: Weights) -> Weights:
    return {name: value.reshape(-1, 1) for name, value in weights.items()}


def _activate(weights: Weights, x: Tensor, kind: int, parameter: float, *_: Any) -> Tensor:
    if kind == _layer.PRELU:
        return torch.where(x > 0, x, x * _columns(weights)["weight"])
    if kind == _layer.SNAKE:
        weight, beta = _columns(weights).values()
        return x + (weight * x).sin().square() / (beta + parameter)
    if kind == _layer.ELU:
        return functional.elu(x, parameter)
    return Activation(kind, parameter).value(x) if kind == _layer.LEAKY_RELU else _PLAIN[kind](x)


def _normalize(
    weights: Weights, x: Tensor, statistics: int, groups: int, eps: float, *_: Any
) -> Tensor:
    """In float32."""
    x, own = x.float(), _columns(weights)
    if statistics == RUNNING:
        x = (x - own["mean"]) * (own["var"].float() + eps).rsqrt()
    elif statistics == BATCH:
        x = functional.batch_norm(x, None, None, training=True, eps=eps)
    elif statistics == GROUP:
        x = torch.group_norm(x.contiguous(), groups, eps=eps)
    elif statistics == POSITION:
        x = functional.layer_norm(x.mT, x.shape[1:2], eps=eps).mT
    x = x * own["gamma"] if "gamma" in own else x
    return x + own["beta"] if "beta" in own else x


def _crop(_: Weights, x: Tensor, left: int, right: int) -> Tensor:
    return x.narrow(2, left, x.shape[2] - left - right)


_PLAIN: dict[int, Callable[[Tensor], Tensor]] = {
    _layer.GELU: functional.gelu,
    _layer.GELU_TANH: lambda x: functional.gelu(x, approximate="tanh"),
    _layer.SILU: functional.silu,
    _layer.TANH: torch.tanh,
    _layer.SIGMOID: torch.sigmoid,
}
# Each takes a node's weights, operands and options.
_STEPS: dict[Entry, Callable[..., Tensor]] = {
    Entry.SUM: lambda _, first, second: first + second,
    Entry.PRODUCT: lambda _, first, second: first * second,
    Entry.CROP: _crop,
    Entry.CHANNELS: lambda _, x, first, count: x.narrow(1, first, count),
    Entry.PAD: lambda _, x, left, right, mode: functional.pad(
        x, (left, right), PADDING_MODES[mode]
    ),
    Entry.SCALE: lambda _, x, factor, offset: x * factor + offset,
    Entry.ACTIVATE: _activate,
    Entry.NORMALIZE: _normalize,
    Entry.SOFTMAX: lambda _, x, is_log: x.log_softmax(1) if is_log else x.softmax(1),
}
