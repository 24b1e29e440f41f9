"""Warns of two slips that raise no error: a wrong number of streams, and ragged turns."""

import math
from collections.abc import Callable

import numpy as np

from torchxb._core.array import CompressedArray
from torchxb._core.errors import warn
from torchxb._core.layout import possible_layouts
from torchxb._table.table import Table
from torchxb_kernels.interface import Array, Layout

# The items are examined when this many have been added, then at four times as many, and so on.
FIRST_CHECK = 32
_LAST_CHECK = 1 << 11
_MOST_LAG = 1 << 11
_MOST_BYTES = 1 << 25  # that a check decodes of a column
_PROBES = 12  # how many items are compared with earlier ones
_BYTES_TRIED = 16  # These few rule out most earlier items without a full comparison.

# For each of some earlier observations, whether the given one plainly comes next.
_Test = Callable[[Array, Array], Array]


def warn_of_ragged_turns(streams: int) -> None:
    warn(
        f"These sequences may mix environments. With streams={streams} the items take turns, but "
        "a batch ended in the middle of a turn and the next one ran past its end, as when rows "
        "are left out of a step. Pass stream= to add() and extend() to say whose each item is."
    )


def check_streams(table: Table, stored: range) -> float:
    """Warns if the newest items continue those of some other number than `streams` before.

    `stored` is a range of positions. Returns the position at which to check again.
    """
    schema = table.require_schema()
    for group in schema.groups if len(stored) >= FIRST_CHECK else ():
        columns = [table.columns[c] for c in group]
        if isinstance(columns[0], CompressedArray) and (lag := _lag(table, columns, stored)):
            if lag != table.streams:
                warn(
                    f"Each {schema.names[group[0]]!r} continues the one {lag} item(s) before it, "
                    f"but the buffer has streams={table.streams}. Frames are then not shared, "
                    "which takes several times the memory, and sequences mix environments. Make "
                    f"the buffer with streams={lag}, or pass stream= to add() and extend()."
                )
            return math.inf
    return 4 * stored.stop if stored.stop < _LAST_CHECK else math.inf


def _lag(table: Table, columns: list[CompressedArray], stored: range) -> int:
    """How many items back most of the newest ones find their predecessor, or 0 if unclear."""
    probes, item_bytes = _PROBES, columns[0].nbytes // table.capacity
    most = min(_MOST_LAG, len(stored) - probes, _MOST_BYTES // item_bytes)
    if most < max(table.streams, probes):  # There are too few items, or they are too large.
        return 0

    def read(column: CompressedArray, count: int) -> Array:
        rows = np.arange(stored.stop - count, stored.stop, dtype=np.int64) % table.capacity
        return table.store.decode(table.store.take([column], (rows,)))[0].view(np.uint8)

    own = read(columns[0], probes + most)
    newest = own[most:]
    if (newest == newest[0]).all():  # A still scene continues everything.
        return 0
    # An observation is its predecessor shifted, or else equals its predecessor's partner.
    layouts = possible_layouts(columns[0].shape[1:], columns[0].dtype.itemsize)
    tests = [(_shift_test(layout), own) for layout in layouts]
    if len(columns) > 1:
        tests.append((_is_equal, read(columns[1], probes + most)))
    for test, earlier in tests:
        # Two probes suggest lags, since one may begin an episode, and then all of them vote.
        matches = test(newest[0], earlier[:most]) | test(newest[-1], earlier[probes - 1 : -1])
        if matches.any():
            lags = [*(1 + np.flatnonzero(matches[::-1])[:_PROBES]).tolist(), table.streams]
            votes = {
                lag: sum(test(newest[p], earlier[most + p - lag, None])[0] for p in range(probes))
                for lag in lags
            }
            if 2 * votes[table.streams] >= probes:
                return table.streams
            best = [lag for lag in lags if votes[lag] == max(votes.values())]
            # A scene that repeats also continues itself at multiples of the lag.
            if 3 * votes[best[0]] >= 2 * probes and not any(lag % best[0] for lag in best):
                # A partner may lie several steps ahead. The true predecessor is then the nearer.
                given, found = (
                    np.count_nonzero(newest != own[most - lag : -lag])
                    for lag in (table.streams, best[0])
                )
                return 0 if test is _is_equal and 8 * given < 7 * found else int(best[0])
    return 0


def _is_equal(item: Array, earlier: Array) -> Array:
    matches: Array = (earlier == item).reshape(len(earlier), -1).all(axis=1)
    return matches


def _shift_test(layout: Layout) -> _Test:
    def is_shifted(item: Array, earlier: Array) -> Array:
        item = item.reshape(math.prod(item.shape[: layout.axis]), layout.frames, -1)
        earlier = earlier.reshape(-1, *item.shape)[:, :, 1:]
        kept, matches = item[:, :-1], np.zeros(len(earlier), np.bool_)
        moved = np.flatnonzero(kept != item[:, 1:])
        if len(moved):  # A stack of equal frames is no evidence.
            a, f, b = np.unravel_index(moved[:: -(-len(moved) // _BYTES_TRIED)], kept.shape)
            for at in np.flatnonzero((earlier[:, a, f, b] == kept[a, f, b]).all(axis=1)):
                matches[at] = np.array_equal(earlier[at], kept)
        return matches

    return is_shifted
