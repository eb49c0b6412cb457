"""torch.compile for the peers, with its cache filled in parallel beforehand."""

import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NoReturn, cast

import torch
from torch import nn

from atrous._cli.bench.cases import COMPILED_PEERS, Case
from atrous._cli.timing import peer_settings

_MOST_WORKERS = 15
_GPU_BYTES_A_WORKER = 2 << 30


@contextmanager
def compiler_settings(tf32: bool) -> Iterator[None]:
    """Settings are part of the cache's key, so every process must use the same ones."""
    from torch._functorch import config

    with peer_settings(tf32), config.patch(force_non_lazy_backward_lowering=True):
        yield


def compiled(module: nn.Module, backend: str | Callable[..., Any] = "inductor") -> nn.Module:
    # With fullgraph, the recompile limit is an error instead of a silent return to eager.
    return cast(nn.Module, torch.compile(module, backend=backend, fullgraph=True, dynamic=False))


def fill_cache(
    cases: Sequence[Case], peers: Sequence[str], device: torch.device, tf32: bool
) -> None:
    """Compiles on every core, so that the timing loop only loads and tunes."""
    # The two training modes share their graphs.
    graphs = (replace(case, mode="train-step") if case.training else case for case in cases)
    jobs = [
        (case, peer, device, tf32)
        for case in dict.fromkeys(graphs)
        for peer in peers
        if peer in COMPILED_PEERS and case.admits(peer)
    ]
    workers = min(len(os.sched_getaffinity(0)) - 1, len(jobs) // 3, _MOST_WORKERS)
    if device.type == "cuda":
        workers = min(workers, torch.cuda.mem_get_info()[0] // _GPU_BYTES_A_WORKER)
    if workers < 1:
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))
    try:
        futures = [pool.submit(_compile_without_running, *job) for job in jobs]
        for future, job in zip(reversed(futures), reversed(jobs), strict=True):
            if future.cancel():
                _compile_without_running(*job)
        wait([future for future in futures if not future.cancelled()])
    finally:
        pool.shutdown(cancel_futures=True)


def _compile_without_running(case: Case, peer: str, device: torch.device, tf32: bool) -> None:
    # A first run tunes the kernels and stores the winners. Tuned on a GPU that other workers are
    # using, the peer would be slower than it should be.
    from torch._inductor import config

    def stop(*inputs: object) -> NoReturn:
        raise InterruptedError

    def backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        torch._inductor.compile(graph, inputs)
        return stop

    torch.compiler.reset()
    # The timing loop meets any real failure again, and reports it.
    with (
        suppress(Exception),
        compiler_settings(tf32),
        config.patch(compile_threads=1),
        torch.set_grad_enabled(case.training),
    ):
        x = case.input_for(peer, case.empty_input(device))
        compiled(case.module_for(peer, device), backend)(x)
