"""Reads and writes VCF files through pysam, with a progress bar."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import pysam
from rich import progress
from rich.console import Console


@contextmanager
def reading(
    source: str, *, show_progress: bool
) -> Iterator[tuple[pysam.VariantHeader, Iterator[pysam.VariantRecord]]]:
    """The header and records of a VCF or BCF file, compressed or not, or of "-"."""
    with ExitStack() as stack:
        file = sys.stdin.buffer if source == "-" else stack.enter_context(open(source, "rb"))
        try:
            variants = stack.enter_context(pysam.VariantFile(file))
        except ValueError as error:
            raise ValueError(
                f"{source} has no valid VCF header. It must start with ##fileformat, without a "
                "byte-order mark, and end with a tab-separated #CHROM line"
            ) from error
        except OSError as error:
            raise OSError(f"can't read {source}: {error}") from error
        bar = stack.enter_context(_progress_bar(show_progress))
        yield variants.header, _records(source, variants, file, bar)


def _progress_bar(show: bool) -> progress.Progress:
    console = Console(stderr=True)
    return progress.Progress(
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.description}"),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not (show and console.is_terminal),
    )


def _records(
    source: str, variants: pysam.VariantFile, file: BinaryIO, bar: progress.Progress
) -> Iterator[pysam.VariantRecord]:
    size = os.fstat(file.fileno()).st_size if file.seekable() else None
    task = bar.add_task("", total=size)
    count = 0
    try:
        for count, record in enumerate(variants, 1):
            if count % 64 == 1:
                # pysam reads through a copy of the descriptor, which shares its position.
                done = os.lseek(file.fileno(), 0, os.SEEK_CUR) if size else None
                bar.update(task, completed=done, description=f"{count:,} records")
            yield record
    except (OSError, ValueError) as error:
        raise ValueError(
            f"can't read record {count + 1} of {source}: it is blank, cut short, corrupt, or not "
            "split into the header's columns by tabs"
        ) from error


@contextmanager
def writing(path: Path | None) -> Iterator[Any]:
    """A binary file, with bgzip if its name ends in .gz. A failed run leaves an old one whole."""
    if path is None:
        yield sys.stdout.buffer
        return
    target = path.resolve()
    is_device = path.exists() and not path.is_file()
    partial = path if is_device else target.with_name(f"{target.name}.{os.getpid()}.partial")
    is_compressed = path.suffix.lower() in (".gz", ".bgz")
    try:
        partial.touch()  # BGZFile doesn't report a file that it can't create.
        with (
            pysam.BGZFile(str(partial), "wb", None) if is_compressed else partial.open("wb") as file
        ):
            yield file
        if not is_device:
            partial.replace(target)
    finally:
        if not is_device:
            partial.unlink(missing_ok=True)
