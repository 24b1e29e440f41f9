"""The checks on the Metal source notice what they are for. test_conformance.py has its values."""

import subprocess

import pytest
import torch

import torchxb
from stand_ins import METAL_SHIM
from torchxb_kernels.device import metal

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("linux")]

SOURCE = metal.SOURCE.read_text(encoding="utf-8")
_NO_GENERIC_SPACE = "-__opencl_c_generic_address_space,-__opencl_c_pipes,-__opencl_c_device_enqueue"


def planted(right, wrong):
    assert SOURCE.count(right) == 1
    return SOURCE.replace(right, wrong)


@pytest.mark.parametrize(
    ("sanitizer", "right", "wrong", "report"),
    [
        ("address,undefined", "at < size;", "at <= size;", "AddressSanitizer|runtime error"),
        (
            "thread",
            "(tile + 1);\n    }\n    threadgroup_barrier(mem_flags::mem_threadgroup);",
            "(tile + 1);\n    }",
            "data race",
        ),
    ],
    ids=["overrun", "no barrier"],
)
def test_the_sanitizers_notice_a_planted_fault(
    machine, metal_stand_in, monkeypatch, sanitizer, right, wrong, report
):
    library = metal_stand_in(sanitizer)(planted(right, wrong))
    monkeypatch.setattr(torch.mps, "compile_shader", lambda _: library)
    with pytest.raises(RuntimeError, match=report):
        torchxb.TensorBuffer(1, device="mps", backend="metal")


def address_space_errors(source, folder):
    """OpenCL C++ has Metal's address spaces. Without its generic one, it is as strict."""
    (folder / "rle.clcpp").write_text(source)
    flags = ["-x", "clcpp", "-cl-std=clc++2021", "-target", "spir64", f"-I{METAL_SHIM}"]
    flags += ["-Xclang", f"-cl-ext={_NO_GENERIC_SPACE}", "-Wno-unknown-attributes"]
    command = [
        "clang-tidy",
        "--checks=-*,clang-analyzer-core.*",
        folder / "rle.clcpp",
        "--",
        *flags,
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    return done.stdout + done.stderr if done.returncode else None


def test_every_pointer_is_in_the_right_address_space(tmp_path):
    assert address_space_errors(SOURCE, tmp_path) is None
    wrong = planted("rank_of(threadgroup const Marks", "rank_of(device const Marks")
    assert "address space" in address_space_errors(wrong, tmp_path)
