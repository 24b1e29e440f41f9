"""A buffer's metadata that must outlive a shard, or that all handles must agree on.

No item goes here, and no call of `extend` or `sample` waits for it after the first.
"""

import json
import uuid
from typing import Any, NamedTuple

from torchxb._table.schema import Schema
from torchxb.ray._key_value import new_store


class Status(NamedTuple):
    """A shard at one moment. Of two statuses, the later one compares greater."""

    incarnation: int = 0  # how often the shard has been restarted
    changes: int = 0  # how often its items have changed in this incarnation
    items: int = 0
    unsaved: int = 0  # how many of those items are in no save
    restore_error: str = ""  # why this incarnation did not start from the last save


class Registry:
    def __init__(self) -> None:
        self.name = uuid.uuid4().hex
        self._store = new_store()

    def schema(self) -> Schema | None:
        described = self._get("schema")
        return None if described is None else Schema.from_json(described)

    def propose_schema(self, schema: Schema) -> Schema:
        """Returns the schema that was proposed first."""
        self._put("schema", schema.to_json(), overwrite=False)
        return Schema.from_json(self._get("schema"))

    def last_save(self) -> tuple[str, str] | None:
        """The last save's folder, and the name of the buffer that wrote it."""
        save = self._get("save")
        return None if save is None else (save[0], save[1])

    def post_save(self, folder: str, saved_by: str) -> None:
        self._put("save", [folder, saved_by])

    def status(self, shard: int, incarnation: int) -> Status | None:
        """The last status that a shard posted in that incarnation."""
        posted = self._get(f"{shard}/{incarnation}")
        return None if posted is None else Status(*posted)

    def post_status(self, shard: int, status: Status) -> None:
        self._put(f"{shard}/{status.incarnation}", status)

    def clear(self) -> None:
        self._store.clear()

    def _get(self, key: str) -> Any:
        value = self._store.get(key)
        return None if value is None else json.loads(value)

    def _put(self, key: str, value: Any, overwrite: bool = True) -> None:
        self._store.put(key, json.dumps(value), overwrite)
