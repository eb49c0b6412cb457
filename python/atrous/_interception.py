"""Tells whether anything stands between PyTorch's layers and their usual results.

Our kernels stand in for calls that are never made. Whatever would have seen or changed one of those
calls (a hook, a patch, a mode or a tensor subclass) must get it.
"""

from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.fx import _symbolic_trace
from torch.nn import functional
from torch.nn.modules import module as _registry
from torch.nn.utils import parametrizations, parametrize
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack


class Transparent:
    """Marks our own modes and redirections, which change no result."""


# Tracers' tensors stand for plain ones.
PLAIN_TYPES = (Tensor, nn.Parameter, FakeTensor, FunctionalTensor)
# Operands that can go straight to the kernels.
REAL_TYPES = frozenset((Tensor, nn.Parameter, type(None)))
_WRAPPERS = ("_wrapped_call_impl", "wrapped")  # PyTorch's own.
_NAMESPACE = {"torch": torch, "nn": nn, "F": functional, "Tensor": Tensor}


def is_defined_in(function: object, module: Any) -> bool:
    """Goes by the code, since a wrapper copies the names of what it wraps."""
    return type(function) is FunctionType and function.__code__.co_filename == module.__file__


def _unchanged(functions: dict[str, Any], builtins: dict[str, Any]) -> Callable[[], bool]:
    """A quick test that each path leads to PyTorch's own function, which torch.compile can follow.

    `functions` and `builtins` give the home of each Python function and of each built-in one.
    """
    namespace: dict[str, Any] = {}
    tests: dict[str, None] = {}

    def expect(owner: object, name: str, value: object) -> None:
        namespace.update({f"at{id(owner)}": owner, f"at{id(value)}": value})
        tests[f"at{id(owner)}.{name} is at{id(value)}"] = None

    for path, home in (functions | builtins).items():
        start, _, name = path.rpartition(".")
        owner = eval(start, dict(_NAMESPACE))
        found = getattr(owner, name)
        if path in builtins:
            expect(owner, name, getattr(home, name))
        elif is_defined_in(found, home) and found.__code__.co_name in (name, *_WRAPPERS):
            expect(owner, name, found)
            expect(found, "__code__", found.__code__)
        else:  # It was patched before we could see the original.
            return lambda: False
    test: Callable[[], bool] = eval(f"lambda: {' and '.join(tests)}", namespace)
    return test


_ATEN, _NN = torch._C._VariableFunctions, torch._C._nn
_NORMS, _LAYERS = ("BatchNorm1d", "SyncBatchNorm"), ("Conv1d", "BatchNorm1d", "SyncBatchNorm")

# Whether nobody has patched a step that our kernels stand for.
operations_are_stock = _unchanged(
    {
        "nn.Conv1d.forward": nn.modules.conv,
        "nn.Conv1d._conv_forward": nn.modules.conv,
        **{f"nn.{norm}.forward": nn.modules.batchnorm for norm in _NORMS},
        **{f"nn.{norm}._check_input_dim": nn.modules.batchnorm for norm in _NORMS},
        **{f"F.{name}": functional for name in ("batch_norm", "relu", "leaky_relu", "pad")},
    },
    {
        "F.conv1d": _ATEN,
        **{f"torch.{name}": _ATEN for name in ("batch_norm", "relu", "relu_")},
        **{f"torch._C._nn.{name}": _NN for name in ("leaky_relu", "leaky_relu_", "pad")},
        **{
            f"Tensor.{name}": torch._C.TensorBase
            for name in ("__add__", "__radd__", "__iadd__", "add_", "__getitem__")
        },
    },
)
_METHODS = (
    *("__mul__", "__rmul__", "__imul__", "__sub__", "__isub__", "__truediv__"),
    *("tanh", "sigmoid", "softmax", "log_softmax", "reciprocal", "transpose"),
)
_ALIASES = SimpleNamespace(
    __itruediv__=vars(torch._C.TensorBase)["__idiv__"], __neg__=torch._C.TensorBase.neg
)
# The same for the steps that only a network stands for.
other_steps_are_stock = _unchanged(
    {f"Tensor.{name}": torch._tensor for name in ("__rsub__", "__rtruediv__", "__pow__", "split")},
    {
        **{f"torch.{name}": _ATEN for name in ("group_norm", "layer_norm")},
        **{f"torch._C._nn.{name}": _NN for name in ("silu", "silu_", "elu", "elu_", "glu", "pad")},
        **{f"Tensor.{name}": torch._C.TensorBase for name in _METHODS},
        **{f"Tensor.{name}": _ALIASES for name in vars(_ALIASES)},
    },
)
_calls_are_stock = _unchanged(
    {f"nn.{layer}.{name}": _registry for layer in _LAYERS for name in ("__call__", "_call_impl")},
    {},
)


