"""An index of each item's step: how many items of its episode came before it.

A window of `length` can end at an item whose step is at least `length - 1`, unless its first item
has been overwritten since. To find the n-th such item quickly, each length has running totals of
them over blocks of consecutive positions. All lengths share the steps.
"""

from collections.abc import Callable
from typing import Any, TypeAlias
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from torchxb._core.lock import commit
from torchxb._sampling.streams import Order, in_parts, wrapped_range
from torchxb_kernels.interface import Array, Refs

# Whether an episode ends between each of some rows and its successor.
IsEnd: TypeAlias = Callable[[Refs, Refs], NDArray[np.bool_]]
RandInt: TypeAlias = Callable[[int, int], Refs]  # draws so many numbers below a bound

_MOST_ITEMS = 1 << 18  # The most that are mended or totalled at a time, to bound the memory used.
# The draws for each missing window in each round, before all the steps are searched.
_DRAWS_FROM_THE_INDEX = (1, 8, 64)
_BLOCK_ITEMS = 128  # Each length costs 8 bytes a block, and each window a look at one block.
_LENGTHS_KEPT = 256


class Steps:
    """The steps under one rule for where episodes end."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._steps = np.zeros(capacity, np.min_scalar_type(capacity))  # by row
        self._scanned = 0  # the first position whose step is not known yet
        self._totals: dict[int, tuple[int, Refs]] = {}  # by length: a first block, and its totals
        # The `WindowMasses` made from these steps. `mend` has them scan the changed part again.
        self.dependants: WeakSet[Any] = WeakSet()

    def __getitem__(self, rows: Refs) -> Refs:
        """The step of each row. It may count items that have since been overwritten."""
        return self._steps[rows].astype(np.int64)

    def take_in(self, order: Order, is_end: IsEnd) -> None:
        """Counts the steps of the items that are new."""
        for positions in in_parts(self._scanned, order.stored):
            rows = order.by_stream(positions)
            self._steps[rows] = self._count(rows, order, is_end)
            self._scanned = int(positions[-1]) + 1

    def mend(self, rows: Refs, order: Order, is_end: IsEnd) -> None:
        """Counts again from these rows, before which an end has come or gone, to the next end."""
        if not len(rows):
            return
        lengths = 1 + self.reach(rows, order.count_after(rows), order)
        first = int(order.positions_of(rows).min())
        for dependant in self.dependants:
            dependant.scanned = min(dependant.scanned, first)
        if lengths.sum() > _MOST_ITEMS:  # The next `take_in` counts everything again.
            self._scanned, self._totals = 0, {}
            return
        ahead = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
        rows = order.shift(np.repeat(rows, lengths), ahead)
        rows = order.by_stream(np.unique(order.positions_of(rows)))
        old, new = self._steps[rows], self._count(rows, order, is_end)
        blocks, mended = order.positions_of(rows) // _BLOCK_ITEMS, {}
        for length, (block, totals) in self._totals.items():
            gained = (new >= length - 1).astype(np.int64) - (old >= length - 1)
            by_block = np.bincount(np.maximum(blocks - block + 1, 0), gained, len(totals))
            mended[length] = block, totals + by_block[: len(totals)].astype(np.int64).cumsum()
        commit([(self._steps, rows, new), (self, "_totals", mended)])

    def reach(self, rows: Refs, most: Refs, order: Order) -> Refs:
        """How many steps each row's episode goes on, up to `most`, which must be stored."""
        # The item `n` steps on is in the same episode if its own step is at least `n`.
        reach = np.zeros(len(rows), np.int64)
        for bit in reversed(range(int(most.max(initial=0)).bit_length())):
            tried = np.minimum(reach + (1 << bit), most)
            reach = np.where(self[order.shift(rows, tried)] >= tried, tried, reach)
        return reach

    def _count(self, rows: Refs, order: Order, is_end: IsEnd) -> Array:
        """The steps of `rows`, which have each stream's together and in order."""
        has_previous = order.count_before(rows) > 0
        previous = order.shift(rows, -has_previous.astype(np.int64))
        goes_on = has_previous & ~is_end(previous, rows)
        # A run is items of one episode that are next to each other in `rows`.
        at = np.arange(len(rows), dtype=np.int64)
        run = np.maximum.accumulate(np.where(goes_on & (previous == rows[at - 1]), 0, at))
        carried = np.where(goes_on, self[previous] + 1, 0)
        steps: Array = np.minimum(carried[run] + at - run, self.capacity)
        return steps.astype(self._steps.dtype)

    def draw_lasts(self, count: int, length: int, order: Order, randint: RandInt) -> Refs | None:
        """Draws from the rows that a window can end at. Returns None if there are none."""
        # With turns this leaves out every window whose first item is gone. With named streams some
        # remain, and are drawn again.
        positions, found = order.stored[(length - 1) * order.stride :], np.empty(0, np.int64)
        for draws in _DRAWS_FROM_THE_INDEX:
            rows = self._draw_ranked(draws * (count - len(found)), length, positions, randint)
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

    def _draw_ranked(self, count: int, length: int, among: range, randint: RandInt) -> Refs | None:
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
        step = max(1, _MOST_ITEMS // _BLOCK_ITEMS)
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
