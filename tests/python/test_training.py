"""Autocast, checkpointing, optimisers, saved memory and convergence."""

import itertools

import pytest
import torch
from block_cases import TYPES, Case, Run, draw_inputs, fused, stock_stages, type_name
from block_models import assert_close, assert_identical, assert_same_step, make_pair, step
from torch import nn
from torch.utils.checkpoint import checkpoint

import atrous

pytestmark = pytest.mark.usefixtures("no_tf32")


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


@pytest.mark.parametrize("narrow", TYPES[1:], ids=type_name)
@pytest.mark.parametrize("norm", ["batch", None])
def test_autocast_gives_stock_types(device, norm, narrow):
    for x_type, residual in itertools.product(TYPES, ["x", None, *TYPES]):
        kind = "other" if residual in TYPES else residual
        case = Case(norm=norm, residual=kind, slopes=(0.5, 1.0, 0.9))
        inputs, results = draw_inputs(case, device), []
        for call in (fused, lambda *arguments: stock_stages(*arguments)[-1]):
            run = Run(case, *inputs, device, torch.float32)
            for name, dtype in (("x", x_type), ("residual", residual)):
                if name in run.leaves:
                    run.leaves[name] = run.leaves[name].detach().to(dtype).requires_grad_()
            with torch.autocast(device.type, narrow):
                y = call(*run.arguments())
            results.append(run.results(y, inputs[0]["dy"]))
        for name, expected in results[1].items():
            where = f"{name}, with x in {x_type} and residual {residual}"
            assert results[0][name].dtype == expected.dtype, where
            assert relative_error(results[0][name], expected) < 0.04, where


@pytest.mark.parametrize("dtype", TYPES[1:], ids=type_name)
def test_autocast_keeps_parameters_and_buffers_in_float32(target, dtype):
    block, stock = make_pair(target, 32)
    x = torch.randn(4, 32, 200, device=target).to(dtype)
    actual, expected = (step(m, x, torch.autocast(target.type, dtype)(m)) for m in (block, stock))
    for name, value in expected.items():
        assert actual[name].dtype == value.dtype, name
        assert relative_error(actual[name], value) < 0.03, name


def test_grad_scaler_skips_overflow_and_then_trains(device):
    block = make_pair(device)[0]
    optimizer = torch.optim.SGD(block.parameters(), 0.1)
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**40, backoff_factor=2.0**-32)
    x, weights = torch.randn(4, 8, 50, device=device).half(), [block.conv.weight.clone()]
    for _ in range(2):
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.float16):
            loss = block(x).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        weights.append(block.conv.weight.clone())
    assert torch.equal(weights[1], weights[0])
    assert 0 < (weights[2] - weights[1]).abs().max() < 1


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing(device, reentrant):
    x = torch.randn(3, 8, 21, device=device)
    actual, expected = (
        step(
            model,
            x,
            lambda x, m=model: checkpoint(lambda t: m(t).sin(), x, use_reentrant=reentrant),
        )
        for model in make_pair(device)
    )
    assert_close(actual, expected)


@pytest.mark.parametrize("training", [True, False])
def test_inference_mode(device, training):
    block, stock = (model.train(training) for model in make_pair(device, eps=0.0123))
    x = torch.randn(3, 8, 21, device=device)
    with torch.inference_mode():
        assert_close(block(x), stock(x))
    assert_same_step(block, stock, x)


def test_new_weights_are_used(target):
    block, stock = make_pair(target)
    x = torch.randn(3, 8, 21, device=target)
    step(block, x)
    torch.optim.Adam(block.parameters(), 0.1, fused=True).step()
    stock.load_state_dict(block.state_dict())
    assert_same_step(block, stock, x)
    for model in (block, stock):
        model.conv.weight.data.mul_(-2)
    assert_same_step(block, stock, x)


@pytest.mark.parametrize(("post_slope", "activations"), [(1.0, 1), (0.0, 2)])
def test_saves_x_and_only_for_post_y(device, post_slope, activations):
    case = Case(length=500, slopes=(0.0, 0.2, post_slope), residual="other")
    run, saved = Run(case, *draw_inputs(case, device), device, case.dtype), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = fused(*run.arguments())
    large = [t.data_ptr() for t in saved if t.numel() > run.leaves["weight"].numel()]
    assert large == [run.leaves["x"].data_ptr(), y.data_ptr()][:activations]


def test_input_changed_before_backward_is_noticed():
    x = torch.randn(3, 8, 21)
    y = make_pair("cpu")[0](x)
    x.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_output_may_be_changed_in_place(device):
    x = torch.randn(3, 8, 21, device=device)
    actual, expected = (step(m, x, lambda x, m=m: m(x).mul_(2)) for m in make_pair(device))
    assert_close(actual, expected)


def test_converges_as_stock(target):
    pairs = [make_pair(target, 8, 3, dilation) for dilation in (1, 2, 4)]
    batches = torch.randn(25, 4, 8, 40, device=target)
    outcomes = []
    for layers in zip(*pairs, strict=True):
        model, losses = nn.Sequential(*layers), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.8)
        for x in batches:
            optimizer.zero_grad()
            loss = (model(x) - x - x.roll(1, 2).relu()).square().mean()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        outcomes.append({"losses": torch.stack(losses), **model.state_dict()})
    assert atrous.last_backend().startswith(target.type)
    assert_close(*outcomes, 2e-3)
    assert outcomes[0]["losses"][-1] < outcomes[0]["losses"][0] / 2


def test_hooks_on_the_block_itself_leave_it_fused():
    block, outputs = make_pair("cpu")[0], []
    block.register_forward_hook(lambda _, __, y: outputs.append(y))
    assert_identical([block(torch.randn(3, 8, 21))], outputs)
    assert atrous.last_backend() == atrous.backends("cpu")[0]