_parametrizing_is_stock = _unchanged(
    {
        "nn.utils.parametrize.ParametrizationList.forward": parametrize,
        "nn.utils.parametrizations._WeightNorm.forward": parametrizations,
    },
    {"torch._weight_norm": _ATEN},
)


def weight_norm_is_stock() -> bool:
    """Whether the parametrization computes its weight on each read, and nothing watches that."""
    is_watched = has_global_hooks() or not _calls_are_stock()
    return _parametrizing_is_stock() and not (parametrize._cache_enabled or is_watched)


def _is_traced() -> bool:
    """Whether one of PyTorch's tracers is at work. They patch Module's methods to watch them."""
    return is_compiling() or is_defined_in(nn.Module.__call__, _symbolic_trace)


def layers_are_stock() -> bool:
    """Whether Conv1d and the norms do what PyTorch's do, unless one has hooks of its own."""
    is_called_as_usual = is_dynamo_compiling() or _calls_are_stock() or _is_traced()
    return is_called_as_usual and operations_are_stock() and not has_global_hooks()


def has_global_hooks() -> bool:
    return bool(
        _registry._global_forward_hooks
        or _registry._global_forward_pre_hooks
        or _registry._global_backward_hooks
        or _registry._global_backward_pre_hooks
    )


def has_own_call(state: dict[str, Any]) -> bool:
    """Whether calling the module would skip its class's way of calling."""
    return "_compiled_call_impl" in state or (
        "_call_impl" in state and not isinstance(state["_call_impl"], Transparent)
    )


def is_intercepted(layer: nn.Module) -> bool:
    """Whether calling a Conv1d or a norm would run a hook, or a method set on the instance."""
    state = layer.__dict__
    return bool(
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or "forward" in state
        or "_conv_forward" in state
        or "_check_input_dim" in state
        or (("_call_impl" in state or "_compiled_call_impl" in state) and has_own_call(state))
    )


def are_plain(*tensors: Tensor | None) -> bool:
    for tensor in tensors:  # noqa: SIM110  A generator takes twice as long.
        if tensor is not None and type(tensor) not in PLAIN_TYPES:
            return False
    return True


def active_mode() -> str | None:
    """The name of a function or dispatch mode that expects to see stock PyTorch's calls."""
    if torch._C._len_torch_function_stack():
        for mode in _get_current_function_mode_stack():
            if not (isinstance(mode, (Transparent, DeviceContext)) or _is_tracers(mode)):
                return type(mode).__name__
    # torch.compile leaves code under a dispatch mode uncompiled.
    if not is_dynamo_compiling() and torch._C._len_torch_dispatch_stack():
        for mode in _get_current_dispatch_mode_stack():
            if not (mode.is_infra_mode() or _is_tracers(mode)):
                return type(mode).__name__
    return None


def _is_tracers(mode: object) -> bool:
    home = type(mode).__module__
    return home.startswith(("torch.fx.", "torch._export.", "torch.export.", "torch._dynamo."))
