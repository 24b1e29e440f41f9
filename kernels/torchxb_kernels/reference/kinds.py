"""Who decodes and checks each kind of record in NumPy. `format.KINDS` says what each kind is."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from torchxb_kernels.format import KINDS, Kind
from torchxb_kernels.interface import Expand
from torchxb_kernels.reference import pixel, rle
from torchxb_kernels.reference.digest import digest
from torchxb_kernels.reference.lz4_check import check_lz4
from torchxb_kernels.reference.records import Record
from torchxb_kernels.reference.rle import Bytes


class _Reader(NamedTuple):
    """Both functions raise ValueError if the payload is damaged."""

    # Takes the payload, the decoded base or None, and the frame's length. None if a library does.
    decode: Callable[[Bytes, Bytes | None, int], Bytes] | None = None
    # Takes the payload and the frame's length. None if decoding is check enough.
    check: Callable[[bytes, int], None] | None = None


_READERS = {
    Kind.RAW: _Reader(lambda payload, base, length: payload),
    Kind.KEY: _Reader(rle.decode),
    Kind.DELTA: _Reader(rle.decode),
    Kind.LZ4: _Reader(check=check_lz4),
    Kind.ZSTD: _Reader(),
    Kind.GZIP: _Reader(),
    Kind.PIXEL_KEY: _Reader(pixel.decode),
    Kind.PIXEL_DELTA: _Reader(pixel.decode),
    Kind.ROOT: _Reader(rle.decode),
    Kind.PIXEL_ROOT: _Reader(pixel.decode),
}


def decode_record(record: Record, base: Bytes | None, length: int, expand: Expand) -> Bytes:
    """The record's frame, given its base's if it has one."""
    decode = _READERS[record.kind].decode
    if decode is None:
        return np.frombuffer(expand(record.kind, record.payload.tobytes(), length), np.uint8)
    return decode(record.payload, base, length)


def check_record(record: Record, length: int, expand: Expand) -> None:
    """Raises ValueError unless the record decodes safely over any base."""
    if KINDS[record.kind].is_root and record.digest != digest(record.payload.tobytes()):
        raise ValueError("a root does not have its digest")
    check = _READERS[record.kind].check
    if check is None:
        base = np.zeros(length, np.uint8) if record.base_at else None
        decode_record(record, base, length, expand)
    else:
        check(record.payload.tobytes(), length)
