"""Writes each new frame as a record. frame-encoder.c gives the same bytes.

Note [Deltas, keys and roots]
A frame is a delta against its stream's key for as long as that lowers the mean size since the key.
Otherwise it becomes the new key. A key is itself a delta, against the nearest of a few roots that
all streams and episodes share. A key that no root is near to becomes a root. A link keeps
the pages that it passes over alive, so a root that is still in use is written again and again.

Note [How auto chooses]
Each stream starts with the field's preferred codec, and now and then encodes one frame with both.
It switches if the other is smaller by an eighth. Where `rle` is preferred it is also the faster,
so it stays, with no comparison, while it makes frames small.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from torchxb_kernels.format import DIGEST, KINDS, LINK, RECORD_HEADER, SLACK, Kind
from torchxb_kernels.interface import EncoderConfig
from torchxb_kernels.reference import pixel, rle
from torchxb_kernels.reference.digest import digest
from torchxb_kernels.reference.rle import Bytes

# Keys against a root are small but take time, so each counts as this many bytes more. On Atari that
# makes them about half as frequent, for 2% more memory.
_KEY_COST = 128
_PATIENCE = 8  # After this many frames in a row find no base, only one in this many looks for one.
_FIRST_COMPARISON, _COMPARISON_PERIOD = 8, 128  # in frames of a stream
_MAX_ROOTS, _ROOT_MEMORY = 8, 1 << 20  # Large frames have fewer roots, down to one.
# A root is written again after this many bytes, or times its size, which costs at most 3%.
_ROOT_LIFE_BYTES, _ROOT_LIFE_SIZES = 1 << 18, 32


class Link(NamedTuple):
    """A stored frame, and the oldest offset that decoding it reads."""

    at: int
    needs: int


NO_LINK = Link(0, 0)


class Output:
    """The bytes that will be appended to the pages at offset `start`."""

    def __init__(self, page_bytes: int) -> None:
        self._page_bytes = page_bytes
        self.start, self.data = 0, bytearray()

    @property
    def end(self) -> int:
        return self.start + len(self.data)

    def place(self, size: int) -> int:
        """Where `size` bytes go: on the next page if this one has no room for them."""
        left = self._page_bytes - self.end % self._page_bytes
        if size + SLACK > left:
            self.data += bytes(left)
        return self.end


@dataclass
class History:
    """What one stream's next frame is encoded with."""

    key: Bytes | None = None
    key_link: Link = NO_LINK  # NO_LINK if the key is not to be used
    key_is_pixel: bool = False
    has_switched: bool = False  # whether `auto` has left the field's preferred codec
    standalone_bytes: int = 0  # about the size that the key would have with no base
    spent: int = 0  # the bytes of the key and of its deltas so far
    records: int = 0  # how many those are
    misses: int = 0  # how many frames in a row were near to no key and no root
    frames: int = 0  # in all
    window_spent: int = 0  # the bytes written since `auto` last compared codecs
    window_frames: int = 0

    @property
    def looks_for_base(self) -> bool:
        return self.misses < _PATIENCE or self.misses % _PATIENCE == 0


@dataclass
class _Root:
    frame: Bytes
    payload: bytes
    is_pixel: bool
    last_used: int
    at: int = 0  # of the latest copy, or 0 if none may be linked to


