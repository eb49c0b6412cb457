"""The state of one capture, which all parts of the interpreter share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn

from atrous._fuse.capture.guards import Guards
from atrous._fuse.capture.reader import CONTAINERS, DICTS, Reader
from atrous._fuse.capture.recorder import Recorder
from atrous._fuse.capture.values import Stop, Symbol, is_plain
from atrous._fuse.graph import Graph, Location

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

TORCH_FOLDER = f"{Path(torch.__file__).parent}/"


class Running(Protocol):
    def location(self) -> Location: ...


class Machine:
    def __init__(
        self,
        root: nn.Module,
        args: Args,
        kwargs: Kwargs,
        call: Callable[["Machine", Any, Args, Kwargs], Any],
    ) -> None:
        """`call` makes a call. It needs every other part, and they all need it."""
        frames: list[Running] = []
        self.frames = frames
        self.steps = 0
        self.paths = {id(module): path for path, module in root.named_modules()}
        self.guards = Guards(module=root, args=args, kwargs=kwargs)
        self.graph = Graph()
        self.reader = Reader(self.guards, self.graph, _state_of(root))
        self.recorder = Recorder(self.guards, self.reader, self.graph, lambda: locate(frames))
        self._call = call

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(self, function, args, kwargs)

    def plain(self, value: Any) -> Any:
        """`value` as data that native code may look at: no symbol, and no object of the user's."""
        cls = type(value)
        if cls is Symbol:
            return self.recorder.pin(value)
        if is_plain(value):
            return value
        if cls is slice:
            return slice(*self.plain((value.start, value.stop, value.step)))
        if cls in DICTS:
            return cls((key, self.plain(item)) for key, item in self.reader.contents(value).items())
        if cls in CONTAINERS:
            return cls(map(self.plain, self.reader.contents(value)))
        raise Stop(f"it computes with a {cls.__name__}")


def _state_of(root: nn.Module) -> set[int]:
    """The ids of its parameters and buffers."""
    registries = (vars(m)[name] for m in root.modules() for name in ("_parameters", "_buffers"))
    return {id(tensor) for registry in registries for _, tensor in registry.items()}


def locate(frames: list[Running]) -> Location | None:
    """The innermost line of the user's code, or else of PyTorch's."""
    locations = [frame.location() for frame in reversed(frames)]
    users = (place for place in locations if not place.file.startswith(TORCH_FOLDER))
    return next(users, locations[0] if locations else None)
