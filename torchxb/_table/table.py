"""A table of typed columns on a store, which reads and writes any rows and has no cursor."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch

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
        self.scales: dict[int, Scale] = {}  # for the columns that are normalised when read
        # This is set while another process's call is served, and packs what `finish` would decode.
        self.finish_elsewhere: Callable[..., tuple[Any, list[torch.Tensor]]] | None = None

    def require_schema(self) -> Schema:
        if self.schema is None:
            raise ValueError("the buffer has no fields yet: add() or extend() first")
        return self.schema

    def named_columns(self) -> dict[str, Any]:
        return dict(zip(self.schema.names if self.schema else [], self.columns, strict=True))

    def flags(self, name: str) -> Any:
        """The column of a field that marks the ends of episodes."""
        if not isinstance(name, str):
            raise TypeError(f"boundary must be the name of one field, not {name!r}")
        column = self.named_columns().get(name)
        if column is None or column.size != self.capacity:
            raise ValueError(
                f"boundary={name!r} must name a field with one value an item, or be None. "
                f"The fields are {self.require_schema().names}"
            )
        return column

    def boundaries(self, boundary: Fields) -> dict[str, Callable[[Refs], Array]]:
        """Checks a `boundary=` argument. Returns, by name, what reads each flag at given rows."""
        names: Any = boundary
        if isinstance(boundary, str):
            names = [boundary]
        elif not isinstance(boundary, Iterable):
            names = [boundary] if boundary else []
        readers = {}
        for name in names:
            if not isinstance(name, str):
                raise TypeError(
                    f"boundary is a field's name, a list of names or None, not {boundary!r}"
                )
            readers[name] = self._flag_reader(name)
        return readers

    def _flag_reader(self, name: str) -> Callable[[Refs], Array]:
        take: Callable[[Refs], Array] = self.flags(name).take
        schema = self.require_schema()
        leaf = schema.leaves[schema.column_of(name)]
        if not leaf.is_reinterpreted:
            return take
        # The column holds bits, and those of -0.0 are not zero.
        return lambda rows: torch.from_numpy(take(rows)).view(leaf.dtype).bool().numpy()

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
        if stream_column is not None:
            numbers = streams.astype(stream_column.dtype)
            values = [*values, numbers.reshape(()) if isinstance(rows, int) else numbers]
            spec, columns = RowSpec([*spec.names, "stream"]), [*columns, stream_column]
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
        self.store.rewrite(
            schema.row_spec, columns, listed, rows, streams, items, updates, streams_of
        )

    def receive(
        self,
        schema: Schema,
        values: list[Any],
        rows: Refs,
        wrapped: bool,
        cursor_updates: list[Assignment],
    ) -> None:
        """Like `write`, for values that another process has encoded."""
        self.write(schema, values, rows, np.zeros_like(rows), wrapped, cursor_updates)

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

    def add_fields(self, added: Schema, updates: list[Assignment]) -> None:
        """Adds columns of zeros, for fields that the table does not have yet."""
        schema = Schema.from_json(self.require_schema().to_json() + added.to_json())
        columns, specs = self.columns.copy(), added.field_specs(self.capacity, self.streams)
        for spec, group in zip(specs, added.groups, strict=True):
            columns += self.store.new_columns(spec, (self.capacity,), len(group))
        named = dict(zip(self.require_schema().names + added.names, columns, strict=True))
        columns = [named[name] for name in schema.names]
        self.store.commit([*updates, (self, "schema", schema), (self, "columns", columns)])

    def clear(self, cursor_updates: list[Assignment]) -> None:
        """Makes every row zeros again, together with the assignments of `cursor_updates`."""
        if self.schema is not None:
            columns = self.schema.new_columns(self.store, self.capacity, self.streams)
            self.store.commit([*cursor_updates, (self, "columns", columns)])

    def select(self, fields: Fields) -> Selection:
        schema = self.schema or self.require_schema()
        return schema.everything if fields is None else schema.select(fields)

    def read(self, rows: Refs, chosen: Selection) -> Any:
        """These rows as a batch: normalised, on the device, and nested like an item."""
        if self.finish_elsewhere:
            return self.gather(rows, chosen, ())[0]
        return chosen.nest(self.tensors(rows, chosen))

    def tensors(self, rows: Refs, chosen: Selection) -> list[torch.Tensor]:
        """A tensor for each chosen column."""
        columns = self.columns
        if len(chosen.columns) < len(columns):
            columns = [columns[c] for c in chosen.columns]
        tensors = self.store.tensors(columns, self.device, [rows])
        return self._finished(chosen, tensors) if self.scales or chosen.views else tensors

    def gather(
        self, rows: Refs | list[Refs], chosen: Selection, extra: Sequence[Array]
    ) -> tuple[Any, list[torch.Tensor]]:
        """Like `read`, with `extra` arrays in the same upload. A list has each column's rows."""
        store, columns = self.store, [self.columns[c] for c in chosen.columns]
        if isinstance(rows, list):
            batch = [store.take([c], (at,))[0] for c, at in zip(columns, rows, strict=True)]
        else:
            batch = store.take(columns, (rows,))
        return (self.finish_elsewhere or self.finish)(batch, chosen, extra)

    def finish(
        self, batch: list[Any], chosen: Selection, extra: Sequence[Array]
    ) -> tuple[Any, list[torch.Tensor]]:
        """Decodes what `gather` took. It needs no columns, so another process's table can do it."""
        tensors = self._finished(chosen, self.store.tensors([*batch, *extra], self.device))
        return chosen.nest(tensors), tensors[len(batch) :]

    def _finished(self, chosen: Selection, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        tensors = chosen.typed(tensors)
        for at, c in enumerate(chosen.columns) if self.scales else ():
            if c in self.scales:
                tensors[at] = self.scales[c].apply(tensors[at])
        return tensors

    def arrays(self, rows: Refs, columns: Iterable[int]) -> list[Array]:
        """These rows of some columns, on the host and as they are stored."""
        return self.store.decode(self.store.take([self.columns[c] for c in columns], (rows,)))

    def holds(self, rows: Refs, values: Mapping[int, Array]) -> bool:
        """Whether these rows of some columns already have exactly these bytes."""
        return all(
            old.tobytes() == values[c][some].tobytes()
            for some in (slice(1), slice(1, None))  # Usually the first row already differs.
            for c, old in zip(values, self.arrays(rows[some], values), strict=True)
        )

    def read_stored(self, rows: Refs) -> Any:
        """These rows as they were written: on the host, and not normalised."""
        chosen = self.require_schema().everything
        arrays = self.arrays(rows, chosen.columns)
        return chosen.nest(chosen.typed([torch.from_numpy(array) for array in arrays]))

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
        return self.store.stats(self.columns, named, items, self.capacity, self.device)

    def state(self, for_file: bool, end: int) -> dict[str, Any]:
        return self.capture(end) if for_file else snapshot.in_memory(self.capture(end))

    def capture(self, end: int) -> dict[str, Any]:
        """The table as `snapshot.capture` gives a store. No row from `end` on has been written."""
        return snapshot.capture(self.store, self.named_columns(), end) | {
            "capacity": self.capacity,
            "streams": self.streams,
            "schema": self.schema and self.schema.to_json(),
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
