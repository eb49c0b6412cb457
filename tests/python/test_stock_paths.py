"""Cases that go to stock PyTorch give right results, and say where they ran."""

import warnings

import pytest
import torch
from block_cases import Case, Run, draw_inputs, stock_stages
from block_models import assert_close, assert_same_step, make_pair
from torch.autograd import forward_ad

import atrous
from atrous._backends import stock_reason

pytestmark = pytest.mark.usefixtures("no_tf32")


def conv_block(case, x, weight, bias, norm, residual):
    pre, mid, post = case.slopes
    options = {"pre_slope": pre, "mid_slope": mid, "post_slope": post, "residual": residual}
    return atrous.conv_block(
        x, weight, bias, dilation=case.dilation, padding=case.pads, norm=norm, **options
    )


def test_float64(device):
    x = torch.randn(3, 8, 21, device=device, dtype=torch.float64)
    assert_same_step(*make_pair(device, kernel_size=4, dilation=3, dtype=torch.float64), x)
    assert atrous.last_backend() == "pytorch"
    assert "float64" in stock_reason(x)
    assert stock_reason(x.float()) is None


def test_device_without_kernels():
    x = torch.empty(3, 8, 21, device="meta")
    assert atrous.DilatedResidualBlock(8, device="meta")(x).shape == x.shape
    assert atrous.last_backend() == "pytorch"
    assert "meta" in stock_reason(x)


@pytest.mark.parametrize(
    "case",
    [
        Case(length=20),
        Case(length=20, norm="running", affine=False, bias=False, slopes=(0.1, 1.0, 0.0)),
        Case(length=20, norm="running", residual="other", slopes=(0.0, 0.3, 0.2), padding=(4, 0)),
        Case(length=20, norm=None, residual=None, out_channels=3),
    ],
    ids=lambda case: f"{case.norm}-{case.residual}",
)
def test_gradient_penalty(device, case):
    inputs, results = draw_inputs(case, device), []
    for call in (conv_block, lambda *arguments: stock_stages(*arguments)[-1]):
        run = Run(case, *inputs, device, case.dtype)
        leaves = list(run.leaves.values())
        first = torch.autograd.grad(call(*run.arguments()).sin().mean(), leaves, create_graph=True)
        penalty = sum(gradient.square().sum() for gradient in first)
        results.append(
            (first, torch.autograd.grad(penalty, leaves), run.norm and run.norm.state_dict())
        )
    assert_close(*results)


def test_double_backward_with_shared_weights():
    x, results = torch.randn(3, 8, 21), []
    for model in make_pair("cpu"):
        weight = model.conv.weight
        (first,) = torch.autograd.grad(model(model(x)).sin().mean(), weight, create_graph=True)
        results.append((first, torch.autograd.grad(first.square().sum(), weight)))
    assert_close(*results)


def dual_tangent(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent


TRANSFORMS = {
    "grad": lambda model, x: torch.func.grad(lambda t: model(t).sin().sum())(x),
    "vmap": lambda model, x: torch.func.vmap(model)(torch.stack([x, 2 * x])),
    "jvp": lambda model, x: torch.func.jvp(model, (x,), (x.cos(),)),
    "jacrev": lambda model, x: torch.func.jacrev(model)(x),
    "dual tensors": dual_tangent,
    "batched gradients": lambda model, x: torch.autograd.functional.jacobian(
        model, x, vectorize=True
    ),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms(device, transform):
    x = torch.randn(2, 4, 7, device=device)
    assert_close(*(TRANSFORMS[transform](model.eval(), x) for model in make_pair(device, 4)))
    assert atrous.last_backend() == "pytorch"


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no jit.trace")
def test_jit_trace_records_stock_operations():
    block, stock = (model.eval() for model in make_pair("cpu"))
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        traced = torch.jit.trace(block, torch.randn(3, 8, 21))
    assert "atrous::" not in str(traced.graph)
    assert_same_step(block, stock, torch.randn(2, 8, 30), traced)


def test_functional_call_stays_fused():
    block, stock = (model.eval() for model in make_pair("cpu"))
    x, other = torch.randn(3, 8, 21), make_pair("cpu")[0].state_dict()
    assert_close(*(torch.func.functional_call(model, other, x) for model in (block, stock)))
    assert atrous.last_backend() == atrous.backends("cpu")[0]
