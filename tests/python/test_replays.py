"""A network's calls whose addresses come back run as one CUDA graph, to the same results."""

import copy
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from plans import steered
from torch import nn

import atrous

pytestmark = pytest.mark.gpu


class Block(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def tower(channels, *between):
    def block(d):
        conv = nn.Conv1d(channels, channels, 3, padding=d, dilation=d)
        return Block(nn.BatchNorm1d(channels), nn.GELU(), conv, *copy.deepcopy(between))

    return atrous.fuse(nn.Sequential(*(block(1 + i % 3) for i in range(16))).cuda())


def graph_calls(name, call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
    return sum(f"Graph{name}" in event.name for event in profile.events())


def train(model, steps):
    """The last weights and statistics, after steps whose data and momentum change."""
    torch.manual_seed(1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(steps):
        model[0][0].momentum = 0.1 if step < steps - 3 else 0.5
        optimizer.zero_grad()
        model(
            torch.randn(4, model[0][0].num_features, 600, device="cuda")
        ).square().mean().backward()
        optimizer.step()
    return [tensor.clone() for tensor in model.state_dict().values()]


@pytest.mark.memcheck
@pytest.mark.parametrize("between", [(), (nn.Dropout(0.2),)])
@pytest.mark.parametrize("channels", [24, 96])
def test_replayed_training_has_the_same_bits(gpu_target, channels, between):
    model = tower(channels, *between)
    twin = copy.deepcopy(model)
    with steered():  # Nothing is replayed then.
        expected = train(twin, 16)
    assert all(map(torch.equal, train(model, 16), expected))


def test_a_training_loop_is_soon_replayed():
    model = tower(96)
    assert graph_calls("Launch", lambda: train(model, 30)) >= 30


@torch.no_grad()
def test_replayed_inference_follows_its_input_and_weights():
    model, x = tower(96).eval(), torch.randn(2, 96, 500, device="cuda")
    for _ in range(8):
        model(x)
    assert graph_calls("Launch", lambda: model(x)) == 1
    for _ in range(3):
        x.normal_()
        model[3][2].weight.normal_(std=0.1)
        replayed = model(x).cpu()
        with steered():
            assert torch.equal(replayed, model(x).cpu())


@torch.no_grad()
def test_a_replay_runs_on_the_current_stream_and_inside_a_capture():
    model, x = tower(96).eval(), torch.randn(2, 96, 500, device="cuda")
    expected, stream, graph = model(2 * x), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(8):
            torch.cuda._sleep(2_000_000)
            assert torch.equal(model(2 * x), expected)
    with torch.cuda.graph(graph):
        for _ in range(8):
            y = model(2 * x)
    graph.replay()
    assert torch.equal(y, expected)


@torch.no_grad()
def test_a_capture_survives_the_end_of_a_replay():
    model, x = tower(96).eval(), torch.randn(2, 96, 500, device="cuda")
    expected, graph = model(x[:, :, :100]), torch.cuda.CUDAGraph()
    for _ in range(8):
        model(x)
    with torch.cuda.graph(graph):
        for length in range(108, 99, -1):  # More shapes than a network remembers.
            y = model(x[:, :, :length])
    graph.replay()
    assert torch.equal(y, expected)


def test_another_thread_may_synchronise_meanwhile():
    model, is_done, errors = tower(96), threading.Event(), []

    def synchronise():
        while not is_done.wait(1e-4):
            try:
                torch.cuda.synchronize()
            except RuntimeError as error:
                errors.append(error)

    thread = threading.Thread(target=synchronise)
    thread.start()
    try:
        train(model, 10)
    finally:
        is_done.set()
        thread.join()
    assert not errors


def test_a_thread_that_ends_leaves_its_graphs_to_the_next_recording():
    """Autograd's threads end while the process unloads CUDA, when a call to it may crash."""
    model, x = tower(104).eval(), torch.randn(2, 104, 500, device="cuda")

    @torch.no_grad()
    def loop():
        for _ in range(8):
            model(x)

    def end_thread():
        pool.shutdown()
        time.sleep(0.2)  # Its thread-local objects outlast the join.

    pool = ThreadPoolExecutor(1)
    pool.submit(loop).result()
    assert graph_calls("ExecDestroy", end_thread) == 0
    assert graph_calls("ExecDestroy", loop) >= 1
