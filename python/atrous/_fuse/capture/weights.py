"""Reads weights that a hook or a parametrization computes anew for each call."""

from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling
from torch.nn.utils import parametrizations, parametrize
from torch.nn.utils.weight_norm import WeightNorm

from atrous._fuse.capture.machine import Machine
from atrous._fuse.capture.values import Symbol
from atrous._fuse.graph import Call, Kind, Node
from atrous._interception import is_intercepted, weight_norm_is_stock


def parametrized_weight(machine: Machine, module: nn.Module, name: str) -> Symbol:
    """Plain weight norm becomes the one call that it comes to, which is several times as quick."""
    reader, guards, name_of = machine.reader, machine.guards, machine.guards.source.name
    is_for_a_compiler = is_compiling() or reader.has_placeholders
    if is_for_a_compiler or not guards.decide(f"{name_of(weight_norm_is_stock)}()", compiled=False):
        return current_weight(machine, module, name)
    guards.compilable = False
    found = guards.read(f"{name_of(_direction_and_gain)}({reader.variable(module)}, {name!r})")
    if guards.decide(f"{found} is None"):
        return current_weight(machine, module, name)
    operands = (reader.load(f"{found}[0]"), reader.load(f"{found}[1]"), 0)
    weight: Symbol = machine.recorder.call(torch._weight_norm, operands, {})
    return weight


def _direction_and_gain(module: nn.Module, name: str) -> tuple[Any, Any] | None:
    """None unless reading the weight only runs weight norm, over its first axis."""
    steps = module.__dict__["_modules"]["parametrizations"].__dict__["_modules"][name]
    state = steps.__dict__
    first, originals = state["_modules"].get("0"), state["_parameters"]
    direction, gain = originals.get("original1"), originals.get("original0")
    is_plain = (
        type(steps) is parametrize.ParametrizationList
        and type(first) is parametrizations._WeightNorm
        and len(state["_modules"]) == 1
        and first.dim == 0
        and type(direction) is type(gain) is nn.Parameter
        and "original0" not in state
        and "original1" not in state
    )
    is_seen = not is_plain or is_intercepted(steps) or is_intercepted(first)
    return None if is_seen else (direction, gain)


def current_weight(machine: Machine, module: nn.Module, name: str) -> Symbol:
    """It is read where the forward reads it."""
    owner = Node(machine.reader.variable(module), Kind.INPUT)
    detail = Call("parametrization", {}) if parametrize.is_parametrized(module, name) else None
    weight = machine.recorder.record(Kind.WEIGHT, getattr, (owner, name), True, detail=detail)
    machine.recorder.sizes.shape_probes[weight.node] = _direction(machine, module, name)
    return weight


def _direction(machine: Machine, module: Any, name: str) -> tuple[str, str]:
    """A test for weight norm, and an expression for its direction, which has the weight's shape."""
    variable, name_of = machine.reader.variable(module), machine.guards.source.name
    if parametrize.is_parametrized(module, name):
        steps, normed = f"{variable}.parametrizations[{name!r}]", parametrizations._WeightNorm
        return f"len({steps}) == 1 and type({steps}[0]) is {name_of(normed)}", f"{steps}.original1"
    hooks = f"{variable}._forward_pre_hooks.values()"
    test = f"[type(h) is {name_of(WeightNorm)} and h.name for h in {hooks}] == [{name!r}]"
    return test, f"{variable}.{name}_v"
