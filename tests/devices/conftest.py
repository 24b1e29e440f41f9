"""The machines that device tests run on: real, simulated, or with a kernel emulated."""

import os
import sys

import pytest
import torch

from torchxb._core import errors as _errors
from torchxb._delivery.device import choice

pytest.register_assert_rewrite("simulation", "stand_ins")


@pytest.fixture
def linux():
    if sys.platform != "linux":
        pytest.skip("Triton, nvCOMP and the stand-ins are for Linux")


@pytest.fixture
def afresh(monkeypatch):
    """No back end has been examined, and no warning given."""
    monkeypatch.setattr(_errors, "_warned", set())
    monkeypatch.setattr(choice, "_problems", {})
    choice._prepare.cache_clear()
    yield
    choice._prepare.cache_clear()


@pytest.fixture
def need():
    """Skips without a real device or back end, or fails if TORCHXB_REQUIRE_DEVICES names it."""
    devices = {"cuda": "cuda", "triton": "cuda", "nvcomp": "cuda", "mps": "mps", "metal": "mps"}

    def need(name, is_present=None):
        if is_present is None:
            is_present = (torch.backends.mps if name == "mps" else torch.cuda).is_available()
        named = os.environ.get("TORCHXB_REQUIRE_DEVICES", "").replace(",", " ").split()
        if unknown := set(named) - devices.keys():
            pytest.fail(f"TORCHXB_REQUIRE_DEVICES takes {list(devices)}, not {unknown}")
        if not is_present and name in (*named, *map(devices.get, named)):
            pytest.fail(f"TORCHXB_REQUIRE_DEVICES asks for {name}, which is not here")
        if not is_present:
            pytest.skip(f"no {name}")

    return need


@pytest.fixture(scope="session")
def nvcomp_stand_in(tmp_path_factory):
    from stand_ins import build_nvcomp

    return build_nvcomp(tmp_path_factory.mktemp("nvcomp"))


@pytest.fixture(scope="session")
def metal_stand_in(tmp_path_factory):
    """Gives a `compile_shader` for a sanitizer."""
    from functools import cache

    from stand_ins import MetalLibrary

    @cache
    def build(sanitizer, source):
        return MetalLibrary(source, tmp_path_factory.mktemp("metal"), sanitizer)

    return lambda sanitizer: lambda source: build(sanitizer, source)


@pytest.fixture
def machine(linux, afresh, monkeypatch, request):
    """See simulation.py. It has nvCOMP's stand-in, and a Metal compiler only if a test adds one."""
    from simulation import Machine

    library = request.getfixturevalue("nvcomp_stand_in")
    monkeypatch.setattr("nvidia.libnvcomp.load_library", lambda: library)
    monkeypatch.setattr(torch.mps, "compile_shader", None, raising=False)
    with Machine() as machine:
        machine.install(monkeypatch)
        yield machine
        machine.catch_up()


@pytest.fixture(params=["simulated cuda:1", "simulated mps", "real cuda", "real mps"])
def device(request, monkeypatch, need):
    """Each sort of device that a buffer may be given, with the back ends that it would choose."""
    where, name = request.param.split()
    if where == "real":
        need(name)
    else:
        request.getfixturevalue("machine")
        monkeypatch.setattr(choice, "_PREFERRED", ("triton", "torch", "nvcomp"))  # no Metal
    return torch.device(name)
