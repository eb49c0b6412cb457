"""Padding, taps, special values, strides and precision."""

import math

import pytest
import torch
from block_cases import TYPES, Case, Run, draw_inputs, fused, stock_stages, type_name
from block_models import assert_close, assert_identical, make_pair, step
from torch import nn
from torch.nn import functional

import atrous

each_type = pytest.mark.parametrize("dtype", TYPES, ids=type_name)


def row(values, device, dtype=torch.float32):
    return torch.tensor([[values]], device=device, dtype=dtype)


def test_padding_is_zero_after_the_activation(target):
    norm = nn.BatchNorm1d(1, device=target).eval()
    norm.bias.data.fill_(5)
    x, weight = row([0.0] * 4, target), row([1.0] * 3, target)
    y = atrous.conv_block(x, weight, padding="same", norm=norm, pre_slope=0)
    assert y.flatten().tolist() == [10, 15, 15, 10]


@pytest.mark.parametrize(
    ("padding", "expected"),
    [
        ("same", [21, 32, 3]),
        ("causal", [10, 21, 32]),
        ("valid", [21, 32]),
        (1, [10, 21, 32, 3]),
        ((2, 0), [0, 10, 21, 32]),
    ],
    ids=str,
)
def test_forms_of_padding_with_an_even_kernel(target, padding, expected):
    y = atrous.conv_block(row([1, 2, 3], target), row([1, 10], target), padding=padding)
    assert y.flatten().tolist() == expected


def test_length_below_the_dilation_uses_the_centre_tap(target):
    x, weight = row([1, 2, 3], target), row([100, 2, 1000], target)
    y = atrous.conv_block(x, weight, dilation=8, padding="same")
    assert y.flatten().tolist() == [2, 4, 6]


@each_type
@pytest.mark.parametrize(("channels", "kernel_size", "dilation"), [(32, 11, 7), (64, 4, 33)])
def test_impulse(target, channels, kernel_size, dilation, dtype):
    weight = torch.randint(1, 128, (channels, channels, kernel_size)).to(target, dtype)
    x = torch.zeros(2, channels, 700, device=target, dtype=dtype)
    x[1, 5, 300] = 1
    expected = torch.zeros_like(x)
    for tap in range(kernel_size):
        expected[1, :, 300 + (kernel_size - 1 - tap) * dilation] = weight[:, 5, tap]
    assert_identical(atrous.conv_block(x, weight, dilation=dilation, padding="causal"), expected)


@each_type
@pytest.mark.parametrize(("channels", "kernel_size"), [(5, 3), (32, 11), (32, 4), (64, 3)])
def test_nan_reaches_exactly_its_taps(target, channels, kernel_size, dtype):
    block = make_pair(target, channels, kernel_size, 6, dtype=dtype)[0].eval()
    x = torch.randn(3, channels, 300, device=target, dtype=dtype)
    x[1, 2, 127] = math.nan
    expected = torch.zeros_like(x, dtype=torch.bool)
    for tap in range(kernel_size):
        expected[1, :, 127 + (kernel_size - 1) * 3 - tap * 6] = True
    expected[1, 2, 127] = True
    assert torch.equal(block(x).isnan(), expected)


@each_type
@pytest.mark.parametrize("stage", ["pre_slope", "mid_slope", "post_slope"])
def test_relu_gradient_is_selected(target, stage, dtype):
    x = row([-1.0, 0.0, 2.0, -3.0], target, dtype).requires_grad_()
    y = atrous.conv_block(x, row([1.0], target, dtype), **{stage: 0})
    y.backward(row([math.nan, 5.0, 7.0, math.inf], target, dtype))
    assert x.grad.flatten().tolist() == [0, 0, 7, 0]


@pytest.mark.parametrize("stage", ["pre_slope", "mid_slope", "post_slope"])
def test_relu_keeps_nan_and_clears_negative_infinity(target, stage):
    y = atrous.conv_block(row([math.nan, -math.inf, 1.0], target), row([1.0], target), **{stage: 0})
    assert_identical(y, row([math.nan, 0.0, 1.0], target))


LAYOUTS = {
    "offset": lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
    "channels last": lambda t: t.transpose(1, 2).contiguous().transpose(1, 2),
    "batch inside": lambda t: t.transpose(0, 1).contiguous().transpose(0, 1),
    "cropped": lambda t: functional.pad(t, (3, 2), value=math.nan)[..., 3:-2],
    "every other position": lambda t: t.repeat_interleave(2, 2)[..., ::2],
    "every other channel": lambda t: t.repeat_interleave(2, 1)[:, ::2],
    "expanded batch": lambda t: t[:1].expand_as(t),
    "expanded channels": lambda t: t[:, :1].expand_as(t),
    "expanded scalar": lambda t: t[:1, :1, :1].expand_as(t),
}


