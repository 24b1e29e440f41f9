"""Copies a ring's items to another ring, whose capacity, streams or codecs may differ."""

import numpy as np

from torchxb._core.chunks import in_chunks, regroup
from torchxb._sampling.flags import flag_column
from torchxb._sampling.marks import CUT
from torchxb._tensor.ring import Ring


def copy_newest(source: Ring, target: Ring, boundary: str | None) -> None:
    """Fills an empty ring. An item that loses its successor gets an end, and `boundary` set."""
    table, schema, new_streams = source.table, source.table.schema, target.table.streams
    target.episode_index.has_declared_ends = source.episode_index.has_declared_ends
    if schema is None:
        return
    if boundary is not None:
        flag_column(schema, boundary)  # A wrong name is refused before the long copy.
    if target.table.store.is_growing:
        target.reserve(len(source))
    kept = source.positions[-target.table.capacity :]
    rows = np.arange(kept.start, kept.stop, dtype=np.int64) % table.capacity
    is_named, is_same = source.named_streams is not None, new_streams == table.streams
    streams = source.streams_of(rows) if is_named and not is_same else table.streams
    order, is_cut = regroup(len(rows), streams, new_streams)
    if target.table.store.is_growing:  # It also keeps the few oldest, which the cut leaves over.
        left_over = np.arange(len(rows) - len(order), dtype=np.int64)
        order, is_cut = np.append(left_over, order), np.append(left_over >= 0, is_cut)
    rows = rows[order]

    if is_same:  # An unnamed item's stream is `id % streams`, which the new ids must preserve.
        target.origin = (source.origin + kept.start) % new_streams
    target.table.copy_fields(table)
    item_bytes = sum(column.nbytes for column in table.columns) // table.capacity
    for chunk in in_chunks(len(rows), item_bytes, "Converting"):
        stream = source.streams_of(rows[chunk]) if is_named and is_same else None
        target.extend(table.read_stored(rows[chunk]), stream)
    marks = target.episode_index.marks(target.positions)
    marks.restore(source.episode_index.marks(source.positions).state(rows), len(rows))
    marks.record(np.flatnonzero(is_cut), CUT)
    if boundary is not None:
        leaf = schema.leaves[schema.column_of(boundary)]
        flags = target.table.named_columns()[boundary]
        flags[np.flatnonzero(is_cut)] = leaf.convert(np.ones(leaf.shape))
