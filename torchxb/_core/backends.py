"""Names the back ends and chooses the host's. `_delivery.device.choice` does so for devices."""

import importlib
from functools import cache
from typing import Literal, NamedTuple, TypeAlias, cast, get_args

from torchxb._core.errors import warn_once
from torchxb_kernels import reference
from torchxb_kernels.interface import HostKernels
from torchxb_kernels.plan import Packer

Backend: TypeAlias = Literal["auto", "native", "numpy", "torch", "triton", "nvcomp", "metal"]
BACKENDS: tuple[Backend, ...] = get_args(Backend)


class DeviceBackend(NamedTuple):
    module: str  # in torchxb_kernels.device
    codecs: tuple[str, ...]  # whoever decodes rle also copies raw frames
    install: str = ""  # how to get its library


_TILED = ("rle", "pixel")
DEVICE_BACKENDS = {
    "torch": DeviceBackend("torch_backend", _TILED),
    "triton": DeviceBackend("triton_backend", _TILED, "pip install 'torchxb[triton]'"),
    "nvcomp": DeviceBackend(
        "nvcomp", ("lz4", "zstd"), "pip install 'torchxb[nvcomp-cu12]', or -cu13 for CUDA 13"
    ),
    "metal": DeviceBackend("metal", _TILED),
}

_HOW_TO_BUILD = "install a C compiler and Python's headers, then reinstall torchxb"


class BackendUnavailableError(RuntimeError):
    """A back end that was asked for by name cannot run here. The message says what it needs.

    >>> import torchxb
    >>> try:
    ...     torchxb.TensorBuffer(100, device="cpu", backend="metal")
    ... except torchxb.BackendUnavailableError:
    ...     print("Metal cannot decode for the CPU")
    Metal cannot decode for the CPU
    """

    __module__ = "torchxb"


def host_kernels(backend: str) -> HostKernels:
    if backend == "numpy":
        return reference
    try:
        # On Python 3.10, `import_module` always takes a global lock, which Ctrl-C can leave held.
        import torchxb_kernels.native as native

        return cast(HostKernels, native)
    except ImportError as error:
        problem = f"torchxb's C extension is missing ({error})"
        if backend == "native":
            raise BackendUnavailableError(f"{problem}: {_HOW_TO_BUILD}") from error
    warn_once(
        f"{problem}, so the NumPy back end runs instead. It is exact but much slower: "
        f"{_HOW_TO_BUILD}, or pass backend='numpy'."
    )
    return reference


@cache
def packer_of(host_backend: str) -> Packer:
    package = "native" if host_backend == "native" else "reference"
    return cast(Packer, importlib.import_module(f"torchxb_kernels.{package}.packer"))
