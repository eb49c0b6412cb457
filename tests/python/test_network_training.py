"""A network's backward pass as one autograd node, against stock PyTorch's."""

import copy
import math
import random

import pytest
import torch
from block_cases import TYPES
from network_cases import profile_model, splice_model, vocoder_model
from network_steps import ACTIVATIONS
from torch import nn
from torch.testing import assert_close
from training_cases import (
    TrainingModel,
    check_gradients,
    gradients_of,
    random_case,
    train,
    trainable,
)

import atrous
from atrous import _network
from atrous._native import AUTOCAST
from atrous._norm import read_norm
from atrous._training import Mask, Trainer, WeightNorm, normalized_weights, trainer


def prepare(model, device, batch=2, dtype=torch.float32):
    """The inputs, and all that has a gradient."""
    inputs = model.to(device, dtype).draw_inputs(batch)
    return inputs, [leaf.requires_grad_() for leaf in (*inputs, *trainable(model))]


def tower(units=3, length=40):
    model = TrainingModel()
    x = model.convolve(model.input(4, length), 8, 1)
    for _ in range(units):
        x = model.sum(x, model.unit(model.unit(x, 8, 3), 8, 5, 2))
    return model.finish(model.activate(x, "tanh"))


def relative_error(values, truths):
    values, truths = (torch.cat([t.flatten().double() for t in ts]) for ts in (values, truths))
    return ((values - truths).norm() / truths.norm()).item()


def test_random_graphs_match_float64(target):

    decided = 0
    for seed in range(100):
        model, inputs = random_case(seed, target, [torch.float32, *TYPES][seed % 4])
        decided += check_gradients(model, inputs, tf32=seed % 4 > 0)
    assert decided > 60


def test_random_graphs_in_pieces(device, monkeypatch):
    monkeypatch.setattr(trainer, "_PIECE_BYTES", 1)
    assert sum(check_gradients(*random_case(seed, device), tf32=False) for seed in range(50)) > 40


def test_gradients_that_are_differentiated_again(device):
    cases = (random_case(seed, device) for seed in range(50, 100))
    assert sum(check_gradients(*case, tf32=False, create_graph=True) for case in cases) > 40


@pytest.mark.memcheck
@pytest.mark.parametrize("length", [1023, 2305])
def test_rows_of_several_segments(target, length):
    model = TrainingModel()
    x = model.activate(model.input(34, length), "snake", 1e-9)
    x = model.normalize(model.convolve(x, 34, 5, d=300, pads=(700, 500), form=2), _network.GROUP, 2)
    x = model.product(model.normalize(x, _network.POSITION), model.input(34, 1))
    x = model.product(model.activate(model.batch_norm(x), "gelu"), model.input(1, length))
    model.finish(model.softmax(model.pad(x, 300, 9, "reflect")))
    assert check_gradients(model, prepare(model, target)[0], tf32=False)


@pytest.mark.memcheck
@pytest.mark.parametrize("form", [_network.DENSE, _network.TRANSPOSED])
@pytest.mark.parametrize("trained", [("weight", "bias"), ("weight",), ("bias",)], ids="+".join)
@pytest.mark.parametrize(
    ("inputs", "outputs", "k", "stride"), [(70, 75, 31, 2), (1, 300, 3, 2), (270, 5, 16, 8)]
)
def test_gradients_of_many_strided_weights(target, form, trained, inputs, outputs, k, stride):
    """They take several blocks to sum and to reorder, and fill none of the last ones."""
    model = TrainingModel()
    model.finish(model.convolve(model.input(inputs, 90), outputs, k, stride, form=form))
    signals = model.to(target).draw_inputs(2)
    for name in trained:
        model.weights[0][name].requires_grad_()
    assert check_gradients(model, signals, tf32=False)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    "build", [lambda: splice_model(400, ((11, 4),), 99), lambda: profile_model(1200), tower]
)
def test_rectified_networks_are_as_close_as_stock(device, build, dtype):
    model = build()
    inputs, leaves = prepare(model, device, dtype=dtype)
    runs = train(model, inputs), model.stock(inputs), model.stock(inputs, torch.float64)
    dys = [torch.randn_like(runs[0][0])]
    own, stock, truth = (gradients_of(outputs, leaves, dys) for outputs in runs)
    # Rounding flips the activations that are near zero.
    floor = 0.05 if device.type == "cuda" or dtype != torch.float32 else 1e-3
    assert relative_error(own, truth) < 2 * relative_error(stock, truth) + floor


