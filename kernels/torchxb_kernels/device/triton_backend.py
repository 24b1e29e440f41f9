"""Launches the Triton kernels, on CUDA and ROCm.

Note [Triton kernels take addresses]
Every argument is an int64 that is never specialised. So each kernel has one compiled variant, the
one that the self-check ran, and offsets can lead from one tensor into any other. A program reads
nothing that it wrote, which is why checks without a GPU can vouch for it.
"""

import os
from typing import Any

import torch
import triton
from torch import Tensor

from torchxb_kernels.device import AbsentError, Kernels, triton_fetch, triton_pixel, triton_rle
from torchxb_kernels.format import Kind
from torchxb_kernels.plan import MOST_FETCH_BYTES, FetchJob, Plan, Section

# Each kernel's warps, and the most registers for a thread. Of the four to six pairs tried on an
# H200, these were within 8% of the quickest. decode_pixels then spills a few registers, but with
# none spilled only one program fits a multiprocessor, and it takes a quarter to a third longer.
SHAPES = {"decode_tiles": (4, 128), "decode_pixels": (8, 128), "fetch_records": (2, 64)}

_FETCH_JOB_BYTES = 8 * len(FetchJob._fields)


def prepare(device: torch.device) -> Kernels:
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if device.type != "cuda" and not (device.type == "cpu" and is_interpreted):
        raise AbsentError("Triton needs a CUDA or ROCm device, or TRITON_INTERPRET=1 on the CPU")
    if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 3):  # which brought `tl.gather`
        raise AbsentError(
            f"it needs Triton 3.3 or later, which comes with torch 2.7, not {triton.__version__}"
        )
    tiles, pixels = Launcher(triton_rle.decode_tiles), Launcher(triton_pixel.decode_pixels)
    records = Launcher(triton_fetch.fetch_records)

    def decode(section: Section, plan: Tensor, source: Tensor, out: Tensor) -> None:
        launcher, at = pixels if section.kind == Kind.PIXEL_KEY else tiles, plan.data_ptr()
        launcher.launch(section.jobs, at, at + section.start, source.data_ptr(), out.data_ptr())

    def fetch(plan: Plan, staging: int, landing: Tensor) -> None:
        pieces = -(-plan.fetches_start // MOST_FETCH_BYTES)
        jobs = (plan.end - plan.fetches_start) // _FETCH_JOB_BYTES
        records.launch(pieces + jobs, staging, plan.fetches_start, landing.data_ptr())

    return Kernels(decode, reaches_any_tensor=True, fetch=None if torch.version.hip else fetch)


def compile_options(kernel: triton.JITFunction, is_hip: bool) -> dict[str, int]:
    """ROCm has no option to limit registers."""
    warps, registers = SHAPES[kernel.__name__]
    return {"num_warps": warps} | ({} if is_hip else {"maxnreg": registers})


class Launcher:
    """One kernel on one device. Calling the compiled kernel directly halves a launch's time."""

    def __init__(self, kernel: triton.JITFunction) -> None:
        self._kernel = kernel
        self._compiled: Any = None  # which stays None in Triton's interpreter

    def launch(self, programs: int, *addresses: int) -> None:
        if self._compiled is not None:
            self._compiled[programs, 1, 1](*addresses)
            return
        options = compile_options(self._kernel, bool(torch.version.hip))
        self._compiled = self._kernel[programs,](*addresses, **options)
