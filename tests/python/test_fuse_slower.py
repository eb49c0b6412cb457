"""Steps that a network could take, but leaves to PyTorch because it is faster."""

import pytest
import torch
from fuse_checks import assert_same_in_both_modes, build, conv, norm, signal
from fuse_oracle import Twins
from test_fuse_patterns import SPELLINGS
from test_fuse_steps import SIDES, around
from torch import nn
from torch.utils.checkpoint import checkpoint
from towers import convnext_stack

import atrous
from atrous._fuse import slower

pytestmark = pytest.mark.usefixtures("no_tf32")


def count_as_large(monkeypatch, is_large):
    if is_large:
        monkeypatch.setattr("atrous._fuse.slower.most_hidden_work", lambda *_: 1)


def test_pytorch_adds_a_transposed_operand():
    twins = Twins(around(lambda m, x, side: (x.tanh() + side).tanh()))
    args = signal(9), SIDES["transposed"]()
    twins.check(*args)
    assert twins.calls(*args) == (2, ["add"])
    assert "PyTorch is faster" in twins.report()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_wide_strided_layer_is_left_where_pytorch_is_faster(dtype):
    twins = Twins(nn.Conv1d(512, 8, 3, 2).to("cuda", dtype))
    twins.check(signal(9, 512).to("cuda", dtype))
    assert ("PyTorch is faster" in twins.report()) == (dtype is torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel_size", [3, 4])
@pytest.mark.parametrize("is_large", [False, True])
def test_one_wide_tap_a_phase_is_left_to_pytorch_in_training(kernel_size, is_large, monkeypatch):
    count_as_large(monkeypatch, is_large)
    layers = nn.Conv1d(4, 512, 3), nn.GELU(), nn.Conv1d(512, 512, kernel_size, 2)
    twins = Twins(nn.Sequential(*layers).cuda())
    x = torch.randn(2, 4, 30, device="cuda")
    for trains in (True, False):
        with torch.set_grad_enabled(trains):
            torch.testing.assert_close(twins.fused(x), twins.stock(x))
        is_left = trains and is_large and kernel_size == 3
        assert ("PyTorch is faster" in twins.report()) == is_left


@pytest.mark.gpu
@pytest.mark.parametrize("is_large", [False, True])
def test_a_large_linear_layer_is_left_on_a_large_input(is_large, monkeypatch):
    count_as_large(monkeypatch, is_large)
    twins, x = Twins(convnext_stack(4, 600, 2).cuda().half()), signal(20, 4).cuda().half()
    twins.check(x)
    assert ("linear" in twins.calls(x)[1]) == is_large
    assert ("PyTorch is faster for a large one" in twins.report()) == is_large


@pytest.mark.gpu
@pytest.mark.parametrize("is_large", [False, True])
def test_layers_among_exact_linear_ones_are_left_on_a_small_input(is_large, monkeypatch):
    count_as_large(monkeypatch, is_large)
    twins, x = Twins(convnext_stack(4, 8, 2).cuda()), signal(20, 4).cuda()
    twins.check(x)
    networks, others = twins.calls(x)
    assert (networks, others.count("linear")) == (2 * is_large, 4)
    assert ("on a small input" in twins.report()) != is_large
    assert "PyTorch is faster in float32 without TF32" in twins.report()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("channels", "kernel_sizes", "batch", "is_left"),
    [
        (128, [1, 1], 1, False),
        (256, [1, 1], 32, True),
        (256, [3, 3], 32, False),
        (256, [3, 3], 31, True),
        (256, [3, 1], 32, False),
        (256, [1], 127, False),
        (256, [1], 128, True),
        (256, [3], 128, False),
        (1024, [3], 1, True),
    ],
)
def test_wide_layers_are_left_while_tf32_is_off(
    channels, kernel_sizes, batch, is_left, monkeypatch
):
    layers = (conv(size, inputs=channels, outputs=channels) for size in kernel_sizes)
    twins, x = Twins(nn.Sequential(*layers).cuda()), signal(256, channels, batch).cuda()
    for allows_tf32 in (False, True, False):
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allows_tf32)
        if not allows_tf32:
            twins.check(x)
        is_stock = is_left and not allows_tf32
        assert ("conv1d" in twins.calls(x)[1]) == is_stock
        assert ("or allow TF32" in twins.report()) == is_stock
        assert f"Latest call: {0 if is_stock else 100}.0%" in twins.report()


