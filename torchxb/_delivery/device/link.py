"""Staging buffers, and their way across the bus to the landing tensor. See Note [Plans].

Note [Who may write to staging]
On CUDA a copy only joins the stream's queue, and reads its source at some later time. So a staging
buffer is written again only after its fence has passed: see Note [Pinned memory outlives its
readers]. The landing tensor needs no fence, since the work that uses it runs in order.

Everywhere else copies block. On MPS both pinning and `non_blocking` have corrupted data.
"""

from collections import deque
from collections.abc import Callable, Iterable
from weakref import WeakKeyDictionary, ref

import numpy as np
import torch

from torchxb._delivery.device.pinning import Bytes, Fence, Pinner
from torchxb._delivery.packed import Arena
from torchxb_kernels.device import Fetch
from torchxb_kernels.interface import Refs
from torchxb_kernels.page_table import PageTable
from torchxb_kernels.plan import Plan

MOST_IN_FLIGHT = 4  # a host that is further ahead of its device gains nothing
_FIRST_STAGING_BYTES = 1 << 16
# A larger staging buffer is not pinned. It, or a larger landing tensor, is replaced by a smaller
# one once batches need far less.
_MOST_USUAL_BYTES = 1 << 25


class Staging(Arena):
    """The host memory in which one batch is put together."""

    def __init__(self, pinner: Pinner) -> None:
        self._pinner = pinner
        self._is_readable: bool | None = None  # which is asked only if a kernel could fetch
        self.address = 0
        self.fence: Fence | None = None
        self.event: torch.cuda.Event | None = None  # recorded again for each batch
        super().__init__(_FIRST_STAGING_BYTES)

    def is_readable(self) -> bool:
        """Whether a kernel on the current GPU can read the buffer at `address`."""
        if self._is_readable is None:
            self._is_readable = self._pinner.is_readable(self.address)
        return self._is_readable

    def is_free(self) -> bool:
        return self.fence is None or self.fence.query()

    def _allocate(self, size: int) -> Bytes:
        size = 1 << (size - 1).bit_length()  # as torch would round it
        is_huge = size > _MOST_USUAL_BYTES
        memory = np.empty(size, np.uint8) if is_huge else self._pinner.allocate(size)
        self._is_readable, self.address = None, memory.ctypes.data
        return memory


class _PageAddresses:
    """For each row of a page table, where the GPU can read that page, or 0."""

    def __init__(self) -> None:
        self.insertions = -1
        self.on_device: Refs = np.zeros(0, np.int64)
        self._pages: Refs = np.zeros((0, 2), np.int64)  # the number and address last seen there

    def refresh(self, table: PageTable, pinner: Pinner) -> None:
        pages = table.entries[:, :2].copy()
        if len(pages) != len(self._pages):
            self._pages, self.on_device = np.zeros_like(pages), np.zeros(len(pages), np.int64)
        for row in np.flatnonzero((pages != self._pages).any(axis=1)).tolist():
            address = int(pages[row, 1])
            self.on_device[row] = address if pinner.is_readable(address) else 0
        self._pages, self.insertions = pages, table.insertions


class Link:
    """See Note [Who may write to staging]. Its device must be the current one."""

    def __init__(self, device: torch.device, pinner: Pinner) -> None:
        self.device = device
        self.landing = empty_bytes(0, device)
        self._landing_bytes = 0
        self._pinner = pinner
        self.gpu = device.index if device.type == "cuda" else None  # Only there are copies queued.
        self._ring: deque[Staging] = deque()  # the least recently sent first
        # Not a `torch.Stream`, whose events make a context on GPU 0 when they are destroyed.
        self._stream: torch.cuda.Stream | None = None
        self._stream_handle: int | None = None
        self._addresses: WeakKeyDictionary[PageTable, _PageAddresses] = WeakKeyDictionary()

    def begin(self, resident: Callable[[], Iterable[torch.Tensor]]) -> Staging:
        """Returns a staging buffer that nothing is reading.

        `resident` lists the other tensors on the device that earlier batches have used.
        """
        if self.gpu is not None:
            refuse_graph_capture()
            # Triton asks for the handle in the same way. A `Stream` takes microseconds to make.
            handle = torch._C._cuda_getCurrentRawStream(self.gpu)
            if handle != self._stream_handle:
                self._follow_stream([self.landing, *resident()])
                self._stream_handle = handle
        ring = self._ring
        if not ring or not ring[0].is_free():
            if len(ring) < MOST_IN_FLIGHT:
                ring.appendleft(Staging(self._pinner))
            elif (fence := ring[0].fence) is not None:
                fence.synchronize()
        if len(ring[0].bytes) > max(_MOST_USUAL_BYTES, 8 * ring[0].used):
            ring[0] = Staging(self._pinner)
        self._pinner.release_unread()
        return ring[0]

    def _follow_stream(self, in_use: list[torch.Tensor]) -> None:
        """Makes the current stream wait for the last one, which may still use these tensors."""
        stream = torch.cuda.current_stream(self.device)
        if self._stream is not None:
            stream.wait_stream(self._stream)
            for tensor in in_use:
                tensor.record_stream(stream)
            self._pinner.recorded = [ref(tensor) for tensor in in_use]
        self._stream = stream

    def has_room(self, size: int) -> bool:
        """Whether the landing tensor suits this size. If not, this replaces it."""
        if size <= self._landing_bytes <= max(_MOST_USUAL_BYTES, 8 * size):
            return True
        size = 1 << (size - 1).bit_length()
        self._landing_bytes = 0  # This keeps the two in step if Ctrl-C comes after the next line.
        self.landing = empty_bytes(size, self.device)
        self._landing_bytes = size
        return False

    def is_pageable(self, staging: Staging) -> bool:
        """Whether this buffer is not pinned, on a device that would gain from that."""
        return self.gpu is not None and staging.bytes.base is None

    def page_addresses(self, table: PageTable) -> Refs:
        """For each row of the table, where the GPU can read that page in place, or 0."""
        known = self._addresses.get(table)
        if known is None:
            known = self._addresses[table] = _PageAddresses()
        if known.insertions != table.insertions:
            known.refresh(table, self._pinner)
        return known.on_device

    def send(self, staging: Staging, plan: Plan | None = None, fetch: Fetch | None = None) -> None:
        """Copies the buffer that `begin` gave, or has `fetch` do that and the plan's FetchJobs."""
        stream, last_fence = self._stream, self._pinner.last_fence
        last_fence[0] = staging.fence = stream
        if plan and fetch:
            fetch(plan, staging.address, self.landing)
        else:
            self.send_page(staging.bytes, 0, self.landing[: staging.used])
        if stream is not None:
            staging.event = last_fence[0] = staging.fence = stream.record_event(staging.event)
        self._ring.rotate(-1)

    def send_page(self, page: Bytes, start: int, target: torch.Tensor) -> None:
        source = _as_tensor(page)[start : start + target.shape[0]]
        target.copy_(source, non_blocking=self.gpu is not None)


def refuse_graph_capture() -> None:
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "a buffer cannot be read while a CUDA graph is being captured, since the host chooses "
            "each batch: sample outside the graph, and copy the batch into the graph's inputs"
        )


def empty_bytes(size: int, device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):  # or it could be written only in that mode
        return torch.empty(size, dtype=torch.uint8, device=device)


def _as_tensor(array: Bytes) -> torch.Tensor:
    """The tensor that pinned memory came from, or else a new one."""
    owner: object = array.base
    if isinstance(owner, torch.Tensor):
        return owner
    return torch.from_numpy(array if array.flags.writeable else array.copy())
