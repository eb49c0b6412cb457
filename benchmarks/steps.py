"""What the whole-model benchmarks time, and how they compare results."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Step = Callable[[], tuple[Tensor, ...]]


def inference_step(model: Any, arguments: Sequence[Any]) -> Step:
    def step() -> tuple[Tensor, ...]:
        with torch.no_grad():
            return (model(*arguments),)

    return step


def training_step(
    model: Any,
    arguments: Sequence[Any],
    loss: Callable[[Tensor], Tensor],
    autocast: torch.dtype | None = None,
) -> Step:
    """The forward pass, the loss and the gradients of all parameters."""
    parameters, device_type = list(model.parameters()), arguments[0].device.type

    def step() -> tuple[Tensor, ...]:
        with torch.autocast(device_type, autocast, enabled=autocast is not None):
            output = model(*arguments)
        return torch.autograd.grad(loss(output), parameters)

    return step


def saliency_step(model: Any, x: Tensor) -> Step:
    """The forward pass, and the input's gradient for the sum of the output's second channel."""
    leaf = x.detach().requires_grad_()
    return lambda: torch.autograd.grad(model(leaf)[:, 1].sum(), leaf)


def outcome(step: Step) -> Tensor:
    """All that a step returns, as one vector."""
    torch.manual_seed(1)  # The same dropout for each.
    return torch.cat([tensor.flatten() for tensor in step()]).double()


def relative_error(values: Tensor, exact: Tensor) -> float:
    return float((values - exact).norm() / exact.norm())
