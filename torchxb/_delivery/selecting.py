"""Selects rows of columns, decoding nothing. `torchxb_kernels.selection` describes an index."""

from typing import Any

import numpy as np

from torchxb._core.array import CompressedArray, stored_arrays, with_refs
from torchxb_kernels.interface import HostKernels
from torchxb_kernels.selection import Index

_INT64 = np.dtype(np.int64)


def take(kernels: HostKernels, columns: list[Any], index: Index) -> list[Any]:
    """Each `column[index]`, in a new array. A compressed column stays compressed."""
    batch: list[Any] = kernels.take(stored_arrays(columns), index)
    for c, column in enumerate(columns):
        if type(column) is CompressedArray:
            batch[c] = with_refs(column, batch[c])
    return batch


def is_regular(index: Index) -> bool:
    """Whether all entries are int64 arrays of one shape, which the selected rows then have."""
    first = index[0]
    for entry in index:
        if type(entry) is not np.ndarray or entry.dtype != _INT64:
            return False
        if entry is not first and entry.shape != first.shape:
            return False
    return True
