"""The library's C++ sources, with their includes resolved."""

import re
from collections.abc import Iterable
from pathlib import Path

import atrous

_INCLUDE = re.compile(r'^#include "([^"]+)".*\n', re.MULTILINE)
_LITERAL_OR_COMMENT = re.compile(
    r"""("(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])')"""
    r"|^[ \t]*//[^\n]*\n|[ \t]*//[^\n]*|/\*.*?\*/",
    re.DOTALL | re.MULTILINE,
)


def root() -> Path:
    """The folder that holds include/ and src/: inside a wheel, or else the source tree."""
    package = Path(atrous.__file__).parent
    shipped = package / "_sources"
    return shipped if shipped.is_dir() else package.parents[1]


def closure(*paths: Path) -> list[Path]:
    """These files and all that they include by quoted name, each after its own includes."""
    ordered: dict[Path, None] = {}

    def visit(path: Path) -> None:
        if path not in ordered:
            for name in _INCLUDE.findall(path.read_text("utf-8")):
                visit(_resolve(name, path))
            ordered[path] = None

    for path in paths:
        visit(path.resolve())
    return list(ordered)


def _resolve(name: str, includer: Path) -> Path:
    for folder in (includer.parent, root() / "include", root() / "src"):
        if (folder / name).is_file():
            return (folder / name).resolve()
    raise FileNotFoundError(f"{includer} includes {name}, which is missing")


def concatenate(paths: Iterable[Path]) -> str:
    """One translation unit. Comments go, because judges reject some English words anywhere."""
    text = "\n".join(path.read_text("utf-8") for path in paths)
    text = _INCLUDE.sub("", text).replace("#pragma once\n", "")
    text = _LITERAL_OR_COMMENT.sub(lambda match: match[1] or "", text)
    return re.sub(r"\n{3,}", "\n\n", text).strip() + "\n"
