"""A fused model is still an ordinary module."""

import copy
import gc
import inspect
import io
import pickle
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from fuse_checks import (
    WIDTH,
    assert_same,
    assert_same_in_both_modes,
    build,
    conv,
    signal,
    stock_steps,
    twins,
)
from fuse_models import Unit, VocoderBlock, old_weight_norm, stack
from torch import distributed, nn
from torch.utils.checkpoint import checkpoint

import atrous

needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript"
)


def test_the_model_looks_the_same():
    model = stack()
    model.note, keys, text = "kept", list(model.state_dict()), repr(model)
    parts = [*model.modules(), *model.parameters(), *model.buffers()]
    assert atrous.fuse(model) is model
    model(signal())
    assert list(map(id, parts)) == list(
        map(id, (*model.modules(), *model.parameters(), *model.buffers()))
    )
    assert (model.note, list(model.state_dict()), repr(model)) == ("kept", keys, text)
    assert (type(model), type(model[0])) == (nn.Sequential, Unit)
    assert model[0].forward.__func__ is Unit.forward
    assert type(model[0].conv1) is nn.Conv1d
    assert inspect.signature(model[0].forward) == inspect.signature(Unit().forward)
    assert model[:1](signal()).shape == signal().shape


def test_classes_are_left_alone():
    class Counted(Unit):
        count = 0

        @classmethod
        def count_one(cls):
            cls.count += 1

    class Derived(Counted):
        def forward(self, x):
            return super(type(self), self).forward(x)

    classes = Counted, Derived, nn.Sequential, nn.Conv1d, nn.Module
    before = [dict(vars(cls)) for cls in classes]
    stock, fused = twins(lambda: nn.Sequential(Counted(), Derived()))
    assert_same(stock, fused, signal())
    assert stock_steps(fused, signal()) == {}
    assert [dict(vars(cls)) for cls in classes] == before
    fused[0].count_one()
    assert Counted.count == 1


def test_a_registry_of_subclasses_is_left_alone():
    registry = []

    class Registered(Unit):
        def __init_subclass__(cls, *, name):
            registry.append(name)

    assert stock_steps(atrous.fuse(Registered()), signal()) == {}
    assert registry == []


def test_fusing_twice_and_unfusing():
    stock, fused = twins(stack)
    fused(signal())
    atrous.fuse(fused).load_state_dict(stock.state_dict())
    assert_same(stock, fused, signal())
    assert atrous.unfuse(atrous.unfuse(fused)) is fused
    for before, after in zip(stock.modules(), fused.modules(), strict=True):
        assert (type(after), vars(after).keys()) == (type(before), vars(before).keys())
    assert stock_steps(fused, signal()) == stock_steps(stock, signal())
    assert stock_steps(atrous.fuse(fused), signal()) == {}


@pytest.mark.parametrize("function", [atrous.fuse, atrous.unfuse, atrous.explain])
def test_only_modules_are_accepted(function):
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module, not OrderedDict"):
        function(stack().state_dict())


def test_an_earlier_optimiser_keeps_working():
    stock = stack()
    fused, x = copy.deepcopy(stock), signal()
    optimisers = [torch.optim.SGD(m.parameters(), 0.05, momentum=0.9) for m in (stock, fused)]
    atrous.fuse(fused)
    for model, optimiser in zip((stock, fused), optimisers, strict=True):
        for _ in range(5):
            optimiser.zero_grad()
            model(x).square().mean().backward()
            optimiser.step()
    assert_same_in_both_modes(stock, fused, x)


def save_and_load(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, save_and_load, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_copy_is_fused_and_independent(duplicate):
    stock, fused = (model.eval() for model in twins(stack))
    fused(signal())
    other = duplicate(fused)
    fused[0].act1.negative_slope = 0.9
    nn.init.zeros_(fused[1].conv2.weight)
    assert_same(stock, other, signal())
    assert stock_steps(other, signal()) == {}
    assert type(atrous.unfuse(other)[0]) is Unit


def test_a_pickle_of_a_newer_format_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("atrous._fuse.redirect._PICKLE_FORMAT", 99)
        data = pickle.dumps(atrous.fuse(Unit()))
    with pytest.raises(pickle.UnpicklingError, match="newer atrous, in format 99"):
        pickle.loads(data)


def share_state(module):
    """How wrappers often take a module over."""
    other = nn.Module.__new__(type(module))
    vars(other).update(vars(module))
    return other


@pytest.mark.parametrize("duplicate", [copy.copy, share_state])
@pytest.mark.parametrize("keeps_the_original", [True, False])
def test_a_shallow_copy_runs_as_itself(duplicate, keeps_the_original):
    stock, fused = twins(build(lambda m, x: m.conv(x) * m.gain, conv=conv(), gain=1))
    fused(signal())
    other = duplicate(fused)
    if not keeps_the_original:
        del fused
    stock.gain = other.gain = 3
    assert_same(stock, other, signal())
    assert stock_steps(other, signal()) == {}


@pytest.mark.parametrize("hooked", ["", "0", "0.act1", None])
def test_a_fused_model_and_its_input_are_freed_without_the_collector(hooked):
    model, x = atrous.fuse(stack()), signal()
    if hooked is not None:
        model.get_submodule(hooked).register_forward_hook(lambda *_: None)
    references = weakref.ref(model[0].conv1.weight), weakref.ref(x)
    gc.disable()
    try:
        model(x)
        del model, x
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def replicate(module, scale):
    """What DataParallel does for each device, with scaled weights in place of moved ones."""
    replica = module._replicate_for_data_parallel()
    for name, child in module._modules.items():
        setattr(replica, name, replicate(child, scale))
    for name, parameter in module._parameters.items():
        setattr(replica, name, parameter * scale)
    return replica


@pytest.mark.parametrize("make", [stack, lambda: VocoderBlock(old_weight_norm)])
def test_replicas_use_their_own_weights(make):
    stock, fused = (model.eval() for model in twins(make))
    x, scales = signal(), (0.5, 1.0, 1.5, 2.0)
    fused(x)
    with ThreadPoolExecutor(len(scales)) as pool:
        results = list(pool.map(lambda scale: replicate(fused, scale)(x), scales))
    expected = [replicate(stock, scale)(x) for scale in scales]
    torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-4)
    assert stock_steps(replicate(fused, 1.0), x) == {}


