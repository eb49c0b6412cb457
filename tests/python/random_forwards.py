"""Writes random forwards in ordinary Python, and compares each fused with its stock twin.

To run many: python tests/python/random_forwards.py FIRST_SEED COUNT
"""

import functools
import random
import sys
import textwrap
import warnings
from collections import Counter

import numpy as np
import torch
from fuse_oracle import aliasing, layout, unsettle
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import atrous

WIDTH = 3
# The last two have more steps and little else, and never or always want gradients.
STYLES = ("python", "inference", "training")

# In these, A and B are tensors of one shape, T is a new expression and Q a condition.
LAYERS = [
    *("m.conv(A)", "m.conv(A)", "m.even(A)", "m.norm(A)", "m.act(A)", "m.inner(A)", "m.block(A)"),
    *("m.conv(m.act(m.norm(A)))", "B + m.conv(F.relu(m.norm(A)))", "m.conv(A).relu() + B"),
    *("m.valid(F.pad(A, (2, 0)))", "m.wide(A)[..., :-2]", "m.wide(A)[:, :, : A.size(2)]"),
    *("m.wide(A).relu()[..., 1:-1].contiguous()", "F.pad(m.valid(A) + B[..., 1:-1], (1, 1))"),
    *("F.conv1d(A, m.conv.weight, padding=m.reach, dilation=m.reach)", "m.alias(A)"),
    *("F.pad(m.conv(m.conv(A) + B)[:, :, 2:-1], (2, 1))", "m.method(A)", "m.partial(A)"),
    *("F.leaky_relu(A, m.config.slope)", "F.leaky_relu(A, SLOPE)", "A.relu()", "A.tanh()"),
    *("A + B", "torch.add(A, B)", "A * m.gain", "A * m.factor()", "A * m.scale", "helper(A)"),
    *("A[:]", "A.contiguous()", "F.dropout(A, 0.3, m.training)", "A + m.shift", "abs(A)"),
    *("A.relu_()", "F.leaky_relu_(A, 0.3)", "A.add_(B)", "A.mul_(0.5)", "m.conv(A).add_(B)"),
    *("A.reshape(-1, np.prod(A.shape[1:])).view(A.shape)", "A.view(*A.shape[:2], -1)"),
    *("A * (int(np.sum(m.table)) / 3)", "A / max(A.size(-1), 2) ** 0.5", "A * len(m.items)"),
    *("sum(layer(A) for layer in m.layers[1:])", "m.layers[-1](A)", "m.named['a'](A)"),
    *("getattr(m, f'con{m.letter}')(A)", "(lambda v, k=2: m.conv(v) * k)(A)"),
    *("checkpoint(m.inner, A, use_reentrant=False)", "A * float(B.detach().max() > -99)"),
    *("(A if Q else B)", "(T if Q else A)", "[A, T][Q and 1 or 0]", "{'u': T, 'v': B}[m.key]"),
]
# What only a network takes, and what comes close.
STEPS = [
    *("m.conv(A)", "m.conv(A)", "m.depthwise(A)", "m.up(m.down(A))[..., : A.size(-1)]"),
    *("m.valid(F.pad(A, (1, 1), 'reflect'))", "m.valid(F.pad(A, (2, 0), 'circular'))"),
    *("F.gelu(A)", "F.silu(A, True)", "F.elu(A)", "A.tanh_()", "m.prelu(A)", "A.softmax(1)"),
    *("A + torch.sin(m.alpha * A) ** 2 / (m.alpha + 0.1)", "A * m.alpha - m.shift", "1 - A / 3"),
    *("m.group(A)", "m.layer(A.transpose(1, 2)).transpose(1, 2)", "m.norm(A.sigmoid())"),
    *("F.glu(m.widen(A), 1)", "(h := m.widen(A).chunk(2, 1))[0].tanh() * h[1].sigmoid()"),
    *("m.widen(A)[:, WIDTH:]", "A * B.sigmoid()", "A[:, :1].tanh() * B", "A + B[..., :1]"),
    *("A - B", "0.0 + A", "A * 1", "A + torch.zeros_like(B)", "torch.ones_like(A)", "A.sub_(B)"),
    *("A.mT.contiguous().mT", "A.mT.tanh().mT", "A.reshape(A.shape)", "A.softmax(2)", "A.sin()"),
    *("B + m.linear(F.gelu(m.layer(A.mT))).mT", "m.linear(A.mT).mT + B", "A.contiguous()"),
    *("A + B[:1]", "A * (B > -99)", "A.flip(1)", "A.mul_(B.sigmoid())", "A[:, :]", "m.inner(A)"),
    *("m.conv(A).relu_().add_(B)", "F.pad(A[..., 1:], (0, 1), 'replicate')", "A + B"),
    *("m.linear(m.conv(A).mT).mT", "F.dropout(A.tanh(), 0.2)", "F.dropout(A, 0.4, inplace=True)"),
    *("torch.stack([A, B, m.conv(A)]).sum(0)", "torch.stack((A.tanh(), B)).mean(dim=0)"),
    *("m.wide(A)[..., -B.size(-1) :]", "m.block(A)", "A.clone()", "A.clone().relu_()"),
    "m.valid(F.pad(A, (int(A.size(-1) / 100) + 2, 0)))",
]
CONDITIONS = [
    *("m.flag", "not m.training", "m.gain > 1", "m.config.slope < 0.15", "mask is None"),
    *("A is B", "A is not y", "x is (y if m.flag else None)", "m.alias is m.conv"),
    *("m.method == m.twice", "m.method.__name__ == 'twice'", "type(m.inner) is Inner"),
    *("isinstance(m.act, nn.ReLU)", "m.act.__class__.__name__ == 'ReLU'", "hasattr(m, 'extra')"),
    *("m.items is m.others", "2 in m.items", "'a' in m.named", "m.items == [1, 2]"),
    *("A.shape[-1] > 6", "x.size(2) % 2 == 0", "x.shape == y.shape", "A.dim() == 3"),
    *("x.device.index is None", "x.dtype is torch.float32", "hasattr(x.size(0), '__len__')"),
    *("isinstance(A, torch.Tensor)", "type(x) is torch.Tensor", "isinstance(x.shape, tuple)"),
    *("np.prod(x.shape) > 40", "m.table[0] > 1", "any(i > 2 for i in m.items)", "bool(m.items)"),
    *("torch.is_grad_enabled()", "A.sum() > -999", "(Q and Q)", "(Q or not Q)", "Unit.level > 1"),
]
# S is a further statement.
STATEMENTS = [
    *["A = T"] * 12,
    "z = m.inner(z)\nA = m.conv(z) + z\nB = F.pad(m.even(A)[..., 1:-2], (1, 2))",
    *("A += T", "A, B = B, T", "A = B = T", "T", "A[:, 0] = 0", "A, *_ = [T, B]"),
    *("if Q:\n    S", "if Q:\n    S\nelse:\n    S", "for _ in range(m.depth):\n    S"),
    "for i, layer in enumerate(m.layers):\n    if i == m.depth:\n        break\n    A = layer(A)",
    "shape = [-1]\nshape += A.shape[1:]\nA = A.reshape(shape)",
    "_, channels, length = A.shape\nA = m.wide(A)[..., :length] / channels",
    "parts = [A]\nparts.append(T)\nA = parts.pop() + parts[0]",
    "parts = {k: T for k in 'uv'}\nA = parts.get(m.key, B)",
    "def step(v):\n    return m.conv(v) + B\nA = step(A)",
    "copy = list(m.items)\ncopy.append(1)\nA = A * len(copy)",
    *("m.cache = A", "m.calls += 1", "m.log.append(A.shape[-1])", "m.items.append(1)"),
    *("with torch.no_grad():\n    B = m.conv(A)", "try:\n    S\nexcept KeyError:\n    A = B"),
]
RESULTS = ["A", "A, B", "[A, {'b': B}]", "A, B.shape[-1]", "A, m.items", "T"]

