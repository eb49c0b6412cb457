"""Hopper's wide kernel, on layers that are large enough for each of its tiles."""

import math
import random

import pytest
import torch
from block_cases import TYPES
from network_cases import check
from network_steps import StepDrawer, StepModel

from atrous import _network

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]


def codec_stage(channels, length, stride):
    """Up, a residual unit, and down again."""
    model = StepModel()
    x = model.activate(model.input(channels, length), "snake")
    pads = (stride // 2,) * 2
    x = model.convolve(x, channels, 2 * stride + 1, stride, pads=pads, form=_network.TRANSPOSED)
    y = model.convolve(model.activate(x, "snake"), channels, 7, d=3, pads=(9, 9))
    y = model.convolve(model.activate(model.normalize(y, _network.RUNNING), "gelu"), channels, 1)
    y = model.pad(model.activate(model.sum(x, y), "elu", 1.0), 3, 2, "reflect")
    return model.finish(model.convolve(y, channels, 2 * stride, stride))


@pytest.mark.parametrize("first_seed", range(0, 200, 50))
def test_random_graphs_match_float64(first_seed):
    for seed in range(first_seed, first_seed + 50):
        drawer = StepDrawer(seed)
        drawer.widths = drawer.draw.choice([(65, 96), (100, 200), (128, 256), (9, 192)])
        model = drawer.finish().to("cuda", TYPES[seed % 3])
        check(model, model.draw_inputs(random.Random(seed).choice([1, 2, 7, 40])))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("channels", [20, 64, 96, 256])
@pytest.mark.parametrize(("batch", "length", "stride"), [(1, 50, 5), (90, 37, 2), (3, 9001, 8)])
def test_codec_stages_match_float64(channels, batch, length, stride, dtype):
    model = codec_stage(channels, length, stride).to("cuda", dtype)
    inputs = model.draw_inputs(batch)
    assert torch.equal(check(model, inputs)[0], model.run(inputs)[0])


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("groups", [None, 2])
def test_many_short_rows_read_only_zeros_between_them(dtype, groups):
    model = StepModel()
    x = model.input(80, 23)
    x = model.normalize(x, _network.GROUP, groups=groups) if groups else x
    x = model.convolve(model.activate(x, "gelu"), 96, 25, 4, pads=(12, 12))
    model.finish(model.convolve(model.activate(x, "gelu"), 72, 3, pads=(1, 1))).to("cuda", dtype)
    inputs = model.draw_inputs(300)
    torch.full((2**26,), math.nan, device="cuda")  # The workspace is likely to lie here.
    check(model, inputs)


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", TYPES)
def test_a_nan_stays_in_its_sample_and_reach(dtype):
    model = codec_stage(70, 41, 4).to("cuda", dtype)
    (x,) = model.draw_inputs(5)
    x[1, 69, 40] = x[3, 0, 0] = math.nan
    assert check(model, [x])[0].isnan().any((1, 2)).tolist() == [False, True, False, True, False]


def test_a_blocked_float_keeps_every_bit_and_special_value():
    model = StepModel()
    x = model.scale(model.input(72, 300), 1.0)
    model.finish(model.sum(x, model.convolve(x, 72, 1, bias=False))).to("cuda")
    (x,) = model.draw_inputs(2)
    x[0, 3, 5], x[0, 9, 7], x[1, 0, 0] = math.inf, -math.inf, math.nan
    check(model, [x])
    model.weights[0]["weight"].zero_()
    x = torch.randn_like(x) * 10.0 ** torch.randint_like(x, -30, 30)
    assert torch.equal(model.run([x])[0], x)


@pytest.mark.parametrize("mode", _network.PADDING_MODES)
def test_a_long_pad_takes_more_copies_than_threads(mode):
    model = StepModel()
    x = model.pad(model.input(80, 400), 300, 399, mode)
    model.finish(model.convolve(x, 80, 3, d=2)).to("cuda", torch.float16)
    check(model, model.draw_inputs(2))
