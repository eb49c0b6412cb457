"""Describes what `fuse` makes of a model."""

import inspect
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn

from atrous import _backends, _native
from atrous._fuse import slower
from atrous._fuse.as_written import LAYER_TYPES
from atrous._fuse.capture import PLACEHOLDER, Args, Kwargs
from atrous._fuse.graph import Location, Obstacle
from atrous._fuse.install import checked, why_never_fused
from atrous._fuse.plans import NetworkCall
from atrous._fuse.programs import Program
from atrous._fuse.redirect import redirect_of
from atrous._fuse.steps import Site
from atrous._journal import Entry
from atrous._module import DilatedResidualBlock

_NOT_FUSED = Obstacle("atrous.fuse has not been called on it", "Call atrous.fuse on the model.")
_CONTEXT_ADVICE = (
    "Use float32, bfloat16 or float16 batches, on a CPU or an NVIDIA GPU, in a plain call."
)


class Row(NamedTuple):
    path: str
    text: str
    notes: tuple[Obstacle, ...] = ()  # Each with a location, where one is known.


class _Findings:
    def __init__(self) -> None:
        # Dictionaries keep the order, and list a layer that ran twice once.
        self.fused: dict[Row, None] = {}
        self.stock: dict[Row, None] = {}
        self.as_written: dict[Row, None] = {}
        self.unseen: dict[Row, None] = {}
        self.networks: dict[Row, None] = {}
        self.ours = self.total = 0  # Multiply-adds.

    def add(self, path: str, site: Site, count: int | None, reason: str | None) -> None:
        """`count` is None for a forward that runs as written."""
        notes = tuple(note._replace(location=note.location or site.location) for note in site.notes)
        if count is None:
            self.as_written[Row(path, str(reason), notes)] = None
            return
        self.total += count
        if reason is None:
            self.ours += count
            text = "; ".join([site.steps, *(note.reason for note in notes)])
            self.fused[Row(path, text, notes)] = None
            return
        own = tuple(note for note in notes if note.reason == reason)
        advice = slower.advice_for(reason) or _CONTEXT_ADVICE
        own = own or (Obstacle(reason, advice, site.location),)
        self.stock[Row(path, reason, own)] = None

    def add_network(self, paths: list[str], chains: list[tuple[int, ...]]) -> None:
        paths = [path or "(model)" for path in paths]
        row = Row(f"{paths[0]} ... {paths[-1]}", f"{len(paths)} layers in one call")
        self.networks[row if len(paths) > 1 else Row(paths[0], "1 layer in one call")] = None
        for chain in chains:
            span = f"  {paths[chain[0]]} ... {paths[chain[-1]]}"
            self.networks[Row(span, f"a chain of {len(chain)}")] = None


def explain(model: nn.Module) -> str:
    """A report of which convolutions in `model` ran in our kernels on its latest call, and why not.

    Before the first call it reports what is expected. It never runs the model.
    """
    findings = _Findings()
    modules = dict(checked(model, "explain").named_modules())
    calls = list(_latest_calls(model))
    if calls:
        _read_journal(modules, [entry for call in calls for entry in call], findings)
        share = findings.ours / max(1, findings.total)
        basis = f"Latest call: {share:.1%} of the convolutions' arithmetic ran in atrous's kernels"
    else:
        _predict(model, "", findings)
        basis = "Not called yet: this is what a call with tensors as arguments is expected to do"
    _add_unseen(modules, findings, "the latest call didn't reach it" if calls else None)
    count = len(findings.fused) + len(findings.stock)
    lines = [
        f"{type(model).__name__}: {len(findings.fused)} of {count} convolutions fused",
        basis,
        f"Back end: {_backend(model)}",
        *_section("Fused", findings.fused),
        *_section("Networks", findings.networks),
        *_section("Not fused", findings.stock),
        *_section("Forwards that run as written", findings.as_written),
        *_section("Not counted", findings.unseen),
    ]
    return "\n".join(lines)


def _latest_calls(module: nn.Module) -> Iterator[list[Entry]]:
    """The model's own, or else those of its parts, as after `model.decode(z)`."""
    redirect = redirect_of(module)
    if redirect is not None and redirect.programs.latest_call is not None:
        yield redirect.programs.latest_call
    else:
        for child in module.children():
            yield from _latest_calls(child)


