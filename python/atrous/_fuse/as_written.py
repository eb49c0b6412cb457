"""Runs a forward that has no program, and still sends its convolutions to our kernels.

Children that hold convolutions are fused in their own right. A function mode catches those that the
forward makes itself. It sees every call, which takes time, so it is on only where it can gain.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from atrous._backends import context_reason, tensor_reason
from atrous._block import autocast_type, is_usual_context
from atrous._fuse import convolutions
from atrous._fuse.graph import Geometry, Kind, Location, Node
from atrous._fuse.networks import NetworkStep
from atrous._fuse.operations import Operation
from atrous._fuse.steps import Site, Step
from atrous._fuse.stretch import Stretch
from atrous._interception import Transparent, are_plain
from atrous._journal import journal, note
from atrous._layer import Layer, same_padding

_ATEN = torch._C._VariableFunctions
_CONV, _TRANSPOSED = _ATEN.conv1d, _ATEN.conv_transpose1d
_NAMES = {"conv1d", "conv_transpose1d", "_conv_forward"}
LAYER_TYPES = (nn.Conv1d, nn.ConvTranspose1d)


class Convolutions(Transparent, TorchFunctionMode):
    def __init__(self, owner: int) -> None:
        self.owner = owner

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is not _CONV and function is not _TRANSPOSED:
            return function(*args, **kwargs)
        call = convolutions.bind(convolutions.PARAMETERS[function.__name__], args, kwargs)
        if call is None or not all(isinstance(call[key], Tensor) for key in ("input", "weight")):
            return function(*args, **kwargs)
        x, weight, bias = call["input"], call["weight"], call["bias"]
        caller, found = sys._getframe(1), convolutions.geometry(call)
        place = Location(caller.f_code.co_filename, caller.f_lineno)
        site, can_run = Site(self.owner, "", "conv", (), place), context_reason() is None
        if found is not None and found.fits_a_block:
            ours = _convolve(site, x, weight, bias, found) if can_run else None
            return function(*args, **kwargs) if ours is None else ours
        obstacle = convolutions.outside_a_network(found)
        if found is not None and can_run:
            step = _lone_network(site, found, bias is not None)
            parameters = (weight,) if bias is None else (weight, bias)
            outcome = step.run((x,), parameters, (), (), is_usual_context())
            if type(outcome) is list:
                return outcome[0]
            obstacle = outcome or obstacle
        y = function(*args, **kwargs)
        if are_plain(x, weight, y):
            counted = y if function is _CONV else x
            note(site._replace(notes=(obstacle,)), weight, counted, obstacle.reason)
        return y


@functools.lru_cache(maxsize=256)
def _lone_network(site: Site, geometry: Geometry, has_bias: bool) -> NetworkStep:
    """In place of a function that divides it, its `run` gives the obstacle."""
    x, weight, bias, y = (Node(name, Kind.INPUT) for name in ("x", "weight", "bias", "y"))
    options = {"geometry": geometry, "weight": weight, "bias": bias if has_bias else None}
    operation = Operation(y, "conv", (x,), options)
    site = site._replace(steps=operation.describe())
    return NetworkStep(Stretch([operation], {x}, [y]), [site], lambda refused: refused[y])


def _convolve(site: Site, x: Tensor, weight: Tensor, bias: Tensor | None, found: Geometry) -> Any:
    """Saves the tensors that PyTorch's would, so a checkpoint can repeat either with the other."""
    dilation, padding = found.dilation, found.padding
    if torch.is_grad_enabled() and are_plain(x, weight) and weight.dim() == 3:
        narrow = autocast_type(x)
        if narrow is not None and not (tensor_reason(x) or tensor_reason(weight)):
            x, weight = x.to(narrow), weight.to(narrow)
        left, right = same_padding(weight.shape[2], dilation)
        if padding is None and left != right:
            x, padding = torch.constant_pad_nd(x, (0, 1)), (left, left)
    step = Step(site, Layer(dilation, *padding or (0, 0)), pads_same=padding is None)
    return step.run(x, weight, bias, None, None, is_usual_context())


def run(forward: Callable[..., Any], owner: int, catches: bool, args: Any, kwargs: Any) -> Any:
    if not catches:
        return forward(*args, **kwargs)
    with Convolutions(owner):
        return forward(*args, **kwargs)


def run_stock(module: nn.Module, owner: int, reason: str, args: Any, kwargs: Any) -> Any:
    """Runs the forward with nothing of ours in it."""
    y = module.forward(*args, **kwargs)
    if isinstance(module, LAYER_TYPES) and journal.entries is not None and type(y) is Tensor:
        with torch._C.DisableTorchFunction():
            each = module.in_channels // module.groups * module.kernel_size[0]
            count = y.numel() * each // (module.stride[0] if module.transposed else 1)
        journal.entries.append((Site(owner, "", "conv"), count, reason))
    return y


def convolves_itself(module: nn.Module) -> bool:
    """Whether the module's own code seems to call a convolution. A wrong guess only costs time."""
    if isinstance(module, LAYER_TYPES):
        return True
    classes = (cls for cls in type(module).__mro__ if cls not in nn.Module.__mro__)
    namespaces = (vars(module), *map(vars, classes))
    return any(_leads_to_a_convolution(member, 2) for n in namespaces for member in n.values())


def should_catch(module: nn.Module, is_known_to_convolve: bool = False) -> bool:
    """Attention leaves its fast path under any function mode."""
    return (is_known_to_convolve or convolves_itself(module)) and not any(
        isinstance(child, nn.MultiheadAttention) for child in module.modules()
    )


def _leads_to_a_convolution(member: Any, depth: int) -> bool:
    if member is _CONV or member is _TRANSPOSED:
        return True
    if type(member) in (staticmethod, classmethod):
        member = member.__func__
    if type(member) is not FunctionType:
        return False
    member = inspect.unwrap(member)
    names = set(_names(member.__code__)) if type(member) is FunctionType else set()
    if names & _NAMES or ("forward" in names and "super" not in names):  # `conv.forward(x)`
        return True
    helpers = (member.__globals__.get(name) for name in names) if depth else ()
    return any(_leads_to_a_convolution(helper, depth - 1) for helper in helpers)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
