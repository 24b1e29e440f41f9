"""What Python and C both know of a field's pages."""

import math

import numpy as np
from numpy.typing import NDArray

from torchxb_kernels.format import SLACK

_VACANT = -1
USES, ADDED, OLDEST = range(3)  # the columns of `PageTable.counts`


class PageTable:
    """Page `n` holds the offsets from `n << shift` on. Pages come and go in any order."""

    def __init__(self, shape: tuple[int, ...], itemsize: int, shift: int) -> None:
        self.shape = shape
        self.item_bytes = math.prod(shape) * itemsize
        self.shift = shift
        self.page_bytes = 1 << shift
        self.pages: dict[int, NDArray[np.uint8]] = {}
        # The PageEntry array of records.h: each page's number, address and size. It is a hash table
        # in which page n is in row n modulo a power of two.
        self.entries = np.full((8, 3), _VACANT, np.int64)
        self.insertions = 0  # Whoever caches facts about the pages looks again when this changes.
        self.head = np.zeros(1, np.int64)  # The offset of the first free byte.
        # The PageCounts array of append.c, in the same rows: the references into the page now, all
        # that there have ever been, and the oldest page that its stacks lead to.
        self.counts = np.zeros((8, 3), np.int64)
        self.idle: set[int] = set()  # Every page that has no references, and perhaps others.
        self.may_have_dead = False  # Whether a page became idle since dead ones were last dropped.

    def insert(self, number: int, page: NDArray[np.uint8]) -> None:
        while self.entries[number % len(self.entries), 0] not in (_VACANT, number):
            self._grow()
        if number not in self.pages:
            self.counts[number % len(self.counts)] = 0, 0, number
        self.entries[number % len(self.entries)] = number, page.ctypes.data, len(page) - SLACK
        self.pages[number] = page
        self.insertions += 1

    def remove(self, number: int) -> None:
        """Can be repeated after an interruption, when another page may have taken the row."""
        if self.entries[number % len(self.entries), 0] == number:
            self.entries[number % len(self.entries), 0] = _VACANT
        self.pages.pop(number, None)

    def uses(self, number: int) -> int:
        """How many references point into a page, which need not exist."""
        row = number % len(self.entries)
        return self.counts.item(row, USES) if self.entries.item(row, 0) == number else 0

    def _grow(self) -> None:
        is_used = self.entries[:, 0] != _VACANT
        entries = np.full((2 * len(self.entries), 3), _VACANT, np.int64)
        counts, rows = np.zeros_like(entries), self.entries[is_used, 0] % len(entries)
        entries[rows], counts[rows] = self.entries[is_used], self.counts[is_used]
        self.entries, self.counts = entries, counts
