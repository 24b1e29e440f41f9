"""A ring of items on a table: the state of a TensorBuffer, and of each shard of a ShardedBuffer."""

import math
import os
import threading
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch

from torchxb._core.options import Options
from torchxb._core.stats import Stats
from torchxb._core.values import whole_number
from torchxb._io import archive, snapshot
from torchxb._io.archive import refusing_damage
from torchxb._io.atomic import FilePath
from torchxb._sampling.randomness import RandomSource
from torchxb._sampling.streams import Order, StreamIndex, Turns, stream_numbers, wrapped_range
from torchxb._sampling.steps import Windows
from torchxb._table.schema import Schema
from torchxb._table.table import MOST_ITEMS, Table
from torchxb._tensor import hints
from torchxb_kernels.interface import Array, Assignment, Refs

KIND = "TensorBuffer"  # what a file of a ring says that it holds


class Ring:
    """Adds a write cursor to a table, each item's stream, and the generator for samples.

    An item's id is its insertion number, from 0. Its position is the same, but counts from the
    last `clear`, and the item at position `p` is in row `p % capacity`. Unless its stream was
    named, item `i` belongs to stream `i % streams`. Callers hold `lock` around each call.
    """

    def __init__(self, table: Table, seed: int | None) -> None:
        self.table = table
        self.inserted = 0  # since the last `clear`
        self.origin = 0  # the id of the item at position 0
        self.random = RandomSource(seed)
        self.named_streams: Array | None = None  # by row, once any item's stream has been named
        self.ragged_at = -1  # the position of the last batch that looked out of turn
        self.first_turn = 0  # `id % streams` just after the last named item or `clear`
        self.windows = Windows(table.capacity)
        self._stream_index: StreamIndex | None = None
        self._has_warned = False  # of ragged turns
        self._last_count = 0  # of the items in the last batch
        self._next_check: float = hints.FIRST_CHECK
        self._stream_numbers = np.arange(table.streams, dtype=np.int64)

    @property
    def lock(self) -> threading.RLock:
        return self.table.store.lock

    def __len__(self) -> int:
        return min(self.inserted, self.table.capacity)

    @property
    def positions(self) -> range:
        """The positions of the stored items, oldest first."""
        return range(max(self.inserted - self.table.capacity, 0), self.inserted)

    @property
    def ids(self) -> range:
        """The ids of the stored items, oldest first."""
        end = self.origin + self.inserted
        return range(end - len(self), end)

    def require_items(self) -> int:
        """Returns the number of stored items, and raises if there is none."""
        if not self.inserted:
            raise ValueError("the buffer is empty: add() or extend() first")
        return min(self.inserted, self.table.capacity)

    def rows_of(self, ids: Refs) -> Refs:
        return np.asarray((ids - self.origin) % self.table.capacity)

    def ids_of(self, rows: Refs) -> Refs:
        oldest = self.positions.start
        return (rows - oldest) % self.table.capacity + (self.origin + oldest)

    def streams_of(self, rows: Refs) -> Refs:
        if self.named_streams is None:
            return self.ids_of(rows) % self.table.streams
        return self.named_streams[rows].astype(np.int64)

    def order(self) -> Order:
        """How the stored items follow one another. It holds until the next write."""
        capacity, streams, stored = self.table.capacity, self.table.streams, self.positions
        if self.ragged_at >= stored.start and not self._has_warned:
            self._has_warned = True
            hints.warn_of_ragged_turns(streams)
        if self.named_streams is None:
            return Turns(capacity, streams, stored)
        self._stream_index = self._stream_index or StreamIndex(capacity, streams)
        self._stream_index.catch_up(self.named_streams, stored)
        return self._stream_index

    def add(self, item: Any, stream: Any = None) -> None:
        table, at = self.table, self.inserted
        schema = table.schema or Schema.infer(item, False, table.store.options)
        values, row = schema.flatten(item, False), at % table.capacity
        then: list[Assignment] = [(self, "inserted", at + 1)]
        turn, named = (self.origin + at) % table.streams, self.named_streams
        if stream is None:
            streams = self._stream_numbers[turn : turn + 1]
        else:
            streams = stream_numbers(stream, 1, table.streams)
            then.append((self, "first_turn", (turn + 1) % table.streams))
            named = self._start_naming(then) if named is None else named
        table.write(schema, values, row, streams, row < at, then, named)
        if at + 1 >= self._next_check:
            self._check_streams()

    def extend(self, batch: Any, stream: Any = None) -> None:
        table, first, capacity = self.table, self.inserted, self.table.capacity
        schema = table.schema or Schema.infer(batch, True, table.store.options)
        values = schema.flatten(batch, True)
        count = len(values[0])
        end, turn = first + count, (self.origin + first) % table.streams
        then: list[Assignment] = [(self, "inserted", end)]
        named = self.named_streams
        if stream is not None:
            streams = stream_numbers(stream, count, table.streams)
            then.append((self, "first_turn", (turn + count) % table.streams))
            named = self._start_naming(then) if named is None else named
        elif turn + count <= table.streams:
            streams = self._stream_numbers[turn : turn + count]
        else:
            streams = np.arange(turn, turn + count, dtype=np.int64) % table.streams
            # After named items, the caller may count turns from those, or by `id % streams`.
            since_named = (turn - self.first_turn) % table.streams
            if turn and self._is_ragged(since_named, count) and self._is_ragged(turn, count):
                then.append((self, "ragged_at", end - 1))
        if count > capacity:  # The earlier items would be overwritten at once.
            first, streams = end - capacity, streams[-capacity:]
            values = [value[-capacity:] for value in values]
        rows = wrapped_range(first, end, capacity)
        table.write(schema, values, rows, streams, end > capacity, then, named)
        self._last_count = count
        if end >= self._next_check:
            self._check_streams()

    def _is_ragged(self, turn: int, count: int) -> bool:
        """Whether a batch that begins `turn` items into a turn suggests that rows were left out."""
        streams = self.table.streams
        if not turn or turn + count <= streams:
            return False
        # A dataset that is added in chunks also cuts through turns. Its chunks are longer than a
        # turn, and each is as long as the one before, except the last, which completes a turn.
        is_chunk = count == self._last_count or not (turn + count) % streams
        return not (is_chunk and count > streams)

    def _start_naming(self, then: list[Assignment]) -> Array | None:
        """Makes a column of streams that becomes the ring's if the write of `then` is committed."""
        if self.table.streams == 1:
            return None
        column = self._turns_by_row()
        then.append((self, "named_streams", column))
        return column

    def _turns_by_row(self) -> Array:
        """A new column with the stream of each row, for items that have taken turns."""
        column = np.zeros(self.table.capacity, np.min_scalar_type(self.table.streams - 1))
        column[: len(self)] = self.streams_of(np.arange(len(self), dtype=np.int64))
        return column

    def stop_checking_streams(self) -> None:
        """Gives no hint about `streams`, as for a copy of items that were checked before."""
        self._next_check = math.inf

    def _check_streams(self) -> None:
        self.stop_checking_streams()  # The warning may be raised as an error.
        if self.named_streams is None:
            self._next_check = hints.check_streams(self.table, self.positions)

    def receive(self, schema: Schema, values: list[Any], count: int) -> None:
        """Appends `count` items, at most the capacity, that another process has encoded."""
        end, capacity = self.inserted + count, self.table.capacity
        rows = np.arange(self.inserted, end, dtype=np.int64) % capacity
        self.table.receive(schema, values, rows, end > capacity, [(self, "inserted", end)])

    def update(self, ids: Refs, values: Mapping[int, Array]) -> None:
        """Writes a value for each id to some columns. No id may be one that was never issued."""
        table, schema = self.table, self.table.require_schema()
        # Sorting by id lets consecutive items share frames. Of a repeated id the last value
        # counts, and `np.unique` finds the first, so it is given the ids in reverse.
        unique, from_end = np.unique(ids.reshape(-1)[::-1], return_index=True)
        is_stored = unique >= self.ids.start
        unique, picked = unique[is_stored], ids.size - 1 - from_end[is_stored]
        if not len(unique):
            return
        rows = self.rows_of(unique)
        changed = {
            c: v.reshape(ids.size, *schema.leaves[c].shape)[picked] for c, v in values.items()
        }
        self.windows.invalidate([schema.names[c] for c in changed], int(unique[0]) - self.origin)
        table.rewrite(changed, rows, self.streams_of(rows), len(self), self.streams_of)

    def clear(self) -> None:
        """Drops every item. The fields stay, and ids go on from where they are."""
        fresh: dict[str, Any] = {
            "origin": self.ids.stop,
            "inserted": 0,
            "named_streams": None,
            "ragged_at": -1,
            "first_turn": self.ids.stop % self.table.streams,
            "windows": Windows(self.table.capacity),
            "_stream_index": None,
        }
        self.table.clear([(self, name, value) for name, value in fresh.items()])

    def randint(self, bound: int, count: int) -> Refs:
        """`count` uniform draws from `range(bound)`."""
        return self.table.store.draw(self.random.generator(), bound, count)

    def stats(self) -> Stats:
        stats, named = self.table.stats(len(self)), self.named_streams
        if named is None:
            return stats
        held = stats.held_bytes + named[: len(self)].nbytes
        return replace(stats, held_bytes=held, projected_bytes=stats.projected_bytes + named.nbytes)

    def capture(self) -> dict[str, Any]:
        """The ring as `snapshot.capture` gives a store. The slow rest needs no lock."""
        named = self.named_streams
        return self.table.capture(len(self)) | {
            "kind": KIND,
            "inserted": self.inserted,
            "origin": self.origin,
            "named_streams": None if named is None else named[: len(self)].copy(),
            "ragged_at": self.ragged_at,
            "first_turn": self.first_turn,
            "random": self.random.state,
        }

    @classmethod
    def from_state(
        cls,
        state: dict[str, Any],
        device: torch.device | str,
        path: str | None = None,
        options: Options | None = None,
    ) -> Self:
        """Takes over the arrays of `state`, read from `path`. Raises FormatError if damaged."""
        ring = cls(Table.from_state(state, torch.device(device), options), 0)
        with refusing_damage():
            ring.random = RandomSource.from_state(state["random"], path)
            ring.inserted = whole_number("inserted", state["inserted"], 0, MOST_ITEMS)
            if ring.inserted and ring.table.schema is None:
                raise ValueError("it has items and no fields")
            ring.origin = whole_number("origin", state.get("origin", 0), 0, MOST_ITEMS - 1)
            ring.ragged_at = whole_number("ragged_at", state.get("ragged_at", -1), -1)
            ring.first_turn = whole_number("first_turn", state.get("first_turn", 0), 0)
            if (named := state.get("named_streams")) is not None:
                ring.named_streams = ring._turns_by_row()
                ring.named_streams[: len(ring)] = stream_numbers(named, len(ring), state["streams"])
        if ring.inserted >= hints.FIRST_CHECK:
            ring.stop_checking_streams()
        return ring

    def save(self, path: FilePath, extras: dict[str, Any] | None = None) -> None:
        """Writes a file, with any `extras` that a sampler keeps beside the items."""
        with self.lock:
            state = self.capture()
        archive.write(path, state | {"extras": extras or {}})

    @classmethod
    def load(
        cls,
        path: FilePath,
        device: torch.device | str,
        seed: int | None = None,
        mmap: bool = False,
        verify: bool = True,
        options: Options | None = None,
    ) -> tuple[Self, dict[str, Any]]:
        """Returns the ring in a file, and the extras. With no seed, the saved generator goes on."""
        # A wrong device or seed is reported before a long read.
        device, seeded = torch.device(device), None if seed is None else RandomSource(seed)
        state = snapshot.read_file(path, KIND, mmap, verify)
        ring = cls.from_state(state, device, os.fspath(path), options)
        ring.random = seeded or ring.random
        with refusing_damage():
            return ring, dict(state["extras"])
