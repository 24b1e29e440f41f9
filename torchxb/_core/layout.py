"""Finds out how observations are stacked, by watching them change.

The encoder shares a frame only after comparing its bytes, so a wrong layout costs memory and never
correctness. Padding and still scenes can suggest a wrong one, so the search resumes whenever the
current layout stops fitting.
"""

import math
from itertools import pairwise

import numpy as np

from torchxb_kernels.format import MAX_FRAMES
from torchxb_kernels.interface import Array, Block, Layout, Refs

_MIN_FRAME_BYTES = 32  # below this a record's headers outweigh its frame
_MISSES_BEFORE_UNSTACKED = 8  # fewer are what the ends of short episodes look like
# A search takes as long as several adds, so on unstacked data it is made this seldom.
_MOST_ADDS_BETWEEN_SEARCHES = 512


class LayoutFinder:
    def __init__(self, shape: tuple[int, ...], itemsize: int) -> None:
        self.layout = Layout()
        self._candidates = _candidates(shape, itemsize)
        self._misses = 0  # adds in a row that the layout did not fit
        self._search_at = 0
        self._turn = 0  # streams take turns, since some may be frozen
        self._earlier: dict[int, Array] = {}

    @property
    def is_unsure(self) -> bool:
        return self._misses >= self._search_at

    def observe(self, block: Block) -> None:
        if block.unrelated > block.shifted:
            self._misses += 1
        elif block.shifted:
            self._misses, self._search_at = 0, 2

    def search(self, arrays: list[Array], streams: Refs) -> None:
        """Looks at one stream's next change, which may take until a later call to show."""
        awaited = (stream for stream in streams.tolist() if stream in self._earlier)
        stream = next(awaited, int(streams[self._turn % len(streams)]))
        seen = [self._earlier.pop(stream)] if stream in self._earlier else []
        seen += [array[item] for item in np.flatnonzero(streams == stream)[:4] for array in arrays]
        if len(seen) < 2:
            self._earlier[stream] = seen[0].copy()
            return
        self._earlier.clear()
        self._turn += 1
        self._search_at = self._misses + min(max(self._misses, 1), _MOST_ADDS_BETWEEN_SEARCHES)
        pairs = pairwise(map(_as_bytes, seen))
        changes = [(a, b, int((a != b).argmax())) for a, b in pairs if not np.array_equal(a, b)]
        for layout in self._candidates:
            if any(_is_shifted(*change, layout) for change in changes):
                self.layout = layout
                return
        if changes and self._misses >= _MISSES_BEFORE_UNSTACKED:
            self.layout = Layout()


def _candidates(shape: tuple[int, ...], itemsize: int) -> list[Layout]:
    """Every even split of the first or the last axis, the finest first."""
    axes = [axis for axis, extent in enumerate(shape) if extent > 1]
    most = min(MAX_FRAMES, int(np.prod(shape)) * itemsize // _MIN_FRAME_BYTES)
    return [
        Layout(frames, axis)
        for frames in range(most, 1, -1)
        for axis in sorted({*axes[:1], *axes[-1:]})
        if shape[axis] % frames == 0
    ]


def _as_bytes(observation: Array) -> Array:
    """The same axes, with the last one in bytes, so that NaNs compare equal."""
    return np.ascontiguousarray(observation).view(np.uint8)


def _is_shifted(before: Array, after: Array, changed: int, layout: Layout) -> bool:
    """One byte that `changed` rules most layouts out, far sooner than all of them would."""
    run = math.prod(before.shape[layout.axis :]) // layout.frames
    is_newest = changed // run % layout.frames == layout.frames - 1
    moved_to = changed - run if is_newest else changed
    if after.item(moved_to) != before.item(moved_to + run):
        return False
    shape = (*before.shape[: layout.axis], layout.frames, -1)
    return np.array_equal(before.reshape(shape)[..., 1:, :], after.reshape(shape)[..., :-1, :])
