"""The append-only pages that hold one field's stacks and records. docs/format.md describes those.

Note [When a page may go]
Items refer to stacks, and stacks lead back to records, by at most `span_pages` pages. Each page
counts the references to its stacks, and knows the oldest page that those stacks lead to. A page
goes once it has no references, and no later page in use leads back to it or beyond. Encoders are
told first, so that they never link to it again. The counts change in the same commit as the rows.

A page whose references may all have gone is *idle*, and `drop_dead` looks only at those.

Bytes past the head are only staged: no reference leads there, and the next write may replace them.
A written byte never changes: a page that goes is released to the allocator, not overwritten.
Whoever still holds it, such as a pickle in progress, reads it without the lock.
"""

import os
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from torchxb._core.disk import DiskAllocator, region_of
from torchxb._core.stats import format_bytes
from torchxb_kernels.format import LINK, MAX_CHAIN, MAX_FRAMES, RECORD_HEADER, SLACK, STACK_HEADER
from torchxb_kernels.interface import Array, Assignment, Moved, Refs
from torchxb_kernels.page_table import ADDED, OLDEST, USES, PageTable

MAX_ITEM_BYTES = 1 << 28  # Links have 32 bits, and must span a few of the largest pages.
_MAX_SPAN_BYTES = 1 << 31
_MOST_OVERHEAD = SLACK + STACK_HEADER.size + MAX_FRAMES * (LINK.size + RECORD_HEADER.size)

Allocate: TypeAlias = Callable[[int], NDArray[np.uint8]]


def check_item_size(name: str, item_bytes: int) -> None:
    if item_bytes > MAX_ITEM_BYTES:
        raise ValueError(
            f"an item of {name!r} takes {item_bytes:,} bytes, and the most is "
            f"{MAX_ITEM_BYTES:,} ({format_bytes(MAX_ITEM_BYTES)}): split it into several fields"
        )


