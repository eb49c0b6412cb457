"""Writes what a user can store, for test_stored_formats.py to open in later versions.

Run it once for a release, with that release and the oldest PyTorch that it supports:

    python tests/python/make_stored_formats.py tests/python/stored/COMMIT
"""

import subprocess
import sys
from pathlib import Path

import torch
from stored_models import Network
from torch import nn

import atrous

CHANNELS = 4


class EveryOption(nn.Module):
    """Calls the operator with and without each operand, and with a different value in each slot."""

    def __init__(self):
        super().__init__()
        self.block = atrous.DilatedResidualBlock(CHANNELS, 3, 2)
        self.conv = nn.Conv1d(CHANNELS, CHANNELS, 3, bias=False)

    def forward(self, x):
        slopes = {"pre_slope": 0.1, "mid_slope": 0.2, "post_slope": 0.3}
        hidden = self.block(x)
        return atrous.conv_block(
            hidden, self.conv.weight, dilation=3, padding=(5, 1), residual=x, **slopes
        )


def as_if_trained(model):
    """At a norm's defaults, losing its tensors would change nothing."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d):
            for tensor in (module.weight, module.bias, module.running_mean, module.running_var):
                tensor.detach().uniform_(0.5, 2)
            module.bias.detach().neg_()
    return model.eval()


def outputs_of(model, x):
    x = x.clone().requires_grad_()
    y = model(x)
    return {"y": y.detach(), "dx": torch.autograd.grad(y.square().sum(), x)[0]}


def export(model, x, path):
    sizes = {0: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC}
    program = torch.export.export(model, (x,), dynamic_shapes=[sizes])
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds the paths of whoever ran this.
    torch.export.save(program, path)


def main(folder):
    folder.mkdir(parents=True)
    torch.manual_seed(0)
    x = torch.randn(2, CHANNELS, 24)
    models = {
        "block.pt": atrous.DilatedResidualBlock(CHANNELS, 4, 3, eps=1e-2, momentum=0.3),
        "fused_model.pt": atrous.fuse(Network(CHANNELS)),
        "exported.pt2": EveryOption(),
        "exported_training.pt2": EveryOption(),
    }
    expected = {"x": x}
    for name, model in models.items():
        as_if_trained(model).train("training" in name)
        expected[name] = outputs_of(model, x)
        if name.endswith(".pt2"):
            export(model, x, folder / name)
        else:
            torch.save(model, folder / name)
    torch.save(expected, folder / "expected.pt")

    bench = [sys.executable, "-m", "atrous", "bench", "--device", "cpu", "--peers", "eager"]
    bench += ["--workload", "block-small", "profile-64", "--mode", "inference", "train-step"]
    with (folder / "bench.txt").open("w") as tables:
        subprocess.run([*bench, "--json", folder / "bench.json"], stdout=tables, check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
