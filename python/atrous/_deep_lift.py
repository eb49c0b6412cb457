"""DeepLIFT's rescale rule for a whole model, with one call a direction."""

import operator
from collections.abc import Callable

import torch
from torch import Tensor, nn

from atrous import _backends, _native
from atrous._fuse.whole import Whole, capture_whole
from atrous._network import BATCH, GROUP, POSITION, Entry
from atrous._training.node import run_backward, run_forward
from atrous._training.nodes import read_nodes

_WITHOUT_RULE = {Entry.SOFTMAX: "a softmax", Entry.PRODUCT: "a product of two signals"}
_MEASURING_NORMS = {BATCH: "batch statistics", GROUP: "a GroupNorm", POSITION: "a LayerNorm"}
# Each takes a model's tensor to (N, C, L), or back.
_TO_ROWS: dict[str, Callable[[Tensor], Tensor]] = {
    "NCL": lambda x: x,
    "NLC": lambda x: x.mT,
    "NL": lambda x: x[:, None],
}
_FROM_ROWS = _TO_ROWS | {"NL": lambda x: x[:, 0]}


def deep_lift(
    model: nn.Module,
    inputs: Tensor,
    references: Tensor,
    target: Callable[[Tensor], Tensor],
    *,
    batch_size: int = 256,
) -> Tensor:
    """DeepLIFT's multipliers of each input against each of its references, shaped like those.

    `(inputs[:, None] - references) * multipliers` are the attributions.

    Args:
        model: In eval mode. It takes one tensor and returns one, through convolutions, activations
            and linear steps. It is not changed.
        inputs: A batch of N of the model's inputs, on its device.
        references: R for each input, so of shape (N, R, ...).
        target: A linear function from a batch of outputs to one number for each.
        batch_size: The most references that run at once.
    """
    _check(inputs, references, operator.index(batch_size))
    whole = capture_whole(model, inputs)
    for node in read_nodes(whole.network)[0]:
        if step := _WITHOUT_RULE.get(node.kind) or _MEASURING_NORMS.get(node.statistics() or 0):
            raise ValueError(f"the rescale rule doesn't cover {step}, which the model has")
    multipliers = torch.empty(references.shape, dtype=inputs.dtype, device=inputs.device)
    if multipliers.numel() == 0:
        return multipliers
    count = max(1, batch_size // references.shape[1])
    parts = (tensor.detach().split(count) for tensor in (inputs, references, multipliers))
    for x, own, results in zip(*parts, strict=True):
        for some, result in zip(
            own.split(batch_size, 1), results.split(batch_size, 1), strict=True
        ):
            result.copy_(_multipliers(whole, x, some, target).view_as(result))
    return multipliers


def _check(inputs: Tensor, references: Tensor, batch_size: int) -> None:
    if not (isinstance(inputs, Tensor) and isinstance(references, Tensor)):
        raise TypeError("inputs and references must be tensors")
    if references.dim() < 2 or references.shape[:1] + references.shape[2:] != inputs.shape:
        raise ValueError(
            f"references has shape {tuple(references.shape)}, but inputs of shape "
            f"{tuple(inputs.shape)} need one more axis, after the first"
        )
    if (references.dtype, references.device) != (inputs.dtype, inputs.device):
        raise ValueError("references must have the type and the device of inputs")
    if batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, but is {batch_size}")
    if (reason := _backends.stock_reason(inputs)) is not None:
        raise ValueError(f"deep_lift needs atrous's kernels, but {reason}")


def _multipliers(
    whole: Whole, x: Tensor, references: Tensor, target: Callable[[Tensor], Tensor]
) -> Tensor:
    """Each input runs once, however many references it has."""
    count = references.shape[1]
    rows = _TO_ROWS[whole.input_layout](torch.cat([references.flatten(0, 1), x]))
    goals = [True] + [False] * len(whole.parameters)
    flags = _backends.forced | _native.tf32_flag(x)
    call = whole.network._table, [rows], whole.parameters, goals, flags, count
    try:
        results = run_forward(*call, [], [], [])
    except RuntimeError as error:
        _native.raise_if_out_of_memory(error)
        raise
    if not results:
        raise ValueError(f"the model can't take inputs of shape {tuple(x.shape[1:])}")
    y, *saved = results
    dy = _gradient(target, _FROM_ROWS[whole.output_layout](y[-len(x) :]))
    dy = _TO_ROWS[whole.output_layout](dy).repeat_interleave(count, 0)
    return _FROM_ROWS[whole.input_layout](run_backward(*call, saved, [dy], [True], True, goals)[0])


def _gradient(target: Callable[[Tensor], Tensor], outputs: Tensor) -> Tensor:
    with torch.inference_mode(False), torch.enable_grad():
        outputs = outputs.clone().requires_grad_()
        scores = target(outputs)
        if not (isinstance(scores, Tensor) and scores.numel() == len(outputs)):
            raise ValueError("target must return a tensor with one number for each output")
        return torch.autograd.grad(scores.sum(), outputs)[0]
