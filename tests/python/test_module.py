"""DilatedResidualBlock as a drop-in, and the control of back ends."""

import copy
import io
import warnings

import pytest
import torch
from block_models import StockBlock, assert_close, assert_identical, assert_same_step, make_pair
from torch import nn
from torch.nn.utils import parametrizations, prune

import atrous
from atrous import _backends


def test_same_seed_gives_the_unfused_state_dict():
    torch.manual_seed(3)
    block = atrous.DilatedResidualBlock(8, 5, 3)
    torch.manual_seed(3)
    stock = StockBlock(nn.BatchNorm1d(8), nn.Conv1d(8, 8, 5, dilation=3, padding=6))
    assert list(block.state_dict()) == list(stock.state_dict())
    assert_identical(block.state_dict(), stock.state_dict())
    assert_same_step(block, stock, torch.randn(2, 8, 30))


def test_survives_copying_and_pickling():
    block, x = make_pair("cpu")[0].eval(), torch.randn(2, 8, 30)
    file = io.BytesIO()
    torch.save(block, file)
    file.seek(0)
    for duplicate in (copy.deepcopy(block), torch.load(file, weights_only=False)):
        assert_identical(duplicate(x), block(x))
        assert atrous.last_backend() == atrous.backends("cpu")[0]


class DoubledNorm(nn.BatchNorm1d):
    def forward(self, x):
        return 2 * super().forward(x)


CHANGES = {
    "forward hook": lambda m: m.conv.register_forward_hook(lambda _, __, y: 2 * y),
    "pre-hook": lambda m: m.norm.register_forward_pre_hook(lambda _, x: x[0].sin()),
    "backward hook": lambda m: m.conv.register_full_backward_hook(lambda _, g, __: (2 * g[0],)),
    "instance forward": lambda m: setattr(m.norm, "forward", torch.sin),
    "another norm": lambda m: setattr(m, "norm", nn.GroupNorm(2, 8)),
    "norm subclass": lambda m: setattr(m, "norm", DoubledNorm(8)),
    "groups": lambda m: setattr(m, "conv", nn.Conv1d(8, 8, 3, padding="same", groups=2)),
    "padding mode": lambda m: setattr(m.conv, "padding_mode", "circular"),
    "weight norm": lambda m: parametrizations.weight_norm(m.conv),
    "pruning": lambda m: prune.l1_unstructured(m.conv, "weight", 0.5),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_children_are_called(change):
    block, stock = make_pair("cpu")
    for model in (block, stock):
        torch.manual_seed(1)
        CHANGES[change](model)
    assert_same_step(block, stock, torch.randn(2, 8, 30))
    assert atrous.last_backend() == "pytorch"


@pytest.mark.parametrize("scope", ["child", "global"])
def test_fuses_again_when_the_hook_is_removed(scope):
    block, x, called = make_pair("cpu")[0], torch.randn(2, 8, 30), []
    register = nn.modules.module.register_module_forward_hook
    if scope == "child":
        register = block.conv.register_forward_hook
    with register(lambda module, *_: called.append(module)):
        block(x)
    assert block.conv in called
    block(x)
    assert atrous.last_backend() == atrous.backends("cpu")[0]


def test_functional_calls_a_norm_that_it_cannot_read():
    x, weight, norm = torch.randn(2, 8, 30), torch.randn(8, 8, 1), DoubledNorm(8)
    y = atrous.conv_block(x, weight, norm=norm, residual=x)
    assert norm.num_batches_tracked.item() == 1
    assert_close(y, x + torch.conv1d(norm(x), weight))


def test_parameters_held_as_plain_attributes():
    block, stock = (model.eval() for model in make_pair("cpu"))
    for child in (block.norm, block.conv):
        weight = child.weight.detach()
        del child.weight
        child.weight = weight
    x = torch.randn(2, 8, 30)
    assert_close(block(x), stock(x))


def test_default_back_end_is_the_fastest(device):
    make_pair(device)[0](torch.randn(2, 8, 30, device=device))
    assert atrous.last_backend() == atrous.backends(device)[0]
    assert atrous.backends("cpu")[-1] == "cpu_portable"
    assert atrous.backends("meta") == []


def test_backward_uses_the_back_end_of_its_forward(device):
    block, x = make_pair(device)[0], torch.randn(2, 8, 30, device=device)
    for name in atrous.backends(device):
        with atrous.use_backend(name):
            y = block(x)
        with atrous.use_backend("pytorch"):
            block(x)
            assert atrous.last_backend() == "pytorch"
            y.sum().backward()
        assert atrous.last_backend() == name


def test_forcing_ends_with_its_block_even_on_an_error():
    block = make_pair("cpu")[0]
    with pytest.raises(KeyError), atrous.use_backend("pytorch"):
        raise KeyError
    block(torch.randn(2, 8, 30))
    assert atrous.last_backend() == atrous.backends("cpu")[0]


@pytest.mark.parametrize(
    ("name", "limit", "message"),
    [
        ("cudnn", None, "'cudnn' is not available.*cpu_portable"),
        ("cpu_portable", 1024, "for CUDA back ends"),
        ("cpu_portable", -1, "must be 1 to"),
    ],
)
def test_bad_requests_for_a_back_end(name, limit, message):
    with (
        pytest.raises(ValueError, match=message),
        atrous.use_backend(name, shared_memory_limit=limit),
    ):
        pass


@pytest.mark.gpu
def test_back_end_of_another_device_is_refused():
    block = make_pair("cuda")[0]
    with atrous.use_backend("cpu_portable"), pytest.raises(RuntimeError, match="cannot run"):
        block(torch.randn(2, 8, 30, device="cuda"))


def test_an_old_gpu_warns_once(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla T4")
    monkeypatch.setattr(_backends, "_old_gpus", set())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert _backends._is_old_gpu(99)
        assert _backends._is_old_gpu(99)
    assert len(caught) == 1
    assert "Tesla T4" in str(caught[0].message)
