"""A small call on a GPU runs as one float32 network, where a large one is divided."""

import random

import pytest
import torch
from fuse_checks import WIDTH, build, conv, norm, observe, signal
from fuse_oracle import Twins, tensors_in, unsettle, widen
from test_fuse_steps import LAYERS, SPELLINGS, around, per_channel
from test_fuse_training import count_networks
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only
from towers import convnext_stack

from atrous._fuse import slower


@pytest.fixture(autouse=True)
def on_the_cpu_too(monkeypatch):
    rule, gpu = slower.most_hidden_work, torch.device("cuda")
    monkeypatch.setattr(slower, "most_hidden_work", lambda _, *rest: rule(gpu, *rest))


def check_gradients(twins, *args):
    """They have stock's types, and are about as near to float64's."""
    with torch.autocast(args[0].device.type, enabled=False):
        exact = observe(twins.exact, tree_map_only(torch.Tensor, widen, args), {}, True)
    theirs, ours = (observe(model, args, {}, True) for model in (twins.stock, twins.fused))
    found = [tensors_in(seen["gradients"]) for seen in (ours, theirs, exact)]
    assert [x.dtype for x in found[0]] == [x.dtype for x in found[1]]
    actual, stock, expected = (torch.cat([x.flatten().double() for x in xs]) for xs in found)
    assert (actual - expected).norm() <= 2 * (stock - expected).norm() + 0.02 * expected.norm()


def on_a_trunk(branch):
    """The forward's float32 input makes the sums float32."""

    def forward(m, x, *sides):
        return m.branch(x + m.second(x + m.first(x)).tanh(), *sides)

    return build(forward, first=conv(), second=conv(), branch=branch)


@pytest.mark.parametrize("name", [*LAYERS, *SPELLINGS])
@pytest.mark.parametrize("gets_float32", [False, True])
@pytest.mark.parametrize("last", [False, True])
def test_each_step_gives_stock_types(name, gets_float32, last, device):
    layer = LAYERS[name]() if name in LAYERS else None
    branch = around(SPELLINGS.get(name, lambda m, x: m.step(x)), layer, last=last)
    branch.first = nn.Identity() if gets_float32 else branch.first
    twins, x = Twins(on_a_trunk(branch).to(device)), signal().to(device)
    with torch.autocast(device.type, torch.bfloat16):
        twins.check(x)
        if gets_float32 or (last and "stack" not in name):
            assert twins.calls(x)[0] == 1, twins.report()
        check_gradients(twins, x)


STEPS = [
    *(lambda m, a, b: m.conv(a), lambda m, a, b: m.conv(a) + b, lambda m, a, b: b - m.conv(a)),
    *(lambda m, a, b: m.conv(a).add_(b), lambda m, a, b: (-a).mul_(m.scale)),
    *(lambda m, a, b: a * b.sigmoid(), lambda m, a, b: a + torch.zeros_like(b)),
    *(lambda m, a, b: a * m.scale, lambda m, a, b: a * m.number, lambda m, a, b: a + m.narrow),
    *(lambda m, a, b: m.norm(a), lambda m, a, b: m.groups(a), lambda m, a, b: m.prelu(a)),
    *(lambda m, a, b: a.softmax(1), lambda m, a, b: F.pad(a, (2, 0), "reflect")[..., 1:-1]),
    *(lambda m, a, b: m.linear(a.mT).mT + b, lambda m, a, b: a.tanh() ** 2),
]
SIDES = [
    *(((2, 1, 31), torch.float32), ((2, 1, 31), torch.bool), ((31,), torch.float32)),
    *(((), torch.float32), ((2, WIDTH, 1), torch.bfloat16), ((1, WIDTH, 31), torch.float32)),
]


@pytest.mark.parametrize("seed", range(60))
def test_random_mixtures_give_stock_types(seed, device):
    chance = random.Random(seed)
    script = [(chance.choice(STEPS), chance.randrange(2 + i)) for i in range(6)]
    masked = chance.randrange(len(script))

    def forward(m, x, side):
        made = [x, m.conv(x)]
        for index, (step, other) in enumerate(script):
            y = step(m, made[-1], made[other])
            made.append(y * side if index == masked else y)
        return made[-1], made[2 + seed % 5]

    layers = {"conv": conv(), "norm": norm(), "groups": nn.GroupNorm(2, WIDTH)}
    layers |= {"prelu": nn.PReLU(), "linear": nn.Linear(WIDTH, WIDTH)}
    factors = {"scale": per_channel(WIDTH, 1), "number": per_channel()}
    factors["narrow"] = nn.Parameter(torch.rand(WIDTH, 1).bfloat16())
    twins = Twins(unsettle(on_a_trunk(build(forward, **layers, **factors))).to(device))
    shape, dtype = chance.choice(SIDES)
    x, side = signal().to(device), (torch.rand(shape) - 0.2).relu().to(device, dtype)
    with torch.autocast(device.type, torch.bfloat16):
        twins.check(x, side)
        if side.is_floating_point():
            check_gradients(twins, x, side)


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_all_that_stock_saves_a_cast_of_may_change(stored, device):
    def forward(m, x):
        trunk = x + m.first(x).tanh()
        return trunk, m.last(m.second(trunk).tanh() + trunk)

    twins = Twins(build(forward, first=conv(), second=conv(), last=conv()).to(device, stored))
    x, gradients = signal().to(device).requires_grad_(), []
    for model in (twins.stock, twins.fused):
        with torch.autocast(device.type, torch.bfloat16):
            trunk, y = model(given := x.clone())
        with torch.no_grad():
            for tensor in (given, trunk, *[model.second.weight] * (stored is torch.float32)):
                tensor.zero_()
        gradients.append(torch.autograd.grad(y.float().square().sum(), [x, *model.parameters()]))
    assert count_networks(y) == 1
    for expected, actual in zip(*gradients, strict=True):
        assert (actual - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("gets_float32", [False, True])
def test_dropout_draws_stock_masks(gets_float32, device):
    def forward(m, x):
        y = m.conv(x)
        return F.dropout(x + y if gets_float32 else y, 0.5) * 2

    twins = Twins(on_a_trunk(build(forward, conv=conv())).to(device))
    with torch.autocast(device.type, torch.bfloat16):
        args = (signal(64).to(device),)
        theirs, ours = (observe(m, args, {}, True)["result"] for m in (twins.stock, twins.fused))
    torch.testing.assert_close(ours, theirs, rtol=0.05, atol=0.1)


def test_the_size_of_each_call_decides(device, monkeypatch):
    twins = Twins(convnext_stack(4, 8, 2).to(device))
    # A position takes 1104 multiply-adds in 15 steps, so these allow 100 positions.
    monkeypatch.setattr(slower, "most_hidden_work", lambda *_: 7360)
    with torch.autocast(device.type, torch.bfloat16):
        for batch, length in (1, 100), (1, 101), (4, 25), (4, 26), (2, 9):
            x = signal(length, 4, batch).to(device)
            twins.check(x)
            assert (twins.calls(x)[1] == []) == (batch * length <= 100)
            assert ("autocast keeps it" in twins.report()) == (batch * length > 100)
