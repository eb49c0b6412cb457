"""Compares a fused model with its untouched twin."""

import copy
from collections import Counter

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import atrous

WIDTH = 6
STEPS = {
    "aten::convolution": "conv",
    "aten::batch_norm": "norm",
    "aten::relu": "act",
    "aten::relu_": "act",
    "aten::leaky_relu": "act",
    "aten::leaky_relu_": "act",
    "aten::add": "add",
    "aten::add_": "add",
    "aten::constant_pad_nd": "pad",
}


def conv(kernel_size=3, dilation=2, *, inputs=WIDTH, outputs=WIDTH, **options):
    options.setdefault("padding", dilation * (kernel_size - 1) // 2)
    return nn.Conv1d(inputs, outputs, kernel_size, dilation=dilation, **options)


def norm(channels=WIDTH, **options):
    """A BatchNorm1d whose state is far from the defaults."""
    layer = nn.BatchNorm1d(channels, **options)
    with torch.no_grad():
        for tensor in (layer.weight, layer.bias, layer.running_mean):
            if tensor is not None:
                tensor.normal_()
        if layer.running_var is not None:
            layer.running_var.uniform_(0.5, 2)
    return layer


def signal(length=31, channels=WIDTH, batch=2):
    return torch.randn(batch, channels, length)


def build(forward, **attributes):
    """A module of a new class, with the given forward and attributes."""
    module = type("Custom", (nn.Module,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def twins(make):
    """A stock and a fused model with the same weights. `make` is a model or builds one."""
    if isinstance(make, nn.Module):
        return make, atrous.fuse(copy.deepcopy(make))
    models = []
    for _ in range(2):
        torch.manual_seed(1)
        models.append(make())
    return models[0], atrous.fuse(models[1])


def stock_steps(model, *args, **kwargs):
    """How many steps of each kind stock PyTorch runs in one call."""
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    with torch.no_grad(), torch.autograd.profiler.profile() as profile:
        model(*args, **kwargs)
    for buffer, before in buffers:
        buffer.copy_(before)
    events = profile.function_events
    return dict(Counter(STEPS[event.name] for event in events if event.name in STEPS))


def observe(model, args, kwargs, gradients):
    """All that a caller can see of one call: results, changed inputs, state and gradients."""
    torch.manual_seed(2)
    model.zero_grad()
    leaves = tree_map_only(torch.Tensor, lambda t: t.clone().requires_grad_(gradients), args)
    inputs = tree_map_only(torch.Tensor, torch.clone, leaves)
    with torch.set_grad_enabled(gradients):
        result = model(*inputs, **kwargs)
    seen = {"result": result, "inputs": inputs, "state": list(model.state_dict().values())}
    if gradients:
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        sum(output.sin().sum() for output in outputs).backward()
        tensors = [*tree_leaves(leaves), *model.parameters()]
        seen["gradients"] = [t.grad for t in tensors if isinstance(t, torch.Tensor)]
    return seen


def assert_same(stock, fused, *args, gradients=True, **kwargs):
    for with_gradients in (False, True) if gradients else (False,):
        expected = observe(stock, args, kwargs, with_gradients)
        actual = observe(fused, args, kwargs, with_gradients)
        torch.testing.assert_close(actual, expected, rtol=2e-4, atol=2e-4)


def assert_same_in_both_modes(stock, fused, *args, **kwargs):
    for training in (True, False):
        assert_same(stock.train(training), fused.train(training), *args, **kwargs)
