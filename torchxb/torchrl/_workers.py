"""Lets other processes write to the storage of a shared replay buffer. See Note [Links].

TorchRL keeps such a buffer's cursor and length in shared memory, and holds a lock between processes
around each write and each sample. So only the steps have to reach the process that owns them.
"""

import pickle
from typing import Any

import torch

from torchxb._delivery.download import on_host
from torchxb._sharing import channel
from torchxb._sharing.links import Link
from torchxb._sharing.writer import Writer
from torchxb._table.schema import Schema
from torchxb.torchrl._containers import fields_of
from torchxb.torchrl._rows import by_row, rows_at
from torchxb.torchrl._streams import Streams


class Owner(Link):
    """The link of a storage that holds its steps. It serves once a shared buffer is handed on."""

    address: str | None = None

    def prepare_for_copy(self) -> None:
        buffers = self.buffer()._attached_entities
        if self.address is None and any(getattr(buffer, "shared", False) for buffer in buffers):
            self.address = channel.serve(self)

    def for_copy(self, is_forked: bool) -> Link:
        return Worker(self.address)

    def serve_set(self, arguments: bytes) -> bytes:
        """Stores steps that the worker could not encode. Returns what it needs for the next."""
        storage = self.buffer()
        with storage._store.lock:
            storage._set(*channel.expanded(arguments))
            return self._layout()

    def serve_append(self, layout: bytes, cursor: Any, at: list[int], values: Any) -> bool:
        """Stores encoded steps, unless the fields have changed since the worker learnt them."""
        storage = self.buffer()
        with storage._store.lock:
            if is_current := layout == self._layout():
                storage._append_encoded(cursor, at, values)
            return is_current

    def _layout(self) -> bytes:
        contents = self.buffer()._contents
        fields = contents.table.require_schema().to_json()
        return pickle.dumps((contents.shape, contents.table.streams, fields))


class Worker(Link):
    """The link of a storage's copy in another process. With no `address` it cannot write."""

    def __init__(self, address: str | None) -> None:
        super().__init__()
        self.address, self._layout = address, b""
        self.shape = torch.Size()  # of the owner's rows, which the first write brings back
        self._channel = channel.Channel(address) if address else None

    def for_copy(self, is_forked: bool) -> Link:
        return Worker(self.address)

    def set(self, cursor: Any, data: Any, set_cursor: bool) -> None:
        if self._channel is None:
            raise RuntimeError(
                "a CompressedStorage is written only by the process that made it, unless its "
                "replay buffer is shared: pass shared=True to the buffer, or call its share()"
            )
        encoded = self._encode(cursor, data) if self._layout and set_cursor else None
        if encoded and self._channel.ask("append", self._layout, cursor, *encoded):
            return
        layout = self._channel.ask("set", channel.compressed((cursor, data, set_cursor)))
        if layout != self._layout:
            self._layout = b""
            self.shape, streams, fields = pickle.loads(layout)
            self._schema, self._streams = Schema.from_json(fields), Streams(streams, self.shape)
            self._writer = Writer(self._schema, self.buffer()._store.options, streams)
            self._layout = layout

    def _encode(self, cursor: Any, data: Any) -> tuple[list[int], dict[Any, Any]] | None:
        """The rows and the values by field, or None if the owner must see the steps as they are."""
        schema, given = self._schema, on_host(fields_of(data))
        lacked = (leaf for leaf in schema.leaves if leaf.path not in given)
        if not given.keys() <= schema.by_path.keys() or not all(leaf.is_small for leaf in lacked):
            return None
        at, values = by_row(rows_at(cursor, self.shape), given, schema.leaves, may_repeat=False)
        listed: list[Any] = [values.get(leaf.path) for leaf in schema.leaves]
        encoded = self._writer.encode(listed, self._streams.assign(schema, values, at))
        return at, {path: encoded[schema.by_path[path]] for path in values}
