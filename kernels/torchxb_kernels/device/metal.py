"""rle and pixel on Apple's GPUs. The kernels are in decode.metal."""

from functools import cache
from importlib.resources import files
from typing import Any

import torch
from torch import Tensor

from torchxb_kernels.device import AbsentError, Kernels
from torchxb_kernels.format import Kind
from torchxb_kernels.plan import Section

SOURCE = files(__package__) / "decode.metal"
_THREADS_PER_TILE = 128  # THREADS, there


def prepare(device: torch.device) -> Kernels:
    if device.type != "mps":
        raise AbsentError("Metal needs device='mps', on a Mac")
    if not hasattr(torch.mps, "compile_shader"):
        raise AbsentError(f"Metal kernels need torch 2.7 or later, not {torch.__version__}")

    @cache
    def library() -> Any:
        return torch.mps.compile_shader(SOURCE.read_text(encoding="utf-8"))

    def decode(section: Section, plan: Tensor, source: Tensor, out: Tensor) -> None:
        is_pixel = section.kind == Kind.PIXEL_KEY
        kernel = library().decode_pixels if is_pixel else library().decode_tiles
        threads, jobs = section.jobs * _THREADS_PER_TILE, plan[section.start :]
        kernel(plan, jobs, source, out, threads=threads, group_size=_THREADS_PER_TILE)

    return Kernels(decode)
