"""Imports go down the layers and never up."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
# From the bottom up. A module may import its own part, and any part of a lower layer.
LAYERS = [
    ["torchxb_kernels"],
    ["torchxb._core"],
    ["torchxb._delivery"],
    ["torchxb._store"],
    ["torchxb._io"],
    ["torchxb._table"],
    ["torchxb._sampling", "torchxb._datasets"],
    ["torchxb._sharing"],
    ["torchxb._tensor"],
    ["torchxb"],  # The package's own __init__.py.
    ["torchxb.sb3", "torchxb.ray", "torchxb.torchrl"],
    ["torchxb.compat", "torchxb._cli"],
    ["torchxb.__main__"],
]
HEIGHTS = {part: height for height, layer in enumerate(LAYERS) for part in layer}


def modules():
    """The name and the file of every module that is installed."""
    for root, package in (ROOT, "torchxb"), (ROOT / "kernels", "torchxb_kernels"):
        for path in (root / package).rglob("*.py"):
            yield ".".join(path.relative_to(root).with_suffix("").parts), path


def part_of(name):
    """The entry of LAYERS that a dotted name lies in, or None for another library's."""
    first, *rest = name.split(".")
    part = ".".join([first, *rest[:1]])
    return part if part in HEIGHTS else first if first in HEIGHTS else None


def upward_imports(module, source):
    """Those inside functions and those for type checkers count too."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            names += [f"{base}.{alias.name}" for alias in node.names]
    own = part_of(module)
    others = [name for name in names if part_of(name) not in (None, own)]
    return [name for name in others if HEIGHTS[part_of(name)] >= HEIGHTS[own]]


def test_every_module_is_in_a_layer():
    assert [name for name, _ in modules() if part_of(name) == "torchxb"] == ["torchxb.__init__"]


def test_imports_go_down_the_layers():
    found = {name: upward_imports(name, path.read_bytes()) for name, path in modules()}
    assert {name: imports for name, imports in found.items() if imports} == {}


@pytest.mark.parametrize(
    ("module", "source"),
    [
        ("torchxb._core.field", "def late():\n    from torchxb._store.store import Store"),
        ("torchxb._store.store", "from .._io import archive"),
        ("torchxb._io.archive", "from torchxb import TensorBuffer"),
        ("torchxb.ray._buffer", "from torchxb import sb3"),
        ("torchxb_kernels.plan", "import torchxb._core.pages"),
    ],
)
def test_an_import_that_goes_up_or_across_is_found(module, source):
    assert len(upward_imports(module, source)) == 1
