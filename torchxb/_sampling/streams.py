"""Finds an item's neighbours in its stream, whether the streams take turns or are named.

Here an item is known by its row, or by its position: how many items came before it since the ring
was last cleared. The item at position `p` is in row `p % capacity`.
"""

from typing import Any, TypeAlias

import numpy as np

from torchxb._core.values import as_array
from torchxb_kernels.interface import Array, Refs

_PLACES_AN_ITEM = 3  # enough for every segment to move once between two rebuilds
_SPARE_PLACES = 4  # in each segment
_ITEMS_A_STEP = 1 << 18  # Long work goes in steps, to bound its temporary arrays.


def stream_numbers(stream: Any, count: int, streams: int) -> Refs:
    """Checks a `stream=` argument, and returns the stream of each of `count` items."""
    given = as_array(stream)
    if given.size and given.dtype.kind not in "iu":
        hint = ": for a mask, pass its `np.flatnonzero`" if given.dtype.kind == "b" else ""
        raise TypeError(f"stream is a whole number, or one for each item, not {given.dtype}{hint}")
    if given.shape not in ((), (count,)):
        raise ValueError(
            f"stream has shape {given.shape} for {count} item(s): pass one number, or one for each"
        )
    numbers = given.astype(np.int64)
    if numbers.size and numbers.view(np.uint64).max() >= streams:  # A negative one looks huge.
        wrong = given[(given < 0) | (given >= streams)].flat[0]
        raise ValueError(
            f"stream {wrong} is out of range: the buffer was made with streams={streams}"
        )
    return numbers if numbers.ndim else np.full(count, numbers, np.int64)


def wrapped_range(first: int, end: int, size: int) -> Refs | slice:
    """`arange(first, end) % size`, as a slice where it does not wrap."""
    start = first % size
    if start + end - first <= size:
        return slice(start, start + end - first)
    return np.arange(first, end, dtype=np.int64) % size


class Turns:
    """The order of streams that take turns, where an item's successor is `stride` positions on."""

    def __init__(self, capacity: int, streams: int, stored: range) -> None:
        self.stored, self.stride, self._capacity = stored, streams, capacity

    def lengths(self) -> Refs:
        """How many stored items each stream has, in any order."""
        return (len(self.stored) + np.arange(self.stride, dtype=np.int64)) // self.stride

    def count_before(self, rows: Refs) -> Refs:
        """How many stored items of its stream come before each item."""
        return (rows - self.stored.start) % self._capacity // self.stride

    def count_after(self, rows: Refs) -> Refs:
        return (self.stored.stop - 1 - rows) % self._capacity // self.stride

    def shift(self, rows: Refs, steps: Refs | int) -> Refs:
        """The rows of the items so many steps along the stream, which must be stored."""
        shifted = rows + steps * self.stride
        return shifted % self._capacity if self.stored.start else shifted

    def windows(self, starts: Refs, length: int) -> Refs:
        """The rows of the window of `length` items that begins at each of these positions.

        Each position must lie at least `length - 1` strides before the newest item. With turns its
        window then fits. `StreamIndex` leaves out the positions whose stream ends too soon.
        """
        return self.shift(starts[:, None], np.arange(length, dtype=np.int64))

    def by_stream(self, first: int, end: int) -> Refs:
        """The rows of a range of positions, with each stream's together and in order."""
        turns = np.arange(first, end, self.stride, dtype=np.int64)
        positions = np.arange(min(self.stride, end - first), dtype=np.int64)[:, None] + turns
        rows: Refs = positions[positions < end] % self._capacity
        return rows