@pytest.mark.parametrize("dtype", TYPES[:2], ids=type_name)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["x", "residual", "dy", "weight"])
def test_strided_is_as_contiguous(target, name, layout, dtype):
    # Small integers make every sum exact, whatever order an alignment leads to.
    shapes = dict.fromkeys(("x", "residual", "dy"), (3, 32, 72)) | {"weight": (32, 32, 3)}
    tensors = {key: torch.randint(-1, 2, shape).to(target, dtype) for key, shape in shapes.items()}

    def run(tensor):
        given = tensors | {name: tensor}
        x, weight, residual = (
            given[key].detach().requires_grad_() for key in ("x", "weight", "residual")
        )
        y = atrous.conv_block(x, weight, dilation=4, padding="same", pre_slope=0, residual=residual)
        return y, *torch.autograd.grad(y, (x, weight, residual), given["dy"])

    strided = LAYOUTS[layout](tensors[name])
    assert_identical(run(strided), run(strided.clone(memory_format=torch.contiguous_format)))


@pytest.mark.usefixtures("no_tf32")
@pytest.mark.parametrize("layout", [name for name in LAYOUTS if "scalar" not in name])
def test_strided_input_to_batch_statistics(target, layout):
    block, stock = make_pair(target)
    x = LAYOUTS[layout](torch.randn(3, 8, 70, device=target))
    assert_close(step(block, x), step(stock, x.contiguous().clone()), 2e-4)


@pytest.mark.usefixtures("no_tf32")
def test_gradient_of_a_sum(target):
    block, stock = make_pair(target)
    x = torch.randn(3, 8, 21, device=target)
    for model in (block, stock):
        model(x).sum().backward()
    assert_close([p.grad for p in block.parameters()], [p.grad for p in stock.parameters()])


@each_type
def test_repeated_calls_give_identical_bits(target, dtype):
    shape, calls = ((5, 64, 3001), 100) if target.type == "cuda" else ((3, 8, 700), 20)
    block = make_pair(target, shape[1], track_running_stats=False, dtype=dtype)[0]
    x = torch.randn(shape, device=target, dtype=dtype)
    first = step(block, x)
    for _ in range(calls):
        again = step(block, x)
        assert [name for name in first if not torch.equal(first[name], again[name])] == []


def test_results_do_not_depend_on_the_thread_count():
    block = make_pair("cpu", 32, track_running_stats=False)[0]
    x, threads, results = torch.randn(1, 32, 9000), torch.get_num_threads(), []
    for count in (1, 3, threads):
        torch.set_num_threads(count)
        results.append(step(block, x))
    assert_identical(results[1:], results[:-1])


def test_tf32_rounds_operands_to_nearest(gpu_target):
    just_below_a_step = 1 + 2**-10 - 2**-13
    x, one = row([just_below_a_step], gpu_target), row([1.0], gpu_target)
    assert atrous.conv_block(x, one).item() == atrous.conv_block(one, x).item() == 1 + 2**-10


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["allow_tf32", "fp32_precision"])
def test_both_ways_to_switch_tf32_off(form):
    case = Case(channels=64, norm=None)
    tensors, _ = draw_inputs(case, "cuda")
    exact = stock_stages(*Run(case, tensors, None, "cuda", torch.float64).arguments())[-1]
    arguments = Run(case, tensors, None, "cuda", torch.float32).arguments()
    assert (fused(*arguments) - exact).abs().max() > 1e-4
    try:
        if form == "allow_tf32":
            torch.backends.cudnn.allow_tf32 = False
        else:
            torch.backends.cudnn.conv.fp32_precision = "ieee"
        assert (fused(*arguments) - exact).abs().max() < 5e-5
    finally:
        torch.backends.cudnn.allow_tf32 = True


def test_offsets_beyond_32_bits(gpu_target):
    length, tail = 2**25 + 8, 600
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB of free GPU memory")
    block, stock = (model.eval() for model in make_pair(gpu_target, 64, dtype=torch.float16))
    x = torch.zeros(1, 64, length, device=gpu_target, dtype=torch.float16)
    x[..., -tail:].normal_()
    short = x[..., -2 * tail :].double().requires_grad_()
    expected = stock.double()(short)
    y = block(x.requires_grad_())
    assert_close(y[..., -tail:].double(), expected[..., -tail:], 2e-2)

    expected.backward(short.detach())
    y.backward(x.detach())
    assert_close(x.grad[..., -tail:].double(), short.grad[..., -tail:], 2e-2)
    weight_error = (block.conv.weight.grad - stock.conv.weight.grad).abs().max()
    assert weight_error < 1e-2 * stock.conv.weight.grad.abs().max()
    del x, y
    torch.cuda.empty_cache()
