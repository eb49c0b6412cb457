"""Graphs with every kind of node, which run both as a network and in stock PyTorch."""

import math
import random

import torch
from network_cases import EPS, Model
from torch.nn import functional

from atrous import _network
from atrous._layer import Activation, Layer

# Numbered as Activation::Kind. Each takes x, the parameter and the weights.
ACTIVATIONS = {
    "leaky_relu": lambda x, slope, _: functional.leaky_relu(x, slope) if slope else x.relu(),
    "gelu": lambda x, *_: functional.gelu(x),
    "gelu_tanh": lambda x, *_: functional.gelu(x, approximate="tanh"),
    "silu": lambda x, *_: functional.silu(x),
    "elu": lambda x, alpha, _: functional.elu(x, alpha),
    "tanh": lambda x, *_: x.tanh(),
    "sigmoid": lambda x, *_: x.sigmoid(),
    "prelu": lambda x, _, own: functional.prelu(x, own["weight"]),
    "snake": lambda x, eps, own: x + (own["weight"] * x).sin() ** 2 / (own["beta"] + eps),
}


def activation(name, parameter=0.0):
    return Activation(list(ACTIVATIONS).index(name), parameter)


class StepModel(Model):
    def _unary(self, y, x, function, weights=None, channels=None, length=None):
        index = len(self.weights)
        if weights is not None:
            self.weights.append(weights)

        def step(tensors, all_weights):
            return function(tensors[x], None if weights is None else all_weights[index])

        return self._note(y, step, channels or self.channels[x], length or self.lengths[x])

    def _binary(self, y, a, b, function):
        shape = (max(sizes[a], sizes[b]) for sizes in (self.channels, self.lengths))
        return self._note(y, lambda t, _: function(t[a], t[b]), *shape)

    def sum(self, a, b):
        return self._binary(self.graph.sum(a, b), a, b, torch.add)

    def product(self, a, b):
        return self._binary(self.graph.product(a, b), a, b, torch.mul)

    def part(self, x, first, count):
        y = self.graph.channels(x, first, count)
        return self._unary(y, x, lambda t, _: t[:, first : first + count], channels=count)

    def pad(self, x, left, right, mode="constant"):
        y, length = self.graph.pad(x, left, right, mode), self.lengths[x] + left + right
        return self._unary(y, x, lambda t, _: functional.pad(t, (left, right), mode), length=length)

    def scale(self, x, factor, offset=0.0):
        return self._unary(self.graph.scale(x, factor, offset), x, lambda t, _: t * factor + offset)

    def softmax(self, x, log=False):
        function = torch.log_softmax if log else torch.softmax
        return self._unary(self.graph.softmax(x, log), x, lambda t, _: function(t, 1))

    def activate(self, x, name, parameter=0.0, shared=False):
        count, weights = 1 if shared else self.channels[x], None
        if name == "prelu":
            weights = {"weight": torch.randn(count)}
        elif name == "snake":
            weights = {"weight": torch.randn(1, count, 1), "beta": torch.rand(1, count, 1) + 0.7}
        y = self.graph.activate(x, activation(name, parameter), shared)
        return self._unary(y, x, lambda t, own: ACTIVATIONS[name](t, parameter, own), weights)

    def normalize(self, x, statistics, groups=1, gamma=True, beta=True):
        width, weights = self.channels[x], {}
        if gamma:
            weights["gamma"] = (torch.rand(width) + 0.4) * torch.randn(width).sign()
        if beta:
            weights["beta"] = torch.rand(width) - 0.5
        if statistics == _network.RUNNING:
            weights |= {"mean": torch.rand(width) * 2 - 1, "var": torch.rand(width) * 2 + 1}

        def norm(t, own):
            affine = own.get("gamma", t.new_ones(width)), own.get("beta", t.new_zeros(width))
            if statistics == _network.RUNNING:
                return functional.batch_norm(t, own["mean"], own["var"], *affine, eps=EPS)
            if statistics == _network.GROUP:
                return torch.group_norm(t.contiguous(), groups, *affine, EPS)
            if statistics == _network.POSITION:
                return functional.layer_norm(t.mT, (width,), *affine, EPS).mT
            return t * affine[0][:, None] + affine[1][:, None]

        y = self.graph.normalize(x, statistics, _network.Norm(EPS, gamma, beta), groups)
        return self._unary(y, x, norm, weights)

    def convolve(self, x, channels, k, stride=1, d=1, pads=(0, 0), form=_network.DENSE, bias=True):
        width, length = self.channels[x], self.lengths[x]
        shape = [(channels, width, k), (width, channels, k), (width, 1, k)][form]
        weights = {"weight": torch.randn(shape) / math.sqrt(math.prod(shape) / channels)}
        if bias:
            weights["bias"] = torch.randn(channels) / 2
        if form == _network.TRANSPOSED:
            length = (length - 1) * stride + k - sum(pads)
        else:
            length = (length + sum(pads) - (k - 1) * d - 1) // stride + 1

        def convolution(t, own):
            # PyTorch's 16-bit convolutions on the CPU go wrong on some strided shapes.
            wide = torch.float64 if t.is_cpu and t.dtype.itemsize == 2 else t.dtype
            arguments = own["weight"].to(wide), own["bias"].to(wide) if bias else None, stride
            if form == _network.TRANSPOSED:
                full = functional.conv_transpose1d(t.to(wide), *arguments)
                return full[..., pads[0] : pads[0] + length].to(t.dtype)
            groups = width if form == _network.DEPTHWISE else 1
            padded = functional.pad(t, pads).to(wide)
            return functional.conv1d(padded, *arguments, 0, d, groups).to(t.dtype)

        y = self.graph.layer(Layer(d, *pads), shape, x, bias=bias, stride=stride, form=form)
        return self._unary(y, x, convolution, weights, channels, length)

    def same_length(self, x, channels=None, k=3, d=1, bias=True):
        pads = (k // 2 * d,) * 2
        return self.convolve(x, channels or self.channels[x], k, d=d, pads=pads, bias=bias)


class StepDrawer:
    """Adds random nodes. Most read the latest tensor, so that there is much to fold and fuse."""

    def __init__(self, seed):
        self.draw, self.model = random.Random(seed), StepModel()
        torch.manual_seed(seed)
        self.widths = self.draw.choice([(1, 4), (3, 8), (16, 32), (6, 70)])

    def finish(self):
        draw, model = self.draw, self.model
        last = model.input(draw.choice(self.widths), draw.randint(1, draw.choice([9, 90, 900])))
        kinds = [self.convolution] * 4 + [self.activation, self.binary] * 3 + [self.norm] * 2
        kinds += [self.pad, self.pad, self.crop, self.part, self.gate, self.scale, self.softmax]
        for _ in range(draw.randint(1, 9)):
            x = last if draw.random() < 0.85 else draw.randrange(len(model.steps))
            last = draw.choice(kinds)(x)
        others = [draw.randrange(len(model.steps)) for _ in range(draw.choice([0, 0, 0, 1]))]
        return model.finish(last, *others)

    def convolution(self, x):
        draw, length = self.draw, self.model.lengths[x]
        form = draw.choice([_network.DENSE] * 3 + [_network.TRANSPOSED, _network.DEPTHWISE])
        k, stride, d = (
            draw.choice(c) for c in ([1, 2, 3, 4, 7, 16], [1, 1, 2, 3, 8], [1, 1, 2, 6])
        )
        if form == _network.TRANSPOSED:
            stride, d = min(stride, k, 1 + 2000 // length), 1
            most = min(2 * k, (length - 1) * stride + k - 1)
            left = draw.randint(0, most)
            pads = left, draw.randint(0, most - left)
        else:
            span = (k - 1) * d
            pads = draw.choice([(0, 0), (span // 2,) * 2, (draw.randint(0, 9), draw.randint(0, 9))])
            pads = pads if length + sum(pads) > span else (span, 0)
        channels = draw.choice(self.widths)
        channels = self.model.channels[x] if form == _network.DEPTHWISE else channels
        return self.model.convolve(x, channels, k, stride, d, pads, form, draw.random() < 0.7)

    def activation(self, x):
        name = self.draw.choice([*ACTIVATIONS, *["leaky_relu"] * 5])
        return self.model.activate(x, name, self.draw.choice([0, 0.2]), self.draw.random() < 0.3)

    def binary(self, x):
        draw, model = self.draw, self.model
        shape = [
            draw.choice([1, size, size, size]) for size in (model.channels[x], model.lengths[x])
        ]
        other = draw.randrange(len(model.steps))
        channels, length = model.channels[other] - shape[0], model.lengths[other] - shape[1]
        if min(channels, length) < 0:
            other = model.input(*shape)
        else:
            left = draw.randint(0, length)
            other = model.crop(other, left, length - left)
            other = model.part(other, draw.randint(0, channels), shape[0])
        return draw.choice([model.sum, model.sum, model.product])(*draw.sample([x, other], 2))

    def norm(self, x):
        draw, width = self.draw, self.model.channels[x]
        kinds = [_network.NO_STATISTICS, _network.RUNNING, _network.RUNNING]
        # The variance of a few values magnifies their errors without bound.
        kinds += [_network.GROUP] * (self.model.lengths[x] > 8) + [_network.POSITION] * (width > 8)
        groups = draw.choice([n for n in (1, 2, 3, width) if width % n == 0])
        affine = draw.random() < 0.8, draw.random() < 0.8
        return self.model.normalize(x, draw.choice(kinds), groups, *affine)

    def pad(self, x):
        mode = self.draw.choice(_network.PADDING_MODES)
        most = min(9, self.model.lengths[x] - 1) if mode in ("reflect", "circular") else 9
        y = self.model.pad(x, self.draw.randint(0, most), self.draw.randint(0, most), mode)
        return self.convolution(y) if self.draw.random() < 0.7 else y

    def crop(self, x):
        most = (self.model.lengths[x] - 1) // 2
        return self.model.crop(x, self.draw.randint(0, most), self.draw.randint(0, most))

    def part(self, x):
        first = self.draw.randrange(self.model.channels[x])
        return self.model.part(x, first, self.draw.randint(1, self.model.channels[x] - first))

    def gate(self, x):
        model, half = self.model, max(1, self.model.channels[x] // 2)
        first, second = model.part(x, 0, half), model.part(x, model.channels[x] - half, half)
        return model.product(model.activate(first, "tanh"), model.activate(second, "sigmoid"))

    def scale(self, x):
        return self.model.scale(x, self.draw.choice([-1.5, 1 / 3]), self.draw.choice([0, 0.5]))

    def softmax(self, x):
        return self.model.softmax(x, self.draw.random() < 0.5)


def random_step_model(seed):
    return StepDrawer(seed).finish()
