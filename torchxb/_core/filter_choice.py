"""How `auto` chooses a filter for a field of 2-, 4- or 8-byte numbers. See Note [Filters].

Note [How auto chooses a filter]
A review encodes a few frames of one stream with each filter that is worth trying, and with none,
and takes the smallest. The first items are reviewed, and later ones ever more seldom. The clock is
the bytes stored, so a poor choice is reviewed sooner than a good one. Items that the filter could
not hold bring the next review forward.

A change of filter starts each stream afresh. It leaves the stored items as they are.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from torchxb_kernels.filters import FILTERS, Filter
from torchxb_kernels.format import Kind
from torchxb_kernels.interface import (
    Array,
    Block,
    Encoder,
    EncoderConfig,
    HostKernels,
    Layout,
    Refs,
    StoredKey,
)
from torchxb_kernels.page_table import PageTable
from torchxb_kernels.reference.records import read_filter, read_stack

_SAMPLE_FRAMES, _MOST_SAMPLE_BYTES = 8, 1 << 22
# The bytes stored between reviews, in raw items. A review takes as long as about a hundred adds.
_FIRST_INTERVAL, _INTERVAL_GROWTH, _LONGEST_INTERVAL = 8, 8, 4096
_FIRST_PATIENCE = 16  # frames that did not fit; it doubles whenever their review changes nothing
# Sizes are multiplied by these, since undoing a filter takes time, and a change of filter memory.
_FOR_NO_FILTER, _FOR_NO_CHANGE = 0.85, 0.92
_ENDLESS = 1 << 30  # the page size of a trial, which must not count padding


def new_encoder(kernels: HostKernels, config: EncoderConfig) -> Encoder:
    """An encoder for a field, which chooses a filter if the codec is `auto` and one could help."""
    if config.is_auto and config.itemsize in (2, 4, 8):
        return _ChoosingEncoder(kernels, config)
    return kernels.new_encoder(config)


def filters_in_use(table: PageTable, refs: Refs) -> str | None:
    """The names of these items' filters, joined by "+"; or None if they have none."""
    names = set()
    for ref in refs.tolist():
        with suppress(ValueError):  # A damaged item raises when it is read, not when it is counted.
            if (stack := read_stack(table, ref)).filter_at:
                names.add(read_filter(table, stack).name)
    return "+".join(sorted(names, reverse=True)) or None


class _Growth:
    """Extends one encoder's filter. It must not refer to that encoder: C would hide the cycle."""

    def __init__(self, chosen: Filter | None, dtype: np.dtype[Any]) -> None:
        self.filter = chosen
        self.misfits = 0  # frames that no extension could hold, since the last review
        self._dtype = dtype

    def extend(self, frame: bytes) -> bytes | None:
        extended = self.filter and self.filter.extended(np.frombuffer(frame, self._dtype))
        if extended is None:
            self.misfits += 1
            return None
        self.filter = extended
        return extended.description

    def configure(self, config: EncoderConfig) -> EncoderConfig:
        return replace(config, filter=self.filter, extend_filter=self.extend)


class _ChoosingEncoder:
    """An `Encoder` that replaces the one inside it whenever a review finds a better filter."""

    def __init__(self, kernels: HostKernels, config: EncoderConfig) -> None:
        self._kernels, self._config = kernels, config
        self._growth, self._encoder = _Growth(None, np.dtype(np.uint8)), kernels.new_encoder(config)
        self._review_at = 0  # an offset in the pages; 0 until the first review
        self._interval, self._patience = _FIRST_INTERVAL, _FIRST_PATIENCE
        frame_bytes = config.item_bytes // config.layout.frames
        self._sample_size = max(1, min(_SAMPLE_FRAMES, _MOST_SAMPLE_BYTES // frame_bytes))
        self._sample: list[Array] = []  # the frames collected for a review that is due
        self._watched = 0  # the stream that they come from

    def encode(
        self, arrays: list[Array], streams: Refs, head: int, keys: Sequence[StoredKey] = ()
    ) -> Block:
        if len(streams) and self._is_review_due(head):
            is_first = not self._review_at
            if is_first and keys and self._is_small_enough(keys[0].filter):
                self._use(keys[0].filter, arrays[0].dtype)  # See Note [Resuming a stream].
            self._collect(arrays[-1], streams)
            if is_first or len(self._sample) >= self._sample_size:
                self._review(head)
        return self._encoder.encode(arrays, streams, head, keys)

    def describe(self, table: PageTable, members: int) -> Any:
        is_due = self._is_review_due(table.head.item())
        return None if is_due else self._encoder.describe(table, members)

    def forget_before(self, floor: int) -> None:
        self._encoder.forget_before(floor)

    def relocate(self, copies: Refs, head: int, end: int) -> None:
        self._encoder.relocate(copies, head, end)

    def _is_review_due(self, head: int) -> bool:
        return head >= self._review_at or self._growth.misfits >= self._patience

    def _collect(self, items: Array, streams: Refs) -> None:
        """Copies the newest frames of the watched stream, or of another if that has none here."""
        if self._watched not in streams:
            self._watched = int(streams[0])
        frames, axis = self._config.layout
        missing = self._sample_size - len(self._sample)
        for row in np.flatnonzero(streams == self._watched)[:missing]:
            self._sample.append(np.split(items[row], frames, axis)[-1].copy())

    def _review(self, head: int) -> None:
        # Without a dtype, np.stack would turn numbers of the other byte order around.
        frames, current = np.stack(self._sample, dtype=self._sample[0].dtype), self._growth.filter
        found = [one for kind in FILTERS.values() for one in kind.candidates(frames)]
        candidates = dict.fromkeys([current, None, *filter(self._is_small_enough, found)])
        best = min(candidates, key=lambda candidate: self._cost(candidate, frames))
        if self._growth.misfits >= self._patience:
            self._patience = 2 * self._patience if best == current else _FIRST_PATIENCE
            self._interval = min(self._interval, _FIRST_INTERVAL * self._patience)
        if best != current:
            self._use(best, frames.dtype)
        self._sample, self._growth.misfits = [], 0
        self._review_at = head + self._interval * self._config.item_bytes
        self._interval = min(self._interval * _INTERVAL_GROWTH, _LONGEST_INTERVAL)

    def _is_small_enough(self, candidate: Filter | None) -> bool:
        """A description is written with an item, and `Geometry.reach` has room for no more."""
        return candidate is None or len(candidate.description) <= self._config.item_bytes // 2

    def _cost(self, candidate: Filter | None, frames: Array) -> float:
        """The bytes of the frames, leaving out the description, which many items will share."""
        grown = candidate and (candidate.extended(frames) or candidate)
        trial = EncoderConfig(
            frames.shape[1:], frames.itemsize, 1, _ENDLESS, _ENDLESS, Kind.KEY, None, Layout(), True
        )
        encoder = self._kernels.new_encoder(replace(trial, filter=grown))
        block = encoder.encode([frames], np.zeros(len(frames), np.int64), _ENDLESS)
        size: float = len(block.data) - (len(grown.description) if grown else 0)
        size *= _FOR_NO_CHANGE if candidate == self._growth.filter else 1
        return size * (1 if candidate else _FOR_NO_FILTER)

    def _use(self, chosen: Filter | None, dtype: np.dtype[Any]) -> None:
        growth = _Growth(chosen, dtype)
        encoder = self._kernels.new_encoder(growth.configure(self._config))
        self.__dict__.update(_growth=growth, _encoder=encoder)  # Ctrl-C cannot come between them.