class StreamIndex:
    """The order of named streams, with the same methods as `Turns`.

    One array lists the rows stream by stream, so that any step along a stream is an addition. Each
    stream has a segment of it, with room to grow. A segment that is full moves to the end of the
    array, and once that is full too, the index is rebuilt. Writes do no work for the index: it
    takes in the new items when it is next used.
    """

    stride = 1  # the fewest positions from an item to its successor

    def __init__(self, capacity: int, streams: int) -> None:
        self.stored = range(0)
        self._capacity = capacity
        places = _PLACES_AN_ITEM * capacity + 2 * _SPARE_PLACES * min(streams, capacity)
        dtype = np.int32 if places < 1 << 30 else np.int64
        self._rows: Array = np.zeros(places, dtype)  # by place
        self._places: Array = np.zeros(capacity, dtype)  # by row
        self._streams: Array = np.zeros(capacity, np.min_scalar_type(streams - 1))  # by row
        # A stream's items are at the places from `first` to `end`, and may grow up to `limit`.
        self._first, self._end, self._limit = np.zeros((3, streams), np.int64)
        self._used = 0  # the end of the last segment

    def catch_up(self, streams: Array, stored: range) -> None:
        """Brings the index up to date, given the stream of each row."""
        known, self.stored = self.stored, range(0)  # If this is interrupted, the next rebuilds.
        if known != stored and not self._take_in(streams, known, stored):
            self._rebuild(streams, stored)
        self.stored = stored

    def lengths(self) -> Refs:
        lengths: Refs = self._end - self._first
        return lengths

    def count_before(self, rows: Refs) -> Refs:
        counts: Refs = self._places[rows] - self._first[self._streams[rows]]
        return counts

    def count_after(self, rows: Refs) -> Refs:
        counts: Refs = self._end[self._streams[rows]] - self._places[rows] - 1
        return counts

    def shift(self, rows: Refs, steps: Refs | int) -> Refs:
        places: Array = self._places[rows] + steps
        return self._rows[places].astype(np.int64)

    def windows(self, starts: Refs, length: int) -> Refs:
        rows, size = starts % self._capacity, self._rows.itemsize
        places = self._places.take(rows).astype(np.int64)
        places = places[self._end.take(self._streams.take(rows)) - places >= length]
        # This is `sliding_window_view`, whose checks would take longer than all the rest.
        shape = len(self._rows) - length + 1, length
        view: Array = np.ndarray(shape, self._rows.dtype, self._rows, strides=(size, size))
        return view[places].astype(np.int64)

    def by_stream(self, first: int, end: int) -> Refs:
        return self._sorted(self._streams, first, end)[0]

    def _rebuild(self, streams: Array, stored: range) -> None:
        counts = np.zeros_like(self._end)
        for row in range(0, len(stored), _ITEMS_A_STEP):
            part = streams[row : min(row + _ITEMS_A_STEP, len(stored))]
            counts += np.bincount(part, minlength=len(counts))
        sizes = np.where(counts > 0, _segment_size(counts), 0)
        self._limit = np.cumsum(sizes, dtype=np.int64)
        self._first, self._end = self._limit - sizes, self._limit - sizes
        self._used = int(self._limit[-1])
        self._append_all(streams, stored)

    def _take_in(self, streams: Array, known: range, stored: range) -> bool:
        """Drops the items that are gone and lists the new ones. False if it must be rebuilt."""
        if stored.start >= known.stop:
            return False
        if stored.start > known.start:
            # Of several assignments to one stream the last counts, which is its newest item's.
            gone = wrapped_range(known.start, stored.start, self._capacity)
            self._first[self._streams[gone]] = self._places[gone] + 1
        return self._append_all(streams, range(known.stop, stored.stop))

    def _append_all(self, streams: Array, new: range) -> bool:
        firsts = new[::_ITEMS_A_STEP]
        return all(self._append(streams, at, min(at + _ITEMS_A_STEP, new.stop)) for at in firsts)

    def _append(self, streams: Array, first: int, end: int) -> bool:
        """Lists a range of positions after their streams' earlier items. False if out of room."""
        rows, numbers = self._sorted(streams, first, end)
        ranks = np.arange(len(rows), dtype=np.int64) - np.searchsorted(numbers, numbers)
        places = self._end[numbers] + ranks
        is_over = places >= self._limit[numbers]
        if is_over.any():
            last_ranks = dict(zip(numbers[is_over].tolist(), ranks[is_over].tolist(), strict=True))
            if not all(self._move(stream, rank + 1) for stream, rank in last_ranks.items()):
                return False
            places = self._end[numbers] + ranks
        self._rows[places], self._places[rows], self._streams[rows] = rows, places, numbers
        self._end[numbers] = places + 1
        return True

    def _move(self, stream: int, added: int) -> bool:
        """Gives a stream a new segment, with room for `added` items and then some."""
        rows, first = self._rows[self._first[stream] : self._end[stream]], self._used
        end, limit = first + len(rows), first + _segment_size(len(rows) + added)
        if limit > len(self._rows):
            return False
        self._rows[first:end], self._places[rows] = rows, np.arange(first, end, dtype=np.int64)
        self._first[stream], self._end[stream], self._limit[stream] = first, end, limit
        self._used = limit
        return True

    def _sorted(self, streams: Array, first: int, end: int) -> tuple[Refs, Refs]:
        """The rows of a range of positions and their streams, by stream and then by age."""
        rows = np.arange(first, end, dtype=np.int64) % self._capacity
        rows = rows[streams[rows].argsort(kind="stable")]
        return rows, streams[rows].astype(np.int64)


Order: TypeAlias = Turns | StreamIndex


def _segment_size(items: Any) -> Any:
    return items + items // 2 + _SPARE_PLACES
