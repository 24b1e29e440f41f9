"""Asks the disk for all that a batch needs at once, when the batch is not in memory.

Left alone, a kernel waits for one fault after another, and the system reads far ahead of each: 130
MB for a batch that needs 3. Here each level of links is asked for together: the rows, then their
stacks, then those stacks' records, and then the records' bases. That takes a few milliseconds even
if all is in memory, so it is done only while the process is seen to read from the disk.
"""

import ctypes
import mmap
import sys
import time
from contextlib import suppress
from typing import Any

import numpy as np

from torchxb._core.array import CompressedArray, by_field, reader_of, refs_of, stored_array
from torchxb._core.disk import region_of
from torchxb._core.lock import Guard
from torchxb_kernels.format import FILTERED, KINDS, LINK, MAX_CHAIN, RECORD_HEADER, STACK_HEADER
from torchxb_kernels.interface import Refs
from torchxb_kernels.page_table import PageTable
from torchxb_kernels.selection import Masked

if sys.platform != "win32":
    import resource

    # It keeps the GIL, which a busy thread would otherwise take for 5 ms at each of 1,000 calls.
    _madvise = ctypes.PyDLL(None).madvise
    _madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

_BASE_COUNTS = np.bincount([kind for kind, info in KINDS.items() if info.bases], minlength=256)
_ALL_MEMORY = ctypes.c_char * (sys.maxsize // 2)
_LONG_RUN_ROWS = 64  # The system's own reading ahead suits so many rows that lie together.
# This soon after a batch that was in memory, the 10 us that it takes to probe the next are saved.
_SECONDS_SURELY_WARM = 0.005
_HEADER_BYTES = 32  # This covers a record's header and link, and a stack of up to seven frames.


def prefetch_batches(guard: Guard) -> None:
    """Turns this on for a store that has data in files."""
    if sys.platform != "win32" and _Prefetcher not in map(type, guard.before_read):
        guard.before_read = _Prefetcher(), *guard.before_read


class _Prefetcher:
    def __init__(self) -> None:
        self._disk_reads, self._last_time = -1, 0.0

    def __call__(self, columns: list[Any], index: Any) -> None:
        earlier, self._last_time = self._last_time, time.monotonic()
        has_read = self._has_read()
        if not has_read and self._last_time - earlier < _SECONDS_SURELY_WARM:
            return
        if index is None:
            index = np.indices(refs_of(columns[0]).shape)
        # An unusual index is read without help, and the read itself reports a bad one.
        with suppress(AttributeError, LookupError, TypeError, ValueError):
            if has_read or self._is_first_item_cold(columns[0], index):
                _fetch(columns, tuple(index))

    def _has_read(self) -> bool:
        """Whether the process has read from a disk, or waited for one, since the last call."""
        usage = resource.getrusage(resource.RUSAGE_SELF)
        before, self._disk_reads = self._disk_reads, usage.ru_inblock + usage.ru_majflt
        return self._disk_reads != before

    def _is_first_item_cold(self, column: Any, index: Any) -> bool:
        value = stored_array(column)[(*[at.item(0) for at in index], ...)].item(0)
        if type(column) is CompressedArray and value:
            table = reader_of(column).table
            table.pages[value >> table.shift].item(value % table.page_bytes)
        return self._has_read()


def _fetch(columns: list[Any], index: tuple[Refs, ...]) -> None:
    rows = np.ravel_multi_index(index, columns[0].shape[: len(index)], "wrap").ravel()
    if rows.size * 2 > np.ptp(rows) > _LONG_RUN_ROWS:
        return
    asked: set[tuple[int, int]] = set()
    for column in columns:
        for array in column if type(column) is Masked else [stored_array(column)]:
            if region_of(array) is not None:
                row_bytes = array.strides[len(index) - 1]
                _ask(asked, array.ctypes.data + rows * row_bytes, row_bytes)
    level = {}
    for field, members in by_field(columns).items():
        level[field.table] = np.concatenate([refs_of(columns[c])[index].ravel() for c in members])
        _ask(asked, _addresses(field.table, level[field.table]), _HEADER_BYTES)
    for depth in range(MAX_CHAIN + 1):
        for table, offsets in level.items():
            if depth:
                sizes = np.minimum(_peek(table, offsets + 1, "<u4"), table.item_bytes)
                _ask(asked, _addresses(table, offsets), RECORD_HEADER.size + sizes)
            level[table] = _linked_from(table, offsets, are_stacks=not depth)
            _ask(asked, _addresses(table, level[table]), _HEADER_BYTES)


def _linked_from(table: PageTable, offsets: Refs, are_stacks: bool) -> Refs:
    """The offsets of the records that these stacks or records have links to."""
    counts, header = _peek(table, offsets, "u1"), STACK_HEADER if are_stacks else RECORD_HEADER
    if are_stacks:
        counts += _peek(table, offsets + 1, "u1") & FILTERED != 0
    else:
        counts = _BASE_COUNTS[counts]
    owners, places = np.nonzero(np.arange(counts.max(initial=0)) < counts[:, None])
    links = _peek(table, offsets[owners] + header.size + places * LINK.size, "<u4")
    return np.array(sorted(set((offsets[owners] - links)[links != 0].tolist())), np.int64)


def _addresses(table: PageTable, offsets: Refs) -> Refs:
    """Where these offsets are in memory, or 0 for one that no page holds, as after damage."""
    numbers, within = np.divmod(offsets, table.page_bytes)
    found, starts, sizes = table.entries[numbers % len(table.entries)].T
    return np.where((found == numbers) & (numbers > 0) & (within < sizes), starts + within, 0)


def _peek(table: PageTable, offsets: Refs, dtype: str) -> Refs:
    """The number at each offset, or 0. The pages lie anywhere, so it indexes memory as a whole."""
    addresses, values = _addresses(table, offsets), np.zeros(len(offsets), np.int64)
    if (is_held := addresses != 0).any():
        first = int(addresses[is_held].min())
        size = int(addresses.max()) - first + 1
        memory: Any = _ALL_MEMORY.from_address(first)
        values[is_held] = np.ndarray(size, dtype, memory, strides=(1,))[addresses[is_held] - first]
    return values


def _ask(asked: set[tuple[int, int]], addresses: Refs, sizes: Refs | int) -> None:
    """Has the system start to read these bytes, but for the runs of pages already `asked` for."""
    firsts, ends = addresses // mmap.PAGESIZE, (addresses + sizes - 1) // mmap.PAGESIZE + 1
    runs = set(zip(firsts.tolist(), (ends - firsts).tolist(), strict=True)) - asked
    asked |= runs
    for first, count in sorted(runs):
        _madvise(first * mmap.PAGESIZE, count * mmap.PAGESIZE, mmap.MADV_WILLNEED)
