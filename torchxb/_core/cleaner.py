"""Frees a field's dead bytes, by copying its live records to new pages a slice at a time.

Note [Memory follows live content]
A ring's pages usually die in the order that they were written, and go by Note [When a page may
go]. But updates leave dead records all over the field, a key that a still scene uses for many laps
keeps every page after it, and a page of large frames can outweigh the whole buffer. So several
times a lap the cleaner estimates the live bytes from the pages' counts. If far more is held, it
starts a *pass*, which copies all that is live to the head.

A pass goes through the old pages in *zones*, the newest zone first. Links only lead backwards, so
nothing needs a zone once its own items have moved, and its pages go at once. The field therefore
never holds more than one zone twice. Within a zone, each *slice* moves the items of the next rows
in one commit. Writes pay for the slices in proportion to their size, so none waits for long.
"""

import ctypes
import sys
from typing import NamedTuple

import numpy as np

from torchxb._core.field_encoder import FieldEncoder
from torchxb._core.lock import commit
from torchxb._core.pages import Pages
from torchxb_kernels.interface import Destination, HostKernels, Moved, Refs

SLACK_BYTES = 3 << 19  # This many dead bytes are never worth a copy.
_REVIEWS_A_LAP = 8
_LEAST_RAW_BYTES_BETWEEN_REVIEWS = 1 << 19
_ITEMS_MOVED_AN_ITEM_WRITTEN = 8
_ZONES_A_PASS = 16  # Each zone costs one search of the rows.
# A slice ends at the first of these two limits. Either takes about 10 ms.
_SLICE_BYTES, _SLICE_REFS = 1 << 23, 1 << 15
_ROWS_A_SEARCH = 1 << 17
# A new item that links back over a slice keeps that slice's pages for a lap. So the streams start
# afresh after a slice, if that has at least this many references for each of them.
_REFS_A_FRESH_STREAM = 256
_NO_COPIES: Refs = np.zeros((0, 3), np.int64)

_trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


class _Zone(NamedTuple):
    """How far a pass has come. It is moving the references from `start` to before `stop`."""

    start: int
    stop: int
    refs_a_slice: int
    row: int = 0  # The rows before this one are done.
    copies: Refs = _NO_COPIES  # The `Moved.copies` that later slices may want to link to.


class _Slice(NamedTuple):
    """The items that one commit moves, and where their copies will go."""

    rows: list[Refs]  # for each column
    refs: Refs  # What those rows hold, one column after another.
    to: Destination
    moved: Moved  # Its `refs` are the copies of `_distinct(refs)`.
    next_row: int


