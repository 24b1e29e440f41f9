"""Draws windows of consecutive items of one stream, uniformly among those within an episode.

Usually most windows are valid, and drawing again after a miss costs nothing that grows with the
buffer. Where valid ones are rare, they are picked from an index of the episodes instead, which all
lengths share. The index takes in only the items that were added or changed since it was last used.
"""

from collections.abc import Callable, Collection, Mapping
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from torchxb._sampling.streams import Order, wrapped_range
from torchxb_kernels.interface import Array, Refs

# For each field that marks an episode's last item, what reads it at given rows.
Boundaries: TypeAlias = Mapping[str, Callable[[Refs], Array]]
RandInt: TypeAlias = Callable[[int, int], Refs]  # draws so many numbers below a bound

_DRAWS_A_WINDOW = (2, 8)  # in each round of drawing, before the index is used
_SPARE_DRAWS = 8
_DRAWS_FROM_THE_INDEX = (1, 8, 64)  # likewise, before the whole index is searched
_SCAN_ITEMS = 1 << 18
_BLOCK_ITEMS = 128  # Each length costs 8 bytes a block, and each window a look at one block.
_LENGTHS_KEPT = 256


def is_end(rows: Refs, boundaries: Boundaries) -> NDArray[np.bool_]:
    """Whether each item is the last of its episode."""
    ends = np.zeros(rows.shape, np.bool_)
    for flags_at in boundaries.values():
        ends |= flags_at(rows) != 0
    return ends


class Windows:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._indexes: dict[frozenset[str], _EpisodeIndex] = {}  # by the names of the boundaries

    def draw(
        self, count: int, length: int, order: Order, boundaries: Boundaries, randint: RandInt
    ) -> Refs:
        """Returns rows shaped (count, length). No boundary is set before a window's last item."""
        stored = order.stored
        starts = range(stored.start, stored.stop - (length - 1) * order.stride)
        if not starts:
            raise _too_long(length, order)
        found = np.empty((0, length), np.int64)
        if not boundaries or length == 1:
            found = order.windows(starts.start + randint(len(starts), count), length)
            if len(found) == count:
                return found
        for draws in _DRAWS_A_WINDOW:
            tries = draws * (count - len(found)) + _SPARE_DRAWS
            tried = order.windows(starts.start + randint(len(starts), tries), length)
            is_cut = is_end(tried, boundaries)[:, :-1].any(axis=1)
            found = np.concatenate([found, tried[~is_cut]])[:count]
            if len(found) == count:
                return found
        names = frozenset(boundaries)
        if names not in self._indexes:
            self._indexes[names] = _EpisodeIndex(self._capacity)
        index = self._indexes[names]
        index.update(order, boundaries)
        lasts = index.draw_lasts(count - len(found), length, order, randint)
        if lasts is not None:
            steps = np.arange(1 - length, 1, dtype=np.int64)
            return np.concatenate([found, order.shift(lasts[:, None], steps)])
        if _longest_stream(order) < length:
            raise _too_long(length, order)
        raise ValueError(
            f"no sequence of {length} fits: {' or '.join(map(repr, boundaries))} ends every "
            "stored episode sooner. Ask for shorter ones, or pass boundary=None to cross ends"
        )

    def invalidate(self, names: Collection[str], position: int) -> None:
        """Forgets what followed from these fields, from the item at `position` on."""
        for boundaries, index in self._indexes.items():
            if not boundaries.isdisjoint(names):
                index.rewind(position)


def _longest_stream(order: Order) -> int:
    return int(order.lengths().max())


def _too_long(length: int, order: Order) -> ValueError:
    return ValueError(
        f"no sequence of {length} fits: the buffer holds {len(order.stored)} items in "
        f"{len(order.lengths())} stream(s), so the longest has {_longest_stream(order)}"
    )


