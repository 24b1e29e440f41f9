"""Turns observations into a block of stacks and records. encoder.c gives the same bytes."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from torchxb_kernels.format import LINK, STACK_HEADER
from torchxb_kernels.interface import Array, Block, EncoderConfig, Refs, StoredKey
from torchxb_kernels.page_table import PageTable
from torchxb_kernels.reference.frame_encoder import NO_LINK, FrameEncoder, History, Link, Output


@dataclass
class _Stream:
    history: History
    frames: list[bytes] = field(default_factory=list)  # the last observation
    links: list[Link] = field(default_factory=list)
    stack_at: int = 0
    copy_needs: int = 0  # the oldest offset that the stack leads to, if it is a compaction's copy
    newest: bytes = b""  # the last frame written
    newest_link: Link = NO_LINK

    def oldest(self) -> int:
        needs = [link.needs for link in (*self.links, self.newest_link, self.history.key_link)]
        return min(filter(None, [self.stack_at, self.copy_needs, *needs]), default=0)

    def follow(self, copies: dict[int, Link]) -> None:
        """Points every offset at its copy, unless one has none."""
        links = self.history.key_link, self.newest_link, *self.links
        offsets = self.stack_at, *(link.at for link in links)
        if not all(at in copies for at in offsets):
            return
        stack, self.history.key_link, self.newest_link, *self.links = (copies[at] for at in offsets)
        self.stack_at, self.copy_needs = stack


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

    def encode(
        self, arrays: list[Array], streams: Refs, head: int, keys: Sequence[StoredKey] = ()
    ) -> Block:
        if head != self._committed_end:
            self._streams.clear()
            self._frames.forget_roots_before(math.inf)
        self._committed_end = 0  # stays so if this block is cut short
        for key in keys:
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

    def forget_before(self, floor: int) -> None:
        self._streams = {n: s for n, s in self._streams.items() if s.oldest() >= floor}
        self._frames.forget_roots_before(floor)

    def relocate(self, copies: Refs, head: int, end: int) -> None:
        if head != self._committed_end:
            self._streams.clear()
            self._frames.forget_roots_before(math.inf)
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
        if len(frames) > 1 and frames[:-1] == stream.frames[1:]:
            self._shifted += 1
            stream.links = [*stream.links[1:], self._link(stream, frames[-1])]
        else:
            self._unrelated += stream.stack_at != 0
            stream.links = [self._link(stream, frame) for frame in frames]
        stream.frames, stream.copy_needs = frames, 0
        stream.stack_at = at = self._output.place(STACK_HEADER.size + LINK.size * len(frames))
        self._output.data += STACK_HEADER.pack(*self._config.layout)
        self._output.data += b"".join(LINK.pack(link.at and at - link.at) for link in stream.links)
        self._oldest = min(self._oldest, stream.oldest())
        return at

    def _link(self, stream: _Stream, frame: bytes) -> Link:
        if frame == bytes(len(frame)):
            return NO_LINK
        if frame != stream.newest:
            stream.newest, stream.newest_link = frame, self._frames.write(stream.history, frame)
        return stream.newest_link
