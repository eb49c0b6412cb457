"""Hopper's chain kernel: its shapes, and its accuracy at any magnitude."""

import math

import pytest
import torch
from block_cases import TYPES
from network_cases import Model, check, profile_model, random_model, splice_model, vocoder_model
from plans import steered

import atrous

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]
EACH_CHANNEL = (0, 2)


def is_chained(model, inputs):
    return any(stage.chained and len(stage.layers) > 1 for stage in model.stages(inputs))


def check_chained(model, inputs, **options):
    assert is_chained(model, inputs)
    return check(model, inputs, **options)


def stack(channels, length=900, k=5, d=1, **options):
    """Three residual units, without a bias unless asked for."""
    model = Model()
    x = model.input(channels, length)
    options = {"k": k, "d": d, "slopes": (0.1, 1, 1), "bias": False} | options
    for _ in range(3):
        x = model.layer(model.layer(x, channels, **options), channels, residual=x, **options)
    return model.finish(x).to("cuda")


@pytest.mark.parametrize(
    ("build", "batch", "dtypes"),
    [
        (lambda: splice_model(10101), 1, TYPES),
        (lambda: splice_model(15000), 9, [torch.float32]),
        (profile_model, 1, TYPES),
        (profile_model, 41, [torch.float32]),
        (lambda: vocoder_model(50001, 32, 3), 3, TYPES),
        (lambda: vocoder_model(4099, 64, 7), 2, TYPES),
    ],
)
def test_real_networks_match_float64(build, batch, dtypes):
    for dtype in dtypes:
        model = build().to("cuda", dtype)
        check_chained(model, model.draw_inputs(batch))


@pytest.mark.parametrize("multiprocessors", [2, 0])
@pytest.mark.parametrize("first_seed", [100, 300])
def test_random_chains_match_float64(multiprocessors, first_seed):
    chained = 0
    with steered(multiprocessors=multiprocessors):
        for seed in range(first_seed, first_seed + 200):
            model = random_model(seed).to("cuda")
            inputs = model.draw_inputs(3 if multiprocessors else 1)
            if is_chained(model, inputs):
                check(model, inputs)
                chained += 1
    assert chained >= 15


@pytest.mark.memcheck
@pytest.mark.parametrize("channels", [16, 17, 32, 33, 64])
def test_lengths_around_the_tiles(channels):
    model = stack(channels, 800, bias=True, norm=True)
    (x,) = model.draw_inputs(140)
    for length in (1, 31, 167, 168, 169, 357, 358, 359, 800):
        check_chained(model, [x[:, :, :length]])


@pytest.mark.parametrize("channels", [24, 64])
@pytest.mark.parametrize("size", [1e-30, 1e-12, 1e-5, 1e5, 1e15, 1e30])
def test_any_magnitude_keeps_its_accuracy_without_a_norm(channels, size):
    model = stack(channels)
    (x,) = model.draw_inputs(2)
    check_chained(model, [x * size])
    for first, second in zip(model.weights[::2], model.weights[1::2], strict=True):
        first["weight"] *= size
        second["weight"] /= size
    check_chained(model, [x])


@pytest.mark.memcheck
@pytest.mark.parametrize("channels", [24, 64])
@pytest.mark.parametrize("ratio", [1e4, 1e7, 1e10, 1e20])
def test_a_spike_costs_other_positions_no_accuracy(channels, ratio):
    model = stack(channels)
    (x,) = model.draw_inputs(150)
    x[:, :, 300] *= ratio
    x[:, :, 600:] /= ratio
    assert is_chained(model, [x])
    (y,), (truth,) = model.run([x]), model.stock([x], torch.float64)
    assert ((y - truth).abs().amax(1) / truth.abs().amax(1)).max() < 2**-7


@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize("spread", [1e3, 1e6, 1e12])
def test_channels_may_differ_in_magnitude(norm, spread):
    model = stack(32, norm=norm)
    sizes = spread ** torch.linspace(-1, 1, 32, device="cuda")
    for weights in model.weights:
        weights["weight"] *= sizes[:, None, None] / sizes[:, None]
        if norm:
            for name in ("gamma", "beta", "mean"):
                weights[name] *= sizes
            weights["var"] *= sizes**2
    check_chained(model, [model.draw_inputs(2)[0] * sizes[:, None]], over=EACH_CHANNEL)


