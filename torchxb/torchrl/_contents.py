"""A table seen as a grid of steps, which takes and gives TorchRL's containers."""

import math
from collections.abc import Mapping
from functools import reduce
from typing import Any, Self

import numpy as np
import torch

from torchxb._core.options import Options
from torchxb._core.values import whole_number
from torchxb._io.archive import refusing_damage
from torchxb._store.store import Store
from torchxb._table.fields import Path, name_of
from torchxb._table.schema import Schema
from torchxb._table.table import Table
from torchxb.torchrl._containers import Outline, build, check_outline, outline_of, tensors_of
from torchxb.torchrl._rows import as_index, by_row
from torchxb.torchrl._streams import Streams, largest_pair
from torchxb.torchrl._views import Views
from torchxb_kernels.interface import Assignment, Refs

# The first write fixes the number of streams. It may hold only one worker's environments.
_FEWEST_STREAMS, _MOST_STREAMS = 64, 1 << 16


class Contents:
    """Has a row of the table for each place in `shape`.

    That is the storage's axes and any further batch axes of its items, so that whole trajectories
    which are stored as single items still share their frames. Methods take `rows` in any shape,
    and their callers hold the store's lock.
    """

    def __init__(self, store: Store, shape: tuple[int, ...], device: torch.device) -> None:
        self.table = Table(store, math.prod(shape), 1, device)
        self.shape = torch.Size(shape)
        self.outline: Outline = None
        self._used = 0  # one more than the highest row that has been written
        self._attach()

    def _attach(self) -> None:
        self._streams = Streams(self.table.streams if self.table.schema else _MOST_STREAMS)
        self.views = Views(self.table, self.shape, self._assign)
        # How many environments or steps lie side by side after the first axis.
        self._lanes = min(math.prod(self.shape[1:]), _MOST_STREAMS)

    def write(
        self, rows: Refs, data: Any, batch_axes: int, is_new: bool, updates: list[Assignment]
    ) -> None:
        """Stores `data` and commits `updates` with it. `is_new` is false for an assignment.

        As in a TensorDict, a field that it lacks is left alone, and a new one is zeros elsewhere.
        """
        tensors, table, schema = tensors_of(data), self.table, self.table.schema
        if schema is None:
            updates.append((self, "outline", outline_of(data, batch_axes)))
            schema = self._schema_of(tensors, batch_axes)
        elif not tensors.keys() <= schema.by_path.keys():
            new = {path: tensor for path, tensor in tensors.items() if path not in schema.by_path}
            added = self._schema_of(new, batch_axes)
            by_row(rows, tensors, [*schema.leaves, *added.leaves], not is_new)  # This checks them.
            table.add_fields(added, [(self, "outline", outline_of(data, batch_axes, self.outline))])
            schema = table.require_schema()
        self._write(schema, rows, tensors, is_new, updates)

    def _schema_of(self, tensors: Mapping[Path, torch.Tensor], batch_axes: int) -> Schema:
        if not tensors:
            raise ValueError("there is no tensor in the data")
        for path in tensors:
            for known in self.table.schema.by_path if self.table.schema else ():
                if path[: len(known)] == known[: len(path)]:
                    raise ValueError(
                        f"{name_of(path)!r} does not fit the stored field {name_of(known)!r}"
                    )
        root: dict[str, Any] = {}  # Its only member is the item, which may be a bare tensor.
        for path, tensor in tensors.items():
            *branch, last = "item", *path
            place = reduce(lambda members, key: members.setdefault(key, {}), branch, root)
            place[last] = tensor.new_empty(tensor.shape[batch_axes:], device="meta")
        return Schema.infer(root["item"], False, self.table.store.options)

    def _write(
        self,
        schema: Schema,
        rows: Refs,
        given: Mapping[Path, Any],
        is_new: bool,
        updates: list[Assignment],
    ) -> None:
        table = self.table
        at, values = by_row(rows, given, schema.leaves, may_repeat=not is_new)
        if table.schema and not (at and values):
            table.store.commit(updates)
            return
        self.views.freeze_copies()
        streams = self._streams.assign(values, largest_pair(schema), at, self._lanes)
        end = max(at, default=-1) + 1
        updates.append((self, "_used", used := max(self._used, end)))
        if table.schema is None:
            self._streams.limit = max(self._streams.used, self._lanes, _FEWEST_STREAMS)
            table.streams = self._streams.limit
        elif not is_new or len(values) < len(schema.leaves):
            by_column = {schema.by_path[path]: value for path, value in values.items()}
            table.rewrite(by_column, np.array(at, np.int64), streams, used, self._lane_of, updates)
            return
        table.write(schema, [*values.values()], as_index(at), streams, end < used, updates)

    def _lane_of(self, rows: Refs) -> Refs:
        return rows % self._lanes

    def _assign(self, path: Path, rows: Refs, value: Any) -> None:
        self._write(self.table.require_schema(), rows, {path: value}, False, [])

    def read(self, rows: Refs) -> Any:
        """These rows, decoded and on the device."""
        schema = self.table.require_schema()
        tensors = self.table.tensors(rows, schema.everything)
        return self._build(lambda path: tensors[schema.by_path[path]], rows.shape)

    def read_small_fields(self, rows: Refs) -> Any:
        """Like `read`, but decodes a compressed field only once it is used, or about to change."""
        return self._build(self.views.copies(rows).__getitem__, rows.shape)

    def view(self) -> Any:
        """Every row, with nothing decoded. In-place changes to it are stored."""
        return self._build(self.views.columns().__getitem__, self.shape)

    def _build(self, tensor_at: Any, batch: tuple[int, ...]) -> Any:
        return build(self.outline, tensor_at, torch.Size(batch), self.table.device)

    def clear(self, updates: list[Assignment]) -> None:
        """Frees the frames. The fields stay."""
        self.views.freeze_copies()
        replaced = self.table.columns
        self.table.clear([*updates, (self, "_used", 0)])
        self.views.move_to(self.views, replaced)

    def capture(self) -> dict[str, Any]:
        own = {"shape": list(self.shape), "outline": self.outline, "used": self._used}
        return self.table.capture(self._used) | own

    @classmethod
    def from_state(
        cls, state: dict[str, Any], device: torch.device, options: Options | None = None
    ) -> Self:
        """Takes over the arrays of `state`. Raises FormatError if it is damaged."""
        self = cls.__new__(cls)
        table = self.table = Table.from_state(state, device, options)
        with refusing_damage():
            self.shape = torch.Size(whole_number("shape", n, 1) for n in state["shape"])
            self.outline = state["outline"]
            self._used = whole_number("used", state["used"], 0, table.capacity)
            if math.prod(self.shape) != table.capacity or table.scales:
                raise ValueError("its shape does not fit its columns")
            if table.schema is not None:
                check_outline(self.outline, {x.path: x.shape for x in table.schema.leaves})
        self._attach()
        return self
