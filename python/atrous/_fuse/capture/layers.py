"""Calls of modules: which are followed, which are recorded whole, and which end a capture."""

import inspect
from typing import Any

from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from atrous._fuse.capture.attributes import attribute, is_modules_own
from atrous._fuse.capture.axes import RECURRENT, RESIZES
from atrous._fuse.capture.machine import TORCH_FOLDER, Args, Kwargs, Machine
from atrous._fuse.capture.own_layers import follow_block
from atrous._fuse.capture.values import Bound, Stop, is_constant
from atrous._fuse.graph import Kind, Node
from atrous._interception import REAL_TYPES, has_global_hooks, has_own_call, is_defined_in
from atrous._module import DilatedResidualBlock
from atrous._norm import NORM_TYPES

# Hooks that only bring a weight up to date.
_WEIGHT_HOOKS = (WeightNorm, SpectralNorm, BasePruningMethod)
# PyTorch's layers that can be part of a block or a network, or that `explain` counts.
_FOLLOWED = (
    *(nn.Conv1d, nn.ConvTranspose1d, nn.ReLU, nn.LeakyReLU, nn.ConstantPad1d),
    *(nn.Identity, nn.Sequential, nn.Dropout, nn.Dropout1d, nn.Dropout2d),
    *(nn.GELU, nn.SiLU, nn.ELU, nn.PReLU, nn.Tanh, nn.Sigmoid, nn.GLU, nn.Softmax, nn.LogSoftmax),
    *(nn.GroupNorm, nn.LayerNorm, nn.ReflectionPad1d, nn.ReplicationPad1d, nn.CircularPad1d),
)
# What is known of the shapes of the others' results.
_SHAPES = {
    **dict.fromkeys((nn.MaxPool1d, nn.AvgPool1d, nn.AdaptiveAvgPool1d, nn.Linear), RESIZES),
    **dict.fromkeys((nn.LSTM, nn.GRU, nn.RNN), RECURRENT),
}
# Layers that a forward can make on the spot, as in `nn.ReLU()(x)` or `self.layers[1:]`.
_STATELESS = (nn.ReLU, nn.LeakyReLU, nn.GELU, nn.Sigmoid, nn.Tanh, nn.Softmax, nn.LogSoftmax)
_LISTS = (nn.ModuleList, nn.Sequential)
_REMOVE_IT = "Remove the hook when it isn't needed, or put it on the module that holds the block."


def make_layer(machine: Machine, cls: Any, args: Args, kwargs: Kwargs) -> nn.Module | None:
    """A new layer, if making it can't have any other effect."""
    if any(cls is stateless for stateless in _STATELESS):
        args, kwargs = machine.plain(args), machine.plain(kwargs)
    elif any(cls is container for container in _LISTS) and len(args) == 1 and not kwargs:
        items = machine.reader.contents(args[0])
        children = items.values() if isinstance(items, dict) else items
        if not all(isinstance(child, nn.Module) or is_constant(child) for child in children):
            return None
        args = (items,)
    else:
        return None
    if not _is_pytorchs_layer_code(machine.reader.member(cls, "__init__")):
        return None
    layer: nn.Module = cls(*args, **kwargs)
    return layer


