"""Times calls and measures their memory, for the benchmarks and the checker."""

import itertools
import math
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import torch

Call = Callable[[], object]

MOST_COPIES = 6
_SAMPLES = 9
_GPU_BUDGET = 0.03
_CPU_BUDGET = 0.2


@contextmanager
def peer_settings(tf32: bool = True) -> Iterator[None]:
    """Lets cuDNN search for its best algorithm, and sets the precision of fp32 on a GPU."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    before = cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32
    cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32 = True, tf32, tf32
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32 = before


def copies_to_rotate(x: torch.Tensor) -> int:
    """How many inputs like `x` overflow a GPU's L2 cache. Small inputs stay in it regardless."""
    if not x.is_cuda:
        return 1
    cache_bytes: int = torch.cuda.get_device_properties(x.device).L2_cache_size
    return min(max(math.ceil(2 * cache_bytes / max(x.nbytes, 1)), 2), MOST_COPIES)


def median_seconds(
    calls: Sequence[Call], device: torch.device, *, graph: bool = True, budget: float | None = None
) -> float:
    """The time of one of `calls`, which do the same work on different inputs and run in turn.

    On a GPU, `graph` times replays of a CUDA graph, which leaves the host's overhead out.
    Otherwise the calls run from a plain Python loop. Sampling takes about `budget` seconds.
    """
    on_gpu = device.type == "cuda"
    if budget is None:
        budget = _GPU_BUDGET if on_gpu else _CPU_BUDGET
    if on_gpu and graph:
        return _median(_capture(calls).replay, _device_clock, budget) / len(calls)

    def run_all() -> None:
        for call in calls:
            call()

    run_all()
    return _median(run_all, _synchronised_clock if on_gpu else _host_clock, budget) / len(calls)


def peak_bytes(call: Call, device: torch.device) -> int:
    """The most memory that PyTorch holds during `call`, beyond what it held before."""
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        call()
        return int(torch.cuda.max_memory_allocated(device) - before)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler logs every start and stop.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return int(max(itertools.accumulate((event.nbytes() for event in events), initial=0)))


@cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def _capture(calls: Sequence[Call]) -> torch.cuda.CUDAGraph:
    # Compiling and tuning can't be captured, so they happen first, on the same stream.
    stream = _capture_stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        calls[0]()
        calls[-1]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        # Results held to the end get addresses of their own, so that writes miss L2 as well.
        results = [call() for call in calls]
    del results
    return graph


# A clock gives the seconds of each of `samples` runs of `repeats` calls.
_Clock = Callable[[Call, int, int], list[float]]


def _median(run: Call, clock: _Clock, budget: float) -> float:
    estimate = max(min(clock(run, 2, 1)), 1e-7)
    samples = min(max(int(budget / estimate), 3), _SAMPLES)
    repeats = max(int(budget / estimate / samples), 1)
    return statistics.median(clock(run, samples, repeats)) / repeats


def _host_clock(run: Call, samples: int, repeats: int, wait: Call = lambda: None) -> list[float]:
    wait()
    marks = [time.perf_counter()]
    for _ in range(samples):
        for _ in range(repeats):
            run()
        wait()
        marks.append(time.perf_counter())
    return [end - start for start, end in itertools.pairwise(marks)]


def _synchronised_clock(run: Call, samples: int, repeats: int) -> list[float]:
    return _host_clock(run, samples, repeats, torch.cuda.synchronize)


def _device_clock(run: Call, samples: int, repeats: int) -> list[float]:
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(samples + 1)]
    run()  # Keeps the GPU busy while the host queues the first sample.
    marks[0].record()
    for mark in marks[1:]:
        for _ in range(repeats):
            run()
        mark.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) / 1e3 for start, end in itertools.pairwise(marks)]
