"""Selects rows of columns, decoding nothing. `torchxb_kernels.selection` describes an index."""

from typing import Any

import numpy as np

from torchxb._core.array import CompressedArray
from torchxb_kernels.interface import HostKernels
from torchxb_kernels.selection import Draw, Index


def take(kernels: HostKernels, columns: list[Any], index: Index) -> list[Any]:
    """Each `column[index]`, in a new array. A compressed column stays compressed."""
    batch: list[Any] = kernels.take(stored_columns(columns), index)
    for c, column in enumerate(columns):
        if type(column) is CompressedArray:
            batch[c] = CompressedArray(column._field, batch[c])
    return batch


def stored_columns(columns: list[Any]) -> list[Any]:
    """The columns, with its references in place of each compressed one."""
    return [c._refs if type(c) is CompressedArray else c for c in columns]


def is_regular(index: Index) -> bool:
    """Whether all entries are whole numbers of one shape, which the selected rows then have."""
    for entry in index:
        if type(entry) is not Draw and (type(entry) is not np.ndarray or entry.dtype.kind != "i"):
            return False
        if entry.shape != index[0].shape:
            return False
    return True
