"""Finds an item's neighbours in its stream, whether the streams take turns or are named.

Here an item is known by its row, or by its position: how many items came before it since the ring
was last cleared. The item at position `p` is in row `p % capacity`.
"""

from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from torchxb._core.values import as_array
from torchxb_kernels.interface import Array, Refs

_PLACES_AN_ITEM = 4  # Segments take up to 2.75, and the rest is room for them to move.
_SPARE_PLACES = 4  # in each segment
_ITEMS_A_PART = 1 << 18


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


def in_parts(first: int, stored: range) -> Iterator[Refs]:
    """The stored positions from `first` on, in parts that bound the temporary arrays of a scan."""
    for start in range(max(first, stored.start), stored.stop, _ITEMS_A_PART):
        yield np.arange(start, min(start + _ITEMS_A_PART, stored.stop), dtype=np.int64)


class _Order:
    stored: range  # the positions of the stored items
    _capacity: int

    def positions_of(self, rows: Refs) -> Refs:
        return (rows - self.stored.start) % self._capacity + self.stored.start


class Turns(_Order):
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

    def by_stream(self, positions: Refs) -> Refs:
        """The rows of rising positions, with each stream's together and in order."""
        turns = (positions % self.stride).astype(
            np.min_scalar_type(self.stride)
        )  # These sort fast.
        rows: Refs = positions[turns.argsort(kind="stable")] % self._capacity
        return rows


class StreamIndex(_Order):
    """The order of named streams, with the same methods as `Turns`.

    One array lists the rows stream by stream, so that any step along a stream is an addition. Each
    stream has a segment of it, which it uses as a ring, and which is larger than its even share of
    the items. So streams that keep about the same pace never need more. A segment that does fill
    up moves to the end of the array, and once that is full too, the index is rebuilt. Writes do no
    work for the index: it takes in the new items when it is next used.
    """

    stride = 1  # the fewest positions from an item to its successor

    def __init__(self, capacity: int, streams: int) -> None:
        self.stored = range(0)
        self._capacity, self._least_size = capacity, 5 * capacity // (4 * streams)
        places = _PLACES_AN_ITEM * capacity + 2 * _SPARE_PLACES * min(streams, capacity)
        dtype = np.int32 if places < 1 << 30 else np.int64
        self._rows: Array = np.zeros(places, dtype)
        self._slots: Array = np.zeros(capacity, dtype)  # by row: its place within its segment
        self._streams: Array = np.zeros(capacity, np.min_scalar_type(streams - 1))  # by row
        # By stream: its segment's start and size, its oldest item's slot, and how many it has.
        self._start, self._size, self._oldest, self._count = np.zeros((4, streams), np.int64)
        self._used = 0  # the end of the last segment

    def catch_up(self, streams: Array, stored: range) -> None:
        """Brings the index up to date, given the stream of each row."""
        known, self.stored = self.stored, range(0)  # If this is interrupted, the next rebuilds.
        if known != stored and not self._take_in(streams, known, stored):
            self._rebuild(streams, stored)
        self.stored = stored

    def lengths(self) -> Refs:
        return np.asarray(self._count)

    def count_before(self, rows: Refs | slice) -> Refs:
        streams = self._streams[rows].astype(np.int64)
        counts: Refs = (self._slots[rows] - self._oldest[streams]) % self._size[streams]
        return counts

    def count_after(self, rows: Refs) -> Refs:
        counts: Refs = self._count.take(self._streams[rows]) - 1 - self.count_before(rows)
        return counts

    def shift(self, rows: Refs, steps: Refs | int) -> Refs:
        streams = self._streams[rows].astype(np.int64)
        places: Array = self._start[streams] + (self._slots[rows] + steps) % self._size[streams]
        return np.asarray(self._rows[places], np.int64)

    def windows(self, starts: Refs, length: int) -> Refs:
        rows = starts % self._capacity
        streams, slots = self._streams[rows].astype(np.int64), self._slots[rows].astype(np.int64)
        sizes, steps = self._size[streams], np.arange(length, dtype=np.int64)
        fits = (slots - self._oldest[streams]) % sizes + length <= self._count[streams]
        # Few windows wrap around their segment, so only those pay for `shift`'s division.
        places = (self._start[streams] + slots)[fits, None] + steps
        windows: Refs = self._rows.take(places, mode="clip").astype(np.int64)
        if np.count_nonzero(wraps := fits & (slots + length > sizes)):
            windows[wraps[fits]] = self.shift(rows[wraps, None], steps)
        return windows

    def by_stream(self, positions: Refs) -> Refs:
        return self._sorted(self._streams, positions)

    def _segment_size(self, items: Any) -> Any:
        return np.maximum(items + items // 2, self._least_size) + _SPARE_PLACES

    def _rebuild(self, streams: Array, stored: range) -> None:
        counts = np.zeros_like(self._count)
        for rows in in_parts(0, range(len(stored))):
            counts += np.bincount(streams[rows], minlength=len(counts))
        self._size = np.where(counts > 0, self._segment_size(counts), 0)
        self._start, self._used = self._size.cumsum() - self._size, int(self._size.sum())
        self._oldest[:] = self._count[:] = 0
        for positions in in_parts(0, stored):
            self._append(streams, positions)

    def _take_in(self, streams: Array, known: range, stored: range) -> bool:
        """Drops the items that are gone and lists the new ones. False if it must be rebuilt."""
        if stored.start >= known.stop:
            return False
        if stored.start > known.start:
            gone = wrapped_range(known.start, stored.start, self._capacity)
            numbers, dropped = self._streams[gone].astype(np.int64), self.count_before(gone) + 1
            # Of several assignments to one stream the last counts, which is its newest item's.
            self._oldest[numbers] = self._slots[gone] + 1
            self._count[numbers] -= dropped
        return all(self._append(streams, positions) for positions in in_parts(known.stop, stored))

    def _append(self, streams: Array, positions: Refs) -> bool:
        """Lists rising positions after their streams' earlier items. False if out of room."""
        rows = self._sorted(streams, positions)
        numbers = streams[rows].astype(np.int64)
        ranks = np.arange(len(rows), dtype=np.int64) - np.searchsorted(numbers, numbers)
        ages = self._count[numbers] + ranks
        is_over = ages >= self._size[numbers]
        if is_over.any():
            last_ages = dict(zip(numbers[is_over].tolist(), ages[is_over].tolist(), strict=True))
            if not all(self._move(stream, age + 1) for stream, age in last_ages.items()):
                return False
        slots = (self._oldest[numbers] + ages) % self._size[numbers]
        self._rows[self._start[numbers] + slots] = rows
        self._slots[rows], self._streams[rows], self._count[numbers] = slots, numbers, ages + 1
        return True

    def _move(self, stream: int, items: int) -> bool:
        """Gives a stream a new segment, with room for so many items and then some."""
        start, size = self._used, int(self._segment_size(items))
        if start + size > len(self._rows):
            return False
        old, oldest = self._rows[self._start[stream] :][: self._size[stream]], self._oldest[stream]
        rows = np.concatenate([old[oldest:], old[:oldest]])[: self._count[stream]]
        self._rows[start : start + len(rows)], self._slots[rows] = rows, np.arange(len(rows))
        self._start[stream], self._size[stream], self._oldest[stream] = start, size, 0
        self._used = start + size
        return True

    def _sorted(self, streams: Array, positions: Refs) -> Refs:
        rows = positions % self._capacity
        return rows[streams[rows].argsort(kind="stable")]


Order: TypeAlias = Turns | StreamIndex
