"""What a user is told when a toolkit or a driver doesn't fit, and while the set-up runs."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from atrous import _native

CHECKOUT = Path(__file__).parents[2]

needs_checkout = pytest.mark.skipif(
    not (CHECKOUT / "CMakeLists.txt").exists(), reason="needs the whole checkout"
)


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def run(*command, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@needs_checkout
@pytest.mark.skipif(not shutil.which("cmake"), reason="needs cmake")
def test_an_nvcc_that_rejects_the_host_compiler_gives_a_cpu_build(tmp_path):
    complaint = 'host_config.h:143:2: error: #error -- unsupported GNU version! "gcc"; (14)'
    nvcc = script(tmp_path / "nvcc", f"echo '{complaint}' >&2; exit 1")
    configure = "cmake", "-S", CHECKOUT, "-B", tmp_path / "build"
    result = run(*configure, CUDACXX=nvcc)
    assert result.returncode == 0, result.stderr
    assert "building for the CPU only" in result.stderr
    assert "unsupported GNU version" in result.stderr
    units = json.loads((tmp_path / "build" / "compile_commands.json").read_text())
    assert not [unit for unit in units if unit["file"].endswith(".cu")]
    # The reason is compiled in, for `atrous info`.
    (unit,) = (unit for unit in units if unit["file"].endswith("src/backends.cpp"))
    assert "unsupported GNU version" in unit["command"]
    assert run(*configure, "-DATROUS_CUDA=ON", CUDACXX=nvcc).returncode != 0


@pytest.mark.skipif(not _native.cuda_version(), reason="needs a build with CUDA")
def test_a_driver_that_is_too_old_is_named(tmp_path):
    (tmp_path / "driver.cpp").write_text(
        'extern "C" int cuDriverGetVersion(int* version) { *version = 11040; return 0; }'
    )
    library = tmp_path / "libcuda.so.1"
    subprocess.check_call(["c++", "-shared", "-fPIC", tmp_path / "driver.cpp", "-o", library])
    output = run(sys.executable, "-m", "atrous", "info", LD_LIBRARY_PATH=tmp_path).stdout
    assert "the NVIDIA driver supports CUDA 11.4" in output
    assert f"needs one for CUDA {_native.cuda_version().split('.')[0]}.0 or later" in output


@needs_checkout
@pytest.mark.parametrize("status", [0, 1])
def test_the_set_up_shows_progress_and_a_failures_log(tmp_path, status):
    shutil.copytree(CHECKOUT / "scripts", tmp_path / "scripts")
    lines = "echo '  [3/40] Building CXX object'; echo chatter >&2"
    script(tmp_path / ".venv" / "bin" / "pip", f"{lines}; exit {status}")
    result = run(tmp_path / "scripts" / "setup")
    assert result.returncode == status
    assert "[3/40] Building" in result.stdout
    assert "chatter" not in result.stdout
    assert ("chatter" in result.stderr) == bool(status)


@needs_checkout
@pytest.mark.skipif(
    not (shutil.which("cmake") and shutil.which("nvcc")), reason="needs cmake and nvcc"
)
def test_blackwell_gets_machine_code_where_the_toolkit_has_it(tmp_path):
    assert run("cmake", "-S", CHECKOUT, "-B", tmp_path, "-DATROUS_CUDA=ON").returncode == 0
    commands = (tmp_path / "compile_commands.json").read_text()
    known = run("nvcc", "--list-gpu-code").stdout
    for code in ("sm_80", "sm_100", "sm_120"):
        assert (f"code={code}" in commands) == (code in known)


@pytest.mark.gpu
def test_a_failed_gpu_is_not_reported_as_out_of_memory():
    program = """
import contextlib, torch, atrous
block = atrous.DilatedResidualBlock(8).cuda().eval()
x = torch.zeros(1, 8, 1000, device="cuda")
block(x)
with contextlib.suppress(RuntimeError):
    x.view(-1)[torch.tensor([10**6], device="cuda")].cpu()
block(x.expand(10000, -1, -1))
"""
    complaint = run(sys.executable, "-c", program).stderr
    assert "device-side assert" in complaint
    assert "out of memory" not in complaint
