"""Selects rows of columns, decoding nothing. `torchxb_kernels.selection` describes an index."""

from typing import Any

import numpy as np

from torchxb._core.array import CompressedArray, stored_arrays, with_refs
from torchxb_kernels.interface import HostKernels
from torchxb_kernels.selection import Index


def take(kernels: HostKernels, columns: list[Any], index: Index) -> list[Any]:
    """Each `column[index]`, in a new array. A compressed column stays compressed."""
    batch: list[Any] = kernels.take(stored_arrays(columns), index)
    for c, column in enumerate(columns):
        if type(column) is CompressedArray:
            batch[c] = with_refs(column, batch[c])
    return batch


def is_regular(index: Index) -> bool:
    """Whether all entries are whole numbers of one shape, which the selected rows then have."""
    for entry in index:
        if type(entry) is not np.ndarray or entry.dtype.kind != "i":
            return False
        if entry.shape != index[0].shape:
            return False
    return True