class Geometry(NamedTuple):
    """The size of a field's pages, and how far back its links may lead."""

    shift: int  # A page has `1 << shift` bytes.
    span_pages: int

    @classmethod
    def choose(cls, item_bytes: int, streams: int, full_bytes: int = 0) -> "Geometry":
        """`full_bytes` is the size of the field when full, if that is known."""
        item = item_bytes + _MOST_OVERHEAD
        # Even on noise, every stream's last observation must stay within reach. A step may write
        # two items, and this is room for two steps of every stream.
        span = min((4 * streams + 2) * item, _MAX_SPAN_BYTES)
        # Records never straddle pages: at 16 to a page, little is lost at the ends.
        page = max(1 << 18, 2 * item, min(16 * item, 1 << 26))
        # Starting a page takes as long as ten small adds, so a large field has fewer of them.
        page = max(page, min(full_bytes // 64, 1 << 20))
        shift = (page - 1).bit_length()
        return cls(shift, -(-span >> shift))

    def suits(self, item_bytes: int) -> bool:
        """Whether a geometry from outside is safe to encode such items with."""
        return (
            0 < self.shift <= 30
            and 1 << self.shift >= item_bytes + _MOST_OVERHEAD
            and self.span_pages << self.shift < 1 << 32
            and self.reach(item_bytes) >= 0
        )

    def reach(self, item_bytes: int) -> int:
        """How far back the encoder may look, given that it then writes an item and padding."""
        return (self.span_pages << self.shift) - 2 * (item_bytes + _MOST_OVERHEAD)

    def copy_reach(self, item_bytes: int) -> int:
        """The same for copying an item, each of whose frames may bring a whole chain of records."""
        return max(0, self.reach(item_bytes) - MAX_CHAIN * (item_bytes + _MOST_OVERHEAD))


class PageUsage(NamedTuple):
    """An entry for each of some pages that items refer to, the newest page first."""

    offsets: Refs
    refs: Refs
    # The page's size times the share of its references that are left. That leaves out old keys
    # which live items still need, so it tends to be low.
    live_bytes: Refs


class Pages:
    """Allocates, counts and releases the pages of a `PageTable`."""

    def __init__(
        self, shape: tuple[int, ...], itemsize: int, geometry: Geometry, allocate: Allocate
    ) -> None:
        self.geometry = geometry
        self.table = PageTable(shape, itemsize, geometry.shift)
        self.page_bytes = 1 << geometry.shift
        self.head = self.page_bytes  # There is no page 0, so that offset 0 can stand for zeros.
        self.floor = 0  # New links may lead back this far: every page from here on is still there.
        self.cleaned_bytes = 0  # How far cleaning, and not writing, has moved the head.
        self.mapped_end = 1  # The pages that are read from a saved file all lie before this offset.
        self._mapped: set[int] = set()  # These are their numbers.
        self.allocate, self.is_in_directory = allocate, isinstance(allocate, DiskAllocator)
        if self.is_in_directory:
            _in_directories.add(weakref.ref(self, _in_directories.discard))

    @property
    def head(self) -> int:
        return self.table.head.item()

    @head.setter
    def head(self, offset: int) -> None:
        self.table.head[0] = offset

    @property
    def held_bytes(self) -> int:
        """All the pages, without the part of the last one that is not written yet."""
        pages = self.table.pages
        unwritten = (next(reversed(pages), 0) + 1) * self.page_bytes - self.head
        return max(0, len(pages) * self.page_bytes - max(unwritten, 0))

    @property
    def mapped_bytes(self) -> int:
        """The part of `held_bytes` that is read from a saved file."""
        return len(self._mapped) * self.page_bytes

    @property
    def unmapped_bytes(self) -> int:
        """The part of `held_bytes` that lies in memory or in a directory."""
        return self.held_bytes - self.mapped_bytes

    @property
    def memory_bytes(self) -> int:
        """The part of `held_bytes` that lies in no file."""
        return 0 if self.is_in_directory else self.unmapped_bytes

    @property
    def allocated_bytes(self) -> int:
        """The pages in memory, however little of them is written."""
        if self.is_in_directory:
            return 0
        return (len(self.table.pages) - len(self._mapped)) * self.page_bytes

    @property
    def reference_count(self) -> int:
        return int(self.table.counts[:, USES].sum())

    def usage(self, stop: int | None = None) -> PageUsage:
        """Describes the pages before `stop`, but for a mapped file's, which cost no memory."""
        table = self.table
        rows = np.flatnonzero(table.counts[:, USES] > 0)
        rows = rows[np.argsort(-table.entries[rows, 0])]
        offsets = table.entries[rows, 0] << table.shift
        is_wanted = (offsets >= self.mapped_end) & (offsets < (stop or self.head))
        offsets, counts = offsets[is_wanted], table.counts[rows[is_wanted]]
        sizes = np.minimum(self.head - offsets, self.page_bytes)
        return PageUsage(offsets, counts[:, USES], sizes * counts[:, USES] // counts[:, ADDED])

    def live_bytes(self) -> int:
        """An estimate for all the pages of `usage`."""
        return int(self.usage().live_bytes.sum())

    def estimate_trailing_bytes(self) -> int:
        """The dead bytes that a ring like this keeps behind its oldest item, if never cleaned.

        They are the rest of that item's page, and the earlier pages that its records lead to.
        """
        table, (shift, span) = self.table, self.geometry
        in_use = table.counts[:, USES] > 0
        back = int((table.entries[in_use, 0] - table.counts[in_use, OLDEST]).max(initial=0))
        # Links across half of the field lead to the first keys, which may stay in use much longer.
        if 2 * back >= len(table.pages) > 2:
            back = span
        return (back + 1) << shift

    def _page_at(self, at: int) -> NDArray[np.uint8]:
        """The page for an offset at or past the head. It is allocated if need be."""
        number = at >> self.geometry.shift
        if number not in self.table.pages:
            page = self.allocate(self.page_bytes)
            self._note_idle([number])
            self.table.insert(number, page)
        return self.table.pages[number]

    def room(self, start: int, end: int) -> list[Array]:
        """An array for each page's part of these offsets, which lie at or past the head."""
        size = self.page_bytes
        starts = [start, *range(start + size - start % size, end, size)]
        return [self._page_at(at)[at % size :] for at in starts if at < end]

    def stage(self, data: bytes | bytearray) -> int:
        """Writes bytes past the head, and returns where they end."""
        at, rest = self.head, memoryview(data)
        while rest:
            within = at % self.page_bytes
            part = rest[: self.page_bytes - within]
            self._page_at(at).data[within : within + len(part)] = part
            at, rest = at + len(part), rest[len(part) :]
        return at

    def count(
        self, added: Iterable[int], removed: list[int], oldest: int, end: int
    ) -> list[Assignment]:
        """The assignments that move the head to `end`, and count references in and out.

        The stacks that were staged lead to no offset before `oldest`.
        """
        (shift, span), table = self.geometry, self.table
        counts, first_staged = table.counts, table.head.item() >> shift
        gains = [ref >> shift for ref in added if ref]
        losses = [ref >> shift for ref in removed if ref]
        numbers = {*gains, *losses}
        # Counting in a list is quicker for a few pages, and in a Counter for many.
        gained: Callable[[int], int] = gains.count
        lost: Callable[[int], int] = losses.count
        if len(numbers) > 4:
            gained, lost = Counter(gains).__getitem__, Counter(losses).__getitem__
        assignments: list[Assignment] = [(table.head, 0, end)]
        for number in numbers:
            row, gain = counts[number % len(counts)], gained(number)
            uses, ever_added, oldest_page = row.tolist()
            uses += gain - lost(number)
            assignments.append((row, USES, uses))
            if gain:
                assignments.append((row, ADDED, ever_added + gain))
            if oldest >> shift < oldest_page and number >= first_staged:
                assignments.append((row, OLDEST, max(oldest >> shift, number - span)))
            if not uses:
                self._note_idle([number])
        return assignments

    def account_for_copies(self, added: Refs, removed: Refs, moved: Moved) -> list[Assignment]:
        """Like `count`, for many references to what `move` has staged. None of them is 0."""
        shift, counts = self.geometry.shift, self.table.counts.copy()
        gains, losses = (
            np.bincount((refs >> shift) % len(counts), minlength=len(counts))
            for refs in (added, removed)
        )
        counts[:, USES] += gains - losses
        counts[:, ADDED] += gains
        copy_pages, oldest_pages = moved.copies[:, 1:].T >> shift
        np.minimum.at(counts[:, OLDEST], copy_pages % len(counts), oldest_pages)
        self._note_idle(self.table.entries[losses > 0, 0].tolist())
        return [(self.table.head, 0, moved.end), (self.table, "counts", counts)]

    def drop_dead(self, forget_before: Callable[[int], None]) -> None:
        """See Note [When a page may go]. After an interruption, the next call finishes the work."""
        if not self.table.may_have_dead:
            return
        table, (shift, span) = self.table, self.geometry
        last = self.head >> shift
        # `needed` is the oldest page that any page in use from `scanned` on leads back to.
        needed = scanned = last + 1
        dead = []
        for number in sorted(self.table.idle, reverse=True):
            if table.uses(number):
                self.table.idle.discard(number)
                continue
            for later in range(number + 1, min(number + span + 1, scanned)):
                if table.uses(later):
                    needed = min(needed, table.counts.item(later % len(table.counts), OLDEST))
            scanned = min(scanned, number + 1)
            # A page past the head was staged by a write that failed.
            if number > last or number < min(needed, last):
                dead.append(number)
        floor = max(((number + 1) << shift for number in dead if number < last), default=0)
        if floor:
            forget_before(floor)
            self.floor = max(self.floor, floor)
        for number in dead:
            table.remove(number)
            self._mapped.discard(number)
            self.table.idle.discard(number)
        self.table.may_have_dead = False

    def restore(self, head: int, pages: dict[int, Array], uses: Refs) -> None:
        """Takes saved pages, with the count of references into each, ready for appending."""
        self.head, table, numbers = head, self.table, sorted(pages)
        last, filled = divmod(head, self.page_bytes)
        if last < 1 or (filled and last not in pages):
            raise ValueError("the last page is missing")
        for number, references in zip(numbers, uses.tolist(), strict=True):
            page, size = pages[number], self.page_bytes if number < last else filled + SLACK
            if not 1 <= number <= last or page.dtype != np.uint8 or page.shape != (size,):
                raise ValueError(f"page {number} has the wrong number or size")
            table.insert(number, np.ascontiguousarray(page))
            oldest = number - self.geometry.span_pages  # A file does not say more.
            table.counts[number % len(table.counts)] = references, references, oldest
            if number == last or self.is_in_directory:
                self._copy_page(number, self.allocate)
            elif (region := region_of(page)) is not None and region.is_saved:
                self._mapped.add(number)
                self.mapped_end = (number + 1) * self.page_bytes
        self._note_idle(numbers)

    def stop_sharing_unwritten(self) -> None:
        """Runs in a forked child: see Note [Pages in a directory]."""
        for number in [n for n in self.table.pages if n >= self.head >> self.geometry.shift]:
            self._copy_page(number, lambda size: np.empty(size, np.uint8))

    def _copy_page(self, number: int, allocate: Allocate) -> None:
        written = self.table.pages[number][: max(self.head - number * self.page_bytes, 0)]
        page = allocate(self.page_bytes)
        page[: len(written)] = written
        self.table.insert(number, page)

    def _note_idle(self, numbers: Iterable[int]) -> None:
        self.table.may_have_dead = True
        self.table.idle.update(numbers)


# Not a WeakSet: its callback is Python code, and a Ctrl-C that lands in a callback is lost.
_in_directories: set[weakref.ref[Pages]] = set()


def _stop_sharing() -> None:
    for pages in filter(None, [reference() for reference in list(_in_directories)]):
        pages.stop_sharing_unwritten()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_sharing)