class _EpisodeIndex:
    """Knows each item's step: how many items of its episode came before it.

    A window of `length` can end at an item whose step is at least `length - 1`, unless its first
    item has been overwritten since. To find the n-th such item quickly, each length has running
    totals of them over blocks of consecutive positions.
    """

    def __init__(self, capacity: int) -> None:
        self._steps = np.zeros(capacity, np.min_scalar_type(capacity))  # by row
        self._scanned = 0  # the first position whose step is not known yet
        self._totals: dict[int, tuple[int, Refs]] = {}  # by length: a first block, and its totals

    def update(self, order: Order, boundaries: Boundaries) -> None:
        """Counts the steps of the items that are new."""
        stored = order.stored
        for first in range(max(self._scanned, stored.start), stored.stop, _SCAN_ITEMS):
            end = min(first + _SCAN_ITEMS, stored.stop)
            rows = order.by_stream(first, end)
            has_previous = order.count_before(rows) > 0
            previous = order.shift(rows, -has_previous.astype(np.int64))
            goes_on = has_previous & ~is_end(previous, boundaries)
            # A run is items of one episode that are next to each other in `rows`.
            at = np.arange(len(rows), dtype=np.int64)
            run = np.maximum.accumulate(np.where(goes_on & (previous == np.roll(rows, 1)), 0, at))
            carried = np.where(goes_on, self._steps[previous].astype(np.int64) + 1, 0)
            self._steps[rows] = np.minimum(carried[run] + at - run, len(self._steps))
            self._scanned = end

    def rewind(self, position: int) -> None:
        """Makes the next `update` count again from `position` on."""
        block = position // _BLOCK_ITEMS
        self._totals = {
            length: (first, totals[: block - first + 1])
            for length, (first, totals) in self._totals.items()
            if first <= block
        }
        self._scanned = min(self._scanned, position)

    def draw_lasts(self, count: int, length: int, order: Order, randint: RandInt) -> Refs | None:
        """Draws from the rows that a window can end at. Returns None if there are none."""
        # With turns this leaves out every window whose first item is gone. With named streams some
        # remain, and are drawn again.
        positions, found = order.stored[(length - 1) * order.stride :], np.empty(0, np.int64)
        for draws in _DRAWS_FROM_THE_INDEX:
            rows = self._draw_late(draws * (count - len(found)), length, positions, randint)
            if rows is None:
                return None
            found = np.concatenate([found, rows[order.count_before(rows) >= length - 1]])[:count]
            if len(found) == count:
                return found
        rows = np.flatnonzero(self._steps[: len(order.stored)] >= length - 1)
        rows = rows[order.count_before(rows) >= length - 1]
        if not len(rows):
            return None
        return np.concatenate([found, rows[randint(len(rows), count - len(found))]])

    def _draw_late(self, count: int, length: int, among: range, randint: RandInt) -> Refs | None:
        """Draws the rows of positions whose step is at least `length - 1`, if there are any."""
        # The first and the last block lie only partly in the range, so they are counted each time.
        head = among.start // _BLOCK_ITEMS
        tail = max(among.stop // _BLOCK_ITEMS, head + 1)
        ends = np.array([head, tail], np.int64)
        in_head, in_tail = self._can_end(ends, length, among).sum(axis=1)
        totals = self._running_totals(length, head + 1, tail)
        lowest, end = int(totals[0] - in_head), int(totals[-1] + in_tail)
        if lowest == end:
            return None
        ranks = lowest + randint(end - lowest, count)
        places = np.searchsorted(totals, ranks, side="right")
        ranks -= np.where(places > 0, totals[places - 1], lowest)
        passed = self._can_end(head + places, length, among).cumsum(axis=1)
        lasts: Refs = (head + places) * _BLOCK_ITEMS + (passed > ranks[:, None]).argmax(axis=1)
        return lasts % len(self._steps)

    def _can_end(self, blocks: Refs, length: int, among: range) -> NDArray[np.bool_]:
        """For each position of each block, whether it is in the range and can end a window."""
        items = blocks[:, None] * _BLOCK_ITEMS + np.arange(_BLOCK_ITEMS, dtype=np.int64)
        is_late_enough = self._steps[items % len(self._steps)] >= length - 1
        can_end: NDArray[np.bool_] = is_late_enough & (items >= among.start) & (items < among.stop)
        return can_end

    def _running_totals(self, length: int, first: int, last: int) -> Refs:
        """How many windows end before each block from `first` to `last`, from any origin."""
        known_from, totals = self._totals.pop(length, (first, np.zeros(1, np.int64)))
        totals = totals[min(first - known_from, len(totals) - 1) :]
        step = max(1, _SCAN_ITEMS // _BLOCK_ITEMS)
        parts = [totals]
        for block in range(first + len(totals) - 1, last, step):
            start, end = block * _BLOCK_ITEMS, min(block + step, last) * _BLOCK_ITEMS
            can_end = self._steps[wrapped_range(start, end, len(self._steps))] >= length - 1
            counts = can_end.reshape(-1, _BLOCK_ITEMS).sum(axis=1, dtype=np.int64)
            parts.append(parts[-1][-1] + counts.cumsum())
        if len(self._totals) >= _LENGTHS_KEPT:
            del self._totals[next(iter(self._totals))]  # This one was used longest ago.
        totals = np.concatenate(parts) if len(parts) > 1 else totals
        self._totals[length] = first, totals
        return totals
