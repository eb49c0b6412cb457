"""Whole graphs in one call, against float64 PyTorch."""

import math
import pickle

import pytest
import torch
from block_cases import TYPES, place
from network_cases import Model, check, flags_for, profile_model, random_model, splice_model

from atrous import _native, _network
from atrous._layer import Layer


def small_splice(length=700):
    return splice_model(length, groups=((5, 1), (3, 4)), flank=100)


@pytest.mark.parametrize("first_seed", range(0, 60, 15))
def test_random_graphs_match_float64(target, first_seed):
    for seed in range(first_seed, first_seed + 15):
        dtype = [torch.float32, torch.float32, *TYPES][seed % 5]
        model = random_model(seed).to(target, dtype)
        check(model, model.draw_inputs(1 + seed % 3), tf32=seed % 5 > 0)


@pytest.mark.memcheck
@pytest.mark.parametrize("build", [small_splice, lambda: profile_model(1201)])
def test_real_shapes_match_float64(target, build):
    model = build().to(target)
    check(model, model.draw_inputs(2))


@pytest.mark.parametrize("special", [math.nan, math.inf])
def test_special_values_reach_the_positions_that_they_do_in_stock(target, special):
    model = small_splice().to(target)
    (x,) = model.draw_inputs(3)
    x[1, 2, 90] = x[1, 0, 401] = special
    (y,) = check(model, [x])
    assert y[1].isnan().any()
    assert y[1].isfinite().any()


def test_a_result_depends_on_neither_the_run_nor_the_place_in_the_batch(target):
    model = small_splice().to(target)
    (x,) = model.draw_inputs(5)
    (y,) = model.run([x])
    assert torch.equal(model.run([x])[0], y)
    assert torch.equal(model.run([x.roll(2, 0)])[0], y.roll(2, 0))


def test_parameters_are_read_on_every_call(target):
    model = small_splice().to(target)
    inputs = model.draw_inputs(1)
    (before,) = model.run(inputs)
    for parameter in model.parameters:
        parameter.data.mul_(0.9)
    assert not torch.allclose(check(model, inputs)[0], before)


def test_strides_and_alignment_do_not_matter(target):
    model = small_splice().to(target)
    (x,) = model.draw_inputs(2)
    check(model, [place(x, target, x.dtype, offset=1, crop=3)])
    check(model, [x[:1].expand(2, -1, -1)])
    for weights in model.weights:
        weights["weight"] = weights["weight"].mT.contiguous().mT
    check(model, [x.mT.contiguous().mT])


def test_any_tensor_can_be_an_output_and_none_is_shared(target):
    model = Model()
    x = model.input(3, 40)
    y = model.layer(x, 3, k=3)
    model.finish(x, y, y, model.crop(y, 5, 1), model.crop(x, 0, 39), model.sum(y, y)).to(target)
    inputs = model.draw_inputs(2)
    pointers = {tensor.data_ptr() for tensor in check(model, inputs) + inputs}
    assert len(pointers) == 7


def test_an_empty_batch_gives_empty_outputs(target):
    model = small_splice().to(target)
    assert model.run(model.draw_inputs(0))[0].shape == (0, 3, 500)


def test_autocast_takes_float32_parameters(target):
    model = small_splice().to(target, torch.bfloat16)
    inputs = model.draw_inputs(2)
    (expected,) = model.run(inputs)
    wide = [parameter.float() for parameter in model.parameters]
    (y,) = model.network.run(inputs, wide, flags_for(inputs[0]) | _native.AUTOCAST)
    torch.testing.assert_close(y, expected, atol=0.05, rtol=0.02)


def test_stages_hold_each_needed_layer_once(target):
    model = Model()
    x = model.input(8, 500)
    model.layer(x, 8)
    model.finish(model.layer(model.sum(x, model.layer(x, 8, k=3)), 2)).to(target)
    stages = model.stages(model.draw_inputs(2))
    assert [layer for stage in stages for layer in stage.layers] == [1, 2]


def test_inputs_that_do_not_fit_give_none(device):
    model = Model()
    total = model.sum(model.input(2, 9), model.input(2, 9))
    model.finish(model.crop(model.layer(total, 2, k=3, pads=(0, 0)), 1, 1)).to(device)
    a, b = model.draw_inputs(2)
    short = [(a[..., :length], b[..., :length]) for length in (0, 2, 4)]
    for inputs in [*short, (a, b[..., 1:]), (a, b[:1]), (a, b[:, :1]), (a[0], b), (a, b.half())]:
        assert model.run(inputs) is None
        assert model.stages(inputs) is None
    check(model, [a[..., :5], b[..., :5]])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda p: p[:-1], "takes 6 parameters, but got 5"),
        (lambda p: [p[0][:, :, :2], *p[1:]], r"weight has shape \(4, 2, 2\), but must"),
        (lambda p: [p[0], p[1].half(), *p[2:]], "bias has type float16, but x has type float32"),
        (lambda p: [*p[:5], p[5].double()], "running_var has type Double"),
    ],
)
def test_bad_parameters_are_refused(device, spoil, message):
    model = Model()
    model.finish(model.layer(model.input(2, 9), 4, k=3, norm=True)).to(device)
    with pytest.raises(RuntimeError, match=message):
        model.network.run(model.draw_inputs(1), spoil(model.parameters), 0)


@pytest.mark.parametrize(
    ("layer", "x", "message"),
    [
        (Layer(), 1, "node 1: tensor 1 does not exist yet"),
        (Layer(dilation=0), 0, "node 1: dilation must be at least 1"),
        (Layer(pad_left=2**70), 0, "too large"),
    ],
)
def test_bad_graphs_are_refused(layer, x, message):
    graph = _network.Graph()
    graph.input(2)
    network = graph.finish([graph.layer(layer, (2, 2, 1), x, bias=False)])
    with pytest.raises(RuntimeError, match=message):
        network.run([torch.ones(1, 2, 5)], [torch.ones(2, 2, 1)], 0)


def test_a_network_can_be_pickled():
    model = small_splice()
    model.network = pickle.loads(pickle.dumps(model.network))
    check(model, model.draw_inputs(1))


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_new_data_and_weights():
    model = small_splice().to("cuda")
    inputs = model.draw_inputs(2)
    model.run(inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        (y,) = model.run(inputs)
    for tensor in inputs + model.parameters:
        tensor.mul_(0.9)
    graph.replay()
    assert torch.equal(y, check(model, inputs)[0])
