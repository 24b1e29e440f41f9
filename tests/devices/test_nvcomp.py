"""The calls into nvCOMP: the real library checks their form, and a stand-in their values."""

import ctypes
import sys

import pytest
import torch

import torchxb
from oracle import assert_same_bits
from stand_ins import build_nvcomp, run
from toys import sprite_stacks

pytestmark = pytest.mark.usefixtures("linux")

# With no GPU the library checks its arguments and then fails in CUDA. With one it would read them.
_CALL_THE_REAL_LIBRARY = """
from types import SimpleNamespace
from unittest import mock
import torch
from nvidia import libnvcomp
from torchxb_kernels.device import nvcomp
from torchxb_kernels.format import Kind
from torchxb_kernels.plan import Section

torch.cuda.current_stream = lambda device: SimpleNamespace(cuda_stream=0)
decode = nvcomp.bind(libnvcomp.load_library()).decode
plan = torch.tensor([0, 20, 0, 64]).view(torch.uint8)
source, out = torch.zeros(2, 64, dtype=torch.uint8)
for address in (lambda t, real=torch.Tensor.data_ptr: real(t)), (lambda t: 0), (lambda t: 4097):
    for kind in Kind.LZ4, Kind.ZSTD:
        with mock.patch.object(torch.Tensor, "data_ptr", address):
            try:
                decode(Section(kind, 0, 1, 64, 1, 1), plan, source, out)
            except nvcomp.NvcompError as error:
                print(str(error).split()[0].removeprefix("nvcompBatched"), error.status)
"""
_CUDA_ERROR, _INVALID_VALUE, _MISALIGNED = 1000, 10, 17


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU would follow these host pointers")
def test_the_real_library_takes_our_call_and_refuses_bad_ones():
    said = run(sys.executable, "-c", _CALL_THE_REAL_LIBRARY).decode().splitlines()
    statuses = _CUDA_ERROR, _INVALID_VALUE, _MISALIGNED
    assert said == [f"{c}DecompressAsync {s}" for s in statuses for c in ("LZ4", "Zstd")]


@pytest.mark.parametrize("codec", ["lz4", "zstd"])
def test_version_5_has_its_own_way_to_size_scratch(machine, monkeypatch, tmp_path, codec):
    library = build_nvcomp(tmp_path, "-DAS_VERSION_5")
    assert hasattr(library, "nvcompBatchedZstdDecompressGetTempSizeAsync")
    monkeypatch.setattr("nvidia.libnvcomp.load_library", lambda: library)
    buffer = torchxb.TensorBuffer(5, device="cuda", backend="nvcomp", codec=codec)
    buffer.extend(frames := sprite_stacks(5))
    assert_same_bits(buffer[:].cpu().numpy(), frames)


def test_a_failed_batch_is_reported_by_a_later_one_with_no_wait(machine, nvcomp_stand_in):
    buffer = torchxb.TensorBuffer(5, device="cuda", backend="nvcomp", codec="lz4")
    buffer.extend(sprite_stacks(5))
    buffer.sample(2)
    machine.count_afresh()
    reported = ctypes.c_int.in_dll(nvcomp_stand_in, "reported")
    reported.value = 12
    try:
        buffer.sample(2)
    finally:
        reported.value = 0
    buffer.sample(2)  # the device has not got that far
    machine.catch_up()
    with pytest.raises(RuntimeError, match=r"status 12: .*an earlier batch had wrong bytes"):
        buffer.sample(2)
    assert machine.syncs == 0


def test_a_library_that_does_not_load_is_named(machine, monkeypatch):
    monkeypatch.setattr("nvidia.libnvcomp.load_library", lambda: None)
    with pytest.raises(RuntimeError, match="installed, but its library does not load"):
        torchxb.TensorBuffer(5, device="cuda", backend="nvcomp")
