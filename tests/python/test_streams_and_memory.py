"""Streams, CUDA graphs, host threads and allocations."""

import gc
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from block_models import assert_close, assert_identical, assert_same_step, make_pair, step

import atrous

pytestmark = pytest.mark.usefixtures("no_tf32")


def test_side_stream(gpu_target):
    block, stock = make_pair(gpu_target, 32)
    x, late = torch.randn(3, 32, 300, device="cuda"), torch.zeros(3, 32, 300, device="cuda")
    step(make_pair(gpu_target, 32)[0], x)  # Loading a kernel would synchronise the streams.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)  # A launch on another stream would now read zeros.
        actual = step(block, late.copy_(x))
    torch.cuda.synchronize()
    assert_close(actual, step(stock, x), 1e-3)


def test_graph_of_a_whole_step(gpu_target):
    def train(model, optimizer):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    block, stock = make_pair(gpu_target, 32, momentum=None)
    ours, theirs = ((m, torch.optim.SGD(m.parameters(), 0.1)) for m in (block, stock))
    x, side = torch.randn(3, 32, 300, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        train(*ours)
    torch.cuda.synchronize()
    train(*theirs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        loss = train(*ours)
    for shift in range(3):
        x.normal_(shift)
        graph.replay()
        assert_close(loss, train(*theirs), 1e-3)
    assert_close(block.state_dict(), stock.state_dict(), 1e-3)


@pytest.mark.gpu
def test_tensor_on_another_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    assert_same_step(*make_pair("cuda:1"), torch.randn(3, 8, 21, device="cuda:1"))
    assert torch.cuda.current_device() == 0


def test_two_host_threads(target):
    def steps(model, x):
        return [step(model, x + shift) for shift in range(20)][-1]

    def jobs():
        torch.manual_seed(0)
        blocks = [make_pair(target, channels)[0] for channels in (8, 40)]
        return blocks, [torch.randn(2, channels, 300, device=target) for channels in (8, 40)]

    with ThreadPoolExecutor(2) as pool:
        assert_identical(list(pool.map(steps, *jobs())), list(map(steps, *jobs())))


@pytest.mark.parametrize("training", [True, False])
def test_allocates_nothing_of_activation_size_but_y(gpu_target, training):
    block = make_pair(gpu_target, 64)[0].train(training)
    x = torch.randn(8, 64, 10101, device="cuda")
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    block(x)
    assert x.nbytes <= torch.cuda.max_memory_allocated() - before < 1.2 * x.nbytes
    assert torch.cuda.memory_allocated() == before


def test_cpu_allocates_nothing_of_activation_size_but_y():
    block, x = make_pair("cpu", 32)[0], torch.randn(8, 32, 40_000)
    with torch.profiler.profile(profile_memory=True) as profile:
        block(x)
    sizes = [event.self_cpu_memory_usage for event in profile.events()]
    assert x.nbytes <= max(sizes) <= sum(size for size in sizes if size > 0) < 1.2 * x.nbytes


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="has none")
def test_a_large_cpu_output_asks_for_huge_pages():
    x = torch.ones(1, 1, 2**17)
    y = atrous.conv_block(x, torch.full((80, 1, 1), 2.0))
    assert (y == 2).all()
    maps = Path("/proc/self/smaps").read_text()
    ranges = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", maps, re.DOTALL | re.MULTILINE)
    advised = [range(int(a, 16), int(b, 16)) for a, b, flags in ranges if "hg" in flags.split()]
    assert any(y.data_ptr() + y.nbytes // 2 in pages for pages in advised)


def test_many_lengths_leave_nothing_behind(gpu_target):
    block = make_pair(gpu_target, 32)[0].eval().requires_grad_(False)
    x = torch.randn(1, 32, 2100, device="cuda")
    whole = block(x)
    before = torch.cuda.memory_allocated()
    for length in range(100, 2100):
        block(x[..., :length])
    assert torch.cuda.memory_allocated() <= before
    assert_close(block(x[..., :777])[..., :770], whole[..., :770])
