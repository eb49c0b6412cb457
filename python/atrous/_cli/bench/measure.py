"""Checks one case against float64, then times every contender on it."""

import copy
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import nn

import atrous
from atrous._cli import reference, timing
from atrous._cli.bench.cases import COMPILED_PEERS, PEERS, Case
from atrous._cli.bench.compiling import compiled
from atrous._cli.bench.operations import OPERATIONS
from atrous._cli.bench.results import Result


@dataclass(frozen=True)
class Plan:
    device: torch.device
    backends: list[str]
    peers: list[str]
    graph: bool
    tf32: bool
    shared_memory_limit: int | None

    def running(self, contender: str) -> AbstractContextManager[object]:
        if contender in PEERS:
            return nullcontext()
        return atrous.use_backend(contender, shared_memory_limit=self.shared_memory_limit)


class WrongResult(Exception):
    """A back end's result differs from the float64 one by more than rounding."""


def measure(case: Case, plan: Plan, result: Result) -> None:
    """Fills in `result`. A contender that fails, or is wrong, gets a failure and no time."""
    torch.manual_seed(0)
    block = case.module_for("eager", plan.device)
    reference.scramble_norms(block)
    x = reference.signed_like(case.empty_input(plan.device))
    dy = checked_dy = torch.randn_like(x)
    allowed = reference.tolerance(x.dtype, plan.tf32 and x.is_cuda)
    # Within rounding of zero, a ReLU's gradient may rightly be 0 or 1. The check avoids that.
    operation = OPERATIONS[case.operation]
    with reference.without_cudnn():
        if operation.has_norm:
            x = _moved_from_the_kink(x, block.get_submodule("norm"))
        if operation.activates_result and case.mode == "train-step":
            checked_dy = dy.masked_fill(_near_the_kink(x, block.get_submodule("conv"), allowed), 0)
        right = _outputs(case, copy.deepcopy(block).double(), x.double(), checked_dy.double())

    for contender in filter(case.admits, plan.backends + plan.peers):
        try:
            module = case.module_for(contender, plan.device)
            with plan.running(contender), torch.set_grad_enabled(case.training):
                if contender in plan.backends:
                    module.load_state_dict(block.state_dict())
                    result.error[contender] = _check(
                        _outputs(case, module, x, checked_dy), right, allowed
                    )
                elif contender in COMPILED_PEERS:
                    module = compiled(module)
                calls = [
                    case.call(module, case.input_for(contender, x), dy.clone())
                    for _ in range(timing.copies_to_rotate(x))
                ]
                seconds = timing.median_seconds(calls, plan.device, graph=plan.graph)
                result.microseconds[contender] = seconds * 1e6
                if case.mode == "train-step":
                    result.peak_bytes[contender] = timing.peak_bytes(calls[0], plan.device)
        except Exception as error:
            result.fail(contender, error)


@torch.no_grad()
def _moved_from_the_kink(x: torch.Tensor, norm: nn.Module) -> torch.Tensor:
    normalised = copy.deepcopy(norm).float()(x.float())
    return torch.where(normalised.abs() < 1e-3, x + 0.125, x)


@torch.no_grad()
def _near_the_kink(x: torch.Tensor, conv: nn.Module, allowed: float) -> torch.Tensor:
    """Where an allowed error could change the sign of the convolution's result."""
    distance: torch.Tensor = copy.deepcopy(conv).double()(x.double()).abs()
    return distance < allowed * distance.max()


def _outputs(
    case: Case, block: nn.Module, x: torch.Tensor, dy: torch.Tensor
) -> dict[str, torch.Tensor]:
    leaves = {"x": x.detach().requires_grad_(), **dict(block.named_parameters())}
    with torch.set_grad_enabled(case.mode == "train-step"):
        y = block(leaves["x"])
    outputs = {"y": y.detach(), **dict(block.named_buffers())}
    if case.mode == "train-step":
        gradients = torch.autograd.grad(y, list(leaves.values()), dy)
        outputs.update(zip((f"the gradient of {name}" for name in leaves), gradients, strict=True))
    return outputs


def _check(
    outputs: dict[str, torch.Tensor], right: dict[str, torch.Tensor], allowed: float
) -> float:
    errors = []
    for name, expected in right.items():
        difference = reference.Difference.of(outputs[name], expected)
        errors.append(difference.error)
        if errors[-1] > allowed:
            raise WrongResult(f"{name}: {difference.describe(allowed)}")
    return max(errors)
