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
from torchxb._io.archive import Deferred, Streamed
from torchxb_kernels.interface import Array

_CHUNK_BYTES = 1 << 14
# A busy thread keeps the GIL for 5 ms each time that a save gives it up, so a save takes big steps.
_CHUNKS_A_READ = 64
_SCAN_BYTES = 1 << 20


def frozen_column(column: Array, end: int | None, guard: Guard) -> Deferred:
    """The state of a plain column, whose rows from `end` on are known to be zeros."""
    frozen = _FrozenRows(column, end, guard)

    def streamed() -> Streamed:
        shape = min(max(frozen.rows_in_use(), 1), len(column)), *column.shape[1:]
        return Streamed(column.dtype, shape, frozen.parts(shape[0]), len(column))

    def in_memory() -> dict[str, Any]:
        source, at = streamed(), 0
        rows = np.empty(source.shape, source.dtype)
        for part in source.parts:
            rows[at : at + len(part)] = part
            at += len(part)
        return {"field": None, "rows": rows, "length": len(column)}

    return Deferred(lambda: {"field": None, "rows": streamed()}, in_memory)


def copied_column(field: str | None, rows: Array, length: int) -> Deferred:
    """The state of a column of this length, given a copy of its rows that are in use."""
    return Deferred(
        lambda: {"field": field, "rows": Streamed(rows.dtype, rows.shape, [rows], length)},
        lambda: {"field": field, "rows": rows, "length": length},
    )


class _FrozenRows:
    """Made under the store's lock, and read once without it. See Note [Copy on write]."""

    def __init__(self, column: Array, end: int | None, guard: Guard) -> None:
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

    def rows_in_use(self) -> int:
        """At least as many rows as were in use when the column was frozen."""
        now = rows_in_use(self._rows)
        return max([now, *(first + rows_in_use(c) for first, c in self._kept.copy().items())])

    def parts(self, rows: int) -> Iterator[Array]:
        """The first `rows` rows, in new arrays."""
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
        self.frozen: set[weakref.ref[_FrozenRows]] = set()

    def __call__(self, columns: list[Any], at: Any) -> None:
        written = set(map(id, columns))
        for reference in self.frozen.copy():
            if (frozen := reference()) is not None and id(frozen.column) in written:
                frozen.keep(at)
        if not self.frozen:
            self._guard.before_write = tuple(h for h in self._guard.before_write if h is not self)


def copy_in_use(array: Array) -> Array:
    """Leaves out the rows of zeros at the end, but keeps at least one row, as a file does."""
    rows = rows_in_use(array)
    return array[:rows].copy() if rows else np.zeros((1, *array.shape[1:]), array.dtype)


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
