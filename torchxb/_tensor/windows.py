"""Draws windows of consecutive items of one stream, uniformly among those within an episode.

A window's ids are `start + streams * arange(length)`. Usually most windows are valid, and drawing
again after a miss costs nothing that grows with the buffer. Where valid ones are rare, they are
picked from an index of the episodes instead, which all lengths share. Items never change, so the
index only has to take in those that were added since it was last used.
"""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

from torchxb._tensor.ring import wrapped_range
from torchxb_kernels.interface import Array, Refs

_DRAWS_A_WINDOW = (2, 8)  # in each round of drawing, before the index is used
_SPARE_DRAWS = 8
_SCAN_ITEMS = 1 << 18
_BLOCK_ITEMS = 128  # Each length costs 8 bytes a block, and each window a look at one block.
_LENGTHS_KEPT = 256


class Windows:
    def __init__(self, capacity: int, streams: int) -> None:
        self._capacity = capacity
        self._streams = streams
        self._indexes: dict[frozenset[str], _EpisodeIndex] = {}  # by the names of the boundaries

    def draw(
        self,
        count: int,
        length: int,
        stored: range,
        boundaries: Mapping[str, Array],
        randint: Callable[[int, int], Refs],
    ) -> Refs:
        """Returns ids shaped (count, length). No boundary is set before a window's last item."""
        span = (length - 1) * self._streams
        starts = range(stored.start, stored.stop - span)
        if not starts:
            raise ValueError(
                f"no sequence of {length} fits: the buffer holds {len(stored)} items in "
                f"{self._streams} stream(s), so the longest has {-(-len(stored) // self._streams)}"
            )
        steps = np.arange(length, dtype=np.int64) * self._streams
        if not boundaries or length == 1:
            return starts.start + randint(len(starts), count)[:, None] + steps
        found = np.empty(0, np.int64)
        for draws in _DRAWS_A_WINDOW:
            tried = starts.start + randint(len(starts), draws * (count - len(found)) + _SPARE_DRAWS)
            is_cut = self._is_end(tried[:, None] + steps[:-1], boundaries).any(axis=1)
            found = np.concatenate([found, tried[~is_cut]])[:count]
            if len(found) == count:
                return found[:, None] + steps
        names = frozenset(boundaries)
        if names not in self._indexes:
            self._indexes[names] = _EpisodeIndex(self._capacity, self._streams)
        index = self._indexes[names]
        index.update(stored, lambda ids: self._is_end(ids, boundaries))
        lasts = index.draw_lasts(count - len(found), length, stored[span:], randint)
        if lasts is None:
            raise ValueError(
                f"no sequence of {length} fits: {' or '.join(map(repr, boundaries))} ends every "
                "stored episode sooner. Ask for shorter ones, or pass boundary=None to cross ends"
            )
        return np.concatenate([found, lasts - span])[:, None] + steps

    def _is_end(self, ids: Refs, boundaries: Mapping[str, Array]) -> NDArray[np.bool_]:
        rows = ids % self._capacity
        is_end = np.zeros(ids.shape, np.bool_)
        for flags in boundaries.values():
            is_end |= flags.reshape(-1)[rows] != 0
        return is_end


class _EpisodeIndex:
    """Knows each item's step: how many items of its episode came before it.

    A window of `length` can end at an item whose step is at least `length - 1`. To find the n-th
    such item quickly, each length has running totals of them over blocks of consecutive ids.
    """

    def __init__(self, capacity: int, streams: int) -> None:
        self._streams = streams
        self._steps = np.zeros(capacity, np.min_scalar_type(capacity))  # by row
        self._scanned = 0  # the first id whose step is not known yet
        self._totals: dict[int, tuple[int, Refs]] = {}  # by length: a first block, and its totals

    def update(self, stored: range, is_end: Callable[[Refs], NDArray[np.bool_]]) -> None:
        """Counts the steps of the items that are new.

        An item whose predecessor has been overwritten gets an arbitrary step. That is harmless,
        since no window reaches back past it.
        """
        capacity, streams = len(self._steps), self._streams
        for first in range(max(self._scanned, stored.start), stored.stop, _SCAN_ITEMS):
            end = min(first + _SCAN_ITEMS, stored.stop)
            # These have a row for each turn of the streams, and a column for each stream.
            turns = np.arange(-(-(end - first) // streams), dtype=np.int64)[:, None]
            previous = first + (turns - 1) * streams + np.arange(streams, dtype=np.int64)
            carried = self._steps[previous[0] % capacity].astype(np.int64)
            began = np.maximum.accumulate(np.where(is_end(previous), turns, -1 - carried))
            steps = np.minimum(turns - began, capacity).ravel()[: end - first]
            self._steps[wrapped_range(first, end, capacity)], self._scanned = steps, end

    def draw_lasts(
        self, count: int, length: int, ids: range, randint: Callable[[int, int], Refs]
    ) -> Refs | None:
        """Draws from those of `ids` that a window can end at. Returns None if there are none."""
        # The first and the last block lie only partly within `ids`, so they are counted each time.
        head = ids.start // _BLOCK_ITEMS
        tail = max(ids.stop // _BLOCK_ITEMS, head + 1)
        in_head, in_tail = self._can_end(np.array([head, tail], np.int64), length, ids).sum(axis=1)
        totals = self._running_totals(length, head + 1, tail)
        lowest, end = int(totals[0] - in_head), int(totals[-1] + in_tail)
        if lowest == end:
            return None
        ranks = lowest + randint(end - lowest, count)
        places = np.searchsorted(totals, ranks, side="right")
        ranks -= np.where(places > 0, totals[places - 1], lowest)
        passed = self._can_end(head + places, length, ids).cumsum(axis=1)
        lasts: Refs = (head + places) * _BLOCK_ITEMS + (passed > ranks[:, None]).argmax(axis=1)
        return lasts

    def _can_end(self, blocks: Refs, length: int, ids: range) -> NDArray[np.bool_]:
        """For each item of each block, whether it is among `ids` and can end a window."""
        items = blocks[:, None] * _BLOCK_ITEMS + np.arange(_BLOCK_ITEMS, dtype=np.int64)
        is_late_enough = self._steps[items % len(self._steps)] >= length - 1
        can_end: NDArray[np.bool_] = is_late_enough & (items >= ids.start) & (items < ids.stop)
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
