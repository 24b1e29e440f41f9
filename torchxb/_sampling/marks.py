"""What is known about the end of each item's episode, besides its flags.

Note [Breaks]
There is a break after an item if its `next_x` was not the `x` of the following item in its stream,
when the two were added. Writes do not look for breaks. Two items are compared when a reader first
needs to know, or before an update changes either of them, and the result is kept.

Breaks normally show time limits and restarts, which are rare. If most items without a flag have
one, the items are not in the order that `streams` says, and windows would be nonsense. So each such
item votes, against if it has a break, and reading raises while the votes against are the most.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchxb._core.array import CompressedArray, stored_array
from torchxb._core.lock import commit
from torchxb._sampling.flags import Flags, Rule
from torchxb._sampling.streams import wrapped_range
from torchxb._table.table import Table
from torchxb_kernels.interface import Array, Refs

# An item has a byte of these bits. docs/format.md lists those that files keep.
ENDED = 1  # `end_episodes` ended its episode.
CUT = 2  # A conversion, or another process, took its successor away.
LOADED = 4  # It was its stream's newest at a load, so its episode ends unless a partner goes on.
_COMPARED = 8  # It has been compared with its successor.
_BREAK = 16  # They differed.
_REWRITTEN = 32  # An update has since changed one of them, so they cannot be compared again.
_VOTED = 64

_GOES_ON, _ENDS, _UNKNOWN = range(3)
_MOST_COMPARED_BYTES = 1 << 22


def _verdict(mark: int, has_breaks: bool) -> int:
    if mark & (ENDED | CUT):
        return _ENDS
    if not has_breaks and not mark & LOADED:
        return _GOES_ON
    return _UNKNOWN if not mark & _COMPARED else _ENDS if mark & _BREAK else _GOES_ON


# By mark: the verdict of a rule without breaks and of one with them, and the item's vote.
_VERDICTS = [bytes(_verdict(m, has) for m in range(256)) for has in (False, True)]
_VOTES = np.array([0 if not m & _VOTED else -1 if m & _BREAK else 1 for m in range(128)], np.int8)


class Marks:
    """A byte for each row. Its owner calls `follow` before any other use."""

    def __init__(self, table: Table, stored: range) -> None:
        self.margin = 0  # the votes for, less those against. See Note [Breaks].
        self._table, self._bytes = table, np.zeros(table.capacity, np.uint8)
        self._seen = stored.stop

    def follow(self, stored: range) -> None:
        """Clears the marks of the items that have been overwritten."""
        if self._seen == stored.stop:
            return
        if (added := self._table.capacity - len(self._bytes)) > 0:
            self._bytes = np.pad(self._bytes, (0, added))
        if not stored.start:
            self._seen = stored.stop
            return
        rows = wrapped_range(max(self._seen, stored.start), stored.stop, len(self._bytes))
        margin = self.margin - int(_VOTES[self._bytes[rows]].sum())
        commit([(self._bytes, rows, 0), (self, "margin", margin), (self, "_seen", stored.stop)])

    def has(self, rows: Refs, bit: int) -> NDArray[np.bool_]:
        return (self._bytes[rows] & bit).astype(np.bool_)

    def set(self, rows: Refs, bit: int) -> None:
        """Records an end after items that have no successor yet."""
        marks = self._bytes[rows] | bit
        if bit == LOADED:  # A partner that was rewritten cannot show that the stream goes on.
            marks[marks & _REWRITTEN != 0] |= _BREAK
        self._bytes[rows] = marks

    def is_end(
        self, rule: Rule, flags: Flags, rows: Refs, following: Refs, is_flagged: NDArray[np.bool_]
    ) -> NDArray[np.bool_]:
        """Whether an episode ends between each row and its successor, given which are flagged."""
        # For a few thousand bytes, `translate` and `in` are several times as quick as NumPy.
        found = bytearray(self._bytes.take(rows).data).translate(_VERDICTS[rule.has_breaks])
        verdicts = np.frombuffer(found, np.uint8).reshape(rows.shape)
        verdicts[is_flagged] = _ENDS
        if _UNKNOWN in found:
            is_unknown = verdicts == _UNKNOWN
            at = is_unknown & (rows != following)
            self._compare(flags, rows[at], following[at])
            verdicts[is_unknown] = self.has(rows[is_unknown], _BREAK)
        return verdicts.view(np.bool_)

    def vote(self, flags: Flags, rows: Refs, following: Refs) -> None:
        """Casts or changes the votes of these distinct rows."""
        is_flagged = flags.auto.is_flagged(self._table, rows, following)
        self.is_end(flags.auto, flags, rows, following, is_flagged)
        # The ends that hold without breaks, such as the recorded ones, have no vote.
        abstains = self.is_end(Rule(frozenset()), flags, rows, following, is_flagged)
        old = self._bytes[rows]
        new = np.where(abstains, old & (127 - _VOTED), old | _VOTED)
        margin = self.margin + int(_VOTES[new].sum() - _VOTES[old].sum())
        commit([(self._bytes, rows, new), (self, "margin", margin)])

    def count_votes(self) -> int:
        return int(np.count_nonzero(self._bytes & _VOTED))

    def settle(self, flags: Flags, rows: Refs, following: Refs) -> None:
        """Finds the breaks after these rows for good, since an update is about to change them.

        A row that follows itself has no successor yet, and is taken to have no break.
        """
        is_open = ~self.has(rows, _COMPARED)
        is_newest = rows == following
        self._compare(flags, rows[is_open & ~is_newest], following[is_open & ~is_newest])
        self._bytes[rows[is_newest & self.has(rows, LOADED)]] |= _BREAK
        self._bytes[rows] |= _COMPARED | _REWRITTEN

    def _compare(self, flags: Flags, rows: Refs, following: Refs) -> None:
        """A break needs every pair to differ, in at least one of its fields."""
        differing = np.arange(len(rows), dtype=np.int64)
        for pair in flags.pairs:
            differs = np.zeros(len(differing), np.bool_)
            for columns in pair:
                at = differing[~differs]
                differs[~differs] = _is_broken(self._table, columns, rows[at], following[at])
            differing = differing[differs]
        marks = self._bytes[rows] | _COMPARED
        marks[differing] |= _BREAK
        self._bytes[rows] = marks

    def lasting(self, count: int) -> tuple[Refs, Array]:
        """Those of the first `count` rows whose marks could not be found again, and the marks."""
        rows = np.flatnonzero(self._bytes[:count] & (ENDED | CUT | LOADED | _REWRITTEN))
        marks = self._bytes[rows]
        is_rewritten = marks & _REWRITTEN != 0
        return rows, np.where(is_rewritten, marks & (_VOTED - 1), marks & (_COMPARED - 1))

    def copy_from(self, source: "Marks", rows: Refs) -> None:
        """Gives the first rows the marks of these rows of `source`, without their votes."""
        marks = source._bytes[rows] & (_VOTED - 1)
        self._bytes[np.flatnonzero(marks)] = marks[marks != 0]

    def restore(self, rows: Any, marks: Any, count: int) -> None:
        """Takes what `lasting` gave. Raises ValueError unless it fits `count` items."""
        is_possible = (rows.dtype, marks.dtype, marks.shape) == (np.int64, np.uint8, rows.shape)
        if not is_possible or ((rows < 0) | (rows >= count) | (marks >= _VOTED)).any():
            raise ValueError("the ends of its episodes do not fit its items")
        self._bytes[rows] = marks


def _is_broken(table: Table, columns: tuple[int, int], rows: Refs, following: Refs) -> Array:
    """Whether the partner in each row differs from its field in the following row."""
    field, partner = (table.columns[c] for c in columns)
    differs = np.ones(len(rows), np.bool_)
    is_shared = any({*columns} <= {*group} for group in table.require_schema().groups)
    if is_shared and isinstance(field, CompressedArray):  # Equal references need no decoding.
        differs = stored_array(partner)[rows] != stored_array(field)[following]
    unsure = np.flatnonzero(differs)
    step = 1 + _MOST_COMPARED_BYTES // max(field.nbytes // table.capacity, 1)
    for start in range(0, len(unsure), step):
        at = unsure[start : start + step]
        (now,), (then,) = (
            table.arrays(following[at], columns[:1]),
            table.arrays(rows[at], columns[1:]),
        )
        differs[at] = differ(now, then)
    return differs


def differ(items: Array, others: Array) -> Array:
    """Whether each item differs anywhere from the other of its index. NaN equals NaN."""
    is_other = items != others
    if items.dtype.kind in "fc" and is_other.any():
        is_other &= ~(np.isnan(items) & np.isnan(others))
    return np.asarray(is_other.any(axis=tuple(range(1, items.ndim))))
