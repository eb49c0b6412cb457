"""Whatever changes after the first fused call takes effect, and side effects still happen."""

import random
from types import SimpleNamespace

import fuse_models
import numpy as np
import pytest
import torch
from fuse_checks import assert_same, build, conv, signal, stock_steps, twins
from fuse_models import GlobalsNetwork, ProfileNetwork, Unit, VocoderBlock, old_weight_norm, stack
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, parametrize

import atrous
from atrous._fuse import programs


def assert_follows(make, change):
    """Makes the same change to both twins. It must alter the result, and in the same way."""
    stock, fused = (model.eval() for model in twins(make))
    x = signal()
    assert_same(stock, fused, x)
    assert "conv" not in stock_steps(fused, x)
    before = stock(x)
    for model in (stock, fused):
        torch.manual_seed(3)
        change(model)
    assert_same(stock, fused, x)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(stock(x), before)


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


CHANGES = {
    "mode of one norm": lambda m: m[0].norm2.train(),
    "eps": lambda m: setattr(m[0].norm1, "eps", 3.0),
    "slope": lambda m: setattr(m[1].act1, "negative_slope", 0.7),
    "geometry": lambda m: vars(m[0].conv1).update(dilation=(3,), padding=(3,)),
    "padding mode": lambda m: setattr(m[0].conv1, "padding_mode", "reflect"),
    "bias removed": lambda m: setattr(m[0].conv2, "bias", None),
    "new parameter": lambda m: setattr(m[0].conv2, "weight", conv().weight),
    "data write": lambda m: m[0].conv2.weight.data.mul_(2),
    "state dict": lambda m: m.load_state_dict(stack().state_dict()),
    "assigned state dict": lambda m: m.load_state_dict(stack().state_dict(), assign=True),
    "activation replaced": lambda m: setattr(m[0], "act2", nn.GELU()),
    "norm replaced": lambda m: setattr(m[0], "norm1", nn.GroupNorm(2, 6)),
    "convolution replaced": lambda m: setattr(m[0], "conv1", conv(5, 3)),
    "layer appended": lambda m: m.append(Unit().eval()),
    "layer removed": lambda m: m.pop(0),
    "forward set on a layer": lambda m: setattr(m[0].act2, "forward", torch.tanh),
    "forward set on a norm": lambda m: setattr(m[0].norm2, "forward", torch.tanh),
    "forward set on a block": lambda m: setattr(m[0], "forward", lambda x: -x),
    "parametrized": lambda m: parametrize.register_parametrization(m[0].conv1, "weight", Doubled()),
    "instance hides a child": lambda m: object.__setattr__(m[0], "norm1", nn.Identity()),
    "instance hides a weight": lambda m: vars(m[0].conv1).update(weight=conv().weight),
    "instance hides a buffer": lambda m: vars(m[0].norm1).update(running_var=torch.ones(6)),
    "class replaced": lambda m: setattr(m[0].act2, "__class__", nn.Tanh),
    "norm parametrized": lambda m: parametrize.register_parametrization(
        m[0].norm1, "bias", Doubled()
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_model(name):
    assert_follows(stack, CHANGES[name])


def test_attributes_that_the_forward_reads():
    class Configurable(nn.Module):
        gain = 1.0

        def __init__(self):
            super().__init__()
            self.conv, self.act, self.table = conv(), F.relu, np.ones(2)
            self.config = SimpleNamespace(residual=True, scales={"out": [1.0]})
            self.offset = torch.zeros(1)

        @property
        def scale(self):
            return self.gain * self.config.scales["out"][0] * float(self.table[1])

        def forward(self, x):
            y = self.conv(self.act(x))
            y = x + y if self.config.residual is True else y
            return y * self.scale + self.offset + getattr(self, "extra", 0)

    for change in (
        lambda m: setattr(m.config, "residual", False),
        lambda m: m.config.scales["out"].insert(0, 2.0),
        lambda m: m.table.fill(3),
        lambda m: setattr(m, "act", torch.tanh),
        lambda m: setattr(m, "offset", torch.ones(1)),
        lambda m: setattr(m, "extra", 1),
        lambda m: setattr(m, "gain", 2.0),
    ):
        assert_follows(Configurable, change)
    assert_follows(Configurable, lambda m: setattr(Configurable, "gain", 3.0))
    assert_follows(ProfileNetwork, lambda m: setattr(m, "depth", 2))


def test_globals_closures_and_patches(monkeypatch):
    assert_follows(VocoderBlock, lambda m: monkeypatch.setattr(fuse_models, "SLOPE", 0.6))
    assert_follows(
        GlobalsNetwork, lambda m: monkeypatch.setattr(fuse_models, "RATES", np.array([1, 1]))
    )
    slope = 0.1

    def steepen(_):
        nonlocal slope
        slope = 0.9

    assert_follows(build(lambda m, x: m.conv(F.leaky_relu(x, slope)), conv=conv()), steepen)
    assert_follows(Unit, lambda m: monkeypatch.setattr(F, "relu", lambda x, inplace: x.sin()))
    assert_follows(Unit, lambda m: monkeypatch.setattr(nn.BatchNorm1d, "forward", lambda m, x: x))
    assert_follows(stack, lambda m: monkeypatch.setattr(Unit, "forward", lambda m, x: m.conv1(x)))


NOTEBOOK = """
def helper(x, by=2.0, *, plus=0.0):
    return x * by + plus

class Base(nn.Module):
    gain = 1.0
    @classmethod
    def factor(cls):
        return cls.gain
    @staticmethod
    def offset():
        return 0.0
    @property
    def sign(self):
        return 1

class Other(Base):
    gain = 5.0

class Cell(Base):
    def forward(self, x):
        return helper(abs(self.conv(x))) * self.factor() * self.sign + self.offset()
"""


@pytest.mark.parametrize(
    "edit",
    [
        "Cell.forward.__code__ = (lambda self, x: 2 * self.conv(x)).__code__",
        "type(model[0]).forward = lambda self, x: 2 * self.conv(x)",
        "helper.__code__ = (lambda x, by, *, plus: x - by).__code__",
        "helper.__defaults__ = (3.0,)",
        "helper.__kwdefaults__['plus'] = 1.0",
        "abs = torch.tanh",
        "Base.factor = classmethod(lambda cls: 3)",
        "Base.factor.__func__.__code__ = (lambda cls: 3).__code__",
        "Base.offset = staticmethod(lambda: 1.0)",
        "Cell.sign = -1",
        "Base.sign.fget.__code__ = (lambda self: -1).__code__",
        "Cell.gain = 2.0",
        "Cell.__bases__ = (Other,)",
        "Cell.conv = property(lambda self: torch.sin)",
        "Cell.__getattr__ = lambda self, name: torch.sin",
        "Cell.__call__ = lambda self, x: -x",
    ],
)
def test_code_edited_after_the_first_call(edit):
    scope = {"nn": nn, "torch": torch}
    exec(NOTEBOOK, scope)

    def make():
        cell = scope["Cell"]()
        cell.conv = conv()
        return nn.Sequential(cell)

    def change(model):
        scope["model"] = model
        exec(edit, scope)

    assert_follows(make, change)


@pytest.mark.parametrize("normalise", [old_weight_norm, parametrizations.weight_norm])
def test_weight_norm_is_never_stale_and_can_be_removed(normalise):
    stock, fused = twins(lambda: VocoderBlock(normalise))
    x = signal()
    for model in (stock, fused):
        optimiser = torch.optim.SGD(model.parameters(), lr=0.5)
        for _ in range(2):
            model(x).square().mean().backward()
            optimiser.step()
    assert_same(stock, fused, x)
    for layer in (*stock.first, *fused.first):
        if normalise is old_weight_norm:
            nn.utils.remove_weight_norm(layer)
        else:
            parametrize.remove_parametrizations(layer, "weight")
    assert_same(stock, fused, x)
    assert stock_steps(fused, x) == {}


@pytest.mark.parametrize("normalise", [nn.utils.spectral_norm, parametrizations.spectral_norm])
def test_spectral_norm_iterates_once_a_call(normalise):
    stock, fused = twins(lambda: VocoderBlock(normalise))
    assert_same(stock, fused, signal())
    assert stock_steps(fused, signal()) == {}


def test_side_effects_happen_once_a_call(capsys):
    log = []

    def counts(m, x):
        m.calls += 1
        return m.conv(x)

    def appends(m, x):
        y = m.conv(x)
        m.outputs.append(y)
        return y

    def logs(m, x):
        log.append(len(log))
        return m.conv(x)

    def prints(m, x):
        print("called")
        return m.conv(x)

    def draws(m, x):
        return m.conv(x) * random.random()

    def counts_in_a_buffer(m, x):
        m.steps.add_(1)
        return m.conv(x)

    models = [
        build(forward, conv=conv(), calls=0, outputs=[], steps=nn.Buffer(torch.zeros(())))
        for forward in (counts, appends, logs, prints, draws, counts_in_a_buffer)
    ]
    fused = atrous.fuse(nn.Sequential(*models))
    random.seed(0)
    for _ in range(3):
        atrous.explain(fused)
        fused(signal())
    assert (models[0].calls, len(models[1].outputs), models[5].steps, log) == (3, 3, 3, [0, 1, 2])
    assert capsys.readouterr().out == "called\n" * 3
    reference = random.Random(0)
    assert random.random() == [reference.random() for _ in range(4)][-1]


def test_a_list_argument_is_filled():
    def forward(m, x, features):
        features.append(m.conv(x))
        return features

    features = []
    assert atrous.fuse(build(forward, conv=conv()))(signal(), features) is features
    assert len(features) == 1


def test_an_attribute_that_changes_on_every_call_is_not_captured_every_time(monkeypatch):
    traces, capture = [], programs.capture
    monkeypatch.setattr(programs, "capture", lambda *args: traces.append(0) or capture(*args))
    stock, fused = twins(build(lambda m, x: m.conv(x) * m.gain, conv=conv(), gain=0))
    x = signal()
    for gain in range(200):
        stock.gain = fused.gain = gain / 200
        torch.testing.assert_close(fused(x), stock(x))
    assert len(traces) < 20
    for _ in range(101):
        fused(x)
    assert stock_steps(fused, x) == {}


def test_new_lengths_need_no_new_capture(monkeypatch):
    stock, fused = twins(ProfileNetwork)
    fused(signal())
    monkeypatch.delattr(programs, "capture")
    for length in range(9, 40):
        assert_same(stock, fused, signal(length, batch=length % 3 + 1), gradients=False)


HOOKS = {
    "register_forward_pre_hook": lambda module, args: (args[0] * 2,),
    "register_forward_hook": lambda module, args, output: output * 2,
    "register_full_backward_pre_hook": lambda module, gradients: (gradients[0] * 3,),
    "register_full_backward_hook": lambda module, gradients, _: (gradients[0] * 3,),
}


@pytest.mark.parametrize("kind", HOOKS)
@pytest.mark.parametrize("layer", ["norm1", "act1", "conv2"])
def test_a_hook_leaves_its_block_only_fast_convolutions_while_it_is_attached(kind, layer):
    stock, fused = twins(stack)
    x = signal()
    assert_same(stock, fused, x)
    handles = [getattr(getattr(m[0], layer), kind)(HOOKS[kind]) for m in (stock, fused)]
    assert_same(stock, fused, x)
    assert stock_steps(fused.eval(), x) == {"norm": 2, "act": 2, "add": 1}
    fused.train()
    for handle in handles:
        handle.remove()
    assert_same(stock, fused, x)
    assert stock_steps(fused, x) == {}


@pytest.mark.parametrize("kind", HOOKS)
def test_a_hook_on_a_block_leaves_it_fused(kind):
    stock, fused = twins(stack)
    for model in (stock, fused):
        getattr(model[1], kind)(HOOKS[kind])
    assert_same(stock, fused, signal())
    assert stock_steps(fused, signal()) == {}


def test_a_hook_beside_weight_norm_fires():
    stock, fused = twins(lambda: VocoderBlock(old_weight_norm))
    assert_same(stock, fused, signal())
    for model in (stock, fused):
        model.second[0].register_forward_pre_hook(HOOKS["register_forward_pre_hook"])
    assert_same(stock, fused, signal())


def test_a_global_hook_sees_every_module():
    fused, seen = atrous.fuse(stack()), []
    fused(signal())
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        fused(signal())
    assert set(seen) == set(fused.modules())
    assert stock_steps(fused, signal()) == {}


def test_deeplift_attributions_are_unchanged():
    def remember(module, args, output):
        module.ends = args[0].detach(), output.detach()

    def rescale(module, _, gradients):
        before, after = (torch.sub(*end.chunk(2)) for end in module.ends)
        return (gradients[0] * (after / before).nan_to_num().repeat(2, 1, 1),)

    x, attributions = (5 * signal()).requires_grad_(), []
    for model in twins(lambda: nn.Sequential(conv(), Unit()).eval()):
        (plain,) = torch.autograd.grad(model(x).sum(), x)
        for layer in (model[1].act1, model[1].act2):
            layer.register_forward_hook(remember)
            layer.register_full_backward_hook(rescale)
        attributions += torch.autograd.grad(model(x).sum(), x)
    torch.testing.assert_close(*attributions)
    assert not torch.allclose(attributions[1], plain, atol=1e-2)
