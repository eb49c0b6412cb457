"""The calls that a network can stand for, each in one form for all its spellings."""

import numbers
from typing import Any, NamedTuple

from atrous import _layer
from atrous._fuse import convolutions
from atrous._fuse.graph import CONVOLUTIONS, MAKE_A_TENSOR, Kind, Node, nodes_in
from atrous._fuse.matching import Block
from atrous._layer import IDENTITY, Activation
from atrous._network import PADDING_MODES

_PLAIN_ACTIVATIONS = {"silu": _layer.SILU, "tanh": _layer.TANH, "sigmoid": _layer.SIGMOID}
_GELUS = {"none": _layer.GELU, "tanh": _layer.GELU_TANH}
_FILLS = {"zeros_like": 0.0, "ones_like": 1.0}
_RANGE = 1e-30, 1e30  # Of constants, which a network holds in float32.


class Operation(NamedTuple):
    """`translation` has a method for each name."""

    node: Node  # The call that gives the result.
    name: str
    operands: tuple[Any, ...]  # Tensors that may vary with the input, and numbers.
    options: dict[str, Any]  # Constants, sizes and weights.
    norm: Node | None = None  # The BatchNorm that it begins with.
    is_spelled_out: bool = False  # Out of several calls.

    @property
    def tensors(self) -> list[Node]:
        return list(nodes_in(self.operands))

    @property
    def is_free(self) -> bool:
        """Whether PyTorch can repeat it from its operand at next to no cost."""
        return self.node.kind in (Kind.TRIM, Kind.CONTIGUOUS, Kind.VIEW) or self.name == "fill"

    def describe(self) -> str:
        """Empty for a step that computes nothing."""
        if self.name == "conv":
            return convolutions.describe(self.options["geometry"], self.options["geometry"].padding)
        if self.name == "activate":
            is_leaky = self.node.kind is Kind.ACTIVATION
            return str(self.node.detail.name() if is_leaky else self.options["label"])
        if self.name == "pad":
            return f"{self.options['mode']} padding"
        return "" if self.is_free or self.name == "exp" else self.name


def is_number(value: Any) -> bool:
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        return False
    return value == 0 or _RANGE[0] < abs(float(value)) < _RANGE[1]


def is_tensor(value: Any) -> bool:
    return isinstance(value, Node) and value.kind is not Kind.SIZE


def operation_of(node: Node) -> Operation | None:
    """None for a call that no network can stand for, whatever its operands turn out to be."""
    if node.kind in (Kind.ADD, Kind.STEP) and "other" in node.call.options:
        return _arithmetic(node, node.call.name, node.source, node.call.options["other"])
    if node.kind is Kind.STEP and node.call.name == "clone":
        return _arithmetic(node, "mul", node.source, 1)
    found = _name_and_options(node) if node.args and is_tensor(node.source) else None
    norm = node if node.kind is Kind.NORM else None
    return None if found is None else Operation(node, found[0], (node.source,), found[1], norm)


def operations_of(block: Block) -> list[Operation]:
    """Its convolution takes the norm, the activation before it and all changes of padding."""
    conv, *later = map(operation_of, block.nodes[block.nodes.index(block.conv) :])
    known = [operation for operation in later if operation is not None]
    if conv is None or len(known) != len(later):
        return []
    pre = IDENTITY if block.pre is None else block.pre.detail
    lead_in = {"has_norm": block.norm is not None, "pre": pre, "padding": block.extra_padding}
    first = Operation(block.conv, "conv", (block.x,), conv.options | lead_in, block.norm)
    return [
        first,
        *(op._replace(options={"sides": ()}) if op.name == "crop" else op for op in known),
    ]


def activation(kind: int, label: str, parameter: float = 1.0) -> tuple[str, dict[str, Any]]:
    return "activate", {"activation": Activation(kind, float(parameter)), "label": label}


