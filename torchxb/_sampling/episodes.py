"""Where a ring's episodes end, for sequences, offsets and lists of episodes alike.

Writes do nothing here. The index takes in the items that are new when it is next read, and a ring
whose episodes are never asked for allocates nothing for it.

An episode ends at a flag (flags.py), or at a recorded end or a break (marks.py). A ring has one
`EpisodeIndex`. Each read asks it for `Episodes`, a short-lived view under one `boundary`. Near
neighbours are checked one by one, and far ones through each item's step number (steps.py).
"""

import operator
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, overload

import numpy as np
import torch
from numpy.typing import NDArray

from torchxb._sampling.flags import Flags, Rule, is_set
from torchxb._sampling.ids import as_ids
from torchxb._sampling.marks import ENDED, Marks
from torchxb._sampling.steps import Steps
from torchxb._sampling.streams import Order, in_parts
from torchxb._table.fields import Fields
from torchxb._table.table import Table
from torchxb_kernels.interface import Array, Refs

_MOST_UNCOUNTED_VOTES = 1024  # so that no read has many items to compare
_MOST_CHANGED_FLAGS = 1 << 12  # After more than this, indexing afresh is quicker than mending.
_NEAR_OFFSETS = 64  # Offsets up to this are checked item by item, and farther ones by `Steps`.
_INTERRUPTIONS_KEPT = 1024


