"""What is under TensorBuffer's methods: a ring of items on a store, and its saved state."""

import threading
from typing import Any, Self

import numpy as np
import torch

from torchxb._core.values import whole_number
from torchxb._io import archive, snapshot
from torchxb._io.archive import FilePath, refusing_damage
from torchxb._store.store import Front, Store
from torchxb._tensor.moments import Scale
from torchxb._tensor.schema import Schema
from torchxb._tensor.windows import Windows
from torchxb_kernels.interface import Array, Refs, Rows

_MOST_ITEMS = 1 << 62


class Ring(Front):
    """Items go by insertion number, from 0. Samplers and shards stand on this too."""

    # So `vars(self)` has only what others have set, which a pickle keeps as it is.
    __slots__ = (
        *("_bits", "_capacity", "_columns", "_device", "_inserted"),
        *("_scales", "_schema", "_store", "_stream_numbers", "_streams", "_windows"),
    )

    def _set_up(self, store: Store, capacity: int, streams: int, seed: int | None) -> None:
        self._capacity = whole_number("capacity", capacity, 1, _MOST_ITEMS)
        self._streams = whole_number("streams", streams, 1, snapshot.MAX_STREAMS)
        self._store = store
        self._schema: Schema | None = None
        self._columns: list[Any] = []
        self._inserted = 0  # item `i` of all those ever added is in row `i % capacity`
        self._bits = np.random.PCG64(seed)
        self._stream_numbers = np.arange(streams, dtype=np.int64)
        self._scales: dict[int, Scale] = {}  # by column
        self._windows = Windows(self._capacity, self._streams)

    @property
    def capacity(self) -> int:
        return self._capacity

    @property
    def streams(self) -> int:
        return self._streams

    @property
    def device(self) -> torch.device:
        return self._device

    @device.setter
    def device(self, device: torch.device | str) -> None:
        self._device = torch.device(device)

    def __len__(self) -> int:
        return min(self._inserted, self._capacity)

    @property
    def _lock(self) -> threading.RLock:
        return self._store.guard.lock

    @property
    def _live(self) -> range:
        """The insertion numbers of the stored items."""
        return range(self._inserted - len(self), self._inserted)

    def _fetch(self, ids: Refs) -> Any:
        """The items with these insertion numbers, which the caller knows to be live."""
        with self._lock:
            return self._read(np.asarray(ids % self._capacity))

    def _filled(self) -> int:
        if not self._inserted:
            raise ValueError("the buffer is empty: add() or extend() first")
        return min(self._inserted, self._capacity)

    @property
    def _fixed_schema(self) -> Schema:
        if self._schema is None:
            raise ValueError("the buffer has no fields yet: add() or extend() first")
        return self._schema

    def _named_columns(self) -> dict[str, Any]:
        return dict(zip(self._schema.names if self._schema else [], self._columns, strict=True))

    def _insert(self, items: Any, is_batch: bool) -> None:
        store, capacity = self._store, self._capacity
        with store.guard.lock:
            schema = self._schema or Schema.infer(items, is_batch)
            values = schema.flatten(items, is_batch)
            columns = self._columns or schema.new_columns(store, capacity, self._streams)
            first = self._inserted
            end = first + (len(values[0]) if is_batch else 1)
            if end - first > capacity:  # the others would be overwritten at once
                first, values = end - capacity, [value[-capacity:] for value in values]
            at = _rows(first, end, capacity) if is_batch else first % capacity
            write = (
                schema.row_spec,
                columns,
                values,
                at,
                self._streams_of(first, end),
                end > capacity,
            )
            try:
                if first < end:
                    store.write(*write)
                self._schema, self._columns, self._inserted = schema, columns, end
            except (KeyboardInterrupt, SystemExit):
                if first < end and end > capacity:  # the oldest may be gone already, so finish
                    store.write(*write)
                    self._schema, self._columns, self._inserted = schema, columns, end
                raise

    def _streams_of(self, first: int, end: int) -> Refs:
        start = first % self._streams
        if start + end - first <= self._streams:
            return self._stream_numbers[start : start + end - first]
        return np.arange(first, end) % self._streams

    def _randint(self, bound: int, count: int) -> Refs:
        return self._store.kernels.draw(self._bits, bound, count)

    def _read(self, rows: Refs) -> Any:
        return self._fixed_schema.nest(self._tensors(rows))

    def _tensors(self, rows: Refs, *more: Array) -> list[torch.Tensor]:
        """One for each column, and then for any `more` arrays, which share their upload."""
        store, schema = self._store, self._fixed_schema
        batch = store.take(self._columns, (rows,))
        batch += more
        tensors = schema.typed(store.tensors(batch, self._device))
        for c, scale in self._scales.items():
            tensors[c] = scale.apply(tensors[c])
        return tensors

    def _stored(self, rows: Refs) -> Any:
        """Items as they were added: on the host, and not normalised."""
        store, schema = self._store, self._fixed_schema
        with self._lock:
            arrays = store.decode(store.take(self._columns, (rows,)))
        return schema.nest(schema.typed([torch.from_numpy(array) for array in arrays]))

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            return self._dump(False) | {"device": str(self._device), "attributes": {**vars(self)}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._restore(state, state["device"])
        vars(self).update(state["attributes"])

    def _save(self, path: FilePath, extras: dict[str, Any] | None = None) -> None:
        with self._lock:
            archive.write(path, self._dump(True) | {"extras": extras or {}})

    @classmethod
    def _load(cls, path: FilePath, device: torch.device | str) -> tuple[Self, dict[str, Any]]:
        device, buffer = torch.device(device), cls.__new__(cls)
        state = snapshot.read_file(path, "TensorBuffer")
        buffer._restore(state, device)
        with refusing_damage():
            return buffer, dict(state["extras"])

    def _dump(self, for_file: bool) -> dict[str, Any]:
        return snapshot.dump(self._store, self._named_columns(), for_file) | {
            "kind": "TensorBuffer",
            "capacity": self._capacity,
            "streams": self._streams,
            "inserted": self._inserted,
            "random": self._bits.state,
            "schema": self._schema and self._schema.to_json(),
            "scales": {
                self._fixed_schema.names[c]: {"mean": scale.mean, "std": scale.std}
                for c, scale in self._scales.items()
            },
        }

    def _restore(self, state: dict[str, Any], device: torch.device | str) -> None:
        store, columns = snapshot.load(state)
        self.device = device
        with refusing_damage():
            self._set_up(store, state["capacity"], state["streams"], 0)
            self._bits.state = state["random"]
            self._inserted = whole_number("inserted", state["inserted"], 0, _MOST_ITEMS)
            if self._inserted or columns or state["schema"] is not None:
                schema = self._schema = Schema.from_json(state["schema"])
                self._columns = schema.loaded_columns(columns, self._capacity, self._streams)
            for name, scale in state["scales"].items():
                c = self._fixed_schema.column_of(name)
                self._scales[c] = Scale(self._fixed_schema.leaves[c], scale["mean"], scale["std"])


def _rows(first: int, end: int, capacity: int) -> Rows:
    start = first % capacity
    if start + end - first <= capacity:
        return slice(start, start + end - first)
    return np.arange(first, end) % capacity
