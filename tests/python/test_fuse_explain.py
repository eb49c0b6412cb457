import pytest
import torch
from fuse_checks import WIDTH, build, conv, norm, signal
from fuse_models import CausalBlock, Unit, VocoderBlock, stack
from torch import nn

import atrous


def row(report, path):
    (line,) = (line for line in report.splitlines() if line.split()[:1] == [path])
    return line.split(maxsplit=1)[1]


def test_the_whole_report():
    model = atrous.fuse(nn.Sequential(Unit(), conv(stride=2), conv(groups=3)))
    assert atrous.explain(model) == (
        "Sequential: 2 of 4 convolutions fused\n"
        f"Back end: {atrous.backends('cpu')[0]} (float32 on cpu)\n"
        "\n"
        "Fused:\n"
        "  0.conv1  norm, leaky_relu(0.1), conv(dilation 2)\n"
        "  0.conv2  norm, relu, conv(dilation 2), add\n"
        "\n"
        "Not fused:\n"
        "  1  stride is 2\n"
        "  2  groups is 3"
    )


def test_it_names_the_back_end_that_runs(target):
    model = atrous.fuse(Unit()).to(target)
    model(signal().to(target))
    assert f"Back end: {atrous.last_backend()} (float32" in atrous.explain(model)


def test_it_says_why_pytorch_runs():
    report = atrous.explain(atrous.fuse(Unit()).double())
    assert "Back end: pytorch, because atrous has no kernels for torch.float64" in report


def test_it_neither_fuses_nor_runs_the_model():
    model = stack()
    report = atrous.explain(model)
    assert "0 of 4" in report
    assert row(report, "(model)") == "atrous.fuse has not been called on it"
    assert type(model) is nn.Sequential
    assert "4 of 4" in atrous.explain(atrous.fuse(model))
    assert model[0].norm1.num_batches_tracked == 0


def test_it_follows_hooks_and_modes():
    model = atrous.fuse(stack())
    with model[1].act2.register_forward_hook(lambda *_: None):
        report = atrous.explain(model)
    assert "2 of 4" in report
    assert row(report, "1") == "act2 has a hook"
    assert row(report, "1.conv1") == "1 runs as written"
    model = atrous.fuse(CausalBlock())
    assert ", add" not in atrous.explain(model.train())
    expected = "relu, conv(dilation 4, padding 8 and 0), relu, add, relu"
    assert row(atrous.explain(model.eval()), "convs.1") == expected


def test_it_follows_the_arguments_in_use():
    model = atrous.fuse(VocoderBlock())
    assert row(atrous.explain(model), "first.0") == "leaky_relu(0.1), conv"
    model(signal(), mask=torch.ones(1))
    assert row(atrous.explain(model), "first.0") == "conv"


def remembers(m, x):
    m.latest = x


@pytest.mark.parametrize(
    ("forward", "path", "text"),
    [
        (lambda m, x: m.conv(x) if x.sum() > 0 else x, "(model)", "branches on the values"),
        (lambda m, x: m.conv(x) * x.max().item(), "(model)", "it uses a tensor's .item"),
        (lambda m, x: print(m.conv(x)), "(model)", "it uses print"),
        (remembers, "(model)", "it sets latest"),
        (lambda m, x: x, "conv", "the forward doesn't call it"),
        (lambda m, x: m.conv(h := m.norm(x)) * h, "conv", "the step before it is also used"),
        (lambda m, x: ((y := m.conv(x)) + x, y), "conv", "its output is used more than once"),
        (lambda m, x: m.conv(x.relu_()), "conv", "overwrites a tensor"),
    ],
)
def test_reasons(forward, path, text):
    model = atrous.fuse(build(forward, norm=norm(), conv=conv()))
    assert text in row(atrous.explain(model), path)


def test_reflect_padding_is_named():
    report = atrous.explain(atrous.fuse(nn.Sequential(conv(padding_mode="reflect"))))
    assert row(report, "0").endswith("reflect padding runs separately, in PyTorch")


def test_our_own_block_counts_as_fused():
    model = atrous.fuse(nn.Sequential(atrous.DilatedResidualBlock(WIDTH), conv()))
    assert "2 of 2" in atrous.explain(model)


def test_a_layer_used_twice_is_listed_once():
    unit = Unit()
    assert "2 of 2" in atrous.explain(atrous.fuse(nn.Sequential(unit, unit)))
