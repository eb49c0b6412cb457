"""Finds the steps that models spell out of several calls: Snake, GELU, norms, and sums of lists."""

import math
from dataclasses import dataclass
from typing import Any

from atrous import _layer
from atrous._fuse.graph import Graph, Kind, Node, stacked_terms
from atrous._fuse.operations import Operation, activation, is_number, is_tensor

_CONSTANT_TOLERANCE = 1e-7  # Models write sqrt(2 / pi) and the like with eight digits or more.
_GELU_CUBIC = 0.044715


@dataclass
class Compound:
    operation: Operation
    nodes: list[Node]  # In the order that they run.


class _NoMatch(Exception):
    pass


def _expect(condition: object) -> None:
    if not condition:
        raise _NoMatch


def _name(value: Any) -> str:
    is_step = isinstance(value, Node) and value.kind in (Kind.STEP, Kind.ADD)
    return value.call.name if is_step else ""


class _Reading:
    """One attempt to read the calls before a node as a formula."""

    def __init__(self) -> None:
        self.nodes: set[Node] = set()

    def take(self, node: Any, name: str) -> tuple[Any, ...]:
        """The operands of `node`, which must be a call of that name."""
        _expect(_name(node) == name)
        self.nodes.add(node)
        options = node.call.options
        return (node.source, options["other"]) if "other" in options else (node.source,)

    def power(self, node: Any, exponent: int) -> Any:
        """The base."""
        if _name(node) == "pow":
            base, found = self.take(node, "pow")
            _expect(is_number(found) and found == exponent)
            return base
        if _name(node) == "square" and exponent == 2:
            return self.take(node, "square")[0]
        constant, bases, divisors = self.factors(node)
        _expect(constant == 1 and not divisors and bases == bases[:1] * exponent)
        return bases[0]

    def plus_constant(self, node: Any) -> tuple[Any, float]:
        """Anything is itself plus 0."""
        if _name(node) == "add":
            terms = node.source, node.call.options["other"]
            for term, constant in (terms, terms[::-1]):
                if is_number(constant):
                    self.nodes.add(node)
                    return term, float(constant)
        return node, 0.0

    def factors(self, node: Any, *atoms: Node) -> tuple[float, list[Node], list[Node]]:
        """A product's constant, tensors and divisors. `atoms` and shared results stay whole."""
        constant, above, below = 1.0, list[Node](), list[Node]()
        waiting = [(node, True)]
        while waiting:
            value, is_above = waiting.pop()
            name = _name(value)
            is_inner = value is node or (name and len(value.users) == 1)
            if is_number(value):
                _expect(value != 0)
                constant *= float(value) if is_above else 1 / float(value)
            elif name in ("mul", "div", "reciprocal") and is_inner and value not in atoms:
                *first, last = self.take(value, name)
                waiting += [(factor, is_above) for factor in first]
                waiting.append((last, is_above == (name == "mul")))
            else:
                _expect(is_tensor(value))
                (above if is_above else below).append(value)
        return constant, above, below

    def snake(self, root: Node, order: int) -> Operation:
        """x + sin(alpha * x)^2 / (beta + eps)"""
        x, wave = self.take(root, "add")[::order]
        constant, above, below = self.factors(wave)
        _expect(constant == 1 and len(below) == 1 and above)
        is_spelled_out = len(above) == 2 and above[0] is above[1]
        _expect(is_spelled_out or len(above) == 1)
        (angle,) = self.take(above[0] if is_spelled_out else self.power(above[0], 2), "sin")
        factors = list(self.take(angle, "mul"))
        _expect(x in factors and all(map(is_tensor, factors)))
        factors.remove(x)
        beta, eps = self.plus_constant(below[0])
        return Operation(root, "snake", (x, factors[0], beta), {"eps": eps})

    def gelu(self, root: Node, order: int) -> Operation:
        """x / 2 * (1 + erf(x / sqrt(2))), or its approximation by tanh."""
        _expect(_name(root) in ("mul", "div"))
        constant, above, below = self.factors(root)
        _expect(constant == 0.5 and len(above) == 2 and not below)
        x, gate = above[::order]
        curve, one = self.plus_constant(gate)
        _expect(one == 1 and _name(curve) in ("erf", "tanh"))
        scale, inner, below = self.factors(self.take(curve, _name(curve))[0], x)
        _expect(len(inner) == 1 and not below)
        if _name(curve) == "erf":
            _expect(inner[0] is x and _is_close(scale, math.sqrt(0.5)))
            name, options = activation(_layer.GELU, "gelu")
        else:
            terms = list(self.take(inner[0], "add"))
            _expect(x in terms and _is_close(scale, math.sqrt(2 / math.pi)))
            terms.remove(x)
            weight, cube, below = self.factors(terms[0], x)
            is_cube = cube == [x] * 3 or (len(cube) == 1 and self.power(cube[0], 3) is x)
            _expect(is_cube and not below and weight == _GELU_CUBIC)
            name, options = activation(_layer.GELU_TANH, "gelu")
        return Operation(root, name, (x,), options)

    def norm(self, root: Node, order: int) -> Operation:
        """(x - mean(x)) / sqrt(variance(x) + eps)"""
        is_quotient = _name(root) == "div" and order == 1
        centred, spread = self.take(root, "div" if is_quotient else "mul")[::order]
        x, axes = self._centred(centred)
        if _name(spread) == "pow":
            padded, exponent = self.take(spread, "pow")
            _expect(is_number(exponent) and exponent == (0.5 if is_quotient else -0.5))
        else:
            (padded,) = self.take(spread, "sqrt" if is_quotient else "rsqrt")
        variance, eps = self.plus_constant(padded)
        if _name(variance) == "var":
            options = variance.call.options
            is_biased = options["correction"] == 0 or (
                options["correction"] is None and options["unbiased"] is False
            )
            _expect(is_biased and self._reduced(variance, "var") == (x, axes))
        else:
            squares, over = self._reduced(variance, "mean")
            _expect(over == axes and self._centred(self.power(squares, 2)) == (x, axes))
        _expect(eps >= 0)
        return Operation(root, "spelled_norm", (x,), {"axes": axes, "eps": eps})

    def total(self, root: Node, order: int) -> Operation:
        """stack(terms).sum(0), or their mean."""
        terms = stacked_terms(root)
        _expect(len(terms) > 1 and all(map(is_tensor, terms)))
        self.nodes |= {root, root.source}
        return Operation(root, "total", terms, {"is_mean": root.call.name == "mean"})

    def _centred(self, node: Any) -> tuple[Node, frozenset[int]]:
        x, mean = self.take(node, "sub")
        source, axes = self._reduced(mean, "mean")
        _expect(source is x)
        return x, axes

    def _reduced(self, node: Any, name: str) -> tuple[Node, frozenset[int]]:
        (source,) = self.take(node, name)
        given = node.call.options["dim"]
        axes = given if isinstance(given, tuple | list) else (given,)
        _expect(all(type(axis) is int and -3 <= axis < 3 for axis in axes))
        _expect(node.call.options["keepdim"] is True)
        return source, frozenset(axis % 3 for axis in axes)


