"""Frees a field's dead bytes, by copying its live records to new pages a slice at a time.

Note [Memory follows live content]
A ring's pages usually die in the order that they were written, and go by Note [When a page may
go]. But updates leave dead records all over the field, a key that a still scene uses for many laps
keeps every page after it, and a page of large frames can outweigh the whole buffer. So several
times a lap, in a *review*, the cleaner estimates the live bytes from the pages' counts. If far more
is held, it starts a *pass*, which copies all that is live to the head.

A pass goes through the old pages from the newest to the oldest, a few in each *slice*. A slice
copies the items of its pages, and points their rows at the copies in one commit. Links only lead
backwards, so nothing needs those pages any more and they go at once: the field never holds more
than a slice twice. Writes pay for the slices in proportion to their size, so none waits for long.

Writes go on between the slices, and a new item that links back over a slice keeps that slice's
pages for a lap. So if it costs little, every stream *restarts* after each slice: its next item
links to nothing older, and stores a new key. A link can only reach so far back, so enough slices
force a restart anyway. Where keys are so large that this would matter, as with still photographs,
the slices are made large enough that a restart after each costs little.
"""

import ctypes
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from torchxb._core.field_encoder import FieldEncoder
from torchxb._core.lock import commit
from torchxb._core.pages import Pages
from torchxb_kernels.interface import Array, Destination, HostKernels, Moved, Refs

SLACK_BYTES = 3 << 19  # This many dead bytes are never worth a copy.
_REVIEWS_A_LAP = 8
_LEAST_RAW_BYTES_BETWEEN_REVIEWS = 1 << 19
_ITEMS_MOVED_AN_ITEM_WRITTEN = 6
_SLICE_BYTES, _SLICE_REFS = 1 << 23, 1 << 15  # A usual slice ends at the first that it reaches.
# A pass searches all the rows this many times, each time for the items of many slices.
_SEARCHES_A_PASS, _ROWS_AT_A_TIME = 16, 1 << 17
# Restarting the streams counts as cheap if a slice, or a link's reach, is this much larger.
_SLICE_OVER_RESTART, _REACH_OVER_RESTART = 16, 32
_NO_COPIES: Refs = np.zeros((0, 3), np.int64)

_trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


class _Pass(NamedTuple):
    """How far a pass has come."""

    restart_bytes: int  # What it costs to restart every stream.
    stop: int  # The items before this offset have yet to move.
    # Records before `stop` that earlier slices have had to copy already, such as old keys. As in
    # `Moved.copies`, a row has the original's offset, the copy's, and the oldest that this needs.
    copies: Refs
    # The last search found, in each column, the `rows` that refer to offsets from `searched` on.
    searched: int
    rows: list[Refs]


