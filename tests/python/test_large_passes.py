"""Passes over a million values or more, for which the GPU has kernels of their own."""

import math
import random

import pytest
import torch
from block_cases import TYPES
from network_cases import check
from network_steps import ACTIVATIONS, StepModel

from atrous import _network


def plain_steps(model, x, draw):
    for _ in range(draw.randint(1, 2)):
        x = model.activate(x, draw.choice(list(ACTIVATIONS)), 0.2)
    return model.normalize(x, _network.RUNNING) if draw.random() < 0.5 else x


def padded(model, x, draw):
    return model.pad(x, draw.randint(0, 9), draw.randint(0, 9), draw.choice(_network.PADDING_MODES))


def strided(model, x, draw):
    stride = draw.choice([2, 3, 5, 8, 10])
    return model.convolve(padded(model, x, draw), 8, 2 * stride, stride)


def transposed(model, x, draw):
    stride = draw.choice([2, 3, 5, 8, 10])
    k, pads = 2 * stride + draw.randint(0, 1), (draw.randint(0, 9), 1)
    y = model.convolve(x, model.channels[x], k, stride, pads=pads, form=_network.TRANSPOSED)
    return plain_steps(model, y, draw)


def depthwise(model, x, draw):
    k, d = draw.choice([(3, 1), (3, 2), (3, 128), (3, 1024), (7, 1), (31, 1), (4, 3)])
    span = (k - 1) * d
    pads = draw.choice([(span // 2, span - span // 2), (span, 0)])
    y = model.convolve(x, model.channels[x], k, d=d, pads=pads, form=_network.DEPTHWISE)
    return plain_steps(model, y, draw)


def grouped(model, x, draw):
    return model.normalize(x, _network.GROUP, draw.choice([1, 2, model.channels[x]]))


def depthwise_and_grouped(model, x, draw):
    return grouped(model, depthwise(model, x, draw), draw)


ENDS = [plain_steps, padded, strided, transposed, depthwise, grouped, depthwise_and_grouped]


@pytest.mark.parametrize("end", ENDS)
def test_large_passes_match_float64(gpu_target, end):
    for seed, length in enumerate([157, 256, 1023, 4001, 4096, 4099, 9000, 30001]):
        draw, model = random.Random(seed), StepModel()
        x = plain_steps(model, model.input(34, length), draw)
        model.finish(end(model, x, draw)).to(gpu_target, [torch.float32, *TYPES][seed % 4])
        check(model, model.draw_inputs(math.ceil(2**20 / 34 / length)))


def test_a_pass_has_no_grid_limit(gpu_target):
    draw, model = random.Random(0), StepModel()
    y = model.convolve(model.input(4, 3), 4, 3, pads=(1, 1), form=_network.DEPTHWISE)
    model.finish(model.softmax(grouped(model, y, draw))).to(gpu_target)
    check(model, model.draw_inputs(65537))


def test_a_pass_has_positions_beyond_32_bits(gpu_target):
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB of free GPU memory")

    def build(length):
        torch.manual_seed(0)
        model = StepModel()
        x = model.pad(model.activate(model.input(1, length), "gelu"), 2, 2, "reflect")
        y = model.convolve(x, 1, 5, form=_network.DEPTHWISE)
        return model.finish(y).to(gpu_target, torch.float16)

    length, tail = 2**31 + 9, 600
    x = torch.zeros(1, 1, length, device=gpu_target, dtype=torch.float16)
    x[..., -tail:].normal_()
    (expected,) = check(build(2 * tail), [x[..., -2 * tail :]])
    (y,) = build(length).run([x])
    assert torch.equal(y[..., -2 * tail :], expected)
