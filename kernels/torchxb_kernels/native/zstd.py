"""Lets the C decoder call libzstd itself, without the GIL.

The zstandard package has two back ends. The default one hides its C functions, and its batch call
is experimental and missing from builds against a system's libzstd. The cffi one gives their
addresses, on every platform.
"""

import importlib

from torchxb_kernels.native import _native

# In the order of ZstdLibrary in zstd.h.
_FUNCTIONS = (
    "ZSTD_createDCtx",
    "ZSTD_freeDCtx",
    "ZSTD_decompressDCtx",
    "ZSTD_findFrameCompressedSize",
    "ZSTD_getFrameContentSize",
)


def link_zstd() -> None:
    """Without the cffi back end this does nothing, and decoding a zstd record warns."""
    try:
        backend = importlib.import_module("zstandard.backend_cffi")
    except ImportError:
        return
    functions = (backend.ffi.addressof(backend.lib, name) for name in _FUNCTIONS)
    _native.link_zstd(*(int(backend.ffi.cast("uintptr_t", function)) for function in functions))
