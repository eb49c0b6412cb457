"""Routes one layer to the kernels, to the traceable operator or to stock PyTorch."""

import torch
from torch import Tensor, is_grad_enabled
from torch._C import (
    _any_requires_grad,
    _are_functorch_transforms_active,
    _increment_version,
    _is_any_autocast_enabled,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import SyncBatchNorm

from atrous import _backends, _operators
from atrous._autograd import differentiable_block
from atrous._backends import KERNEL_TYPES, STOCK, stock_reason, usable_gpus
from atrous._checkpointing import recall, saved_tensor_hooks
from atrous._interception import REAL_TYPES, are_plain
from atrous._journal import journal, note
from atrous._layer import IDENTITY, Layer, layer_of_operator
from atrous._native import (
    ALLOW_TF32,
    AUTOCAST,
    BATCH_STATISTICS,
    CUMULATIVE_AVERAGE,
    KEEPS_SIGNS,
    RESIDUAL_IS_X,
    infer,
    pack_settings,
    raise_if_out_of_memory,
    tf32_flag,
)
from atrous._norm import NO_NORM, Norm, NormState, read_norm, update_buffers
from atrous._stock import check_shapes, stock_block
from atrous._sync_norm import shares_statistics, sync_block

SUBCLASS = "an operand is of a tensor subclass"


def is_usual_context() -> bool:
    """Whether this is a plain eager call, which can go straight to `run_eagerly`."""
    return not (
        is_dynamo_compiling()
        or _backends.forced == STOCK
        or _is_any_autocast_enabled()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _len_torch_dispatch_stack()
        or _is_torch_function_mode_enabled()
        or _is_tracing()
        or saved_tensor_hooks(False)
    )


def is_usual_input(x: Tensor) -> bool:
    return (
        type(x) is Tensor
        and x.dtype in KERNEL_TYPES
        and (x.get_device() in usable_gpus if x.is_cuda else x.is_cpu)
    )


def is_usual_norm(norm: Norm, state: NormState) -> bool:
    gamma, beta, mean, var, _, _, _, _ = state
    return (
        type(norm) is not SyncBatchNorm
        and type(gamma) in REAL_TYPES
        and type(beta) in REAL_TYPES
        and type(mean) in REAL_TYPES
        and type(var) in REAL_TYPES
    )


def autocast_type(x: Tensor) -> torch.dtype | None:
    """None unless autocast is on for the device of `x`."""
    device = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def keep_unless_saved(x: Tensor, state: NormState) -> Tensor:
    """A norm or a leaky ReLU saves x if it has a gradient. Else the caller may overwrite x."""
    gamma = state[0]
    return x if x.requires_grad or (gamma is not None and gamma.requires_grad) else x.clone()


def run_block(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm: Norm | None,
    residual: Tensor | None,
    *options: float,
) -> Tensor:
    """`run_layer` on the operator's scalars, for torch.fx graphs. Their pickles name it."""
    return run_layer(x, weight, bias, norm, residual, layer_of_operator(*options))


def run_layer(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm: Norm | None,
    residual: Tensor | None,
    layer: Layer,
    is_patched: bool = False,
) -> Tensor:
    """`norm` is read, not called, unless stock PyTorch runs the layer."""
    state = NO_NORM if norm is None else read_norm(norm)
    saves_x = norm is not None and is_grad_enabled() and weight.requires_grad
    # The usual call pays for these tests only. The rest take the longer way.
    if (
        is_usual_context()
        and is_usual_input(x)
        and type(weight) in REAL_TYPES
        and type(bias) in REAL_TYPES
        and type(residual) in REAL_TYPES
        and (norm is None or is_usual_norm(norm, state))
        and not is_patched
    ):
        kept = keep_unless_saved(x, state) if saves_x else x
        y = run_eagerly(kept, weight, bias, state, residual, layer, _backends.forced)
        if journal.entries is not None:
            note(id(weight), weight, y)
        return y
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, but is a {type(x).__name__}")
    reason = stock_reason(x) if are_plain(x, weight, bias, residual, *state[:4]) else SUBCLASS
    reason = "one of PyTorch's functions is patched" if is_patched else reason
    reason = recall(run_layer, reason, reason)
    if reason is None:
        kept = keep_unless_saved(x, state) if saves_x else x
        y = run_kernels(kept, weight, bias, norm, residual, layer)
    else:
        y = stock_block(x, weight, bias, norm, residual, layer)
    if not is_dynamo_compiling():
        note(id(weight), weight, y, reason)
    return y


def run_eagerly(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: NormState,
    residual: Tensor | None,
    layer: Layer,
    flags: int,
) -> Tensor:
    gamma, beta, mean, var, tracked, eps, momentum, mode = state
    flags |= mode | tf32_flag(x) | (0 if layer.mid == IDENTITY else KEEPS_SIGNS)
    if residual is x:
        residual = None
        flags |= RESIDUAL_IS_X
    # Either may be a tensor that changes in place, which the cache would miss.
    settings = pack_settings(layer, float(eps), float(momentum), flags)
    try:
        if is_grad_enabled() and _any_requires_grad(weight, x, bias, residual, gamma, beta):
            rest = (mean, var, tracked, settings, layer, eps, flags)
            y = differentiable_block(x, weight, bias, residual, gamma, beta, rest)
        else:
            y = infer(x, weight, bias, residual, gamma, beta, mean, var, tracked, settings)
    except RuntimeError as error:
        raise_if_out_of_memory(error)
        raise
    if tracked is not None:
        _increment_version([tracked])
    return y


def run_kernels(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm: Norm | None,
    residual: Tensor | None,
    layer: Layer,
) -> Tensor:
    """Runs a layer that has no `stock_reason`, or had none in the forward that this repeats."""
    flags = 0 if _backends.forced == STOCK else _backends.forced
    narrow = autocast_type(x)
    if narrow is None:
        return _run_typed(x, weight, bias, norm, residual, layer, flags)

    # Stock PyTorch's convolution returns `narrow`, and adding the residual may promote that.
    flags |= AUTOCAST | ALLOW_TF32
    if residual is not None and x.dtype == residual.dtype == torch.float32:
        return _run_typed(x, weight, bias, norm, residual, layer, flags)
    if norm is None and x.dtype != narrow:  # A norm must see x before it is rounded.
        x = x.to(narrow)
    if x.dtype == narrow and (residual is None or residual.dtype == narrow):
        return _run_typed(x, weight, bias, norm, residual, layer, flags)
    check_shapes(x, weight, residual, layer)
    y = _run_typed(x, weight, bias, norm, None, layer._replace(post=IDENTITY), flags).to(narrow)
    return layer.post.value(y if residual is None else y + residual)


def _compiles_gradient(x: Tensor, weight: Tensor) -> bool:
    is_compiled = is_dynamo_compiling() and not torch.compiler.is_exporting()
    return is_compiled and is_grad_enabled() and (x.requires_grad or weight.requires_grad)


def _run_typed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm: Norm | None,
    residual: Tensor | None,
    layer: Layer,
    flags: int,
) -> Tensor:
    state = NO_NORM if norm is None else read_norm(norm)
    synchronised = isinstance(norm, SyncBatchNorm) and shares_statistics(norm)
    traced = is_dynamo_compiling() or type(x) not in (Tensor, torch.nn.Parameter)
    if not (synchronised or traced or _len_torch_dispatch_stack()):
        return run_eagerly(x, weight, bias, state, residual, layer, flags)
    if not layer.mid.is_identity() and _compiles_gradient(x, weight):
        # The operator's backward pass would repeat the convolution. The compiler saves a mask.
        check_shapes(x, weight, residual, layer)
        bare = layer._replace(mid=IDENTITY, post=IDENTITY)
        y = layer.mid.value(_run_typed(x, weight, bias, norm, None, bare, flags))
        return layer.post.value(y if residual is None else y + residual)

    gamma, beta, mean, var, _, eps, _, mode = state
    if residual is x:
        residual = None
        flags |= RESIDUAL_IS_X
    operands, options = (x, weight, bias, residual, gamma, beta), layer.operator_arguments()
    if isinstance(norm, SyncBatchNorm) and synchronised:
        y = sync_block(operands, state, layer, flags, norm.process_group)
    elif mode & BATCH_STATISTICS:
        flags |= mode & ~CUMULATIVE_AVERAGE
        y, _, statistics = _operators.conv_block(*operands, None, None, *options, eps, flags)
        update_buffers(state, statistics.detach(), statistics.new_full((), x.numel()))
    else:
        y, _, _ = _operators.conv_block(*operands, mean, var, *options, eps, flags | mode)
    return y
