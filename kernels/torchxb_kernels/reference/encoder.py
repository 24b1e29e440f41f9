"""Turns observations into a block of stacks and records. encoder.c gives the same bytes."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from torchxb_kernels.filters import parse
from torchxb_kernels.format import FILTERED, LINK, NARROW, STACK_HEADER
from torchxb_kernels.interface import Array, Block, EncoderConfig, Refs, StoredKey
from torchxb_kernels.page_table import PageTable
from torchxb_kernels.reference.frame_encoder import NO_LINK, FrameEncoder, History, Link, Output

# A link keeps the pages that it passes over alive, so a filter's description is written again after
# this many times its size, which costs 0.4%.
_DESCRIPTION_LIFE_SIZES = 256


@dataclass
class _Stream:
    history: History
    frames: list[bytes] = field(default_factory=list)  # the last observation
    links: list[Link] = field(default_factory=list)
    stack_at: int = 0
    is_filtered: bool = False  # whether that stack is
    stack_needs: int = 0  # an offset that it leads to besides `links`, as to its filter
    newest: bytes = b""  # the last frame written
    newest_link: Link = NO_LINK

    def oldest(self) -> int:
        needs = [link.needs for link in (*self.links, self.newest_link, self.history.key_link)]
        return min(filter(None, [self.stack_at, self.stack_needs, *needs]), default=0)

    def follow(self, copies: dict[int, Link]) -> None:
        """Points every offset at its copy, unless one has none."""
        links = self.history.key_link, self.newest_link, *self.links
        offsets = self.stack_at, *(link.at for link in links)
        if not all(at in copies for at in offsets):
            return
        stack, self.history.key_link, self.newest_link, *self.links = (copies[at] for at in offsets)
        self.stack_at, self.stack_needs = stack


class Encoder:
    def __init__(self, config: EncoderConfig) -> None:
        self._config = config
        self._streams: dict[int, _Stream] = {}
        self._histories: defaultdict[int, History] = defaultdict(History)
        self._committed_end = 0
        self._oldest = 0
        self._output = Output(config.page_bytes)
        self._frames = FrameEncoder(config, self._output)
        self._shifted = self._unrelated = 0
        self._filter = config.filter
        self._description = NO_LINK  # of the filter as it now is, unless it must be written again

    def encode(
        self, arrays: list[Array], streams: Refs, head: int, keys: Sequence[StoredKey] = ()
    ) -> Block:
        if head != self._committed_end:
            self.forget_before(math.inf)
        self._committed_end = 0  # stays so if this block is cut short
        for key in filter(self._config.can_resume, keys):
            self._resume(key)
        self._oldest, self._output.start, self._output.data = head, head, bytearray()
        self._shifted = self._unrelated = 0
        refs: list[list[int]] = [[] for _ in arrays]
        apart = self._config.streams if self._config.columns_apart else 0
        for item, stream in enumerate(streams.tolist()):
            for a, array in enumerate(arrays):
                refs[a].append(self._add(stream + a * apart, self._split(array[item])))
        self._committed_end = self._output.end
        return Block(bytes(self._output.data), refs, self._shifted, self._unrelated, self._oldest)

    def describe(self, table: PageTable, members: int) -> None:
        return None

    def forget_before(self, floor: float) -> None:
        self._streams = {n: s for n, s in self._streams.items() if s.oldest() >= floor}
        self._frames.forget_roots_before(floor)
        if self._description.at < floor:
            self._description = NO_LINK

    def relocate(self, copies: Refs, head: int, end: int) -> None:
        if head != self._committed_end:
            self.forget_before(math.inf)
        self._committed_end = 0  # stays so if this is cut short
        links = {0: NO_LINK} | {origin: Link(at, needs) for origin, at, needs in copies.tolist()}
        for stream in self._streams.values() if len(copies) else ():
            stream.follow(links)
        self._committed_end = end

    def _resume(self, key: StoredKey) -> None:
        history = self._histories[key.stream]
        history.key, history.key_link = np.frombuffer(key.frame, np.uint8), Link(key.at, key.needs)
        history.key_is_pixel, history.records = key.is_pixel, 1
        history.spent = history.standalone_bytes = key.standalone_bytes
        self._streams[key.stream] = _Stream(history)

    def _split(self, observation: Array) -> list[bytes]:
        frames, axis = self._config.layout
        pieces = observation.reshape(math.prod(observation.shape[:axis]), frames, -1)
        return [pieces[:, frame].tobytes() for frame in range(frames)]

    def _add(self, number: int, frames: list[bytes]) -> int:
        stream = self._streams.get(number)
        if stream is None or stream.oldest() + self._config.reach < self._output.end:
            stream = self._streams[number] = _Stream(self._histories[number])
            stream.history.key_link = NO_LINK
        if frames == stream.frames:
            return stream.stack_at
        has_shifted = len(frames) > 1 and frames[:-1] == stream.frames[1:]
        self._shifted += has_shifted
        self._unrelated += not has_shifted and stream.stack_at != 0
        has_filter = self._filter is not None
        stream.links = stream.links[1:] if has_shifted and stream.is_filtered == has_filter else []
        stream.frames, stream.is_filtered = frames, has_filter
        for frame in frames[len(stream.links) :]:
            if (link := self._link(stream, frame)) is None:
                stream.links = list(map(self._frames.write_unfiltered, frames))
                stream.is_filtered = False
                break
            stream.links.append(link)
        return self._write_stack(stream)

    def _write_stack(self, stream: _Stream) -> int:
        (frames, axis), links, stream.stack_needs = self._config.layout, stream.links, 0
        if self._filter and stream.is_filtered:
            description = self._filter.description
            life = min(_DESCRIPTION_LIFE_SIZES * len(description), self._config.reach // 2)
            if not self._description.at or self._description.at + life < self._output.end:
                self._description = self._frames.write_raw(description)
            links, stream.stack_needs = [*links, self._description], self._description.at
            axis |= FILTERED | NARROW * self._filter.IS_NARROW
        stream.stack_at = at = self._output.place(STACK_HEADER.size + LINK.size * len(links))
        self._output.data += STACK_HEADER.pack(frames, axis)
        self._output.data += b"".join(LINK.pack(link.at and at - link.at) for link in links)
        self._oldest = min(self._oldest, stream.oldest())
        return at

    def _link(self, stream: _Stream, frame: bytes) -> Link | None:
        """None if the filter cannot hold the frame."""
        if frame != stream.newest:
            if (stored := self._filtered(frame)) is None:
                return None
            if stored == bytes(len(stored)):
                return NO_LINK
            stream.newest, stream.newest_link = frame, self._frames.write(stream.history, stored)
        return stream.newest_link

    def _filtered(self, frame: bytes) -> bytes | None:
        if self._filter is None:
            return frame
        stored, itemsize = self._filter.apply(frame), self._config.itemsize
        if stored is None and (description := self._config.extend_filter(frame)):
            self._description = NO_LINK
            self._filter = parse(description, itemsize, len(frame) // itemsize)
            return self._filter.apply(frame)
        return stored
