"""Networks with activations, norms, pads, and strided, transposed and depthwise layers."""

import math

import pytest
import torch
from block_cases import TYPES
from network_cases import check
from network_steps import ACTIVATIONS, StepModel, random_step_model

from atrous import _network


@pytest.mark.parametrize("first_seed", range(0, 300, 100))
def test_random_graphs_match_float64(target, first_seed):
    for seed in range(first_seed, first_seed + 100):
        model = random_step_model(seed).to(target, [torch.float32, *TYPES][seed % 4])
        check(model, model.draw_inputs(1 + seed % 3), tf32=seed % 4 > 0)


@pytest.mark.memcheck
def test_a_nan_reaches_the_positions_that_it_does_in_stock(target):
    for seed in range(60):
        model = random_step_model(seed).to(target)
        inputs = model.draw_inputs(2)
        inputs[0].view(-1)[7 * seed % inputs[0].numel()] = math.nan
        check(model, inputs)


@pytest.mark.parametrize("form", [_network.DENSE, _network.TRANSPOSED])
@pytest.mark.parametrize(("k", "stride"), [(3, 2), (7, 2), (7, 3), (10, 5), (5, 5)])
def test_phases_multiply_no_zero_tap(target, form, k, stride):
    model = StepModel()
    y = model.convolve(model.input(8, 61), 8, k, stride, pads=(1, 2), form=form)
    model.finish(model.normalize(y, _network.RUNNING)).to(target)
    (x,) = model.draw_inputs(stride)
    for phase in range(stride):
        x[phase, 3, 30 + phase] = math.inf
    assert check(model, [x])[0].isinf().any()


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_hold_at_every_magnitude(target, name):
    magnitudes = 10.0 ** torch.arange(-30, 31)
    model = StepModel()
    model.finish(model.activate(model.input(len(magnitudes), 300), name, 0.5)).to(target)
    (x,) = model.draw_inputs(2)
    check(model, [x * magnitudes[:, None].to(x)], tf32=False, over=(0, 2))


@pytest.mark.parametrize("statistics", [_network.GROUP, _network.POSITION])
def test_statistics_survive_a_large_mean(target, statistics):
    model = StepModel()
    model.finish(model.normalize(model.input(64, 5001), statistics, 2, False, False)).to(target)
    (x,) = model.draw_inputs(2)
    assert model.run([x + 1e4])[0].var().item() == pytest.approx(1, abs=0.01)


def test_only_one_operand_is_repeated(device):
    model = StepModel()
    model.finish(model.product(model.input(4, 9), model.input(1, 9))).to(device)
    x, mask = model.draw_inputs(2)
    check(model, [x, mask])
    check(model, [x, mask[..., :1]])
    assert model.run([x[..., :1], mask]) is None


def test_a_result_depends_on_neither_the_run_nor_the_place_in_the_batch(target):
    for seed in range(30):
        model = random_step_model(seed).to(target)
        inputs = model.draw_inputs(3)
        rolled = model.run([x.roll(1, 0) for x in inputs])
        assert all(map(torch.equal, rolled, [y.roll(1, 0) for y in model.run(inputs)]))
