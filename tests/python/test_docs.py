"""Runs the manual's Python samples, a page at a time, and checks its commands and links."""

import re
import shlex
import sys
from pathlib import Path
from types import ModuleType

import pytest

from atrous._cli.main import build_parser

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
COMMAND = re.compile(
    r"^(?:\$ )?(?:atrous|python -m atrous) ((?:info|bench|check|export-model)\b.*)", re.M
)


def pages_with(pattern):
    pages = [page for page in PAGES if pattern.search(page.read_text("utf-8"))]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pages_with(SAMPLE)
def test_python_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "sample", module := ModuleType("sample"))
    text = page.read_text("utf-8")
    for sample in SAMPLE.finditer(text):
        lines_above = "\n" * text.count("\n", 0, sample.start(1))  # Errors name the page's line.
        exec(compile(lines_above + sample[1], str(page), "exec"), vars(module))


@pages_with(COMMAND)
def test_commands_have_only_real_options(page):
    for command in COMMAND.findall(page.read_text("utf-8").replace("\\\n", " ")):
        words = shlex.split(command, comments=True)
        assert build_parser().parse_args(words).command == words[0]


LINK = re.compile(r"\]\((?!https?:)([\w./-]+)[#)]")


@pages_with(LINK)
def test_links_lead_somewhere(page):
    links = LINK.findall(page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
