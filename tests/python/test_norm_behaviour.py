"""The norm's modes and buffers behave as BatchNorm1d's."""

import pytest
import torch
from block_cases import TYPES, scramble, type_name
from block_models import assert_close, assert_identical, assert_same_step, buffers_of, make_pair
from torch import nn

import atrous

pytestmark = pytest.mark.usefixtures("no_tf32")


def test_running_variance_is_unbiased_and_updated_under_no_grad(target):
    norm = nn.BatchNorm1d(1, device=target)
    x = torch.tensor([[[1.0, 2.0, 3.0, 4.0]]], device=target)
    with torch.no_grad():
        y = atrous.conv_block(x, torch.ones(1, 1, 1, device=target), norm=norm)
    assert_close(y, (x - 2.5) / 1.25**0.5)
    assert norm.running_mean.item() == pytest.approx(0.25)
    assert norm.running_var.item() == pytest.approx(1.06667, abs=1e-5)
    assert norm.num_batches_tracked.item() == 1


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"momentum": None},
        {"momentum": 0.7, "eps": 0.3},
        {"track_running_stats": False},
        {"affine": False},
        {"bias": False},
    ],
    ids=str,
)
def test_constructor_options(target, options, training):
    block, stock = (model.train(training) for model in make_pair(target, **options))
    for shift in range(3):
        assert_same_step(block, stock, torch.randn(3, 8, 21, device=target) + shift)


@pytest.mark.parametrize("training", [True, False])
def test_tracking_switched_off_after_construction(target, training):
    block, stock = (model.train(training) for model in make_pair(target))
    block.norm.track_running_stats = stock.norm.track_running_stats = False
    before = buffers_of(block)
    assert_same_step(block, stock, torch.randn(3, 8, 21, device=target))
    assert_identical(buffers_of(block), before)


def test_frozen_norm_in_a_training_parent(target):
    block, stock = make_pair(target)
    block.norm.eval()
    stock.norm.eval()
    assert_same_step(block, stock, torch.randn(3, 8, 21, device=target))
    assert block.norm.num_batches_tracked.item() == 0


def test_backward_uses_the_statistics_of_its_own_forward(target):
    block, stock = (model.eval() for model in make_pair(target))
    x = torch.randn(3, 8, 21, device=target, requires_grad=True)
    y = block(x)
    block.train()(x + 3)
    assert_close(*(torch.autograd.grad(output.sum(), x) for output in (y, stock(x))))


@pytest.mark.parametrize("training", [True, False])
def test_empty_batch(target, training):
    block = make_pair(target)[0].train(training)
    before = buffers_of(block)
    x = torch.empty(0, 8, 21, device=target, requires_grad=True)
    y = block(x)
    y.sum().backward()
    assert y.shape == x.grad.shape == x.shape
    for parameter in block.parameters():
        assert_identical(parameter.grad, torch.zeros_like(parameter))
    before["norm.num_batches_tracked"] += training  # PyTorch counts the empty batch too.
    assert_identical(buffers_of(block), before)


def test_mean_far_from_zero(target):
    norm = nn.BatchNorm1d(8, momentum=1.0, device=target)
    x = torch.randn(4, 8, 3001, device=target) + 1e4
    y = atrous.conv_block(x, torch.eye(8, device=target)[:, :, None], norm=norm)
    assert_close(norm.running_var.double(), x.double().var((0, 2)), 1e-3)
    assert_close(y.double(), nn.BatchNorm1d(8, device=target).double()(x.double()), 1e-3)


@pytest.mark.parametrize("dtype", TYPES, ids=type_name)
def test_constant_channel(target, dtype):
    norm = scramble(nn.BatchNorm1d(2, momentum=1.0, device=target))
    x = torch.full((3, 2, 70), 7.25, device=target, dtype=dtype)
    y = atrous.conv_block(x, torch.eye(2, device=target, dtype=dtype)[:, :, None], norm=norm)
    assert_close(y, norm.bias[:, None].to(dtype).expand_as(y), 1e-2)
    assert_close(norm.running_var, torch.zeros(2, device=target), 1e-6)


def test_strided_buffers_are_updated(device):
    block, stock = make_pair(device)
    block.norm.running_var = block.norm.running_var.repeat_interleave(2)[::2]
    assert_same_step(block, stock, torch.randn(3, 8, 21, device=device))
