"""Runs a solution through a problem's trials."""

import torch
from torch import nn

from atrous._cli.check.problem import Expected, Problem, Trial, map_tensors, state_of
from atrous._cli.check.verdict import Rejection
from atrous._cli.reference import Difference


class Verifier:
    def __init__(self, problem: Problem, model: nn.Module) -> None:
        self._problem = problem
        self._model = model
        self._own_names = _match_norm_tensors(problem, model)
        self._hint = _initialisation_hint(problem, model)
        # Every trial uses these tensors, so that a cache keyed on their address is found out.
        self._inputs = map_tensors(torch.clone, problem.trials[0].inputs)
        self._earlier: list[tuple[torch.Tensor, torch.Tensor]] = []

    def run(self, trial: Trial) -> torch.Tensor:
        inputs = [
            (given, values)
            for given, values in zip(self._inputs, trial.inputs, strict=True)
            if isinstance(values, torch.Tensor)
        ]
        for given, values in inputs:
            given.data.copy_(values)
        for name, own in self._norm_tensors().items():
            own.data.copy_(trial.norms_before[name].reshape(own.shape))

        self._model.train(trial.training)
        output: torch.Tensor = self._model(*self._inputs)
        if self._problem.request.device.type == "cuda":
            torch.cuda.synchronize()

        _require_same_kind(output, trial.output)
        if not all(_identical(given, values) for given, values in inputs):
            raise Rejection("input-changed", f"forward changed its input ({trial.label}).")
        self._check_output(output, trial)
        self._check_norms(trial)
        self._earlier.append((output.detach(), output.detach().clone()))
        return output

    def _norm_tensors(self) -> dict[str, torch.Tensor]:
        state = state_of(self._model)
        return {name: state[own_name] for name, own_name in self._own_names.items()}

    def _check_output(self, output: torch.Tensor, trial: Trial) -> None:
        difference = Difference.of(output, trial.output.value)
        if difference.error > trial.output.allowed:
            if any(_identical(output, values) for _, values in self._earlier):
                message = "forward returned an earlier call's output for a new input"
                raise Rejection("remembered", f"{message} ({trial.label}).")
            where = difference.describe(trial.output.allowed)
            raise Rejection("output", f"the output differs ({trial.label}). {where}{self._hint}")
        inputs = [x.untyped_storage() for x in self._inputs if isinstance(x, torch.Tensor)]
        for returned, values in self._earlier:
            if returned.untyped_storage() not in inputs and not _identical(returned, values):
                raise Rejection("overwritten", "forward overwrote an earlier call's output.")

    def _check_norms(self, trial: Trial) -> None:
        for name, own in self._norm_tensors().items():
            if name not in trial.norms_after:
                continue
            expected, before = trial.norms_after[name], trial.norms_before[name]
            after = own.reshape(before.shape)
            difference = Difference.of(after, expected.value)
            if difference.error > expected.allowed:
                fault = "was not updated" if _identical(after, before) else "is wrong"
                message = f"{self._own_names[name]} {fault} ({trial.label})."
                raise Rejection("statistics", f"{message} {difference.describe(expected.allowed)}")


def judges_objections(output: torch.Tensor, eager: torch.Tensor) -> list[str]:
    """KernelBench compares with eager PyTorch's rounded result, where we compare with float64."""
    bound = 1e-4 if eager.dtype == torch.float32 else 1e-2
    apart = int((~torch.isclose(eager, output, rtol=bound, atol=bound)).sum())
    message = f"its comparison: {apart} of {eager.numel()} values are not within {bound} of eager's"
    return [message] if apart else []


def _identical(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())


def _require_same_kind(output: object, expected: Expected) -> None:
    if not isinstance(output, torch.Tensor):
        returned = "None" if output is None else f"a {type(output).__name__}"
        raise Rejection("result", f"forward returned {returned}, not a tensor.")
    for what, got, wanted in (
        ("shape", tuple(output.shape), tuple(expected.value.shape)),
        ("type", output.dtype, expected.eager.dtype),
        ("device", output.device, expected.value.device),
    ):
        if got != wanted:
            raise Rejection("result", f"the output's {what} is {got} and should be {wanted}.")


def _match_norm_tensors(problem: Problem, model: nn.Module) -> dict[str, str]:
    """The solution's name for each norm tensor. Names are free, so initial values decide."""
    unmatched = state_of(model)
    matches = {}
    for name in problem.norm_names:
        initial = problem.initial_state[name]
        is_parameter = isinstance(initial, nn.Parameter)
        candidates = [
            own_name
            for own_name, own in unmatched.items()
            if isinstance(own, nn.Parameter) == is_parameter
            and _identical(own.flatten(), initial.flatten())
        ]
        leaf = name.rpartition(".")[2]
        if candidates:
            matches[name] = min(candidates, key=lambda c: (c != name, not c.endswith(leaf)))
            del unmatched[matches[name]]
        elif initial.is_floating_point():  # A solution need not count its batches.
            kind = "parameter" if is_parameter else "buffer"
            raise Rejection("parameters", f"ModelNew has no {kind} that starts as {name} does.")
    return matches


def _initialisation_hint(problem: Problem, model: nn.Module) -> str:
    own = [tensor.detach().flatten().sort().values for tensor in state_of(model).values()]
    for name, initial in problem.initial_state.items():
        values = initial.detach().flatten().sort().values
        if name not in problem.norm_names and not any(_identical(values, other) for other in own):
            return (
                f" No tensor of ModelNew starts as {name} does: weights are not copied, so create "
                "the layers in the reference's order."
            )
    return ""
