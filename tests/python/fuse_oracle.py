"""Judges a fused model's inference by the stock model in float64."""

import copy
import warnings

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import atrous

# These only make views, or prepare a network's operands.
FREE = {
    *("slice", "alias", "transpose", "permute", "unsqueeze", "squeeze", "view", "reshape"),
    *("expand", "chunk", "split", "split_with_sizes", "select", "contiguous", "to", "mT", "empty"),
}


def unsettle(model):
    """Moves every norm's and activation's parameters far from their defaults."""
    with torch.no_grad():
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm1d | nn.GroupNorm | nn.LayerNorm | nn.PReLU):
                for parameter in layer.parameters():
                    parameter.normal_()
            if isinstance(layer, nn.BatchNorm1d):
                layer.running_mean.normal_()
                layer.running_var.uniform_(0.5, 2)
    return model


def widen(tensor):
    return tensor.double() if tensor.is_floating_point() else tensor


def tensors_in(result):
    return [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]


def layout(tensor):
    """The stride of an axis of one item means nothing."""
    strides = [
        stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1
    ]
    return tensor.shape, tensor.dtype, strides, tensor.storage_offset()


def aliasing(tensors):
    memory = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    return [memory.index(address) for address in memory]


class Twins:
    """A model in eval mode: stock, fused, and stock in float64."""

    def __init__(self, model):
        self.stock = model.eval()
        self.exact = copy.deepcopy(model).double()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That it fuses nothing.
            self.fused = atrous.fuse(copy.deepcopy(model))
        self.fused.__dict__["_call_impl"].programs.warns_if_idle = False

    def check(self, *args):
        """Compares values, types, strides and aliasing, of the results and of the arguments."""
        seen = []
        for model, change in ((self.stock, None), (self.fused, None), (self.exact, widen)):
            inputs = tree_map_only(torch.Tensor, torch.clone, args)
            inputs = tree_map_only(torch.Tensor, change, inputs) if change else inputs
            with torch.no_grad():
                seen.append(tensors_in((model(*inputs), inputs)))
        stock, ours, _ = seen
        assert list(map(layout, ours)) == list(map(layout, stock))
        assert aliasing(ours) == aliasing(stock)
        for theirs, actual, exact in zip(*seen, strict=True):
            if exact.numel() and exact.is_floating_point():
                rounding = 16 * max(torch.finfo(actual.dtype).eps, 2**-23) * exact.abs().max()
                assert (actual - exact).abs().max() <= 2 * (theirs - exact).abs().max() + rounding

    def calls(self, *args):
        """How many networks a call runs, and the other operators that compute something."""
        with torch.no_grad(), torch.autograd.profiler.profile() as profile:
            self.fused(*args)
        names = [e.name.partition("::")[2] for e in profile.function_events if not e.cpu_parent]
        others = [name for name in names if name and name not in (*FREE, "_run_network")]
        return names.count("_run_network"), others

    def report(self):
        return atrous.explain(self.fused)
