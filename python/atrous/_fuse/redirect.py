"""Sends the calls of one module to its programs, without changing its class or its forward."""

import functools
import pickle
import sys
import types
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn
from torch._C import _current_graph_task_id, _is_tracing
from torch._C._dynamo import eval_frame
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.overrides import _get_current_function_mode, _pop_mode_temporarily

from atrous._backends import context_reason, note_stock
from atrous._block import is_usual_context
from atrous._checkpointing import recall, saved_tensor_hooks
from atrous._fuse import as_written, compiling
from atrous._fuse.capture import Args, Kwargs
from atrous._fuse.graph import Obstacle
from atrous._fuse.programs import AS_WRITTEN, MISS, Program, Programs, make_program
from atrous._fuse.steps import Site
from atrous._interception import Transparent, has_global_hooks
from atrous._journal import Entry, journal

SLOT = "_call_impl"  # What Module.__call__ calls.
_PICKLE_FORMAT = 2  # The first swapped classes: see `install._new_module`.
_CALLER = nn.Module._wrapped_call_impl.__code__
_USUAL_CALL = nn.Module._call_impl
_UNSTEADY = Obstacle(
    "what it reads changes too often", "Keep a value that changes in a tensor, and update that."
)
_OTHER_CHECKPOINT = Obstacle(
    "a checkpoint other than PyTorch's will repeat it", "Use torch.utils.checkpoint."
)


class Redirect(Transparent):
    """Lives in a module's `__dict__`, which copies and replicas share, so it asks who calls."""

    def __init__(self, module: nn.Module | None, programs: Programs | None = None) -> None:
        self.programs = programs or Programs()
        self._bind(module)

    def _bind(self, module: nn.Module | None) -> None:
        self.module: Callable[[], Any] = _nobody if module is None else weakref.ref(module)
        self._enter = _entry_of(type(module))
        if module is not None:
            compiling.register(self.programs, module)

    def __reduce__(self) -> tuple[Callable[..., "Redirect"], tuple[int, nn.Module | None]]:
        return _unpickle, (_PICKLE_FORMAT, self.module())

    def __deepcopy__(self, memo: dict[int, Any]) -> "Redirect":
        return Redirect(memo.get(id(self.module())))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        if is_dynamo_compiling():
            from torch._dynamo.comptime import comptime  # Importing Dynamo takes a second.

            comptime(_take_module_from_caller)
        else:
            caller = sys._getframe(1)
            if caller.f_code is _CALLER and caller.f_locals["self"] is not module:
                module = caller.f_locals["self"]
                self._follow(module)
            del caller
        return self._enter(self.programs, module, args, kwargs)

    def _follow(self, module: nn.Module) -> None:
        """Binds a copy of the module that was made behind our back."""
        if (bound := self.module()) is None:
            self._bind(module)
        elif module.__dict__ is not bound.__dict__:
            module.__dict__[SLOT] = Redirect(module, self.programs)


def _take_module_from_caller(context: Any) -> None:
    """Asks who calls among the frames that torch.compile follows, which sys._getframe can't see."""
    frame = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    if frame.parent is not None and frame.parent.f_code is _CALLER:
        frame.symbolic_locals["module"] = frame.parent.symbolic_locals["self"]


def _unpickle(version: int, module: nn.Module | None) -> Redirect:
    """Pickles name this function."""
    if version > _PICKLE_FORMAT:
        raise pickle.UnpicklingError(
            f"the model was fused by a newer atrous, in format {version}. Upgrade atrous to load it"
        )
    return Redirect(module)


def _nobody() -> None:
    return None


# torch.compile starts at the next frame, which has the module among its arguments.
eval_frame.set_code_exec_strategy(
    Redirect.__call__.__code__,
    eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.DEFAULT),
)

_entries: weakref.WeakKeyDictionary[type, Callable[..., Any]] = weakref.WeakKeyDictionary()


def _entry_of(cls: type) -> Callable[..., Any]:
    """torch.compile limits the compilations of each code object, so classes don't share one."""
    if cls not in _entries:
        _entries[cls] = types.FunctionType(_enter.__code__.replace(), globals())
    return _entries[cls]


def _enter(programs: Programs, module: Any, args: Args, kwargs: Kwargs) -> Any:
    if not is_dynamo_compiling():
        return _call(programs, module, args, kwargs)
    if not (_needs_pytorchs_call(module) or context_reason()):
        result = compiling.run_compiled(programs, module, args, kwargs)
        if result is not AS_WRITTEN:
            return result
    return type(module)._call_impl(module, *args, **kwargs)


def _needs_pytorchs_call(module: nn.Module) -> bool:
    state = module.__dict__
    return bool(
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or has_global_hooks()
        or type(module)._call_impl is not _USUAL_CALL
    )


