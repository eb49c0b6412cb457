"""Capture knows the shapes of intermediate results, and integers that a model keeps in tensors."""

import math

import pytest
import torch
from fuse_checks import WIDTH, build, conv, signal
from fuse_oracle import Twins
from torch import nn
from torch.nn import functional as F

# Each gives a tensor whose whole shape is known before the forward runs.
RESULTS = {
    "stride": lambda m, x: m.down(x),
    "transposed": lambda m, x: m.up(m.down(x).tanh()),
    "weight norm": lambda m, x: m.normed(x),
    "broadcast": lambda m, x: m.scale * m.down(x) + x.mean(1, True).mean(2, True),
    "branches": lambda m, x: m.down(x) + m.down(x.relu()),
    "pads and crops": lambda m, x: F.pad(m.down(x), (1, 2), "replicate")[..., 1:-1],
    "axes": lambda m, x: m.down(x).mT.unsqueeze(-2)[None, ..., None].permute(5, 4, 3, 2, 1, 0),
    "pieces": lambda m, x: F.glu(m.down(x).chunk(4, 1)[-1], 1) * m.down(x)[:, -1:],
    "slices": lambda m, x: m.down(x)[:1, ::2, 1:3],
    "means": lambda m, x: m.down(x).mean((0, 2), keepdim=True),
    "recurrent": lambda m, x: m.lstm(h := m.down(x).permute(2, 0, 1))[0] + h,
    "filter": lambda m, x: F.conv1d(x, m.taps.expand(x.size(1), -1, -1), groups=x.size(1)),
}


def model_of(forward):
    return build(
        forward,
        down=conv(4, 2, stride=3),
        up=nn.ConvTranspose1d(WIDTH, 2, 5, 3, 2, 1),
        normed=nn.utils.parametrizations.weight_norm(conv(outputs=3, padding=0)),
        lstm=nn.LSTM(WIDTH, WIDTH),
        scale=nn.Parameter(torch.randn(WIDTH, 1)),
        taps=nn.Parameter(torch.randn(1, 1, 3)),
    )


@pytest.mark.parametrize("name", RESULTS)
def test_a_forward_can_branch_on_a_results_shape(name):
    def forward(m, x):
        y = RESULTS[name](m, x)
        return y, y.dim(), [size % 3 if size % 2 else -size for size in y.shape], y.shape[1:]

    twins = Twins(model_of(forward))
    for x in (signal(n, batch=1 + n % 2) for n in range(8, 14)):
        twins.check(x)
        with torch.no_grad():
            assert twins.fused(x)[1:] == twins.stock(x)[1:]
        assert "as written" not in twins.report()


def test_a_slice_by_the_size_of_another_axis_stays():
    def forward(m, x):
        y = m.down(x).unsqueeze(-1).expand(-1, -1, -1, 2).tanh()
        return y[:, :, : y.shape[-1]], y.mT[..., : y.mT.shape[2]]

    Twins(model_of(forward)).check(signal())


def test_a_loop_over_chunks_follows_their_number():
    def forward(m, x):
        return [m.conv(piece) for piece in x.chunk(4, -1)]

    twins = Twins(build(forward, conv=conv()))
    for length in (8, 9, 3):
        twins.check(signal(length))
        assert "as written" not in twins.report()


def pads_to_whole_frames(m, x):
    length = x.shape[-1]
    frames = torch.ceil((length - m.size) / m.stride + 1).to(torch.int64)
    extra = (frames - 1) * m.stride + m.size - length
    if length <= max(m.size, extra):
        x = F.pad(x, (0, 9))
    return m.conv(F.pad(x.tanh(), (m.size // 2, extra), "reflect"))


def framing(forward=pads_to_whole_frames, stride=3):
    model = build(forward, conv=conv(4, 1, stride=stride, padding=0), norm=nn.BatchNorm1d(WIDTH))
    model.register_buffer("size", torch.tensor(4))
    model.register_buffer("stride", torch.tensor(stride))
    return model


@pytest.mark.parametrize("stride", [1, 3])
def test_paddings_from_buffers_follow_the_length_and_the_buffers(stride, device, no_tf32):
    twins = Twins(framing(stride=stride).to(device))
    for length in (20, 21, 22, 3):
        twins.check(signal(length).to(device))
    for model in (twins.stock, twins.fused, twins.exact):
        model.size.data.fill_(7)
    x = signal(20).to(device)
    twins.check(x)
    networks, others = twins.calls(x)
    assert networks == 1
    assert set(others) <= {"stack", "resolve_conj", "resolve_neg"}


def test_paddings_from_floats_keep_a_network_whole():
    def forward(m, x):
        for _ in range(2):
            extra = 3 * math.ceil(x.shape[-1] / 3) - x.shape[-1]
            x = m.conv(F.pad(x, (1, extra))).tanh()
        return x

    twins = Twins(framing(forward))
    for x in map(signal, (20, 21, 22, 31, 2)):
        twins.check(x)
        assert twins.calls(x) == (1, [])


def counts_its_calls(m, x):
    m.size.add_(1)
    return pads_to_whole_frames(m, x)


def pads_by_the_batches_seen(m, x):
    return m.conv(F.pad(m.norm(x), (m.norm.num_batches_tracked, 0)))


@pytest.mark.parametrize("forward", [counts_its_calls, pads_by_the_batches_seen])
def test_a_buffer_that_the_forward_changes(forward):
    twins = Twins(framing(forward))
    for model in (twins.stock, twins.fused, twins.exact):
        model.train()
    for _ in range(3):
        twins.check(signal())


def test_a_table_of_positions_is_an_input_of_the_network():
    def forward(m, x):
        return m.conv(m.conv(x) + m.table[..., : x.shape[-1]])

    twins = Twins(build(forward, conv=conv(), table=nn.Parameter(signal(40, batch=1))))
    for x in (signal(31), signal(9)):
        twins.check(x)
        assert twins.calls(x) == (1, [])