def _read_journal(modules: dict[str, nn.Module], entries: list[Entry], findings: _Findings) -> None:
    redirects = ((path, redirect_of(module)) for path, module in modules.items())
    owners = {redirect.programs.serial: path for path, redirect in redirects if redirect}
    holders = {id(w): path for path, m in modules.items() for w in m.parameters(recurse=False)}

    def path_of(site: Site) -> str:
        return _join(owners.get(site.owner, "?"), site.module)

    for source, count, reason in entries:
        if isinstance(source, NetworkCall):
            layers = list(source.entries())
            for layer in layers:
                findings.add(path_of(layer[0]), *layer)
            findings.add_network([path_of(site) for site, _, _ in layers], source.chains())
            continue
        if isinstance(source, Site):
            findings.add(path_of(source), source, count, reason)
            continue
        path = holders.get(source, "")
        parent = path.rpartition(".")[0]
        is_block = bool(path) and isinstance(modules[parent], DilatedResidualBlock)
        steps = "DilatedResidualBlock" if is_block else "conv_block"
        findings.add(parent if is_block else path, Site(0, "", steps), count, reason)


def _predict(module: nn.Module, path: str, findings: _Findings) -> None:
    if isinstance(module, DilatedResidualBlock):
        findings.add(path, Site(0, "", "DilatedResidualBlock"), 0, None)
        return
    if redirect_of(module) is not None:
        program = Program(module, *_example_call(module), 0)
        if program.obstacle is None:
            for site in program.sites:
                reason = None if site.steps else site.notes[0].reason
                findings.add(_join(path, site.module), site, 0, reason)
            followed = {site.module for site in program.sites}
            for name, child in module.named_modules():
                if isinstance(child, DilatedResidualBlock) and _join(name, "conv") not in followed:
                    _predict(child, _join(path, name), findings)
            return
        findings.add(path, Site(0, "", notes=(program.obstacle,)), None, program.obstacle.reason)
        if isinstance(module, nn.Conv1d) and module.stride == (1,) and module.groups == 1:
            findings.add(path, Site(0, "", "conv"), 0, None)
    elif not path and why_never_fused(module) is None:
        findings.add(path, Site(0, "", notes=(_NOT_FUSED,)), None, _NOT_FUSED.reason)
    for name, child in module.named_children():
        _predict(child, _join(path, name), findings)


def _example_call(module: nn.Module) -> tuple[Args, Kwargs]:
    """Tensors for the arguments without defaults."""
    parameters = inspect.signature(module.forward).parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind is not p.VAR_KEYWORD]
    args = tuple(PLACEHOLDER for p in required if p.kind is not p.KEYWORD_ONLY)
    return args, {p.name: PLACEHOLDER for p in required if p.kind is p.KEYWORD_ONLY}


def _add_unseen(modules: dict[str, nn.Module], findings: _Findings, idle: str | None) -> None:
    """The layers that nothing has accounted for."""
    listed = {row.path for row in (*findings.fused, *findings.stock)}
    listed |= {_join(p, "conv") for p in listed if isinstance(modules.get(p), DilatedResidualBlock)}
    for path, module in modules.items():
        if path in listed or not isinstance(module, LAYER_TYPES):
            continue
        if redirect_of(module) is not None:
            findings.unseen[Row(path, idle or "the forward doesn't call it")] = None
        elif reason := why_never_fused(module):
            findings.stock[Row(path, reason)] = None
        else:
            findings.stock[Row(path, _NOT_FUSED.reason, (_NOT_FUSED,))] = None


def _section(title: str, rows: dict[Row, None]) -> Iterator[str]:
    if not rows:
        return
    yield f"\n{title}:"
    width = max(len(row.path or "(model)") for row in rows)
    advised: set[Obstacle] = set()
    for row in rows:
        yield f"  {row.path or '(model)':{width}}  {row.text}"
        for note in row.notes:
            if note not in advised:  # The layers of one class share their lines.
                advised.add(note)
                yield f"  {'':{width}}    {_place(note.location)}{note.advice}"


def _place(location: Location | None) -> str:
    return "" if location is None else f"{location.file}:{location.line}: "


def _backend(model: nn.Module) -> str:
    weights = (weight for weight in model.parameters() if not nn.parameter.is_lazy(weight))
    kinds = {(weight.device, weight.dtype): weight for weight in weights if weight.dim() == 3}
    names = []
    for (device, dtype), weight in kinds.items():
        reason = _backends.stock_reason(weight)
        name = f"pytorch, because {reason}" if reason else _kernels(device)
        names.append(f"{name} ({str(dtype).removeprefix('torch.')} on {device})")
    return ", ".join(names) or "none"


def _kernels(device: torch.device) -> str:
    if forced := _backends.forced % (1 << _native.SHARED_MEMORY_SHIFT) >> _native.BACKEND_SHIFT:
        return str(_native.ops._backend_name(forced))
    return next(iter(_backends.backends(device)), "none in this build")


def _join(*parts: str) -> str:
    return ".".join(filter(None, parts))
