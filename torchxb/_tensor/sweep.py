"""Encodes an updated field again in order, so that its items go on sharing frames.

Note [Rewritten frames]
An item that is rewritten on its own shares no frames with its neighbours, and starts from a new
key, so it can take ten times the bytes that it would in order. The store reclaims dead records, but
these are live. So for each byte that updates write, a sweep encodes a few bytes' worth of the field
again, oldest item first and round and round. What updates can write between two of its passes is
then a fraction of the field. A field that gains nothing from order, such as a latent state, is
swept only enough to notice if that changes.
"""

import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from torchxb._core.array import stored_field
from torchxb._core.disk import DirectoryError
from torchxb._table.table import Table
from torchxb_kernels.interface import Refs

# How many bytes the sweep encodes for each byte that an update writes.
_BYTES_SWEPT_A_BYTE = 5  # This leaves MsPacman at about 1.5 times its fresh size.
_BYTES_SWEPT_IN_VAIN = 1 / 16  # for a field that gains nothing from order
_FREE_BYTES = 1 << 20  # Nothing is swept until this much is owed.
# Each stream's first item in a run costs a key and a whole stack. Long runs make that cost small.
_STEPS_A_RUN = 128
_MOST_RUN_BYTES = 1 << 26  # The most that is decoded at a time.


class Sweep:
    """The re-encoding of one group of columns that share frames. See Note [Rewritten frames]."""

    def __init__(self, table: Table, group: list[int]) -> None:
        self._table, self._group = table, group
        self._position = 0  # of the next item
        self._owed_bytes = 0.0
        self._bytes_an_item = 0.0  # when last encoded in order

    @property
    def bytes_encoded(self) -> int:
        """A running total of what all writes to the group have encoded."""
        return stored_field(self._table.columns[self._group[0]]).bytes_encoded

    def follow_update(
        self, items: int, written: int, stored: range, streams_of: Callable[[Refs], Refs]
    ) -> None:
        """Sweeps in proportion to an update of `items` that took `written` bytes.

        `stored` has the positions of the ring's items, and `streams_of` gives each row's stream.
        """
        pages = stored_field(self._table.columns[self._group[0]]).pages
        if pages.mapped_bytes > pages.memory_bytes:
            return  # A sweep would bring more from the file into memory than it could save.
        in_order = items * self._bytes_an_item
        is_in_vain = len(self._group) == 1 and math.isclose(written, in_order, rel_tol=0.2)
        self._owed_bytes += written * (_BYTES_SWEPT_IN_VAIN if is_in_vain else _BYTES_SWEPT_A_BYTE)
        # The update stands, even if there is no room to tidy up.
        with suppress(MemoryError, DirectoryError):
            self._sweep(stored, streams_of)

    def _sweep(self, stored: range, streams_of: Callable[[Refs], Refs]) -> None:
        table, group = self._table, self._group
        item_bytes = len(group) * table.columns[group[0]].nbytes // table.capacity
        run, left = min(_STEPS_A_RUN * table.streams, len(stored)), len(stored)
        piece = max(1, min(run, _MOST_RUN_BYTES // item_bytes))
        # A run is swept whole, with no other write in between that would end its streams' sharing.
        while left > 0 and self._owed_bytes > max(_FREE_BYTES, run * self._bytes_an_item):
            first = self._position if self._position in stored else stored.start
            end, before = min(first + run, stored.stop), self.bytes_encoded
            for at in range(first, end, piece):
                rows = np.arange(at, min(at + piece, end), dtype=np.int64) % table.capacity
                values = dict(zip(group, table.arrays(rows, group), strict=True))
                table.rewrite(values, rows, streams_of(rows), len(stored))
            count, swept = end - first, self.bytes_encoded - before
            self._position, self._owed_bytes = end, self._owed_bytes - swept
            self._bytes_an_item += (swept / count - self._bytes_an_item) * count / run
            left -= count
        if left <= 0:  # A whole pass has left every item in order.
            self._owed_bytes = 0
