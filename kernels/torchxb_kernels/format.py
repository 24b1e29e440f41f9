"""The bytes in a page. docs/format.md describes them; format.h holds the same constants."""

import enum
import struct
from typing import NamedTuple


class Kind(enum.IntEnum):
    """How a record holds its frame. `KINDS` says what each kind is."""

    RAW = 0
    KEY = 1
    DELTA = 2
    LZ4 = 3
    ZSTD = 4
    GZIP = 5
    PIXEL_KEY = 6
    PIXEL_DELTA = 7
    ROOT = 8
    PIXEL_ROOT = 9


class KindInfo(NamedTuple):
    """What the code that walks records knows of a kind. kinds.c has the same table."""

    codec: str  # the name of the codec that writes it
    # The kinds that its base may be of. If there are any, the payload starts with a LINK to it.
    bases: tuple[Kind, ...] = ()
    is_tiled: bool = False  # whether the payload is a row of tiles that decode separately
    is_root: bool = False  # whether the payload starts with a DIGEST
    shared_header: int = 0  # how many bytes at the payload's start must be the same in the base's


IMAGE_HEADER = struct.Struct("<BBHH")  # of a pixel payload: channels, interleaved, height, width

KINDS = {
    Kind.RAW: KindInfo("none", is_tiled=True),
    Kind.KEY: KindInfo("rle", is_tiled=True),
    Kind.DELTA: KindInfo("rle", bases=(Kind.RAW, Kind.KEY, Kind.DELTA, Kind.ROOT), is_tiled=True),
    Kind.LZ4: KindInfo("lz4"),
    Kind.ZSTD: KindInfo("zstd"),
    Kind.GZIP: KindInfo("gzip"),
    Kind.PIXEL_KEY: KindInfo("pixel", is_tiled=True),
    Kind.PIXEL_DELTA: KindInfo(
        "pixel",
        bases=(Kind.PIXEL_KEY, Kind.PIXEL_DELTA, Kind.PIXEL_ROOT),
        is_tiled=True,
        shared_header=IMAGE_HEADER.size,
    ),
    Kind.ROOT: KindInfo("rle", is_tiled=True, is_root=True),
    Kind.PIXEL_ROOT: KindInfo("pixel", is_tiled=True, is_root=True),
}

STACK_HEADER = struct.Struct("<BB")  # frames, axis
FILTERED = 0x80  # in a stack's axis byte: it has one more link, to the description of its filter
NARROW = 0x40  # the same: that filter stores one byte for each number
FILTER_HEADER = struct.Struct("<BBI")  # filter, channels, span
LINK = struct.Struct("<I")  # distance back to a record; 0 is a frame of zeros
DIGEST = struct.Struct("<Q")  # the same in every copy of a root
RECORD_HEADER = struct.Struct("<BI")  # kind, payload bytes
TILE_HEADER = struct.Struct("<BHH")  # marked blocks, marked groups, literals
TILE_BYTES = 8192
MAX_FRAMES = 64
MAX_CHAIN = 3  # the most records that one frame is decoded from: itself, its base, and so on
# Vector code reads this far past a record, so no page is filled to its end.
SLACK = 64