def test_norms_far_from_their_defaults():
    model = stack(32, norm=True, bias=True)
    for weights in model.weights:
        weights["gamma"][:4] = torch.tensor([0, 0, 1e-6, -1e-30])
        weights["beta"][:4] = torch.tensor([0, 1, 1e-6, 0])
    model.weights[0]["mean"] += 1e4
    model.weights[2]["mean"] += 1e4
    (x,) = model.draw_inputs(2)
    check_chained(model, [x + 1e4])
    check_chained(model, [x * 1e9])


@pytest.mark.memcheck
@pytest.mark.parametrize(("channels", "k", "d"), [(5, 4, 1), (32, 21, 3), (50, 3, 2)])
@pytest.mark.parametrize("special", [math.nan, math.inf, -math.inf])
def test_special_inputs_reach_exactly_their_taps(channels, k, d, special):
    model = stack(channels, 1500, k, d, slopes=(0, 1, 1), bias=True)
    (x,) = model.draw_inputs(3)
    x[1, 0, 0] = x[1, 3, 700] = x[2, 4, 1001] = special
    check_chained(model, [x])


def test_a_nan_weight_spoils_only_its_channel():
    model = stack(20, bias=True)
    model.weights[-1]["weight"][7, 3, 2] = math.nan
    (y,) = check_chained(model, model.draw_inputs(2))
    assert y.isnan().any(2).any(0).nonzero().tolist() == [[7]]


def headed(channels, outputs, k, d=1, length=1500):
    model = Model()
    x = model.input(channels, length)
    for _ in range(4):
        x = model.layer(x, channels, k=3, d=d, slopes=(1, 0, 1), residual=x)
    y = model.layer(x, outputs, k, d, slopes=(0.1, 0.5, 1), norm=True)
    return model.finish(y).to("cuda")


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("channels", "outputs", "k", "d"),
    [(64, 2, 75, 1), (50, 7, 37, 2), (64, 1, 16, 3), (32, 3, 41, 1), (20, 8, 50, 2), (64, 8, 1, 1)],
)
def test_heads_match_float64(channels, outputs, k, d):
    model = headed(channels, outputs, k, d)
    for batch in (2, 200):
        (x,) = model.draw_inputs(batch)
        x[1, 3, 700] = math.nan
        assert model.stages([x])[-1].chained
        check(model, [x])


@pytest.mark.parametrize("backend", ["cuda_wgmma", "cuda_mma"])
@pytest.mark.parametrize("channels", [32, 64, 100])
def test_a_pointwise_head_is_not_rounded(backend, channels):
    model = Model()
    x = model.layer(model.input(channels, 900), channels, k=3)
    model.finish(x, model.layer(x, 3)).to("cuda")
    with atrous.use_backend(backend):
        trunk, y = model.run(model.draw_inputs(2))
    head = {name: tensor.double() for name, tensor in model.weights[1].items()}
    truth = torch.conv1d(trunk.double(), head["weight"], head["bias"])
    assert (y - truth).abs().max() < 1e-5 * truth.abs().max()


def test_an_input_of_zeros():
    model = stack(32)
    (x,) = model.draw_inputs(2)
    assert not model.run([x * 0])[0].any()
    model = stack(32, bias=True)
    check_chained(model, [x * 0])


def test_more_layers_than_one_packing_launch_takes():
    model = Model()
    x = model.input(8, 300)
    for _ in range(70):
        x = model.layer(x, 8, k=3, slopes=(1, 0.1, 1), residual=x, norm=True)
    check_chained(model.finish(x).to("cuda"), model.to("cuda").draw_inputs(2))


@pytest.mark.parametrize("build", [lambda: splice_model(15000), profile_model])
def test_a_full_machine_repeats_its_bits_in_any_order(build):
    model = build().to("cuda")
    (x,) = model.draw_inputs(32)
    (y,) = model.run([x])
    for shift in range(20):
        assert torch.equal(model.run([x.roll(shift, 0)])[0], y.roll(shift, 0))
