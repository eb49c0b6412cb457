"""Hopper's chains with activations, scales and masks between their layers."""

import math
import random

import pytest
import torch
from block_cases import TYPES
from network_cases import check
from network_steps import ACTIVATIONS, StepDrawer, StepModel
from plans import steered
from torch.nn import functional

from atrous import _network

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]
CURVED = [name for name in ACTIVATIONS if name != "leaky_relu"]
FADING = ["gelu", "gelu_tanh", "silu", "sigmoid"]
EACH_CHANNEL = (0, 2)


def check_chained(model, inputs, **options):
    assert all(stage.chained for stage in model.stages(inputs))
    return check(model, inputs, **options)


def tower(name, channels, length=900, norm=False, bias=False):
    """Three units that activate before each of their two layers."""
    model = StepModel()
    x = model.input(channels, length)
    for d in (1, 2, 4):
        y = x
        for _ in range(2):
            y = model.normalize(y, _network.RUNNING) if norm else y
            y = model.same_length(model.activate(y, name, 0.5), d=d, bias=bias)
        x = model.sum(x, y)
    return model.finish(x).to("cuda")


@pytest.mark.parametrize("name", CURVED)
@pytest.mark.parametrize("channels", [5, 32, 50])
def test_each_activation_in_each_place_matches_float64(name, channels):
    model = StepModel()
    x = model.input(channels, 1300)
    for d, shared in ((3, False), (6, True)):
        y = model.activate(model.normalize(x, _network.RUNNING), name, 0.5, shared)
        y = model.activate(model.same_length(model.same_length(y, d=d), k=1), name, 0.5, shared)
        x = model.activate(model.sum(x, y), name, 0.5, shared)
    model.finish(x)
    for dtype, batch in [(torch.float32, 60), *((dtype, 2) for dtype in TYPES)]:
        check_chained(model.to("cuda", dtype), model.draw_inputs(batch))


@pytest.mark.memcheck
@pytest.mark.parametrize("channels", [20, 64])
@pytest.mark.parametrize("dtype", TYPES)
def test_masks_and_scales_match_float64(channels, dtype):
    model = StepModel()
    x, mask = model.input(channels, 1001), model.part(model.input(2, 1001), 1, 1)
    for d in (1, 8, 16, 32):
        y = model.same_length(model.product(model.activate(x, "snake", 0.1), mask), d=d)
        y = model.scale(model.product(model.same_length(y, k=1), mask), 0.5, 0.1)
        x = model.product(model.scale(model.sum(x, y), 0.7), mask)
    model.finish(model.crop(x, 40, 3)).to("cuda", dtype)
    for batch in (2, 70) if dtype is torch.float32 else (2,):
        x, masks = model.draw_inputs(batch)
        check_chained(model, [x, masks.clamp(0, 1)])


def conv1d_in_tf32(x, weight, *rest):
    """cuDNN does not round layers of few channels, though it may."""
    if x.dtype is torch.float32:
        x, weight = (((t.view(torch.int32) + 0x1000) & ~0x1FFF).view(x.dtype) for t in (x, weight))
    return torch.conv1d(x, weight, *rest)


class ChainDrawer(StepDrawer):
    """Mostly what chains take."""

    def finish(self):
        draw, model = self.draw, self.model
        widths = draw.choice([(3, 8), (16, 32), (20, 64), (64, 64)])
        length, unit = draw.randint(1, draw.choice([30, 700, 3000])), draw.choice([1, 1, 5, 16])
        last, mask = model.input(widths[0], length), model.input(1, length)

        def layer(x):
            k, d = draw.choice([1, 3, 3, 7]), unit * draw.choice([1, 2])
            return model.same_length(x, draw.choice(widths), k, d)

        def residual(x):
            earlier = [t for t in range(x) if model.channels[t] == model.channels[x]]
            return model.sum(x, draw.choice(earlier[-6:] or [x]))

        kinds = [layer] * 4 + [self.activation] * 4 + [residual, residual, self.scale]
        kinds += [lambda x: model.product(x, mask), lambda x: model.normalize(x, _network.RUNNING)]
        for _ in range(draw.randint(4, 20)):
            last = draw.choice(kinds)(last)
        return model.finish(last)


