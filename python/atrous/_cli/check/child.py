"""The process that runs the user's code. It saves its verdict whenever a stage begins."""

import faulthandler
import json
import pickle
import sys
import traceback
from dataclasses import asdict
from pathlib import Path

import torch

from atrous._cli.check import loading, static_rules
from atrous._cli.check.problem import Problem
from atrous._cli.check.verdict import PROBLEM_STAGE, Rejection, Request, Verdict
from atrous._cli.check.verifier import Verifier, judges_objections


class Checker:
    def __init__(self, request: Request, verdict_path: Path) -> None:
        self._request = request
        self._verdict_path = verdict_path
        self._verdict = Verdict()

    def run(self) -> None:
        verdict = self._verdict
        try:
            self._run_stages()
        except Rejection as rejection:
            verdict.cause, verdict.message = rejection.cause, str(rejection)
            verdict.line = rejection.line
        except (Exception, SystemExit) as error:
            in_problem = verdict.stage == PROBLEM_STAGE
            path = str(self._request.problem if in_problem else self._request.solution)
            frames = traceback.extract_tb(error.__traceback__)
            verdict.cause, verdict.message = "exception", f"{type(error).__name__}: {error}"
            verdict.line = next((f.lineno for f in reversed(frames) if f.filename == path), None)
        self._save()

    def _run_stages(self) -> None:
        verdict = self._verdict
        self._begin("load")
        source = loading.read_source(self._request.solution)
        code = loading.compile_source(source, self._request.solution)
        verdict.kernelbench = static_rules.objections(source)

        self._begin(PROBLEM_STAGE)
        torch.backends.cudnn.allow_tf32 = self._request.tf32
        torch.backends.cudnn.benchmark = True
        problem = Problem(self._request)
        eager_microseconds = problem.microseconds(problem.model)

        self._begin("build")
        names = loading.run_code(code, "atrous_solution", problem.names, "ModelNew")
        model = problem.build(names["ModelNew"])

        self._begin("verify")
        verifier = Verifier(problem, model)
        with torch.no_grad():
            first, *others = problem.trials
            verdict.kernelbench += judges_objections(verifier.run(first), first.output.eager)
            for trial in others:
                verifier.run(trial)

        self._begin("time")
        microseconds = problem.microseconds(model)
        # What was timed must be right too: gradients enabled, and after many calls.
        verifier.run(problem.trials[1])
        verdict.right, verdict.microseconds = True, microseconds
        verdict.eager_microseconds = eager_microseconds
        verdict.speedup = eager_microseconds / microseconds

    def _begin(self, stage: str) -> None:
        self._verdict.stage = stage
        self._save()

    def _save(self) -> None:
        # Renamed into place, because the process may be killed at any moment.
        draft = self._verdict_path.with_suffix(".draft")
        draft.write_text(json.dumps(asdict(self._verdict)))
        draft.replace(self._verdict_path)


if __name__ == "__main__":
    faulthandler.enable()
    Checker(pickle.load(sys.stdin.buffer), Path(sys.argv[1])).run()