def _is_close(value: float, exact: float) -> bool:
    return math.isclose(value, exact, rel_tol=_CONSTANT_TOLERANCE)


def find_compounds(graph: Graph, taken: set[Node]) -> list[Compound]:
    """Among the nodes that aren't `taken`."""
    position = {node: i for i, node in enumerate(graph.nodes)}
    compounds, taken = [], set(taken)
    for root in graph.nodes:
        for formula, order in _FORMULAS.get(root.call.name, ()):
            reading = _Reading()
            try:
                operation = formula(reading, root, order)
            except _NoMatch:
                continue
            nodes = sorted(reading.nodes, key=position.__getitem__)
            span = graph.nodes[position[nodes[0]] : position[root] + 1]
            if taken.isdisjoint(nodes) and _stands_alone(operation, reading.nodes, span):
                compounds.append(Compound(operation._replace(is_spelled_out=True), nodes))
                taken.update(nodes)
                break
    return compounds


def _stands_alone(operation: Operation, nodes: set[Node], span: list[Node]) -> bool:
    """Whether only its result is seen, and all its calls can wait until the last."""
    is_hidden = all(nodes.issuperset(node.users) for node in nodes - {operation.node})
    writes = any(
        node.kind in (Kind.OTHER, Kind.NORM)
        or (node.in_place and not (node.source in nodes and len(node.source.users) == 1))
        for node in span
    )
    return is_hidden and not writes and nodes.isdisjoint(operation.tensors)


_IN_EITHER_ORDER = [
    (f, order) for f in (_Reading.snake, _Reading.gelu, _Reading.norm) for order in (1, -1)
]
# By the name of their last call.
_FORMULAS = {
    **dict.fromkeys(("add", "mul", "div"), _IN_EITHER_ORDER),
    **dict.fromkeys(("sum", "mean"), ((_Reading.total, 1),)),
}
