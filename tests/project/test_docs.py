"""The manual's code runs, and its links lead somewhere."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCED = re.compile(r"^( *)```([^\n`]*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


def read(page):
    return page.read_text(encoding="utf-8")


def script(text):
    """The `python` blocks, each on the lines where it stands, so that a traceback points at it."""
    code = ""
    for block in FENCED.finditer(text):
        if block[2].strip() == "python":
            code += "\n" * (text.count("\n", 0, block.start(3)) - code.count("\n"))
            code += textwrap.dedent(block[3])
    return code


def run(text, folder):
    path = folder / "page.py"
    path.write_text(script(text), encoding="utf-8")
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "MPLBACKEND": "agg"}
    options = {"capture_output": True, "text": True, "timeout": 600}
    return subprocess.run([sys.executable, path], cwd=folder, env=environment, **options)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if script(read(p))], ids=lambda p: p.name)
def test_the_code_of_a_page_runs(page, tmp_path):
    result = run(read(page), tmp_path)
    assert result.returncode == 0, f"page.py has the lines of {page}:\n{result.stderr[-4000:]}"


def test_blocks_share_a_namespace_and_a_fault_shows_its_line(tmp_path):
    text = "```python\nx = 0\n```\n```py\nnot run\n```\n- Then:\n  ```python\n  1 / x\n  ```\n"
    result = run(text, tmp_path)
    assert result.returncode == 1
    assert "line 9," in result.stderr
    assert "ZeroDivisionError" in result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCED.sub("", read(page)))
    broken = []
    for link in re.findall(r"\]\((?![a-z]+:)([^)\s]+)\)", prose):
        name, _, anchor = link.partition("#")
        target = (page.parent / name).resolve() if name else page
        if not target.exists() or (anchor and target in PAGES and anchor not in anchors(target)):
            broken.append(link)
    assert not broken
