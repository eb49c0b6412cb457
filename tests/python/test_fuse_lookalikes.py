"""Code that resembles a block, and inputs that a block can't take, give stock's result."""

import random

import pytest
import torch
from fuse_checks import (
    WIDTH,
    assert_same,
    assert_same_in_both_modes,
    build,
    conv,
    norm,
    signal,
    stock_steps,
    twins,
)
from fuse_models import PairTap, Unit, stack
from torch import nn
from torch.nn import functional as F

import atrous


def reuses_the_activation(m, x):
    hidden = F.relu(m.norm(x))
    return hidden + m.conv(hidden)


def returns_the_branch(m, x):
    branch = m.conv(F.relu(m.norm(x)))
    return x + branch, branch


def overwrites_the_input(m, x):
    return x + m.conv(F.relu(x, inplace=True))


def overwrites_a_view(m, x):
    return m.conv(x[:, :, 1:].relu_()), x


def overwrites_through_dropout(m, x):
    return m.conv(F.dropout(x, training=False).contiguous().relu_())


def accumulates_into_the_input(m, x):
    x += m.conv(F.relu(x))
    x += m.valid(F.pad(x, (4, 0)))
    return x


def overwrites_in_between(m, x):
    hidden = F.relu(x)
    x.mul_(2)
    return m.conv(hidden) + x


def overwrites_the_residual_afterwards(m, x):
    side = x * 2
    total = m.conv(x) + side
    side[:, 0] = 0
    return total.relu(), side


def overwrites_the_output(m, x):
    y = F.leaky_relu(m.conv(x) + x)
    y *= 2
    return y


def overwrites_an_alias(m, x):
    y = m.conv(x)
    view = y.transpose(1, 2)
    y += x
    return view


def overwrites_a_copy_of_a_trim(m, x):
    y = m.conv(x)[..., :-2]
    return y, y.contiguous().relu_()


def interleaves_one_norm(m, x):
    first, second = m.norm(x), m.norm(x * 3 + 1)
    return m.conv(second) + m.conv(first)


def reads_the_statistics(m, x):
    hidden = m.norm(x)
    mean = m.norm.running_mean * 1
    return m.conv(hidden) + mean[:, None]


def branches_on_values(m, x):
    y = m.conv(F.relu(m.norm(x)))
    return x + y if x.sum() > 0 else x - y


def compares_identity(m, x):
    return m.conv(x) + (1 if x.contiguous() is x else 2)


def catches_an_error(m, x):
    try:
        return x + m.valid(x)
    except RuntimeError:
        return m.conv(x)


def switches_off_gradients(m, x):
    with torch.no_grad():
        frozen = m.conv(x)
    return frozen + m.conv(x)


LOOKALIKES = {
    "scaled add": lambda m, x: torch.add(x, m.conv(x), alpha=2),
    "subtraction": lambda m, x: x - m.conv(x),
    "added to itself": lambda m, x: (y := m.conv(x)) + y,
    "added to a number": lambda m, x: m.conv(x) + 1,
    "negative slope": lambda m, x: x + m.conv(F.leaky_relu(x, -0.5)),
    "norm after activation": lambda m, x: x + m.conv(m.norm(x.relu())),
    "norm after padding": lambda m, x: x + m.valid(m.norm(F.pad(x, (2, 2))).relu()),
    "padding with ones": lambda m, x: x + m.valid(F.pad(x, (2, 2), value=1.0)),
    "padding channels": lambda m, x: m.conv(F.pad(x[:, 1:], (0, 0, 1, 0))),
    "two activations": lambda m, x: m.conv(F.leaky_relu(F.leaky_relu(x, 0.5), 0.5)).relu().relu(),
    "trim past the padding": lambda m, x: m.conv(x)[:, :, 3:-1],
    "trim to nothing": lambda m, x: m.conv(x)[:, :, :-0],
    "strided slice": lambda m, x: m.conv(x)[:, :, 1:-1:2],
    "trim after the add": lambda m, x: (x + m.conv(x))[..., :-1],
    "dropout always on": lambda m, x: x + m.conv(F.dropout(m.norm(x).relu())),
    "random scale": lambda m, x: x + m.conv(x * torch.rand(())),
    **{
        function.__name__: function
        for function in (
            *(reuses_the_activation, returns_the_branch, overwrites_the_input, overwrites_a_view),
            *(overwrites_through_dropout, accumulates_into_the_input, overwrites_in_between),
            *(overwrites_the_residual_afterwards, overwrites_the_output, overwrites_an_alias),
            overwrites_a_copy_of_a_trim,
            *(interleaves_one_norm, reads_the_statistics, branches_on_values, compares_identity),
            *(catches_an_error, switches_off_gradients),
        )
    },
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalike(name, route):
    stock, fused = twins(build(LOOKALIKES[name], norm=norm(), conv=conv(), valid=conv(padding=0)))
    x = signal()
    for sign in (1, -1):
        assert_same_in_both_modes(stock, fused, sign * x)


@pytest.mark.parametrize(
    "options",
    [{"stride": 2}, {"groups": 2}, {"padding_mode": "reflect"}, {"padding_mode": "circular"}],
    ids=str,
)
def test_options_that_a_block_lacks(options):
    stock, fused = twins(nn.Sequential(norm(), nn.ReLU(), conv(**options), Unit()))
    assert_same_in_both_modes(stock, fused, signal())
    assert stock_steps(fused, signal()).get("conv", 0) == ("groups" in options)


def test_subclasses_keep_their_behaviour():
    class Doubling(nn.Conv1d):
        def _conv_forward(self, x, weight, bias):
            return super()._conv_forward(x, 2 * weight, bias)

    class Capped(nn.ReLU):
        def forward(self, x):
            return super().forward(x).clamp(max=0.5)

    class Shifted(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x) + 1

    class Negated(nn.Conv1d):
        def __call__(self, x):
            return -super().__call__(x)

    for layer in (Doubling(WIDTH, WIDTH, 3), Capped(), Shifted(WIDTH), Negated(WIDTH, WIDTH, 3)):
        assert_same_in_both_modes(*twins(nn.Sequential(layer, conv())), signal())


def test_the_caller_may_overwrite_inputs_and_outputs():
    def forward(m, x):
        for branch in m.branches:
            y = branch(x)
            x += y.mul_(float(y.detach().mean() > -99))
        return x

    branches = nn.ModuleList(nn.Sequential(nn.ReLU(), conv(), nn.LeakyReLU()) for _ in range(2))
    stock, fused = twins(build(forward, branches=branches))
    assert_same(stock, fused, signal())
    assert "conv" not in stock_steps(fused, signal())


def test_an_input_without_gradient_may_be_overwritten():
    gradients = []
    for model in twins(nn.Sequential(nn.LeakyReLU(), conv())):
        x = torch.linspace(-1, 1, 5 * WIDTH).view(1, WIDTH, 5)
        x += model(x)
        gradients.append(torch.autograd.grad(x.sum(), model[1].weight))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    "side",
    [
        torch.ones(WIDTH, 1),
        torch.ones(3, 2, WIDTH, 31),
        torch.tensor(2.0),
        torch.ones(2, WIDTH, 31, dtype=torch.float64),
        torch.ones(2, WIDTH, 1).expand(2, WIDTH, 31),
        1.5,
    ],
    ids=["broadcast", "larger", "0-d", "promoted", "expanded", "number"],
)
def test_a_residual_of_another_shape_or_type(side):
    stock, fused = twins(PairTap())
    assert_same(stock, fused, signal(), side)
    assert "conv" not in stock_steps(fused, signal(), side)