def test_gradients_repeat_bit_for_bit(target):
    for seed in range(20):
        model, inputs = random_case(seed, target)
        leaves = [leaf for leaf in (*inputs, *trainable(model)) if leaf.requires_grad]
        outputs, again = train(model, inputs), train(model, inputs)
        if outputs is not None:
            dys = [torch.randn_like(y) for y in outputs]
            runs = [
                gradients_of(ys, leaves, dys, retain_graph=True) for ys in (outputs, outputs, again)
            ]
            assert_close(runs[1:], runs[:1] * 2, rtol=0, atol=0)


def test_a_relu_masks_a_gradient_that_is_not_finite(target):
    model = TrainingModel()
    x = model.input(3, 300)
    model.finish(model.activate(model.layer(x, 3, 1, slopes=(1, 0, 1), residual=x), "leaky_relu"))
    inputs, _ = prepare(model, target)
    (y,) = train(model, inputs)
    assert torch.autograd.grad(y, inputs, torch.where(y > 0, 1, math.nan))[0].isfinite().all()


@pytest.mark.parametrize("joins_layer", [False, True])
@pytest.mark.parametrize("options", [{}, {"momentum": None}, {"track_running_stats": False}])
def test_running_statistics(target, joins_layer, options):
    model = TrainingModel()
    y = model.batch_norm(model.input(5, 50), gamma=False, beta=False)
    model.finish(model.crop(model.convolve(y, 5, 3) if joins_layer else y, 20, 9)).to(target)
    norm = nn.BatchNorm1d(5, affine=False, device=target, **options)
    stock, runner = copy.deepcopy(norm), Trainer(model.network)
    for step in range(3):
        (x,) = model.draw_inputs(2)
        stock(x + step)
        with torch.set_grad_enabled(step > 0):
            runner.run([x + step], model.parameters, [read_norm(norm)], atrous._backends.forced)
    assert_close(norm.state_dict(), stock.state_dict())


@pytest.mark.parametrize("piece_bytes", [1, 1 << 20])
def test_a_misfit_changes_no_buffer(monkeypatch, piece_bytes):
    monkeypatch.setattr(trainer, "_PIECE_BYTES", piece_bytes)
    model = TrainingModel()
    model.finish(model.convolve(model.unit(model.input(4, 20), 4, 3), 4, 9))
    norm, runner = nn.BatchNorm1d(4), Trainer(model.network)
    for shape in [(2, 4, 8), (0, 4, 20), (2, 3, 20)]:
        assert runner.run([torch.randn(shape)], model.parameters, [read_norm(norm)], 0) is None
    assert norm.num_batches_tracked == 0


def test_a_gradient_penalty_matches_and_then_goes_to_the_blocks(device, no_tf32):
    model = tower()
    inputs, leaves = prepare(model, device)
    runner, results = Trainer(model.network), []
    for (y,) in train(model, inputs, runner), model.stock(inputs):
        (dx,) = torch.autograd.grad(y.square().sum(), inputs, create_graph=True)
        results.append(torch.autograd.grad(dx.square().sum(), leaves))
    assert relative_error(*results) < 1e-4
    assert train(model, inputs, runner) is None


def test_batched_gradients():
    model = tower(1)
    inputs, _ = prepare(model, "cpu")
    (y,), (stock,) = train(model, inputs), model.stock(inputs)
    dys = torch.randn(3, *y.shape)
    assert_close(*(torch.autograd.grad(t, inputs, dys, is_grads_batched=True) for t in (y, stock)))


def test_compiled_autograd():
    model = tower(1)
    inputs, leaves = prepare(model, "cpu")
    torch.compiler.reset()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
        train(model, inputs)[0].sum().backward()
    stock = torch.autograd.grad(model.stock(inputs)[0].sum(), leaves)
    assert relative_error([leaf.grad for leaf in leaves], stock) < 1e-5


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_tensors_may_change_where_stock_lets_them(name):
    model = TrainingModel()
    x = model.convolve(model.activate(model.input(4, 30), name, 0.2), 4, 3)
    x = model.activate(x, name, 0.2)
    model.finish(x, model.convolve(model.activate(x, "leaky_relu"), 4, 3))
    (leaf,), leaves = prepare(model, "cpu")
    for changed in range(3):
        results = []
        for run in model.stock, lambda inputs: train(model, inputs):
            x = leaf * 1
            tensors = [x, *run([x])]
            tensors[changed].mul_(2)
            try:
                results.append(torch.autograd.grad(sum(t.sum() for t in tensors), leaves))
            except RuntimeError:
                results.append(None)
        stock, own = results
        if stock is not None:
            assert_close(own, stock, rtol=1e-4, atol=1e-4)