class EpisodeIndex:
    """A ring's recorded ends, its breaks, and an index of steps for each rule that needs one."""

    def __init__(self, table: Table, has_declared_ends: bool = False) -> None:
        self.table = table
        self.has_declared_ends = has_declared_ends  # whether `end_episodes` has been called
        # Each time that a process came back to a stream that another had taken over: the position
        # of its own previous item, and that of the other's last one.
        self.interruptions = deque[tuple[int, int]](maxlen=_INTERRUPTIONS_KEPT)
        self._flags: Flags | None = None
        self._marks: Marks | None = None
        self._steps: dict[Rule | None, Steps] = {}
        self._voted_to = 0  # The items before this position have had their predecessors vote.
        self._changed: set[int] = set()  # the positions whose flags were updated since a read

    @property
    def flags(self) -> Flags:
        if self._flags is None or self._flags.schema is not self.table.schema:
            self._flags = Flags(self.table.require_schema())
        return self._flags

    def marks(self, stored: range) -> Marks:
        """The marks of the items at these positions, which are all that are stored."""
        self._marks = self._marks or Marks(self.table, stored)
        self._marks.follow(stored)
        return self._marks

    def within(self, boundary: Fields, order: Order) -> "Episodes":
        """Catches up, and returns the episodes under `boundary`. Raises if they may be wrong."""
        rule = self.flags.rule(boundary, self.has_declared_ends)
        if self._marks:
            self._marks.follow(order.stored)
        if self._changed:
            self._mend(order)
        if self.interruptions:
            self._refuse_interruptions(rule, order)
        if rule and rule.has_breaks:
            self._refuse_mostly_breaks(order)
        return Episodes(self, rule, order)

    def is_end(self, rule: Rule | None, rows: Refs, following: Refs) -> NDArray[np.bool_]:
        """Whether an episode ends between each row and its successor.

        A row that has no successor may be given as its own. The answer for it means nothing.
        """
        if rule is None:
            return np.zeros(rows.shape, np.bool_)
        is_flagged = rule.is_flagged(self.table, rows, following)
        if self._marks is None:
            return is_flagged
        return self._marks.is_end(rule, self.flags, rows, following, is_flagged)

    def steps(self, rule: Rule | None, order: Order) -> Steps:
        if rule not in self._steps or self._steps[rule].capacity != self.table.capacity:
            self._steps[rule] = Steps(self.table.capacity)
        self._steps[rule].take_in(order, partial(self.is_end, rule))
        return self._steps[rule]

    def before_update(
        self, rows: Refs, values: Mapping[int, Array], order: Callable[[], Order]
    ) -> None:
        """Prepares for these distinct rows to get new values in some columns."""
        flags, table = self.flags, self.table
        paired = [columns for pair in flags.pairs for columns in pair]
        if any(field in values for field, _ in paired):
            self.marks(order().stored).keep_breaks(flags, *_with_predecessors(order(), rows))
        if any(partner in values for _, partner in paired):
            marks, is_newest = self.marks(order().stored), order().count_after(rows) == 0
            marks.keep_breaks(flags, rows[~is_newest], order().shift(rows[~is_newest], 1))
            marks.keep_partners(flags, rows[is_newest])
        # Only the flags that steps or votes were worked out from need to be followed.
        rules = [*self._steps, flags.auto] if self._voted_to else self._steps
        for c in {
            c for rule in rules if rule for c in rule.last_flags | rule.first_flags if c in values
        }:
            leaf = flags.schema.leaves[c]
            differs = is_set(leaf, table.columns[c].take(rows)) != is_set(leaf, values[c].ravel())
            if len(self._changed) + np.count_nonzero(differs) > _MOST_CHANGED_FLAGS:
                self._steps, self._voted_to, self._changed = {}, 0, set()
                return
            self._changed.update(order().positions_of(rows[differs]).tolist())

    def _mend(self, order: Order) -> None:
        """Follows the flags that updates have changed, each of which affects two links."""
        stored = [position for position in self._changed if position in order.stored]
        changed = np.array(stored, np.int64) % self.table.capacity
        successors = order.shift(changed, np.minimum(order.count_after(changed), 1))
        previous, rows = _with_predecessors(order, np.union1d(changed, successors))
        if self._voted_to:
            self.marks(order.stored).vote(self.flags, previous, rows)
        for rule in self._steps:
            self.steps(rule, order).mend(rows, order, partial(self.is_end, rule))
        self._changed = set()

    def _refuse_mostly_breaks(self, order: Order) -> None:
        """See Note [Breaks]. The newest votes may wait, as long as they cannot turn the result."""
        stored, marks = order.stored, self.marks(order.stored)
        first = max(self._voted_to, stored.start)
        if self._voted_to and stored.stop - first <= min(marks.margin, _MOST_UNCOUNTED_VOTES):
            return
        for positions in in_parts(first, stored):
            marks.vote(self.flags, *_with_predecessors(order, positions % self.table.capacity))
            self._voted_to = int(positions[-1]) + 1
        if marks.margin < 0:
            (against, votes), (field, partner) = marks.count_votes(), self.flags.pairs[0][0]
            names = self.flags.schema.names
            raise ValueError(
                f"in {against:,} of the {votes:,} items that end no episode, "
                f"{names[partner]!r} is not the following item's {names[field]!r}. Either the "
                f"items do not take turns as streams={self.table.streams} says: pass streams=, or "
                f"stream= to add() and extend(). Or {names[partner]!r} is several steps ahead: "
                "name the flags, as in boundary='done'"
            )

    def _refuse_interruptions(self, rule: Rule | None, order: Order) -> None:
        stored = [pair for pair in self.interruptions if pair[0] in order.stored]
        last, newest = np.array(stored, np.int64).reshape(-1, 2).T % self.table.capacity
        resumed = order.shift(newest, np.minimum(order.count_after(newest), 1))
        has_ended = self.marks(order.stored).has(last, ENDED) | (resumed == newest)
        for each in {self.flags.auto, rule or self.flags.auto}:  # The usual flags always count.
            has_ended |= each.is_flagged(self.table, last, resumed)
        if not has_ended.all():
            raise ValueError(
                "several processes wrote to one stream in mid-episode: give each environment its "
                "own, with streams= and add(item, stream=...)"
            )
        self.interruptions.clear()

    def state(self, stored: range) -> dict[str, Any]:
        state: dict[str, Any] = {"declared": self.has_declared_ends}
        return state | self.marks(stored).state(slice(len(stored))) if self._marks else state

    def restore(self, state: Mapping[str, Any], stored: range) -> None:
        self.has_declared_ends = state["declared"] is True
        if "rows" in state:
            self.marks(stored).restore(state, len(stored))


