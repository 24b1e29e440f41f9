"""A table seen as a grid of steps, which takes and gives TorchRL's containers."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from typing_extensions import Self

from torchxb._core.options import Options
from torchxb._core.values import whole_number
from torchxb._delivery.download import on_host
from torchxb._io.archive import refusing_damage
from torchxb._store.store import Store
from torchxb._table.containers import Outline, fill, is_non_tensor
from torchxb._table.leaf import Leaf
from torchxb._table.paths import Path, name_of
from torchxb._table.schema import Schema
from torchxb._table.table import Table
from torchxb.torchrl._containers import check_outline, fields_of, outline_of, wrap
from torchxb.torchrl._rows import as_index, by_row
from torchxb.torchrl._streams import MOST_STREAMS, Streams
from torchxb.torchrl._views import Views
from torchxb_kernels.interface import Assignment, Refs

# The first write fixes the number of streams. It may hold only one worker's environments.
_FEWEST_STREAMS = 64


class Contents:
    """Has a row of the table for each place in `shape`.

    That is the storage's axes and any further batch axes of its items, so that whole trajectories
    which are stored as single items still share their frames. Methods take `rows` in any shape,
    and their callers hold the store's lock.
    """

    def __init__(self, store: Store, shape: tuple[int, ...], device: torch.device) -> None:
        self.table = Table(store, math.prod(shape), 1, device)
        self.shape = torch.Size(shape)
        self._used = 0  # one more than the highest row that has been written
        self._attach()

    def _attach(self) -> None:
        limit = self.table.streams if self.table.schema else MOST_STREAMS
        self._streams = Streams(limit, self.shape)
        self.views = Views(self.table, self.shape, self._assign)

    def write(
        self, rows: Refs, data: Any, batch_axes: int, is_new: bool, updates: list[Assignment]
    ) -> None:
        """Stores `data` and commits `updates` with it. `is_new` is false for an assignment.

        As in a TensorDict, a field that it lacks is left alone, and a new one is zeros elsewhere.
        """
        given, table, schema = on_host(fields_of(data)), self.table, self.table.schema
        if schema is None:
            schema = self._schema_of(given, batch_axes, outline_of(data, batch_axes))
        elif not given.keys() <= schema.by_path.keys():
            new = {path: value for path, value in given.items() if path not in schema.by_path}
            added = self._schema_of(new, batch_axes, None)
            schema = schema.joined(added, outline_of(data, batch_axes, schema.outline))
            by_row(rows, given, schema.leaves, not is_new)  # This checks them.
            table.add_fields(added, schema)
        self._write(schema, rows, given, is_new, updates)

    def _schema_of(self, given: Mapping[Path, Any], batch_axes: int, outline: Outline) -> Schema:
        if not given:
            raise ValueError("there is no tensor in the data")
        for path in given:
            for known in self.table.schema.by_path if self.table.schema else ():
                if path[: len(known)] == known[: len(path)]:
                    raise ValueError(
                        f"{name_of(path)!r} does not fit the stored field {name_of(known)!r}"
                    )
        leaves = [Leaf.infer(path, value, batch_axes) for path, value in given.items()]
        return Schema.paired(leaves, self.table.store.options, outline)

    def _write(
        self,
        schema: Schema,
        rows: Refs,
        given: Mapping[Path, Any],
        is_new: bool,
        updates: list[Assignment],
    ) -> None:
        at, values = by_row(rows, given, schema.leaves, may_repeat=not is_new)
        self.put(schema, at, values, self._streams.assign(schema, values, at), is_new, updates)

    def put(
        self,
        schema: Schema,
        at: list[int],
        values: Mapping[Path, Any],
        streams: Refs,
        is_new: bool,
        updates: list[Assignment],
    ) -> None:
        """Stores what `by_row` gave, which another process may since have encoded."""
        table = self.table
        if table.schema and not (at and values):
            table.store.commit(updates)
            return
        self.views.freeze_copies()
        end = max(at, default=-1) + 1
        updates.append((self, "_used", used := max(self._used, end)))
        if table.schema is None:
            table.streams = max(self._streams.used, self._streams.lanes, _FEWEST_STREAMS)
            self._streams.limit = table.streams
        elif not is_new or len(values) < len(schema.leaves):
            by_column = {schema.by_path[path]: value for path, value in values.items()}
            rows = np.array(at, np.int64)
            table.rewrite(by_column, rows, streams, used, self._streams.lanes_of, updates)
            return
        table.write(schema, [*values.values()], as_index(at), streams, end < used, updates)

    def _assign(self, path: Path, rows: Refs, value: Any) -> None:
        self._write(self.table.require_schema(), rows, {path: value}, False, [])

    def read(self, rows: Refs) -> Any:
        """These rows, decoded and on the device."""
        return self._build(self.table.tensors(rows, self.table.select(None)), rows.shape)

    def read_small_fields(self, rows: Refs) -> Any:
        """Like `read`, but decodes a compressed field only once it is used, or about to change."""
        return self._build(self.views.copies(rows), rows.shape)

    def view(self) -> Any:
        """Every row, with nothing decoded. In-place changes to it are stored."""
        return self._build(self.views.columns(), self.shape)

    def view_at(self, length: int, index: Any) -> Any:
        """`view()[:length][index]`, for containers that cannot be indexed. Text is a copy."""
        views = [column[:length][index] for column in self.views.columns()]
        rows = torch.empty(self.shape, device="meta")[:length][index]
        return self._build([x.tolist() if is_non_tensor(x) else x for x in views], rows.shape)

    def _build(self, values: list[Any], rows: tuple[int, ...]) -> Any:
        return fill(self.table.select(None).tree, values, partial(wrap, rows, self.table.device))

    def clear(self, updates: list[Assignment]) -> None:
        """Frees the frames. The fields stay."""
        self.views.freeze_copies()
        replaced = self.table.columns
        self.table.clear([*updates, (self, "_used", 0)])
        self.views.move_to(self.views, replaced)

    def capture(self) -> dict[str, Any]:
        own: dict[str, Any] = {"shape": list(self.shape), "used": self._used, "outline": None}
        if schema := self.table.schema:  # In this kind of file, the outline stands at the top.
            own |= {"schema": schema.fields_to_json(), "outline": schema.outline}
        return self.table.capture(self._used) | own

    @classmethod
    def from_state(
        cls, state: dict[str, Any], device: torch.device, options: Options | None = None
    ) -> Self:
        """Takes over the arrays of `state`. Raises FormatError if it is damaged."""
        self = cls.__new__(cls)
        with refusing_damage():
            described = state["schema"] and {"fields": state["schema"], "outline": state["outline"]}
        table = self.table = Table.from_state(state | {"schema": described}, device, options)
        with refusing_damage():
            self.shape = torch.Size(whole_number("shape", n, 1) for n in state["shape"])
            self._used = whole_number("used", state["used"], 0, table.capacity)
            if math.prod(self.shape) != table.capacity or table.scales:
                raise ValueError("its shape does not fit its columns")
            if table.schema is not None:
                check_outline(state["outline"], {x.path: x for x in table.schema.leaves})
        self._attach()
        return self
