"""Describes what `fuse` makes of a model."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from atrous import _backends, _native
from atrous._fuse.graph import Node
from atrous._fuse.install import checked, is_fused, why_never_fused
from atrous._fuse.patterns import Block
from atrous._fuse.programs import Call, analyse
from atrous._fuse.tracer import PLACEHOLDER
from atrous._module import DilatedResidualBlock

Row = tuple[str, str]


@dataclass
class _Findings:
    fused: list[Row] = field(default_factory=list)
    stock: list[Row] = field(default_factory=list)
    as_written: list[Row] = field(default_factory=list)


def explain(model: nn.Module) -> str:
    """A report of which convolutions in `model` are fused, on which back end, and why not.

    It describes the model as it is now, with its mode and hooks, and doesn't run it.
    """
    findings = _Findings()
    _visit(checked(model, "explain"), "", findings)
    count = len(findings.fused) + len(findings.stock)
    lines = [
        f"{type(model).__name__}: {len(findings.fused)} of {count} convolutions fused",
        f"Back end: {_backend(model)}",
        *_section("Fused", findings.fused),
        *_section("Not fused", findings.stock),
        *_section("Forwards that run as written", findings.as_written),
    ]
    return "\n".join(lines)


def _section(title: str, rows: list[Row]) -> Iterator[str]:
    if rows:
        yield f"\n{title}:"
        width = max(len(path or "(model)") for path, _ in rows)
        yield from (f"  {path or '(model)':{width}}  {text}" for path, text in rows)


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


def _visit(module: Any, path: str, findings: _Findings, caller: str | None = None) -> None:
    """`caller` is the nearest enclosing module whose forward runs as written."""
    if isinstance(module, DilatedResidualBlock):
        findings.fused.append((path, "DilatedResidualBlock"))
        return
    reason = why_never_fused(module) or "atrous.fuse has not been called on it"
    if is_fused(module) and "forward" in vars(module):
        reason = "its forward was replaced on the instance"
    elif is_fused(module):
        analysis = analyse(module, module._atrous_base, _call(module))
        if analysis.obstacle is None:
            _visit_traced(module, path, analysis.blocks, analysis.refused, findings)
            return
        reason = analysis.obstacle
    if is_fused(module) or (not path and why_never_fused(module) is None):
        findings.as_written.append((path, reason))
        caller = path or "the model"
    elif caller is not None:
        reason = f"{caller} runs as written"
    if isinstance(module, nn.Conv1d):
        findings.stock.append((path, reason))
    for name, child in module.named_children():
        _visit(child, _join(path, name), findings, caller)


def _visit_traced(
    module: nn.Module, path: str, blocks: list[Block], refused: list[Node], findings: _Findings
) -> None:
    rows = [(findings.fused, block.conv, _describe(block)) for block in blocks]
    rows += [(findings.stock, node, str(node.obstacle)) for node in refused]
    paths = dict(module.named_modules(remove_duplicate=False))
    listed: set[nn.Module | None] = set()
    for section, node, text in rows:
        layer = paths.get(node.module)
        if layer not in listed or not isinstance(layer, nn.Conv1d):
            section.append((_join(path, node.module), text))
        listed.add(layer)
    for name, child in module.named_modules():
        if isinstance(child, DilatedResidualBlock):
            _visit(child, _join(path, name), findings)
            listed.add(child.conv)
        elif isinstance(child, nn.Conv1d) and child not in listed:
            findings.stock.append((_join(path, name), "the forward doesn't call it"))


def _call(module: Any) -> Call:
    """The latest call that was traced, or else tensors for the arguments without defaults."""
    latest: Call | None = module._atrous_programs.latest_call
    if latest is not None:
        return latest
    parameters = inspect.signature(module.forward).parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind is not p.VAR_KEYWORD]
    args = tuple(PLACEHOLDER for p in required if p.kind is not p.KEYWORD_ONLY)
    return args, {p.name: PLACEHOLDER for p in required if p.kind is p.KEYWORD_ONLY}


def _activation(node: Node | None) -> str | None:
    return None if node is None else f"leaky_relu({node.detail:g})" if node.detail else "relu"


def _describe(block: Block) -> str:
    conv = block.conv.detail
    options = [f"dilation {conv.dilation}"] if conv.dilation != 1 else []
    if conv.padding is not None:
        left, right = (a + b for a, b in zip(conv.padding, block.extra_padding, strict=True))
        options += [f"padding {left} and {right}"] if left != right else []
    steps = (
        "norm" if block.norm else None,
        _activation(block.pre),
        f"conv({', '.join(options)})" if options else "conv",
        _activation(block.mid),
        "add" if block.add else None,
        _activation(block.post),
    )
    notes = list(block.notes)
    if block.x.target is functional.pad and (mode := _padding_mode(block.x)) != "constant":
        notes.append(f"{mode} padding runs separately, in PyTorch")
    return "; ".join([", ".join(filter(None, steps)), *notes])


def _padding_mode(pad: Node) -> str:
    return str(pad.args[2] if len(pad.args) > 2 else pad.kwargs.get("mode", "constant"))
