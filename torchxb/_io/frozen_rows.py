"""A column as it was at one moment, which can be read while writes to it go on.

Note [Copy on write]
A column can be too large to copy, and much too large to copy under the lock. So it is cut into
chunks, and a write first puts aside a copy of each chunk that it is about to change. The reader
needs no lock: it copies from the column, and only then looks for chunks that were put aside. If a
write reached a chunk before or during that copy, the chunk is there by then.
"""

import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from torchxb._core.array import stored_array
from torchxb._core.lock import Guard, frozen_columns, keep_frozen
from torchxb._io.archive import Streamed
from torchxb_kernels.interface import Array

_CHUNK_BYTES = 1 << 14
# A busy thread keeps the GIL for 5 ms each time that a save gives it up, so a save takes big steps.
_CHUNKS_A_READ = 64
_SCAN_BYTES = 1 << 20


class FrozenRows:
    """Made under the store's lock, and read once without it. See Note [Copy on write]."""

    def __init__(self, column: Array, end: int | None, guard: Guard) -> None:
        """The rows from `end` on are known to be zeros."""
        self._column, self._rows, self._address = column, column[:end], column.ctypes.data
        self._chunk_rows = max(1, _CHUNK_BYTES // max(column[:1].nbytes, 1))
        self._kept: dict[int, Array] = {}  # The chunks that were put aside, by their first row.
        self._unread = range(len(self._rows))
        self._loaded: Array | None = None
        guard.before_write = (partial(_before_write, weakref.proxy(guard)),)
        frozen_columns.add(weakref.ref(self, frozen_columns.discard))

    def keep(self, array: Array, at: Any) -> None:
        """Runs before `array[at]` is written. That may be a flat or longer view of the column."""
        if array.ctypes.data != self._address or not (array.size and self._rows.size):
            return
        step, rows = self._chunk_rows, at[0] if type(at) is tuple else at
        if type(rows) is slice:
            rows = np.arange(*rows.indices(len(array)))
        elif np.asarray(rows).dtype.kind not in "iu":
            rows = np.arange(len(array))
        rows = np.ravel(rows).astype(np.int64) % len(array) * array[0].size // self._rows[0].size
        for first in set((rows // step * step).tolist()):
            if first in self._unread and first not in self._kept:
                self._kept[first] = self._rows[first : first + step].copy()

    def load(self) -> Array:
        """Reads the rows into a new array. `streamed` then gives that, with any changes to it."""
        self._loaded = self.streamed().joined()
        return self._loaded

    def streamed(self) -> Streamed:
        """The rows that were in use, and perhaps some rows of zeros."""
        if (loaded := self._loaded) is not None:
            return Streamed(loaded.dtype, loaded.shape, [loaded], len(self._column))
        column, rows = self._column, max(rows_in_use(self._rows), 1)
        for first, chunk in self._kept.copy().items():
            rows = max(rows, first + rows_in_use(chunk))
        return Streamed(column.dtype, column[:rows].shape, self._parts(rows), len(column))

    def _parts(self, rows: int) -> Iterator[Array]:
        step = self._chunk_rows * _CHUNKS_A_READ
        for start in range(0, rows, step):
            part = self._column[start : min(start + step, rows)].copy()
            part[max(len(self._rows) - start, 0) :] = 0
            self._unread = range(start + step, len(self._rows))
            for first in range(0, len(part), self._chunk_rows):
                if (kept := self._kept.pop(start + first, None)) is not None:
                    part[first : first + len(kept)] = kept[: len(part) - first]
            yield part


def _before_write(guard: Guard, columns: list[Any], at: Any) -> None:
    """Covers the native writes, which do not pass through `commit`."""
    for column in columns:
        keep_frozen(stored_array(column), at)
    if not frozen_columns:
        guard.before_write = ()


def rows_in_use(array: Array) -> int:
    """Counts the rows before the zeros at the end, which is where unused capacity is.

    Linux maps one shared page of zeros wherever untouched memory is read, so this takes no memory.
    """
    step = max(1, _SCAN_BYTES // max(array[:1].nbytes, 1))
    for end in range(len(array) if array.size else 0, 0, -step):
        rows = np.ascontiguousarray(array[max(end - step, 0) : end])
        data = rows.reshape(len(rows), -1).view(np.uint8)
        if data.max():
            return end - int(np.flip(data.any(axis=1)).argmax())
    return 0