SCAFFOLD = """
SLOPE, WIDTH = 0.2, 3

def helper(v, by=1.5):
    return v * by

class Inner(nn.Module):
    def forward(m, x):
        return x + m.conv(F.leaky_relu(m.norm(x), SLOPE))

class Config:
    slope = 0.1
    def __getattribute__(self, name):
        return super().__getattribute__(name)

class Unit(nn.Module):
    level = 1
    def twice(m, v):
        return m.conv(m.conv(v).relu())
    @classmethod
    def factor(cls):
        return cls.level
    @property
    def scale(m):
        return m.gain / 2
"""
SCAFFOLD_CODE = compile(SCAFFOLD, "<scaffold>", "exec")

# Each runs between two calls, with the model as m.
CHANGES = [
    *("m.flag = not m.flag", "m.gain += 1", "m.depth = 2", "m.reach = 2", "m.key = 'v'"),
    *("m.train(not m.training)", "m.norm.train(not m.norm.training)", "m.extra = 1"),
    *("m.config.slope = 0.4", "Config.slope = 0.3", "Unit.level = 2", "SLOPE = 0.6"),
    *("m.items.append(3)", "m.others = m.items", "m.table[0] = 2", "m.shift = m.shift + 1"),
    *("m.act = nn.Tanh()", "m.act.inplace = True", "m.alias = m.even", "m.method = m.conv.forward"),
    *("m.inner = nn.Sequential(m.inner)", "del m.layers[0]", "m.layers.append(nn.ReLU())"),
    *("m.conv.weight.data.mul_(2)", "m.conv.bias = None", "m.norm.eps = 0.5", "abs = torch.sin"),
    *("m.conv.padding, m.conv.dilation = (2,), (2,)", "m.conv.padding_mode = 'reflect'"),
    *("helper.__defaults__ = (3.0,)", "helper.__code__ = (lambda v, by: v - by).__code__"),
    *("Inner.forward = lambda m, x: m.conv(x)", "Unit.factor = classmethod(lambda cls: 4)"),
    *("Unit.scale = 0.25", "m.norm.forward = torch.sin", "m.block.conv.dilation = 1"),
    "object.__setattr__(m, 'norm', nn.Identity())",
    "m.conv._conv_forward = lambda x, w, b: F.conv1d(x, w.sign(), b, padding=1)",
    *(
        f"handles.append({layer}.{hook})"
        for layer in ("m", "m.conv", "m.act", "m.inner", "m.norm", "m.block.conv")
        for hook in (
            "register_forward_hook(lambda _, x, y: m.log.append('hook'))",
            "register_forward_pre_hook(lambda _, x: (x[0] * 2, *x[1:]))",
        )
    ),
    *["handles and handles.pop().remove()"] * 4,
    *["pass"] * 12,
]