class Episodes:
    """The stored episodes under one rule, or with none whole streams. Good until the next write."""

    def __init__(self, index: EpisodeIndex, rule: Rule | None, order: Order) -> None:
        self.index, self.rule, self.order = index, rule, order

    def are_whole(self, windows: Refs) -> NDArray[np.bool_]:
        """Whether each window, of consecutive rows of a stream, lies within one episode."""
        is_end = self.index.is_end(self.rule, windows[:, :-1].copy(), windows[:, 1:])
        return ~np.asarray(is_end.any(axis=1))

    def steps(self) -> Steps:
        return self.index.steps(self.rule, self.order)

    def reach(self, rows: Refs, sign: int, most: int) -> Refs:
        """How many steps in one direction each row's episode goes on, up to `most`."""
        order, most = self.order, min(most, len(self.order.stored))
        stored = np.minimum(order.count_after(rows) if sign > 0 else order.count_before(rows), most)
        if self.rule is None or not most:
            return stored
        if most > _NEAR_OFFSETS:
            steps = self.steps()
            return steps.reach(rows, stored, order) if sign > 0 else np.minimum(stored, steps[rows])
        # The rows are the last axis, since NumPy is quickest along a long one.
        distances = np.arange(most + 1, dtype=np.int64)[:, None]
        path = order.shift(rows, sign * np.minimum(distances, stored))
        earlier, later = (path[:-1], path[1:]) if sign > 0 else (path[1:], path[:-1])
        distance, row = self.index.is_end(self.rule, earlier, later).nonzero()
        np.minimum.at(stored, row, distance)
        return stored

    def listed(self, first_id: int) -> "EpisodeList":
        """Every episode's ids, given that of the item at position 0."""
        order = self.order
        rows = order.by_stream(as_ids(order.stored))
        starts = np.flatnonzero(np.minimum(order.count_before(rows), self.steps()[rows]) == 0)
        ids = order.positions_of(rows) + first_id
        spans = np.stack([starts, np.append(starts[1:], len(rows))], axis=1)
        return EpisodeList(ids, spans[ids[starts].argsort()])


class EpisodeList(Sequence[torch.Tensor]):
    """The ids of each episode that was stored when this was made, by its first id."""

    def __init__(self, ids: Refs, spans: Refs) -> None:
        self._ids, self._spans = ids, spans  # Each span is an episode's start and stop in `ids`.

    def __len__(self) -> int:
        return len(self._spans)

    def __repr__(self) -> str:
        return f"<{len(self):,} episodes of {int(np.diff(self._spans).sum()):,} items in all>"

    @overload
    def __getitem__(self, index: int) -> torch.Tensor: ...
    @overload
    def __getitem__(self, index: slice) -> "EpisodeList": ...
    def __getitem__(self, index: int | slice) -> "torch.Tensor | EpisodeList":
        if isinstance(index, slice):
            return EpisodeList(self._ids, self._spans[index])
        if not -len(self) <= (number := operator.index(index)) < len(self):
            raise IndexError(f"there is no episode {number}: the buffer has {len(self):,}")
        return torch.from_numpy(self._ids[slice(*self._spans[number])].copy())


NO_EPISODES = EpisodeList(np.zeros(0, np.int64), np.zeros((0, 2), np.int64))


def _with_predecessors(order: Order, rows: Refs) -> tuple[Refs, Refs]:
    """The predecessors of those of `rows` that have one, and those rows."""
    rows = rows[order.count_before(rows) > 0]
    return order.shift(rows, -1), rows
