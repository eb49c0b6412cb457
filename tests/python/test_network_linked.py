"""What a GPU's layers share in training: each other's statistics, and one packing launch."""

import pytest
import torch
from block_cases import TYPES, rounding_floor
from network_cases import EPS, flags_for
from plans import offered, steered
from torch.nn import functional
from training_cases import TrainingModel, check_gradients, gradients_of, train, trainable

from atrous._norm import read_norm
from atrous._training import Trainer

pytestmark = pytest.mark.gpu


def normalized_tower(channels, length, k=3, d=1):
    """Two blocks that start with their norm, and a norm of its own after another layer."""
    model = TrainingModel()
    x = model.same_length(model.input(channels, length), channels, 1)
    for _ in range(2):
        x = model.sum(x, model.same_length(model.batch_norm(x), channels, k, d))
    return model.finish(model.activate(model.batch_norm(model.same_length(x, channels, k)), "gelu"))


def plain_tower(widths, length, k=3):
    model = TrainingModel()
    x = model.input(widths[0], length)
    for level, channels in enumerate(widths[1:]):
        x = model.same_length(x, channels, k, 1 + level % 3)
        x = model.activate(x, "leaky_relu", 1.0 if level % 2 else 0.999)
    return model.finish(x)


def inputs_for(model, batch, dtype=torch.float32):
    inputs = model.to("cuda", dtype).draw_inputs(batch)
    for leaf in (*inputs, *trainable(model)):
        leaf.requires_grad_()
    return inputs


def launches_of(model, inputs):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        train(model, inputs)[0].sum().backward()
    return [event.name for event in profile.events()]


@pytest.mark.usefixtures("hopper")
def test_no_pass_is_only_for_statistics():
    model = normalized_tower(128, 2000)
    names = launches_of(model, inputs_for(model, 8))
    assert sum("total_kernel" in name for name in names) == 3
    assert not any("statistics_kernel" in name for name in names)


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    ("channels", "length", "k", "d"),
    [(20, 999, 5, 2), (40, 64, 3, 1), (64, 1030, 3, 300), (96, 515, 5, 3), (200, 2048, 1, 1)],
)
def test_measured_layers_match_float64(channels, length, k, d, dtype):
    model = normalized_tower(channels, length, k, d)
    assert check_gradients(model, inputs_for(model, 3, dtype))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("has_norm", [False, True])
@pytest.mark.parametrize("length", [1104, 1101])
@pytest.mark.parametrize(("channels", "k", "d"), [(32, 11, 13), (88, 3, 70)])
def test_every_offered_plan(channels, k, d, length, has_norm, dtype):
    model = TrainingModel()
    x = model.input(channels, length)
    y = model.layer(x, channels, k, d, slopes=(0.1, 1, 1), residual=x, norm=has_norm)
    model.finish(y, model.batch_norm(y, False, False)).to("cuda", dtype)
    inputs = model.draw_inputs(3)
    with steered():
        usual, _ = train(model, inputs)
        plans = offered("forward")
    for index, plan in enumerate(plans):
        with steered(plan, multiprocessors=index % 4):
            y, normalized = train(model, inputs)
        assert (y - usual).abs().max() <= rounding_floor(dtype, True) * usual.abs().max(), plan
        truth = functional.batch_norm(y.double(), None, None, training=True, eps=EPS)
        error = (normalized - truth).abs() / (1 + truth.abs())
        assert error.max() <= 2 * torch.finfo(dtype).eps, plan


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("mean", [0, 100, 30000])
def test_a_large_mean_costs_the_statistics_nothing(dtype, mean):
    model = TrainingModel()
    x = model.same_length(model.input(64, 3000), 64)
    model.finish(x, model.batch_norm(x)).to("cuda", dtype)
    model.weights[0]["bias"] += mean
    norm, inputs = torch.nn.BatchNorm1d(64, momentum=None).cuda(), model.draw_inputs(4)
    y, _ = Trainer(model.network).run(
        inputs, model.parameters, [read_norm(norm)], flags_for(inputs[0])
    )
    variance, average = torch.var_mean(y.double(), (0, 2))
    torch.testing.assert_close(norm.running_mean.double(), average, rtol=1e-6, atol=1e-6)
    torch.testing.assert_close(norm.running_var.double(), variance, rtol=1e-5, atol=1e-5)
    assert norm.num_batches_tracked == 1


def test_each_direction_packs_in_one_launch():
    model = plain_tower([256] * 7, 700)
    names = launches_of(model, inputs_for(model, 2))
    assert sum("pack_layers_kernel" in name for name in names) == 2
    assert not any("prepare_kernel" in name for name in names)


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("length", [256, 301, 302])
@pytest.mark.parametrize(("widths", "k"), [([200, 96, 300, 20, 256], 3), ([130, 31, 140], 21)])
def test_layers_packed_together_match_float64(gpu_target, widths, k, length, dtype):
    model = plain_tower(widths, length, k)
    inputs = inputs_for(model, 2, dtype)
    for tf32 in (True, False) if dtype is torch.float32 else (True,):
        check_gradients(model, inputs, tf32)


def test_more_layers_than_one_launch_packs():
    model = TrainingModel()
    x = model.input(192, 200)
    for _ in range(40):
        x = model.sum(x, model.scale(model.same_length(x, 192), 0.2))
    assert check_gradients(model.finish(x), inputs_for(model, 2))


@pytest.mark.parametrize("build", [normalized_tower, lambda c, n: plain_tower([c] * 5, n)])
def test_a_full_machine_repeats_its_bits(build):
    model = build(128, 9000)
    inputs = inputs_for(model, 16)
    leaves, dy = [*inputs, *trainable(model)], torch.randn_like(inputs[0])
    first, *others = (gradients_of(train(model, inputs), leaves, [dy]) for _ in range(6))
    assert all(all(map(torch.equal, first, other)) for other in others)
