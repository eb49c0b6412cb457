"""Runs the suite's cases: compiled and checked side by side, then timed one at a time."""

import multiprocessing
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any

import torch
from suite_case import Case, Contest

Result = dict[str, Any]

MOST_TRAINING_CHECKS = 2  # At once: a training step in float64 takes up to 25 GB.

_contests: dict[Case, Contest] = {}  # Those that this process has prepared and not yet timed.


def compile_case(case: Case) -> Result:
    _contests[case] = Contest(case)
    start = time.perf_counter()
    _contests[case].compile()
    return {"compile_seconds": time.perf_counter() - start} if case.compiled else {}


def check_case(case: Case) -> Result:
    return _contests[case].check()


def time_case(case: Case, seconds: float) -> Result:
    return {"ms": _contests.pop(case).time(seconds)}


def run_here(cases: Sequence[Case], seconds: float) -> Iterator[tuple[Case, Result]]:
    for case in cases:
        try:
            result = compile_case(case) | check_case(case) | time_case(case, seconds)
        except Exception as error:
            _contests.clear()
            result = _failure(error)
        yield case, result


def run_in_workers(
    cases: Sequence[Case], seconds: float, jobs: int
) -> Iterator[tuple[Case, Result]]:
    """A case stays in the process that compiled it, so nothing is traced twice."""
    waiting = deque(sorted(cases, key=lambda case: not case.compiled))
    prepared: dict[Case, tuple[ProcessPoolExecutor, Result]] = {}
    room = threading.Semaphore(MOST_TRAINING_CHECKS)
    workers = []

    def new_worker() -> ProcessPoolExecutor:
        worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start_worker)
        workers.append(worker)
        return worker

    def prepare_cases(worker: ProcessPoolExecutor) -> None:
        while True:
            try:
                case = waiting.popleft()
            except IndexError:
                return
            start = time.perf_counter()
            result = _call(worker, compile_case, case)
            if "failure" not in result:
                with room if case.mode == "training" else nullcontext():
                    result |= _call(worker, check_case, case)
            prepared[case] = worker, result
            state = result.get("failure", f"ready after {time.perf_counter() - start:.0f} s")
            print(f"[{len(prepared)}/{len(cases)}] {case.name}: {state}", file=sys.stderr)
            if "failure" in result:  # The process may be dead, or its CUDA context spoiled.
                worker = new_worker()

    threads = ThreadPoolExecutor(jobs)
    try:
        list(threads.map(prepare_cases, [new_worker() for _ in range(jobs)]))
        for case in cases:
            worker, result = prepared[case]
            if "failure" not in result:
                result |= _call(worker, time_case, case, seconds)
            yield case, result
    finally:
        waiting.clear()
        threads.shutdown()
        for worker in workers:
            worker.shutdown(wait=False)


def _start_worker() -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # The workers fill the cores already.


def _call(worker: ProcessPoolExecutor, stage: Callable[..., Result], *arguments: Any) -> Result:
    try:
        return worker.submit(_leaving_memory_free, stage, *arguments).result()
    except Exception as error:
        return _failure(error)


def _leaving_memory_free(stage: Callable[..., Result], *arguments: Any) -> Result:
    try:
        return stage(*arguments)
    finally:
        torch.cuda.empty_cache()


def _failure(error: Exception) -> Result:
    return {"failure": f"{type(error).__name__}: {error}"}
