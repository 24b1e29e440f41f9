"""A copy of one field's pages in device memory, each page in a slot of one growing tensor."""

import numpy as np
import torch

from torchxb._core.field import Field
from torchxb._delivery.device.link import Link, Staging, empty_bytes
from torchxb_kernels.interface import Refs
from torchxb_kernels.plan import ALIGNMENT

_MOST_STAGED_BYTES = 1 << 23  # a larger backlog goes straight from the pages, to keep staging small


class Mirror:
    """Holds no reference to its field, so that it goes when that does."""

    def __init__(self, link: Link, will_grow: bool) -> None:
        self.bytes = empty_bytes(0, link.device)
        self.places: Refs = np.zeros(0, np.int64)  # each page's start, by its row in the table
        self._addresses: Refs | None = None
        self._link = link
        self._will_grow = will_grow
        self._slots: dict[int, int] = {}  # by page number
        self._head = 0  # Everything before this offset of the pages is on the device.
        # What `stage` left for `apply`: the new head, and copies from staging as (from, to, size).
        self._staged: tuple[int, list[tuple[int, int, int]]] = 0, []

    def addresses(self) -> Refs:
        """The places as addresses, for a back end that can reach any tensor."""
        if self._addresses is None:
            self._addresses = self.places + self.bytes.data_ptr()
        return self._addresses

    def stage(self, field: Field, staging: Staging) -> None:
        """Finds room for what was appended since the last `apply`, and sends it on its way."""
        table, size, head = field.table, field.table.page_bytes, field.head
        self._staged = head, (copies := [])
        if self._head == head and len(self.places) == len(table.entries):
            return
        start, end = self._head - self._head % ALIGNMENT, head + -head % ALIGNMENT
        numbers = range(start // size, -(-end // size))
        fresh = [number for number in numbers if number in table.pages]
        if len(self.places) != len(table.entries) or any(n not in self._slots for n in fresh):
            self._place(field)
        is_small = min(end - start, len(fresh) * size) <= _MOST_STAGED_BYTES
        for number in fresh:
            first, last = max(start - number * size, 0), min(end - number * size, size)
            at, page = self._slots[number] * size + first, table.pages[number]
            if is_small:
                copies.append((staging.put(page[first:last]), at, last - first))
            else:
                self._link.send_page(page, first, self.bytes[at : at + last - first])

    def apply(self, landing: torch.Tensor) -> None:
        head, copies = self._staged
        for staged_at, at, size in copies:
            self.bytes[at : at + size].copy_(landing[staged_at : staged_at + size])
        self._head = head

    def _place(self, field: Field) -> None:
        """Gives each new page a slot, and reuses the slots of pages that have gone."""
        table, size = field.table, field.table.page_bytes
        self._addresses = None
        if len(table.pages) * size > len(self.bytes):
            grown = empty_bytes(self._room_for(field) * size, self._link.device)
            grown[: len(self.bytes)].copy_(self.bytes)
            self.bytes = grown
        slots = {number: slot for number, slot in self._slots.items() if number in table.pages}
        free = sorted(set(range(len(self.bytes) // size)) - set(slots.values()))
        slots.update(zip([n for n in table.pages if n not in slots], free, strict=False))
        places = np.zeros(len(table.entries), np.int64)
        places[[n % len(places) for n in slots]] = [slot * size for slot in slots.values()]
        self.places, self._slots = places, slots

    def _room_for(self, field: Field) -> int:
        """A number of pages. torch caches each outgrown tensor, so the steps are large."""
        held = len(field.table.pages)
        if not self._will_grow and not len(self.bytes):
            return held
        expected = min(int(field.expected_bytes()) // field.table.page_bytes, 8 * held)
        return max(held, expected) * 9 // 8 + 1
