"""Steps that a network could take, but leaves to PyTorch because it is faster."""

import pytest
import torch
from fuse_checks import conv, signal
from fuse_oracle import Twins
from test_fuse_steps import SIDES, around
from torch import nn

import atrous

pytestmark = pytest.mark.usefixtures("no_tf32")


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
def test_one_wide_tap_a_phase_is_left_to_pytorch_in_training(kernel_size):
    layers = nn.Conv1d(4, 512, 3), nn.GELU(), nn.Conv1d(512, 512, kernel_size, 2)
    twins = Twins(nn.Sequential(*layers).cuda())
    x = torch.randn(2, 4, 30, device="cuda")
    for trains in (True, False):
        with torch.set_grad_enabled(trains):
            torch.testing.assert_close(twins.fused(x), twins.stock(x))
        assert ("PyTorch is faster" in twins.report()) == (trains and kernel_size == 3)


@pytest.mark.parametrize("between", [nn.Identity(), nn.Tanh()])
def test_two_bare_convolutions_train_as_blocks_on_a_gpu(device, between):
    model = atrous.fuse(nn.Sequential(conv(), between, conv()).to(device))
    is_network = type(model(signal().to(device)).grad_fn).__name__ == "_NetworkBackward"
    assert is_network == (device.type == "cpu" or isinstance(between, nn.Tanh))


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
