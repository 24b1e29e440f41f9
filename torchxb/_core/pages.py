"""The append-only pages that hold one field's stacks and records.

Note [When a page may go]
Items refer to stacks, and nothing that a stack leads to lies more than `span_pages` pages before
it. So only references to stacks are counted, and a page goes once neither it nor the next
`span_pages` hold a live stack or the head. Counts rise before a row is written and fall after, so
an interruption can keep a page too long but never drop one early.

A written byte never changes: a page that goes is released to the allocator, not overwritten.
Whoever still holds it, such as a pickle in progress, reads it without the lock.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from torchxb_kernels.format import LINK, MAX_FRAMES, RECORD_HEADER, SLACK, STACK_HEADER
from torchxb_kernels.page_table import PageTable

MAX_ITEM_BYTES = 1 << 28  # links are 32 bits, and must span a few of the largest pages
_MAX_SPAN_BYTES = 1 << 31
_MOST_OVERHEAD = SLACK + STACK_HEADER.size + MAX_FRAMES * (LINK.size + RECORD_HEADER.size)

Allocate: TypeAlias = Callable[[int], NDArray[np.uint8]]


class Geometry(NamedTuple):
    shift: int  # of the page size
    span_pages: int

    @classmethod
    def choose(cls, item_bytes: int, streams: int) -> Self:
        item = item_bytes + _MOST_OVERHEAD
        # Even on noise, every stream's last observation must stay within reach.
        span = min((4 * streams + 2) * item, _MAX_SPAN_BYTES)
        # Records never straddle pages: at 16 to a page, little is lost at the ends.
        page = max(1 << 18, 2 * item, min(max(16 * item, span // 8), 1 << 26))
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


class Pages:
    def __init__(
        self, shape: tuple[int, ...], itemsize: int, geometry: Geometry, allocate: Allocate
    ) -> None:
        self.allocate = allocate
        self.geometry = geometry
        self.table = PageTable(shape, itemsize, geometry.shift)
        self.page_bytes = 1 << geometry.shift
        self.head = self.page_bytes  # there is no page 0, so offset 0 can mean "zeros"
        self._idle: set[int] = set()  # pages that may have no uses
        self._last: tuple[int, memoryview] = 0, memoryview(b"")  # a page's start, and its bytes

    @property
    def head(self) -> int:
        return self.table.head.item()

    @head.setter
    def head(self, offset: int) -> None:
        self.table.head[0] = offset

    @property
    def held_bytes(self) -> int:
        return max(0, len(self.table.pages) * self.page_bytes - -self.head % self.page_bytes)

    def append(self, data: bytes | bytearray) -> None:
        """Appends whole or not at all: the head moves last."""
        at, rest = self.head, memoryview(data)
        while rest:
            start, page = self._last
            if not 0 <= at - start < len(page):
                start, page = self._last = self._page_at(at)
            part = rest[: start + len(page) - at]
            page[at - start : at - start + len(part)] = part
            at, rest = at + len(part), rest[len(part) :]
        self.head = at

    def retain(self, refs: Iterable[int]) -> None:
        uses, shift = self.table.uses, self.geometry.shift
        for ref in refs:
            uses[ref >> shift] += 1

    def release(self, refs: Iterable[int]) -> None:
        uses, shift = self.table.uses, self.geometry.shift
        for ref in filter(None, refs):
            number = ref >> shift
            uses[number] -= 1
            if not uses[number]:
                self._idle.add(number)
                self._drop_unreachable()

    def state(self) -> dict[str, Any]:
        """The live pages. Full ones are shared, not copied."""
        last, filled = divmod(self.head, self.page_bytes)
        pages = {number: page for number, page in self.table.pages.items() if number < last}
        if filled:
            pages[last] = np.pad(self.table.pages[last][:filled], (0, SLACK))
        return {"head": self.head, "pages": pages}

    def adopt(self, state: dict[str, Any]) -> None:
        """Takes saved pages for reading. `resume` must follow, once they have been checked."""
        self.head = state["head"]
        last, filled = divmod(self.head, self.page_bytes)
        if last < 1 or (filled and last not in state["pages"]):
            raise ValueError("the last page is missing")
        for number, page in state["pages"].items():
            size = self.page_bytes if number < last else filled + SLACK
            if not 1 <= number <= last or page.dtype != np.uint8 or page.shape != (size,):
                raise ValueError(f"page {number} has the wrong number or size")
            self.table.insert(number, np.ascontiguousarray(page))

    def resume(self, live_refs: Iterable[NDArray[np.int64]]) -> None:
        """Makes adopted pages ready for appending."""
        for refs in live_refs:
            numbers, counts = np.unique(refs[refs != 0] >> self.geometry.shift, return_counts=True)
            for number, count in zip(numbers.tolist(), counts.tolist(), strict=True):
                self.table.uses[number] += count
        self._idle.update(self.table.pages)
        last = self.head >> self.geometry.shift
        if last in self.table.pages:
            saved, page = self.table.pages[last], self.allocate(self.page_bytes)
            page[: len(saved)] = saved
            self.table.insert(last, page)

    def _page_at(self, at: int) -> tuple[int, memoryview]:
        number = at >> self.geometry.shift
        if number not in self.table.pages:
            self._drop_unreachable()
            page = self.allocate(self.page_bytes)
            self._idle.add(number)
            self.table.insert(number, page)
        return number << self.geometry.shift, self.table.pages[number].data

    def _drop_unreachable(self) -> None:
        """See Note [When a page may go]."""
        uses, span = self.table.uses, self.geometry.span_pages
        last = self.head >> self.geometry.shift
        for number in list(self._idle):
            if uses.get(number) or number not in self.table.pages:
                self._idle.discard(number)
            elif number + span < last and not any(map(uses.get, range(number, number + span + 1))):
                self.table.remove(number)
                self._idle.discard(number)
                uses.pop(number, None)
