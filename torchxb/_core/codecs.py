"""Codec names and levels, and the codecs that come from libraries."""

import re
import threading
import zlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import lz4.block
import zstandard

from torchxb._core.errors import FormatError
from torchxb_kernels.format import Kind
from torchxb_kernels.interface import Compress


class _Library(NamedTuple):
    kind: Kind
    levels: range
    default_level: int
    compressor: Callable[[int], Compress]
    expand: Callable[[bytes, int], bytes]


def _lz4_compressor(level: int) -> Compress:
    # As in lz4's own tool, levels from 3 up use the high-compression mode, and negative ones
    # trade size for speed.
    mode = "high_compression" if level >= 3 else "fast"
    settings = {"mode": mode, "compression": level, "acceleration": max(1, -level)}
    return partial(lz4.block.compress, store_size=False, **settings)


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.zstd = zstandard.ZstdDecompressor()


_per_thread = _PerThread()


def _zstd_expand(payload: bytes, length: int) -> bytes:
    # The library would allocate whatever size a damaged header claims.
    if zstandard.frame_content_size(payload) != length:
        return b""
    return _per_thread.zstd.decompress(payload, allow_extra_data=False)


_BARE_DEFLATE = -zlib.MAX_WBITS  # gzip's compression, without 18 bytes of wrapping a frame


def _gzip_compress(frame: bytes, level: int) -> bytes:
    deflater = zlib.compressobj(level, wbits=_BARE_DEFLATE)
    return deflater.compress(frame) + deflater.flush()


def _gzip_expand(payload: bytes, length: int) -> bytes:
    inflater = zlib.decompressobj(_BARE_DEFLATE)
    frame = inflater.decompress(payload, length + 1)
    return frame if inflater.eof and not inflater.unused_data else b""


_LIBRARIES = {
    "lz4": _Library(Kind.LZ4, range(-65_537, 13), 1, _lz4_compressor, lz4.block.decompress),
    "zstd": _Library(
        Kind.ZSTD,
        range(-131_072, 23),
        3,
        lambda level: zstandard.ZstdCompressor(level).compress,
        _zstd_expand,
    ),
    "gzip": _Library(
        Kind.GZIP,
        range(10),
        6,
        lambda level: partial(_gzip_compress, level=level),
        _gzip_expand,
    ),
}
_BUILT_IN = {
    "auto": Kind.KEY,
    "none": Kind.RAW,
    "plain": Kind.RAW,  # The store keeps such a field in an ordinary array, with no records.
    "rle": Kind.KEY,
    "pixel": Kind.PIXEL_KEY,
}
_EXPANDERS = {int(library.kind): library.expand for library in _LIBRARIES.values()}


class Codec:
    """A checked codec string: a name, and for a library perhaps a level after a slash."""

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise TypeError(f"a codec is a string such as 'auto' or 'zstd/3', not {text!r}")
        self.label = text.strip().lower()
        name, slash, level = self.label.partition("/")
        self.is_auto = name == "auto"  # Each stream then chooses between rle and pixel.
        self._library = library = _LIBRARIES.get(name)
        if library is None and name not in _BUILT_IN:
            raise ValueError(
                f"unknown codec {text!r}: use one of {', '.join([*_BUILT_IN, *_LIBRARIES])}, "
                "with any level after a slash, as in 'zstd/3'"
            )
        if library is None:
            if slash:
                raise ValueError(f"codec {text!r}: {name} has no levels, so use {name!r}")
            self.kind = _BUILT_IN[name]
            return
        if slash and not (re.fullmatch(r"[-+]?[0-9]{1,9}", level) and int(level) in library.levels):
            raise ValueError(
                f"codec {text!r}: the level of {name} is a whole number "
                f"from {library.levels[0]} to {library.levels[-1]}"
            )
        self._level = int(level) if slash else library.default_level
        self.kind = library.kind

    def compressor(self) -> Compress | None:
        """A new compressor, for one thread at a time; None for the kernels' own codecs."""
        return None if self._library is None else self._library.compressor(self._level)


def expand(kind: int, payload: bytes, length: int) -> bytes:
    """Decompresses a library's record. The C decoder needs this only for gzip."""
    try:
        frame = _EXPANDERS[kind](payload, length)
    except (lz4.block.LZ4BlockError, zstandard.ZstdError, zlib.error) as error:
        raise FormatError(f"a stored {Kind(kind).name.lower()} record is damaged") from error
    if len(frame) != length:
        raise FormatError(f"a stored {Kind(kind).name.lower()} record has the wrong length")
    return frame
