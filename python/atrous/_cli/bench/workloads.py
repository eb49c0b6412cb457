"""The shapes to benchmark: shipped, from a file or from flags."""

import argparse
import json
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch

from atrous._cli.options import Shape, UsageError, given_sizes

_SHIPPED = Path(__file__).with_name("workloads.json")
_CPU_BATCH = 2


def choose_workloads(args: argparse.Namespace, device: torch.device) -> dict[str, Shape]:
    sizes = given_sizes(args)
    if sizes.keys() - {"batch"}:
        if args.workload or args.workloads_file:
            raise UsageError("give workloads or a shape, not both; only --batch goes with either")
        shape = Shape(**sizes)
        return {str(shape): shape}

    workloads = read_workloads(args.workloads_file or _SHIPPED)
    if args.workload:
        if unknown := [name for name in args.workload if name not in workloads]:
            raise UsageError(f"no workload {unknown[0]!r}; choose from {', '.join(workloads)}")
        workloads = {name: workloads[name] for name in args.workload}
    if device.type == "cpu" and not args.workloads_file:
        sizes.setdefault("batch", _CPU_BATCH)
    return {name: replace(shape, **sizes) for name, shape in workloads.items()}


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from None


def read_workloads(path: Path) -> dict[str, Shape]:
    entries = read_json(path)
    if not (isinstance(entries, list) and entries and all(isinstance(e, dict) for e in entries)):
        raise UsageError(f"{path} must hold a list of one or more objects")
    workloads = {}
    for number, entry in enumerate(entries, start=1):
        where = f"{path}, workload {number}"
        shape = _shape_of(entry, where)
        name = str(entry.get("name") or shape)
        if name in workloads:
            raise UsageError(f"{where}: the name {name!r} is used twice")
        workloads[name] = shape
    return workloads


def _shape_of(entry: dict[str, Any], where: str) -> Shape:
    keys = [field.name for field in fields(Shape)]
    if unknown := sorted(entry.keys() - {"name", *keys}):
        raise UsageError(f"{where}: unknown key {unknown[0]!r}; use name, {', '.join(keys)}")
    for key in keys:
        if key not in entry:
            raise UsageError(f"{where}: {key} is missing")
        size = entry[key]
        if type(size) not in (int, float) or size < 1 or size % 1 != 0:
            raise UsageError(f"{where}: {key} is {json.dumps(size)}, not a positive whole number")
    return Shape(*(int(entry[key]) for key in keys))
