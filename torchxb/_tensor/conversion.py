"""Copies a ring's items to another ring, whose capacity, streams or codecs may differ."""

import numpy as np

from torchxb._core.chunks import in_chunks, regroup
from torchxb._tensor.ring import Ring


def copy_newest(source: Ring, target: Ring, boundary: str | None) -> None:
    """Fills an empty ring. Sets the `boundary` field of each item that loses its successor."""
    table, schema, new_streams = source.table, source.table.schema, target.table.streams
    if schema is None:
        return
    if boundary is not None:
        table.flags(boundary)  # A wrong name is refused before the long copy.
    kept = source.positions[-target.table.capacity :]
    rows = np.arange(kept.start, kept.stop, dtype=np.int64) % table.capacity
    is_named, is_same = source.named_streams is not None, new_streams == table.streams
    streams = source.streams_of(rows) if is_named and not is_same else table.streams
    order, is_cut = regroup(len(rows), streams, new_streams)
    rows = rows[order]

    if is_same:  # An unnamed item's stream is `id % streams`, which the new ids must preserve.
        target.origin = (source.origin + kept.start) % new_streams
    target.stop_checking_streams()
    target.extend(table.read_stored(rows[:0]))  # This fixes the fields, even with no items.
    # The target pairs its fields afresh, so its columns may be in another order.
    column_of = target.table.require_schema().column_of
    target.table.scales = {column_of(schema.names[c]): scale for c, scale in table.scales.items()}
    item_bytes = sum(column.nbytes for column in table.columns) // table.capacity
    for chunk in in_chunks(len(rows), item_bytes, "Converting"):
        stream = source.streams_of(rows[chunk]) if is_named and is_same else None
        target.extend(table.read_stored(rows[chunk]), stream)
    target.ragged_at = len(rows) - 1 if source.ragged_at >= kept.start else -1
    target.first_turn = source.first_turn if is_same else 0
    if boundary is not None:
        leaf = schema.leaves[schema.column_of(boundary)]
        target.table.flags(boundary)[np.flatnonzero(is_cut)] = leaf.convert(np.ones(leaf.shape))
