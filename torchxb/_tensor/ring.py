"""A ring of items on a table: the state of a TensorBuffer, and of each shard of a ShardedBuffer."""

import os
import threading
from typing import Any, Self

import numpy as np
import torch

from torchxb._core.values import whole_number
from torchxb._io import archive, snapshot
from torchxb._io.archive import FilePath, refusing_damage
from torchxb._tensor.randomness import RandomSource
from torchxb._tensor.schema import Schema
from torchxb._tensor.table import MOST_ITEMS, Table
from torchxb_kernels.interface import Refs

KIND = "TensorBuffer"  # what a file of a ring says that it holds


class Ring:
    """Adds a write cursor to a table, and the generator that samples are drawn with.

    An item's id is its insertion number, from 0. Item `i` is in row `i % capacity`, and belongs to
    stream `i % streams`. Callers hold `lock` around each call.
    """

    def __init__(self, table: Table, seed: int | None) -> None:
        self.table = table
        self.inserted = 0
        self.random = RandomSource(seed)
        self._stream_numbers = np.arange(table.streams, dtype=np.int64)

    @property
    def lock(self) -> threading.RLock:
        return self.table.store.lock

    def __len__(self) -> int:
        return min(self.inserted, self.table.capacity)

    @property
    def ids(self) -> range:
        """The ids of the stored items, oldest first."""
        return range(self.inserted - len(self), self.inserted)

    def require_items(self) -> int:
        """Returns the number of stored items, and raises if there is none."""
        if not self.inserted:
            raise ValueError("the buffer is empty: add() or extend() first")
        return min(self.inserted, self.table.capacity)

    def add(self, item: Any) -> None:
        table, at = self.table, self.inserted
        schema, stream = table.schema or Schema.infer(item, False), at % table.streams
        values, streams = schema.flatten(item, False), self._stream_numbers[stream : stream + 1]
        row = at % table.capacity
        table.write(schema, values, row, streams, row < at, [(self, "inserted", at + 1)])

    def extend(self, batch: Any) -> None:
        table, first, capacity = self.table, self.inserted, self.table.capacity
        schema = table.schema or Schema.infer(batch, True)
        values = schema.flatten(batch, True)
        end = first + len(values[0])
        if end - first > capacity:  # The earlier items would be overwritten at once.
            first, values = end - capacity, [value[-capacity:] for value in values]
        rows = wrapped_range(first, end, capacity)
        turns = wrapped_range(first, end, table.streams)
        streams = self._stream_numbers[turns] if isinstance(turns, slice) else turns
        table.write(schema, values, rows, streams, end > capacity, [(self, "inserted", end)])

    def receive(self, schema: Schema, values: list[Any], count: int) -> None:
        """Appends `count` items, at most the capacity, that another process has encoded."""
        end, capacity = self.inserted + count, self.table.capacity
        rows = np.arange(self.inserted, end, dtype=np.int64) % capacity
        self.table.receive(schema, values, rows, end > capacity, [(self, "inserted", end)])

    def get(self, ids: Refs) -> Any:
        """The items with these ids, which the caller knows to be stored."""
        return self.table.read(np.asarray(ids % self.table.capacity))

    def randint(self, bound: int, count: int) -> Refs:
        """`count` uniform draws from `range(bound)`."""
        return self.table.store.draw(self.random.generator(), bound, count)

    def state(self, for_file: bool) -> dict[str, Any]:
        own = {"kind": KIND, "inserted": self.inserted, "random": self.random.state}
        return self.table.state(for_file, min(self.ids.stop, self.table.capacity)) | own

    @classmethod
    def from_state(cls, state: dict[str, Any], device: torch.device | str) -> Self:
        """Takes over the arrays of `state`. Raises FormatError if it is damaged."""
        ring = cls(Table.from_state(state, torch.device(device)), 0)
        with refusing_damage():
            ring.random = RandomSource.from_state(state["random"])
            ring.inserted = whole_number("inserted", state["inserted"], 0, MOST_ITEMS)
            if ring.inserted and ring.table.schema is None:
                raise ValueError("it has items and no fields")
        return ring

    def save(self, path: FilePath, extras: dict[str, Any] | None = None) -> None:
        """Writes a file, with any `extras` that a sampler keeps beside the items."""
        archive.write(path, self.state(True) | {"extras": extras or {}})

    @classmethod
    def load(
        cls, path: FilePath, device: torch.device | str, seed: int | None = None
    ) -> tuple[Self, dict[str, Any]]:
        """Returns the ring in a file, and the extras. With no seed, the saved generator goes on."""
        # A wrong device or seed is reported before a long read.
        device, seeded = torch.device(device), None if seed is None else RandomSource(seed)
        state = snapshot.read_file(path, KIND)
        ring = cls.from_state(state, device)
        ring.random = seeded or RandomSource.from_state(state["random"], os.fspath(path))
        with refusing_damage():
            return ring, dict(state["extras"])


def wrapped_range(first: int, end: int, size: int) -> Refs | slice:
    """`arange(first, end) % size`, as a slice where it does not wrap."""
    start = first % size
    if start + end - first <= size:
        return slice(start, start + end - first)
    return np.arange(first, end, dtype=np.int64) % size