def _name_and_options(node: Node) -> tuple[str, dict[str, Any]] | None:
    if node.kind in CONVOLUTIONS:
        found, weight, bias = node.detail.geometry, node.detail.weight, node.detail.bias
        is_known = found is not None and (bias is None or is_tensor(bias))
        return ("conv", {"geometry": found, "weight": weight, "bias": bias}) if is_known else None
    if node.kind is Kind.NORM:
        return "norm", {}
    if node.kind is Kind.ACTIVATION:
        return "activate", {"activation": node.detail}
    if node.kind is Kind.PAD:
        return "pad", {"sides": node.detail, "mode": "constant"}
    if node.kind is Kind.TRIM:
        return "crop", {"sides": node.detail}
    if node.kind is Kind.CONTIGUOUS:
        return "contiguous", {}
    name, options = node.call
    if name == "dropout":
        # The numbers that PyTorch draws depend on the strides, and a view's aren't known.
        is_known = type(options["p"]) is float and 0 < options["p"] < 1 and _is_dense(node.source)
        return (name, options) if is_known else None
    if node.kind is Kind.VIEW:
        return None if any(nodes_in(options)) else (name, options)
    return _step(node, name, options) if node.kind is Kind.STEP else None


def _step(node: Node, name: str, options: dict[str, Any]) -> tuple[str, dict[str, Any]] | None:
    weights = [options.get(key) for key in ("weight", "bias")]
    constants = {key: value for key, value in options.items() if key not in ("weight", "bias")}
    if name == "pad":
        return _padding(**options)
    if any(nodes_in(constants)) or not all(w is None or is_tensor(w) for w in weights):
        return None
    if name in _PLAIN_ACTIVATIONS:
        return activation(_PLAIN_ACTIVATIONS[name], name)
    if name == "gelu" and options["approximate"] in tuple(_GELUS):
        return activation(_GELUS[options["approximate"]], name)
    if name == "elu" and is_number(options["alpha"]):
        return activation(_layer.ELU, name, options["alpha"])
    if name in _FILLS:
        return "fill", {"value": _FILLS[name]}
    if name in ("softmax", "log_softmax"):
        is_plain = type(options["_stacklevel"]) is int and options["dtype"] is None
        return (name, {"dim": options["dim"]}) if is_plain else None
    if name in ("group_norm", "layer_norm"):
        return (name, options) if is_number(options["eps"]) and options["eps"] >= 0 else None
    has_its_weight = name in ("prelu", "linear") and weights[0] is not None
    is_known = has_its_weight or name in ("glu", "neg", "square")
    return (name, options) if is_known or (name == "exp" and _is_filled(node.source)) else None


def _is_dense(node: Node) -> bool:
    if node.in_place:
        return _is_dense(node.source)
    return node.kind in (*MAKE_A_TENSOR, Kind.CONTIGUOUS) or node.call.name == "dropout"


def _is_filled(node: Node) -> bool:
    name = node.call.name
    return name in _FILLS or (name == "neg" and _is_filled(node.source))


def _padding(pad: Any, mode: Any, value: Any) -> tuple[str, dict[str, Any]] | None:
    if type(pad) not in (tuple, list) or mode not in PADDING_MODES or value not in (None, 0):
        return None
    sides, others = tuple(pad[:2]), list(pad[2:])
    are_sizes = all(type(n) is int or (isinstance(n, Node) and not is_tensor(n)) for n in sides)
    is_last_only = not others or (mode == "constant" and others in ([0] * 2, [0] * 4))
    is_known = len(sides) == 2 and are_sizes and is_last_only
    return ("pad", {"sides": sides, "mode": mode}) if is_known else None


def _arithmetic(node: Node, name: str, first: Any, second: Any) -> Operation | None:
    if name == "pow":
        is_small = is_tensor(first) and is_number(second) and second in (2, 3)
        return (
            Operation(node, "square" if second == 2 else "cube", (first,), {}) if is_small else None
        )
    if not all(is_tensor(value) or is_number(value) for value in (first, second)):
        return None
    if name == "div" and (is_number(first) or (is_number(second) and second == 0)):
        return None
    return Operation(node, name, (first, second), {})
