import pytest
import torch
from fuse_checks import WIDTH, build, conv, norm, signal
from fuse_models import CausalBlock, Unit, VocoderBlock, stack
from torch import nn
from torch.nn import functional as F

import atrous
from atrous._network import Stage


def row(report, path):
    lines = (line for line in report.splitlines() if "in one call" not in line)
    (line,) = (line for line in lines if line.split()[:1] == [path])
    return line.split(maxsplit=1)[1]


def advice(report, path):
    lines = report.splitlines()
    return lines[[line.split()[:1] for line in lines].index([path]) + 1].strip()


def line_of(function, offset=0):
    return f"{__file__}:{function.__code__.co_firstlineno + offset}: "


def test_the_whole_report():
    def forward(m, x):
        x = m.down(m.unit(x))
        x = m.up(F.gelu(x)).sin()
        return m.grouped(x)

    layers = {"unit": Unit(), "down": conv(stride=2), "up": nn.ConvTranspose1d(WIDTH, WIDTH, 2, 2)}
    model = atrous.fuse(build(forward, **layers, grouped=conv(groups=3), spare=conv()).eval())
    with torch.no_grad():
        model(signal(32))
    # Per sample and pair of channels: 2 * 32 * 3, 16 * 3 and 16 * 2 of ours, and then 32.
    assert atrous.explain(model) == (
        "Custom: 4 of 5 convolutions fused\n"
        f"Latest call: {272 / 304:.1%} of the convolutions' arithmetic ran in atrous's kernels\n"
        f"Back end: {atrous.backends('cpu')[0]} (float32 on cpu)\n"
        "\n"
        "Fused:\n"
        "  unit.conv1  norm, leaky_relu(0.1), conv(dilation 2)\n"
        "  unit.conv2  norm, relu, conv(dilation 2), add\n"
        "  down        conv(stride 2, dilation 2)\n"
        "  up          gelu, conv(transposed, stride 2); sin runs separately, in PyTorch\n"
        f"                {line_of(forward, 2)}docs/fuse.md lists the steps that a network takes.\n"
        "\n"
        "Networks:\n"
        "  unit.conv1 ... up  4 layers in one call\n"
        "\n"
        "Not fused:\n"
        "  grouped  groups is 3\n"
        f"             {line_of(forward, 3)}Only groups=1, and one filter for each channel, "
        "are fused.\n"
        "\n"
        "Not counted:\n"
        "  spare  the latest call didn't reach it"
    )


def test_it_tells_what_the_latest_call_really_did():
    model = atrous.fuse(build(lambda m, x, side: side + m.conv(x), conv=conv()))
    model(signal(), signal())
    assert row(atrous.explain(model), "conv") == "conv(dilation 2), add"
    model(signal(), torch.ones(1))
    assert row(atrous.explain(model), "conv").endswith("the residual is added by PyTorch")
    model(signal()[0], 0)
    assert row(atrous.explain(model), "conv") == "its input has no batch dimension"
    with atrous.use_backend("pytorch"):
        model(signal(), signal())
    assert "0 of 1 convolutions fused\nLatest call: 0.0%" in atrous.explain(model)


def test_it_counts_the_convolutions_of_a_forward_that_runs_as_written():
    def forward(m, x):
        m.latest = F.conv1d(x, m.weight)
        return F.conv1d(m.latest, m.weight[:, :2], groups=3)

    model = atrous.fuse(build(forward, weight=nn.Parameter(torch.randn(WIDTH, WIDTH, 1))))
    with torch.no_grad():
        model(signal(30))
    report = atrous.explain(model)
    assert "1 of 2 convolutions fused\nLatest call: 75.0%" in report
    assert f"{line_of(forward, 1)}Move the convolutions" in report
    assert f"{line_of(forward, 2)}Only groups=1" in report


