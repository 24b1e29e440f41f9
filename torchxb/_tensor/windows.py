"""Draws windows of consecutive items of one stream, uniformly among those within an episode.

Items go by insertion number, so a window is `start + streams * arange(length)`. Usually most starts
are valid, and drawing again after a miss costs nothing that grows with the buffer. Where they are
rare they are listed instead. Items never change, so the list is only ever extended and trimmed.
"""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

from torchxb_kernels.interface import Array, Refs

_DRAWS_A_WINDOW = (2, 8)  # in each round, before the starts are listed
_SPARE_DRAWS = 8
_SCAN_ITEMS = 1 << 18
_LISTS_KEPT = 4


class Windows:
    def __init__(self, capacity: int, streams: int) -> None:
        self._capacity = capacity
        self._streams = streams
        self._lists: dict[tuple[int | str, ...], _StartList] = {}

    def draw(
        self,
        count: int,
        length: int,
        live: range,
        boundaries: Mapping[str, Array],
        randint: Callable[[int, int], Refs],
    ) -> Refs:
        """Insertion numbers, (count, length). No boundary is set before a window's last item."""
        starts = range(live.start, live.stop - (length - 1) * self._streams)
        if not starts:
            raise ValueError(
                f"no sequence of {length} fits: the buffer holds {len(live)} items in "
                f"{self._streams} stream(s), so the longest has {-(-len(live) // self._streams)}"
            )
        steps = np.arange(length) * self._streams
        if not boundaries or length == 1:
            return starts.start + randint(len(starts), count)[:, None] + steps
        found = np.empty(0, np.int64)
        for draws in _DRAWS_A_WINDOW:
            tried = starts.start + randint(len(starts), draws * (count - len(found)) + _SPARE_DRAWS)
            is_cut = self._is_end(tried[:, None] + steps[:-1], boundaries).any(axis=1)
            found = np.concatenate([found, tried[~is_cut]])[:count]
            if len(found) == count:
                return found[:, None] + steps
        valid = self._list(starts, length, boundaries)
        if not len(valid):
            raise ValueError(
                f"no sequence of {length} fits: {' or '.join(map(repr, boundaries))} ends every "
                "stored episode sooner. Ask for shorter ones, or pass boundary=None to cross ends"
            )
        found = np.concatenate([found, valid[randint(len(valid), count - len(found))]])
        return found[:, None] + steps

    def _is_end(self, ids: Refs, boundaries: Mapping[str, Array]) -> NDArray[np.bool_]:
        rows = ids % self._capacity
        is_end = np.zeros(ids.shape, np.bool_)
        for flags in boundaries.values():
            is_end |= flags.reshape(-1)[rows] != 0
        return is_end

    def _list(self, starts: range, length: int, boundaries: Mapping[str, Array]) -> Refs:
        """The valid ones among `starts`, looking only at those that are new since the last call."""
        key: tuple[int | str, ...] = (length, *boundaries)
        listed = self._lists.pop(key, None) or _StartList()
        if len(self._lists) >= _LISTS_KEPT:
            del self._lists[next(iter(self._lists))]
        streams = self._streams
        for first in range(max(listed.scanned, starts.start), starts.stop, _SCAN_ITEMS):
            count = min(_SCAN_ITEMS, starts.stop - first)
            rows = -(-count // streams) + length - 2
            is_end = self._is_end(first + np.arange(rows * streams), boundaries)
            ends = np.pad(is_end.reshape(rows, streams).cumsum(axis=0), ((1, 0), (0, 0)))
            is_valid = ends[length - 1 :] == ends[: 1 - length]
            listed.append(first + np.flatnonzero(is_valid.ravel()[:count]))
        listed.scanned = starts.stop
        self._lists[key] = listed
        return listed.since(starts.start)


class _StartList:
    """A queue of rising numbers."""

    def __init__(self) -> None:
        self.scanned = 0
        self._numbers: Refs = np.empty(0, np.int64)
        self._first = self._end = 0

    def append(self, numbers: Refs) -> None:
        if self._end + len(numbers) > len(self._numbers):
            kept = self._numbers[self._first : self._end]
            self._numbers = np.pad(kept, (0, len(kept) + len(numbers)))
            self._first, self._end = 0, len(kept)
        self._numbers[self._end : self._end + len(numbers)] = numbers
        self._end += len(numbers)

    def since(self, lowest: int) -> Refs:
        self._first += int(np.searchsorted(self._numbers[self._first : self._end], lowest))
        return self._numbers[self._first : self._end]
