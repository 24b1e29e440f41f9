"""What Python and C both know of a field's pages."""

import math
from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from torchxb_kernels.format import SLACK

_VACANT = -1


class PageTable:
    """Page `n` holds the offsets from `n << shift` on. Pages come and go in any order."""

    def __init__(self, shape: tuple[int, ...], itemsize: int, shift: int) -> None:
        self.shape = shape
        self.item_bytes = math.prod(shape) * itemsize
        self.shift = shift
        self.pages: dict[int, NDArray[np.uint8]] = {}
        # The PageEntry array of records.h: page n is in row n modulo a power of two.
        self.entries = np.full((8, 3), _VACANT, np.int64)
        self.insertions = 0  # tells whoever caches facts about the pages when to look again
        self.head = np.zeros(1, np.int64)  # the offset of the first free byte
        self.uses: defaultdict[int, int] = defaultdict(int)  # by page, the references into it

    def insert(self, number: int, page: NDArray[np.uint8]) -> None:
        while self.entries[number % len(self.entries), 0] not in (_VACANT, number):
            self._grow()
        self.entries[number % len(self.entries)] = number, page.ctypes.data, len(page) - SLACK
        self.pages[number] = page
        self.insertions += 1

    def remove(self, number: int) -> None:
        self.entries[number % len(self.entries), 0] = _VACANT
        del self.pages[number]

    def _grow(self) -> None:
        used = self.entries[self.entries[:, 0] != _VACANT]
        grown = np.full((2 * len(self.entries), 3), _VACANT, np.int64)
        grown[used[:, 0] % len(grown)] = used
        self.entries = grown
