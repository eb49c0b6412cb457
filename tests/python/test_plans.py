"""Every plan that is offered is right, whether or not the cost model would pick it."""

import itertools
import random

import pytest
import torch
from block_cases import TYPES, Case, check, type_name
from block_models import make_pair
from plans import KERNELS, chosen, fields, offered, steered

CPU = torch.device("cpu")  # References there are worked out once for all plans.

# Channels, taps and dilation. Both halos are long enough to slide.
LAYERS = {"folded": (32, 11, 13), "wide": (88, 3, 70)}
ROUTES = {
    "aligned": {"length": 1104},
    "ragged": {"length": 1101},
    "general": {"length": 1102, "slopes": (0.1, 1.0, 0.2), "residual": "cropped"},
}
CASES = {
    f"{layer}-{route}-{type_name(dtype)}": Case(
        2, channels, kernel_size=taps, dilation=dilation, dtype=dtype, **options
    )
    for layer, (channels, taps, dilation) in LAYERS.items()
    for route, options in ROUTES.items()
    for dtype in TYPES
}
CASES |= {f"channel-tiles-{type_name(t)}": Case(2, 184, 601, 2, 3, dtype=t) for t in TYPES}
CASES |= {f"far-taps-{type_name(t)}": Case(1, 40, 1500, 5, 333, dtype=t) for t in TYPES[:2]}
CASES |= {f"split-{length}": Case(2, 72, length, 3, 5, tf32=False) for length in (600, 601)}


on_hopper = pytest.mark.parametrize(
    "gpu_target", [pytest.param("cuda_wgmma", marks=pytest.mark.gpu)], indirect=True
)


def plans_of(case, device):
    with steered():
        check(case, device, CPU)
        return [offered(kernel) for kernel in KERNELS]


@pytest.mark.parametrize("counts", [(0,), (1, 2, 3, 5)], ids=["own", "few-multiprocessors"])
@pytest.mark.parametrize("name", CASES)
def test_every_offered_plan(gpu_target, name, counts):
    case, draw = CASES[name], random.Random(0)
    for plans in itertools.zip_longest(*plans_of(case, gpu_target), fillvalue=""):
        count = draw.choice(counts)
        print(f"{count=}", *plans, sep="\n  ")
        with steered(*plans, multiprocessors=count):
            check(case, gpu_target, CPU)
            assert all(plan in ("", chosen(k)) for k, plan in zip(KERNELS, plans, strict=True))


@on_hopper
@pytest.mark.parametrize("length", [1104, 1101])
@pytest.mark.parametrize("layer", LAYERS)
@torch.no_grad()
def test_every_compact_plan_starts_again_on_overflow(gpu_target, layer, length):
    block, stock = (module.eval() for module in make_pair(gpu_target, *LAYERS[layer]))
    x = torch.randn(2, LAYERS[layer][0], length, device=gpu_target)
    x[1, 0, 700] = 1e7
    expected = stock.double()(x.double()).float()
    with steered():
        block(x)
        plans = [plan for plan in offered("forward") if fields(plan)["compact"]]
    assert plans
    for plan in plans:
        with steered(plan, multiprocessors=2):
            torch.testing.assert_close(block(x), expected, rtol=0.005, atol=0.005)


@on_hopper
@pytest.mark.parametrize("dtype", TYPES, ids=type_name)
def test_the_cases_reach_every_variant(gpu_target, dtype):
    cases = [case for case in CASES.values() if case.dtype == dtype and case.tf32]
    by_kernel = zip(*(plans_of(case, gpu_target) for case in cases), strict=True)
    forward, gradient, weights = ([fields(p) for some in k for p in some] for k in by_kernel)

    def values(plans, *names):
        return {tuple(plan[name] for name in names) for plan in plans}

    forms = set(itertools.product((64, 128, 192, 256), (0, 1)))
    modes = ["overlaps", "resident", "self_prepared", "stashes"]
    for plans in (forward, gradient):
        assert values(plans, "columns", "folded") == forms
        assert max(values(plans, "step_groups")) > (1,)
        assert all(values(plans, mode) == {(0,), (1,)} for mode in modes)
    if dtype == torch.float32:
        compact = [plan for plan in forward if plan["compact"]]
        assert values(compact, "columns", "folded") == {form for form in forms if form[0] > 64}
        assert len(values(compact, "slides", "half_buffer")) == 4
    else:
        assert len(values([plan for plan in forward if plan["swapped"]], *modes[:2])) == 4
    assert len(values(weights, "columns", "fragments")) == 7
    assert values(weights, "prestaged") == {(0,), (1,)}


@pytest.mark.parametrize("dtype", TYPES[:2], ids=type_name)
@pytest.mark.parametrize("count", [1, 20, 46, 108, 114, 170])
def test_the_picks_for_other_gpus(gpu_target, count, dtype):
    with steered(multiprocessors=count):
        for sizes in ((6, 24, 9001, 21, 10), (3, 96, 6001, 5, 3), (3, 264, 2048, 3, 300)):
            check(Case(*sizes, dtype=dtype), gpu_target)


def test_a_plan_that_is_not_offered_is_refused(gpu_target):
    with steered("columns=7"), pytest.raises(RuntimeError, match="no plan for this call has"):
        check(Case(), gpu_target)


@pytest.mark.parametrize("word", ["colums=64", "columns", "columns=", "columns=6x", "fragments=2"])
def test_a_word_that_no_plan_has_is_refused(word):
    with pytest.raises(RuntimeError, match=f"but not {word}"), steered(word):
        pass
