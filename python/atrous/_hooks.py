"""Tells whether reading a module's parameters can stand in for calling it."""

from torch import nn
from torch.nn.modules import module as _registry


def is_intercepted(module: nn.Module) -> bool:
    """Whether calling `module` would run a hook, or a `forward` set on the instance."""
    state = module.__dict__
    return bool(
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or "forward" in state
    )


def has_global_hooks() -> bool:
    return bool(
        _registry._global_forward_hooks
        or _registry._global_forward_pre_hooks
        or _registry._global_backward_hooks
        or _registry._global_backward_pre_hooks
    )
