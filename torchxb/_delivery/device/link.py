"""Host memory that a device reads, and the copies out of it.

Note [Who may write to staging]
On CUDA a copy only joins the stream's queue, and reads its source at some later time. So an event
is recorded behind each one, and a staging buffer is written again only after its event has passed.
Pages are never written again, and torch's allocator guards their reuse once they are freed, since
the copy is made from the very tensor that it handed out.

Everywhere else copies block. On MPS both pinning and `non_blocking` have corrupted data.
"""

from collections import deque
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from torchxb._core.errors import warn_once
from torchxb._delivery.packed import Arena
from torchxb_kernels.device import selected
from torchxb_kernels.interface import Refs
from torchxb_kernels.page_table import PageTable
from torchxb_kernels.plan import GATHERED_SHIFT, Packer, Plan

Bytes: TypeAlias = NDArray[np.uint8]

MOST_IN_FLIGHT = 4  # a host that is further ahead of its device gains nothing
_FIRST_STAGING_BYTES = 1 << 16
_ALWAYS_KEPT_BYTES = 1 << 26


class Pinner:
    """Allocates host memory: pinned for `device` if that is a GPU, until that is refused."""

    def __init__(self, device: torch.device | None, is_wanted: bool) -> None:
        self.device = device
        self._is_wanted = is_wanted

    def allocate(self, size: int) -> Bytes:
        if self._is_wanted and self.device is not None and self.device.type == "cuda":
            try:
                with selected(self.device):
                    pinned = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
                return pinned.numpy()
            except (AssertionError, RuntimeError) as error:  # the first from a build with no CUDA
                self._is_wanted = False
                reason = str(error).partition("\n")[0]
                warn_once(
                    f"Pinning host memory failed ({reason}), so torchxb goes on with pageable "
                    "memory, which uploads more slowly. pin_memory=False asks for that."
                )
        return np.empty(size, np.uint8)


class Staging(Arena):
    def __init__(self, pinner: Pinner) -> None:
        self._pinner = pinner
        self.in_flight: torch.cuda.Event | None = None
        self._tables: dict[tuple[tuple[int, ...], int], PageTable] = {}
        super().__init__(_FIRST_STAGING_BYTES)

    def plan(
        self, packer: Packer, table: PageTable, refs: Refs, kinds: int, places: Refs, outs: Refs
    ) -> Plan:
        while True:
            plan = packer.plan(table, refs, kinds, places, outs, self.bytes, self.used)
            if self._extends_to(plan.end):
                return plan

    def table_for(self, shape: tuple[int, ...], itemsize: int) -> PageTable:
        """Reads what has been gathered here so far, for items of this form."""
        table = self._tables.get((shape, itemsize))
        if table is None:
            table = self._tables[shape, itemsize] = PageTable(shape, itemsize, GATHERED_SHIFT)
            table.insert(0, self.bytes)
        return table

    def is_free(self) -> bool:
        return self.in_flight is None or self.in_flight.query()  # type: ignore[no-untyped-call]

    def _allocate(self, size: int) -> Bytes:
        self._tables = {}
        return self._pinner.allocate(1 << (size - 1).bit_length())  # as torch would round it


class Link:
    """See Note [Who may write to staging]."""

    def __init__(self, device: torch.device, pinner: Pinner) -> None:
        self.device = device
        self._pinner = pinner
        self._is_queued = device.type == "cuda"
        self._ring: deque[Staging] = deque()  # the least recently sent first
        self._stream: torch.cuda.Stream | None = None

    def staging(self) -> Staging:
        """An empty buffer that no copy is reading."""
        ring = self._ring
        if not ring or (not ring[0].is_free() and len(ring) < MOST_IN_FLIGHT):
            ring.appendleft(Staging(self._pinner))
        staging = ring[0]
        if staging.in_flight is not None and not staging.is_free():
            staging.in_flight.synchronize()
        if len(staging.bytes) > max(_ALWAYS_KEPT_BYTES, 8 * staging.used):  # after one huge batch
            staging = ring[0] = Staging(self._pinner)
        staging.clear()
        return staging

    def send(self, staging: Staging) -> torch.Tensor:
        """Uploads the buffer that `staging` last gave."""
        source = _as_tensor(staging.bytes)[: staging.used]
        upload = source.to(self.device, non_blocking=self._is_queued)
        if self._is_queued:
            staging.in_flight = torch.cuda.current_stream(self.device).record_event()
        self._ring.rotate(-1)
        return upload

    def send_page(self, page: Bytes, start: int, target: torch.Tensor) -> None:
        source = _as_tensor(page)[start : start + len(target)]
        target.copy_(source, non_blocking=self._is_queued)

    def follow(self, resident: Iterable[torch.Tensor]) -> None:
        """Makes tensors that outlive a batch safe to use, should the caller have changed stream."""
        if self._is_queued:
            stream = torch.cuda.current_stream(self.device)
            if self._stream is not None and stream != self._stream:
                stream.wait_stream(self._stream)
                for tensor in resident:
                    tensor.record_stream(stream)
            self._stream = stream


def _as_tensor(array: Bytes) -> torch.Tensor:
    """The tensor that pinned memory came from, or else a new one."""
    owner: object = array.base
    if isinstance(owner, torch.Tensor):
        return owner
    return torch.from_numpy(array if array.flags.writeable else array.copy())
