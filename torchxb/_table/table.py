"""A table of typed columns on a store, which reads and writes any rows and has no cursor."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from typing_extensions import Self

from torchxb._core.options import Options
from torchxb._core.stats import Stats
from torchxb._core.values import whole_number
from torchxb._io import snapshot
from torchxb._io.archive import refusing_damage
from torchxb._store.general_write import RowSpec
from torchxb._store.store import Store
from torchxb._table.fields import Fields, Selection
from torchxb._table.moments import Scale
from torchxb._table.schema import Schema
from torchxb._table.texts import Texts
from torchxb_kernels.interface import Array, Assignment, Refs, Rows

MOST_ITEMS = 1 << 62


class Table:
    """Has `capacity` rows, and a column for each field. The first write fixes the fields.

    The table does not know which rows are in use. Whoever does holds `store.lock` around
    each call, so that this knowledge and the rows change together.
    """

    def __init__(self, store: Store, capacity: int, streams: int, device: torch.device) -> None:
        self.store = store
        self.capacity = whole_number("capacity", capacity, 1, MOST_ITEMS)
        self.streams = whole_number("streams", streams, 1, snapshot.MAX_STREAMS)
        self.device = device
        self.schema: Schema | None = None
        self.columns: list[Any] = []  # in the order of the schema's leaves
        self.texts = Texts()
        self.scales: dict[int, Scale] = {}  # for the columns that are normalised when read
        # This is set while another process's call is served, and packs what `finish` would decode.
        self.finish_elsewhere: Callable[..., tuple[Any, list[torch.Tensor]]] | None = None

    def require_schema(self) -> Schema:
        if self.schema is None:
            raise ValueError("the buffer has no fields yet: add() or extend() first")
        return self.schema

    def named_columns(self) -> dict[str, Any]:
        return dict(zip(self.schema.names if self.schema else [], self.columns, strict=True))

    def write(
        self,
        schema: Schema,
        values: list[Any],
        rows: Rows,
        streams: Refs,
        wrapped: bool,
        cursor_updates: list[Assignment],
        stream_column: Array | None = None,
    ) -> None:
        """Writes a value for each column, as `Store.write` does.

        `schema` is the table's own, or for the first write the one that it is to have. A
        `stream_column` is the caller's, and gets each row's stream in the same commit.
        """
        spec, columns = schema.row_spec, self.columns
        if not columns or schema.widening:
            columns = self._columns_for(schema, values, cursor_updates)
        if not len(streams):  # An empty batch still fixes the fields.
            if not self.columns:
                self.store.commit([(self, "schema", schema), (self, "columns", columns)])
            return
        if schema.texts:
            values = self.texts.encode(schema.texts, columns, values, rows)
            last = rows.stop - 1 if isinstance(rows, slice) else int(np.max(rows))
            spec = self._with_text_bytes(spec, self.capacity if wrapped else last + 1)
        if stream_column is not None:
            numbers = streams.astype(stream_column.dtype)
            values = [*values, numbers.reshape(()) if isinstance(rows, int) else numbers]
            spec, columns = spec._replace(names=[*spec.names, "stream"]), [*columns, stream_column]
        self.store.write(spec, columns, values, rows, streams, wrapped, cursor_updates)

    def rewrite(
        self,
        values: Mapping[int, Array],
        rows: Refs,
        streams: Refs,
        items: int,
        streams_of: Callable[[Refs], Refs] = np.zeros_like,
        cursor_updates: Sequence[Assignment] = (),
    ) -> None:
        """Replaces these distinct rows of some columns, as `Store.rewrite` does."""
        schema, listed = self.require_schema(), [*map(values.get, range(len(self.columns)))]
        updates = [*cursor_updates]
        columns = self._columns_for(schema, listed, updates)
        spec = schema.row_spec
        if schema.texts:
            listed = self.texts.encode(schema.texts, columns, listed, rows)
            spec = self._with_text_bytes(spec, items)
        self.store.rewrite(spec, columns, listed, rows, streams, items, updates, streams_of)

    def _with_text_bytes(self, spec: RowSpec, items: int) -> RowSpec:
        """Has the budget count the texts. It takes `other_bytes` to be spread over all the rows."""
        return spec._replace(other_bytes=self.texts.nbytes * self.capacity // items)

    def _columns_for(
        self, schema: Schema, values: list[Any], updates: list[Assignment]
    ) -> list[Any]:
        """The columns to write to, which are new for a first write or where a field widens.

        New ones become the table's only when `updates` are committed.
        """
        schema = self.schema or schema
        columns = self.columns or schema.new_columns(self.store, self.capacity, self.streams)
        given = (c for c in schema.widening if values[c] is not None)
        if fractional := [c for c in given if values[c].dtype.kind == "f"]:
            narrow, schema = schema, schema.widened(fractional)
            columns = [
                column if old == new else _as_floats(old.name, column)
                for column, old, new in zip(columns, narrow.leaves, schema.leaves, strict=True)
            ]
        if columns is not self.columns:
            updates += [(self, "schema", schema), (self, "columns", columns)]
        return columns

    def add_fields(self, added: Schema, schema: Schema) -> None:
        """Adds columns of zeros for new fields. `schema` has the table's own and then those."""
        columns = self.columns + added.empty_columns(self.store, self.capacity, self.streams)
        self.store.commit([(self, "schema", schema), (self, "columns", columns)])

    def clear(self, cursor_updates: list[Assignment]) -> None:
        """Makes every row zeros again, together with the assignments of `cursor_updates`."""
        if self.schema is not None:
            columns = self.schema.new_columns(self.store, self.capacity, self.streams)
            emptied = (self, "columns", columns), (self, "texts", Texts())
            self.store.commit([*cursor_updates, *emptied])
            self.store.delivery.release_pinned()

    def copy_fields(self, other: "Table") -> None:
        """Gives a new table the fields and the scales of another."""
        theirs = other.require_schema()
        self.schema = schema = theirs.for_options(self.store.options)
        self.columns = schema.new_columns(self.store, self.capacity, self.streams)
        self.scales = {schema.column_of(theirs.names[c]): s for c, s in other.scales.items()}

    def select(self, fields: Fields) -> Selection:
        schema = self.schema or self.require_schema()
        return schema.everything if fields is None else schema.select(fields)

    def read(self, rows: Refs, chosen: Selection) -> Any:
        """These rows as a batch: normalised, on the device, and nested like an item."""
        if self.finish_elsewhere:
            return self.gather(rows, chosen, ())[0]
        return chosen.nest(self.tensors(rows, chosen))

    def tensors(self, rows: Refs, chosen: Selection) -> list[Any]:
        """A tensor for each chosen column, or for text a list."""
        if chosen.texts:
            return self._decoded(self.take(rows, chosen.columns), chosen)
        columns = self.columns
        if len(chosen.columns) < len(columns):
            columns = [columns[c] for c in chosen.columns]
        tensors = self.store.tensors(columns, self.device, [rows])
        return self._finished(chosen, tensors) if self.scales or chosen.views else tensors

    def take(self, rows: Refs, columns: list[int]) -> list[Any]:
        """These rows of some columns, as `Store.take` gives them, but text in arrays of objects."""
        batch = self.store.take([self.columns[c] for c in columns], (rows,))
        for c in self.require_schema().texts:
            if c in columns:
                batch[columns.index(c)] = self.texts.decode(batch[columns.index(c)])
        return batch

    def gather(
        self, rows: Refs | list[Refs], chosen: Selection, extra: Sequence[Array]
    ) -> tuple[Any, list[torch.Tensor]]:
        """Like `read`, with `extra` arrays in the same upload. A list has each column's rows."""
        if isinstance(rows, list):
            batch = [self.take(at, [c])[0] for c, at in zip(chosen.columns, rows, strict=True)]
        else:
            batch = self.take(rows, chosen.columns)
        return (self.finish_elsewhere or self.finish)(batch, chosen, extra)

    def finish(
        self, batch: list[Any], chosen: Selection, extra: Sequence[Array]
    ) -> tuple[Any, list[torch.Tensor]]:
        """Decodes what `take` gave. It needs no columns, so another process's table can do it."""
        values = self._decoded([*batch, *extra], chosen)
        return chosen.nest(values), values[len(batch) :]

    def _decoded(self, batch: list[Any], chosen: Selection) -> list[Any]:
        numbers = [column for at, column in enumerate(batch) if at not in chosen.texts]
        values: list[Any] = self.store.tensors(numbers, self.device) if numbers else []
        for at in chosen.texts:
            values.insert(at, batch[at].tolist())
        return self._finished(chosen, values)

    def _finished(self, chosen: Selection, tensors: list[Any]) -> list[Any]:
        tensors = chosen.typed(tensors)
        for at, c in enumerate(chosen.columns) if self.scales else ():
            if c in self.scales:
                tensors[at] = self.scales[c].apply(tensors[at])
        return tensors

    def arrays(self, rows: Refs, columns: Iterable[int]) -> list[Array]:
        """These rows of some columns, on the host and as they are stored."""
        return self.store.decode(self.store.take([self.columns[c] for c in columns], (rows,)))

    def read_stored(self, rows: Refs) -> Any:
        """These rows as they were written: on the host, and not normalised."""
        chosen = self.require_schema().everything
        arrays = self.store.decode(self.take(rows, chosen.columns))
        values = [array if array.dtype == object else torch.from_numpy(array) for array in arrays]
        return chosen.nest(chosen.typed(values))

    def normalize(self, field: str, mean: Any, std: Any) -> None:
        """Sets the scale of a field and its partners. A `mean` of None removes it."""
        schema = self.require_schema()
        both = schema.with_partner(schema.column_of(field))
        kept = {c: scale for c, scale in self.scales.items() if c not in both}
        added = {} if mean is None else {c: Scale(schema.leaves[c], mean, std) for c in both}
        self.scales = kept | added

    def stats(self, items: int) -> Stats:
        """The sizes, given that the first `items` rows are in use."""
        named = self.named_columns()
        stats = self.store.stats(self.columns, named, items, self.capacity, self.device)
        self.texts.settle()
        held = self.texts.nbytes
        # Texts that mostly repeat are taken to be all that there will be.
        full = held if 2 * len(self.texts) <= items else held * self.capacity // max(items, 1)
        return replace(
            stats, held_bytes=stats.held_bytes + held, projected_bytes=stats.projected_bytes + full
        )

    def capture(self, end: int) -> dict[str, Any]:
        """The table as `snapshot.capture` gives a store. No row from `end` on has been written."""
        return snapshot.capture(self.store, self.named_columns(), end) | {
            "capacity": self.capacity,
            "streams": self.streams,
            "schema": self.schema and self.schema.to_json(),
            "texts": self.texts.state() if self.schema and self.schema.texts else None,
            "scales": {
                self.require_schema().names[c]: {"mean": scale.mean, "std": scale.std}
                for c, scale in self.scales.items()
            },
        }

    @classmethod
    def from_state(
        cls, state: dict[str, Any], device: torch.device, options: Options | None = None
    ) -> Self:
        """Takes over the arrays of `state`. Raises FormatError if it is damaged."""
        store, columns = snapshot.load(state, options=options)
        with refusing_damage():
            table = cls(store, state["capacity"], state["streams"], device)
            if columns or state["schema"] is not None:
                schema = table.schema = Schema.from_json(state["schema"])
                table.columns = schema.loaded_columns(columns, table.capacity, table.streams)
                table.texts = Texts.from_state(state["texts"]) if schema.texts else table.texts
            for name, scale in state["scales"].items():
                schema = table.require_schema()
                c = schema.column_of(name)
                table.scales[c] = Scale(schema.leaves[c], scale["mean"], scale["std"])
            for c, scale in list(table.scales.items()):  # Format 2 left some partners out.
                for other in schema.with_partner(c):
                    if schema.leaves[other].shape == schema.leaves[c].shape:
                        table.scales.setdefault(other, scale)
        return table


def _as_floats(name: str, column: Any) -> Array:
    """A float64 copy of a column of integers. Rows that were never written stay untouched."""
    floats, places = np.zeros(column.shape, np.float64), np.nonzero(column)
    floats[places] = values = column[places]
    if (too_large := (values > 2**53) | (values < -(2**53))).any():
        raise ValueError(
            f"{name!r} holds {values[too_large][0]}, so it cannot become float64 to take a fraction"
        )
    return floats
