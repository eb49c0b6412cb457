"""Reads the options of a call of `conv1d`."""

import numbers
from typing import Any

from atrous._fuse.graph import Obstacle

PARAMETERS: dict[str, Any] = {
    **dict.fromkeys(("input", "weight", "bias")),
    "stride": 1,
    "padding": 0,
    "dilation": 1,
    "groups": 1,
}
TRANSPOSED = Obstacle("it is transposed", "Upsampling followed by a Conv1d would be fused.")


def bind(
    parameters: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any] | None:
    """Each parameter's value, given its default. None if the arguments don't fit."""
    if len(args) > len(parameters) or not kwargs.keys() <= set(list(parameters)[len(args) :]):
        return None
    return {**parameters, **dict(zip(parameters, args, strict=False)), **kwargs}


def geometry(call: dict[str, Any]) -> tuple[int, tuple[int, int] | None] | Obstacle:
    """The dilation and the padding (None for "same"), or why our kernels can't run the call."""
    for option in ("stride", "groups"):
        if (value := _single(call[option])) != 1:
            reason = f"{option} is {'not a constant' if value is None else value}"
            return Obstacle(reason, f"Only convolutions with {option}=1 are fused.")
    dilation, spelled = _single(call["dilation"]), call["padding"]
    named = spelled if isinstance(spelled, str) else None
    padding = 0 if named in ("same", "valid") else _single(spelled)
    if dilation is None or dilation < 1 or padding is None or padding < 0:
        reason = "its dilation or padding is negative or varies"
        return Obstacle(reason, "Give it constants that don't depend on the input's shape.")
    return dilation, None if named == "same" else (padding, padding)


def _single(value: Any) -> int | None:
    if isinstance(value, tuple | list) and len(value) == 1:
        value = value[0]
    is_integer = not isinstance(value, bool) and isinstance(value, numbers.Integral)
    return int(value) if is_integer else None
