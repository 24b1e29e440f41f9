"""A saved file that is mapped instead of read, and how other processes get a buffer on it.

Note [By path]
Multiprocessing has a pickler of its own, and while that reduces a buffer `is_sending` is true. The
state then says where in the file its pages and columns are, and carries only what differs from the
file: new pages, and the chunks of a column that have been written to. Columns are compared with the
file, since SB3's are plain arrays that anyone may write to. The receiver checks that the path still
names the same file, and does not check again the records that the sender has checked. Every other
pickler, and this one too once the file has been replaced, gets a state that stands alone.
"""

import errno
import io
import math
import mmap
import os
import pickle
import sys
import weakref
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
from typing_extensions import Self

from torchxb._core import disk
from torchxb._core.disk import Extent, Region, region_of
from torchxb._core.field import Field
from torchxb._core.lock import Guard
from torchxb._core.prefetch import prefetch_batches
from torchxb._io.members import Member
from torchxb_kernels.format import SLACK
from torchxb_kernels.interface import Array

_COMPARED_BYTES = 1 << 16

is_sending = ContextVar("is_sending", default=False)


class MappedFile(Region):
    """The whole of a saved file, read-only."""

    is_saved = True
    path: str
    identity: tuple[int, ...]
    _descriptor: int

    @classmethod
    def of(cls, descriptor: int, path: str) -> Self:
        file = cls(descriptor, 0, access=mmap.ACCESS_READ)
        file.path, file.identity = os.path.realpath(path), _identity(os.fstat(descriptor))
        file._descriptor = os.dup(descriptor)
        weakref.finalize(file, os.close, file._descriptor)
        return file

    def require_unchanged(self) -> None:
        """The mapping of a file that was rewritten in place has other data, or crashes."""
        if _identity(os.fstat(self._descriptor)) != self.identity:
            problem = "the file of a buffer with mmap=True was changed in place, so load it again"
            raise OSError(errno.ESTALE, problem, self.path)

    def is_at_path(self) -> bool:
        try:
            return _identity(os.stat(self.path)) == self.identity
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return False

    def column(self, start: int, size: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """An array of `size` bytes from `start` and then zeros. Writes to it stay in memory."""
        total, skew = math.prod(shape) * dtype.itemsize, start % mmap.ALLOCATIONGRANULARITY
        saved = self.array()[start : start + size]
        if sys.platform == "win32" or start % dtype.alignment or size < mmap.PAGESIZE:
            array = np.zeros(shape, dtype)
            _bytes_of(array)[:size] = saved
            return array
        # The file's next member begins in the last of the system's pages, so that one is copied.
        mapped = (skew + size) // mmap.PAGESIZE * mmap.PAGESIZE
        region = disk.overlaid(skew + total, self._descriptor, start - skew, mapped, shared=False)
        region.array()[mapped : skew + size] = saved[mapped - skew :]
        region.source = Extent(self, start, size)
        return np.ndarray(shape, dtype, region, skew)

    def __reduce__(self) -> tuple[Any, ...]:
        return _mapped_again, (self.path, self.identity)


class MappedPieces(list[Array]):
    """Byte arrays that lie in a mapped file, and have not been read. No file can hold this type."""

    to_verify: Member | None = None  # Whoever uses them must check this member's checksum.
    is_checked = False  # Whether the process that sent them has checked their items.


def watch(guard: Guard, arrays: Iterable[Array]) -> None:
    """If any of a store's arrays is in a mapped file, each use of the store checks that file."""
    for region in filter(None, map(region_of, arrays)):
        file = region.source.file if region.source else region
        if isinstance(file, MappedFile):
            guard.check_on_entry(partial(_require_unchanged, weakref.ref(file)))
            prefetch_batches(guard)
            return


def _require_unchanged(reference: weakref.ref[MappedFile]) -> None:
    if (file := reference()) is not None:  # It goes once the store has no more data there.
        file.require_unchanged()


def send_by_path(cls: type) -> None:
    """Has multiprocessing follow Note [By path] for this very class, and not its subclasses."""
    ForkingPickler.register(cls, _reduce)


def pages_by_path(field: Field, is_checked: bool) -> dict[str, Any] | None:
    """The keys of a field's state that hold its pages, or None if no file of theirs can be sent."""
    table, (last, filled) = field.table, divmod(field.head, field.table.page_bytes)
    pages = {number: table.pages[number] for number in sorted(table.pages) if number < last}
    regions = {number: region_of(page) for number, page in pages.items()}
    file = next((region for region in regions.values() if isinstance(region, MappedFile)), None)
    if file is None or not file.is_at_path():
        return None
    first = file.array().ctypes.data
    places = {
        number: (page.ctypes.data - first, len(page)) if regions[number] is file else page
        for number, page in pages.items()
    }
    if filled:
        places[last] = np.pad(table.pages[last][:filled], (0, SLACK))
    return {
        "head": field.head,
        "numbers": np.array(list(places), np.int64),
        "uses": np.array(list(map(table.uses, places)), np.int64),
        "pages": Call(_pages, file, list(places.values()), is_checked),
    }


def column_by_path(array: Array, rows: int) -> Any:
    """What unpickles as this column, which is zeros after `rows`. None if it is in no such file."""
    region = region_of(array)
    if region is None or region.source is None or not region.source.file.is_at_path():
        return None
    file, start, size = region.source
    now = region.array()[start % mmap.ALLOCATIONGRANULARITY :]
    if not array.flags.c_contiguous or array.nbytes != len(now):  # It is a view of some rows.
        return None
    saved = file.array()[start : start + size]
    changes = {size: now[size : array[:rows].nbytes].copy()}
    for at in range(0, size, _COMPARED_BYTES):
        chunk = slice(at, min(at + _COMPARED_BYTES, size))
        if now[chunk].tobytes() != saved[chunk].tobytes():
            changes[at] = now[chunk].copy()
    return Call(_column, region.source, array.shape, array.dtype.str, changes)


class Call:
    """Unpickles as `function(*arguments)`."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def _reduce(buffer: Any) -> Any:
    token = is_sending.set(True)
    try:
        function, arguments, *rest = buffer.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    finally:
        is_sending.reset(token)
    return _receive, (function, arguments), *rest


def _receive(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    buffer = function(*arguments)
    send_by_path(type(buffer))  # A DDP rank passes it on to its own workers.
    return buffer


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _mapped_again(path: str, identity: tuple[int, ...]) -> MappedFile:
    with io.FileIO(path) as opened:
        if _identity(os.fstat(opened.fileno())) != identity:
            problem = "a mapped buffer was sent here, but its file has since been replaced"
            raise OSError(errno.ESTALE, problem, path)
        return MappedFile.of(opened.fileno(), path)


def _pages(file: MappedFile, places: list[Any], is_checked: bool) -> MappedPieces:
    data = file.array()
    pages = MappedPieces(data[at[0] : at[0] + at[1]] if type(at) is tuple else at for at in places)
    pages.is_checked = is_checked
    return pages


def _column(source: Extent, shape: tuple[int, ...], dtype: str, changes: dict[int, Array]) -> Array:
    file, start, size = source
    array: Array = file.column(start, size, shape, np.dtype(dtype))
    for at, chunk in changes.items():
        _bytes_of(array)[at : at + len(chunk)] = chunk
    if (region := region_of(array)) is not None:
        region.changed_bytes = sum(len(chunk) for at, chunk in changes.items() if at < size)
    return array


def _bytes_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)
