"""Hopper's chains in training: the forward ones record gates, and the backward ones replay them."""

import math

import pytest
import torch
from block_cases import TYPES
from network_cases import Model, profile_model, splice_model, vocoder_model
from plans import steered
from test_network_training import relative_error
from torch.testing import assert_close
from training_cases import gradients_of, train, trainable

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]


def stack(channels, length, d=1, slope=0, **options):
    """Residual units with an activation on each side of a convolution."""
    model = Model()
    x = model.input(channels, length)
    for _ in range(3):
        inner = model.layer(x, channels, 3, d, slopes=(slope, slope, 1), **options)
        x = model.layer(inner, channels, 3, d, slopes=(1, slope, 1), residual=x, **options)
    return model.finish(x).to("cuda")


def whole_numbers(like, share=1.0):
    return torch.randint_like(like, -1, 2) * (torch.rand_like(like) < share)


def exact_stack(channels, *arguments):
    """Its values are small whole numbers, so no rounding flips an activation."""
    model = stack(channels, *arguments)
    for own in model.weights:
        own["weight"] = whole_numbers(own["weight"], 0.8 / channels)
        own["bias"] = whole_numbers(own["bias"])
    return model


def input_gradients(model, x, dy):
    """Ours, which must come from chains, and float64's."""
    x = x.detach().requires_grad_()
    (y,), (truth,) = train(model, [x]), model.stock([x], torch.float64)
    assert sum(saved.dtype is torch.uint8 for saved in y.grad_fn.saved_tensors) == 1
    return [gradients_of([output], [x], [dy])[0] for output in (y, truth)]


@pytest.mark.memcheck
@pytest.mark.parametrize("channels", [5, 17, 32, 33, 64])
@pytest.mark.parametrize("d", [1, 7])
def test_whole_numbers_give_exact_gradients(channels, d):
    model = exact_stack(channels, 1500, d)
    x = whole_numbers(model.draw_inputs(3)[0])
    with steered(multiprocessors=2):
        for part in (x[:, :, :length] for length in (1, 180, 181, 371, 1500)):
            assert_close(*input_gradients(model, part, whole_numbers(part)), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    "build",
    [
        lambda: splice_model(12000),
        profile_model,
        lambda: vocoder_model(5001, 32, 3),
        lambda: vocoder_model(4099, 64, 7),
        lambda: stack(24, 3000, 2, 0.1, norm=True),
    ],
)
def test_real_networks_are_as_close_as_stock(build, trains, dtype):
    model = build().to("cuda", dtype)
    inputs = model.draw_inputs(5)
    leaves = [t.requires_grad_() for t in (*inputs, *(trainable(model) if trains else ()))]
    runs = [train(model, inputs) for _ in range(2)]
    runs += model.stock(inputs), model.stock(inputs, torch.float64)
    dys = [torch.randn_like(runs[0][0])]
    own, again, stock, truth = (gradients_of(outputs, leaves, dys) for outputs in runs)
    assert_close(own, again, rtol=0, atol=0)
    # Rounding flips the activations that are near zero, and cuDNN may not round.
    for triple in zip(own, stock, truth, strict=True):
        own_error, stock_error = (relative_error([t], triple[2:]) for t in triple[:2])
        assert own_error < 2 * stock_error + 0.04


def test_a_network_without_a_norm_trains_in_chains():
    model = vocoder_model(9000, 32, 3).to("cuda")
    inputs, leaves = model.draw_inputs(16), [t.requires_grad_() for t in trainable(model)]
    with torch.profiler.profile(acc_events=True) as profile:
        torch.autograd.grad(train(model, inputs)[0].sum(), leaves)
    names = [event.name for event in profile.events()]
    assert len({name for name in names if "chain_kernel" in name}) == 2


@pytest.mark.parametrize("size", [0, 1e-30, 1e-8, 1e12, 1e30])
def test_gradients_of_any_magnitude_keep_their_accuracy(size):
    model = stack(32, 2000, slope=0.1)
    (x,) = model.draw_inputs(4)
    dy = torch.randn_like(x)
    dy[:, :, 700:] = 0
    power = size and 2.0 ** round(math.log2(size))
    plain, scaled = (input_gradients(model, x, dy * factor)[0] for factor in (1, power))
    assert (
        scaled.double() - plain.double() * power
    ).abs().max() <= 0.004 * power * plain.abs().max()
    assert not scaled[:, :, 706:].any()


@pytest.mark.memcheck
def test_a_faint_channel_keeps_its_accuracy():
    model = stack(32, 900, slope=0.9)
    sizes = torch.logspace(-9, 9, 32, device="cuda")
    for own in model.weights:
        own["weight"] *= torch.eye(32, device="cuda").unsqueeze(2) * 4
    (x,) = model.draw_inputs(3)
    own, truth = input_gradients(model, x, torch.randn_like(x) * sizes[:, None])
    for channel in range(32):
        assert relative_error([own[:, channel]], [truth[:, channel]]) < 0.01


@pytest.mark.memcheck
@pytest.mark.parametrize("channels", [20, 64])
@pytest.mark.parametrize("slope", [0, 0.5])
def test_nan_goes_where_it_does_in_stock(channels, slope):
    model = exact_stack(channels, 900, 2, slope)
    x = whole_numbers(model.draw_inputs(3)[0])
    dy = torch.randn_like(x)
    x[0, 3, 400] = dy[1, 2, 500] = math.nan
    own, truth = input_gradients(model, x, dy)
    assert torch.equal(own.isnan(), truth.isnan())
    assert relative_error([own[0, :, 398:403]], [truth[0, :, 398:403]]) < 0.01
    assert relative_error([own.nan_to_num()], [truth.nan_to_num()]) < 0.05