def fill(rng, template, layers, depth=0):
    """Replaces each capital that stands alone."""
    names = {"A": rng.choice("xyyzz"), "B": rng.choice("xyz")}
    pieces, previous = [], " "
    for index, letter in enumerate(template):
        following = template[index + 1 : index + 2]
        is_alone = not (previous.isalnum() or previous in "_." or following.isalnum())
        previous, text = letter, letter
        if is_alone and letter in names:
            text = names[letter]
        elif is_alone and letter in "TQS":
            choices = {"T": layers, "Q": CONDITIONS, "S": STATEMENTS}[letter]
            text = fill(rng, rng.choice(choices if depth < 3 else choices[:2]), layers, depth + 1)
            text = text.replace("\n", "\n    ") if letter == "S" else f"({text})"
        pieces.append(text)
    return "".join(pieces)


def write_forward(rng, is_plain):
    layers = STEPS if is_plain else LAYERS + STEPS[::2]
    statements = ["A = T"] * 6 + ["A += T", "A = T + B"] if is_plain else STATEMENTS
    count = rng.randint(3, 10) if is_plain else rng.randint(1, 5)
    body = [fill(rng, rng.choice(statements), layers) for _ in range(count)]
    body = ["z = m.conv(x)", *body, f"return {fill(rng, rng.choice(RESULTS), layers)}"]
    return "def forward(m, x, y, mask=None):\n" + textwrap.indent("\n".join(body), "    ")


