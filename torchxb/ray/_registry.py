"""A buffer's metadata that must outlive a shard, or that all handles must agree on.

It is kept in the key-value store of Ray's head node, which needs no process of ours and outlives
every worker. No item goes here, and only the first `extend` or `sample` of a handle waits for it.
"""

import json
import uuid
from typing import Any, NamedTuple

from ray.experimental.internal_kv import _internal_kv_del, _internal_kv_get, _internal_kv_put

from torchxb._table.schema import Schema

_NAMESPACE = b"torchxb"


class Status(NamedTuple):
    """A shard at one moment. Of two statuses, the later one compares greater."""

    incarnation: int = 0  # how often the shard has been restarted
    changes: int = 0  # how often its items have changed in this incarnation
    items: int = 0
    unsaved: int = 0  # how many of those items are in no save
    restore_error: str = ""  # why this incarnation did not start from the last save
    widened: int = 0  # a bit for each column that began as integers, and now holds floats


class Registry:
    def __init__(self) -> None:
        self.name = uuid.uuid4().hex

    def schema(self) -> Schema | None:
        described = self._get("schema")
        return None if described is None else Schema.from_json(described)

    def propose_schema(self, schema: Schema) -> Schema:
        """Returns the schema that was proposed first, by this handle or by another."""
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
        _internal_kv_del(self._key(""), del_by_prefix=True, namespace=_NAMESPACE)

    def _get(self, name: str) -> Any:
        value = _internal_kv_get(self._key(name), namespace=_NAMESPACE)
        return None if value is None else json.loads(value)

    def _put(self, name: str, value: Any, overwrite: bool = True) -> None:
        _internal_kv_put(self._key(name), json.dumps(value), overwrite, namespace=_NAMESPACE)

    def _key(self, name: str) -> bytes:
        return f"{self.name}/{name}".encode()
