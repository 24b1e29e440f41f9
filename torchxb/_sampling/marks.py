"""What is known about the end of each item's episode, besides its flags.

Note [Breaks]
There is a break after an item if its `next_x` was not the `x` of the following item in its stream,
when the two were added. Writes do not look for breaks. Two items are compared when a reader first
needs to know, or before an update changes either of them, and the result is kept. If the item has
no successor yet when its `next_x` is changed, a digest of the old value is kept to compare with.

Breaks normally show time limits and restarts, which are rare. If most items without a flag have
one, the items are not in the order that `streams` says, and windows would be nonsense. So each such
item votes, against if it has a break, and reading raises while the votes against are the most.
"""

from collections.abc import Mapping
from hashlib import blake2b
from itertools import chain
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
_REWRITTEN = 32  # An update has changed one of them, so their values no longer show a break.
_VOTED = 64  # It counts in `Marks.margin`.
_RECORDED = ENDED | CUT | LOADED
_ALL_BUT_VOTED = _RECORDED | _COMPARED | _BREAK | _REWRITTEN
_ONLY_RECORDED_ENDS = Rule(frozenset())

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
_VOTES = np.array([0 if not m & _VOTED else -1 if m & _BREAK else 1 for m in range(256)], np.int8)


class Marks:
    """A byte for each row. Its owner calls `follow` before any other use."""

    def __init__(self, table: Table, stored: range) -> None:
        self.margin = 0  # the votes for, less those against. See Note [Breaks].
        self._table, self._bytes = table, np.zeros(table.capacity, np.uint8)
        self._followed_to = stored.stop  # the first position that `follow` has not met
        # By a partner's name and then by row, for the rows that are rewritten and not yet compared.
        self._digests: dict[str, Array] = {}

    def follow(self, stored: range) -> None:
        """Clears the marks of the items that have been overwritten."""
        if self._followed_to == stored.stop:
            return
        if (added := self._table.capacity - len(self._bytes)) > 0:
            self._digests = {name: np.pad(old, (0, added)) for name, old in self._digests.items()}
            self._bytes = np.pad(self._bytes, (0, added))
        if not stored.start:
            self._followed_to = stored.stop
            return
        rows = wrapped_range(max(self._followed_to, stored.start), stored.stop, len(self._bytes))
        votes = self._bytes[rows].tobytes().translate(_VOTES.data)  # quicker than NumPy for a few
        margin = self.margin - votes.count(1) + votes.count(-1 & 0xFF)
        counted = (self, "margin", margin), (self, "_followed_to", stored.stop)
        commit([(self._bytes, rows, 0), *counted])

    def has(self, rows: Refs, bit: int) -> NDArray[np.bool_]:
        return (self._bytes[rows] & bit).astype(np.bool_)

    def record(self, rows: Refs, bit: int) -> None:
        """Records an end after items that have no successor yet."""
        self._bytes[rows] |= bit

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
        abstains = self.is_end(_ONLY_RECORDED_ENDS, flags, rows, following, is_flagged)
        old = self._bytes[rows]
        new = np.where(abstains, old & _ALL_BUT_VOTED, old | _VOTED)
        margin = self.margin + int(_VOTES[new].sum() - _VOTES[old].sum())
        commit([(self._bytes, rows, new), (self, "margin", margin)])

    def count_votes(self) -> tuple[int, int]:
        """How many items have voted against, and how many have voted."""
        votes = _VOTES[self._bytes]
        return int(np.count_nonzero(votes < 0)), int(np.count_nonzero(votes))

    def keep_breaks(self, flags: Flags, rows: Refs, following: Refs) -> None:
        """Finds the breaks after these rows, since an update is about to hide them."""
        is_open = ~self.has(rows, _COMPARED)
        self._compare(flags, rows[is_open], following[is_open])
        self._bytes[rows] |= _REWRITTEN

    def keep_partners(self, flags: Flags, rows: Refs) -> None:
        """Does the same for rows that have no successor to compare with yet."""
        rows = rows[~self.has(rows, _REWRITTEN)]
        for _, c in chain(*flags.pairs) if len(rows) else ():
            self._digests_of(flags.schema.names[c])[rows] = _digests(self._table, rows, c)
        self._bytes[rows] |= _REWRITTEN

    def _digests_of(self, name: str) -> Array:
        if name not in self._digests:
            self._digests[name] = np.zeros(len(self._bytes), np.uint64)
        return self._digests[name]

    def _compare(self, flags: Flags, rows: Refs, following: Refs) -> None:
        """A break needs every pair to differ, in at least one of its fields."""
        differing = np.arange(len(rows), dtype=np.int64)
        for pair in flags.pairs:
            differs = np.zeros(len(differing), np.bool_)
            for field, partner in pair:
                at = differing[~differs]
                differs[~differs] = self._differ(partner, rows[at], field, following[at])
            differing = differing[differs]
        marks = self._bytes[rows] | _COMPARED
        marks[differing] |= _BREAK
        self._bytes[rows] = marks

    def _differ(self, partner: int, rows: Refs, field: int, following: Refs) -> Array:
        """Whether one column in each row differed from another in the following row, when added."""
        table, schema = self._table, self._table.require_schema()
        differs, is_rewritten = np.ones(len(rows), np.bool_), self.has(rows, _REWRITTEN)
        is_shared = any({field, partner} <= {*group} for group in schema.groups)
        if is_shared and isinstance(table.columns[field], CompressedArray):
            earlier, later = (stored_array(table.columns[c]) for c in (partner, field))
            differs = earlier[rows] != later[following]  # Equal references need no decoding.
        unsure = np.flatnonzero(differs & ~is_rewritten)
        step = 1 + _MOST_COMPARED_BYTES // max(table.columns[field].nbytes // table.capacity, 1)
        for at in (unsure[start : start + step] for start in range(0, len(unsure), step)):
            (old,), (new,) = table.arrays(rows[at], [partner]), table.arrays(following[at], [field])
            is_other = old != new
            if old.dtype.kind in "fc" and is_other.any():
                is_other &= ~(np.isnan(old) & np.isnan(new))
            differs[at] = is_other.any(axis=tuple(range(1, old.ndim)))
        if is_rewritten.any():
            kept = self._digests_of(schema.names[partner])[rows[is_rewritten]]
            differs[is_rewritten] = kept != _digests(table, following[is_rewritten], field)
        return differs

    def state(self, among: Refs | slice) -> dict[str, Any]:
        """The marks of those rows that could not be found again, numbered as they are `among`."""
        marks = self._bytes[among]
        rows = np.flatnonzero(marks & (_RECORDED | _REWRITTEN))
        kept = np.where(marks[rows] & _REWRITTEN, _ALL_BUT_VOTED, _RECORDED).astype(np.uint8)
        digests = {name: by_row[among][rows] for name, by_row in self._digests.items()}
        return {"rows": rows, "marks": marks[rows] & kept, "digests": digests}

    def restore(self, state: Mapping[str, Any], count: int) -> None:
        """Takes what `state` gave. Raises ValueError unless it fits `count` items."""
        rows, marks = state["rows"], state["marks"]
        is_possible = (rows.dtype, marks.dtype, marks.shape) == (np.int64, np.uint8, rows.shape)
        if not is_possible or ((rows < 0) | (rows >= count) | (marks > _ALL_BUT_VOTED)).any():
            raise ValueError("the ends of its episodes do not fit its items")
        self._bytes[rows] = marks
        for name, digests in state.get("digests", {}).items():
            self._table.require_schema().column_of(name)
            self._digests_of(name)[rows] = digests


def _digests(table: Table, rows: Refs, c: int) -> Array:
    """64 bits for each row of a column, which are the same for equal values and for NaNs."""
    digests = []
    for at in range(len(rows)):
        (value,) = table.arrays(rows[at : at + 1], [c])
        if value.dtype.kind in "fc" or value.dtype == np.int64:  # Those may yet widen to floats.
            value = np.where(np.isnan(value), np.nan, value + 0.0)  # Adding turns -0.0 into 0.0.
        digests.append(blake2b(value.tobytes(), digest_size=8).digest())
    return np.frombuffer(b"".join(digests), "<u8")
