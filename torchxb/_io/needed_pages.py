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
from torchxb._io.archive import Streamed
from torchxb_kernels.format import SLACK
from torchxb_kernels.interface import Array, Destination, Refs
from torchxb_kernels.page_table import PageTable

# Copies to one page that is larger than any field have no gaps, so their offsets give their sizes.
_ENDLESS_PAGE = Destination(head=1, shift=44, reach=1 << 44)
_MOST_ROWS_AT_ONCE = 1 << 13
_MOST_RAW_BYTES_AT_ONCE = 1 << 28


def copy_of(table: PageTable) -> PageTable:
    """A table of the same pages, which changes to the original do not reach."""
    table = copy.copy(table)
    table.pages, table.entries = table.pages.copy(), table.entries.copy()
    return table


def keep_needed(field: Field, table: PageTable, columns: list[Refs]) -> dict[str, Any]:
    """A field's pages as its state holds them. If it renumbers pages, it changes `columns` to suit.

    `table` and `columns` are copies of the same moment. This needs no lock, since written bytes
    never change.
    """
    shift, span_pages = field.geometry
    ranges, uses = _needed_ranges(field, table, columns)
    numbers = np.unique(ranges[:, 0] >> shift)
    # A loader's page table grows with the gaps between page numbers, so it refuses vast ones.
    # No link is longer than `span_pages`, so the numbers in longer gaps can be skipped.
    skipped = np.cumsum(np.maximum(np.diff(numbers, prepend=numbers[:1]) - span_pages - 1, 0))
    for column in columns if skipped.any() else ():
        column -= skipped[np.searchsorted(numbers, column >> shift)] << shift
    head, size = table.page_bytes, 0
    if len(numbers):
        head = int(ranges[-1, 1] - (skipped[-1] << shift))
        size = (len(numbers) - 1) * table.page_bytes + head % table.page_bytes + SLACK
    pages = _only_ranges(table, numbers, ranges)
    return {
        "head": head,
        "numbers": numbers - skipped,
        "uses": uses[numbers % len(uses)],
        "pages": Streamed(np.dtype(np.uint8), (size,), pages, piece=table.page_bytes),
    }


def _needed_ranges(field: Field, table: PageTable, columns: list[Refs]) -> tuple[Refs, Refs]:
    """The (start, stop) of each run of bytes that the references lead to, in order.

    It also counts the references into each page, at the page's number modulo the table's length.
    """
    step = min(_MOST_ROWS_AT_ONCE, _MOST_RAW_BYTES_AT_ONCE // table.item_bytes)
    ranges, uses = [], np.zeros(len(table.entries), np.int64)
    for at in range(0, max(map(len, columns)), step):
        refs = np.concatenate([column[at : at + step] for column in columns])
        np.add.at(uses, (refs[refs != 0] >> table.shift) % len(uses), 1)
        # Given no pages to write to, the mover only lists each piece's old and new offset.
        dry_run = field.kernels.move(table, refs, _ENDLESS_PAGE, [])
        starts, new_starts = dry_run.copies[:, 0], dry_run.copies[:, 1]
        sizes = np.diff(new_starts, append=dry_run.end)
        ranges.append(_merged(np.stack([starts, starts + sizes], axis=1)))
    return _merged(np.concatenate(ranges)), uses


def _only_ranges(table: PageTable, numbers: Refs, ranges: Refs) -> Iterator[Array]:
    """These pages, with zeros outside the ranges.

    The last page is cut off after its ranges and the `SLACK` that vector code may read past them.
    """
    firsts = np.searchsorted(ranges[:, 0], numbers << table.shift)
    by_page = np.split(ranges % table.page_bytes, firsts[1:])
    for at, number in enumerate(numbers.tolist()):
        page, kept = table.pages[number], by_page[at].tolist()
        end, is_last = kept[-1][1], at == len(numbers) - 1
        if is_last or kept != [[0, end]] or np.count_nonzero(page[end:]):
            page = np.zeros(end + SLACK if is_last else len(page), np.uint8)
            for start, stop in kept:
                page[start:stop] = table.pages[number][start:stop]
        yield page


def _merged(ranges: Refs) -> Refs:
    """Sorts rows of (start, stop), and joins those that touch or overlap."""
    if not len(ranges):
        return ranges
    ranges = ranges[np.argsort(ranges[:, 0], kind="stable")]
    starts, stops = ranges[:, 0], np.maximum.accumulate(ranges[:, 1])
    is_gap = starts[1:] > stops[:-1]
    return np.stack([starts[np.append(True, is_gap)], stops[np.append(is_gap, True)]], axis=1)
