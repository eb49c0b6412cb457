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
from atrous._fuse.graph import Call, Convolution, Kind, Node
from atrous._layer import LEAKY_RELU, RELU, Activation

# Each entry lists a call's parameters with their defaults.
_INPUT: dict[str, Any] = {"input": None}
_DROPOUT = {**_INPUT, "p": 0.5, "training": True, "inplace": False, "train": True}
_BINARY = {**_INPUT, "other": None}
_SOFTMAX = {**_INPUT, "dim": None, "_stacklevel": 3, "dtype": None}
_AFFINE = {"weight": None, "bias": None, "eps": 1e-5}
_PLAIN_FUNCTIONS = (
    *("tanh", "sigmoid", "sin", "cos", "exp", "log", "erf", "sqrt", "rsqrt", "reciprocal"),
    *("neg", "square", "ceil", "floor", "zeros_like", "ones_like", "clone"),
)
# These keep their input's shape.
SAME_SHAPE: dict[str, dict[str, Any]] = {
    **dict.fromkeys(_PLAIN_FUNCTIONS, _INPUT),
    "silu": {**_INPUT, "inplace": False},
    "elu": {**_INPUT, "alpha": 1.0, "inplace": False},
    "gelu": {**_INPUT, "approximate": "none"},
    "prelu": {**_INPUT, "weight": None},
    "group_norm": {**_INPUT, "num_groups": None, **_AFFINE},
    "layer_norm": {**_INPUT, "normalized_shape": None, **_AFFINE},
    **dict.fromkeys(("softmax", "log_softmax"), _SOFTMAX),
}
ARITHMETIC = dict.fromkeys(("add", "sub", "mul", "div", "pow"), _BINARY)
_STEPS: dict[str, dict[str, Any]] = {
    **SAME_SHAPE,
    **ARITHMETIC,
    "pad": {**_INPUT, "pad": None, "mode": "constant", "value": None},
    "linear": {**_INPUT, "weight": None, "bias": None},
    "glu": {**_INPUT, "dim": -1},
    "mean": {**_INPUT, "dim": None, "keepdim": False},
    "var": {**_INPUT, "dim": None, "unbiased": True, "keepdim": False, "correction": None},
    "_weight_norm": {**_INPUT, "g": None, "dim": 0},
}
_VIEWS: dict[str, dict[str, Any]] = {
    "transpose": {**_INPUT, "dim0": None, "dim1": None},
    "chunk": {**_INPUT, "chunks": None, "dim": 0},
    "split": {**_INPUT, "sizes": None, "dim": 0},
}
PARAMETERS: dict[str, dict[str, Any]] = {
    **convolutions.PARAMETERS,
    **_STEPS,
    **_VIEWS,
    "batch_norm": {
        **dict.fromkeys(("input", "running_mean", "running_var", "weight", "bias")),
        "training": False,
        "momentum": 0.1,
        "eps": 1e-5,
    },
    "relu": {**_INPUT, "inplace": False},
    "leaky_relu": {**_INPUT, "negative_slope": 0.01, "inplace": False},
    "getitem": {**_INPUT, "index": None},
    "unsqueeze": {**_INPUT, "dim": None},
    "contiguous": _INPUT,
    **dict.fromkeys(("dropout", "dropout1d", "dropout2d"), _DROPOUT),
}
_SYNONYMS = {
    **dict.fromkeys(("truediv", "true_divide", "divide"), "div"),
    "multiply": "mul",
    "subtract": "sub",
    "negative": "neg",
    "swapaxes": "transpose",
}
_IN_PLACE = {getattr(operator, f"i{name}"): name for name in ("add", "sub", "mul", "truediv")}
_PURE = {
    *PARAMETERS.keys() - {"batch_norm", "dropout", "dropout1d", "dropout2d"},
    *("narrow", "permute", "squeeze", "view", "reshape", "expand", "flatten", "t", "flip", "cat"),
    *("to", "type_as", "float", "half", "long", "int", "detach", "sum", "zeros", "ones"),
    *("floordiv", "mod", "eq", "ne", "lt", "le", "gt", "ge", "abs", "clamp", "stack"),
}
_EVERYTHING = slice(None)


