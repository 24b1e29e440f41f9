"""Hands page tables to the C mover."""

import numpy as np

from torchxb_kernels.interface import Array, Destination, Moved, Refs
from torchxb_kernels.native import _native
from torchxb_kernels.native.decoder import _describe
from torchxb_kernels.page_table import PageTable


def move(table: PageTable, refs: Refs, to: Destination, outs: list[Array]) -> Moved:
    moved = refs.copy()
    end, copies = _native.move(_describe(table), moved, to.head, to.shift, to.reach, outs, to.known)
    return Moved(moved, np.frombuffer(copies, np.int64).reshape(-1, 3), end)