@pytest.mark.parametrize("multiprocessors", [2, 0])
def test_random_graphs_match_float64(multiprocessors, monkeypatch):
    monkeypatch.setattr(functional, "conv1d", conv1d_in_tf32)
    chained = 0
    with steered(multiprocessors=multiprocessors):
        for seed in range(150):
            model = ChainDrawer(seed).finish().to("cuda")
            inputs = model.draw_inputs(random.Random(seed).choice([1, 3]))
            check(model, inputs)
            chained += any(stage.chained for stage in model.stages(inputs))
    assert chained >= 60


@pytest.mark.parametrize("name", [name for name in CURVED if name != "snake"])
@pytest.mark.parametrize("size", [1e-30, 1e-12, 1e-5, 30, 1e5, 1e15, 1e30])
def test_any_magnitude_keeps_its_accuracy(name, size):
    model = tower(name, 24)
    check_chained(model, [model.draw_inputs(2)[0] * size])


@pytest.mark.memcheck
@pytest.mark.parametrize("name", ["gelu", "silu", "elu"])
@pytest.mark.parametrize("ratio", [1e4, 1e7, 1e10, 1e20])
def test_a_spike_costs_other_positions_no_accuracy(name, ratio):
    model = tower(name, 64)
    (x,) = model.draw_inputs(20)
    x[:, :, 300] *= ratio
    x[:, :, 600:] /= ratio
    (y,), (truth,) = check_chained(model, [x]), model.stock([x], torch.float64)
    assert ((y - truth).abs().amax(1) / truth.abs().amax(1)).max() < 2**-7


@pytest.mark.parametrize(("name", "level"), [("silu", -30), ("sigmoid", -30), ("gelu", -3.3)])
@pytest.mark.parametrize("channels", [slice(None), slice(3, 4)])
def test_a_tail_keeps_its_accuracy_where_a_channel_has_nothing_else(name, level, channels):
    model = StepModel()
    x = model.activate(model.input(32, 900), name)
    y = model.same_length(x, bias=False)
    model.finish(model.same_length(y, bias=False)).to("cuda")
    (x,) = model.draw_inputs(2)
    x[:, channels] = x[:, channels] / 10 + level
    model.weights[0]["weight"][:, channels] /= ACTIVATIONS[name](x[0, 3, 0], 0, None)
    check_chained(model, [x])


@pytest.mark.parametrize("name", [*FADING, "tanh", "elu"])
def test_norms_far_from_their_defaults(name):
    model = tower(name, 32, norm=True, bias=True)
    for weights in model.weights[::2]:
        weights["gamma"][:5] = torch.tensor([0, 0, 1e-10, -1e-30, 1])
        weights["beta"][:5] = torch.tensor([0, 1, 1e-10, 0, -40])
    check_chained(model, model.draw_inputs(2), over=EACH_CHANNEL)


@pytest.mark.memcheck
@pytest.mark.parametrize("name", CURVED)
@pytest.mark.parametrize("special", [math.nan, math.inf, -math.inf])
def test_special_inputs_reach_exactly_their_taps(name, special):
    model = StepModel()
    x = model.same_length(model.activate(model.input(20, 900), name, 0.5), k=5)
    model.finish(model.same_length(x, d=2)).to("cuda")
    (x,) = model.draw_inputs(3)
    x[1, 0, 0] = x[1, 3, 400] = x[2, 19, 701] = special
    check_chained(model, [x])


def test_a_full_machine_repeats_its_bits_in_any_order():
    model = tower("silu", 64, 5000, norm=True)
    (x,) = model.draw_inputs(32)
    (y,) = model.run([x * 20])
    for shift in range(8):
        assert torch.equal(model.run([x.roll(shift, 0) * 20])[0], y.roll(shift, 0))
