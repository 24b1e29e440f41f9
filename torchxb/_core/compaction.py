"""Copies a field's live records out of pages that are mostly dead.

Note [Memory follows live content]
A ring's pages usually die in the order that they were written, and go by Note [When a page may
go]. But a key that a still scene uses for many laps keeps every page after it, and a page of large
frames can outweigh the whole buffer. So a field is reviewed several times a lap. The pages' counts
give an estimate of the live bytes, and only if that looks low are the records walked and counted.
If far more is held than is live, all that is live is copied to new pages, the references in the
rows are rewritten in one commit, and the old pages go. For that moment the field holds both.
"""

import ctypes
import sys

import numpy as np

from torchxb._core.pages import Pages
from torchxb_kernels.interface import Assignment, Destination, HostKernels, Refs

SLACK_BYTES = 3 << 19  # this much waste is never worth a copy

_trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def allowed_waste(pages: Pages, live_bytes: int) -> int:
    """Besides SLACK_BYTES. A whole page if possible, so a ring of large frames is not copied."""
    return max(live_bytes // 5, min(pages.page_bytes, 3 * live_bytes // 5))


def is_wasteful(pages: Pages, live_bytes: int) -> bool:
    """The pages of a mapped file cost nothing, so a copy of them would only take more memory."""
    allowed = allowed_waste(pages, live_bytes)
    return pages.held_bytes - pages.mapped_bytes > live_bytes + allowed + SLACK_BYTES


def return_freed_memory() -> None:
    """glibc keeps freed pages in its heap, where they would stay in the resident set."""
    if _trim_heap is not None:
        _trim_heap(0)


class Compaction:
    """Making one only counts the live bytes. `stage` copies them."""

    def __init__(self, pages: Pages, kernels: HostKernels, columns: list[Refs], after: int) -> None:
        """`columns` hold every reference to `pages`. The copies go to the page after `after`."""
        self._pages, self._kernels, self._columns = pages, kernels, columns
        self.head = after
        refs = np.concatenate([column.ravel() for column in columns])
        self._order = np.argsort(refs, kind="stable")  # oldest first, so the pages die in order
        self._refs = refs[self._order]
        geometry, head = pages.geometry, after + -after % pages.page_bytes
        self._to = Destination(head, geometry.shift, geometry.copy_reach(pages.table.item_bytes))
        self.end = kernels.move(pages.table, self._refs, self._to, []).end
        self.live_bytes = self.end - head
        self.copies: Refs = self._to.known

    def stage(self, targets: list[Refs]) -> list[Assignment]:
        """Fills new pages. The assignments put them to use, and the new references in `targets`."""
        pages = self._pages
        outs = [pages.page_at(at) for at in range(self._to.head, self.end, pages.page_bytes)]
        moved = self._kernels.move(pages.table, self._refs, self._to, outs)
        self.copies = moved.copies[np.argsort(moved.copies[:, 0], kind="stable")]
        refs = np.empty_like(moved.refs)
        refs[self._order] = moved.refs
        parts = np.split(refs, np.cumsum([column.size for column in self._columns[:-1]], dtype=int))
        rows = [(t, ..., part.reshape(t.shape)) for t, part in zip(targets, parts, strict=True)]
        return [*rows, *pages.recount(refs, moved.copies, self.end)]
