"""What runs in each actor: a ring that stores parcels and packs batches, and decodes nothing."""

import os
import threading
import time
from pathlib import Path
from typing import Any

import numpy as np

from torchxb._core.array import by_field
from torchxb._core.errors import FormatError
from torchxb._core.field import Field
from torchxb._core.options import OptionValues
from torchxb._core.stats import Stats
from torchxb._delivery.packed import Arena, Packed, pack
from torchxb._store.parcel import Receiver
from torchxb._tensor.buffer import TensorBuffer
from torchxb._tensor.schema import Schema
from torchxb.ray import _folder
from torchxb.ray._board import Board, Status

_SECONDS_BETWEEN_POSTS = 0.05
# How far back links may reach follows from a buffer's streams, and a shard cannot know how many
# will write to it. At one for this many items, the pages kept for that are 4% of an Atari shard.
_ITEMS_FOR_EACH_STREAM = 8192


class Ring(TensorBuffer):
    """Takes items that were encoded elsewhere."""

    _receivers: dict[Field, Receiver] | None = None

    def receive(self, schema: Schema, writer: bytes, count: int, values: list[Any]) -> None:
        """Stores what `Writer.encode` made of at most `capacity` items, or changes nothing."""
        columns = self._columns or schema.new_columns(self._store, self.capacity, self.streams)
        groups = by_field(columns)
        receivers = self._receivers or {field: Receiver(field) for field in groups}
        for field, members in groups.items():
            block = receivers[field].receive(writer, values[members[0]])
            for c in members:
                values[c] = block
        end = self._inserted + count
        rows = np.arange(self._inserted, end) % self.capacity
        streams = np.zeros_like(rows)  # only an encoder reads them
        self._store.write(schema.row_spec, columns, values, rows, streams, end > self.capacity)
        self._schema, self._columns, self._inserted = schema, columns, end
        self._receivers = receivers


class Shard:
    """Every public method returns the shard's status, and then its own result."""

    def __init__(
        self, board: Board, number: int, capacity: int, streams: int, options: OptionValues
    ) -> None:
        self._board, self._number = board, number
        streams = max(2, streams, capacity // _ITEMS_FOR_EACH_STREAM)
        self._ring = Ring(capacity, streams=streams, **options)
        self._saved = 0  # insertions
        self._arena = Arena(0)  # Ray copies each reply before it makes the next call
        life = 0
        while board.status(number, life) is not None:
            life += 1
        self._status = Status(life)
        self._changed = threading.Event()
        board.post_status(number, self._status)
        threading.Thread(target=self._post_changes, daemon=True).start()
        if life:
            try:
                self.restore()
            except (OSError, FormatError) as error:
                self._status = Status(life, complaint=f"its last save cannot be read. {error}")

    def ping(self) -> tuple[Status, None]:
        return self._status, None

    def store(self, writer: bytes, count: int, values: list[Any]) -> tuple[Status, None]:
        schema = self._ring._schema or self._board.schema()
        assert schema is not None, "a writer posts the schema before it sends items"
        self._ring.receive(schema, writer, count, values)
        return self._note_change(), None

    def pack(self, life: int, rows: bytes) -> tuple[Status, Packed | None]:
        """None if there are no `rows`, which are int64, or they were drawn for an earlier life."""
        ring = self._ring
        if life != self._status.life or not rows:
            return self._status, None
        batch = ring._store.take(ring._columns, (np.frombuffer(rows, np.int64).copy(),))
        return self._status, pack(batch, self._arena)

    def stats(self) -> tuple[Status, Stats]:
        return self._status, self._ring.stats()

    def save(self, path: Path) -> tuple[Status, int]:
        """Gives the number for `confirm_save`, which follows once every shard has saved."""
        self._ring.save(path)
        with path.open("rb+") as file:  # the last save's files are about to be removed
            os.fsync(file.fileno())
        return self._status, self._ring._inserted

    def confirm_save(self, inserted: int) -> tuple[Status, None]:
        self._status = self._status._replace(complaint="")
        self._saved = min(inserted, self._ring._inserted)
        return self._note_change(), None

    def restore(self) -> tuple[Status, None]:
        save = self._board.last_save()
        path = save and _folder.shard_file(Path(save[0]), save[1], self._number)
        if path:
            ring, schema = Ring.load(path), self._board.schema()
            is_alike = ring._schema is None or (schema and ring._schema.leaves == schema.leaves)
            if ring.capacity != self._ring.capacity or ring.streams < 2 or not is_alike:
                raise FormatError(f"{path} is not a shard of this buffer")
            self._ring, self._saved = ring, ring._inserted
        return self._note_change(), None

    def _note_change(self) -> Status:
        items, status = len(self._ring), self._status
        unsaved = min(items, self._ring._inserted - self._saved)
        self._status = status._replace(changes=status.changes + 1, items=items, unsaved=unsaved)
        self._changed.set()
        return self._status

    def _post_changes(self) -> None:
        """So that any handle can say what this shard's death cost, with no write waiting for it."""
        while self._changed.wait():
            self._changed.clear()
            self._board.post_status(self._number, self._status)
            time.sleep(_SECONDS_BETWEEN_POSTS)
