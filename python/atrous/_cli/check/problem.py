"""The reference's side of a check, worked out before any of the solution's code runs."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from atrous._cli import reference, timing
from atrous._cli.check import loading
from atrous._cli.check.verdict import Rejection, Request

State = dict[str, torch.Tensor]

_SEED = 42
_MOST_EAGER_ERROR = 0.1


@dataclass(frozen=True)
class Expected:
    value: torch.Tensor
    allowed: float
    eager: torch.Tensor


@dataclass(frozen=True)
class Trial:
    label: str
    training: bool
    inputs: list[Any]
    norms_before: State
    output: Expected
    norms_after: dict[str, Expected]


def state_of(model: nn.Module) -> State:
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def map_tensors(
    function: Callable[[torch.Tensor], torch.Tensor], values: Sequence[Any]
) -> list[Any]:
    return [function(value) if isinstance(value, torch.Tensor) else value for value in values]


class Problem:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.names = _definitions(request)  # A judge runs the solution among these.
        self.model = self.build(self.names["Model"])
        self.initial_state = copy.deepcopy(state_of(self.model))
        inputs = map_tensors(self._place, self.names["get_inputs"]())

        scrambled = copy.deepcopy(self.model)
        self.norm_names = reference.scramble_norms(scrambled)
        first = self._trial("train mode, as constructed", self.model, inputs)
        # Its running mean can be too near zero to judge, so statistics wait for the other trials.
        self.trials = [replace(first, norms_after={})]
        for mode in ("train", "train", "eval", "eval"):
            label = f"{mode} mode, signed input, norm parameters far from their defaults"
            model = scrambled.train(mode == "train")
            self.trials.append(self._trial(label, model, map_tensors(_signed, inputs)))

    def build(self, make_model: Callable[..., nn.Module]) -> nn.Module:
        """Weights are never copied: the two models must draw the same ones from the same seed."""
        torch.manual_seed(_SEED)
        arguments = self.names["get_init_inputs"]()
        torch.manual_seed(_SEED)
        model = make_model(*arguments)
        if not isinstance(model, nn.Module):
            raise Rejection("missing", f"{type(model).__name__} is not a torch.nn.Module.")
        return model.to(self.request.device, self.request.dtype)

    def microseconds(self, model: nn.Module) -> float:
        """As a judge times it: in train mode, with gradients enabled, from a Python loop."""
        inputs = self.trials[0].inputs
        tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
        copies = min(map(timing.copies_to_rotate, tensors), default=1)
        sets = [map_tensors(torch.clone, inputs) for _ in range(copies)]
        calls = [partial(model, *arguments) for arguments in sets]
        model.train()
        return 1e6 * timing.median_seconds(calls, self.request.device, graph=False, budget=0.2)

    def _place(self, tensor: torch.Tensor) -> torch.Tensor:
        dtype = self.request.dtype if tensor.is_floating_point() else tensor.dtype
        return tensor.to(self.request.device, dtype)

    @torch.no_grad()
    def _trial(self, label: str, model: nn.Module, inputs: list[Any]) -> Trial:
        eager, exact = copy.deepcopy(model), copy.deepcopy(model).double()
        eager_output = eager(*map_tensors(torch.clone, inputs))
        if not isinstance(eager_output, torch.Tensor) or eager_output.numel() == 0:
            raise Rejection("result", "Model.forward must return one tensor that is not empty.")
        with reference.without_cudnn():
            exact_output = exact(*map_tensors(_as_double, inputs))
        before, eager_after, exact_after = state_of(model), state_of(eager), state_of(exact)
        return Trial(
            label,
            model.training,
            inputs,
            {name: before[name].clone() for name in self.norm_names},
            self._expected(eager_output, exact_output),
            {
                name: self._expected(eager_after[name], exact_after[name])
                for name in self.norm_names
            },
        )

    def _expected(self, eager: torch.Tensor, exact: torch.Tensor) -> Expected:
        eager_error = reference.Difference.of(eager, exact).error
        if eager_error > _MOST_EAGER_ERROR:
            message = f"Model differs from its own float64 result by {eager_error:.0%}. "
            raise Rejection("result", message + "A random or unstable model can't be a reference.")
        rounding = reference.tolerance(self.request.dtype, self.request.tf32 and eager.is_cuda)
        return Expected(exact, max(rounding, 2 * eager_error), eager)


def _definitions(request: Request) -> dict[str, Any]:
    if request.problem:
        code = loading.compile_source(loading.read_source(request.problem), request.problem)
        return loading.run_code(
            code, "atrous_problem", {}, "Model", "get_inputs", "get_init_inputs"
        )
    shape = request.shape
    return {
        "torch": torch,
        "nn": nn,
        "Model": reference.UnfusedBlock,
        "get_inputs": lambda: [torch.randn(shape.of_input)],
        "get_init_inputs": lambda: shape.of_block,
    }


def _signed(tensor: torch.Tensor) -> torch.Tensor:
    return reference.signed_like(tensor) if tensor.is_floating_point() else tensor


def _as_double(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.float64 if tensor.is_floating_point() else tensor.dtype, copy=True)
