"""What a release stored still opens, and gives the same results. See make_stored_formats.py."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from make_stored_formats import outputs_of
from stored_models import Network, Unit

import atrous

RELEASES = sorted(Path(__file__).with_name("stored").iterdir())
CONVOLUTIONS = {"aten::conv1d", "aten::convolution", "aten::convolution_backward"}


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


def unpickle(path):
    return torch.load(path, weights_only=False)


def check_outputs(model, path, device="cpu"):
    """Returns the convolutions that PyTorch ran itself."""
    expected = torch.load(path.with_name("expected.pt"), map_location=device)
    with torch.autograd.profiler.profile() as profile:
        outputs = outputs_of(model, expected["x"])
    torch.testing.assert_close(outputs, expected[path.name], rtol=1e-4, atol=1e-4)
    return CONVOLUTIONS & {event.name for event in profile.function_events}


@pytest.mark.usefixtures("no_tf32")
@pytest.mark.parametrize("name", ["block.pt", "fused_model.pt"])
def test_a_pickle_runs_in_our_kernels(release, name, device):
    model = unpickle(release / name).to(device)
    assert not check_outputs(model, release / name, device)
    assert atrous.last_backend() == atrous.backends(device)[0]


def test_a_pickled_block_keeps_its_settings(release):
    block = unpickle(release / "block.pt")
    assert isinstance(block, atrous.DilatedResidualBlock)
    assert (block.norm.eps, block.norm.momentum, block.training) == (1e-2, 0.3, False)
    atrous.DilatedResidualBlock(4, 4, 3).load_state_dict(block.state_dict())


def test_each_part_of_a_pickled_model_is_still_fused(release):
    model = unpickle(release / "fused_model.pt")
    assert "4 of 4 convolutions fused" in atrous.explain(model)
    for part in (model.body, model.body[0], model.body[1], model.body[1][0]):
        with torch.autograd.profiler.profile() as profile:
            part(torch.randn(1, 4, 9))
        assert not CONVOLUTIONS & {event.name for event in profile.function_events}


def test_a_pickled_model_can_be_saved_again(release, tmp_path):
    path = release / "fused_model.pt"
    torch.save(unpickle(path), tmp_path / "again.pt")
    assert not check_outputs(unpickle(tmp_path / "again.pt"), path)


def test_a_pickled_model_can_be_unfused(release):
    path = release / "fused_model.pt"
    model = atrous.unfuse(unpickle(path))
    assert (type(model), type(model.body[1][0])) == (Network, Unit)
    assert type(model.body) is type(model.body[1]) is torch.nn.Sequential
    assert check_outputs(model, path)
    Network(4).load_state_dict(model.state_dict())


@pytest.mark.parametrize("name", ["exported.pt2", "exported_training.pt2"])
def test_an_exported_program_runs_in_our_kernels(release, name):
    program = torch.export.load(release / name)
    assert sum(str(node.target).startswith("atrous.") for node in program.graph.nodes) == 2
    model = program.module()
    assert not check_outputs(model, release / name)
    assert model(torch.randn(3, 4, 50)).shape == (3, 4, 50)


def test_bench_results_give_the_same_figures(release, tmp_path):
    def figures(tables):
        rows = (line for line in tables.splitlines() if line.startswith("|"))
        return [re.findall(r"(?:block|profile)-\w+|\d[\d.]*[%×]?", row) for row in rows]

    def times(path):
        return [result["microseconds"] for result in json.loads(path.read_text())["results"]]

    saved, again = release / "bench.json", tmp_path / "again.json"
    command = [sys.executable, "-m", "atrous", "bench", "--from-json", saved, "--json", again]
    tables = subprocess.check_output(command, encoding="utf-8")
    assert figures(tables) == figures((release / "bench.txt").read_text("utf-8"))
    assert times(again) == times(saved)
