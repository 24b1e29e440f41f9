"""Replaces fields of stored items, and keeps their frames shared.

Note [Rewritten frames]
An item that is rewritten on its own shares no frames with its neighbours, and starts from a new
key, so it can take ten times the bytes that it would in order. The store reclaims dead records, but
these are live. So for each byte that updates write, a sweep encodes a few bytes' worth of the field
again, oldest item first and round and round. What updates can write between two of its passes is
then a fraction of the field. A field that gains nothing from order, such as a latent state, is
swept only enough to notice if that changes.
"""

import math
from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from torchxb._core.array import CompressedArray
from torchxb._core.disk import DirectoryError
from torchxb._tensor.ring import Ring, Sweep
from torchxb_kernels.interface import Array, Refs

_BYTES_SWEPT_A_BYTE = 5  # This leaves MsPacman at about 1.5 times its fresh size.
_BYTES_SWEPT_IN_VAIN = 1 / 16  # the same for a field that gains nothing from order
_FREE_BYTES = 1 << 20  # Nothing is swept until this much is owed.
_STEPS_A_RUN = 128  # Each stream starts a run of the sweep with a key and a whole stack.
_MOST_RUN_BYTES = 1 << 26  # decoded


def update(ring: Ring, ids: Refs, values: Mapping[int, Array]) -> None:
    """Writes a value for each id to some columns. No id may be one that was never issued."""
    table, schema = ring.table, ring.table.require_schema()
    # In order of id, consecutive items share frames. Reversed, the first of equal ids is the last.
    unique, from_end = np.unique(ids.reshape(-1)[::-1], return_index=True)
    is_stored = unique >= ring.ids.start
    unique, picked = unique[is_stored], ids.size - 1 - from_end[is_stored]
    if not len(unique):
        return
    rows, changed = ring.rows_of(unique), {}
    for c, value in values.items():
        changed[c] = value.reshape(ids.size, *schema.leaves[c].shape)[picked]
    groups = [g for g in schema.groups if isinstance(table.columns[g[0]], CompressedArray)]
    groups = [group for group in groups if _changes(ring, rows, group, changed)]
    if not changed:
        return
    ring.windows.invalidate([schema.names[c] for c in changed], int(unique[0]) - ring.origin)
    before = [_bytes_encoded(ring, group) for group in groups]
    table.rewrite(changed, rows, ring.streams_of(rows), len(ring))
    for group, encoded in zip(groups, before, strict=True):
        pages = table.columns[group[0]]._field.pages
        if pages.mapped_bytes > pages.memory_bytes:
            continue  # A sweep would bring more from the file into memory than it could save.
        # The update stands, even if there is no room to tidy up.
        with suppress(MemoryError, DirectoryError):
            _sweep(ring, group, _bytes_encoded(ring, group) - encoded, len(rows))


def _changes(ring: Ring, rows: Refs, group: list[int], values: dict[int, Array]) -> bool:
    """Whether `values` differ from what a group of columns holds. If not, removes them."""
    given = [c for c in group if c in values]
    for some in (slice(1), slice(1, None)) if given else ():  # Usually the first row tells.
        stored = zip(given, ring.table.arrays(rows[some], given), strict=True)
        if any(old.tobytes() != values[c][some].tobytes() for c, old in stored):
            return True
    for c in given:
        del values[c]
    return False


def _bytes_encoded(ring: Ring, group: list[int]) -> int:
    encoded: int = ring.table.columns[group[0]]._field.bytes_encoded
    return encoded


def _sweep(ring: Ring, group: list[int], written: int, items: int) -> None:
    """Follows an update of `items` that took `written` bytes. See Note [Rewritten frames]."""
    table, stored, sweep = ring.table, ring.positions, ring.sweeps.setdefault(group[0], Sweep())
    is_in_vain = len(group) == 1 and math.isclose(written, items * sweep.bytes_an_item, rel_tol=0.2)
    sweep.owed_bytes += written * (_BYTES_SWEPT_IN_VAIN if is_in_vain else _BYTES_SWEPT_A_BYTE)
    item_bytes = len(group) * table.columns[group[0]].nbytes // table.capacity
    run, left = min(_STEPS_A_RUN * table.streams, len(stored)), len(stored)
    piece = max(1, min(run, _MOST_RUN_BYTES // item_bytes))
    # A run is swept whole, with no other write in between that would end its streams' sharing.
    while left > 0 and sweep.owed_bytes > max(_FREE_BYTES, run * sweep.bytes_an_item):
        first = sweep.position if sweep.position in stored else stored.start
        positions, encoded = (
            range(first, min(first + run, stored.stop)),
            _bytes_encoded(ring, group),
        )
        for at in positions[::piece]:
            rows = np.arange(at, min(at + piece, positions.stop), dtype=np.int64) % table.capacity
            values = dict(zip(group, table.arrays(rows, group), strict=True))
            table.rewrite(values, rows, ring.streams_of(rows), len(stored))
        swept = _bytes_encoded(ring, group) - encoded
        sweep.position, sweep.owed_bytes = positions.stop, sweep.owed_bytes - swept
        sweep.bytes_an_item += (swept / len(positions) - sweep.bytes_an_item) * len(positions) / run
        left -= len(positions)
    if left <= 0:  # A whole pass has left every item in order.
        sweep.owed_bytes = 0