def _call(programs: Programs, module: Any, args: Args, kwargs: Kwargs) -> Any:
    usual = is_usual_context()
    if not usual and _is_tracing():
        return type(module)._call_impl(module, *args, **kwargs)
    if not usual and isinstance(_get_current_function_mode(), Transparent):
        with _pop_mode_temporarily():
            return _call(programs, module, args, kwargs)
    run = _call_with_hooks if _needs_pytorchs_call(module) else _forward
    if journal.entries is not None or (not usual and is_compiling()):
        return run(programs, module, args, kwargs, usual)
    entries = journal.entries = []
    try:
        result = run(programs, module, args, kwargs, usual)
    finally:
        journal.entries = None
    if _current_graph_task_id() < 0:  # A recomputation is not the user's call.
        programs.latest_call = entries
        if programs.warns_if_idle and context_reason() is None:
            _warn_if_idle(programs, module, entries)
    return result


def _warn_if_idle(programs: Programs, module: nn.Module, entries: list[Entry]) -> None:
    programs.warns_if_idle = False
    if all(reason is not None for _, _, reason in entries):
        warn_idle(module, next((f": {reason}" for _, _, reason in entries[::-1]), ""), 6)


def warn_idle(model: nn.Module, detail: str, stacklevel: int) -> None:
    message = f"atrous.fuse fused nothing in {type(model).__name__}{detail}"
    warnings.warn(f"{message}. atrous.explain(model) has the details", stacklevel=stacklevel + 1)


def _call_with_hooks(programs: Programs, module: Any, args: Args, kwargs: Kwargs, _: bool) -> Any:
    """PyTorch runs the hooks around `module.forward`, which is ours until it is called."""
    call = functools.partial(type(module)._call_impl, module)
    suspended, journal.suspended = journal.suspended, journal.suspended or _watcher(module)
    forward = functools.partial(_forward_once, programs, module)
    try:
        if module.__dict__.setdefault("forward", forward) is forward:
            return call(*args, **kwargs)
        # The instance has a forward of its own, or for a moment that of another thread's call.
        catches = not (journal.suspended or context_reason()) and as_written.should_catch(module)
        return as_written.run(call, programs.serial, catches, args, kwargs)
    finally:
        _withdraw_forward(module)
        journal.suspended = suspended


def _forward_once(programs: Programs, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    _withdraw_forward(module)
    return _forward(programs, module, args, kwargs, is_usual_context())  # A hook can change it.


def _withdraw_forward(module: nn.Module) -> None:
    if getattr(module.__dict__.get("forward"), "func", None) is _forward_once:
        module.__dict__.pop("forward", None)


def _watcher(module: nn.Module) -> str | None:
    """Names a hook that would tell our kernels from PyTorch's."""
    if (module._backward_hooks or nn.modules.module._global_backward_hooks) and (
        module._get_backward_hooks()[1]
    ):
        return "a hook from register_backward_hook sees the last operation's gradients"
    if "activation_post_process" in module._modules:
        return "it is being calibrated for quantisation"
    return None


def _forward(programs: Programs, module: nn.Module, args: Args, kwargs: Kwargs, usual: bool) -> Any:
    route: Program | Obstacle | str | None
    if usual and journal.suspended is None:
        route, result = programs.run(module, args, kwargs, True)
    else:
        route, result = _run_in_any_context(programs, module, args, kwargs)
    if result is not AS_WRITTEN:
        return result
    if isinstance(route, str):
        note_stock()
        return as_written.run_stock(module, programs.serial, route, args, kwargs)
    if isinstance(route, Program):
        obstacle, catches = route.obstacle, route.catches
    else:
        obstacle, catches = route or _UNSTEADY, as_written.should_catch(module)
    if obstacle is not None and (entries := journal.entries) is not None:
        entries.append((Site(programs.serial, "", notes=(obstacle,)), None, obstacle.reason))
    return as_written.run(module.forward, programs.serial, catches, args, kwargs)


def _run_in_any_context(
    programs: Programs, module: nn.Module, args: Args, kwargs: Kwargs
) -> tuple[Program | Obstacle | str | None, Any]:
    """The route is a program, or why the forward runs as written, or why it runs in PyTorch."""
    route: Program | Obstacle | str | None = journal.suspended or context_reason()
    if route is None and is_compiling():  # torch.export patches what the guards would hold on to.
        route = make_program(module, args, kwargs, programs.serial)
        result = route.run(module, args, kwargs, False)
        return route, AS_WRITTEN if result is MISS else result
    if saved_tensor_hooks(False) is None:
        return (route, AS_WRITTEN) if route else programs.run(module, args, kwargs, False)
    steady = route or _OTHER_CHECKPOINT
    route = route or programs.run(module, args, kwargs, False, only_check=True)[0]
    route = recall(programs, route, steady)
    result = route.replay(module, args, kwargs, False) if isinstance(route, Program) else MISS
    return route, AS_WRITTEN if result is MISS else result


def redirect_of(module: nn.Module) -> Redirect | None:
    found = module.__dict__.get(SLOT)
    return found if isinstance(found, Redirect) else None
