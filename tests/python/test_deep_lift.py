"""DeepLIFT's rescale rule, against Captum and against its definition."""

import copy
import warnings

import pytest
import torch
from splice_data import random_dna
from splice_network import FLANK, SpliceLogits, one_hot
from torch import nn
from torch.testing import assert_close

import atrous


class Snake(nn.Module):
    def __init__(self):
        super().__init__()
        self.alpha = nn.Parameter(torch.rand(1, 8, 1) + 0.5)

    def forward(self, x):
        return x + (self.alpha + 1e-9).reciprocal() * torch.sin(self.alpha * x).pow(2)


ACTIVATIONS = {
    "relu": nn.ReLU,
    "leaky_relu": lambda: nn.LeakyReLU(0.1),
    "elu": nn.ELU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "gelu": nn.GELU,
    "gelu_tanh": lambda: nn.GELU("tanh"),
    "silu": nn.SiLU,
    "prelu": lambda: nn.PReLU(8),
    "snake": Snake,
}


class Network(nn.Module):
    """Has an activation in each place of a layer, and between passes."""

    def __init__(self, activation):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv1d(4, 8, 5, 2, padding_mode="reflect", padding=2))
        self.before = nn.Sequential(nn.BatchNorm1d(8), activation(), nn.Conv1d(8, 8, 3, padding=1))
        self.after = nn.Sequential(nn.Conv1d(8, 8, 3, padding=4, dilation=4), activation())
        self.end = activation()
        self.head = nn.Sequential(nn.Conv1d(8, 8, 3, groups=8), activation())
        self.head.append(nn.ConvTranspose1d(8, 2, 4, 2))
        for buffer in self.before[0].weight.data, self.before[0].running_mean:
            buffer.uniform_(-2, 2)

    def forward(self, x):
        x = self.stem(x)
        x = x + self.before(x)
        return self.head(self.end(x + self.after(x)))[:, :, 9:-3]


class Rescaled(nn.Module):
    """The rule's definition, for a batch of inputs and then their references."""

    def __init__(self, activation):
        super().__init__()
        self.activation = activation

    def forward(self, x):
        y = self.activation(x)
        run, rise = (torch.sub(*t.detach().chunk(2)).repeat(2, 1, 1) for t in (x, y))
        slope = (rise / run).nan_to_num(0, 0, 0)
        return torch.where(run.abs() < 1e-9, y, y.detach() + slope * (x - x.detach()))


def score(y):
    return y[:, 1, 5:].sum(1)


def case(name, device):
    """The references share stretches with their inputs, as shuffles and variants do."""
    model, inputs = Network(ACTIVATIONS[name]).eval().to(device), torch.randn(3, 4, 300).to(device)
    references = inputs[:, None].repeat(1, 5, 1, 1)
    references[..., 100:] += torch.randn_like(references[..., 100:]) * torch.logspace(
        -7, 0, 200
    ).to(device)
    return model, inputs, references


