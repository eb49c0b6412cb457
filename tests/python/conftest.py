import importlib
import os
import sys

import pytest
import torch
from torch.nn import functional

import atrous
from atrous._cli.reference import without_cudnn

pytest.register_assert_rewrite("block_cases")

RTX_SHARED_MEMORY = 99 * 1024
# name: back end, shared-memory limit
TARGETS = {
    "cpu_portable": ("cpu_portable", None),
    "cpu_avx2": ("cpu_avx2", None),
    "cpu_avx512": ("cpu_avx512", None),
    "cuda_wgmma": ("cuda_wgmma", None),
    "cuda_mma": ("cuda_mma", None),
    "cuda_mma_99KB": ("cuda_mma", RTX_SHARED_MEMORY),
}
GPU_TARGETS = [pytest.param(name, marks=pytest.mark.gpu) for name in TARGETS if "cuda" in name]
CPU_TARGETS = [name for name in TARGETS if "cpu" in name]


def pytest_addoption(parser):
    reason = "Keep cuDNN out of stock's conv1d: some of its kernels crash under racecheck."
    parser.addoption("--without-cudnn", action="store_true", help=reason)


def pytest_configure():
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    torch.set_num_threads(max(1, torch.get_num_threads() // workers))


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _stock_convolutions(request, monkeypatch):
    """Switching cuDNN off for the whole test would also switch off TF32, and so the chains."""
    if request.config.getoption("--without-cudnn"):
        monkeypatch.setattr(functional, "conv1d", without_cudnn()(functional.conv1d))


def force(name):
    backend, limit = TARGETS[name]
    device = torch.device(backend.split("_")[0])
    if backend not in atrous.backends(device):
        pytest.skip(f"{backend} cannot run here")
    with atrous.use_backend(backend, shared_memory_limit=limit):
        yield device


@pytest.fixture(params=[*CPU_TARGETS, *GPU_TARGETS])
def target(request):
    """Forces each back end in turn, and gives its device."""
    yield from force(request.param)


@pytest.fixture(params=CPU_TARGETS)
def cpu_target(request):
    """Like `target`, for the CPU back ends only."""
    yield from force(request.param)


@pytest.fixture(params=GPU_TARGETS)
def gpu_target(request):
    """Like `target`, for the CUDA back ends only."""
    yield from force(request.param)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Each kind of device, on its default back end."""
    return torch.device(request.param)


@pytest.fixture
def hopper():
    if "cuda_wgmma" not in atrous.backends("cuda"):
        pytest.skip("cuda_wgmma cannot run here")


@pytest.fixture
def no_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def run_example(monkeypatch, capsys):
    """Runs an example's command line in this process, and gives what it printed."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [f"{name}.py", *map(str, arguments)])
        importlib.import_module(name).main()
        return capsys.readouterr()

    return run


@pytest.fixture
def ensemble(monkeypatch, tmp_path):
    """Two small splice networks by their checkpoints, which the examples then expect."""
    from splice_data import SmallNetwork, random_network

    monkeypatch.setattr("splice_network.SpliceNetwork", SmallNetwork)
    networks = {tmp_path / f"model{seed}.pt": random_network(seed) for seed in (1, 2)}
    for path, network in networks.items():
        torch.save(network.state_dict(), path)
    return networks


@pytest.fixture(params=["networks", "blocks"])
def route(request, monkeypatch):
    """A fused model's two routes. Checkpointing and torch.compile take the second."""
    if request.param == "blocks":
        monkeypatch.setattr("atrous._fuse.networks.NetworkStep.run", lambda *_: None)
