"""A field's pages as they were at one moment, with only the bytes that its items then needed.

Pages also hold frames that have since been overwritten, which people expect to be gone from a file.
Those bytes are replaced with zeros, and pages with nothing else are left out. The rest stays where
it is, so most pages need no copy.
"""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np

from torchxb._core.field import Field
from torchxb._io.archive import Deferred, Streamed
from torchxb_kernels.format import SLACK
from torchxb_kernels.interface import Array, Destination, Refs
from torchxb_kernels.page_table import PageTable

# Copies to one endless page have no padding between them, so their offsets give their sizes.
_ENDLESS_PAGE = Destination(head=1, shift=44, reach=1 << 44)
_MOST_ROWS_AT_ONCE = 1 << 13
_MOST_RAW_BYTES_AT_ONCE = 1 << 28


def frozen_field(description: dict[str, Any], field: Field, columns: list[Refs]) -> Deferred:
    """The state of a field, given copies of its references. Finishing it may renumber those."""
    pages, page_bytes = _FrozenPages(field), field.table.page_bytes

    def finish(for_file: bool) -> dict[str, Any]:
        pages.find_needed([refs.reshape(-1) for refs in columns])
        streamed = Streamed(np.dtype(np.uint8), (pages.size,), pages, piece=page_bytes)
        return description | {
            "head": pages.head,
            "numbers": pages.numbers,
            "uses": pages.uses,
            "pages": streamed if for_file else list(pages),
        }

    return Deferred(lambda: finish(True), lambda: finish(False))


def copy_of(table: PageTable) -> PageTable:
    """A table of the same pages, which changes to the original do not reach."""
    table = copy.copy(table)
    table.pages, table.entries = table.pages.copy(), table.entries.copy()
    return table


class _FrozenPages:
    """Made under the store's lock, and used without it, since written bytes never change.

    Call `find_needed` before reading the other attributes.
    """

    numbers: Refs  # The numbers under which the pages are saved, in rising order.
    uses: Refs  # How many references point into each.
    head: int
    size: int  # The bytes of all those pages.

    def __init__(self, field: Field) -> None:
        self._kernels, self._geometry = field.kernels, field.geometry
        self._table = copy_of(field.table)

    def find_needed(self, columns: list[Refs]) -> None:
        """Finds what these flat arrays of references lead to. It may renumber them in place."""
        table, (shift, span_pages) = self._table, self._geometry
        step = min(_MOST_ROWS_AT_ONCE, _MOST_RAW_BYTES_AT_ONCE // table.item_bytes)
        ranges, uses = [np.zeros((0, 2), np.int64)], np.zeros(len(table.entries), np.int64)
        for at in range(0, max(map(len, columns)), step):
            refs = np.concatenate([column[at : at + step] for column in columns])
            np.add.at(uses, (refs[refs != 0] >> shift) % len(uses), 1)
            counted = self._kernels.move(table, refs, _ENDLESS_PAGE, [])
            starts, sizes = counted.copies[:, 0], np.diff(counted.copies[:, 1], append=counted.end)
            ranges.append(_merged(np.stack([starts, starts + sizes], axis=1)))
        self._ranges = _merged(np.concatenate(ranges))
        self._old_numbers = old = np.unique(self._ranges[:, 0] >> shift)
        # A loader's page table grows with the gaps between page numbers, so it refuses vast ones.
        # No link is longer than `span_pages`, so longer gaps can be closed to that.
        closed = np.cumsum(np.maximum(np.diff(old, prepend=old[:1]) - span_pages - 1, 0))
        self.numbers, self.uses = old - closed, uses[old % len(uses)]
        self.head, self.size = table.page_bytes, 0
        if len(old):
            self.head = int(self._ranges[-1, 1] - (closed[-1] << shift))
            self.size = (len(old) - 1 << shift) + self.head % table.page_bytes + SLACK
        for column in columns if closed.any() else ():
            column -= closed[np.searchsorted(old, column >> shift)] << shift

    def __iter__(self) -> Iterator[Array]:
        """The pages of `numbers`. The last one stops `SLACK` bytes after the head."""
        table = self._table
        firsts = np.searchsorted(self._ranges[:, 0], self._old_numbers << table.shift)
        by_page = np.split(self._ranges % table.page_bytes, firsts[1:])
        for at, number in enumerate(self._old_numbers.tolist()):
            page, ranges = table.pages[number], by_page[at].tolist()
            end, is_last = ranges[-1][1], at == len(firsts) - 1
            if is_last or ranges != [[0, end]] or np.count_nonzero(page[end:]):
                needed = np.zeros(end + SLACK if is_last else len(page), np.uint8)
                for start, stop in ranges:
                    needed[start:stop] = page[start:stop]
                page = needed
            yield page


def _merged(ranges: Refs) -> Refs:
    """Sorts rows of (start, stop), and joins those that touch or overlap."""
    if not len(ranges):
        return ranges
    ranges = ranges[np.argsort(ranges[:, 0], kind="stable")]
    starts, stops = ranges[:, 0], np.maximum.accumulate(ranges[:, 1])
    is_gap = starts[1:] > stops[:-1]
    return np.stack([starts[np.append(True, is_gap)], stops[np.append(is_gap, True)]], axis=1)
