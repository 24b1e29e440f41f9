"""Finds which steps continue which, however a collector has laid its environments out.

The encoder shares an observation's frames with the one before it in its stream. A wrong stream only
costs memory, since frames are shared only after their bytes have been compared.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache

import numpy as np
from zlib_ng.zlib_ng import crc32

from torchxb._table.paths import Path
from torchxb._table.schema import Schema
from torchxb_kernels.interface import Array, Refs

_TRAJECTORY, _EPISODE, _DONE = ("collector", "traj_ids"), ("episode",), ("next", "done")
MOST_STREAMS = 1 << 16


class Streams:
    """Gives each unfinished trajectory one of at most `limit` stream numbers."""

    def __init__(self, limit: int, shape: Sequence[int]) -> None:
        """`shape` has the axes of the table's rows."""
        self.limit = limit
        # How many environments or steps lie side by side after the first axis.
        self.lanes = min(math.prod(shape[1:]), MOST_STREAMS)
        self.used = 0
        self._open: dict[Hashable, int] = {}  # by the key of the next step; the stalest is first
        self._free: list[int] = []

    def assign(self, schema: Schema, values: Mapping[Path, Array], rows: list[int]) -> Refs:
        """A stream for each step, from the best evidence that there is.

        That is a collector's trajectory ids; else a pair of fields, of which a step's first repeats
        the second of the step before; else episode numbers; else the row's lane.
        """
        count, pair = len(rows), _largest_pair(schema)
        keys: Sequence[Hashable] | None = _scalars(values.get(_TRAJECTORY), count)
        next_keys = keys
        if keys is None and pair and pair[0] in values and pair[1] in values:
            keys, next_keys = _fingerprints(values[pair[0]], values[pair[1]])
        if keys is None or next_keys is None:
            keys = next_keys = _scalars(values.get(_EPISODE), count) or [
                r % self.lanes for r in rows
            ]
        ends = _scalars(values.get(_DONE), count) or [False] * count
        streams = []
        for key, next_key, is_end in zip(keys, next_keys, ends, strict=True):
            stream = self._open.pop(key, None)
            if stream is None:
                stream = self._unused()
            # Two environments in the same state have one key, and the first of them keeps it.
            if is_end or self._open.setdefault(next_key, stream) != stream:
                self._free.append(stream)
            streams.append(stream)
        return np.array(streams, np.int64)

    def lanes_of(self, rows: Refs) -> Refs:
        return rows % self.lanes

    def _unused(self) -> int:
        if self._free:
            return self._free.pop()
        if self.used < self.limit:
            self.used += 1
            return self.used - 1
        return self._open.pop(next(iter(self._open))) if self._open else 0


@lru_cache(maxsize=16)
def _largest_pair(schema: Schema) -> tuple[Path, Path] | None:
    """The paths of the largest field that has a `next` partner, and of that partner."""
    pairs = [[schema.leaves[c] for c in group] for group in schema.groups if len(group) == 2]
    pairs = [pair for pair in pairs if not pair[0].is_small]  # Small ones may repeat by chance.
    pair = max(pairs, key=lambda p: math.prod(p[0].shape) * p[0].dtype.itemsize, default=None)
    return (pair[0].path, pair[1].path) if pair else None


def _scalars(array: Array | None, count: int) -> list[int] | None:
    """The values of a field, if it is there and has one for each step."""
    return None if array is None or array.size != count else array.ravel().tolist()


def _fingerprints(first: Array, second: Array) -> tuple[list[int], list[int]]:
    """A checksum of each step's two observations, read in the order that they lie in memory."""
    axes = 0, *sorted(range(1, first.ndim), key=lambda axis: -first.strides[axis])
    keys, next_keys = (
        [crc32(np.ascontiguousarray(item).view(np.uint8).data) for item in array.transpose(axes)]
        for array in (first, second)
    )
    return keys, next_keys
