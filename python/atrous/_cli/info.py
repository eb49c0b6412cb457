"""Show the devices, their back ends and the build."""

import argparse
import platform
import re
from pathlib import Path

import torch

import atrous
from atrous import _native


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command has no options."""


def run(args: argparse.Namespace) -> int:
    toolkit, obstacle = _native.cuda_version(), _native.ops._cuda_obstacle()
    build = f"CUDA {toolkit}" if toolkit else f"CPU only: {obstacle}"
    print(f"atrous   {atrous.__version__} ({build})")
    print(f"PyTorch  {torch.__version__}, Python {platform.python_version()}")
    if toolkit and obstacle:
        print(f"driver   too old: {obstacle}")
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    for device in [torch.device("cpu"), *gpus]:
        backends = ", ".join(atrous.backends(device)) or "none"
        print(f"{device!s:8} {describe(device)}\n         back ends: {backends}")
    if not gpus:
        print("cuda     PyTorch sees no GPU")
    return 0


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        return f"{gpu.name}, compute capability {gpu.major}.{gpu.minor}"
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{model[1] if model else platform.machine()}, {torch.get_num_threads()} threads"
