"""Runs the Python blocks of README.md and of every page in docs/.

A page's blocks run in order and share their names. A comment on the line above a block says what else it needs, as in
`<!-- needs: gpu, download -->`:

- gpu: runs with the GPU tests, after the page's blocks that need less.
- download: the same, where MOECORE_TEST_DOWNLOADS=1 allows the network.
- torchrun: the page's blocks with this mark, and no others, make one script for two processes.
"""

import os
import re
import runpy
import sys
import types
from pathlib import Path

import pytest
import torch

from tests.ranks import run_script

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^(?:<!-- needs: ([^\n]*?) -->\n+)?```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
MARKS = {
    "gpu": [pytest.mark.gpu],
    "download": [
        pytest.mark.skipif(os.environ.get("MOECORE_TEST_DOWNLOADS") != "1", reason="MOECORE_TEST_DOWNLOADS=1")
    ],
    "torchrun": [],
}


def blocks(text):
    """Each block's needs, first line number and code."""
    return [
        (frozenset(re.findall(r"[^,\s]+", match[1] or "")), text.count("\n", 0, match.start(2)), match[2])
        for match in BLOCK.finditer(text)
    ]


def script(text, needs):
    """The blocks that `needs` allows, each on the lines that it has in the page, so that tracebacks point there."""
    source = ""
    for wanted, line, code in blocks(text):
        if wanted <= needs and ("torchrun" in wanted) == ("torchrun" in needs):
            source += "\n" * (line - source.count("\n")) + code
    return source


def cases():
    for page in ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")):
        for needs in dict.fromkeys(needs for needs, _, _ in blocks(page.read_text(encoding="utf-8"))):
            marks = [mark for need in needs for mark in MARKS.get(need, [])]
            yield pytest.param(page, needs, marks=marks, id="-".join((page.stem, *sorted(needs))))


@pytest.mark.parametrize(("page", "needs"), list(cases()))
def test_the_python_blocks_run(page, needs, tmp_path, monkeypatch):
    assert needs <= MARKS.keys(), f"a block can need only {', '.join(MARKS)}"
    source = script(page.read_text(encoding="utf-8"), needs)
    monkeypatch.chdir(tmp_path)
    if "torchrun" in needs:
        Path("page.py").write_text(source, encoding="utf-8")
        run_script(2, tmp_path / "output", tmp_path / "page.py")
    else:
        module = types.ModuleType("page")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        torch.manual_seed(0)
        exec(compile(source, page, "exec"), vars(module))


def test_the_reference_is_current():
    page = runpy.run_path(str(ROOT / "docs/reference.py"))["page"]()
    stored = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    assert stored == page, "python docs/reference.py > docs/reference.md"


def test_links_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for page in *ROOT.glob("*.md"), *ROOT.glob("docs/*.md"):
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8")):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_marks_choose_the_blocks():
    text = "```python\na\n```\n<!-- needs: gpu -->\n```python\nb\n```\n<!-- needs: torchrun -->\n\n```python\nc\n```\n"
    assert script(text, frozenset()) == "\na\n"
    assert script(text, {"gpu"}).split("\n") == ["", "a", "", "", "", "b", ""]
    assert script(text, {"torchrun"}).split() == ["c"]
