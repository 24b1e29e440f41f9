"""A plain column as it was at one moment, which can be read while writes to it go on.

Note [Copy on write]
A column can be too large to copy, and much too large to copy under the lock. So it is cut into
chunks, and a write first puts aside a copy of each chunk that it is about to change. The reader
needs no lock: it copies from the column, and only then looks for chunks that were put aside. If a
write reached a chunk before or during that copy, the chunk is there by then.
"""

import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from torchxb._core.lock import Guard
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
        self.column, self._rows = column, column[:end]
        self._chunk_rows = max(1, _CHUNK_BYTES // max(column[:1].nbytes, 1))
        self._kept: dict[int, Array] = {}  # The chunks that were put aside, by their first row.
        self._unread = range(len(self._rows))
        keeper = next((hook for hook in guard.before_write if type(hook) is _Keeper), None)
        if keeper is None:
            keeper = _Keeper(guard)
            guard.before_write += (keeper,)
        keeper.frozen.add(weakref.ref(self, keeper.frozen.discard))

    def keep(self, at: Any) -> None:
        """Runs before `column[at]` is written."""
        step, length = self._chunk_rows, len(self.column)
        rows = at[0] if type(at) is tuple else at
        rows = np.arange(*rows.indices(length)) if type(rows) is slice else np.ravel(rows) % length
        for first in set((rows // step * step).tolist()):
            if first in self._unread and first not in self._kept:
                self._kept[first] = self._rows[first : first + step].copy()

    def streamed(self) -> Streamed:
        """The rows that were in use, and perhaps some rows of zeros."""
        column, rows = self.column, max(rows_in_use(self._rows), 1)
        for first, chunk in self._kept.copy().items():
            rows = max(rows, first + rows_in_use(chunk))
        return Streamed(column.dtype, column[:rows].shape, self._parts(rows), len(column))

    def _parts(self, rows: int) -> Iterator[Array]:
        step = self._chunk_rows * _CHUNKS_A_READ
        for start in range(0, rows, step):
            part = self.column[start : min(start + step, rows)].copy()
            part[max(len(self._rows) - start, 0) :] = 0
            self._unread = range(start + step, len(self._rows))
            for first in range(0, len(part), self._chunk_rows):
                if (kept := self._kept.pop(start + first, None)) is not None:
                    part[first : first + len(kept)] = kept[: len(part) - first]
            yield part


class _Keeper:
    """Tells a store's frozen columns of each write, and removes itself once none is left."""

    def __init__(self, guard: Guard) -> None:
        self._guard = weakref.proxy(guard)
        # Not a WeakSet: its callback is Python code, and a Ctrl-C that lands in a callback is lost.
        self.frozen: set[weakref.ref[FrozenRows]] = set()

    def __call__(self, columns: list[Any], at: Any) -> None:
        # By address, since a buffer that grows writes through longer views of the same memory.
        written = {column.ctypes.data for column in columns if isinstance(column, np.ndarray)}
        for reference in self.frozen.copy():
            if (frozen := reference()) is not None and frozen.column.ctypes.data in written:
                frozen.keep(at)
        if not self.frozen:
            self._guard.before_write = tuple(h for h in self._guard.before_write if h is not self)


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
