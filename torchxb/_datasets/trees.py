"""Helpers for the nested dicts of arrays that datasets are made of."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from torchxb._core.values import as_array

Flags: TypeAlias = NDArray[np.bool_]


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, Mapping):
        return {key: mapped(function, tree[key]) for key in tree}
    return function(tree)


def sliced(tree: Any, rows: Any) -> Any:
    return mapped(lambda array: array[rows], tree)


def leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each array with its name, in which nested keys are joined by a slash."""
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from leaves(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


def row_bytes(array: Any) -> int:
    return int(math.prod(array.shape[1:]) * array.dtype.itemsize)


def as_flags(name: str, array: Any) -> Flags:
    """Reads a whole array of flags, which datasets keep as bools, integers or floats."""
    values = as_array(array[:]).reshape(-1)
    flags = values.astype(np.bool_)
    if (flags != values).any():
        raise ValueError(f"{name!r} must be 0 or 1, and has {values[flags != values][0]}")
    return flags
