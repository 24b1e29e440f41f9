"""A value table: for float images that were made from 8-bit ones, for labels and for boards.

Each number is stored as one byte, its slot in a table of 256 values for its channel. The channels
take turns in the frame, `span` numbers each. A slot that is still free repeats slot 0.

Note [Slots follow the values]
Any order of the slots is exact. But the pixel codec stores differences between neighbours, so with
slots in the order of first sight a picture takes up to twice the memory. A new value therefore goes
as many slots from its nearest known one as it is steps away, where a step is the usual gap between
values. If the floats were made from bytes, that finds those bytes again, plus a constant.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchxb_kernels.filters.base import Filter
from torchxb_kernels.float_errors import call_with
from torchxb_kernels.image import find_image

SLOTS = 256
_MOST_LABELS = 32  # With so few values, the pixel codec's palettes take a third less than rle.
_PROBED_NUMBERS = 4096  # So many usually show that there are too many values, without a long sort.


class Table(Filter):
    NUMBER = 1
    IS_NARROW = True
    LEAST_SPAN = 1
    VALUES_A_CHANNEL = SLOTS

    @property
    def name(self) -> str:
        return "table"

    @classmethod
    def candidates(cls, frames: NDArray[Any]) -> list[Filter]:
        """One table for all channels, after one for each if they have few values in common."""
        forms, image = [cls(frames.itemsize, 1, 1)], find_image(frames.shape[1:], 1)
        if image and image.channels > 1:
            span = 1 if image.interleaved else image.height * image.width
            forms.insert(0, cls(frames.itemsize, image.channels, span))
        tables = [table for form in forms if (table := form.extended(frames))]
        if len(tables) == 2 and tables[1].value_count < 0.9 * tables[0].value_count:
            del tables[0]
        return [*tables]

    @property
    def prefers_pixel(self) -> bool:
        return self.value_count <= _MOST_LABELS

    @property
    def value_count(self) -> int:
        return self.channels + int(np.count_nonzero(self._rows != self._rows[:, :1]))

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape

    def apply(self, frame: bytes) -> bytes | None:
        numbers = np.frombuffer(frame, self.bits).reshape(-1, self.channels, self.span)
        stored = np.empty(numbers.shape, np.uint8)
        for channel, row in enumerate(self._rows):
            known, slots = np.unique(row, return_index=True)
            stored[:, channel] = slots[np.searchsorted(known[:-1], numbers[:, channel])]
        return stored.tobytes() if np.array_equal(self.undo(stored), numbers.ravel()) else None

    def undo(self, stored: NDArray[np.uint8]) -> NDArray[Any]:
        slots = stored.reshape(-1, self.channels, self.span)
        return self._rows[np.arange(self.channels)[:, None], slots].ravel()

    def undo_on_device(self, stored: Tensor, values: Tensor, owners: Tensor) -> Tensor:
        channels = torch.arange(self.channels, dtype=torch.int32, device=stored.device)
        starts = (owners[:, None] * self.channels + channels) * SLOTS
        slots = torch.unflatten(stored, 2, (-1, self.channels, self.span))
        entries = slots + starts[:, None, None, :, None]
        return values.flatten().index_select(0, entries.flatten()).view(stored.shape)

    def extended(self, frame: NDArray[Any]) -> "Table | None":
        numbers = np.ascontiguousarray(frame).view(self.bits).reshape(-1, self.channels, self.span)
        rows = []
        for channel in range(self.channels):
            found = _distinct(numbers[:, channel].ravel())
            if found is None:
                return None
            row = self._rows[channel] if self.values else np.full(SLOTS, found[0])
            if (filled := _with_values(row, found, frame.dtype)) is None:
                return None
            rows.append(filled.tobytes())
        return replace(self, values=b"".join(rows))

    @property
    def _rows(self) -> NDArray[Any]:
        return np.frombuffer(self.values, self.bits).reshape(self.channels, SLOTS)


def _distinct(numbers: NDArray[Any]) -> NDArray[Any] | None:
    """The distinct numbers, or None if a table has no room for so many."""
    for part in numbers[:: len(numbers) // _PROBED_NUMBERS + 1], numbers:
        part = np.sort(part)  # This is several times as quick as np.unique's hashing.
        found: NDArray[Any] = part[np.append(True, part[1:] != part[:-1])]
        if len(found) > SLOTS:
            return None
    return found


def _with_values(
    row: NDArray[Any], found: NDArray[Any], dtype: np.dtype[Any]
) -> NDArray[Any] | None:
    """One channel's table with a slot for each of `found`. See Note [Slots follow the values]."""
    slot_of = {value: slot for slot, value in reversed([*enumerate(row.tolist())])}
    new = [value for value in found.tolist() if value not in slot_of]
    if not new:
        return row
    is_free = (row == row[0]) & (np.arange(SLOTS) > 0)
    if len(new) > np.count_nonzero(is_free):
        return None
    row, values = row.copy(), np.array([*slot_of, *new], row.dtype)
    places = call_with(
        {"all": "ignore"}, _places_on_grid, values.view(dtype) if dtype.kind in "fiu" else values
    )
    known_places, new_places = np.split(places, [len(slot_of)])
    nearest = np.abs(new_places[:, None] - known_places).argmin(axis=1)
    wanted = np.array([*slot_of.values()])[nearest] + new_places - known_places[nearest]
    for value, slot in zip(new, (wanted % SLOTS).tolist(), strict=True):
        if not is_free[slot]:
            free = np.flatnonzero(is_free)
            slot = free[np.abs((free - slot).astype(np.int8).astype(np.int64)).argmin()]
        row[slot], is_free[slot] = value, False
    return row


def _places_on_grid(values: NDArray[Any]) -> NDArray[np.int64]:
    """How many steps each value is above the least, or its rank if 256 steps do not span them."""
    numbers = values.astype(np.float64)
    order = np.argsort(numbers, kind="stable")
    gaps = np.nan_to_num(np.diff(numbers[order]), nan=0, posinf=0)
    steps = np.ones(len(gaps))
    if len(positive := np.sort(gaps[gaps > 0])):
        # A stray value, such as padding, makes gaps that are too small. The mean of the gaps
        # near this one evens out the rounding of float16.
        small = positive[len(positive) // 10]
        step = positive[np.abs(positive - small) <= small / 2].mean()
        on_grid = np.maximum(np.rint(gaps / step), 1)
        steps = on_grid if on_grid.sum() < SLOTS else steps
    places = np.zeros(len(values), np.int64)
    places[order[1:]] = steps.cumsum()
    return places
