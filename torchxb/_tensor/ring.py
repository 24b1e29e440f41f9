"""A ring of items on a table: the state of a TensorBuffer, and of each shard of a ShardedBuffer."""

import io
import os
import threading
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from typing_extensions import Self

from torchxb._core.options import Options
from torchxb._core.stats import Stats
from torchxb._core.values import as_array, whole_number
from torchxb._io import archive, snapshot
from torchxb._io.archive import refusing_damage
from torchxb._io.atomic import FilePath
from torchxb._sampling.episodes import EpisodeIndex, Episodes
from torchxb._sampling.marks import CUT, ENDED, LOADED
from torchxb._sampling.randomness import RandomSource
from torchxb._sampling.streams import (
    Order,
    StreamIndex,
    Turns,
    in_parts,
    stream_numbers,
    wrapped_range,
)
from torchxb._table.fields import Fields
from torchxb._table.schema import Schema, is_empty_list
from torchxb._table.table import MOST_ITEMS, Table
from torchxb._tensor.growth import lengthened
from torchxb_kernels.interface import Array, Assignment, Refs

KIND = "TensorBuffer"  # what a file of a ring says that it holds


def as_device(device: torch.device | str) -> torch.device:
    """`torch.device`, and for "auto" CUDA if there is any, as in Stable-Baselines3."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    return torch.device(device)


class Ring:
    """Adds a write cursor to a table, each item's stream and episode, and a random generator.

    An item's id is its insertion number, from 0. Its position is the same, but counts from the
    last `clear`, and the item at position `p` is in row `p % capacity`. Unless its stream was
    named, item `i` belongs to stream `i % streams`. Callers hold `lock` around each call.

    If the store `is_growing`, the table is made longer before an item would be overwritten.
    """

    def __init__(self, table: Table, seed: int | None) -> None:
        self.table = table
        self.inserted = 0  # since the last `clear`
        self.origin = 0  # the id of the item at position 0
        self.random = RandomSource(seed)
        self.named_streams: Array | None = None  # by row, once any item's stream has been named
        self.episode_index = EpisodeIndex(table)
        self._stream_index: StreamIndex | None = None
        # The position of each stream's newest item or -1, among those below `_newest_among`.
        self._newest, self._newest_among = np.full(table.streams, -1, np.int64), 0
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
        return self.inserted if self.inserted < self.table.capacity else self.table.capacity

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
        if self.named_streams is None:
            return Turns(capacity, streams, stored)
        self._stream_index = self._stream_index or StreamIndex(capacity, streams)
        self._stream_index.catch_up(self.named_streams, stored)
        return self._stream_index

    def episodes(self, boundary: Fields) -> Episodes:
        """Checks a `boundary=` argument. The result holds until the next write."""
        return self.episode_index.within(boundary, self.order())

    def add(self, item: Any, stream: Any = None) -> int:
        """Stores one item, and returns its id."""
        table, at = self.table, self.inserted
        schema = table.schema or Schema.infer(item, False, table.store.options)
        values, row = schema.flatten(item, False), at % table.capacity
        if row < at and table.store.is_growing:
            self.reserve(at + 1)
            row = at
        cursor_updates: list[Assignment] = [(self, "inserted", at + 1)]
        turn, named = (self.origin + at) % table.streams, self.named_streams
        if stream is None:
            streams = self._stream_numbers[turn : turn + 1]
        else:
            streams = stream_numbers(stream, 1, table.streams)
            named = self._start_naming(cursor_updates) if named is None else named
        table.write(schema, values, row, streams, row < at, cursor_updates, named)
        return self.origin + at

    def extend(self, batch: Any, stream: Any = None) -> range:
        """Stores a batch of items, and returns their ids."""
        if self.table.schema is None and is_empty_list(batch):
            return self.ids
        schema = self.table.schema or Schema.infer(batch, True, self.table.store.options)
        values = schema.flatten(batch, True)
        return self.receive(schema, values, len(values[0]), stream)

    def receive(self, schema: Schema, values: list[Any], count: int, stream: Any = None) -> range:
        """Like `extend`, given a value for each column. Another process may have encoded them."""
        table, first = self.table, self.inserted
        if table.store.is_growing:
            self.reserve(first + count)
        capacity = table.capacity
        end, turn = first + count, (self.origin + first) % table.streams
        cursor_updates: list[Assignment] = [(self, "inserted", end)]
        named = self.named_streams
        if stream is not None:
            streams = stream_numbers(stream, count, table.streams)
            named = self._start_naming(cursor_updates) if named is None else named
        elif turn + count <= table.streams:
            streams = self._stream_numbers[turn : turn + count]
        else:
            streams = np.arange(turn, turn + count, dtype=np.int64) % table.streams
        if count > capacity:  # The earlier items would be overwritten at once.
            first, streams = end - capacity, streams[-capacity:]
            values = [value[-capacity:] for value in values]
        rows = wrapped_range(first, end, capacity)
        table.write(schema, values, rows, streams, end > capacity, cursor_updates, named)
        return range(self.origin + end - count, self.origin + end)

    def reserve(self, items: int) -> None:
        """Makes a growing table long enough for so many items in all."""
        table = self.table
        if items <= table.capacity:
            return
        capacity = max(items, 2 * table.capacity)
        lengthen = partial(lengthened, rows=capacity)
        columns, changes = table.store.lengthened(table.columns, lengthen)
        changes += [(table, "columns", columns), (table, "capacity", capacity)]
        if self.named_streams is not None:
            changes.append((self, "named_streams", lengthen(self.named_streams)))
        table.store.commit([*changes, (self, "_stream_index", None)])

    def _start_naming(self, cursor_updates: list[Assignment]) -> Array | None:
        """Makes a column of streams that becomes the ring's if `cursor_updates` are committed."""
        if self.table.streams == 1:
            return None
        column = self._turns_by_row()
        cursor_updates.append((self, "named_streams", column))
        return column

    def _turns_by_row(self) -> Array:
        """A new column with the stream of each row, for items that have taken turns."""
        column = np.zeros(self.table.capacity, np.min_scalar_type(self.table.streams - 1))
        column[: len(self)] = self.streams_of(np.arange(len(self), dtype=np.int64))
        return column

    def end_episodes(self, stream: Any = None) -> None:
        """Makes the next item of these streams, by default of all, begin an episode."""
        streams = self._stream_numbers
        if stream is not None:
            streams = stream_numbers(stream, as_array(stream).size, self.table.streams)
        self._mark_newest(streams, ENDED)
        self.episode_index.has_declared_ends = True

    def take_over(self, stream: int, last_id: int | None) -> None:
        """Precedes a write to a stream whose newest item came from another process.

        `last_id` is this writer's own latest item in the stream, if it has one.
        """
        for newest in self._mark_newest(self._stream_numbers[[stream]], CUT).tolist():
            if last_id is not None and last_id in self.ids:
                self.episode_index.interruptions.append((last_id - self.origin, newest))

    def _mark_newest(self, streams: Refs, mark: int) -> Refs:
        """Records an end after each stream's newest stored item. Returns those items' positions."""
        stored, capacity = self.positions, self.table.capacity
        among = stored[-self.table.streams :] if self.named_streams is None else stored
        for positions in in_parts(self._newest_among, among):
            self._newest[self.streams_of(positions % capacity)] = positions  # The last one counts.
        self._newest_among = stored.stop
        newest: Refs = self._newest[streams][self._newest[streams] >= stored.start]
        if len(newest):
            self.episode_index.marks(stored).record(newest % capacity, mark)
        return newest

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
        self.episode_index.before_update(rows, changed, self.order)
        table.rewrite(changed, rows, self.streams_of(rows), len(self), self.streams_of)

    def clear(self) -> None:
        """Drops every item. The fields stay, and ids go on from where they are."""
        fresh: dict[str, Any] = {
            "origin": self.ids.stop,
            "inserted": 0,
            "named_streams": None,
            "episode_index": EpisodeIndex(self.table, self.episode_index.has_declared_ends),
            "_stream_index": None,
            "_newest": np.full_like(self._newest, -1),
            "_newest_among": 0,
        }
        self.table.clear([(self, name, value) for name, value in fresh.items()])

    def randint(self, bound: int, count: int) -> Refs:
        """`count` uniform draws from `range(bound)`."""
        return self.table.store.draw(self.random.generator(), bound, count)

    def stats(self) -> Stats:
        stats, named = self.table.stats(len(self)), self.named_streams
        held, projected = stats.held_bytes, stats.projected_bytes
        if named is not None:
            held, projected = held + named[: len(self)].nbytes, projected + named.nbytes
        if self.table.store.is_growing:
            return replace(stats, capacity=len(self), held_bytes=held, projected_bytes=held)
        return replace(stats, held_bytes=held, projected_bytes=projected)

    def capture(self) -> dict[str, Any]:
        """The ring as `snapshot.capture` gives a store. The slow rest needs no lock."""
        named = self.named_streams
        return self.table.capture(len(self)) | {
            "kind": KIND,
            "inserted": self.inserted,
            "origin": self.origin,
            "grows": self.table.store.is_growing,
            "named_streams": None if named is None else named[: len(self)].copy(),
            "episodes": self.episode_index.state(self.positions),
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
        ring = cls(Table.from_state(state, as_device(device), options), 0)
        with refusing_damage():
            ring.random = RandomSource.from_state(state["random"], path)
            ring.inserted = whole_number("inserted", state["inserted"], 0, MOST_ITEMS)
            if ring.inserted and ring.table.schema is None:
                raise ValueError("it has items and no fields")
            ring.table.store.is_growing = state.get("grows") is True
            if ring.table.store.is_growing and ring.inserted > ring.table.capacity:
                raise ValueError("it has more items than rows")
            ring.origin = whole_number("origin", state.get("origin", 0), 0, MOST_ITEMS - 1)
            if "episodes" in state:
                ring.episode_index.restore(state["episodes"], ring.positions)
            if (named := state.get("named_streams")) is not None:
                ring.named_streams = ring._turns_by_row()
                ring.named_streams[: len(ring)] = stream_numbers(named, len(ring), state["streams"])
        return ring

    def save(self, path: FilePath, extras: dict[str, Any] | None = None) -> None:
        """Writes a file, with any `extras` that a sampler keeps beside the items."""
        with self.lock:
            state = self.capture()
        archive.write(path, state | {"extras": extras or {}})

    @classmethod
    def load(
        cls,
        source: FilePath | io.BytesIO,
        device: torch.device | str,
        seed: int | None = None,
        mmap: bool = False,
        verify: bool = True,
        options: Options | None = None,
    ) -> tuple[Self, dict[str, Any]]:
        """Returns the ring in a file, and the extras. With no seed, the saved generator goes on."""
        # A wrong device or seed is reported before a long read.
        device, seeded = as_device(device), None if seed is None else RandomSource(seed)
        state = snapshot.read_file(source, KIND, mmap, verify)
        path = None if isinstance(source, io.BytesIO) else os.fspath(source)
        ring = cls.from_state(state, device, path, options)
        ring.random = seeded or ring.random
        # The environments have probably started afresh since the file was saved.
        ring._mark_newest(ring._stream_numbers, LOADED)
        with refusing_damage():
            return ring, dict(state["extras"])