class Cleaner:
    """One field's cleaner. The `columns` that it is given are flat arrays of references.

    Its clock counts the items written to the field. References in any other array are not moved,
    and they keep their pages.
    """

    def __init__(
        self, pages: Pages, kernels: HostKernels, encoder: FieldEncoder, streams: int
    ) -> None:
        self._pages, self._kernels, self._encoder, self._streams = pages, kernels, encoder, streams
        self._zone: _Zone | None = None  # This is None between passes.
        self.measured_bytes = 0  # What was live when the records were last counted or copied.
        self.trusted_until = 0  # After this time, the live bytes may be fewer than that.

    def step(self, columns: list[Refs], due: int, now: int) -> int:
        """Does the review or the slice that was `due` by `now`, and returns when the next is."""
        usage, moved = self._pages.usage(), 0
        items = int(usage.refs.sum()) // len(columns)
        # The estimate is blind to sizes within a page, so it may be too high by about one.
        guess = int(usage.live_bytes.sum()) - self._pages.page_bytes
        if self._zone is not None:
            moved = self._continue_pass(columns, self._zone)
        elif self._is_wasteful(max(guess, self.measured_bytes * (now < self.trusted_until))):
            self.trusted_until = now + items // 2
            moved = self._begin_pass(columns, is_forced=False)
        if self._zone is not None:
            return due + moved // len(columns) // _ITEMS_MOVED_AN_ITEM_WRITTEN
        least = _LEAST_RAW_BYTES_BETWEEN_REVIEWS // self._pages.table.item_bytes
        return now + max(items // _REVIEWS_A_LAP, least, 1)

    def finish_pass(self, columns: list[Refs]) -> None:
        while self._zone is not None:
            self._continue_pass(columns, self._zone)

    def shrink_to(self, columns: list[Refs], memory_bytes: int) -> None:
        """Cleans at once, until the pages fit in so many bytes or nothing dead is left."""
        may_begin = True
        while self._pages.memory_bytes > memory_bytes and (self._zone or may_begin):
            if self._zone is None:
                may_begin = False
                self._begin_pass(columns, is_forced=True)
            else:
                self._continue_pass(columns, self._zone)

    def count_live_bytes(self, columns: list[Refs], head: int) -> int:
        """What a pass from `head` on would leave. This walks every record, and copies none."""
        start = end = head + -head % self._pages.page_bytes
        step, copies = max(_SLICE_REFS // len(columns), self._streams), _NO_COPIES
        for row in range(0, len(columns[0]), step):
            refs = np.concatenate([column[row : row + step] for column in columns])
            _, (_, copies, end) = self._plan(refs[refs >= self._pages.mapped_end], end, copies)
        return end - start

    def peak_waste(self, live_bytes: int) -> int:
        """The most that a ring holds besides its live bytes and SLACK_BYTES."""
        waste = self._allowed_waste(live_bytes) + live_bytes // _REVIEWS_A_LAP
        return waste + (live_bytes // _ZONES_A_PASS if live_bytes > _SLICE_BYTES else 0)

    def _allowed_waste(self, live_bytes: int) -> int:
        """The dead bytes that a field may keep, in addition to SLACK_BYTES.

        That is a whole page if possible, so that a ring of large frames is not copied.
        """
        return max(live_bytes // 5, min(self._pages.page_bytes, 3 * live_bytes // 5))

    def _is_wasteful(self, live_bytes: int) -> bool:
        return self._pages.unmapped_bytes > (
            live_bytes + self._allowed_waste(live_bytes) + SLACK_BYTES
        )

    def _begin_pass(self, columns: list[Refs], is_forced: bool) -> int:
        """Moves the newest items to a new page, and returns how many references that moved.

        The first zone is a single slice, with an item of every stream, so that the encoder can
        follow its streams to the copies. Nothing may link to the old pages after that.
        """
        pages, encoder = self._pages, self._encoder
        boundary = pages.head + -pages.head % pages.page_bytes
        zone = self._zone_before(boundary, len(columns), _SLICE_REFS, _SLICE_BYTES)
        part = self._next_slice(columns, zone, boundary, is_whole_zone=True)
        if not is_forced and len(part.refs) == pages.usage().refs.sum():
            self.measured_bytes = part.moved.end - boundary  # The slice is the whole field.
            if not self._is_wasteful(self.measured_bytes):
                return 0
        copies = part.moved.copies
        encoder.pass_over(pages.head, part.moved.end, copies[copies[:, 0].argsort(kind="stable")])
        encoder.forget_before(boundary)
        return self._commit(columns, zone, part)

    def _continue_pass(self, columns: list[Refs], zone: _Zone) -> int:
        """Moves the next slice, and returns how many references it had."""
        pages = self._pages
        if zone.row >= len(columns[0]):
            usage = pages.usage()
            refs = max(_SLICE_REFS, int(usage.refs.sum()) // _ZONES_A_PASS)
            size = max(_SLICE_BYTES, int(usage.live_bytes.sum()) // _ZONES_A_PASS)
            zone = self._zone_before(zone.start, len(columns), refs, size)._replace(
                copies=zone.copies
            )
        part = self._next_slice(columns, zone, pages.head, is_whole_zone=False)
        self._encoder.pass_over(pages.head, part.moved.end)
        if len(part.refs) >= _REFS_A_FRESH_STREAM * self._streams:
            self._encoder.forget_before(part.moved.end)
        return self._commit(columns, zone, part)

    def _zone_before(self, stop: int, columns: int, most_refs: int, most_bytes: int) -> _Zone:
        """The newest pages before `stop` that reach either limit, and have an item a stream."""
        usage, turn = self._pages.usage(stop), self._streams * columns
        if not len(usage.offsets):
            return _Zone(stop, stop, turn)
        refs, sizes = usage.refs.cumsum(), usage.live_bytes.cumsum()
        is_short = (refs < turn) | ((refs < most_refs) & (sizes < most_bytes))
        last = min(int(is_short.sum()), len(refs) - 1)
        fitting = int(_SLICE_BYTES * refs[last] / (sizes[last] + 1))
        return _Zone(int(usage.offsets[last]), stop, max(turn, min(_SLICE_REFS, fitting)))

    def _next_slice(
        self, columns: list[Refs], zone: _Zone, head: int, is_whole_zone: bool
    ) -> _Slice:
        """Searches the rows for the zone's items. It stops at the last one, not at the capacity."""
        usage = self._pages.usage(zone.stop)
        left = int(usage.refs[usage.offsets >= zone.start].sum())
        room = left if is_whole_zone else zone.refs_a_slice // len(columns)
        row, found = zone.row, [[np.zeros(0, np.int64)] for _ in columns]
        while left > 0 and room > 0 and row < len(columns[0]):
            parts = [column[row : row + _ROWS_A_SEARCH] for column in columns]
            is_in_zone = [(part >= zone.start) & (part < zone.stop) for part in parts]
            hits = np.flatnonzero(np.logical_or.reduce(is_in_zone))[:room]
            for rows, is_in in zip(found, is_in_zone, strict=True):
                rows.append(row + hits[is_in[hits]])
                left -= len(rows[-1])
            room -= len(hits)
            row += len(parts[0]) if room else int(hits[-1]) + 1
        by_column = [np.concatenate(rows) for rows in found]
        refs = np.concatenate([c[rows] for c, rows in zip(columns, by_column, strict=True)])
        to, moved = self._plan(refs, head, zone.copies)
        return _Slice(by_column, refs, to, moved, row if left > 0 else len(columns[0]))

    def _plan(self, refs: Refs, head: int, earlier: Refs) -> tuple[Destination, Moved]:
        """Works out where the copies would go. They link to the `earlier` ones where they can."""
        pages, move, refs = self._pages, self._kernels.move, _distinct(refs)
        geometry = pages.geometry
        to = Destination(head, geometry.shift, geometry.copy_reach(pages.table.item_bytes))
        moved = move(pages.table, refs, to, [])
        # Only the copies that these items need are passed on, so that their list stays short.
        is_usable = np.isin(earlier[:, 0], moved.copies[:, 0]) & (earlier[:, 2] >= pages.floor)
        if is_usable.any():
            to = to._replace(known=earlier[is_usable])
            moved = move(pages.table, refs, to, [])
        return to, moved

    def _commit(self, columns: list[Refs], zone: _Zone, part: _Slice) -> int:
        """Copies a slice, points its rows at the copies, and lets the pages go that it frees."""
        pages, moved, distinct = self._pages, part.moved, _distinct(part.refs)
        self._kernels.move(pages.table, distinct, part.to, pages.room(part.to.head, moved.end))
        refs = moved.refs[np.searchsorted(distinct, part.refs)]
        by_column = np.split(refs, np.cumsum([len(rows) for rows in part.rows[:-1]], dtype=int))
        # The next slice continues these items' streams, and a later zone holds the rest of what
        # has been copied ahead of it, such as old keys.
        is_ahead = zone.copies[:, 0] < zone.start
        is_ahead &= ~np.isin(zone.copies[:, 0], part.to.known[:, 0])
        zone = zone._replace(row=part.next_row, copies=np.r_[zone.copies[is_ahead], moved.copies])
        is_last = zone.row >= len(columns[0]) and not len(pages.usage(zone.start).refs)
        commit(
            [
                *zip(columns, part.rows, by_column, strict=True),
                *pages.count_copies(refs, part.refs, moved),
                (pages, "cleaned_bytes", pages.cleaned_bytes + moved.end - pages.head),
                (pages, "floor", max(pages.floor, zone.stop)),
                (self, "_zone", None if is_last else zone),
            ]
        )
        held = pages.held_bytes
        pages.drop_dead(self._encoder.forget_before)
        if is_last:
            self.measured_bytes = pages.unmapped_bytes
            # glibc keeps freed pages in its heap, where they would stay in the resident set.
            if _trim_heap is not None and held > 2 * SLACK_BYTES:
                _trim_heap(0)
        return len(refs)


def _distinct(refs: Refs) -> Refs:
    """Like `np.unique`, which from NumPy 2.3 on hashes first and takes many times as long."""
    ordered = np.sort(refs)
    return np.compress(np.diff(ordered, prepend=0) != 0, ordered)
