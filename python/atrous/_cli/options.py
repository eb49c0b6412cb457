"""Command-line options that several commands share."""

import argparse
from dataclasses import dataclass, fields
from pathlib import Path

import torch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class UsageError(Exception):
    """A bad call, shown to the user without a traceback."""


@dataclass(frozen=True)
class Shape:
    batch: int = 16
    channels: int = 64
    length: int = 1024
    kernel_size: int = 3
    dilation: int = 2

    @property
    def of_input(self) -> tuple[int, int, int]:
        return self.batch, self.channels, self.length

    @property
    def of_block(self) -> tuple[int, int, int]:
        return self.channels, self.kernel_size, self.dilation

    def __str__(self) -> str:
        return "{}x{}x{} k{} d{}".format(*self.of_input, self.kernel_size, self.dilation)

    def require_batch_statistics(self) -> None:
        if self.batch * self.length == 1:
            raise UsageError("batch statistics need more than one value a channel")


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def add_shape_arguments(parser: argparse.ArgumentParser, description: str) -> None:
    group = parser.add_argument_group("shape", description)
    for field in fields(Shape):
        flag = "--" + field.name.replace("_", "-")
        group.add_argument(flag, type=positive_int, metavar="N", help=f"default {field.default}")


def given_sizes(args: argparse.Namespace) -> dict[str, int]:
    """The shape flags that the user gave."""
    sizes = {field.name: getattr(args, field.name) for field in fields(Shape)}
    return {name: size for name, size in sizes.items() if size is not None}


def add_device_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU, if any")
    parser.add_argument(
        "--no-tf32", dest="tf32", action="store_false", help="full fp32 accuracy on a GPU"
    )


def choose_device(name: str | None) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise UsageError("--device cuda: PyTorch sees no GPU")
    return torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))


def require_file_path(path: Path) -> None:
    """Refuses an output path before the work that would be lost."""
    if path.is_dir():
        raise UsageError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        raise UsageError(f"cannot write {path}: there is no folder {path.parent}")
