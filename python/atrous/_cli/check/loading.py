"""Runs a problem or a solution file the way a judge does: from a string."""

import ast
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from atrous._cli.check.verdict import Rejection


def read_source(path: Path) -> str:
    try:
        source = path.read_text("utf-8")
    except UnicodeDecodeError:
        raise Rejection("encoding", "the file is not UTF-8 text. Save it as UTF-8.") from None
    if "\0" in source:
        raise Rejection("encoding", "the file holds null bytes. Save it as UTF-8 text.")
    if source.startswith("\ufeff"):
        message = "the file starts with a byte-order mark, which to a judge is a syntax error."
        raise Rejection("encoding", f"{message} Save it as UTF-8 without one.", 1)
    return source


def compile_source(source: str, path: Path) -> CodeType:
    try:
        tree = ast.parse(source, str(path))
        code = compile(tree, str(path), "exec")
    except SyntaxError as error:
        raise _syntax_rejection(source, error) from None
    for node in tree.body:
        if isinstance(node, ast.ImportFrom) and node.module == "__future__":
            message = "a judge puts its own lines first, so `from __future__` is a syntax error."
            raise Rejection("syntax", message, node.lineno)
    return code


def _syntax_rejection(source: str, error: SyntaxError) -> Rejection:
    # Prose before a fence fails first, but the fence is the better clue.
    if fence := re.search(r"^[ \t]*```", source, re.MULTILINE):
        line = source.count("\n", 0, fence.start()) + 1
        if line >= (error.lineno or 1):
            hint = f"Line {line} is a Markdown fence: keep only the code between the fences."
            return Rejection("syntax", f"{error.msg}. {hint}", error.lineno)
    return Rejection("syntax", f"{error.msg}: {(error.text or '').strip()}", error.lineno)


def run_code(
    code: CodeType, module_name: str, given: Mapping[str, Any], *wanted: str
) -> dict[str, Any]:
    """The names after a run that starts with the `given` ones, and must define the `wanted`."""
    module = sys.modules[module_name] = ModuleType(module_name)
    names = vars(module)
    names |= {name: value for name, value in given.items() if name not in names}
    exec(code, names)
    for name in wanted:
        if not callable(names.get(name)):
            own = [n for n, v in names.items() if getattr(v, "__module__", "") == module_name]
            found = ", ".join(own) or "no class or function"
            raise Rejection("missing", f"the file does not define {name}. It defines {found}.")
    return names
