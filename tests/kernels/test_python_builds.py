"""The extension builds for every Python, and an abi3 build runs on versions older than its own."""

import re
import runpy
import subprocess
import sysconfig
from pathlib import Path

import pytest
import setuptools

ROOT = Path(__file__).parents[2]
SOURCES = ROOT / "kernels/torchxb_kernels/native/csrc"
BINDINGS = sorted(SOURCES.glob("python/*.c"))
SINGLETONS = "NONE", "TRUE", "FALSE", "NOTIMPLEMENTED"


@pytest.fixture(scope="module")
def preprocessed(tmp_path_factory):
    """Each binding after the preprocessor, with a Python.h whose macros omit the reference."""
    folder = tmp_path_factory.mktemp("headers")
    macros = (f"#define Py_RETURN_{name} return borrowed_singleton\n" for name in SINGLETONS)
    (folder / "Python.h").write_text("".join(macros))
    command = "gcc", "-E", f"-I{folder}", f"-I{SOURCES}"
    assert len(BINDINGS) > 5
    return {path.name: subprocess.check_output([*command, path], text=True) for path in BINDINGS}


def test_no_singleton_is_returned_without_a_reference(preprocessed):
    faulty = re.compile(r"borrowed_singleton|return\s+Py_(None|True|False|NotImplemented)\b")
    assert not [name for name, text in preprocessed.items() if faulty.search(text)]
    assert "return Py_NewRef(Py_None)" in preprocessed["module.c"]


def test_python_h_comes_before_every_system_header(preprocessed):
    for name, text in preprocessed.items():
        entered = re.findall(r'^# 1 "(.+)" 1', text, re.MULTILINE)
        outside = [Path(path).name for path in entered if not Path(path).is_relative_to(SOURCES)]
        implicit = "stdc-predef.h", "<built-in>", "<command line>"  # The compiler adds these.
        assert next(header for header in outside if header not in implicit) == "Python.h", name


def test_no_format_string_has_a_length():
    """Built with the headers of 3.13 or later, `y#` and its like raise SystemError on 3.11."""
    strings = (s for path in BINDINGS for s in re.findall(r'"([^"\n]*)"', path.read_text()))
    assert not [string for string in strings if re.search(r"[szyuUt]#", string)]


@pytest.mark.parametrize("is_free_threaded", [False, True])
def test_only_a_python_with_a_gil_gets_the_limited_api(is_free_threaded, monkeypatch):
    declared = {}
    monkeypatch.setitem(sysconfig.get_config_vars(), "Py_GIL_DISABLED", int(is_free_threaded))
    monkeypatch.setattr(setuptools, "setup", declared.update)
    runpy.run_path(str(ROOT / "setup.py"))
    (extension,) = declared["ext_modules"]
    limits = (
        extension.py_limited_api,
        "Py_LIMITED_API" in dict(extension.define_macros),
        "bdist_wheel" in declared["options"],
    )
    assert limits == (not is_free_threaded,) * 3
