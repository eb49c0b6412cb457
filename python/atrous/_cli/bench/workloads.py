"""The layers to benchmark: shipped, from a file or from flags."""

import argparse
import json
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch

from atrous._cli.bench.operations import DEFAULT_OPERATION, OPERATIONS
from atrous._cli.options import Shape, UsageError, given_sizes

_SHIPPED = Path(__file__).with_name("workloads.json")
_CPU_BATCH = 2


@dataclass(frozen=True)
class Workload:
    shape: Shape
    operation: str

    def __str__(self) -> str:
        suffix = "" if self.operation == DEFAULT_OPERATION else f" {self.operation}"
        return f"{self.shape}{suffix}"


def choose_workloads(args: argparse.Namespace, device: torch.device) -> dict[str, Workload]:
    sizes = given_sizes(args)
    if sizes.keys() - {"batch"}:
        if args.workload or args.workloads_file:
            raise UsageError("give workloads or a shape, not both; only --batch goes with either")
        workload = Workload(Shape(**sizes), args.operation or DEFAULT_OPERATION)
        return {str(workload): workload}

    workloads = read_workloads(args.workloads_file or _SHIPPED)
    if args.workload:
        if unknown := [name for name in args.workload if name not in workloads]:
            raise UsageError(f"no workload {unknown[0]!r}; choose from {', '.join(workloads)}")
        workloads = {name: workloads[name] for name in args.workload}
    if device.type == "cpu" and not args.workloads_file:
        sizes.setdefault("batch", _CPU_BATCH)
    return {
        name: Workload(replace(listed.shape, **sizes), args.operation or listed.operation)
        for name, listed in workloads.items()
    }


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from None


def read_workloads(path: Path) -> dict[str, Workload]:
    entries = read_json(path)
    if not (isinstance(entries, list) and entries and all(isinstance(e, dict) for e in entries)):
        raise UsageError(f"{path} must hold a list of one or more objects")
    workloads = {}
    for number, entry in enumerate(entries, start=1):
        where = f"{path}, workload {number}"
        workload = _workload_of(entry, where)
        name = str(entry.get("name") or workload)
        if name in workloads:
            raise UsageError(f"{where}: the name {name!r} is used twice")
        workloads[name] = workload
    return workloads


def _workload_of(entry: dict[str, Any], where: str) -> Workload:
    keys = [field.name for field in fields(Shape)]
    known = ["name", "operation", *keys]
    if unknown := sorted(entry.keys() - known):
        raise UsageError(f"{where}: unknown key {unknown[0]!r}; use {', '.join(known)}")
    for key in keys:
        if key not in entry:
            raise UsageError(f"{where}: {key} is missing")
        size = entry[key]
        if type(size) not in (int, float) or size < 1 or size % 1 != 0:
            raise UsageError(f"{where}: {key} is {json.dumps(size)}, not a positive whole number")
    operation = entry.get("operation", DEFAULT_OPERATION)
    if not isinstance(operation, str) or operation not in OPERATIONS:
        choices = ", ".join(OPERATIONS)
        raise UsageError(f"{where}: operation is {json.dumps(operation)}; choose from {choices}")
    return Workload(Shape(*(int(entry[key]) for key in keys)), operation)
