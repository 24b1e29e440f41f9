"""Encodes items in the process that made them, for a buffer that another process holds."""

from typing import Any

import numpy as np
import torch

from torchxb._core.options import Options, OptionValues
from torchxb._sampling.streams import stream_numbers
from torchxb._store.store import Store
from torchxb._store.transfer import Sender
from torchxb._table.schema import Schema, is_empty_list
from torchxb_kernels.interface import Array, Refs


def host_options(options: Options) -> OptionValues:
    """The options for a process that decodes on no device, and keeps next to nothing."""
    backend = options.backend if options.backend in ("native", "numpy") else "auto"
    return {"codec": options.codec, "backend": backend}


def as_batch(
    schema: Schema | None, items: Any, is_batch: bool, options: Options
) -> tuple[Schema, list[Array]] | None:
    """Checks an item or a batch. Returns its fields, and a batch of values for each column.

    With no `schema` the items fix the fields. An empty list cannot, and the result is then None.
    """
    if schema is None:
        if is_batch and is_empty_list(items):
            return None
        schema = Schema.infer(items, is_batch, options)
    values = schema.flatten(items, is_batch)
    return schema, values if is_batch else [value[None] for value in values]


class Writer:
    """Keeps each stream's last frames, so that they stay shared from one write to the next."""

    def __init__(self, schema: Schema, options: Options, streams: int) -> None:
        """Raises ValueError if the options do not fit the fields."""
        self.written = 0  # how many items have been stored, which its user counts
        self._streams = streams
        store = Store(Options(**host_options(options)), torch.device("cpu"))
        self._sender = Sender(schema.new_columns(store, 1, streams))

    def streams_of(self, count: int, stream: Any) -> Refs:
        """Checks a `stream=` argument for the next items. By default the streams take turns."""
        if stream is not None:
            return stream_numbers(stream, count, self._streams)
        return np.arange(self.written, self.written + count, dtype=np.int64) % self._streams

    def encode(self, values: list[Array], streams: Refs) -> list[Any]:
        """Turns an array for each column into values for `Ring.receive`."""
        return self._sender.encode(values, streams)
