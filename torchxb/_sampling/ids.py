"""Checks the ids and the ages by which callers name stored items."""

from typing import Any

import numpy as np

from torchxb._core.values import as_array
from torchxb_kernels.interface import Refs


def as_ids(ids: Any) -> Refs:
    """Ids of any shape, as an array."""
    if isinstance(ids, range):
        return np.arange(ids.start, ids.stop, ids.step, dtype=np.int64)
    array = as_array(ids)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"ids are the whole numbers that sample() returns, not {array.dtype}")
    return array.astype(np.int64, copy=False)


def require_issued(ids: Refs, stored: range, error: type[Exception]) -> int:
    """Raises `error` for an id that no item ever had. Returns the lowest id."""
    lowest, highest = (int(ids.min()), int(ids.max())) if ids.size else (stored.start, -1)
    if lowest < 0 or highest >= stored.stop:
        raise error(
            f"no item has the id {lowest if lowest < 0 else highest}: ids count insertions "
            f"from 0, and the next one is {stored.stop}"
        )
    return lowest


def stored_ids(ids: Any, stored: range) -> Refs:
    """Raises IndexError unless every one of `ids` is stored."""
    array = as_ids(ids)
    lowest = require_issued(array, stored, IndexError)
    if lowest < stored.start:
        raise IndexError(f"the item with the id {lowest} is gone: the stored ids are {stored}")
    return array


def ids_by_age(index: Any, stored: range) -> Refs:
    """The ids that `index` picks from those that are stored."""
    if isinstance(index, slice):
        return as_ids(stored[index])
    ages, count = as_array(index), len(stored)
    if ages.dtype == np.bool_ and ages.shape == (count,):
        return stored.start + np.flatnonzero(ages)
    if isinstance(index, tuple) or (ages.size and ages.dtype.kind not in "iu"):
        raise TypeError(
            f"index with an integer, a slice, integers or a mask of {count}, not {index!r}"
        )
    for age in (int(ages.min()), int(ages.max())) if ages.size else ():
        if not -count <= age < count:
            raise IndexError(f"index {age} is out of range for a buffer of {count} items")
    return np.asarray(stored.start + ages.astype(np.int64) % max(count, 1))