class FrameEncoder:
    def __init__(self, config: EncoderConfig, output: Output) -> None:
        self._config, self._output = config, output
        shape, itemsize = config.stored_form
        self._length = math.prod(shape) * itemsize
        self._image, self._kind = config.image, config.preferred_kind
        self._roots: list[_Root] = []
        self._clock = 0

    def write(self, history: History, data: bytes) -> Link:
        config, frame = self._config, np.frombuffer(data, np.uint8)
        if self._kind not in (Kind.KEY, Kind.PIXEL_KEY):
            packed = config.compress(data) if config.compress else data
            is_smaller = len(packed) < len(data)
            return self._write(self._kind, packed) if is_smaller else self._write(Kind.RAW, data)
        if config.compares_codecs and history.frames % _COMPARISON_PERIOD == _FIRST_COMPARISON:
            self._compare_codecs(history, frame)
        link, size = self._write_against_key(history, frame) or self._write_key(history, frame)
        history.frames += 1
        history.window_spent += size
        history.window_frames += 1
        return link

    def write_raw(self, data: bytes) -> Link:
        return self._write(Kind.RAW, data)

    def write_unfiltered(self, data: bytes) -> Link:
        """Writes a frame that the filter cannot hold, as a key that nothing is encoded against."""
        key = rle.encode(np.frombuffer(data, np.uint8), None)
        return self._write(Kind.KEY, key) if len(key) < len(data) else self.write_raw(data)

    def forget_roots_before(self, floor: float) -> None:
        """The roots that lie before `floor` will be written again before their next use."""
        for root in self._roots:
            if root.at < floor:
                root.at = 0

    def _uses_pixel(self, history: History) -> bool:
        return (self._kind == Kind.PIXEL_KEY) != history.has_switched

    def _compare_codecs(self, history: History, frame: Bytes) -> None:
        """See Note [How auto chooses]."""
        prefers_rle, is_pixel = self._kind == Kind.KEY, self._uses_pixel(history)
        is_sparse = history.window_spent <= history.window_frames * (self._length // 4)
        history.window_spent = history.window_frames = 0
        if prefers_rle and not is_pixel and is_sparse:
            return
        bases = [None, history.key] if history.key_link.at else [None]
        used, other = (
            min(len(self._encode(codec, frame, base)) or self._length for base in bases)
            for codec in (is_pixel, not is_pixel)
        )
        if 8 * other < 7 * used or (prefers_rle and is_pixel and other <= self._length // 8):
            history.has_switched = not history.has_switched
            history.key_link = NO_LINK

    def _write_against_key(self, history: History, frame: Bytes) -> tuple[Link, int] | None:
        key = history.key_link
        # A key is given up before it is out of reach, which would restart the stream's whole stack.
        if not key.at or key.needs + self._config.reach // 4 * 3 < self._output.end:
            return None
        delta = self._encode(history.key_is_pixel, frame, history.key)
        worthwhile = _largest_delta(history.standalone_bytes)
        if not 0 < len(delta) <= min(history.spent // history.records, worthwhile):
            return None
        history.spent += len(delta)
        history.records += 1
        history.misses = 0
        return self._write_delta(history.key_is_pixel, delta, key), len(delta)

    def _write_key(self, history: History, frame: Bytes) -> tuple[Link, int]:
        uses_roots = history.looks_for_base
        history.key_is_pixel = self._uses_pixel(history)
        written = self._write_against_root(history, frame) if uses_roots else None
        history.misses = 0 if written else history.misses + 1
        link, size = written or self._write_alone(history, frame, uses_roots)
        history.key, history.key_link = frame, link if history.looks_for_base else NO_LINK
        history.spent, history.records = size + (_KEY_COST if written else 0), 1
        return link, size

    def _write_against_root(self, history: History, frame: Bytes) -> tuple[Link, int] | None:
        root = self._nearest_root(history.key_is_pixel, frame)
        if root is None:
            return None
        life = max(_ROOT_LIFE_BYTES, _ROOT_LIFE_SIZES * len(root.payload))
        if not root.at or root.at + min(life, self._config.reach // 2) < self._output.end:
            self._write_root(root)
        delta = self._encode(root.is_pixel, frame, root.frame)
        if not 0 < len(delta) <= _largest_delta(len(root.payload)):
            return None
        root.last_used = self._clock = self._clock + 1
        history.standalone_bytes = len(root.payload)
        return self._write_delta(root.is_pixel, delta, Link(root.at, root.at)), len(delta)

    def _nearest_root(self, is_pixel: bool, frame: Bytes) -> _Root | None:
        """The root that differs from the frame in the fewest bytes.

        None unless those are well under the bytes that a key with no base would have to store.
        """
        step = self._image.row_bytes if is_pixel and self._image else 1
        marked = _count_differing(frame[step:], frame[:-step])
        bound, nearest = marked * 7 // 10, None
        for root in self._roots:
            if root.is_pixel == is_pixel and (count := _count_differing(frame, root.frame)) < bound:
                bound, nearest = count, root
        return nearest

    def _write_alone(self, history: History, frame: Bytes, may_be_root: bool) -> tuple[Link, int]:
        key = self._encode(history.key_is_pixel, frame, None)
        size = history.standalone_bytes = len(key) or self._length
        if not key:
            history.key_is_pixel = False  # Only an rle delta may have a raw base.
            return self._write(Kind.RAW, frame.tobytes()), size
        # A root must have room for its digest, and be small enough to write again and again.
        if may_be_root and size + DIGEST.size < self._length and size <= self._config.reach // 8:
            return self._add_root(history.key_is_pixel, frame, key), size
        return self._write(Kind.PIXEL_KEY if history.key_is_pixel else Kind.KEY, key), size

    def _add_root(self, is_pixel: bool, frame: Bytes, key: bytes) -> Link:
        self._clock += 1
        root, roots = _Root(frame, key, is_pixel, self._clock), self._roots
        if len(roots) < max(1, min(_MAX_ROOTS, _ROOT_MEMORY // self._length)):
            roots.append(root)
        else:
            roots[min(range(len(roots)), key=lambda slot: roots[slot].last_used)] = root
        return self._write_root(root)

    def _encode(self, is_pixel: bool, frame: Bytes, base: Bytes | None) -> bytes:
        """The payload, or no bytes if its record would be no smaller than a raw one."""
        image = self._image if is_pixel else None
        payload = pixel.encode(frame, base, image) if image else rle.encode(frame, base)
        return payload if len(payload) + (0 if base is None else LINK.size) < self._length else b""

    def _write_root(self, root: _Root) -> Link:
        link = self._write(Kind.PIXEL_ROOT if root.is_pixel else Kind.ROOT, root.payload)
        root.at = link.at
        return link

    def _write_delta(self, is_pixel: bool, payload: bytes, base: Link) -> Link:
        return self._write(Kind.PIXEL_DELTA if is_pixel else Kind.DELTA, payload, base)

    def _write(self, kind: Kind, payload: bytes, base: Link = NO_LINK) -> Link:
        if KINDS[kind].is_root:
            payload = DIGEST.pack(digest(payload)) + payload
        at = self._output.place(RECORD_HEADER.size + LINK.size * bool(base.at) + len(payload))
        if base.at:
            payload = LINK.pack(at - base.at) + payload
        self._output.data += RECORD_HEADER.pack(kind, len(payload)) + payload
        return Link(at, base.needs or at)


def _largest_delta(key_bytes: int) -> int:
    """A delta adds the time to decode its base, so it must save a quarter of a key."""
    return key_bytes * 3 // 4


def _count_differing(first: Bytes, second: Bytes) -> int:
    """Counts in whole blocks of 64 bytes only, as the vector code does."""
    end = len(first) // 64 * 64
    return int(np.count_nonzero(first[:end] != second[:end]))