def pairs_of(inputs, references):
    return inputs.repeat_interleave(references.shape[1], 0), references.flatten(0, 1)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_multipliers_follow_the_definition(target, no_tf32, name):
    model, inputs, references = case(name, target)
    exact = copy.deepcopy(model).double()
    for owner, child in (exact.before, "1"), (exact.after, "1"), (exact.head, "1"), (exact, "end"):
        setattr(owner, child, Rescaled(getattr(owner, child)))
    both = torch.cat(pairs_of(inputs, references)).double().requires_grad_()
    truth = torch.autograd.grad(score(exact(both)).sum(), both)[0][:15].view_as(references)
    multipliers = atrous.deep_lift(model, inputs, references, score)
    assert (multipliers - truth).norm() < 1e-4 * truth.norm()

    explained = ((inputs[:, None] - references) * multipliers).sum((2, 3)).flatten()
    with torch.no_grad():
        assert_close(explained, torch.sub(*score(exact(both)).chunk(2)).float(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["relu", "leaky_relu", "elu", "tanh", "sigmoid"])
def test_multipliers_are_captums(name):
    captum = pytest.importorskip("captum.attr")
    model, inputs, references = case(name, "cpu")
    summed = nn.Sequential(copy.deepcopy(model), nn.AdaptiveAvgPool1d(1), nn.Flatten()).double()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        x, baselines = (t.double() for t in pairs_of(inputs, references))
        expected = captum.DeepLift(summed, multiply_by_inputs=False).attribute(x, baselines, 1)
    found = atrous.deep_lift(model, inputs, references, lambda y: y[:, 1].mean(1)).flatten(0, 1)
    assert (found - expected).norm() < 1e-4 * expected.norm()


def test_batches_and_modes_change_nothing():
    model, inputs, references = case("relu", "cpu")
    expected = atrous.deep_lift(model, inputs, references, score)
    atrous.fuse(model)
    for batch_size in 2, 11:
        with torch.inference_mode():
            found = atrous.deep_lift(model, inputs, references, score, batch_size=batch_size)
        assert_close(found, expected)
    assert atrous.deep_lift(model, inputs[:0], references[:0], score).shape == (0, 5, 4, 300)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (nn.Softmax(1), "a softmax"),
        (nn.GLU(1), "a product"),
        (nn.GroupNorm(1, 2), "a GroupNorm"),
        (nn.BatchNorm1d(2), "batch statistics|eval"),
        (nn.MaxPool1d(2), "no such step"),
    ],
)
def test_a_step_without_a_rule_is_named(step, message):
    model, inputs, references = case("relu", "cpu")
    with pytest.raises(ValueError, match=message):
        atrous.deep_lift(nn.Sequential(model, step), inputs, references, score)


def test_bad_arguments_are_named():
    model, inputs, references = case("relu", "cpu")
    for arguments, message in [
        ((inputs, references[:, 0], score), "one more axis"),
        ((inputs, references.half(), score), "the type and the device"),
        ((inputs.double(), references.double(), score), "float64"),
        ((inputs[..., :9], references[..., :9], score), "can't take inputs of shape"),
        ((inputs, references, torch.sum), "one number for each"),
    ]:
        with pytest.raises(ValueError, match=message):
            atrous.deep_lift(model, *arguments)


def test_the_example_explains_a_site(run_example, ensemble, tmp_path):
    (checkpoint, network), _ = ensemble.items()
    bases = random_dna(40)
    (tmp_path / "gene.fa").write_text(f">gene\n{bases}\n")
    options = "--plot", tmp_path / "logo.svg", "--device", "cpu", "--shuffles", 1
    output = run_example(
        "plot_attributions", checkpoint, tmp_path / "gene.fa", "gene:25", "donor", *options
    )
    rows = [row.split("\t") for row in output.out.splitlines()[1:]]
    assert [(int(row[1]), row[2]) for row in rows] == list(enumerate(bases, 1))
    dna = one_hot("N" * (FLANK - 24) + bases + "N" * (FLANK - 15))
    reference = dna[:, torch.randperm(dna.shape[1], generator=torch.Generator().manual_seed(0))]
    multipliers = atrous.deep_lift(
        SpliceLogits(network), dna[None], reference[None, None], lambda y: y[:, 2] - y[:, 0]
    )
    shares = ((dna - reference) * multipliers[0, 0]).sum(0)[FLANK - 24 : FLANK + 16]
    assert [float(row[3]) for row in rows] == pytest.approx(shares.tolist(), abs=1e-4)
    assert "The donor at gene:25" in (tmp_path / "logo.svg").read_text()
    for site, message in ("gene:41", "positions 1 to 40"), ("gene", "NAME:POSITION"):
        with pytest.raises(SystemExit, match=message):
            run_example(
                "plot_attributions", checkpoint, tmp_path / "gene.fa", site, "donor", *options
            )
