"""Turns TorchRL's indices into a table's rows, and a write's values into one array of rows each."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from torchxb._table.leaf import Leaf
from torchxb._table.paths import Path
from torchxb.torchrl._deferred import DeferredTensor, Source
from torchxb_kernels.interface import Array, Refs, Rows


def row_numbers(shape: Sequence[int]) -> torch.Tensor:
    """`torch.arange(math.prod(shape)).view(shape)`, in a deferred tensor that takes no memory."""
    meta = torch.empty(shape, dtype=torch.int64, device="meta")
    return DeferredTensor(Source(8, torch.from_numpy, lambda *_: None), meta, torch.device("cpu"))


def rows_at(index: Any, shape: Sequence[int]) -> Refs:
    """`row_numbers(shape)[index]`, as an array."""
    parts = tuple(map(_on_host, index)) if type(index) is tuple else (_on_host(index),)
    # Writers and samplers give whole numbers within range. torch handles the rest, and its errors.
    if all(type(part) is int or getattr(part, "dtype", None) == np.int64 for part in parts):
        with suppress(ValueError):
            outer = np.asarray(np.ravel_multi_index(parts, shape[: len(parts)]), np.int64)
            if not (inner := shape[len(parts) :]):
                return outer
            offsets = np.arange(math.prod(inner), dtype=np.int64)
            return (outer[..., None] * len(offsets) + offsets).reshape((*outer.shape, *inner))
    with torch.device("cpu"):
        return row_numbers(shape)[parts].clone().numpy()


def _on_host(part: Any) -> Any:
    if isinstance(part, torch.Tensor):
        return part.numpy(force=True) if part.dtype == torch.int64 else part.cpu()
    return part


def as_index(rows: list[int]) -> Rows:
    """A slice if the rows are consecutive, since the store then writes them in one native call."""
    if rows and rows == list(range(rows[0], rows[0] + len(rows))):
        return slice(rows[0], rows[-1] + 1)
    return np.array(rows, np.int64)


def by_row(
    rows: Refs, given: Mapping[Path, Any], leaves: list[Leaf], may_repeat: bool
) -> tuple[list[int], dict[Path, Array]]:
    """Checks a write. Returns distinct rows, and the values for them in the order of `leaves`.

    With `may_repeat`, a value that lacks some first axes of `rows` is repeated along them.
    """
    values, shape = {}, rows.shape
    for leaf in leaves:
        if leaf.path in given:
            array = leaf.convert(given[leaf.path])
            if array.shape != shape + leaf.shape:
                # One text may stand for a whole batch, as it does in a TensorDict.
                array = _repeated(
                    leaf, array, shape, may_repeat or (leaf.is_text and not array.ndim)
                )
            values[leaf.path] = array
    listed = rows.ravel().tolist()
    # Of a row that is named twice, as by a batch larger than the storage, the last counts.
    if len(set(listed)) < len(listed):
        _, from_end = np.unique(listed[::-1], return_index=True)
        last = np.unravel_index(np.sort(rows.size - 1 - from_end), shape)
        return rows[last].tolist(), {path: array[last] for path, array in values.items()}
    if rows.ndim == 1 or not values:
        return listed, values
    # Steps go in the order of the largest field's memory, so that merging axes copies nothing.
    strides = max(values.values(), key=lambda array: array.nbytes).strides
    axes = sorted(range(rows.ndim), key=lambda axis: -strides[axis])
    for path, array in values.items():
        array = array.transpose(*axes, *range(rows.ndim, array.ndim)) if rows.ndim else array
        values[path] = array.reshape(rows.size, *array.shape[rows.ndim :])
    return rows.transpose(axes).ravel().tolist(), values


def _repeated(leaf: Leaf, array: Array, rows: tuple[int, ...], may_repeat: bool) -> Array:
    """An axis of length one is never stretched: that would store one step in place of several."""
    wanted = rows + leaf.shape
    missing = len(wanted) - array.ndim
    if not (may_repeat and 0 < missing <= len(rows) and array.shape == wanted[missing:]):
        raise ValueError(
            f"{leaf.name!r} has shape {array.shape}, but an index of shape {rows} and items of "
            f"shape {leaf.shape} call for {wanted}"
        )
    return np.broadcast_to(array, wanted)