@dataclass(frozen=True)
class Meaning:
    kind: Kind
    detail: Any = None
    in_place: bool = False


def call_name(target: Any) -> str:
    if target in _IN_PLACE:
        return f"{_IN_PLACE[target]}_"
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
    in_place, name = spelled != name, _SYNONYMS.get(name, name)
    call = _bind(name, args, kwargs)
    if call is not None and type(call.get("inplace", False)) is not bool:
        return Meaning(Kind.OTHER)
    in_place = in_place or (call is not None and bool(call.get("inplace")))
    if call is not None and (isinstance(call["input"], Node) or name in ARITHMETIC):
        if target is functional.batch_norm and _is_valid_norm(call):
            return Meaning(Kind.NORM, tuple(call.values())[1:])
        if meaning := _known(name, call, in_place):
            return meaning
    if in_place or name not in _PURE:
        return Meaning(Kind.OTHER)
    if name == "permute" and _swaps_the_last_axes(listed(args[1:])) and not kwargs:
        return Meaning(Kind.VIEW, Call("transpose", {"dim0": 1, "dim1": 2}))
    is_understood = call is not None or name not in PARAMETERS
    return Meaning(Kind.PURE, Call(name, call or {}) if is_understood else None)


def _known(name: str, call: dict[str, Any], in_place: bool) -> Meaning | None:
    options = {key: value for key, value in call.items() if key not in ("input", "inplace")}
    if name in convolutions.PARAMETERS and isinstance(call["weight"], Node):
        found = convolutions.geometry(call)
        kind = Kind.CONV if found and found.fits_a_block else Kind.OTHER_CONV
        return Meaning(kind, Convolution(call["weight"], call["bias"], name != "conv1d", found))
    if name == "contiguous":
        return Meaning(Kind.CONTIGUOUS)
    if name == "dropout" and call["training"] is call["train"] is True:
        # It draws random numbers, so nothing may pass it.
        return Meaning(Kind.OTHER, Call(name, {"p": call["p"]}), in_place)
    if (activation := _activation(name, call)) is not None:
        return Meaning(Kind.ACTIVATION, activation, in_place)
    if name == "pad" and (meaning := _padding(call)):
        return meaning
    if name == "getitem":
        return _indexing(call["input"], call["index"])
    if name in _STEPS:
        return Meaning(Kind.ADD if name == "add" else Kind.STEP, Call(name, options), in_place)
    return Meaning(Kind.VIEW, Call(name, options)) if name in _VIEWS else None


def listed(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The items of `f(1, 2)` or of `f((1, 2))`."""
    return tuple(args[0]) if len(args) == 1 and isinstance(args[0], tuple | list) else args


def _swaps_the_last_axes(axes: tuple[Any, ...]) -> bool:
    return all(type(axis) is int for axis in axes) and axes in ((0, 2, 1), (0, -1, -2), (0, -1, 1))


def is_pieces(node: Any) -> bool:
    """Whether it is the tuple that `chunk` or `split` returns."""
    is_view = isinstance(node, Node) and node.kind is Kind.VIEW
    return is_view and node.call.name in ("chunk", "split", "unpack")


def _indexing(source: Node, index: Any) -> Meaning | None:
    if is_pieces(source):
        return Meaning(Kind.VIEW, Call("piece", {"index": index})) if type(index) is int else None
    if trimmed := _trimmed(index):
        return Meaning(Kind.TRIM, trimmed)
    if type(index) is not tuple or len(index) < 2 or type(index[1]) is not slice:
        return None
    others, picked = (index[0], *index[2:]), index[1]
    if others not in ((_EVERYTHING,), (_EVERYTHING, _EVERYTHING), (_EVERYTHING, ...)):
        return None
    is_constant = all(bound is None or type(bound) is int for bound in (picked.start, picked.stop))
    is_run = is_constant and picked.step in (None, 1)
    return Meaning(Kind.VIEW, Call("channels", {"picked": picked})) if is_run else None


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
