"""Capture gives Python's own answer, or it stops."""

import collections
import enum
import functools
import itertools
import math
import operator

import numpy as np
import pytest
import random_forwards
import torch
from fuse_checks import assert_same, build, conv, signal, stock_steps, twins
from fuse_models import Unit
from torch import nn
from torch.nn import functional as F

import atrous

Pair = collections.namedtuple("Pair", "first second")
Colour = enum.Enum("Colour", "RED BLUE")
Side = enum.Enum("Side", {"LEFT": "left", "RIGHT": "right"}, type=str)
Level = enum.IntEnum("Level", "LOW HIGH")


class Config:
    """Reads its attributes through a method, as a Hugging Face config does."""

    slope = 0.1

    def __getattribute__(self, name):
        return super().__getattribute__("slope" if name == "alias" else name)

    def __len__(self):
        return 0


def arguments(a, /, b, c=3, *rest, d, e=5, **others):
    return a + 2 * b + 3 * c + len(rest) + 4 * d + 5 * e + len(others)


def loops(m):
    total, index = 0, 0
    while True:
        index += 1
        if index % 2:
            continue
        if index > 6:
            break
        total += index
    for first, *others in [m.items, (4, 5, 6)]:
        total += first * len(others)
    else:
        total = -total
    return total


def closures():
    count = 0

    def count_up(by=1, *, times=1):
        nonlocal count
        count += by * times
        yield count
        yield -1

    return [*count_up(), *count_up(2, times=3), count]


def containers(m, x):
    shape, table = [-1], {"a": 1, **m.table}
    shape += x.shape[1:]
    shape[:1] = [7, 8]
    table.update(c=shape.pop())
    table["d"], shape[0] = shape[0], table.pop("a")
    return [*shape, *table.values(), len(m.items)]


# Each is captured.
EXACT = {
    "conditional None": lambda m, x: x is (x if m.training else None),
    "identity of layers": lambda m, x: [m.alias is m.conv, m.conv is m.unit, m.items is m.others],
    "bound methods": lambda m, x: [m.method == m.unit.forward, m.method.__name__ == "forward"],
    "types": lambda m, x: [type(m.unit) is Unit, x.__class__.__name__ == "Tensor"],
    "instances": lambda m, x: [isinstance(v, (int, nn.Conv1d)) for v in (m.conv, x, x.size(0))],
    "device": lambda m, x: [x.device.index is None, x.device.type == "cpu", x.is_cuda],
    "dtype": lambda m, x: [x.dtype is torch.float32, x.dtype.is_floating_point],
    "hasattr": lambda m, x: [hasattr(x.size(0), "__len__"), hasattr(m, "conv"), hasattr(m, "no")],
    "NumPy on shapes": lambda m, x: [np.prod(x.shape[1:]), np.array(x.shape).sum()],
    "arithmetic on shapes": lambda m, x: [math.ceil(x.size(2) / 4), min(x.shape), -x.shape[0] % 3],
    "shapes as sequences": lambda m, x: [*reversed(x.shape), x.shape.numel(), 6 in x.shape],
    "config": lambda m, x: [m.config.alias, bool(m.config), getattr(m.config, "no", 4)],
    "records": lambda m, x: [m.pair.second, m.colour is Colour.RED, m.colour == Colour.BLUE],
    "enums of strings": lambda m, x: [m.side == "left", m.side in ("up", Side.RIGHT), m.side.value],
    "enums of integers": lambda m, x: [m.level == 2, m.level != Level.LOW, m.level.name],
    "arguments": lambda m, x: [arguments(1, 2, d=3), arguments(*range(5), d=1, **m.extra)],
    "partial": lambda m, x: m.partial(1, e=7),
    "loops": lambda m, x: loops(m),
    "closures": lambda m, x: closures(),
    "containers": containers,
    "comprehensions": lambda m, x: [v for k, v in {i: i * x.dim() for i in m.items}.items() if k],
    "strings": lambda m, x: [getattr(m, f"it{'em'}{'s':>1}")[0], m.name.split(".")],
    "chains": lambda m, x: [1 < len(m.items) <= 2, m.items and 3, not m.table or 4],
    "iterators": lambda m, x: [*itertools.chain(map(abs, m.items), [operator.index(3)])],
    "slices of lists": lambda m, x: [len(m.layers[1:]), isinstance(m.layers[:1], nn.ModuleList)],
    "fields of results": lambda m, x: x.max(1).indices,
    "tuple from a function": lambda m, x: len(x.nonzero(as_tuple=True)),
    "settings": lambda m, x: torch.is_grad_enabled(),
}
# These end a capture, and run as written.
UNKNOWN = {
    "identity of results": lambda m, x: x.contiguous() is x,
    "identity of equal constants": lambda m, x: m.pair.first is m.number,
    "type of a result": lambda m, x: type(x + 1) is torch.Tensor,
    "attribute of a tensor": lambda m, x: hasattr(x, "label"),
    "ids": lambda m, x: id(m.conv) == id(m.alias),
    "sets": lambda m, x: len({m.conv, m.alias, m.unit}),
    "text": lambda m, x: len(repr(m.conv)),
    "legacy constructor": lambda m, x: int(torch.IntTensor([4])[0]),
    "a result's length": lambda m, x: 1 if F.avg_pool1d(x, 2).shape[-1] > 8 else 2,
    "version": lambda m, x: x._version,
}


