"""Training narrow layers that start with a BatchNorm, on Hopper's kernels for them."""

import math
import random

import pytest
import torch
from plans import steered
from training_cases import TrainingModel, gradients_of, train, trainable

pytestmark = pytest.mark.gpu


def layer(model, x, channels, k, d=1, slope=0.99, left=None):
    """Near a slope of 1, an activation that rounding flips hardly changes a gradient."""
    span = (k - 1) * d
    left = span // 2 if left is None else left
    activated = model.activate(model.batch_norm(x), "leaky_relu", slope)
    return model.convolve(activated, channels, k, d=d, pads=(left, span - left))


def results_of(model, inputs, dys=None):
    """Ours, stock PyTorch's and float64's: the outputs, and then the gradients."""
    leaves = [t for t in (*inputs, *trainable(model)) if t.requires_grad]
    runs = train(model, inputs), model.stock(inputs), model.stock(inputs, torch.float64)
    dys = dys or [torch.randn_like(y) + 0.3 * y.detach() for y in runs[1]]
    return [[*outputs, *gradients_of(outputs, leaves, dys)] for outputs in runs]


def check(model, inputs, dys=None):
    own, stock, truth = results_of(model, inputs, dys)
    # A bias's gradient cancels to nothing before a norm.
    scale = max(t.abs().max() for t in truth[len(model.outputs) :] if t is not None)
    for index, (ours, theirs, exact) in enumerate(zip(own, stock, truth, strict=True)):
        if exact is None:
            assert ours is None
            continue
        size = exact.abs().max() + (1e-2 * scale if exact.dim() == 1 else 0)
        bound = 2 * (theirs - exact).abs().max() + 3e-3 * size
        assert (ours - exact).abs().max() <= bound, f"result {index}, of shape {exact.shape}"


def inputs_for(model, batch, frozen_share=0):
    inputs = model.to("cuda").draw_inputs(batch)
    for leaf in (*inputs, *trainable(model)):
        leaf.requires_grad_(torch.rand(()).item() >= frozen_share)
    return inputs


def lone_layer(length, channels=(32, 32), k=5, d=2, **options):
    model = TrainingModel()
    return model.finish(
        layer(model, model.input(channels[0], length), channels[1], k, d, **options)
    )


@pytest.mark.usefixtures("hopper")
def test_these_kernels_run():
    model = TrainingModel()
    model.finish(layer(model, layer(model, model.input(32, 700), 32, 3), 32, 3))
    inputs = inputs_for(model, 2)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        train(model, inputs)[0].sum().backward()
    names = [event.name for event in profile.events()]
    assert sum("narrows::backward_kernel" in name for name in names) == 2
    assert sum("statistics_kernel" in name for name in names) == 1


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("length", "channels", "k", "d", "slope", "left"),
    [
        (256, (32, 32), 1, 1, 0, None),
        (257, (3, 32), 2, 64, 0.1, 0),
        (1023, (32, 8), 11, 4, 0, None),
        (1500, (21, 29), 14, 3, 3, 39),
        (770, (32, 32), 15, 17, 1, None),
        (2049, (32, 32), 21, 10, 0.1, None),
        (3001, (32, 32), 41, 25, 0.1, None),
        (900, (32, 32), 23, 31, 0, 2),
        (515, (32, 12), 42, 1, 0, 7),
    ],
)
@pytest.mark.parametrize("multiprocessors", [0, 1])
def test_a_layer_matches_float64(length, channels, k, d, slope, left, multiprocessors):
    model = lone_layer(length, channels, k, d, slope=slope, left=left)
    with steered(multiprocessors=multiprocessors):
        check(model, inputs_for(model, 3))


def random_network(draw):
    """Residuals, side branches and outputs, so that a gradient has any mixture of terms."""
    model = TrainingModel()
    width = draw.choice([8, 32])
    tensors = [model.input(width, draw.randint(300, 1500))]
    for _ in range(draw.randint(2, 6)):
        x = draw.choice(tensors[-2:])
        if draw.random() < 0.85:
            y = layer(model, x, width, draw.choice([1, 3, 11, 17, 31]), draw.randint(1, 8))
        else:
            y = model.convolve(x, width, 1)
        tensors.append(model.sum(draw.choice([x, *tensors]), y) if draw.random() < 0.6 else y)
    last = tensors[-1]
    for x in tensors[1:-1]:
        if draw.random() < 0.3:
            last = model.sum(last, model.convolve(x, width, 1))
    return model.finish(model.crop(last, *draw.choice([(0, 0), (101, 100)])))


