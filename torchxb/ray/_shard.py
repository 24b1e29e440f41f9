"""What runs in each actor: a ring that stores encoded items and packs batches without decoding."""

import threading
import time
from collections import OrderedDict
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchxb._core.errors import FormatError
from torchxb._core.options import Options, OptionValues
from torchxb._core.stats import Stats
from torchxb._delivery.packed import Arena, Packed, pack
from torchxb._io.atomic import flush_file
from torchxb._store.store import Store
from torchxb._table.schema import Schema
from torchxb._table.table import Table
from torchxb._tensor.ring import Ring
from torchxb.ray import _folder
from torchxb.ray._registry import Registry, Status

_CPU = torch.device("cpu")
_SECONDS_BETWEEN_POSTS = 0.05
_WRITERS_REMEMBERED = 1 << 16  # Each task that is passed the buffer is a new writer.
# The more streams a ring has, the further back a frame may lie and still be shared. A shard cannot
# know how many environments will write to it, so it assumes one for this many items. The old pages
# that it keeps for that are 4% of an Atari shard.
_ITEMS_FOR_EACH_STREAM = 8192


class Shard:
    """Every public method returns the shard's status, and then its own result.

    All of them are idempotent: see Note [Calls with no reply].
    """

    def __init__(
        self, registry: Registry, number: int, capacity: int, streams: int, options: OptionValues
    ) -> None:
        self._registry, self._number = registry, number
        streams = max(2, streams, capacity // _ITEMS_FOR_EACH_STREAM)
        store = Store(Options(**options), _CPU)
        self._ring = Ring(Table(store, capacity, streams, _CPU), None)
        # The serial number of each writer's last write. The most recent writer comes last.
        self._serials = OrderedDict[bytes, int]()
        self._saved = 0  # how many items had been inserted at the last save
        self._arena = Arena(0)  # Reused, since Ray copies each reply before the next call.
        incarnation = 0
        while registry.status(number, incarnation) is not None:
            incarnation += 1
        self._status = Status(incarnation)
        self._changed = threading.Event()
        registry.post_status(number, self._status)
        threading.Thread(target=self._post_changes, daemon=True).start()
        if incarnation:
            try:
                self.restore()
            except (OSError, FormatError) as error:
                self._status = Status(
                    incarnation, restore_error=f"its last save cannot be read. {error}"
                )

    def ping(self) -> tuple[Status, None]:
        return self._status, None

    def store(self, writer: bytes, serial: int, values: list[Any]) -> tuple[Status, None]:
        """Stores what `Writer.encode` made, or raises and changes nothing.

        A writer's serial numbers rise, so a write that is sent again is recognised and skipped.
        """
        if serial <= self._serials.get(writer, 0):
            return self._status, None
        self._ring.receive(self._first_schema, values, len(values[0]))
        self._serials[writer] = serial
        self._serials.move_to_end(writer)
        if len(self._serials) > _WRITERS_REMEMBERED:
            self._serials.popitem(last=False)
        return self._note_change(), None

    def pack(
        self, incarnation: int, rows: bytes, columns: list[int]
    ) -> tuple[Status, Packed | None]:
        """Packs some columns of the items in `rows`, which are the bytes of an int64 array.

        The result is None if there are no rows, or they were drawn for an earlier incarnation.
        """
        table = self._ring.table
        if incarnation != self._status.incarnation or not rows:
            return self._status, None
        batch = table.take(np.frombuffer(rows, np.int64).copy(), columns)
        return self._status, pack(batch, self._arena)

    def stats(self) -> tuple[Status, Stats]:
        return self._status, self._ring.table.stats(len(self._ring))

    def save(self, path: Path) -> tuple[Status, int]:
        """Writes the shard's file. Its result goes to `confirm_save` once all shards have saved."""
        self._ring.save(path)
        flush_file(path)  # The last save is about to be removed.
        return self._status, self._ring.inserted

    def confirm_save(self, inserted: int) -> tuple[Status, None]:
        self._status = self._status._replace(restore_error="")
        self._saved = min(inserted, self._ring.inserted)
        return self._note_change(), None

    def restore(self) -> tuple[Status, None]:
        save = self._registry.last_save()
        path = save and _folder.shard_file(Path(save[0]), save[1], self._number)
        if path:
            ring = Ring.load(path, _CPU, options=self._ring.table.store.options)[0]
            table = ring.table
            is_alike = table.schema is None or (
                table.schema.leaves == self._first_schema.widened(self._widened(table)).leaves
            )
            if table.capacity != self._ring.table.capacity or table.streams < 2 or not is_alike:
                raise FormatError(f"{path} is not a shard of this buffer")
            self._ring, self._saved = ring, ring.inserted
        return self._note_change(), None

    @cached_property
    def _first_schema(self) -> Schema:
        """The buffer's fields as the first write fixed them, before any of them widened."""
        schema = self._registry.schema()
        if schema is None:
            raise FormatError("a shard has items, and its buffer has no fields")
        return schema

    def _widened(self, table: Table) -> list[int]:
        if table.schema is None:
            return []
        return [c for c in self._first_schema.widening if c not in table.schema.widening]

    def _note_change(self) -> Status:
        items, status = len(self._ring), self._status
        unsaved = min(items, self._ring.inserted - self._saved)
        widened = sum(1 << c for c in self._widened(self._ring.table))
        self._status = status._replace(
            changes=status.changes + 1, items=items, unsaved=unsaved, widened=widened
        )
        self._changed.set()
        return self._status

    def _post_changes(self) -> None:
        """Posts the status in the background, so that handles can count a death's losses."""
        while self._changed.wait():
            self._changed.clear()
            self._registry.post_status(self._number, self._status)
            time.sleep(_SECONDS_BETWEEN_POSTS)