def make_norm():
    norm = nn.BatchNorm1d(WIDTH)
    for tensor in (norm.weight, norm.bias, norm.running_mean):
        tensor.data.normal_()
    return norm


def make_scope(forward, seed, device):
    """The globals of a new copy of the code, with the model as m."""
    scope = {"torch": torch, "nn": nn, "F": F, "np": np, "checkpoint": checkpoint, "handles": []}
    exec(SCAFFOLD_CODE, scope)
    exec(forward, scope)
    scope["Unit"].forward = scope["forward"]
    torch.default_generator.manual_seed(seed)
    conv = functools.partial(nn.Conv1d, WIDTH, WIDTH)
    m = scope["m"] = scope["Unit"]()
    m.conv, m.even = conv(3, padding=1), conv(2, padding="same")
    m.valid, m.wide = conv(3), conv(3, padding=2)
    m.down, m.up = conv(3, 2, 1), nn.ConvTranspose1d(WIDTH, WIDTH, 4, 2, 1)
    m.depthwise, m.widen = conv(3, padding=1, groups=WIDTH), nn.Conv1d(WIDTH, 2 * WIDTH, 1)
    m.prelu, m.group, m.layer = nn.PReLU(WIDTH), nn.GroupNorm(1, WIDTH), nn.LayerNorm(WIDTH, 0.1)
    m.alpha = nn.Parameter(torch.rand(WIDTH, 1) + 0.5)
    m.linear = nn.Linear(WIDTH, WIDTH)
    unsettle(m)
    m.norm, m.act, m.inner = make_norm(), nn.ReLU(), scope["Inner"]()
    m.inner.norm, m.inner.conv = make_norm(), conv(1)
    m.block = atrous.DilatedResidualBlock(WIDTH, dilation=2)
    m.layers, m.named = nn.ModuleList([m.even, m.act, m.conv]), nn.ModuleDict({"a": m.inner})
    m.alias, m.method, m.partial = m.conv, m.twice, functools.partial(F.leaky_relu, inplace=False)
    m.flag, m.gain, m.depth, m.reach, m.key, m.letter, m.calls = True, 0.5, 1, 1, "u", "v", 0
    m.items, m.others, m.log, m.table = [1, 2], [1, 2], [], np.array([1, 2])
    m.config, m.shift = scope["Config"](), torch.ones(WIDTH, 1, device=device)
    if device != "cpu":
        m.to(device)
    return scope


def leaves(value):
    if isinstance(value, dict):
        return [*value, *leaves(list(value.values()))]
    if isinstance(value, tuple | list):
        return [type(value), *(leaf for item in value for leaf in leaves(item))]
    return [value]


def observe(m, data, same_input, mask, gradients, with_layout):
    """What a caller can see of a call, and of its backward pass. An error is seen as None."""
    torch.manual_seed(0) if data.is_cuda else torch.default_generator.manual_seed(0)
    leaf = data.clone().requires_grad_(gradients)
    x = leaf[0].clone()
    y = x if same_input else leaf[1].clone()
    try:
        with torch.set_grad_enabled(gradients):
            result = leaves(m(x, y, mask=x) if mask else m(x, y))
    except (RuntimeError, IndexError, AttributeError):
        return None, None
    seen = [*result, x, y, *m.buffers(), getattr(m, "cache", None), m.calls, *m.log, *m.items]
    tensors = [item for item in (*result, x, y) if isinstance(item, torch.Tensor)]
    seen += [*map(layout, tensors), aliasing(tensors)] * with_layout
    seen = [item.detach().clone() if isinstance(item, torch.Tensor) else item for item in seen]
    outputs = [item for item in result if isinstance(item, torch.Tensor) and item.requires_grad]
    if not outputs:
        return seen, []
    loss = sum(output.sin().sum() for output in outputs)
    try:
        return seen, torch.autograd.grad(loss, [leaf, *m.parameters()], allow_unused=True)
    except RuntimeError:  # It overwrote something that autograd needs.
        return seen, None