@pytest.mark.parametrize(
    "seeds", [pytest.param(range(4), marks=pytest.mark.memcheck), range(4, 80)]
)
def test_random_networks_match_float64(seeds):
    checked = 0
    for seed in seeds:
        draw = random.Random(seed)
        model = random_network(draw)
        inputs = inputs_for(model, draw.randint(1, 4), frozen_share=0.7 * (seed % 3 == 2))
        if train(model, inputs) is not None and model.stock(inputs)[0].requires_grad:
            with steered(multiprocessors=draw.choice([0, 3])):
                check(model, inputs)
            checked += 1
    assert checked >= len(seeds) / 3


@pytest.mark.parametrize("exponent", [0, 12])
def test_each_channel_keeps_its_precision_at_any_magnitude(exponent):
    model = lone_layer(900, slope=0.1)
    (x,) = inputs_for(model, 2)
    x_sizes, dy_sizes, gammas = 10 ** (exponent * (2 * torch.rand(3, 32, 1, device="cuda") - 1))
    with torch.no_grad():
        x *= x_sizes
        model.weights[0]["gamma"] *= gammas[:, 0] ** 0.5
        model.weights[0]["beta"].zero_()
        model.weights[1]["weight"] /= dy_sizes[:, None] ** 0.5
    own, _, truth = results_of(model, [x], [torch.randn_like(x) * dy_sizes])
    for ours, exact in zip(own, truth, strict=True):
        if exact.dim() == 3:
            axes = (0, 2) if len(exact) == 2 else (0,)
            assert ((ours - exact).abs().amax(axes) <= 3e-3 * exact.abs().amax(axes)).all()
    filters = (own[4] - truth[4]).abs().amax(2) / truth[4].abs().amax(2)
    assert filters.median() < 1e-3
    assert filters.max() < 3e-2


def test_a_spike_and_a_far_mean_fit_the_range():
    model = TrainingModel()
    model.finish(layer(model, layer(model, model.input(32, 5000), 32, 3), 32, 3))
    (x,) = inputs_for(model, 4)
    dy = torch.randn_like(x)
    with torch.no_grad():
        x[1, 3, 77] = dy[2, 5, 4000] = 1e9
        x[:, 4] = 7
        model.weights[1]["bias"] += 1e3
    check(model, [x], [dy])


def test_a_value_whose_square_underflows_fits_the_range():
    model = lone_layer(900)
    (x,) = inputs_for(model, 2)
    with torch.no_grad():
        x[:, 3] = model.weights[0]["beta"][3] = 0
        x[1, 3, 77] = 1e-24
    check(model, [x])


@pytest.mark.parametrize("place", ["x", "dy", "weight"])
def test_a_nan_reaches_what_it_does_in_stock(place):
    model = lone_layer(600, slope=0.1)
    (x,) = inputs_for(model, 2)
    tensors = {"x": x, "dy": torch.randn_like(x), "weight": model.weights[1]["weight"]}
    tensors[place].data[1, 2, 3 if place == "weight" else 300] = math.nan
    own, _, truth = results_of(model, [x], [tensors["dy"]])
    for ours, exact in zip(own, truth, strict=True):
        assert torch.equal(ours.isnan(), exact.isnan())


def test_gradients_repeat_bit_for_bit():
    model = TrainingModel()
    x = model.input(32, 9001)
    for k, d in ((11, 1), (21, 10), (41, 25)):
        x = model.sum(x, layer(model, layer(model, x, 32, k, d, 0), 32, k, d, 0))
    inputs = inputs_for(model.finish(x), 7)
    dys = [torch.randn_like(inputs[0])]
    first, *others = (
        gradients_of(train(model, inputs), [*inputs, *trainable(model)], dys) for _ in range(20)
    )
    assert all(all(map(torch.equal, first, other)) for other in others)
