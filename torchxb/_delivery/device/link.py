"""Staging buffers, and their way across the bus to the landing tensor. See Note [Plans].

Note [Who may write to staging]
On CUDA a copy only joins the stream's queue, and reads its source at some later time. So a staging
buffer is written again only after its fence has passed: see Note [Pinned memory outlives its
readers]. The landing tensor needs no fence, since the work that uses it runs in order.

Everywhere else copies block. On MPS both pinning and `non_blocking` have corrupted data.
"""

from collections import deque
from collections.abc import Iterable
from weakref import WeakKeyDictionary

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
_ALWAYS_KEPT_BYTES = 1 << 26


class Staging(Arena):
    def __init__(self, pinner: Pinner) -> None:
        self._pinner = pinner
        self._address: int | None = None
        self.fence: Fence | None = None
        super().__init__(_FIRST_STAGING_BYTES)

    @property
    def device_address(self) -> int:
        """Where the current GPU can read the buffer, or 0 if it cannot."""
        if self._address is None:
            address = self.bytes.ctypes.data
            self._address = address if self._pinner.is_readable(address) else 0
        return self._address

    def is_free(self) -> bool:
        return self.fence is None or self.fence.query()

    def _allocate(self, size: int) -> Bytes:
        self._address = None
        return self._pinner.allocate(1 << (size - 1).bit_length())  # as torch would round it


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
        self._is_queued = device.type == "cuda"
        self._index = device.index
        self._ring: deque[Staging] = deque()  # the least recently sent first
        self._stream: torch.Stream | None = None
        self._addresses: WeakKeyDictionary[PageTable, _PageAddresses] = WeakKeyDictionary()

    def begin(self, resident: Iterable[torch.Tensor]) -> Staging:
        """Returns a staging buffer that nothing is reading.

        If the caller has changed stream, the new one waits for the old, which may still be using
        the landing tensor and the `resident` ones.
        """
        if self._is_queued:
            stream, earlier = torch.accelerator.current_stream(self._index), self._stream
            # Not `!=` alone: a torch stream is neither equal nor unequal to None.
            if earlier is not None and stream != earlier:
                stream.wait_stream(earlier)
                for tensor in (self.landing, *resident):
                    tensor.record_stream(stream)
            self._stream = stream
        ring = self._ring
        if not ring or not ring[0].is_free():
            if len(ring) < MOST_IN_FLIGHT:
                ring.appendleft(Staging(self._pinner))
            elif (fence := ring[0].fence) is not None:
                fence.synchronize()
        if len(ring[0].bytes) > max(_ALWAYS_KEPT_BYTES, 8 * ring[0].used):  # after one huge batch
            ring[0] = Staging(self._pinner)
        self._pinner.release_unread()
        return ring[0]

    def has_room(self, size: int) -> bool:
        """Whether the landing tensor suits this size. If not, this replaces it."""
        if size <= self._landing_bytes <= max(_ALWAYS_KEPT_BYTES, 8 * size):
            return True
        size = 1 << (size - 1).bit_length()
        self._landing_bytes = 0  # in case Ctrl-C parts the next two lines
        self.landing = empty_bytes(size, self.device)
        self._landing_bytes = size
        return False

    def page_addresses(self, table: PageTable) -> Refs:
        """The `places` of a `Source` whose pinned pages the GPU is to read."""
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
            fetch(plan, staging.device_address, self.landing)
        else:
            self.send_page(staging.bytes, 0, self.landing[: staging.used])
        if stream is not None:
            last_fence[0] = staging.fence = stream.record_event()
        self._ring.rotate(-1)

    def send_page(self, page: Bytes, start: int, target: torch.Tensor) -> None:
        source = _as_tensor(page)[start : start + target.shape[0]]
        target.copy_(source, non_blocking=self._is_queued)


def empty_bytes(size: int, device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):  # or it could be written only in that mode
        return torch.empty(size, dtype=torch.uint8, device=device)


def _as_tensor(array: Bytes) -> torch.Tensor:
    """The tensor that pinned memory came from, or else a new one."""
    owner: object = array.base
    if isinstance(owner, torch.Tensor):
        return owner
    return torch.from_numpy(array if array.flags.writeable else array.copy())
