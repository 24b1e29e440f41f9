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


MISTAKES = """import torchxb, torchxb.sb3
torchxb.TensorBuffer(9, backend="triton", storage="device", max_bytes=64e6)
torchxb.TensorBuffer(9, backend="cuda")
torchxb.TensorBuffer(9, storage="disk")
torchxb.sb3.ReplayBuffer.load("a").sample(8).reward
torchxb.sb3.HerReplayBuffer.load("a").sample(8).observations.shape
def train(buffer: torchxb.sb3.RolloutBuffer) -> None: next(buffer.get(8)).advantage
"""


@pytest.mark.slow
def test_the_code_of_every_page_passes_mypy(tmp_path):
    for page in PAGES:  # Each file has the lines of its page.
        path = tmp_path / f"{page.stem.replace('-', '_')}_md.py"
        path.write_text(script(read(page)), encoding="utf-8")
    (tmp_path / "mistakes.py").write_text(MISTAKES)
    # The project's own settings find its source, and know which libraries have no types.
    lenient = "--allow-untyped-defs", "--allow-untyped-calls", "--allow-any-generics"
    # As for a user, only the pages are reported on. `make lint` checks the source, strictly.
    quiet = "--follow-imports=silent", "--no-error-summary"
    command = [sys.executable, "-m", "mypy", *lenient, *quiet, *tmp_path.iterdir()]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    places = [Path(place).name for place in re.findall(r"^(.*): error:", result.stdout, re.M)]
    assert places == [f"mistakes.py:{line}" for line in range(3, 8)], result.stdout + result.stderr
