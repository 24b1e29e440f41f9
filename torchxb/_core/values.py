"""Checks what callers pass, and brings it to a column's shape and dtype as NumPy would."""

import math
import operator
from collections import UserList, deque
from typing import Any

import numpy as np
import torch

from torchxb_kernels.float_errors import call_with
from torchxb_kernels.interface import Array

_MASKED = (np.ma.MaskedArray, torch.masked.MaskedTensor)
_SCALARS = frozenset({bool, int, float, complex, *np.sctypeDict.values()})
_PLAIN = _SCALARS | {np.ndarray, torch.Tensor}
_MOST_AXES = 64  # NumPy refuses anything deeper, such as a list that holds itself.


def whole_number(name: str, value: Any, least: int, most: int | None = None) -> int:
    try:
        is_whole = isinstance(value, float) and value.is_integer()  # People write 1e6.
        number = int(value) if is_whole else operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is a whole number, not {value!r}") from None
    if number < least:
        raise ValueError(f"{name} is at least {least}, not {number}")
    if most is not None and number > most:
        raise ValueError(f"{name} is at most {most:,}, not {number:,}")
    return number


def as_array(value: Any) -> Array:
    """`np.asarray`, also for tensors that are on a device, require gradients or are bfloat16.

    Raises TypeError for a masked array, whose mask NumPy would silently drop.
    """
    if type(value) is np.ndarray:
        return value
    if isinstance(value, torch.Tensor) and not isinstance(value, _MASKED):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    if type(value) not in _SCALARS:
        refuse_masked(value)
    if isinstance(value, (list, tuple)) and value and isinstance(value[0], torch.Tensor):
        return np.asarray([as_array(part) for part in value])
    return np.asarray(value)


def cast(array: Array, dtype: np.dtype[Any]) -> Array:
    """`array.astype(dtype)`, but raises ValueError if a finite number would become infinite."""
    if dtype.kind not in "fc" or array.dtype == dtype:
        return array.astype(dtype, copy=False)
    try:
        return call_with({"over": "raise"}, lambda: array.astype(dtype))
    except FloatingPointError:
        largest = np.abs(array[np.isfinite(array)]).max()
        raise ValueError(f"{largest} is beyond the range of {dtype}") from None


def least_item_bytes(value: Any, is_batch: bool) -> int:
    """The size that an item will have as an array, judged by its first element alone.

    Nothing is converted or read. It is too low only for mixed types, or with no shape to go by.
    """
    shape: tuple[int, ...] = ()
    while isinstance(value, (list, tuple, range, deque)) and value and len(shape) < _MOST_AXES:
        shape, value = (*shape, len(value)), value[0]
    if type(value) in _SCALARS:
        value = np.asarray(value)
    if not isinstance(dtype := getattr(value, "dtype", None), (np.dtype, torch.dtype)):
        return 0
    size: int = math.prod((*shape, *getattr(value, "shape", ()))[is_batch:])
    return size * dtype.itemsize


def refuse_masked(value: Any, depth: int = 0) -> None:
    """Raises TypeError if `value` is a masked array, or has one within nested sequences."""
    if isinstance(value, _MASKED):
        raise TypeError(
            "a masked array would lose its mask: fill it, as with `.filled(0)`, and store the mask "
            "as a value of its own"
        )
    is_nested = isinstance(value, (list, tuple, deque, UserList)) and depth < _MOST_AXES
    if is_nested and not _PLAIN.issuperset(map(type, value)):
        for part in value:
            refuse_masked(part, depth + 1)


def reshaped(name: str, value: Any, shape: tuple[int, ...]) -> Array:
    try:
        return as_array(value).reshape(shape)
    except TypeError as error:
        raise TypeError(f"cannot store {name}: {error}") from None
    except ValueError as error:
        raise ValueError(f"cannot store {name}: {error}. {_wanted(shape, 1)}") from None


def conform(
    name: str, value: Any, shape: tuple[int, ...], dtype: np.dtype[Any], row_axes: int = 1
) -> Array:
    """`value` as `np.empty(shape, dtype)[...] = value` would leave it. It may be the same array.

    Unlike NumPy, it refuses a number that a float column is too narrow for.
    """
    array = None
    try:
        array = cast(as_array(value), dtype)
        if array.shape == shape:
            return array
        conformed = np.empty(shape, dtype)
        conformed[...] = array
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        hint = _shape_hint(getattr(array, "shape", shape), shape, row_axes)
        raise kind(f"cannot store {name}: {error}{hint}") from None
    return conformed


def _wanted(shape: tuple[int, ...], row_axes: int) -> str:
    rows = " by ".join(map(str, shape[:row_axes])) or "1"
    return f"Pass {rows} item(s) of shape {shape[row_axes:]}"


def _shape_hint(given: tuple[int, ...], wanted: tuple[int, ...], row_axes: int) -> str:
    if tuple(given) == wanted:
        return ""
    item = wanted[row_axes:]
    given_item = tuple(given[max(0, len(given) - len(item)) :])
    hint = f". {_wanted(wanted, row_axes)}"
    if given_item != item and sorted(given_item) == sorted(item):
        hint += (
            f". Items of shape {given_item} have the same axes in another order: check the order "
            "of the wrappers that transpose and stack observations"
        )
    return hint