def model_of(question):
    def forward(m, x):
        answers = question(m, x)
        y = x + m.conv(x.relu())
        return y, answers

    model = build(forward, conv=conv(), unit=Unit(), config=Config(), colour=Colour.RED)
    model.side, model.level = Side.LEFT, Level.HIGH
    model.alias, model.method = model.conv, model.unit.forward
    model.items, model.others, model.table = [1, 2], [1, 2], {"b": 2}
    model.pair, model.number = Pair(1000.5, 2), float("1000.5")
    model.layers = nn.ModuleList([nn.Tanh(), nn.ReLU()])
    model.name, model.extra = "a.b", {"a": 2}
    model.partial = functools.partial(arguments, 2, d=1)
    return model


@pytest.mark.parametrize("name", [*EXACT, *UNKNOWN])
def test_questions(name):
    stock, fused = twins(lambda: model_of((EXACT | UNKNOWN)[name]))
    for length in (31, 8):
        x = signal(length)
        assert repr(fused(x)[1]) == repr(stock(x)[1])
    left_over = {} if name in EXACT else {"act": 1, "add": 1 + (name == "type of a result")}
    assert stock_steps(fused, x) == left_over, atrous.explain(fused)


def test_arguments_that_are_sometimes_one_tensor():
    def forward(m, a, b, flag):
        return m.conv(a) * (2 if a is (b if flag else None) else 1)

    stock, fused = twins(build(forward, conv=conv()))
    x, other = signal(), signal()
    for args in ((x, x, True), (x, other, True), (x, x, False), (x, x, True)):
        torch.testing.assert_close(fused(*args), stock(*args))


def keeps_state(m, x):
    m.tail = x[..., -4:]
    return m.conv(x)


def fills_a_cache(m, x, cache):
    cache.seen = x.shape[-1]
    return m.conv(x)


def convolves_by_function(m, x):
    with torch.no_grad():
        scale = x.abs().max().item()
    return F.conv1d(x, m.conv.weight / scale, padding="same", dilation=np.int64(2))


def convolves_in_a_helper(m, x):
    return convolves_by_function(m, x) if x.sum() > -1e9 else x


def calls_forward(m, x):
    m.calls = 1
    return m.conv.forward(x)


@pytest.mark.parametrize(
    "forward",
    [keeps_state, fills_a_cache, convolves_by_function, convolves_in_a_helper, calls_forward],
)
def test_a_forward_that_runs_as_written_has_fast_convolutions(forward, device, no_tf32):
    stock, fused = twins(build(forward, conv=conv()).to(device))
    args = [signal().to(device), *[Config()] * (forward is fills_a_cache)]
    for model in (stock, fused):
        model(*args).sin().sum().backward()
    torch.testing.assert_close(fused.conv.weight.grad, stock.conv.weight.grad, rtol=1e-4, atol=1e-4)
    assert "conv" not in stock_steps(fused, *args)
    assert "run as written" in atrous.explain(fused)


def test_a_lone_layer_and_a_direct_call_of_forward():
    stock, fused = twins(conv())
    assert_same(stock, fused, signal())
    assert stock_steps(fused, signal()) == {}
    unit = atrous.fuse(Unit())
    assert "conv" not in stock_steps(build(lambda m, x: unit.forward(x)), signal())


@pytest.mark.parametrize("first", range(0, 100, 50))
def test_random_forwards(first, route, device, no_tf32):
    calls = random_forwards.check(range(first, first + 50), device.type)
    assert min(calls["captured"], calls["as written"]) > 25


@pytest.mark.parametrize("style", ["inference", "training"])
def test_random_forwards_of_plain_steps(style, device, no_tf32):
    assert random_forwards.check(range(60), device.type, style)["captured"] > 80
