"""Graphs that run both as a network and in stock PyTorch, and a judge of the network's error."""

import math
import random

import torch
from block_cases import activate, convolve, rounding_floor, tf32_allowed
from torch.nn import functional

from atrous import _backends, _native, _network
from atrous._layer import LEAKY_RELU, Activation, Layer

EPS = 1e-3


def flags_for(x):
    return _backends.forced | _native.tf32_flag(x)


class Model:
    """A graph with random parameters. `lengths` are those for the inputs that it was built with."""

    def __init__(self):
        self.graph = _network.Graph()
        self.steps, self.channels, self.lengths = [], [], []
        self.inputs, self.outputs, self.weights = [], [], []
        self.like = torch.empty(0)

    def _note(self, tensor, step, channels, length):
        self.steps.append(step)
        self.channels.append(channels)
        self.lengths.append(length)
        return tensor

    def input(self, channels, length):
        self.inputs.append(self.graph.input(channels))
        return self._note(self.inputs[-1], None, channels, length)

    def layer(self, x, channels, k=1, d=1, pads=None, slopes=(1, 1, 1), residual=None, **parts):
        span, width = (k - 1) * d, self.channels[x]
        pads = pads or (span // 2, span - span // 2)
        weights = {"weight": torch.randn(channels, width, k) / math.sqrt(width * k)}
        if parts.get("bias", True):
            weights["bias"] = torch.randn(channels) / 2
        norm = None
        if parts.get("norm"):
            norm = _network.Norm(EPS, parts.get("gamma", True), parts.get("beta", True))
            if norm.gamma:
                weights["gamma"] = (torch.rand(width) + 0.4) * torch.randn(width).sign()
            if norm.beta:
                weights["beta"] = torch.rand(width) - 0.5
            weights |= {"mean": torch.rand(width) * 2 - 1, "var": torch.rand(width) * 2 + 1}
        index = len(self.weights)
        self.weights.append(weights)

        def step(tensors, all_weights):
            own, value = all_weights[index], tensors[x]
            if norm is not None:
                affine = own.get("gamma"), own.get("beta")
                value = functional.batch_norm(value, own["mean"], own["var"], *affine, eps=EPS)
            value = functional.pad(activate(value, slopes[0]), pads)
            value = activate(convolve(value, own["weight"], own.get("bias"), d), slopes[1])
            return activate(value if residual is None else value + tensors[residual], slopes[2])

        layer = Layer(d, *pads, *(Activation(LEAKY_RELU, slope) for slope in slopes))
        y = self.graph.layer(layer, (channels, width, k), x, residual, "bias" in weights, norm)
        return self._note(y, step, channels, self.lengths[x] + sum(pads) - span)

    def sum(self, a, b):
        y = self.graph.sum(a, b)
        return self._note(y, lambda t, _: t[a] + t[b], self.channels[a], self.lengths[a])

    def crop(self, x, left, right):
        def step(tensors, _):
            return tensors[x][:, :, left : tensors[x].shape[2] - right]

        y = self.graph.crop(x, left, right)
        return self._note(y, step, self.channels[x], self.lengths[x] - left - right)

    def finish(self, *outputs):
        self.outputs = outputs
        self.network = self.graph.finish(outputs)
        return self

    def to(self, *where):
        self.like = self.like.to(*where)
        self.weights = [{name: t.to(*where) for name, t in own.items()} for own in self.weights]
        return self

    def draw_inputs(self, batch):
        shapes = [(batch, self.channels[x], self.lengths[x]) for x in self.inputs]
        return [torch.randn(shape).to(self.like) for shape in shapes]

    @property
    def parameters(self):
        return [tensor for own in self.weights for tensor in own.values()]

    def run(self, inputs):
        return self.network.run(inputs, self.parameters, flags_for(inputs[0]))

    def stages(self, inputs):
        return self.network.stages(inputs, flags_for(inputs[0]))

    def stock(self, inputs, dtype=None):
        dtype = dtype or inputs[0].dtype
        weights = [{name: t.to(dtype) for name, t in own.items()} for own in self.weights]
        remaining, tensors = iter(inputs), []
        for step in self.steps:
            tensors.append(next(remaining).to(dtype) if step is None else step(tensors, weights))
        return [tensors[y] for y in self.outputs]


def check(model, inputs, tf32=True, over=(0, 1, 2)):
    """The error is at most twice stock PyTorch's, plus a floor, and special values match float64's.

    Errors are judged against the largest value along the axes `over`.
    """
    x = inputs[0]
    floor = rounding_floor(x.dtype, tf32 and x.is_cuda)
    with tf32_allowed(tf32):
        results, stocks = model.run(inputs), model.stock(inputs)
    for y, stock, truth in zip(results, stocks, model.stock(inputs, torch.float64), strict=True):
        assert (y.shape, y.dtype, y.is_contiguous()) == (truth.shape, x.dtype, True)
        special = ~truth.isfinite()
        assert torch.equal(~y.isfinite(), special)
        torch.testing.assert_close(y[special].double(), truth[special], equal_nan=True)

        def largest(values):
            return values.abs().nan_to_num(0, 0).amax(over)

        # cuDNN may not use TF32 where it is allowed, so the floor covers every layer's rounding.
        depth = math.sqrt(max(1, len(model.weights) / 4))
        bound = 2 * largest(stock - truth) + depth * floor * largest(truth)
        excess = (largest(y - truth) / bound).nan_to_num(0, math.inf).max().item()
        assert excess <= 1, f"the error is {excess:.3g} times its bound"
    return results


def random_model(seed):
    """Layers of any padding, with residuals, sums and crops between any tensors that fit."""
    draw, model = random.Random(seed), Model()
    torch.manual_seed(seed)
    widths = draw.choice([(3, 8), (4, 32), (16, 32), (32, 32), (20, 64), (64, 64), (33, 70)])
    length = draw.randint(1, draw.choice([30, 700, 3000]))
    unit = draw.choice([1, 1, 2, 5, 16])
    for _ in range(draw.choice([1, 1, 2])):
        last = model.input(draw.choice(widths), length)

    def partner(channels, length):
        fitting = [
            tensor
            for tensor, shape in enumerate(zip(model.channels, model.lengths, strict=True))
            if shape[0] == channels and shape[1] >= length
        ]
        if not fitting:
            return None
        tensor = draw.choice(fitting[-draw.choice([1, 2, 3, 20]) :])
        spare = model.lengths[tensor] - length
        left = draw.choice([0, spare // 2, spare, draw.randint(0, spare)])
        return model.crop(tensor, left, spare - left) if spare else tensor

    for _ in range(draw.randint(1, 14)):
        x = last if draw.random() < 0.8 else draw.randrange(len(model.steps))
        kind, length = draw.random(), model.lengths[x]
        if kind < 0.1:
            left = draw.randint(0, (length - 1) // 2)
            last = model.crop(x, left, draw.randint(0, (length - 1) // 2))
        elif kind < 0.2:
            last = model.sum(x, partner(model.channels[x], length))
        else:
            k, d = draw.choice([1, 1, 2, 3, 3, 4, 7, 11, 21]), unit * draw.choice([1, 1, 1, 2, 3])
            span = (k - 1) * d
            odd = draw.randint(0, span + 5), draw.randint(0, span + 5)
            pads = draw.choice([(span // 2, span - span // 2)] * 3 + [(span, 0), (0, 0), odd])
            if length + sum(pads) <= span:
                pads = span, 0
            channels = draw.choice([*widths, model.channels[x], model.channels[x]])
            residual = partner(channels, length + sum(pads) - span) if draw.random() < 0.5 else None
            slopes = [draw.choice([1, 1, 1, 0, 0.1, 1.5]) for _ in range(3)]
            parts = {name: draw.random() < 0.7 for name in ("bias", "norm", "gamma", "beta")}
            last = model.layer(x, channels, k, d, pads, slopes, residual, **parts)
    others = [draw.randrange(len(model.steps)) for _ in range(draw.choice([0, 0, 1, 2]))]
    return model.finish(last, *others)


def splice_model(length, groups=((11, 1), (11, 4), (21, 10), (41, 25)), flank=5000):
    """SpliceAI's shape."""
    model = Model()
    trunk = model.layer(model.input(4, length), 32)
    side = model.layer(trunk, 32)
    for k, d in groups:
        for _ in range(4):
            options = {"k": k, "d": d, "slopes": (0.1, 1, 1), "norm": True}
            trunk = model.layer(model.layer(trunk, 32, **options), 32, residual=trunk, **options)
        side = model.sum(side, model.layer(trunk, 32))
    return model.finish(model.layer(model.crop(side, flank, flank), 3))


def profile_model(length=2114):
    """BPNet's shape."""
    model = Model()
    x = model.layer(model.input(4, length), 64, k=21, slopes=(1, 0, 1))
    for level in range(1, 9):
        x = model.layer(x, 64, k=3, d=2**level, slopes=(1, 0, 1), residual=x)
    return model.finish(model.crop(model.layer(x, 2, k=75), 557, 557))


def vocoder_model(length, channels=32, k=7, bias=True):
    """One of HiFi-GAN's residual blocks."""
    model = Model()
    x = model.input(channels, length)
    options = {"k": k, "slopes": (0.1, 1, 1), "bias": bias}
    for d in (1, 3, 5):
        x = model.layer(model.layer(x, channels, d=d, **options), channels, residual=x, **options)
    return model.finish(x)