@pytest.mark.gpu
@pytest.mark.parametrize("channels", [256, 512])
def test_short_rows_without_tf32_train_in_pytorch_from_512_channels(channels):
    first, second = (conv(inputs=channels, outputs=channels) for _ in range(2))
    twins = Twins(nn.Sequential(first, nn.GELU(), second).cuda())
    x = signal(20, channels).cuda()
    torch.testing.assert_close(twins.fused(x), twins.stock(x))
    assert ("or allow TF32" in twins.report()) == (channels == 512)


@pytest.mark.parametrize("name", sorted(SPELLINGS.keys() - {"check_the_input"}))  # Not captured.
def test_a_block_that_is_left_runs_as_written(name, monkeypatch):
    def leave_the_layers(stretch, setting, divide):
        return divide(dict.fromkeys(stretch.layers, slower.EXACT_LAYER))

    monkeypatch.setattr("atrous._fuse.networks.plan_for", leave_the_layers)
    layers = {"norm": norm(), "conv": conv(), "valid": conv(padding=0), "wide": conv(padding=4)}
    before = conv(), nn.Tanh(), conv(), nn.Tanh()
    twins = Twins(nn.Sequential(*before, build(SPELLINGS[name], **layers), nn.Tanh(), conv()))
    assert_same_in_both_modes(twins.stock, twins.fused, signal())
    assert "Latest call: 0.0%" in twins.report()
    assert "or allow TF32" in twins.report()
    assert atrous.last_backend() == "pytorch"


@pytest.mark.gpu
def test_a_checkpoint_repeats_a_wide_block_after_the_tf32_switch_moves(monkeypatch):
    twins = Twins(nn.Sequential(nn.ReLU(), conv(inputs=1024, outputs=256)).cuda())
    x, gradients = signal(20, 1024).cuda().requires_grad_(), []
    for model in (twins.stock, twins.fused):
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
        y = checkpoint(model, x, use_reentrant=False)
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
        gradients += torch.autograd.grad(y.square().sum(), x)
    torch.testing.assert_close(*gradients, rtol=0.01, atol=0.01)


@pytest.mark.parametrize("between", [nn.Identity(), nn.Tanh()])
def test_two_bare_convolutions_train_as_blocks_on_a_gpu(device, between):
    model = atrous.fuse(nn.Sequential(conv(), between, conv()).to(device))
    is_network = type(model(signal().to(device)).grad_fn).__name__ == "_NetworkBackward"
    assert is_network == (device.type == "cpu" or isinstance(between, nn.Tanh))


@pytest.mark.parametrize(
    ("channels", "kernel_sizes", "dtype", "is_left"),
    [
        (32, [3], torch.float32, True),
        (32, [4], torch.float32, False),
        (16, [3], torch.float32, False),
        (32, [5, 5], torch.float32, False),
        (32, [5, 5], torch.bfloat16, True),
        (32, [5, 3], torch.bfloat16, False),
    ],
)
def test_uneven_strides_are_left_on_the_cpu(channels, kernel_sizes, dtype, is_left, monkeypatch):
    monkeypatch.setattr(slower, "HAS_BF16", True)
    layers = ((nn.Conv1d(channels, channels, size, 2), nn.GELU()) for size in kernel_sizes)
    twins = Twins(nn.Sequential(*sum(layers, ())).to(dtype))
    twins.check(signal(40, channels).to(dtype))
    assert ("doesn't divide the kernel size" in twins.report()) == is_left
    assert f"Latest call: {0 if is_left else 100}.0%" in twins.report()


@pytest.mark.parametrize(
    ("has_amx", "channels", "shape", "layers", "reason"),
    [
        (True, 64, (1, 20), 2, "with AMX"),
        (True, 32, (1, 20), 2, None),
        (False, 64, (1, 20), 2, None),
        (False, 8, (16, 16), 1, "short rows"),
        (False, 8, (16, 17), 1, None),
    ],
)
def test_bfloat16_is_left_where_pytorch_is_faster(
    has_amx, channels, shape, layers, reason, monkeypatch
):
    monkeypatch.setattr("atrous._fuse.slower.HAS_AMX", has_amx)
    model = nn.Sequential(*(conv(inputs=channels, outputs=channels) for _ in range(layers)))
    twins = Twins(model.bfloat16())
    twins.check(torch.randn(shape[0], channels, shape[1]).bfloat16())
    assert (reason or "Latest call: 100.0%") in twins.report()
    assert ("Latest call: 0.0%" in twins.report()) == bool(reason)
