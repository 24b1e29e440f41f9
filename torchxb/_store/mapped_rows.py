"""Counts the rows of a mapped file that writes have brought into memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from torchxb._core.array import stored_array
from torchxb._core.disk import region_of
from torchxb_kernels.interface import Assignment, Rows


def count_as_changed(
    columns: list[Any], at: Rows, cursor_updates: Sequence[Assignment]
) -> tuple[int, list[Assignment]]:
    """A row of a mapped column moves to memory when it is first written.

    Returns how many bytes this write would move, and `cursor_updates` with those that count them.
    """
    total, assignments = 0, [*cursor_updates]
    for array in map(stored_array, columns):
        if (region := region_of(array)) is None or region.source is None:
            continue
        row_bytes = array.nbytes // len(array)
        if region.is_row_in_file is None or len(region.is_row_in_file) != len(array):
            is_in_file = np.zeros(len(array), np.bool_)
            is_in_file[: region.source.size // row_bytes] = True
            region.is_row_in_file = is_in_file
        if moved := int(np.count_nonzero(region.is_row_in_file[at])) * row_bytes:
            total += moved
            assignments.append((region.is_row_in_file, at, False))
            assignments.append((region, "changed_bytes", region.changed_bytes + moved))
    return total, assignments
