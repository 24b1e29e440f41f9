"""The Triton kernels that ship, interpreted for their values and compiled for real GPUs.

`make test-older-triton` runs the compiling tests on an older Triton too.
"""

import os
import re
import sys
from pathlib import Path

import pytest

from stand_ins import HERE, folder_of, run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("linux")]


def interpreted(*arguments):
    """Python in a process of its own, since Triton reads this setting when it is imported."""
    paths = os.pathsep.join([str(HERE), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": paths}
    return run(sys.executable, *arguments, env=environment, cwd=HERE.parents[1]).decode()


def test_the_interpreter_passes_the_conformance_suite():
    from known_batches import CASES

    report = interpreted("-m", "pytest", "-q", "-pno:cacheprovider", HERE / "test_conformance.py")
    assert f"\n{len(CASES) + 1} passed in" in report


def test_the_bounds_check_notices_a_planted_overrun(tmp_path):
    from torchxb_kernels.device import triton_rle

    source = Path(triton_rle.__file__).read_text()
    store = "values, mask=byte < length)"
    assert store in source
    (tmp_path / "planted.py").write_text(source.replace(store, store.replace("<", "<=")))
    script = f"""
import sys; sys.path.append({str(tmp_path)!r})
import planted, stand_ins, torch
from torchxb_kernels.device import triton_rle
for kernel in triton_rle.decode_tiles, planted.decode_tiles:
    with stand_ins.triton_bounds_checked():
        plan = torch.empty(11, dtype=torch.int64)
        plan[:] = torch.tensor([80, 1, 50, 50, 0, 50, 1, 0, 0, 0, 0])
        source, out = torch.empty(51, dtype=torch.uint8), torch.empty(50, dtype=torch.uint8)
        try:
            kernel[(1,)](*(tensor.data_ptr() for tensor in (plan, plan, source, out)))
            print("passed")
        except Exception as error:
            print("out of bounds" in repr(error) and "caught")
"""
    assert interpreted("-c", script).split() == ["passed", "caught"]


_FETCH = """
import stand_ins, torch
from torchxb_kernels.device import triton_backend
from torchxb_kernels.plan import Plan
for staged in 64, 4096, 4096 + 192:
    with stand_ins.triton_bounds_checked():
        sizes = 8192, staged + 48
        page, staging = (torch.empty(n, dtype=torch.uint8).random_(1, 256) for n in sizes)
        landing = torch.empty(8192 + 4128, dtype=torch.uint8).zero_()
        jobs = [[page.data_ptr() + 4096, 8192, 4096], [page.data_ptr() + 32, 8192 + 4096, 32]]
        staging[staged:] = torch.tensor(jobs).view(torch.uint8).flatten()
        plan = Plan(staged + 48, len(landing), staged, 4128, 0, False, [], [])
        triton_backend.prepare(torch.device("cpu")).fetch(plan, staging.data_ptr(), landing)
    gap = torch.zeros(8192 - staged, dtype=torch.uint8)
    print(torch.equal(landing, torch.cat([staging[:staged], gap, page[4096:], page[32:64]])))
"""


def test_the_fetch_copies_staging_and_each_job_and_no_more():
    assert interpreted("-c", _FETCH).split() == ["True"] * 3


_COUNT_SECTORS = """
import numpy as np, torch, torchxb
from triton.runtime.interpreter import InterpreterBuilder
from torchxb._delivery.device import self_check

def store(self, pointers, value, mask, *rest, real=InterpreterBuilder.create_masked_store):
    lanes = np.flatnonzero(mask.data)  # A warp has 32 neighbouring ones, as the last test holds.
    sectors.append(len(set(zip(lanes // 32, pointers.data[lanes] // 32))))
    return real(self, pointers, value, mask, *rest)

self_check.check, InterpreterBuilder.create_masked_store = lambda *_: None, store
for side in 64, 84:
    frame, sectors = np.indices((side, side, 3)).sum(0).astype(np.uint8), []
    buffer = torchxb.TensorBuffer(1, backend="triton", codec="pixel")
    buffer.add(frame)
    assert np.array_equal(buffer[0], frame) and len(sectors) == -(-side // 32)
    print(sum(sectors) / (frame.nbytes / 32))
"""


def test_channels_last_frames_are_stored_in_nearly_the_fewest_sectors():
    ratios = [float(line) for line in interpreted("-c", _COUNT_SECTORS).split()]
    assert ratios == pytest.approx([1, 4 / 3], abs=0.01)


# The widths of each kernel's stores, in bytes a thread.
STORES = {"decode_tiles": {1, 8}, "decode_pixels": {1, 4}, "fetch_records": {16}}


def compiled(name, target):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from torchxb_kernels.device import triton_backend, triton_fetch, triton_pixel, triton_rle

    kernel = (vars(triton_fetch) | vars(triton_pixel) | vars(triton_rle))[name]
    source = ASTSource(kernel, dict.fromkeys(kernel.arg_names, "i64"))
    options = triton_backend.compile_options(kernel, target[0] == "hip")
    return triton.compile(source, GPUTarget(*target), options)


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize("name", ["decode_tiles", "decode_pixels"])
def test_a_kernel_compiles_for_rocm_and_spills_nothing(name):
    code = compiled(name, ("hip", "gfx942", 64)).asm["amdgcn"]
    assert re.findall(r"\.vgpr_spill_count: *(\d+)", code) == ["0"]


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("name", STORES)
def test_a_kernel_compiles_to_few_registers_and_coalesced_stores(name, capability, tmp_path):
    kernel = compiled(name, ("cuda", capability, 32))
    (tmp_path / "kernel").write_bytes(kernel.asm["cubin"])
    cuobjdump = folder_of("triton") / "backends/nvidia/bin/cuobjdump"
    usage = run(cuobjdump, "-res-usage", tmp_path / "kernel").decode()
    assert int(re.search(r"STACK:(\d+)", usage)[1]) <= (72 if name == "decode_pixels" else 0)
    registers = int(re.search(r"REG:(\d+)", usage)[1]) * 32 * kernel.metadata.num_warps
    assert 2 * registers <= 1 << 16, "two programs must fit a multiprocessor"
    assert 2 * kernel.metadata.shared <= 48 << 10

    stores = re.findall(r"st\.global(?:\.v(\d))?\.b(\d+)", kernel.asm["ptx"])
    assert {int(count or 1) * int(bits) // 8 for count, bits in stores} == STORES[name]
    # A warp's threads take neighbouring elements of a flat tensor, one store's worth each.
    code = kernel.asm["ttgir"]
    layouts = re.findall(r"tt\.store .* tensor<\d+x!tt\.ptr<i(\d+)>, (#\w+)>", code)
    assert len(layouts) == code.count("tt.store ")
    for bits, layout in layouts:
        each = re.search(rf"{layout} = #ttg\.blocked<{{sizePerThread = \[(\d+)\]", code)[1]
        assert int(each) * int(bits) // 8 in STORES[name]
