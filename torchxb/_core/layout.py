"""Finds out how observations are stacked, by watching them change.

The encoder shares a frame only after comparing its bytes, so a wrong layout costs memory and never
correctness. Padding and still scenes can suggest a wrong one, so the search resumes whenever the
current layout stops fitting.

A column and its `next_` partner are usually one sequence: obs, next obs, the following obs. If the
partner is several steps ahead, as in n-step transitions, each column is a sequence of its own.
"""

import math
from itertools import chain, pairwise

import numpy as np

from torchxb_kernels.format import MAX_FRAMES
from torchxb_kernels.interface import Array, Layout, Refs

_MIN_FRAME_BYTES = 32  # below this a record's headers outweigh its frame
_MISSES_BEFORE_UNSTACKED = 8  # fewer are what the ends of short episodes look like
# A search takes as long as several adds, so on unstacked data it is made this seldom.
_MOST_ADDS_BETWEEN_SEARCHES = 512


class LayoutFinder:
    def __init__(self, shape: tuple[int, ...], itemsize: int) -> None:
        self.layout = Layout()
        self.columns_apart = False
        self.is_unsure = True  # whether `search` should see the next add
        self._candidates = possible_layouts(shape, itemsize)
        self._misses = 0  # adds in a row that the layout did not fit
        self._search_at = 0  # the number of misses at which to search again
        self._adds_apart = 0  # adds with `columns_apart` since the last search
        self._turn = 0  # Each search looks at another stream, since some may never change.
        self._earlier: dict[int, list[Array]] = {}  # by stream: a step to compare its next one with

    def observe(self, shifted: int, unrelated: int) -> None:
        """Decides from a `Block`'s counts whether the layout still fits."""
        # Equal counts are a miss too. A `next_` partner that is half a stack ahead fits a coarser
        # layout in one of each step's two comparisons, and fails it in the other.
        if unrelated > shifted or (unrelated == shifted > 0 and not self.columns_apart):
            self._misses += 1
        elif shifted:
            self._misses, self._search_at = 0, 2
        self.is_unsure = self._misses >= self._search_at
        # One-step pairs also fit `columns_apart`, at twice the memory, so that is checked again.
        if self.columns_apart:
            self._adds_apart += 1
            self.is_unsure |= self._adds_apart > _MOST_ADDS_BETWEEN_SEARCHES // 4

    def suggest(self, layout: Layout) -> None:
        """Takes a stored item's layout, if a search could have found it: a file may hold any."""
        if layout in self._candidates:
            self.layout = layout

    def forget_misses(self) -> None:
        """Searches at the next add, and as often as at the start."""
        self._misses, self._search_at, self.is_unsure = 0, 0, True

    def search(self, arrays: list[Array], streams: Refs) -> None:
        """Looks at one stream's next change, which may take until a later call to show."""
        awaited = (stream for stream in streams.tolist() if stream in self._earlier)
        stream = next(awaited, int(streams[self._turn % len(streams)]))
        steps = [self._earlier.pop(stream)] if stream in self._earlier else []
        items = np.flatnonzero(streams == stream)[:4]
        steps += [[_as_bytes(array[item]) for array in arrays] for item in items]
        joined = list(pairwise(chain(*steps)))
        layout, is_apart = self._fitting(joined), False
        if len(steps) < 2 and (layout is None or self._misses):
            self._earlier[stream] = [observation.copy() for observation in steps[0]]
            if layout is not None and not self.columns_apart:
                self.layout = layout  # This holds until the stream's next step can be compared.
            return
        self._earlier.clear()
        self._turn, self._adds_apart = self._turn + 1, 0
        self._search_at = self._misses + min(max(self._misses, 1), _MOST_ADDS_BETWEEN_SEARCHES)
        is_chained = any(np.array_equal(a[-1], b[0]) for a, b in pairwise(steps))
        if (layout is None or not is_chained) and all(len(step) == 2 for step in steps):
            apart = [pair for a, b in pairwise(steps) for pair in zip(a, b, strict=True)]
            if fitting_apart := self._fitting(apart):
                layout, is_apart = fitting_apart, True
            elif layout is None:
                is_apart = 8 * _changed(apart) < 7 * _changed(joined[1:])
        if layout is not None:
            self.layout, self.columns_apart = layout, is_apart
        elif self._misses >= _MISSES_BEFORE_UNSTACKED and _changed(joined):
            self.layout, self.columns_apart = Layout(), is_apart

    def _fitting(self, pairs: list[tuple[Array, Array]]) -> Layout | None:
        """The finest layout under which some pair's second is its first, moved on by a frame."""
        changes = [(a, b, int((a != b).argmax())) for a, b in pairs if not np.array_equal(a, b)]
        for layout in self._candidates:
            if any(_is_shifted(*change, layout) for change in changes):
                return layout
        return None


def _changed(pairs: list[tuple[Array, Array]]) -> int:
    """How many bytes differ within the pairs."""
    return sum(int(np.count_nonzero(a != b)) for a, b in pairs)


def possible_layouts(shape: tuple[int, ...], itemsize: int) -> list[Layout]:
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
    """Checks one `changed` byte first, which rejects most layouts without a full comparison."""
    run = math.prod(before.shape[layout.axis :]) // layout.frames
    is_newest = changed // run % layout.frames == layout.frames - 1
    moved_to = changed - run if is_newest else changed
    if after.item(moved_to) != before.item(moved_to + run):
        return False
    shape = (*before.shape[: layout.axis], layout.frames, -1)
    return np.array_equal(before.reshape(shape)[..., 1:, :], after.reshape(shape)[..., :-1, :])
