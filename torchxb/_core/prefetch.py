"""Asks the disk for all that a batch needs at once, when the batch is not in memory.

Left alone, a kernel waits for one fault after another, and the system reads far ahead of each: 130
MB for a batch that needs 3. Here each level of links is asked for together: the rows, then their
stacks, then those stacks' records, and then the records' bases. That takes a few milliseconds even
if all is in memory, so it is done only while the process is seen to read from the disk.
"""

import ctypes
import mmap
import struct
import sys
from contextlib import suppress
from typing import Any

import numpy as np

from torchxb._core.array import CompressedArray, reader_of, refs_of
from torchxb._core.disk import region_of
from torchxb._core.lock import Guard
from torchxb_kernels.format import KINDS, LINK, MAX_CHAIN, RECORD_HEADER, STACK_HEADER
from torchxb_kernels.interface import Array, Refs
from torchxb_kernels.page_table import PageTable
from torchxb_kernels.reference.records import read_stack
from torchxb_kernels.selection import Masked

if sys.platform != "win32":
    import resource

    # It keeps the GIL, which a busy thread would otherwise take for 5 ms at each of 1,000 calls.
    _madvise = ctypes.PyDLL(None).madvise
    _madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

_USUAL_STACK_BYTES = STACK_HEADER.size + 4 * LINK.size
_RECORD_START_BYTES = RECORD_HEADER.size + LINK.size  # What it takes to find a record's base.


def prefetch_batches(guard: Guard) -> None:
    """Turns this on for a store that has data in files."""
    if sys.platform != "win32" and _Prefetcher not in map(type, guard.before_read):
        guard.before_read = _Prefetcher(), *guard.before_read


class _Prefetcher:
    def __init__(self) -> None:
        self._disk_reads = _disk_reads()

    def __call__(self, columns: list[Any], index: Any) -> None:
        """A bad index or a damaged record is left for the read itself to report."""
        with suppress(LookupError, ValueError, struct.error):
            if self._has_read() or self._probe_reads(columns, index):
                _fetch(columns, index)

    def _has_read(self) -> bool:
        before, self._disk_reads = self._disk_reads, _disk_reads()
        return self._disk_reads != before

    def _probe_reads(self, columns: list[Any], index: Any) -> bool:
        """Touches the batch's first item, and says whether that had to come from the disk."""
        first = tuple([entry.item(0) for entry in index]) if _is_plain(index) else ()
        for column in columns:
            if type(column) is CompressedArray:
                ref = refs_of(column)[first].item(0)
                if self._has_read():
                    return True
                table = reader_of(column).table
                table.pages[ref >> table.shift].item(ref % table.page_bytes)
                break
        else:
            next(iter(_arrays_of(columns[0])))[first].item(0)
        return self._has_read()


def _disk_reads() -> int:
    """A count that rises whenever this process reads from a disk, or waits for one in a fault."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_inblock + usage.ru_majflt


def _is_plain(index: Any) -> bool:
    return bool(index) and all(type(at) is np.ndarray and at.dtype.kind == "i" for at in index)


def _arrays_of(column: Any) -> tuple[Array, ...]:
    if type(column) is Masked:
        return column.values, column.flags
    return (refs_of(column) if type(column) is CompressedArray else column,)


def _fetch(columns: list[Any], index: Any) -> None:
    requests = _Requests()
    arrays = [array for column in columns for array in _arrays_of(column)]
    for array in filter(region_of, arrays) if _is_plain(index) else ():
        steps = list(zip(index, array.strides, strict=False))
        offsets = sum(at.astype(np.int64) * stride for at, stride in steps)
        requests.ask_for_all(array.ctypes.data + np.ravel(offsets), steps[-1][1])
    stacks: dict[PageTable, set[int]] = {}
    for column in columns:
        if type(column) is CompressedArray:
            refs, table = refs_of(column)[tuple(index or ())], reader_of(column).table
            if not _is_dense(refs := refs[refs != 0]):
                stacks.setdefault(table, set()).update(refs.tolist())
    for table, offsets in stacks.items():
        for at in offsets:
            requests.ask_for_stored(table, at, _USUAL_STACK_BYTES)
    level = {table: _ask_for_records(requests, table, stacks[table]) for table in stacks}
    for _ in range(MAX_CHAIN):
        level = {table: _ask_for_bases(requests, table, level[table]) for table in level}


def _is_dense(offsets: Refs) -> bool:
    """Whether they lie so close together that the system's own reading ahead suits them."""
    return not offsets.size or int(np.ptp(offsets)) < offsets.size * mmap.PAGESIZE // 2


def _ask_for_records(requests: "_Requests", table: PageTable, stacks: set[int]) -> list[int]:
    """Asks for the start of each record of these stacks, and returns the records' offsets."""
    records = []
    for ref in stacks:
        for at in filter(None, read_stack(table, ref).records):
            requests.ask_for_stored(table, at, _RECORD_START_BYTES)
            records.append(at)
    return list(dict.fromkeys(records))


def _ask_for_bases(requests: "_Requests", table: PageTable, records: list[int]) -> list[int]:
    """Asks for the rest of these records and the start of their bases, and returns the bases."""
    bases: list[int] = []
    for at in records:
        page, within = table.pages[at >> table.shift], at % table.page_bytes
        kind, size = RECORD_HEADER.unpack_from(page.data, within)
        requests.ask_for_stored(table, at, RECORD_HEADER.size + size)
        if KINDS[kind].bases:
            bases.append(at - LINK.unpack_from(page.data, within + RECORD_HEADER.size)[0])
            requests.ask_for_stored(table, bases[-1], _RECORD_START_BYTES)
    return list(dict.fromkeys(bases))


class _Requests:
    """Tells the system which of its pages will be needed, each of them once."""

    def __init__(self) -> None:
        self._asked: set[int] = set()

    def ask_for(self, address: int, size: int) -> None:
        first, last = address // mmap.PAGESIZE, (address + size - 1) // mmap.PAGESIZE
        if first not in self._asked or last not in self._asked or last > first + 1:
            self._asked.update((first, last))
            _madvise(first * mmap.PAGESIZE, (last + 1 - first) * mmap.PAGESIZE, mmap.MADV_WILLNEED)

    def ask_for_all(self, addresses: Refs, size: int) -> None:
        for address in () if _is_dense(addresses) else addresses.tolist():
            self.ask_for(address, size)

    def ask_for_stored(self, table: PageTable, at: int, size: int) -> None:
        address = table.entries.item((at >> table.shift) % len(table.entries), 1)
        self.ask_for(address + at % table.page_bytes, min(size, table.page_bytes))
