"""Ways to run the kernels that ship with no device: each does its vendor's part on the CPU."""

import ctypes
import re
import subprocess
import weakref
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import lz4.block
import numpy as np
import torch
import zstandard
from torch.overrides import TorchFunctionMode

HERE = Path(__file__).parent
METAL_SHIM = HERE / "metal_shim"


def run(*command, **options):
    """The command's output. If it fails, so does the test, with what it said."""
    done = subprocess.run([*map(str, command)], capture_output=True, **options)
    assert done.returncode == 0, (done.stderr + done.stdout[-4000:]).decode(errors="replace")
    return done.stdout


def folder_of(package):
    return Path(find_spec(package).origin).parent


def _for_c(decompress):
    """A `Decode` of nvcomp_stand_in.c. A record that does not decode gives no bytes."""

    @ctypes.CFUNCTYPE(ctypes.c_size_t, *[ctypes.c_void_p, ctypes.c_size_t] * 2)
    def decode(record, size, out, room):
        try:
            frame = decompress(ctypes.string_at(record, size), room)[:room]
        except (lz4.block.LZ4BlockError, zstandard.ZstdError):
            return 0
        ctypes.memmove(out, frame, len(frame))
        return len(frame)

    return decode


_NVCOMP_DECODERS = {
    "decode_LZ4": _for_c(lz4.block.decompress),
    "decode_Zstd": _for_c(zstandard.decompress),
}


def build_nvcomp(folder, *flags):
    headers = folder_of("nvidia.libnvcomp") / "include"
    cuda_headers = folder_of("triton") / "backends/nvidia/include"
    path = folder / "libnvcomp.so"
    run(
        *("gcc", "-shared", "-fPIC", f"-I{headers}", f"-I{cuda_headers}", *flags),
        *(HERE / "nvcomp_stand_in.c", "-o", path),
    )
    library = ctypes.CDLL(path)
    for name, decode in _NVCOMP_DECODERS.items():
        ctypes.c_void_p.in_dll(library, name).value = ctypes.cast(decode, ctypes.c_void_p).value
    return library


class MetalLibrary:
    """What `torch.mps.compile_shader` returns, built as C++ under a sanitizer."""

    def __init__(self, source, folder, sanitizer):
        # C++ has no address spaces: memory that a threadgroup shares has to be called static.
        source, shared = re.subn(r"^    threadgroup ", "    static ", source, flags=re.MULTILINE)
        assert shared
        kernel, self.program = folder / "kernel.h", folder / "run"
        kernel.write_text(source)
        run(
            *("g++", "-std=c++20", "-O1", "-g", "-pthread", "-Wno-attributes", f"-I{METAL_SHIM}"),
            *(f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all", f'-DKERNEL="{kernel}"'),
            *(METAL_SHIM / "run.cpp", "-o", self.program),
        )

    def decode_tiles(self, *tensors, **sizes):
        self._launch("tiles", *tensors, **sizes)

    def decode_pixels(self, *tensors, **sizes):
        self._launch("pixels", *tensors, **sizes)

    def _launch(self, kernel, *tensors, threads, group_size):
        assert type(threads) is type(group_size) is int  # torch refuses NumPy's
        assert all(t.is_contiguous() and t.device.type == "mps" for t in tensors)
        with torch._C.DisableTorchFunction():
            arrays = [tensor.numpy() for tensor in tensors]
        out = run(
            *(self.program, kernel, threads, group_size, *(array.nbytes for array in arrays)),
            input=b"".join(array.tobytes() for array in arrays),
        )
        arrays[-1][:] = np.frombuffer(out, np.uint8)


@contextmanager
def triton_bounds_checked():
    """Triton's interpreter follows any pointer. In here a kernel may only touch the tensors that
    were made in here and are still alive."""
    from triton.runtime.interpreter import InterpreterBuilder

    storages = weakref.WeakSet()

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if getattr(function, "__name__", "") in ("empty", "new_empty", "empty_like"):
                storages.add(result.untyped_storage())
            return result

    def check(pointers, mask):
        at = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        size = pointers.get_element_ty().primitive_bitwidth // 8
        inside = [(s.data_ptr() <= at) & (at + size <= s.data_ptr() + s.nbytes()) for s in storages]
        assert np.any(inside, axis=0).all(), "out of bounds"

    def load(self, pointers, mask, *rest, real=InterpreterBuilder.create_masked_load):
        check(pointers, mask)
        return real(self, pointers, mask, *rest)

    def store(self, pointers, value, mask, *rest, real=InterpreterBuilder.create_masked_store):
        check(pointers, mask)
        return real(self, pointers, value, mask, *rest)

    with (
        Watch(),
        mock.patch.multiple(InterpreterBuilder, create_masked_load=load, create_masked_store=store),
    ):
        yield
