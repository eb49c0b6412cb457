"""Turns a module's forward into programs, and keeps those that a module has needed."""

import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from atrous._fuse.as_written import should_catch
from atrous._fuse.capture import Args, Kwargs, capture
from atrous._fuse.codegen import write_forward
from atrous._fuse.graph import CONVOLUTIONS, Obstacle
from atrous._fuse.matching import find_blocks
from atrous._fuse.source import indent
from atrous._journal import Entry

_MOST_PROGRAMS = 8
# A capture takes as long as many calls. So that a forward whose attributes change all the time
# isn't captured all the time, each call earns one credit and a capture costs many.
_CAPTURE_COST = 100
_MOST_CREDIT = 16 * _CAPTURE_COST
_serial_numbers = itertools.count()

MISS = object()  # A guard failed, and nothing has run.
AS_WRITTEN = object()  # The guards held, and the module's own forward should run.

# Takes the module, its arguments and `is_usual_context()`.
Function = Callable[[nn.Module, Args, Kwargs, bool], Any]


class Program:
    """One capture of a forward, as functions. It holds nothing of the module."""

    def __init__(self, module: nn.Module, args: Args, kwargs: Kwargs, owner: int) -> None:
        captured = capture(module, args, kwargs)
        self._guards, graph = captured.guards, captured.graph
        self.obstacle: Obstacle | None = captured.obstacle
        self._body, self.sites, self.can_compile = ["return AS_WRITTEN"], [], False
        convolutions = [node for node in graph.nodes if node.kind in CONVOLUTIONS]
        self.catches = False  # Whether the forward, run as written, makes convolutions itself.
        if self.obstacle is not None:
            self.catches = should_catch(module, any(not node.module for node in convolutions))
        elif convolutions:
            blocks = find_blocks(graph)
            body = write_forward(self._guards.source, graph, blocks, owner)
            self._body, self.sites = body.lines, body.sites
            self.can_compile = bool(blocks) and self._guards.compilable

    @functools.cached_property
    def run(self) -> Function:
        """Gives the forward's result, MISS or AS_WRITTEN."""
        return self._function([(line.variable, line.eager) for line in self._guards.lines])

    @functools.cached_property
    def check(self) -> Function:
        """Gives MISS, or else None."""
        return self._function([(line.variable, line.eager) for line in self._guards.lines], [])

    @functools.cached_property
    def replay(self) -> Function:
        """`run` without its conditions: it repeats the forward as it was when they held."""
        reads = (line for line in self._guards.lines if line.variable)
        return self._function([(line.variable, line.eager) for line in reads])

    def compiled(self) -> Function:
        """`run` as torch.compile can follow it."""
        return self._function([(line.variable, line.compiled) for line in self._guards.lines])

    def _function(
        self, guards: list[tuple[str | None, str | None]], body: list[str] | None = None
    ) -> Function:
        checks = [
            f"{variable} = {text}" if variable else f"if not ({text}): return MISS"
            for variable, text in guards
            if text
        ]
        checks = ["try:", *indent(checks or ["pass"]), "except Exception:", "    return MISS"]
        lines = [*checks, *(self._body if body is None else body)]
        parameters = "module, args, kwargs, usual"
        return self._guards.source.function(parameters, lines, MISS=MISS, AS_WRITTEN=AS_WRITTEN)


class Programs:
    """One module's programs, which its replicas share. Pickles name this class."""

    def __init__(self) -> None:
        self.serial = next(_serial_numbers)
        self.tag = torch.empty(0, device="cpu")  # Identifies the module to torch.compile.
        self.known: list[Program] = []  # The latest to be used comes first.
        self.latest_call: list[Entry] | None = None  # If no fused module made it.
        self.warns_if_idle = False
        self._credit = _MOST_CREDIT

    def __reduce__(self) -> tuple[type["Programs"], tuple[()]]:
        return Programs, ()

    def run(
        self,
        module: nn.Module,
        args: Args,
        kwargs: Kwargs,
        usual: bool,
        *,
        only_check: bool = False,
    ) -> tuple[Program | None, Any]:
        """The program that fits and its outcome, or None and AS_WRITTEN."""
        self._credit += self._credit < _MOST_CREDIT
        known = self.known
        for program in known:
            outcome = (program.check if only_check else program.run)(module, args, kwargs, usual)
            if outcome is not MISS:
                if program is not known[0]:
                    self._prefer(program)
                return program, outcome
        if self._credit < _CAPTURE_COST:
            return None, AS_WRITTEN
        self._credit -= _CAPTURE_COST
        program = make_program(module, args, kwargs, self.serial)
        self._prefer(program)
        outcome = (program.check if only_check else program.run)(module, args, kwargs, usual)
        return (None, AS_WRITTEN) if outcome is MISS else (program, outcome)

    def _prefer(self, program: Program) -> None:
        # A new list, because other threads may be walking the old one.
        others = [other for other in self.known if other is not program]
        self.known = [program, *others][:_MOST_PROGRAMS]


def make_program(module: nn.Module, args: Args, kwargs: Kwargs, owner: int) -> Program:
    def make() -> Program:
        return Program(module, args, kwargs, owner)

    # After a graph break, torch.compile would try to compile the interpreter.
    program: Program = (torch.compiler.disable(make) if "torch._dynamo" in sys.modules else make)()
    return program
