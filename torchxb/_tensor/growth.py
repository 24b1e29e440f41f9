"""Longer columns for a buffer with no capacity, seldom by copying.

A column is the start of a much longer array of zeros, whose untouched part takes no memory. Until
that runs out, growing only makes a longer view, so memory never holds the rows twice.
"""

from weakref import WeakValueDictionary

import numpy as np
import psutil

from torchxb_kernels.interface import Array

FIRST_CAPACITY = 1024
_RESERVED_ROWS_A_ROW = 64

_reserved: "WeakValueDictionary[int, Array]" = WeakValueDictionary()  # by `id`


def lengthened(array: Array, rows: int) -> Array:
    """An array of so many rows, which are those of `array` and then zeros."""
    reserved = _reserved.get(id(array.base))
    if reserved is None or len(reserved) < rows:
        # Linux refuses an array that is larger than the machine's memory, even if it is untouched.
        most = psutil.virtual_memory().total // 2 // max(array[:1].nbytes, 1)
        length = max(rows, min(rows * _RESERVED_ROWS_A_ROW, most))
        reserved = np.zeros((length, *array.shape[1:]), array.dtype)
        reserved[: len(array)] = array
        _reserved[id(reserved)] = reserved
    return reserved[:rows]
