"""Names the back ends and chooses the host's. `_delivery.device.choice` does so for devices."""

import importlib
from functools import cache
from typing import Literal, TypeAlias, cast, get_args

from torchxb._core.errors import warn_once
from torchxb_kernels import reference
from torchxb_kernels.interface import HostKernels
from torchxb_kernels.plan import Packer

Backend: TypeAlias = Literal["auto", "native", "numpy", "torch", "triton", "nvcomp", "metal"]
BACKENDS: tuple[Backend, ...] = get_args(Backend)

# Each device back end's module in torchxb_kernels.device, and how to install its library.
DEVICE_BACKENDS = {
    "torch": ("torch_rle", ""),
    "triton": ("triton_rle", "pip install 'torchxb[triton]'"),
    "nvcomp": ("nvcomp", "pip install 'torchxb[nvcomp-cu12]', or -cu13 for CUDA 13"),
    "metal": ("metal_rle", ""),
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
        return cast(HostKernels, importlib.import_module("torchxb_kernels.native"))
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