def test_it_lists_networks_and_their_chains(monkeypatch):
    model = atrous.fuse(stack().eval())
    with torch.no_grad():
        model(signal())
    # Only Hopper makes chains.
    monkeypatch.setattr("atrous._network.Network.stages", lambda *_: [Stage((1, 2), True)])
    assert atrous.explain(model).endswith(
        "Networks:\n"
        "  0.conv1 ... 1.conv2    4 layers in one call\n"
        "    0.conv2 ... 1.conv1  a chain of 2"
    )


def test_it_gathers_the_calls_of_parts():
    model = atrous.fuse(build(None, encoder=Unit(), decoder=Unit()))
    model.decoder(signal())
    assert "2 of 2 convolutions fused\nLatest call: 100.0%" in atrous.explain(model)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: nn.Sequential(nn.Tanh()), "no dense or depthwise Conv1d"),
        (lambda: nn.Sequential(conv(groups=2)), "no dense or depthwise Conv1d"),
        (lambda: Unit().double(), "no kernels for torch.float64"),
    ],
)
def test_fuse_warns_once_if_it_fuses_nothing(make, reason, recwarn):
    model = make()
    for _ in range(2):
        atrous.fuse(model)(signal().to(next(model.parameters(), signal()).dtype))
    (warning,) = recwarn
    assert "atrous.fuse fused nothing" in str(warning.message)
    assert reason in str(warning.message)
    assert warning.filename == __file__


@pytest.mark.parametrize("make", [stack, conv, lambda: atrous.DilatedResidualBlock(WIDTH)])
def test_fuse_is_silent_otherwise(make, recwarn):
    atrous.fuse(make())(signal())
    assert not recwarn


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
    assert row(report, "1") == "act2 has a hook"
    assert "Remove the hook" in advice(report, "1")
    assert row(report, "0.conv1") == "norm, leaky_relu(0.1), conv(dilation 2)"
    assert row(report, "1.conv1") == "conv(dilation 2)"
    model = atrous.fuse(CausalBlock())
    assert "dropout, add" in atrous.explain(model.train())
    expected = "relu, conv(dilation 4, padding 8 and 0), relu, add, relu"
    assert row(atrous.explain(model.eval()), "convs.1") == expected


def test_it_follows_the_arguments_in_use():
    model = atrous.fuse(VocoderBlock())
    assert row(atrous.explain(model), "first.0") == "leaky_relu(0.1), conv"
    model(signal(), mask=torch.ones(1))
    assert row(atrous.explain(model), "first.0") == "leaky_relu(0.1), mul, conv"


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
        (lambda m, x: m.conv(x.relu_()), "conv", "overwrites a tensor"),
    ],
)
def test_reasons(forward, path, text):
    model = atrous.fuse(build(forward, norm=norm(), conv=conv()))
    assert text in row(atrous.explain(model), path)
    if "doesn't call" not in text:
        assert advice(atrous.explain(model), path).startswith(
            line_of(forward, forward is remembers)
        )


@pytest.mark.parametrize(
    ("forward", "in_a_network", "in_a_block"),
    [
        (lambda m, x: m.conv(h := m.norm(x)) * h, "norm, conv, mul", "the step before it is also"),
        (lambda m, x: ((y := m.conv(x)) + x, y), "conv, add", "its output is used more than once"),
        (
            lambda m, x: m.conv(F.pad(x, (1, 1), "reflect")),
            *("reflect padding, conv", "reflect padding runs separately, in PyTorch"),
        ),
    ],
)
def test_steps_that_only_a_network_takes(forward, in_a_network, in_a_block):
    model = atrous.fuse(build(forward, norm=norm(), conv=conv(3, 1)))
    with torch.no_grad():
        model.eval()(signal())
    assert row(atrous.explain(model), "conv") == in_a_network
    model(signal())  # One convolution is not trained as a network.
    assert in_a_block in row(atrous.explain(model), "conv")


def test_our_own_block_counts_as_fused():
    model = atrous.fuse(nn.Sequential(atrous.DilatedResidualBlock(WIDTH), conv()))
    assert "2 of 2" in atrous.explain(model)


def test_a_layer_used_twice_is_listed_once():
    unit = Unit()
    assert "2 of 2" in atrous.explain(atrous.fuse(nn.Sequential(unit, unit)))
