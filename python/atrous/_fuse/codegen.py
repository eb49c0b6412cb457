"""Writes the guards and the graph as one straight-line Python function."""

from collections.abc import Callable
from typing import Any

import torch

from atrous._block import run_block
from atrous._fuse import runtime
from atrous._fuse.graph import Graph, Kind, Node
from atrous._fuse.guards import Guards
from atrous._fuse.patterns import Block, may_change


class Outcome:
    """What a program returns in place of the forward's result."""


MISS = Outcome()  # A guard failed, and nothing has run.
AS_WRITTEN = Outcome()  # The guards held, and the module's own forward should run.

# Takes the module, its arguments, and whether the call is outside torch.compile.
Program = Callable[[torch.nn.Module, tuple[Any, ...], dict[str, Any], bool], Any]

_NAMES = {
    "MISS": MISS,
    "AS_WRITTEN": AS_WRITTEN,
    "run_block": run_block,
    "FunctionalNorm": runtime.FunctionalNorm,
    "is_ordinary": runtime.is_ordinary,
    "can_add": runtime.can_add,
    "autocast_narrows": runtime.autocast_narrows,
    "keep": runtime.keep,
    "keep_unless_saved": runtime.keep_unless_saved,
}


def generate(guards: Guards, graph: Graph, blocks: list[Block]) -> Program:
    body = _body(guards, graph, blocks) if blocks else ["return AS_WRITTEN"]
    checks = ["try:", *_indent(guards.lines), "except Exception:"]
    lines = [
        "def program(module, args, kwargs, eager):",
        *_indent([*checks, "    return MISS", *body]),
    ]
    namespace = {**_NAMES, **guards.constants}
    exec(compile("\n".join(lines), "<atrous.fuse>", "exec"), namespace)
    program: Program = namespace["program"]
    return program


def _indent(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _body(guards: Guards, graph: Graph, blocks: list[Block]) -> list[str]:
    owners = {node: block for block in blocks for node in block.nodes}
    steps = [node for node in graph.nodes if node not in owners or node is owners[node].nodes[-1]]
    lines: list[str] = []
    needed_later = set(graph.output.inputs)
    # Walking backwards finds each tensor's last use, after which its memory is given back.
    for step in reversed(steps):
        block = owners.get(step)
        calls = block.nodes if block else [step]
        touched = {step, *(used for call in calls for used in call.inputs)} - set(calls[:-1])
        dead = sorted(node.name for node in touched - needed_later if node.kind is not Kind.INPUT)
        needed_later |= touched
        if dead:
            lines.append(f"del {', '.join(dead)}")
        lines += reversed(_block(guards, block) if block else _stock(guards, [step]))
    return [*reversed(lines), f"return {guards.render(graph.output.source)}"]


def _stock(guards: Guards, nodes: list[Node]) -> list[str]:
    """The calls as the forward made them. Each but the last has the next as its only user."""
    result = nodes[-1].name

    def spell(node: Node) -> str:
        return result if node in nodes else node.name

    return [f"{result} = {guards.render_call(node, spell)}" for node in nodes]


def _norm(guards: Guards, norm: Node | None) -> str:
    if norm is not None and norm.detail is not None:
        return f"FunctionalNorm{guards.render(norm.detail)}"
    return guards.render(norm and norm.target)


def _slope(activation: Node | None) -> float:
    return 1.0 if activation is None else float(activation.detail)


def _saves_its_input(node: Node) -> bool:
    is_leaky = node.kind is Kind.ACTIVATION and node.detail != 0 and not node.in_place
    return is_leaky or node.kind is Kind.NORM


def _block(guards: Guards, block: Block) -> list[str]:
    conv, x, y = block.conv.detail, block.x.name, block.nodes[-1].name
    weight, norm = conv.weight.name, _norm(guards, block.norm)
    left, right = _padding(block)
    geometry = f"{x}, {weight}, {conv.dilation}, {left} + {right}"

    # The backward pass reads x, and y if an activation comes last. Stock PyTorch's may not, which
    # leaves the forward or its caller free to overwrite them.
    first = block.nodes[0]
    kept = x
    if first is not block.conv and not first.in_place and may_change(block.x):
        kept = f"keep_unless_saved({x}, {norm})" if _saves_its_input(first) else f"keep({x})"

    def run(residual: Node | None, mid: Node | None, post: Node | None) -> list[str]:
        operands = (
            f"{kept}, {weight}, {guards.render(conv.bias)}, {norm}, {guards.render(residual)}"
        )
        slopes = f"{_slope(block.pre)}, {_slope(mid)}, {_slope(post)}"
        call = f"run_block({operands}, {conv.dilation}, {left}, {right}, {slopes})"
        frees_y = post is not None and _saves_its_input(post) and may_change(block.nodes[-1])
        return [f"{y} = keep({call})" if frees_y else f"{y} = {call}"]

    if block.add is None or block.residual is None:
        fused = run(None, None, block.mid)
    else:
        test = f"can_add({geometry}, {block.residual.name})"
        if block.add.in_place:
            test += f" and not autocast_narrows({x})"
        stock_tail = _stock(guards, block.nodes)[block.nodes.index(block.add) :]
        whole = run(block.residual, block.mid, block.post)
        fused = _either(test, whole, [*run(None, block.mid, None), *stock_tail])
    return _either(f"is_ordinary({geometry})", fused, _stock(guards, block.nodes))


def _either(test: str, chosen: list[str], otherwise: list[str]) -> list[str]:
    return [f"if {test}:", *_indent(chosen), "else:", *_indent(otherwise)]


def _padding(block: Block) -> tuple[str, str]:
    conv, (left, right) = block.conv.detail, block.extra_padding
    if conv.padding is not None:
        return str(conv.padding[0] + left), str(conv.padding[1] + right)
    reach = f"{conv.dilation} * ({conv.weight.name}.shape[2] - 1)"
    return f"{left} + {reach} // 2", f"{right} + ({reach} + 1) // 2"
