"""Turns a module's forward into programs, and keeps those that a module has needed."""

import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from atrous._fuse.codegen import AS_WRITTEN, MISS, Program, generate
from atrous._fuse.graph import Node, UntraceableError
from atrous._fuse.guards import is_constant
from atrous._fuse.patterns import Block, find_blocks
from atrous._fuse.tracer import PLACEHOLDER, Tracer

_MOST_PROGRAMS = 8
# A trace takes as long as many calls. So that a forward whose attributes change all the time
# isn't traced all the time, each call earns one credit and a trace costs many.
_TRACE_COST = 100
_MOST_CREDIT = 16 * _TRACE_COST

Call = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Analysis:
    tracer: Tracer
    blocks: list[Block]
    obstacle: str | None  # Why the forward can't be traced.

    @property
    def refused(self) -> list[Node]:
        """The convolutions with options that our kernels lack."""
        return [node for node in self.tracer.graph.nodes if node.obstacle]

    def program(self) -> Program:
        return generate(self.tracer.guards, self.tracer.graph, self.blocks)


def analyse(module: nn.Module, base: type, call: Call) -> Analysis:
    tracer = Tracer(module, *call)
    try:
        tracer.trace(base)
    except UntraceableError as error:
        return Analysis(tracer, [], str(error))
    except Exception as error:  # If the real forward raises it too, the user gets it from there.
        return Analysis(tracer, [], f"tracing it raised {error!r}")
    return Analysis(tracer, find_blocks(tracer.graph), None)


class Programs:
    """One module's programs. They hold nothing of the module, so its replicas share them."""

    def __init__(self) -> None:
        self._programs: list[Program] = []
        self._credit = _MOST_CREDIT
        self.tag = torch.empty(0, device="cpu")  # Identifies the module to torch.compile.
        self.latest_call: Call | None = None  # The last one traced, with empty tensors.

    def __reduce__(self) -> tuple[type["Programs"], tuple[()]]:
        return Programs, ()

    def run(
        self, module: nn.Module, base: type, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """The forward's result, or AS_WRITTEN."""
        self._credit += self._credit < _MOST_CREDIT
        programs = self._programs
        for program in programs:
            result = program(module, args, kwargs, True)
            if result is not MISS:
                if program is not programs[0]:
                    self._prefer(program)
                return result
        if self._credit < _TRACE_COST:
            return AS_WRITTEN
        self._credit -= _TRACE_COST
        # After a graph break, torch.compile would try to compile the tracer.
        trace = (
            torch.compiler.disable(self._trace) if "torch._dynamo" in sys.modules else self._trace
        )
        result = trace(module, base, (args, kwargs))(module, args, kwargs, True)
        return AS_WRITTEN if result is MISS else result

    def _trace(self, module: nn.Module, base: type, call: Call) -> Program:
        program = analyse(module, base, call).program()
        self._prefer(program)
        self.latest_call = _outline(call)
        return program

    def _prefer(self, program: Program) -> None:
        # A new list, because other threads may be walking the old one.
        others = [other for other in self._programs if other is not program]
        self._programs = [program, *others][:_MOST_PROGRAMS]


def _outline(value: Any) -> Any:
    """Arguments like `value` that keep no memory alive."""
    if type(value) in (tuple, list):
        return type(value)(map(_outline, value))
    if type(value) is dict:
        return {key: _outline(item) for key, item in value.items()}
    if type(value) in (torch.Tensor, nn.Parameter) and not (value.is_nested or value.is_quantized):
        return torch.empty(value.shape, dtype=value.dtype, device="meta")
    if isinstance(value, torch.Tensor):
        return PLACEHOLDER
    return value if is_constant(value) else object()
