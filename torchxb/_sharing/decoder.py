"""Decodes batches in the process that wants them, for a buffer that another process holds."""

from collections.abc import Mapping
from typing import Any

import torch

from torchxb._store.store import Store
from torchxb._table.moments import Scale
from torchxb._table.schema import Schema
from torchxb._table.table import Table


def decoded(
    store: Store,
    device: torch.device,
    schema: Schema,
    columns: list[int],
    unpacked: list[Any],
    scales: Mapping[int, Scale] | None = None,
) -> list[Any]:
    """Returns a batch of these columns, nested like an item, and then any extra tensors.

    `unpacked` has the values of each of the columns, and then the extra arrays. The store holds no
    items, and only decodes.
    """
    table = Table(store, 1, 1, device)
    table.schema, table.scales = schema, dict(scales or {})
    chosen = schema.select([schema.names[c] for c in columns])
    with store.lock:
        batch, extra = table.finish(unpacked[: len(columns)], chosen, unpacked[len(columns) :])
    return [batch, *extra]
