"""Says what a PyTorch call does, however it is spelled."""

import functools
import numbers
import operator
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch.nn import functional

from atrous._fuse import convolutions
from atrous._fuse.graph import Convolution, Kind, Node, Obstacle, StockConvolution
from atrous._layer import LEAKY_RELU, RELU, Activation

# Each entry lists a call's parameters with their defaults.
_INPUT: dict[str, Any] = {"input": None}
_DROPOUT = {**_INPUT, "p": 0.5, "training": True, "inplace": False, "train": True}
PARAMETERS: dict[str, dict[str, Any]] = {
    "conv1d": convolutions.PARAMETERS,
    "batch_norm": {
        **dict.fromkeys(("input", "running_mean", "running_var", "weight", "bias")),
        "training": False,
        "momentum": 0.1,
        "eps": 1e-5,
    },
    "relu": {**_INPUT, "inplace": False},
    "leaky_relu": {**_INPUT, "negative_slope": 0.01, "inplace": False},
    "add": {**_INPUT, "other": None},
    "pad": {**_INPUT, "pad": None, "mode": "constant", "value": None},
    "getitem": {**_INPUT, "index": None},
    "contiguous": _INPUT,
    **dict.fromkeys(("dropout", "dropout1d", "dropout2d"), _DROPOUT),
}
_PURE = {"getitem", "narrow", "pad", "conv1d", "add", "sub", "mul", "truediv", "neg"}


@dataclass(frozen=True)
class Meaning:
    kind: Kind
    detail: Any = None
    in_place: bool = False


def call_name(target: Any) -> str:
    if target is operator.iadd:
        return "add_"
    if isinstance(target, FunctionType):
        return target.__code__.co_name
    return target if isinstance(target, str) else str(getattr(target, "__name__", ""))


@functools.cache
def _results(name: str) -> frozenset[str]:
    """The result types with tensors of ATen's operator `name`, unless it reshapes its input."""
    packet = None if name.startswith("__") else getattr(torch.ops.aten, name, None)
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return frozenset()
    overloads = [getattr(packet, overload) for overload in packet.overloads()]
    if any(torch.Tag.inplace_view in overload.tags for overload in overloads):
        return frozenset()
    types = (" ".join(str(r.type) for r in overload._schema.returns) for overload in overloads)
    return frozenset(result for result in types if "Tensor" in result)


def returns_tensors(name: str) -> bool:
    return bool(_results(name))


def returns_one_tensor(name: str) -> bool:
    return _results(name) == {"Tensor"}


def _bind(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    return (
        convolutions.bind(PARAMETERS[name], args, kwargs) if name in PARAMETERS and args else None
    )


def is_idle_dropout(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    name = call_name(target).removesuffix("_")
    call = _bind(name, args, kwargs) if name.startswith("dropout") else None
    if call is None or not isinstance(call["p"], int | float) or not 0 <= call["p"] <= 1:
        return False
    return call["training"] is False or call["train"] is False or call["p"] == 0


def classify(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Meaning:
    spelled = call_name(target)
    name = spelled.removesuffix("_")
    call = _bind(name, args, kwargs)
    if call is not None and type(call.get("inplace", False)) is not bool:
        return Meaning(Kind.OTHER)
    in_place = spelled != name or (call is not None and bool(call.get("inplace")))
    weight = args[1] if len(args) > 1 else kwargs.get("weight")
    if name == "conv_transpose1d" and args and isinstance(weight, Node):
        return Meaning(Kind.STOCK_CONV, StockConvolution(weight, True, convolutions.TRANSPOSED))
    if call is not None and name == "add":
        return Meaning(Kind.ADD, in_place=in_place)
    if call is not None and isinstance(call["input"], Node):
        if name == "conv1d" and isinstance(call["weight"], Node):
            return _convolution(call)
        if target is functional.batch_norm and _is_valid_norm(call):
            return Meaning(Kind.NORM, tuple(call.values())[1:])
        if name == "contiguous":
            return Meaning(Kind.CONTIGUOUS)
        if (activation := _activation(name, call)) is not None:
            return Meaning(Kind.ACTIVATION, activation, in_place)
        if name == "pad" and (meaning := _padding(call)):
            return meaning
        if name == "getitem" and (trimmed := _trimmed(call["index"])):
            return Meaning(Kind.TRIM, trimmed)
    return Meaning(Kind.PURE if spelled in _PURE else Kind.OTHER)


def describe(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    call = _bind(name, args, kwargs) if name == "pad" else None
    return name if call is None else f"{call['mode']} padding"


def _is_valid_norm(call: dict[str, Any]) -> bool:
    options = type(call["training"]), type(call["momentum"]), type(call["eps"])
    statistics = isinstance(call["running_mean"], Node) + isinstance(call["running_var"], Node)
    has_statistics = statistics == 2 or (statistics == 0 and call["training"] is True)
    return options == (bool, float, float) and has_statistics


def _activation(name: str, call: dict[str, Any]) -> Activation | None:
    if name == "relu":
        return RELU
    slope = call.get("negative_slope")
    # At a slope of 0 PyTorch turns an infinity into NaN, and masks gradients unlike ReLU.
    is_leaky = isinstance(slope, numbers.Real) and 1e-30 < float(slope) < 1e30
    return Activation(LEAKY_RELU, float(call["negative_slope"])) if is_leaky else None


def _convolution(call: dict[str, Any]) -> Meaning:
    found = convolutions.geometry(call)
    if isinstance(found, Obstacle):
        return Meaning(Kind.STOCK_CONV, StockConvolution(call["weight"], False, found))
    return Meaning(Kind.CONV, Convolution(call["weight"], call["bias"], *found))


def _padding(call: dict[str, Any]) -> Meaning | None:
    sides = call["pad"]
    if call["mode"] != "constant" or call["value"] not in (None, 0):
        return None
    if not isinstance(sides, tuple | list) or [type(side) for side in sides] != [int, int]:
        return None
    if min(sides) >= 0:
        return Meaning(Kind.PAD, tuple(sides))
    return Meaning(Kind.TRIM, (-sides[0], -sides[1])) if max(sides) <= 0 else None


def length_slice(index: Any) -> slice | None:
    """The slice in `[:, :, slice]` or `[..., slice]`."""
    if type(index) is not tuple or index[:-1] not in ((...,), (slice(None), slice(None))):
        return None
    return index[-1] if type(index[-1]) is slice and index[-1].step in (None, 1) else None


def _trimmed(index: Any) -> tuple[int, int] | None:
    positions = length_slice(index)
    if positions is None:
        return None
    start, stop = positions.start or 0, positions.stop
    if type(start) is not int or start < 0:
        return None
    if stop is None:
        return start, 0
    return (start, -stop) if type(stop) is int and stop < 0 else None
