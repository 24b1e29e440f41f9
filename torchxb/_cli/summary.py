"""Verifies a saved buffer of any class, and says what is in it."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from torchxb._core.array import Column, CompressedArray, refs_of, stored_field
from torchxb._core.errors import FormatError
from torchxb._core.stats import Stats
from torchxb._io import archive, snapshot
from torchxb._io.atomic import FilePath
from torchxb._tensor.buffer import TensorBuffer, loaded_buffer, ring_of
from torchxb._tensor.ring import Ring
from torchxb_kernels.interface import Array


class FieldSummary(NamedTuple):
    shape: tuple[int, ...]  # The shape of one item.
    dtype: str
    codec: str
    raw_bytes: int
    held_bytes: int  # Shared frames count for the first of the fields that share them.
    is_partner: bool  # Whether it shares the frames of an earlier field, as `next_obs` does.


@dataclass(frozen=True)
class SavedFile:
    kind: str
    format: int
    file_bytes: int
    stats: Stats
    fields: dict[str, FieldSummary]
    buffer: Any
    _columns: dict[str, Column]
    _rows: tuple[int, ...]  # The axes that every column has before an item's own.
    _oldest: int

    def items(self, name: str, indices: Sequence[int] | Array) -> Array:
        """One field of these items, 0 being the oldest, in its stored dtype."""
        places = (np.asarray(indices, np.int64) + self._oldest) % math.prod(self._rows)
        values = np.asarray(self._columns[name][np.unravel_index(places, self._rows)])
        is_text = self.fields[name].dtype == "text"
        return ring_of(self.buffer).table.texts.decode(values) if is_text else values


def inspect_file(path: FilePath, device: torch.device | str = "cpu") -> SavedFile:
    """Loads the file with every check that `load` makes."""
    path = os.path.expanduser(path)
    if os.path.isfile(os.path.join(path, "index")):
        raise FormatError("this folder holds a ShardedBuffer: inspect the file of each shard")
    state = archive.read(path)
    kind, dtypes = state.get("kind"), {}
    buffer: Any
    rows: tuple[int, ...]
    if kind == "TensorBuffer":
        ring = Ring.from_state(state, device)
        buffer, table = loaded_buffer(TensorBuffer, ring, state.get("extras", {})), ring.table
        columns, rows, oldest = table.named_columns(), (table.capacity,), ring.ids.start
        for leaf in table.schema.leaves if table.schema else ():
            dtypes[leaf.name] = "text" if leaf.is_text else str(leaf.dtype).removeprefix("torch.")
    else:
        buffer = _replay_class(state)._from_file(state, device)
        columns = buffer._saved_columns()
        rows, oldest = (buffer.buffer_size, buffer.n_envs), buffer.full * buffer.pos * buffer.n_envs
    stats = buffer.stats()
    fields, counted = {}, set()
    for name, column in columns.items():
        shape = column.shape[len(rows) :]
        raw = held = stats.items * math.prod(shape) * column.itemsize
        codec, is_partner = "plain", False
        if isinstance(column, CompressedArray):
            field, held = stored_field(column), stats.items * refs_of(column).itemsize
            codec, is_partner = field.codec.label, field in counted
            held += 0 if is_partner else field.held_bytes
            counted.add(field)
        dtype = dtypes.get(name, column.dtype.name)
        fields[name] = FieldSummary(shape, dtype, codec, raw, held, is_partner)
    size = os.path.getsize(path)
    return SavedFile(str(kind), state["format"], size, stats, fields, buffer, columns, rows, oldest)


def _replay_class(state: dict[str, Any]) -> Any:
    from torchxb import sb3

    for name in sb3.__all__:
        if name == state.get("kind") == getattr(getattr(sb3, name), "_KIND", None):
            return getattr(sb3, name)
    raise FormatError(f"the file holds a {snapshot.kind_of(state)}, not one buffer's items")