def test_a_changed_weight_is_refused_unless_autocast_copied_it(device):
    model = vocoder_model(50, 8)
    inputs, leaves = prepare(model, device)
    (y,) = train(model, inputs)
    narrow = [inputs[0].bfloat16()]
    casts = [train(model, narrow, flags=AUTOCAST) for _ in range(2)]
    before = gradients_of(casts[0], leaves, [torch.ones_like(y)], retain_graph=True)
    assert relative_error(before, torch.autograd.grad(y.sum(), leaves, retain_graph=True)) < 0.05
    with torch.no_grad():
        for weight in model.parameters:
            weight.mul_(2 if weight.dim() == 3 else 1)
    assert_close(gradients_of(casts[1], leaves, [torch.ones_like(y)]), before, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.memcheck
@pytest.mark.parametrize("seed", range(12))
def test_dropout_draws_stocks_masks(target, no_tf32, seed):
    draw, model, masks = random.Random(seed), TrainingModel(), []
    x = y = model.convolve(model.input(5, 301), 5, 3, pads=(2, 0))
    for _ in range(4):
        y = model.convolve(y, 5, 3, pads=(1, 1))
        y = model.activate(y, "leaky_relu", draw.choice([0, 0.1, 1]))
        masks.append(Mask(301, draw.choice([0.1, 0.5]), draw.random() < 0.3))
        y = model.dropout(y, masks[-1])
        y = model.sum(*draw.sample([x, y], 2)) if draw.random() < 0.6 else y
        y = model.activate(y, "leaky_relu", 0) if draw.random() < 0.5 else y
    model.finish(model.crop(y, 7 * seed, 0))
    (x,), leaves = prepare(model, target)
    results = []
    for run in lambda: train(model, [x, *masks]), lambda: model.stock([x]):
        torch.manual_seed(seed)
        (y,) = run()
        gradients = torch.autograd.grad(y, leaves, torch.randn_like(y), create_graph=seed == 0)
        results.append([y, *gradients])
    assert relative_error(*results) < 1e-5


def test_an_unused_output_leaves_its_weights_without_gradients():
    model = TrainingModel()
    trunk = model.convolve(model.input(4, 30), 4, 3)
    model.finish(model.convolve(trunk, 2, 3), model.convolve(trunk, 2, 3))
    inputs, leaves = prepare(model, "cpu")
    train(model, inputs)[0].sum().backward()
    assert [leaf.grad is None for leaf in leaves] == [False] * 5 + [True] * 2


def test_separate_branches_go_back_separately():
    model = TrainingModel()
    x = model.input(4, 30)
    model.finish(*(model.convolve(model.convolve(x, 4, 3), 2, 3) for _ in range(2)))
    inputs, leaves = prepare(model, "cpu")
    for y in train(model, inputs):
        y.sum().backward()
    stock = torch.autograd.grad(sum(y.sum() for y in model.stock(inputs)), leaves)
    assert relative_error([leaf.grad for leaf in leaves], stock) < 1e-5


def test_only_the_gradients_that_a_pass_asks_for_are_computed():
    model = tower(1)
    inputs, leaves = prepare(model, "cpu")
    (y,), counts = train(model, inputs), []
    y.grad_fn.register_hook(lambda found, _: counts.append(sum(t is not None for t in found)))
    for asked in leaves[:1], leaves[2:4], leaves:
        torch.autograd.grad(y.sum(), asked, retain_graph=True)
    assert counts == [1, 2, len(leaves)]


@pytest.mark.parametrize("dtype", TYPES)
def test_weight_norm(target, dtype):
    shapes = [(3, 5, 7), (1, 1, 1), (2, 600, 3)] * 23
    pairs = [WeightNorm(torch.randn(shape[0], 1, 1), torch.randn(shape) + 3) for shape in shapes]
    pairs = [WeightNorm(*(t.to(target, dtype).requires_grad_() for t in pair)) for pair in pairs]
    leaves = [leaf for pair in pairs for leaf in pair]
    exact = [g.double() * v.double() / v.double().norm(2, (1, 2), True) for g, v in pairs]
    dys = [torch.randn_like(v) for _, v in pairs]
    truths = [*exact, *gradients_of(exact, leaves, dys)]
    for create_graph in False, True:
        weights = normalized_weights(pairs)
        found = [*weights, *gradients_of(weights, leaves, dys, create_graph=create_graph)]
        assert relative_error(found, truths) < 2 * torch.finfo(dtype).eps