def call_module(machine: Machine, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
    """`Module.__call__`."""
    recorder = machine.recorder
    if machine.guards.decide(f"{machine.guards.source.name(has_global_hooks)}()"):
        raise Stop("a global module hook is registered", "Remove it when it isn't needed.")
    weight_hooks = _weight_hooks(machine, module)
    caller, recorder.module = recorder.module, machine.paths.get(id(module), recorder.module)
    forward = attribute(machine, module, "forward")
    is_whole = machine.reader.is_outer(module) and not _is_followed(machine, module)
    if is_whole and _is_stock(machine, module, forward):
        result = _record_layer(machine, module, args, kwargs, bool(weight_hooks))
    else:
        for hook in weight_hooks:
            recorder.record(Kind.WEIGHT, _node(machine, hook), (_node(machine, module), None))
        result = machine.call(forward, *args, **kwargs)
    recorder.module = caller
    return result


def _is_followed(machine: Machine, module: nn.Module) -> bool:
    if type(module) is not nn.Linear:
        return isinstance(module, _FOLLOWED)
    # A quantised or sharded weight would end the capture.
    weights = machine.reader.variable(machine.reader.state(module, "_parameters"))
    plain = machine.guards.source.name(REAL_TYPES)
    tests = (f"type({weights}.get({name!r}, 0)) in {plain}" for name in ("weight", "bias"))
    return machine.guards.decide(" and ".join(tests))


def _node(machine: Machine, outer: object) -> Node:
    return Node(machine.reader.variable(outer), Kind.INPUT)


def _name(machine: Machine, module: nn.Module) -> str:
    return machine.paths.get(id(module)) or f"a {type(module).__name__}"


def _weight_hooks(machine: Machine, module: nn.Module) -> list[Any]:
    """The hooks that a call of the module runs. Any but PyTorch's weight hooks ends the capture."""
    reader, guards, name = machine.reader, machine.guards, _name(machine, module)
    if not is_modules_own(reader.member(type(module), "_call_impl"), "_call_impl"):
        raise Stop(f"{name} overrides _call_impl")
    if not reader.is_outer(module):
        return []
    state = reader.variable(reader.state(module))
    # The first test spares most modules a call.
    own = f"('_call_impl' in {state} or '_compiled_call_impl' in {state})"
    if guards.decide(f"{own} and {guards.source.name(has_own_call)}({state})"):
        raise Stop(f"{name} is compiled on its own", "Compile the whole model, or none of it.")
    kinds = ("forward", "backward", "backward_pre")
    if not guards.decide(" or ".join(f"{state}['_{kind}_hooks']" for kind in kinds)):
        if not guards.decide(f"{state}['_forward_pre_hooks']"):
            return []
        hooks = reader.load(f"tuple({state}['_forward_pre_hooks'].values())")
        if all(_is_weight_hook(machine, hook) for hook in hooks):
            return list(hooks)
    raise Stop(f"{name} has a hook", _REMOVE_IT)


def _is_weight_hook(machine: Machine, hook: Any) -> bool:
    if not isinstance(hook, _WEIGHT_HOOKS):
        return False
    code = getattr(machine.reader.member(type(hook), "__call__"), "__code__", None)
    return code is not None and code.co_filename.startswith(TORCH_FOLDER)


def _is_pytorchs_layer_code(function: Any) -> bool:
    return inspect.isfunction(function) and function.__code__.co_filename.startswith(
        f"{TORCH_FOLDER}nn/modules/"
    )


def _is_stock(machine: Machine, module: nn.Module, forward: Any) -> bool:
    """Whether a call of the module runs only PyTorch's code, or ours."""
    if type(forward) is not Bound or forward.instance is not module:
        return False
    is_ours = is_defined_in(forward.function, inspect.getmodule(DilatedResidualBlock))
    if not (is_ours or _is_pytorchs_layer_code(forward.function)):
        return False
    machine.reader.code(forward.function)
    # A subclass can also take over through a private method that the forward calls.
    return not any(
        name.startswith("_") and not name.startswith("__") and inspect.isfunction(member)
        for cls in type(module).__mro__
        if not cls.__module__.startswith(("torch.", "atrous."))
        for name, member in vars(cls).items()
    )


def require_stock(machine: Machine, module: Any) -> None:
    """Stops unless a call of the module is free of the user's code."""
    _weight_hooks(machine, module)
    if not _is_stock(machine, module, attribute(machine, module, "forward")):
        raise Stop(f"{_name(machine, module)} is a custom layer inside a stock one")
    _require_stock_children(machine, module)


def _require_stock_children(machine: Machine, module: nn.Module) -> None:
    children = machine.reader.contents(machine.reader.state(module, "_modules"))
    for name, child in children.items():
        if child is not None and name != "parametrizations":
            require_stock(machine, child)


def _record_layer(
    machine: Machine, module: nn.Module, args: Args, kwargs: Kwargs, has_hooks: bool
) -> Any:
    reader, recorder = machine.reader, machine.recorder
    is_norm = type(module) in NORM_TYPES and len(args) == 1 and not (kwargs or has_hooks)
    is_norm = is_norm and not reader.has(reader.state(module), "_check_input_dim")
    if not is_norm:
        _require_stock_children(machine, module)
    is_ours = isinstance(module, DilatedResidualBlock) and not has_hooks
    if is_ours and (result := follow_block(machine, module, args, kwargs)) is not None:
        return result
    shape = _SHAPES.get(type(module)) if args else None
    is_pure = shape is RESIZES and not has_hooks
    return recorder.record(
        Kind.NORM if is_norm else Kind.PURE if is_pure else Kind.OTHER,
        _node(machine, module),
        recorder.encode(args),
        is_norm,
        kwargs={key: recorder.encode(value) for key, value in kwargs.items()},
        detail=shape,
        has_buffers=shape is None,
        label=type(module).__name__,
    )
