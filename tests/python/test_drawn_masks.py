"""Dropout masks that a network's kernels draw as they go."""

import pytest
import torch
from block_cases import TYPES
from test_network_training import prepare
from torch.testing import assert_close
from training_cases import TrainingModel, train

from atrous._training import Mask
from atrous._training.dropout import Draw


def dropping(channels, masks, crop=0):
    model = TrainingModel()
    y = model.input(channels, masks[0].length)
    for mask in masks:
        y = model.dropout(y, mask)
    return model.finish(model.crop(y, crop, 0))


@pytest.mark.memcheck
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize(("length", "crop", "deals_eight"), [(1304, 0, 0), (301, 3, 1), (5, 0, 0)])
def test_a_drawn_mask_is_the_written_one(
    target, monkeypatch, length, crop, deals_eight, create_graph
):
    draw, mask = Draw(-77, 2**33, 50, deals_eight, 2**31), Mask(length, 0.5)
    model = dropping(4, [mask], crop)
    (x,), _ = prepare(model, target)
    shape_only = x.new_zeros((), dtype=torch.bool).expand(x.shape)
    monkeypatch.setattr(Mask, "draw", lambda *_: (shape_only, draw))
    (y,) = train(model, [x, mask])
    kept = draw.written(x)
    assert 0.3 < kept.float().mean() < 0.7
    truth = (x * kept * 2)[:, :, crop:]
    found, wanted = (torch.autograd.grad(t.sum(), x, create_graph=create_graph) for t in (y, truth))
    assert_close((y, found), (truth, wanted), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("length", [5000, 50_001, 70_000, 311_111])
def test_large_masks_are_stocks(gpu_target, dtype, length):
    masks = [Mask(length, p) for p in (0.1, 0.5)]
    model = dropping(8, masks)
    (x,), _ = prepare(model, gpu_target, 3, dtype)
    assert (masks[0].draw(x, 8)[1] is not None) == (length > 5000)
    for seed in (5, 2**64 - 3):
        results = []
        for run in lambda: train(model, [x, *masks]), lambda: model.stock([x]):
            torch.manual_seed(seed)
            results.append((run()[0] != 0, torch.rand(3, device=gpu_target)))
        assert_close(*results, rtol=0, atol=0)


@pytest.mark.gpu
def test_each_replay_of_a_graph_draws_a_new_mask():
    like, graph = torch.empty(8, 1, 1, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        mask, _ = Mask(10_000, 0.5).draw(like, 8)
    graph.replay()
    first = mask.clone()
    graph.replay()
    assert not torch.equal(first, mask)
