"""Records atrous's own layers as the steps that they stand for, so that a network can take them.

They refuse shapes that those steps would broadcast. So each function returns None, and the layer is
recorded whole, unless the shapes are sure to be right.
"""

import inspect
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from atrous._functional import conv_block, describe_layer
from atrous._fuse.capture.attributes import attribute
from atrous._fuse.capture.machine import Args, Kwargs, Machine
from atrous._fuse.capture.values import Symbol, is_constant
from atrous._layer import RELU, Activation, Layer
from atrous._norm import NORM_TYPES

_CONV_BLOCK = inspect.signature(conv_block)
_OPTIONS = ("dilation", "padding", "pre_slope", "mid_slope", "post_slope")


def follow_block(machine: Machine, block: nn.Module, args: Args, kwargs: Kwargs) -> Any:
    """For a `DilatedResidualBlock` whose children run only PyTorch's code."""
    if kwargs or len(args) != 1 or not _has_three_axes(machine, x := args[0]):
        return None
    norm, conv = (attribute(machine, block, name) for name in ("norm", "conv"))
    if type(norm) not in NORM_TYPES or not isinstance(conv, nn.Conv1d):
        return None
    padding, inputs, outputs = (
        attribute(machine, conv, name) for name in ("padding", "in_channels", "out_channels")
    )
    if padding != "same" or inputs != outputs:
        return None
    branch = machine.call(conv, _activate(machine, machine.call(norm, x), RELU))
    return machine.recorder.call(torch.add, (branch, x), {})


def follow_conv_block(machine: Machine, args: Args, kwargs: Kwargs) -> Any:
    """For a call whose norm runs only PyTorch's code."""
    call = _CONV_BLOCK.bind(*args, **kwargs)
    call.apply_defaults()
    x, weight, bias, norm, residual = (
        call.arguments[name] for name in ("x", "weight", "bias", "norm", "residual")
    )
    options = [call.arguments[name] for name in _OPTIONS]
    tensors = [x, weight] if residual is None else [x, weight, residual]
    if not (
        all(map(is_constant, options))
        and all(_has_three_axes(machine, tensor) for tensor in tensors)
        and (norm is None or type(norm) in NORM_TYPES)
    ):
        return None
    recorder = machine.recorder
    outputs, taps = (recorder.fixed_size(weight, axis) for axis in (0, 2))
    if outputs is None or taps is None:
        return None
    layer = describe_layer(taps, *options)
    if residual is not None and not recorder.has_result_shape(
        residual, x, outputs, layer.growth(taps)
    ):
        return None
    y = _convolve(machine, x if norm is None else machine.call(norm, x), weight, bias, layer)
    y = y if residual is None else recorder.call(torch.add, (y, residual), {})
    return _activate(machine, y, layer.post)


def _has_three_axes(machine: Machine, value: Any) -> bool:
    return type(value) is Symbol and value.is_tensor and machine.recorder.known_rank(value) == 3


def _convolve(machine: Machine, x: Symbol, weight: Symbol, bias: Any, layer: Layer) -> Any:
    x, shared = _activate(machine, x, layer.pre), min(layer.pad_left, layer.pad_right)
    if layer.pad_left != layer.pad_right:
        sides = layer.pad_left - shared, layer.pad_right - shared
        x = machine.recorder.call(functional.pad, (x, sides), {})
    y = machine.recorder.call(torch.conv1d, (x, weight, bias, 1, shared, layer.dilation, 1), {})
    return _activate(machine, y, layer.mid)


def _activate(machine: Machine, x: Symbol, activation: Activation) -> Any:
    if activation.is_identity():
        return x
    if activation == RELU:
        return machine.recorder.call(torch.relu, (x,), {})
    return machine.recorder.call(functional.leaky_relu, (x, activation.parameter), {})