def differ(actual, expected):
    if actual is None or len(actual) != len(expected):
        return True
    tensors = [item for item in expected if isinstance(item, torch.Tensor) and item.numel()]
    tolerance = 2e-3 * max([1, *(float(tensor.abs().max()) for tensor in tensors)]) ** 0.5
    for ours, stock in zip(actual, expected, strict=True):
        if type(ours) is not type(stock):
            return True
        if not isinstance(stock, torch.Tensor):
            if ours != stock:
                return True
        elif (ours.shape, ours.dtype) != (stock.shape, stock.dtype) or not torch.allclose(
            ours, stock, 2e-3, tolerance, equal_nan=True
        ):
            return True
    return False


def find_fault(seed, draw, device, tally, style):
    """Describes where the twins differ. `draw` picks the numbers, and `seed` all else."""
    rng = random.Random(seed)
    is_plain = style != "python"
    source = write_forward(rng, is_plain)
    code = compile(source, "<forward>", "exec")
    stock, fused = (make_scope(code, 2 * seed + draw, device) for _ in range(2))
    atrous.fuse(fused["m"])
    story = [source]
    first = "m.eval()" if style == "inference" else rng.choice(["m.eval()", "pass"])
    for change in (first, *rng.choices(CHANGES, k=1 if is_plain else rng.randint(1, 2))):
        for scope in (stock, fused):
            exec(change, scope)
        data = torch.randn(2, 2, WIDTH, rng.choice((6, 7)), device=device)
        gradients = rng.random() < {"python": 0.5, "inference": 0, "training": 1}[style]
        # docs/training.md has the limit on writes through another argument.
        same_input = rng.random() < 0.3 and style != "training"
        options = same_input, rng.random() < 0.2, gradients, is_plain
        story += [change, f"call with same_input, mask, gradients, with_layout = {options}"]
        with atrous.use_backend("pytorch"):  # For the twin's own DilatedResidualBlock.
            expected, expected_gradients = observe(stock["m"], data, *options)
        actual, gradients = observe(fused["m"], data, *options)
        if expected is None:
            return None if actual is None else "\n".join([*story, "only stock raises"])
        if differ(actual, expected):
            return "\n".join([*story, "the results differ"])
        if expected_gradients is None:  # Ours may manage without what was overwritten.
            return None
        if differ(gradients, expected_gradients):
            return "\n".join([*story, "the gradients differ"])
        known = fused["m"].__dict__["_call_impl"].programs.known
        tally["captured" if known and known[0].obstacle is None else "as written"] += 1
    return None


def check(seeds, device="cpu", style="python"):
    """Counts the calls of each tier, and raises at the first fault."""
    tally = Counter()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for seed in seeds:
            # An input within rounding of zero flips a ReLU, but not with two sets of numbers.
            if find_fault(seed, 0, device, tally, style):
                tally["drawn again"] += 1
                fault = find_fault(seed, 1, device, tally, style)
                assert fault is None, f"seed {seed}:\n{fault}"
    return tally


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    torch.set_num_threads(1)
    torch.backends.mkldnn.enabled = False  # It is slow on tiny tensors.
    for style in STYLES:
        calls = check(range(first, first + count), style=style)
        print(f"{count} forwards passed. Calls: {dict(calls)}")
