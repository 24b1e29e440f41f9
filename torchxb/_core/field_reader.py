"""The part of a compressed field that reading needs."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchxb._core.codecs import expand
from torchxb._core.lock import Guard
from torchxb_kernels.interface import Array, HostKernels, Refs
from torchxb_kernels.page_table import PageTable


@dataclass(frozen=True)
class FieldSpec:
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    capacity: int  # This counts items.
    streams: int

    @property
    def item_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class FieldReader:
    """Decodes items from a `Field`'s own pages, or from pages that another process packed."""

    def __init__(
        self, spec: FieldSpec, table: PageTable, kernels: HostKernels, guard: Guard
    ) -> None:
        self.spec = spec
        self.table = table
        self.kernels = kernels
        self.guard = guard

    def decode(self, refs: list[Refs], outs: list[Array]) -> None:
        """Decodes each contiguous array of references into its output."""
        if len(refs) == 2 and refs[0].size == refs[1].size:  # Frames that they share decode once.
            self.kernels.decode(self.table, refs, outs, expand)
            return
        for column, out in zip(refs, outs, strict=True):
            self.kernels.decode(self.table, [column], [out], expand)