class Cleaner:
    """One field's cleaner. The `columns` that it is given are flat arrays of references.

    References in any other array are not moved, and they keep their pages.
    """

    def __init__(
        self, pages: Pages, kernels: HostKernels, encoder: FieldEncoder, streams: int
    ) -> None:
        self._pages, self._kernels, self._encoder, self._streams = pages, kernels, encoder, streams
        self._reach = pages.geometry.copy_reach(pages.table.item_bytes)
        self._pass: _Pass | None = None
        self.measured_bytes = 0  # What was live when the records were last counted or copied.
        self.trusted_until = 0  # After this time, the live bytes may be fewer than that.

    def step(self, columns: list[Refs], due: int, now: int) -> int:
        """Does a review or a slice, and returns when the next one is due.

        Times are counts of the items written. If `now` is past `due`, the slices catch up.
        """
        usage, moved = self._pages.usage(), 0
        items = int(usage.refs.sum()) // len(columns)
        # The estimate is blind to sizes within a page, so it may be too high by about one.
        guess = int(usage.live_bytes.sum()) - self._pages.page_bytes
        if now < self.trusted_until:
            guess = max(guess, self.measured_bytes)
        if self._pass is not None:
            moved = self._move_slice(columns)
        elif self._is_wasteful(guess):
            self.trusted_until = now + items // 2  # In half a lap, half of the items are new.
            moved = self._move_slice(columns, only_if_wasteful=True)
        if self._pass is not None:
            return due + moved // len(columns) // _ITEMS_MOVED_AN_ITEM_WRITTEN
        least = _LEAST_RAW_BYTES_BETWEEN_REVIEWS // self._pages.table.item_bytes
        return now + max(items // _REVIEWS_A_LAP, least, 1)

    def finish_pass(self, columns: list[Refs]) -> None:
        while self._pass is not None:
            self._move_slice(columns)

    def shrink_to(self, columns: list[Refs], memory_bytes: int) -> None:
        """Cleans at once, until the pages fit in so many bytes or nothing dead is left."""
        has_begun = False
        while self._pages.memory_bytes > memory_bytes and (self._pass or not has_begun):
            has_begun |= self._pass is None
            self._move_slice(columns)

    def count_live_bytes(self, columns: list[Refs], head: int) -> int:
        """What a pass from `head` on would leave. This walks every record, and copies none."""
        start = end = head + -head % self._pages.page_bytes
        refs, copies = _distinct(np.concatenate(columns)), _NO_COPIES
        refs = refs[refs >= self._pages.mapped_end]
        for stop in range(len(refs), 0, -_SLICE_REFS):
            some = refs[max(stop - _SLICE_REFS, 0) : stop]
            in_order = some if end == start else some[::-1]  # This is `_move_slice`'s order.
            _, copies, end = self._lay_out(in_order, end, copies)
            copies = copies[copies[:, 0] < some[0]]
        return end - start

    def peak_waste(self, live_bytes: int) -> int:
        """The most that a ring holds besides its live bytes and SLACK_BYTES."""
        return self._allowed_waste(live_bytes) + live_bytes // _REVIEWS_A_LAP

    def _allowed_waste(self, live_bytes: int) -> int:
        """The dead bytes that a field may keep, in addition to SLACK_BYTES.

        That is a whole page if possible, so that a ring of large frames is not copied.
        """
        return max(live_bytes // 5, min(self._pages.page_bytes, 3 * live_bytes // 5))

    def _is_wasteful(self, live_bytes: int) -> bool:
        waste = self._pages.unmapped_bytes - live_bytes
        return waste > self._allowed_waste(live_bytes) + SLACK_BYTES

    def _move_slice(self, columns: list[Refs], only_if_wasteful: bool = False) -> int:
        """Moves the next slice, or a new pass's first. Returns how many references it had."""
        pages, is_first = self._pages, self._pass is None
        # A pass starts on a new page, so that all the present ones can go.
        head = pages.head + is_first * (-pages.head % pages.page_bytes)
        state = self._pass or _Pass(self._restart_bytes(columns), head, _NO_COPIES, head, [])
        start, state = self._next_slice(columns, state)
        rows = [
            r[_is_within(c[r], start, state.stop)] for c, r in zip(columns, state.rows, strict=True)
        ]
        old = np.concatenate([column[at] for column, at in zip(columns, rows, strict=True)])
        # Copying later slices backwards keeps the items that share a key as near to one another as
        # they were. Otherwise some would be out of its reach, and each pass would add copies of it.
        refs, order = _distinct(old), slice(None, None, 1 if is_first else -1)
        moved = self._lay_out(refs[order], head, state.copies)
        if only_if_wasteful and len(old) == pages.usage().refs.sum():  # It is the whole field.
            self.measured_bytes = moved.end - head
            if not self._is_wasteful(self.measured_bytes):
                return 0
        self._lay_out(refs[order], head, state.copies, pages.room(head, moved.end))
        if is_first:  # The encoder links to the copies from now on, and never to the old pages.
            copies = moved.copies[moved.copies[:, 0].argsort(kind="stable")]
            self._encoder.pass_over(pages.head, moved.end, copies)
            self._encoder.forget_before(head)
        else:
            self._encoder.pass_over(head, moved.end)
            if moved.end - head >= _SLICE_OVER_RESTART * state.restart_bytes:
                self._encoder.forget_before(moved.end)
        new = moved.refs[order][refs.searchsorted(old)]
        by_column = np.split(new, np.cumsum([len(at) for at in rows[:-1]], dtype=int))
        following = state._replace(stop=start, copies=moved.copies[moved.copies[:, 0] < start])
        commit(
            [
                *zip(columns, rows, by_column, strict=True),
                *pages.account_for_copies(new, old, moved),
                (pages, "cleaned_bytes", pages.cleaned_bytes + moved.end - pages.head),
                (pages, "floor", max(pages.floor, state.stop)),
                (self, "_pass", following if len(pages.usage(start).refs) else None),
            ]
        )
        held = pages.held_bytes
        pages.drop_dead(self._encoder.forget_before)
        if self._pass is None:
            self.measured_bytes = pages.unmapped_bytes
            # glibc keeps freed pages in its heap, where they would stay in the resident set.
            if _trim_heap is not None and held > 2 * SLACK_BYTES:
                _trim_heap(0)
        return len(old)

    def _next_slice(self, columns: list[Refs], state: _Pass) -> tuple[int, _Pass]:
        """Returns the offset at which the slice starts, and the pass with the slice's rows."""
        usage = self._pages.usage(state.stop)
        if not len(usage.refs):
            return state.stop, state._replace(rows=_search(columns, state.stop, state.stop, 0))
        refs, sizes = usage.refs.cumsum(), usage.live_bytes.cumsum()
        is_short = (refs < _SLICE_REFS) & (sizes < _SLICE_BYTES)
        if self._pass is None:  # The encoder can follow only the streams that have an item here.
            is_short |= refs < self._streams * len(columns)
        if _REACH_OVER_RESTART * state.restart_bytes > self._reach:
            is_short |= sizes < _SLICE_OVER_RESTART * state.restart_bytes
        last = int(is_short[:-1].sum())
        start = int(usage.offsets[last])
        if start >= state.searched:
            return start, state
        ahead = self._pages.reference_count // _SEARCHES_A_PASS
        last = max(last, int((refs[:-1] < ahead).sum()))
        searched = int(usage.offsets[last])
        rows = _search(columns, searched, state.stop, int(refs[last]))
        return start, state._replace(searched=searched, rows=rows)

    def _lay_out(self, refs: Refs, head: int, earlier: Refs, outs: Sequence[Array] = ()) -> Moved:
        """Places copies from `head` on, which link to the `earlier` ones, and fills any `outs`."""
        pages = self._pages
        known = earlier[earlier[:, 2] >= max(pages.floor, head - self._reach)]
        to = Destination(head, pages.geometry.shift, self._reach, known)
        return self._kernels.move(pages.table, refs, to, [*outs])

    def _restart_bytes(self, columns: list[Refs]) -> int:
        """Measures the newest turn (an item of every stream), and the newest two.

        Both have the keys. So twice one turn, less two turns, leaves just the keys.
        """
        usage, head, turn = self._pages.usage(), self._pages.head, self._streams * len(columns)
        older = usage.refs.cumsum() - usage.refs >= 2 * turn
        start = int(usage.offsets[~older].min(initial=head))
        rows = _search(columns, start, head, int(usage.refs[~older].sum()))
        refs = np.sort(np.concatenate([c[at] for c, at in zip(columns, rows, strict=True)]))
        one, two = (self._lay_out(refs[-n * turn :], head, _NO_COPIES).end - head for n in (1, 2))
        return 2 * one - two


def _search(columns: list[Refs], start: int, stop: int, count: int) -> list[Refs]:
    """Each column's rows that refer to these offsets. It ends once it has found all `count`."""
    found = [[np.zeros(0, np.int64)] for _ in columns]
    for row in range(0, len(columns[0]), _ROWS_AT_A_TIME):
        if count <= 0:
            break
        for column, rows in zip(columns, found, strict=True):
            is_within = _is_within(column[row : row + _ROWS_AT_A_TIME], start, stop)
            rows.append(row + np.flatnonzero(is_within))
            count -= len(rows[-1])
    return [np.concatenate(rows) for rows in found]


def _is_within(refs: Refs, start: int, stop: int) -> Array:
    return (refs >= start) & (refs < stop)


def _distinct(refs: Refs) -> Refs:
    """Like `np.unique`, which from NumPy 2.3 on hashes first and takes many times as long."""
    ordered = np.sort(refs)
    return np.compress(np.diff(ordered, prepend=0) != 0, ordered)