def test_the_layout_of_a_sum_stays():
    def forward(m, x):
        x = x.transpose(1, 2)
        return (x + m.conv(x)).transpose(1, 2).view(2, -1)

    assert_same(*twins(build(forward, conv=conv())), signal(WIDTH, 9))


def test_unbatched_empty_and_short_inputs():
    stock, fused = twins(build(lambda m, x: x + m.conv(x.relu()), conv=conv()))
    for x in (signal()[0], signal(batch=0), signal(1)):
        assert_same(stock, fused, x)
    assert_same(*twins(build(lambda m, x: m.conv(x)[..., 2:-2].relu(), conv=conv())), signal(3))
    assert_same_in_both_modes(*twins(Unit()), signal(WIDTH)[0])


def test_wrong_inputs_still_raise():
    fused = atrous.fuse(build(lambda m, x: x + m.conv(x), conv=conv(padding=0)))
    for x in (signal(), signal(2), signal(channels=2), signal().long(), signal()[None]):
        with pytest.raises(RuntimeError):
            fused(x)
    with pytest.raises(TypeError, match="argument"):
        fused()


def test_float64_and_tensor_subclasses():
    class Tagged(torch.Tensor):
        pass

    stock, fused = twins(stack())
    assert type(fused(signal().as_subclass(Tagged))) is type(stock(signal().as_subclass(Tagged)))
    fused.load_state_dict(stock.state_dict())
    assert_same_in_both_modes(stock.double(), fused.double(), signal().double())


def random_forward(generator):
    """A forward of random steps, each on one of the latest tensors. Many work in place."""
    unary = [
        *(lambda m, a: m.conv(a),) * 4,
        *(lambda m, a: m.norm(a), lambda m, a: m.valid(F.pad(a, (4, 0)))),
        *(lambda m, a: m.wide(a)[..., :-4], lambda m, a: a.contiguous(), lambda m, a: a.mul_(0.5)),
        *(lambda m, a: a.relu(), lambda m, a: a.relu_(), lambda m, a: a[:]),
        *(lambda m, a: F.leaky_relu(a, 0.3), lambda m, a: F.leaky_relu_(a, 0.3)),
    ]
    steps = [(lambda m, a, b, step=step: step(m, a)) for step in unary]
    steps += [lambda m, a, b: a + b, lambda m, a, b: b + a, lambda m, a, b: a.add_(b)]
    plan = tuple(
        (generator.choice(steps), generator.choice((1, 1, 1, 2)), generator.randint(2, 5))
        for _ in range(generator.randint(3, 9))
    )
    extra = generator.randint(1, 12)

    def forward(m, x):
        tensors = [x] * 12
        for step, first, second in plan:
            tensors.append(step(m, tensors[-first], tensors[-second]))
        return tensors[-1], tensors[-extra]

    return forward


@pytest.mark.parametrize("seed", range(2))
def test_random_forwards(seed, route):
    generator = random.Random(seed)
    for _ in range(60):
        layers = {"norm": norm(), "conv": conv(), "valid": conv(padding=0), "wide": conv(padding=4)}
        stock, fused = twins(build(random_forward(generator), **layers))
        x = signal(9)
        try:
            sum(y.sum() for y in stock(x.clone().requires_grad_() * 1)).backward()
            differentiable = True
        except RuntimeError:  # It overwrites something that autograd needs.
            differentiable = False
        fused.load_state_dict(stock.state_dict())
        assert_same(stock, fused, x, gradients=differentiable)
        assert "conv" not in stock_steps(fused, x)
