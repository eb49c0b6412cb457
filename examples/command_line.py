"""What the examples' command lines share."""

import argparse
import functools
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path

import torch


def add_device(parser: argparse.ArgumentParser) -> None:
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument(
        "--device", type=device, default=default, help="cpu or cuda; default: cuda, if there is one"
    )


def add_explain(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--explain", action="store_true", help="say what ran in atrous's kernels, on stderr"
    )


def device(name: str) -> torch.device:
    if name not in ("cpu", "cuda"):
        raise argparse.ArgumentTypeError(f"it must be cpu or cuda, not {name}")
    if name == "cuda" and not torch.cuda.is_available():
        raise argparse.ArgumentTypeError("PyTorch sees no GPU")
    return torch.device(name)


def new_file(name: str) -> Path:
    path = Path(name)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{name} must be a file in a folder that exists")
    return path


def picture(name: str) -> Path:
    if Path(name).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"{name} must end in .png, .svg or .pdf")
    return new_file(name)


def reporting_errors(main: Callable[[], None]) -> Callable[[], None]:
    """Bad input ends the program with one line, and no traceback."""

    @functools.wraps(main)
    def wrapped() -> None:
        try:
            main()
            sys.stdout.flush()
        except BrokenPipeError:  # As when `head` has had enough.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # For the last flush.
            sys.exit(128 + signal.SIGPIPE)
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)
        except (OSError, ValueError) as error:
            sys.exit(f"Error: {error}")

    return wrapped
