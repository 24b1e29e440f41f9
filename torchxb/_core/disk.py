"""Arrays whose bytes lie in files, and the allocator that keeps a field's pages in a directory.

Note [Pages in a directory]
Pages are cut from *segments*: files that have no name, and are open only as a mapping. So the
system frees a segment when the last array on it has gone from the last process, however that
process ends, and a forked child keeps the segments that its parent lets go. A segment's space is
reserved before it is mapped, because a write to a mapping can report a full disk only by a crash.
Parent and child share the bytes, so the child must not append where its parent will: it starts
a segment of its own, and `Pages` gives it a copy of the page that is being filled.
"""

import ctypes
import errno
import mmap
import os
import platform
import sys
import tempfile
import weakref
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# Linux allows a process 65,530 mappings. A new segment is a fixed fraction of its field, so the
# count grows slowly: a terabyte takes ten times `_SEGMENTS_A_FIELD`, and little space is unused.
_SEGMENTS_A_FIELD = 256
_SEGMENTS_OF_ALL_FIELDS = 4096  # A process with many fields gives each a share of these instead.
_ZEROS_BYTES = 1 << 20

_MAP_FIXED = 0x10
# Without this flag Linux refuses a private mapping that is larger than its memory.
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0) or (
    0x4000 if sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64") else 0
)


class DirectoryError(OSError):
    """A page could not be put in the `directory`, usually because its disk is full."""


class Extent(NamedTuple):
    """A run of bytes in a mapped file."""

    file: Any
    start: int
    size: int


class Region(mmap.mmap):
    """The memory under a mapped array."""

    is_saved = False  # Whether this is a whole file that `save` wrote.
    source: Extent | None = None  # For a mapped column: where its saved rows are in the file.
    changed_bytes = 0  # The bytes of those rows that writes have since moved to memory.
    is_row_in_file: NDArray[np.bool_] | None = None  # By row. It is made at the first write.

    def array(self) -> NDArray[np.uint8]:
        return np.ndarray(len(self), np.uint8, self)


def region_of(array: NDArray[Any]) -> Region | None:
    """What an array is a view of, or None if that is ordinary memory."""
    owner: object = array.base
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return owner if isinstance(owner, Region) else None


def bytes_in_file(column: NDArray[Any]) -> int:
    """How much of a column is still read from a saved file."""
    region = region_of(column)
    if region is None or region.source is None:
        return 0
    return min(max(region.source.size - region.changed_bytes, 0), column.nbytes)


if sys.platform != "win32":
    _mmap = ctypes.CDLL(None, use_errno=True).mmap
    _mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64
    _mmap.restype = ctypes.c_void_p

    def overlaid(size: int, descriptor: int, start: int, file_bytes: int, shared: bool) -> Region:
        """`size` writable bytes: first `file_bytes` of a file from `start`, and then zeros.

        Only writes to a `shared` region reach the file. Python's own mapping of a file can have
        no zeros after it, and would keep a descriptor open, of which a process may have only 1,024.
        """
        try:
            region = Region(-1, size, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
        except OSError as error:
            if error.errno != errno.ENOMEM:
                raise
            raise MemoryError(f"cannot map {size:,} bytes: {error.strerror}") from None
        flags = _MAP_FIXED | (mmap.MAP_SHARED if shared else mmap.MAP_PRIVATE | _MAP_NORESERVE)
        address, access = region.array().ctypes.data, mmap.PROT_READ | mmap.PROT_WRITE
        if file_bytes and _mmap(address, file_bytes, access, flags, descriptor, start) != address:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return region


def check_directory(directory: str) -> None:
    """Raises OSError unless files can be made there."""
    try:
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        if error.errno is None:
            raise
        problem = f"directory= must be a folder that can be written to ({error.strerror})"
        raise OSError(error.errno, problem, directory) from None


class DiskAllocator:
    """Allocates the pages of one field. See Note [Pages in a directory]."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._segments: list[weakref.ref[Region]] = []
        self._spare: list[NDArray[np.uint8]] = []  # The newest segment's unused pages, last first.
        self._process = os.getpid()
        _allocators.add(weakref.ref(self, _allocators.discard))

    def __call__(self, size: int) -> NDArray[np.uint8]:
        if self._process != os.getpid():
            self._spare, self._process = [], os.getpid()
        if not self._spare:
            live = [segment for ref in self._segments if (segment := ref()) is not None]
            share = min(_SEGMENTS_A_FIELD, max(_SEGMENTS_OF_ALL_FIELDS // len(_allocators), 2))
            count = max(sum(map(len, live)) // share // size, 1)
            try:
                segment = self._new_segment(count * size)
            except DirectoryError:
                segment = self._new_segment(size)  # The disk may still have room for one page.
            self._segments = list(map(weakref.ref, [*live, segment]))
            self._spare = list(segment.array().reshape(-1, size)[::-1])
        return self._spare.pop()

    def _new_segment(self, size: int) -> Region:
        try:
            with tempfile.TemporaryFile(buffering=0, prefix="torchxb", dir=self._directory) as file:
                _reserve(file, size)
                if sys.platform == "win32":
                    return Region(file.fileno(), size)
                return overlaid(size, file.fileno(), 0, size, shared=True)
        except OSError as error:
            if error.errno is None:  # It came from a signal handler, as a TimeoutError may.
                raise
            problem = f"{error.strerror}, so nothing was added. The buffer's directory is"
            raise DirectoryError(error.errno, problem, self._directory) from None


# Not a WeakSet: its callback is Python code, and a Ctrl-C that lands in a callback is lost.
_allocators: set[weakref.ref[DiskAllocator]] = set()


def _reserve(file: IO[bytes], size: int) -> None:
    """Gives an empty file `size` bytes that the file system has set aside for it."""
    if allocate := getattr(os, "posix_fallocate", None):
        try:
            allocate(file.fileno(), 0, size)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
                raise
        else:
            return
    while (rest := size - file.tell()) > 0:
        file.write(bytes(min(rest, _ZEROS_BYTES)))