def test_threads_share_a_module_that_has_hooks():
    stock, fused = (model.eval() for model in twins(stack))
    fused[0].register_forward_pre_hook(lambda *_: time.sleep(1e-4))  # Lets the others in.
    x = signal()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: fused(x), range(60)))
    torch.testing.assert_close(results, [stock(x)] * 60, rtol=1e-4, atol=1e-4)
    assert "forward" not in vars(fused[0])


@pytest.mark.gpu
def test_data_parallel(no_tf32):
    models = (nn.DataParallel(model.cuda().eval(), [0]) for model in twins(stack))
    stock, fused = (wrapper.replicate(wrapper.module, [0])[0] for wrapper in models)
    x = signal().cuda()
    torch.testing.assert_close(fused(x), stock(x), rtol=1e-4, atol=1e-4)
    assert stock_steps(fused, x) == {}


def test_distributed_data_parallel(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        stock, fused = (nn.parallel.DistributedDataParallel(model) for model in twins(stack))
        assert_same_in_both_modes(stock, atrous.fuse(fused), signal())
        assert stock_steps(fused, signal()) == {}
    finally:
        distributed.destroy_process_group()


def test_sync_batchnorm_conversion_stays_fused():
    stock, fused = (nn.SyncBatchNorm.convert_sync_batchnorm(m).eval() for m in twins(stack))
    assert_same(stock, fused, signal())
    assert stock_steps(fused, signal()) == {}


def test_shared_modules_and_our_own_block():
    unit = Unit()
    stock, fused = twins(nn.Sequential(unit, atrous.DilatedResidualBlock(WIDTH), unit, conv()))
    assert_same_in_both_modes(stock, fused, signal())
    assert stock_steps(fused, signal()) == {}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_checkpointing(reentrant):
    model = build(lambda m, x: checkpoint(m.body, x, use_reentrant=reentrant), body=stack())
    stock, fused = twins(model)
    assert_same(stock, fused, signal())
    assert stock_steps(fused, signal()) == {}


@pytest.mark.parametrize("in_place", [False, True])
def test_autocast_gives_the_same_type(device, in_place):
    model = build(
        lambda m, x: m.unit(m.conv(x).add_(x) if in_place else m.conv(x) + x),
        conv=conv(),
        unit=Unit(),
    )
    stock, fused = twins(model.to(device))
    x = signal().to(device)
    with torch.autocast(device.type, torch.bfloat16):
        torch.testing.assert_close(fused(x), stock(x), rtol=0.05, atol=0.1)
        assert "conv" not in stock_steps(fused, x)


def test_moving_to_another_type(device):
    stock, fused = twins(stack().eval())
    fused(signal())
    x = signal().to(device, torch.bfloat16)
    stock, fused = stock.to(x), fused.to(x)
    torch.testing.assert_close(fused(x), stock(x), rtol=0.05, atol=0.1)
    assert stock_steps(fused, x) == {}


def test_lazy_layers():
    fused = atrous.fuse(nn.Sequential(nn.LazyBatchNorm1d(), nn.ReLU(), nn.LazyConv1d(4, 3)))
    assert fused(signal()).shape == (2, 4, 29)
    assert stock_steps(fused, signal()) == {}


def test_function_transforms_and_double_backward():
    x, results = signal().requires_grad_(), []
    for model in twins(stack().eval()):
        weights = {name: 2 * weight for name, weight in model.named_parameters()}
        (gradient,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
        penalty = torch.autograd.grad(gradient.square().sum(), model[0].conv1.weight)
        batched = torch.vmap(model)(x[:, None])
        results.append((penalty, batched, torch.func.functional_call(model, weights, x)))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(lambda model, x: torch.jit.trace(model, x), marks=needs_torchscript),
        pytest.param(lambda model, x: torch.jit.script(model), marks=needs_torchscript),
        lambda model, x: torch.fx.symbolic_trace(model),
        lambda model, x: torch.export.export(model, (x,)).module(),
    ],
    ids=["jit.trace", "jit.script", "fx", "export"],
)
def test_other_tracers(convert):
    stock, fused = twins(nn.Sequential(Unit(), conv()).eval())
    x = signal()
    torch.testing.assert_close(convert(fused, signal())(x), stock(x), rtol=1e-4, atol=1e-4)
