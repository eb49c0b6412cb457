"""Models built from atrous's own layers run as networks, freeze, and refuse what they refused."""

import pytest
import torch
from fuse_checks import (
    WIDTH,
    assert_same,
    assert_same_in_both_modes,
    build,
    conv,
    norm,
    signal,
    twins,
)
from fuse_oracle import Twins, unsettle
from torch import nn
from torch.testing import assert_close

import atrous

pytestmark = pytest.mark.usefixtures("no_tf32")


def blocks():
    stack = (atrous.DilatedResidualBlock(WIDTH, k, d) for k, d in ((3, 1), (4, 3), (5, 2)))
    return unsettle(nn.Sequential(*stack))


def splice_unit(m, x):
    options = {"dilation": 2, "padding": "same", "pre_slope": 0}
    hidden = atrous.conv_block(x, m.a.weight, m.a.bias, norm=m.norm, **options)
    return atrous.conv_block(hidden, m.b.weight, residual=x, **options)


def causal_unit(m, x):
    x = atrous.conv_block(x, m.a.weight, padding=(0, 5), pre_slope=0.2, post_slope=0.5)
    options = {"padding": "causal", "mid_slope": 0.1, "post_slope": 0}
    return atrous.conv_block(x, weight=m.b.weight, bias=m.b.bias, residual=x, **options)


def profile_unit(m, x):
    x = m.a(x)
    return atrous.conv_block(x, m.b.weight, dilation=(2,), mid_slope=0, residual=x[..., 3:-3])


def calling(forward):
    return build(forward, a=conv(), b=conv(4), norm=norm())


MODELS = {
    "blocks": blocks,
    "splice": lambda: calling(splice_unit),
    "causal": lambda: calling(causal_unit),
    "profile": lambda: calling(profile_unit),
}


@pytest.mark.parametrize("name", MODELS)
def test_they_make_one_network(name):
    assert Twins(MODELS[name]()).calls(signal()) == (1, [])


@pytest.mark.parametrize("name", MODELS)
def test_results_and_gradients_stay_the_same(name, route):
    stock, fused = twins(MODELS[name])
    assert_same_in_both_modes(stock, fused, signal())
    transposed = signal().mT.contiguous().mT
    assert_same(stock, fused, transposed)
    assert fused(transposed).stride() == stock(transposed).stride()


@pytest.mark.parametrize("name", MODELS)
def test_they_freeze(name):
    model, x = MODELS[name]().eval(), signal(50, batch=3)
    assert_close(atrous.freeze(model, signal())(x), model(x))


def test_a_block_takes_attributions():
    model, x, references = blocks().eval(), signal(), signal(batch=2)[:, None]
    multipliers = atrous.deep_lift(model, x, references, lambda y: y.sum((1, 2)))
    change = (model(x) - model(references[:, 0])).sum((1, 2))
    assert_close(
        (multipliers[:, 0] * (x - references[:, 0])).sum((1, 2)), change, rtol=1e-3, atol=1e-3
    )


def test_a_block_after_an_unknown_step_runs_whole():
    stock, fused = twins(
        lambda: build(lambda m, x: m.stack(m.a(x).roll(1, 2)), a=conv(), stack=blocks())
    )
    assert_same_in_both_modes(stock, fused, signal())
    assert "4 of 4" in atrous.explain(fused)


def test_they_still_refuse_to_broadcast():
    def add_to(m, x, residual):
        return atrous.conv_block(x, m.a.weight, norm=m.norm, padding=1, residual=residual)

    fused, stack = atrous.fuse(calling(add_to)), atrous.fuse(blocks())
    fused(signal(), signal())
    for residual in signal(1), signal(batch=1), signal(channels=1), signal()[0]:
        with pytest.raises(RuntimeError, match="residual has shape"):
            fused(signal(), residual)
    assert fused.norm.num_batches_tracked == 1
    stack(signal())
    with pytest.raises(RuntimeError, match=r"x has shape \(6, 6\)"):
        stack(torch.randn(WIDTH, WIDTH))
    assert stack[0].norm.num_batches_tracked == 1
