"""Runs one call fused, in stock PyTorch and in float64, and judges the fused error."""

import contextlib
import copy
import dataclasses
import functools
import math

import torch
from torch import nn
from torch.nn import functional

import atrous

TYPES = [torch.float32, torch.bfloat16, torch.float16]


@dataclasses.dataclass(frozen=True)
class Case:
    batch: int = 2
    channels: int = 16
    length: int = 100
    kernel_size: int = 3
    dilation: int = 2
    out_channels: int | None = None  # None: as many as come in.
    padding: tuple[int, int] | None = None  # None: "same".
    dtype: torch.dtype = torch.float32
    tf32: bool = True
    norm: str | None = "batch"  # Or "running".
    narrow_norm: bool = False  # The norm has `dtype`, not float32.
    affine: bool = True
    gammas: tuple[float, ...] = ()  # The first channels' values.
    bias: bool = True
    slopes: tuple[float, float, float] = (0.0, 1.0, 1.0)
    residual: str | None = "x"  # Or "other", or "cropped".
    offset: int = 0  # Elements between each signal and the start of its allocation.
    frozen: tuple[str, ...] = ()
    seed: int = 0

    @property
    def span(self):
        return (self.kernel_size - 1) * self.dilation

    @property
    def pads(self):
        return self.padding or (self.span // 2, self.span - self.span // 2)

    @property
    def output_shape(self):
        length = self.length + sum(self.pads) - self.span
        return self.batch, self.out_channels or self.channels, length


def type_name(value):
    return str(value).removeprefix("torch.")


@contextlib.contextmanager
def tf32_allowed(allowed):
    before = torch.backends.cudnn.allow_tf32
    torch.backends.cudnn.allow_tf32 = allowed
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before


def scramble(norm):
    """Moves a norm far from its defaults, at which a kernel could ignore it."""
    with torch.no_grad():
        if norm.affine:
            norm.weight.uniform_(0.5, 1.5)[1::3].neg_()
            norm.bias.uniform_(0.2, 0.8)[1::2].neg_()
        if norm.running_mean is not None:
            norm.running_mean.uniform_(-1, 1)
            norm.running_var.uniform_(0.5, 3)
    return norm


def activate(x, slope):
    if slope == 1:
        return x
    return functional.leaky_relu(x, slope) if slope else functional.relu(x)


def convolve(x, weight, bias, dilation):
    if x.dtype != torch.float64:
        return functional.conv1d(x, weight, bias, dilation=dilation)
    # One product a tap is much quicker than PyTorch's float64 convolution.
    length = x.shape[2] - (weight.shape[2] - 1) * dilation
    y = 0 if bias is None else bias[:, None]
    for index, tap in enumerate(weight.unbind(2)):
        y = y + tap.expand(len(x), -1, -1).bmm(x.narrow(2, index * dilation, length))
    return y


def stock_stages(case, x, weight, bias, norm, residual):
    """The inputs of pre, mid and post, then y."""
    pre, mid, post = case.slopes
    normed = x.view_as(x) if norm is None else norm(x)
    padded = functional.pad(activate(normed, pre), case.pads)
    convolved = convolve(padded, weight, bias, case.dilation)
    summed = activate(convolved, mid) if residual is None else activate(convolved, mid) + residual
    return normed, convolved, summed, activate(summed, post)


def fused(case, x, weight, bias, norm, residual):
    slopes = dict(zip(("pre_slope", "mid_slope", "post_slope"), case.slopes, strict=True))
    options = {"dilation": case.dilation, "padding": case.padding or "same", **slopes}
    y = atrous.conv_block(x, weight, bias, norm=norm, residual=residual, **options)
    assert atrous.last_backend().startswith(x.device.type)
    return y


def draw_inputs(case, device):
    """Signed values of about unit size, none of them within rounding of pre's kink."""
    torch.manual_seed(case.seed)
    randn = functools.partial(torch.randn, device=device)
    out_channels = case.output_shape[1]
    fan_in = case.channels * case.kernel_size
    tensors = {
        "x": randn(case.batch, case.channels, case.length) * 1.3 + randn(case.channels, 1) / 2,
        "weight": randn(out_channels, case.channels, case.kernel_size) / math.sqrt(fan_in),
        "bias": randn(out_channels) if case.bias else None,
        "residual": randn(case.output_shape) if case.residual in ("other", "cropped") else None,
        "dy": randn(case.output_shape),
    }
    tensors = {name: t.to(case.dtype) for name, t in tensors.items() if t is not None}
    if case.norm is None:
        return tensors, None
    norm = scramble(nn.BatchNorm1d(case.channels, affine=case.affine, device=device))
    if case.gammas:
        norm.weight.data[: len(case.gammas)] = torch.tensor(case.gammas)
    norm.train(case.norm == "batch").to(case.dtype if case.narrow_norm else torch.float32)
    for _ in range(100):
        near_kink = copy.deepcopy(norm).double()(tensors["x"].double()).abs() < 4e-6
        if not near_kink.any():
            return tensors, norm
        tensors["x"][near_kink] = randn(int(near_kink.sum())).to(case.dtype)
    raise AssertionError(f"found no input away from the kink for {case}")


def place(tensor, device, dtype, offset=0, crop=0):
    """A copy that starts `offset` elements into its allocation, in rows `2 * crop` longer."""
    *outer, length = tensor.shape
    shape = (*outer, length + 2 * crop)
    buffer = torch.full((offset + math.prod(shape),), math.nan, dtype=dtype, device=device)
    return buffer[offset:].view(shape)[..., crop : crop + length].copy_(tensor)


class Run:
    """One implementation's own copy of a case's inputs."""

    def __init__(self, case, tensors, norm, device, dtype):
        self.case, self.device, self.dtype = case, device, dtype
        self.norm = None if norm is None else copy.deepcopy(norm).to(device)
        if norm is not None and dtype == torch.float64:
            self.norm.double()
        self.leaves = {}
        for name in ("x", "weight", "bias", "residual"):
            if name in tensors:
                crop = 3 if name == "residual" and case.residual == "cropped" else 0
                self.leaves[name] = place(tensors[name], device, dtype, case.offset, crop)
        if norm is not None and case.affine:
            self.leaves |= {"gamma": self.norm.weight, "beta": self.norm.bias}
        for name, leaf in self.leaves.items():
            leaf.requires_grad_(name not in case.frozen)

    def arguments(self):
        x, weight, bias, residual = map(self.leaves.get, ("x", "weight", "bias", "residual"))
        return self.case, x, weight, bias, self.norm, x if self.case.residual == "x" else residual

    def results(self, y, dy):
        y.backward(place(dy, self.device, self.dtype, self.case.offset))
        found = {"y": y.detach()}
        found |= {f"d{name}": leaf.grad for name, leaf in self.leaves.items()}
        return found | ({} if self.norm is None else dict(self.norm.named_buffers()))


def rounding_floor(dtype, tf32):
    """Three roundings to the type. For float32, the error of a long sum in it."""
    if dtype == torch.float32 and not tf32:
        return 1e-5
    return 3 * 2.0 ** (-8 if dtype == torch.bfloat16 else -11)


def sizes_before_cancelling(case, x, norm, normed, convolved):
    """Rounding errors follow the size of a sum's terms, however small the sum comes out."""
    sizes = {"y": convolved.abs().max()}
    if convolved.grad is not None:
        sizes["dbias"] = convolved.grad.square().sum((0, 2)).sqrt().max()
        sizes["dweight"] = sizes["dbias"] * normed.square().mean((0, 2)).sqrt().max()
    if norm is not None and normed.grad is not None:
        var, mean = torch.var_mean(x, (0, 2), correction=0)
        if case.norm == "running":
            var, mean = norm.running_var, norm.running_mean
        inv_std = (var[:, None] + norm.eps).rsqrt()
        sizes["dx"] = (normed.grad.abs().clamp(min=1) * inv_std).max()
        sizes["dbeta"] = normed.grad.square().sum((0, 2)).sqrt().max()
        terms = normed.grad * (x - mean[:, None]) * inv_std
        sizes["dgamma"] = terms.square().sum((0, 2)).sqrt().max()
    return {name: size.item() for name, size in sizes.items()}


@functools.lru_cache(maxsize=512)
def _references(case, device, floor):
    case = dataclasses.replace(case, offset=0)
    tensors, norm = draw_inputs(case, device)
    exact = Run(case, tensors, norm, device, torch.float64)
    normed, convolved, summed, y = stock_stages(*exact.arguments())
    # Where rounding could flip mid or post, no gradient arrives, so the flip does not matter.
    margin = 2 * floor * max(1, convolved.abs().max().item())
    for slope, stage in zip(case.slopes[1:], (convolved, summed), strict=True):
        if slope != 1:
            tensors["dy"][stage.abs() < margin] = 0
    for stage in (normed, convolved):
        if stage.requires_grad:
            stage.retain_grad()
    truths = exact.results(y, tensors["dy"])
    sizes = sizes_before_cancelling(case, exact.leaves["x"], exact.norm, normed, convolved)

    stock = Run(case, tensors, norm, device, case.dtype)
    stock_results = stock.results(stock_stages(*stock.arguments())[-1], tensors["dy"])
    bounds = {}
    for name, truth in truths.items():
        if truth is not None:
            own = stock_results[name]
            share = floor if not name.startswith("running") else rounding_floor(own.dtype, False)
            size = max(1, truth.abs().max().item(), sizes.get(name, 0))
            own_error = (own - truth).abs().nan_to_num(0, 0).max().item()
            bounds[name] = own.dtype, 2 * own_error + share * size
    return tensors, norm, truths, bounds


def check(case, device, reference_device=None):
    """Every result is within twice stock PyTorch's error, plus a floor, of float64's."""
    floor = rounding_floor(case.dtype, case.tf32 and device.type == "cuda")
    reference_device = reference_device or device
    # The back ends of a device share one reference, unless it would fill a GPU's memory.
    references = _references if reference_device.type == "cpu" else _references.__wrapped__
    with tf32_allowed(case.tf32):
        tensors, norm, truths, bounds = references(case, reference_device, floor)
        run = Run(case, tensors, norm, device, case.dtype)
        results = run.results(fused(*run.arguments()), tensors["dy"])
        with torch.no_grad():
            inferred = fused(*Run(case, tensors, norm, device, case.dtype).arguments())

    faults = []
    for name, truth in truths.items():
        if truth is None:
            assert results[name] is None, f"{name} is not needed in {case}"
            continue
        dtype, bound = bounds[name]
        result = results[name].to(reference_device)
        assert (result.shape, result.dtype) == (truth.shape, dtype), f"{name} in {case}"
        errors = (result - truth).abs().double().nan_to_num(math.inf, math.inf)
        wrong = (errors > bound).nonzero()
        if len(wrong):
            faults.append(
                f"{name}: error {errors.max():.3g} > {bound:.3g} in {len(wrong)} of "
                f"{errors.numel()} values, from {wrong[0].tolist()} to {wrong[-1].tolist()}"
            )
    inferred = inferred.to(reference_device)
    _, mid, post = case.slopes
    if mid != 1 and (case.residual is not None or post != 1):  # Training rounds mid's input.
        is_alike = (inferred - truths["y"]).abs().max() <= bounds["y"][1]
    else:
        is_alike = torch.equal(inferred, results["y"].to(reference_device))
    if not is_alike:
        faults.append("y differs under no_grad")
    if faults:
        raise AssertionError(f"{'; '.join(faults)} on {atrous.last_backend()} in {case}")
