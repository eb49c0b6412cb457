"""Graphs that train both as a network and in stock PyTorch, and a judge of their gradients."""

import math

import torch
from block_cases import rounding_floor, tf32_allowed
from network_cases import EPS, flags_for
from network_steps import StepDrawer, StepModel
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from atrous import _network
from atrous._norm import NO_NORM
from atrous._training import Trainer

BUFFERS = ("mean", "var")


class TrainingModel(StepModel):
    def __init__(self):
        super().__init__()
        self.batch_norms = 0

    def batch_norm(self, x, gamma=True, beta=True):
        width, weights = self.channels[x], {}
        if gamma:
            weights["gamma"] = (torch.rand(width) + 0.4) * torch.randn(width).sign()
        if beta:
            weights["beta"] = torch.rand(width) - 0.5

        def norm(t, own):
            affine = own.get("gamma", t.new_ones(width)), own.get("beta", t.new_zeros(width))
            return functional.batch_norm(t, None, None, *affine, True, eps=EPS)

        self.batch_norms += 1
        y = self.graph.normalize(x, _network.BATCH, _network.Norm(EPS, gamma, beta))
        return self._unary(y, x, norm, weights)

    def dropout(self, x, mask):
        shape = self.channels[x], self.lengths[x]
        drawn = self._note(self.graph.input(shape[0]), lambda *_: None, *shape)
        y = self.graph.product(x, drawn)
        self._unary(y, x, lambda t, _: functional.dropout(t.clone(), mask.p, inplace=mask.in_place))
        return self._unary(self.graph.scale(y, 1 / (1 - mask.p)), y, lambda t, _: t)

    def unit(self, x, channels, k, d=1):
        """BatchNorm, a leaky ReLU and a convolution that keeps the length."""
        activated = self.activate(self.batch_norm(x), "leaky_relu", 0.1)
        return self.same_length(activated, channels, k, d)


class TrainingDrawer(StepDrawer):
    """Adds batch statistics, and layers with all their steps."""

    def __init__(self, seed):
        super().__init__(seed)
        self.model = TrainingModel()

    def norm(self, x):
        draw = self.draw
        if self.model.lengths[x] <= 8 or draw.random() < 0.5:
            y = super().norm(x)
        else:
            y = self.model.batch_norm(x, draw.random() < 0.8, draw.random() < 0.8)
        return self.convolution(self.activation(y)) if draw.random() < 0.5 else y

    def convolution(self, x):
        draw = self.draw
        if draw.random() < 0.7:
            return super().convolution(x)
        slopes = [draw.choice([1, 1, 0, 0.1]) for _ in range(3)]
        residual, norm = draw.choice([x, None]), draw.random() < 0.3
        return self.model.layer(x, self.model.channels[x], 3, 2, None, slopes, residual, norm=norm)


def trainable(model):
    return [t for own in model.weights for name, t in own.items() if name not in BUFFERS]


def train(model, inputs, trainer=None, flags=0):
    norms = [NO_NORM] * getattr(model, "batch_norms", 0)
    trainer = trainer or Trainer(model.network)
    return trainer.run(inputs, model.parameters, norms, flags | flags_for(inputs[0]))


def gradients_of(outputs, leaves, dys, **options):
    ends = [(y, dy.to(y.dtype)) for y, dy in zip(outputs, dys, strict=True) if y.requires_grad]
    if not ends:
        return [None] * len(leaves)
    ys, given = zip(*ends, strict=True)
    return torch.autograd.grad(ys, leaves, given, allow_unused=True, **options)


class KinkFinder(TorchFunctionMode):
    """How near an input comes to a ReLU's kink, where rounding would flip its gradient."""

    nearest = math.inf

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if "relu" in function.__name__ and (sizes := args[0][args[0] != 0].abs()).numel():
            self.nearest = min(self.nearest, (sizes.min() / sizes.mean()).item())
        return function(*args, **(kwargs or {}))


def check_gradients(model, inputs, tf32=True, trainer=None, **options):
    """The error is at most three times stock PyTorch's, plus a floor.

    Returns False if the network declines, or a kink leaves the gradients to chance.
    """
    x = inputs[0]
    floor = rounding_floor(x.dtype, tf32 and x.is_cuda) * math.sqrt(max(1, len(model.weights) / 2))
    leaves = [t for t in (*inputs, *trainable(model)) if t.requires_grad]
    with KinkFinder() as kinks:
        exact = model.stock(inputs, torch.float64)
    dys = [torch.randn_like(y).to(x.dtype) for y in exact]
    with tf32_allowed(tf32):
        outputs, stock = train(model, inputs, trainer), model.stock(inputs)
        if outputs is None:
            return False
        found = [*outputs, *gradients_of(outputs, leaves, dys, **options)]
        stocks = [*stock, *gradients_of(stock, leaves, dys)]
    truths = [*exact, *gradients_of(exact, leaves, dys)]
    assert [y.requires_grad for y in outputs] == [y.requires_grad for y in exact]
    assert [t is None for t in found] == [t is None for t in truths]
    is_decided = kinks.nearest > floor / 2
    triples = [
        triple for triple in zip(found, stocks, truths, strict=True) if triple[0] is not None
    ]
    # A gradient may cancel to nothing, as a bias's does before a norm.
    scale = max(t.abs().max().item() for t in (*dys, *truths) if t is not None)
    for index, (own, stock, truth) in enumerate(triples if is_decided else triples[: len(outputs)]):
        assert (own.shape, own.dtype) == (stock.shape, stock.dtype)
        error, stock_error = ((t.double() - truth).abs().max().item() for t in (own, stock))
        bound = 3 * stock_error + floor * max(truth.abs().max().item(), scale / 2)
        assert error <= bound, f"result {index}'s error is {error / bound:.3g} times its bound"
    return is_decided


def random_case(seed, device, dtype=torch.float32):
    """A model and its inputs, of which a random part needs gradients."""
    drawer = TrainingDrawer(seed)
    model = drawer.finish().to(device, dtype)
    inputs, share = model.draw_inputs(1 + seed % 3), drawer.draw.choice([1, 1, 0.5, 0.2])
    leaves = [*inputs, *trainable(model)]
    for leaf in leaves:
        leaf.requires_grad_(drawer.draw.random() < share)
    drawer.draw.choice(leaves).requires_grad_()
    return model, inputs
