"""Turns a module's forward into a graph, and the guards under which that graph is exact.

It interprets the forward's bytecode, with symbols for tensors. None of the user's code runs, so
nothing has a side effect, and no foreign code sees a symbol. Whatever it reads goes through the
`reader`, which guards it, and whatever it doesn't know in full stops it.
"""

from dataclasses import dataclass

from torch import nn

from atrous._fuse.capture import calls
from atrous._fuse.capture.attributes import attribute
from atrous._fuse.capture.guards import Guards
from atrous._fuse.capture.machine import Args, Kwargs, Machine, locate
from atrous._fuse.capture.reader import PLACEHOLDER
from atrous._fuse.capture.values import MOVE_IT, Stop
from atrous._fuse.graph import Graph, Obstacle

__all__ = ["PLACEHOLDER", "Args", "Capture", "Kwargs", "capture"]


@dataclass(frozen=True)
class Capture:
    guards: Guards
    graph: Graph  # Only its start, if there is an obstacle.
    obstacle: Obstacle | None


def capture(module: nn.Module, args: Args, kwargs: Kwargs) -> Capture:
    """The result holds nothing of the module or of its arguments."""
    machine = Machine(module, args, kwargs, calls.call)
    obstacle = None
    try:
        _run_forward(machine)
    except Stop as stop:
        obstacle = Obstacle(str(stop), stop.advice, locate(machine.frames))
    except Exception as error:  # If the real forward raises it too, the user gets it from there.
        obstacle = Obstacle(f"following it raised {error!r}", MOVE_IT, locate(machine.frames))
    machine.frames.clear()
    machine.reader.release()
    machine.guards.release()
    return Capture(machine.guards, machine.graph, obstacle)


def _run_forward(machine: Machine) -> None:
    reader = machine.reader
    forward = attribute(machine, reader.load("module"), "forward")
    result = machine.call(forward, *reader.load("args"), **reader.contents(reader.load("kwargs")))
    machine.graph.finish(machine.recorder.encode_result(result, set()))
    machine.recorder.integers.require_the_same_buffers()
