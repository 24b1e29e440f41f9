"""Turns observations into a block of stacks and records. encoder.c gives the same bytes."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from torchxb_kernels.format import LINK, RECORD_HEADER, SLACK, STACK_HEADER, Kind
from torchxb_kernels.interface import Array, Block, EncoderConfig, Refs, Write
from torchxb_kernels.page_table import PageTable
from torchxb_kernels.reference import rle
from torchxb_kernels.reference.selector import Selector


class _Link(NamedTuple):
    """A stored frame, and the oldest offset that decoding it reads."""

    at: int
    needs: int


_ZEROS = _Link(0, 0)


@dataclass
class _Stream:
    selector: Selector
    frames: list[bytes] = field(default_factory=list)  # the last observation
    links: list[_Link] = field(default_factory=list)
    stack_at: int = 0
    copy_needs: int = 0  # the oldest offset that the stack leads to, if it is a compaction's copy
    newest: bytes = b""  # the last frame written
    newest_link: _Link = _ZEROS
    key: rle.Bytes | None = None
    key_at: int = 0
    spent: int = 0  # since the key, which counts too
    records: int = 0

    def oldest(self) -> int:
        needs = [link.needs for link in (*self.links, self.newest_link)]
        return min(filter(None, [self.stack_at, self.key_at, self.copy_needs, *needs]), default=0)

    def follow(self, copies: dict[int, _Link]) -> bool:
        """Points every offset at its copy, or returns False if one has none."""
        offsets = self.stack_at, self.key_at, self.newest_link.at, *(at for at, _ in self.links)
        if not all(at in copies for at in offsets):
            return False
        stack, key, self.newest_link, *self.links = (copies[at] for at in offsets)
        self.stack_at, self.key_at, self.copy_needs = stack.at, key.at, stack.needs
        return True


class Encoder:
    def __init__(self, config: EncoderConfig) -> None:
        self._config = config
        self._streams: dict[int, _Stream] = {}
        self._selectors: defaultdict[int, Selector] = defaultdict(Selector)
        self._committed_end = 0
        self._start = self._oldest = 0
        self._data = bytearray()
        self._shifted = self._unrelated = 0

    def encode(self, arrays: list[Array], streams: Refs, head: int) -> Block:
        if head != self._committed_end:
            self._streams.clear()
        self._committed_end = 0  # stays so if this block is cut short
        self._start, self._oldest, self._data = head, head, bytearray()
        self._shifted = self._unrelated = 0
        refs: list[list[int]] = [[] for _ in arrays]
        apart = self._config.streams if self._config.columns_apart else 0
        for item, stream in enumerate(streams.tolist()):
            for a, array in enumerate(arrays):
                refs[a].append(self._add(stream + a * apart, self._split(array[item])))
        self._committed_end = self._cursor
        return Block(bytes(self._data), refs, self._shifted, self._unrelated, self._oldest)

    def append(self, table: PageTable, write: Write) -> None:
        return None

    def forget_before(self, floor: int) -> None:
        self._streams = {n: s for n, s in self._streams.items() if s.oldest() >= floor}

    def relocate(self, copies: Refs, head: int) -> None:
        self._committed_end = 0  # stays so if this is cut short
        links = {0: _ZEROS} | {origin: _Link(at, needs) for origin, at, needs in copies.tolist()}
        self._streams = {n: s for n, s in self._streams.items() if s.follow(links)}
        self._committed_end = head

    @property
    def _cursor(self) -> int:
        return self._start + len(self._data)

    def _split(self, observation: Array) -> list[bytes]:
        frames, axis = self._config.layout
        pieces = observation.reshape(math.prod(observation.shape[:axis]), frames, -1)
        return [pieces[:, frame].tobytes() for frame in range(frames)]

    def _add(self, number: int, frames: list[bytes]) -> int:
        stream = self._streams.get(number)
        if stream is None or stream.oldest() + self._config.reach < self._cursor:
            stream = self._streams[number] = _Stream(self._selectors[number])
        if frames == stream.frames:
            return stream.stack_at
        if len(frames) > 1 and frames[:-1] == stream.frames[1:]:
            self._shifted += 1
            stream.links = [*stream.links[1:], self._link(stream, frames[-1])]
        else:
            self._unrelated += stream.stack_at != 0
            stream.links = [self._link(stream, frame) for frame in frames]
        stream.frames, stream.copy_needs = frames, 0
        stream.stack_at = at = self._place(STACK_HEADER.size + LINK.size * len(frames))
        self._data += STACK_HEADER.pack(*self._config.layout)
        self._data += b"".join(LINK.pack(link.at and at - link.at) for link in stream.links)
        self._oldest = min(self._oldest, stream.oldest())
        return at

    def _link(self, stream: _Stream, frame: bytes) -> _Link:
        if frame == bytes(len(frame)):
            return _ZEROS
        if frame != stream.newest:
            stream.newest, stream.newest_link = frame, self._write_frame(stream, frame)
        return stream.newest_link

    def _write_frame(self, stream: _Stream, frame: bytes) -> _Link:
        selector, is_auto = stream.selector, self._config.rivals_rle
        is_rle = not selector.uses_library if is_auto else self._config.kind == Kind.KEY
        trial = b""
        if is_auto and selector.trial_weight:
            _, trial = self._pack_library(frame) if is_rle else _pack_rle(stream, frame)
        kind, packed = _pack_rle(stream, frame) if is_rle else self._pack_library(frame)
        link = self._write_record(kind, packed, stream.key_at)
        if is_rle and kind != Kind.DELTA:
            stream.key_at = link.at
        if is_auto:
            selector.count_frame(len(packed), len(trial))
            # A key is no use to a library, and one that was only measured is not in the pages.
            if selector.frames == 0 and (not is_rle or selector.uses_library):
                stream.key, stream.key_at = None, 0
        return link

    def _pack_library(self, frame: bytes) -> tuple[Kind, bytes]:
        packed = self._config.compress(frame) if self._config.compress else frame
        return _or_raw(self._config.kind, packed, frame)

    def _write_record(self, kind: Kind, packed: bytes, key_at: int) -> _Link:
        if kind != Kind.DELTA:
            at = self._place(RECORD_HEADER.size + len(packed))
            self._data += RECORD_HEADER.pack(kind, len(packed)) + packed
            return _Link(at, at)
        at = self._place(RECORD_HEADER.size + LINK.size + len(packed))
        self._data += RECORD_HEADER.pack(kind, LINK.size + len(packed))
        self._data += LINK.pack(at - key_at) + packed
        return _Link(at, key_at)

    def _place(self, size: int) -> int:
        """Where `size` bytes go: on the next page if this one has no room for them."""
        left = self._config.page_bytes - self._cursor % self._config.page_bytes
        if size + SLACK > left:
            self._data += bytes(left)
        return self._cursor


def _pack_rle(stream: _Stream, frame: bytes) -> tuple[Kind, bytes]:
    values = np.frombuffer(frame, np.uint8)
    if stream.key is not None:
        delta = rle.encode(values, stream.key)
        # A delta above the mean since the key would raise that mean: time for a new key.
        if len(delta) <= min(stream.spent // stream.records, len(frame) - LINK.size - 1):
            stream.spent += len(delta)
            stream.records += 1
            return Kind.DELTA, delta
    kind, packed = _or_raw(Kind.KEY, rle.encode(values, None), frame)
    stream.key, stream.spent, stream.records = values, len(packed), 1
    return kind, packed


def _or_raw(kind: Kind, packed: bytes, frame: bytes) -> tuple[Kind, bytes]:
    return (kind, packed) if len(packed) < len(frame) else (Kind.RAW, frame)
