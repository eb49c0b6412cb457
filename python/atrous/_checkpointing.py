"""Makes a checkpoint's recomputation take the route that its forward took.

A checkpoint matches the tensors of the two runs by their order alone, and each route saves others.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

Route = TypeVar("Route")

saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks
_LOG = "_atrous_routes"


def recall(owner: object, route: Route, steady: Route) -> Route:
    """`route`, or in a recomputation the one that `owner` gave at this point of the forward.

    `steady` is a route that no change of state can close. It is for checkpoints other than
    PyTorch's, and for a recomputation whose forward left no record.
    """
    hooks = None if is_dynamo_compiling() else saved_tensor_hooks(False)
    if hooks is None:
        return route
    pack = inspect.unwrap(hooks[0])
    name = f"{getattr(pack, '__module__', '')}.{getattr(pack, '__qualname__', '')}".lower()
    if "checkpoint" not in name and "recomput" not in name:
        return route
    variables = _closure(pack) if name.startswith("torch.utils.checkpoint.") else {}
    if "frame" in variables:
        _log(variables["frame"])[id(owner)].append(route)
        return route
    if "target_frame_ref" in variables:
        # Each recomputation has a hook of its own, and starts from the top.
        replays = vars(pack).setdefault(_LOG, {})
        if id(owner) not in replays:
            replays[id(owner)] = iter(_log(variables["target_frame_ref"]())[id(owner)])
        recorded: Route = next(replays[id(owner)], steady)
        return recorded
    return steady


def _log(frame: object) -> dict[int, list[Any]]:
    log: dict[int, list[Any]] = vars(frame).setdefault(_LOG, defaultdict(list))
    return log


def _closure(function: Callable[..., Any]) -> dict[str, Any]:
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    return dict(zip(function.__code__.co_freevars, cells, strict=True))
