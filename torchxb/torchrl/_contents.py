"""A table seen as a grid of steps, which takes and gives TorchRL's containers."""

import math
from collections.abc import Mapping
from functools import cached_property, partial, reduce
from typing import Any, Self
from weakref import WeakSet

import numpy as np
import torch

from torchxb._core.array import Column
from torchxb._core.options import Options
from torchxb._core.values import whole_number
from torchxb._io.archive import refusing_damage
from torchxb._store.store import Store
from torchxb._table.fields import Fields, Path, name_of
from torchxb._table.leaf import Leaf
from torchxb._table.schema import Schema
from torchxb._table.table import Table
from torchxb.torchrl._containers import Outline, build, check_outline, outline_of, tensors_of
from torchxb.torchrl._deferred import DeferredTensor, Source
from torchxb.torchrl._streams import Streams, largest_pair
from torchxb_kernels.interface import Array, Refs, Rows

# The first write fixes the number of streams. It may hold only one worker's environments.
_FEWEST_STREAMS, _MOST_STREAMS = 64, 1 << 16


class Contents:
    """Has a row of the table for each place in `shape`.

    That is the storage's axes and any further batch axes of its items, so that whole trajectories
    which are stored as single items still share their frames. Methods take the `rows` that indexing
    `grid` gives, in any shape.
    """

    def __init__(self, store: Store, shape: tuple[int, ...], device: torch.device) -> None:
        self.table = Table(store, math.prod(shape), 1, device)
        self.shape = torch.Size(shape)
        self.outline: Outline = None
        self._used = 0  # one more than the highest row that has been written
        self._attach()

    def _attach(self) -> None:
        self._streams = Streams(self.table.streams if self.table.schema else _MOST_STREAMS)
        self._copies: WeakSet[Source] = WeakSet()  # those that must be frozen before a write
        self._viewed: list[tuple[torch.Tensor, int]] = []  # `view`'s plain tensors, and addresses
        # How many environments or steps lie side by side after the first axis.
        self._lanes = min(math.prod(self.shape[1:]), _MOST_STREAMS)
        self._note_columns()

    def _note_columns(self) -> None:
        schema = self.table.schema
        self.columns = {leaf.path: c for c, leaf in enumerate(schema.leaves if schema else ())}
        self._pair = largest_pair(schema) if schema else None

    @cached_property
    def grid(self) -> torch.Tensor:
        with torch.inference_mode(False):
            return torch.arange(self.table.capacity, device="cpu").view(self.shape)

    def rows_at(self, index: Any) -> Refs:
        """The rows that an index names. A writer's index needs no look at the `grid`."""
        outer: tuple[int, ...]
        if type(index) is int and 0 <= index < self.shape[0]:
            first, outer = index, ()
        elif places := consecutive(index, self.shape[0]):
            first, outer = places.start, (len(places),)
        else:
            return self.grid[index].numpy()
        inner = self.table.capacity // self.shape[0]
        rows = np.arange(first * inner, (first + math.prod(outer)) * inner, dtype=np.int64)
        return rows.reshape((*outer, *self.shape[1:]))

    def write(self, rows: Refs, data: Any, batch_axes: int) -> None:
        """Stores `data`, whose first `batch_axes` are broadcast to `rows`. Callers hold the lock.

        As in a TensorDict, a field that it lacks is left alone, and a new one is zeros elsewhere.
        """
        tensors, table = tensors_of(data), self.table
        if table.schema is None or not tensors.keys() <= self.columns.keys():
            new = {path: tensor for path, tensor in tensors.items() if path not in self.columns}
            added = self._schema_of(new, batch_axes)
            outline = outline_of(data, batch_axes, self.outline)
            if table.schema is None:
                self._write_first(rows, tensors, added)
                self.outline = outline
                return
            _arrays(rows, tensors, [*table.schema.leaves, *added.leaves])  # This checks them.
            table.add_fields(added)
            self.outline = outline
            self._note_columns()
        self._write(rows, tensors)

    def _schema_of(self, tensors: Mapping[Path, torch.Tensor], batch_axes: int) -> Schema:
        if not tensors:
            raise ValueError("there is no tensor in the data")
        for path in tensors:
            for known in self.columns:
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

    def _write_first(
        self, rows: Refs, tensors: Mapping[Path, torch.Tensor], schema: Schema
    ) -> None:
        table = self.table
        at, values = _arrays(rows, tensors, schema.leaves)
        streams = self._streams.assign(values, largest_pair(schema), at, self._lanes)
        table.streams = self._streams.limit = max(self._streams.used, self._lanes, _FEWEST_STREAMS)
        used = max(at, default=-1) + 1
        table.write(schema, [*values.values()], _index(at), streams, False, [(self, "_used", used)])
        self._note_columns()

    def _write(self, rows: Refs, tensors: Mapping[Path, torch.Tensor]) -> None:
        table, schema = self.table, self.table.require_schema()
        at, values = _arrays(rows, tensors, schema.leaves)
        if not at or not values:
            return
        self._freeze_copies()
        streams, end = self._streams.assign(values, self._pair, at, self._lanes), max(at) + 1
        used = max(self._used, end)
        if len(values) == len(schema.leaves):
            table.write(schema, [*values.values()], _index(at), streams, end < used, [])
        else:
            by_column = {self.columns[path]: value for path, value in values.items()}
            table.rewrite(by_column, np.array(at, np.int64), streams, used)
        self._used = used

    def read(self, rows: torch.Tensor) -> Any:
        """These rows, decoded and on the device."""
        with self.table.store.lock:
            tensors = self._tensors(rows, None)
            return self._build(lambda path: tensors[self.columns[path]], rows)

    def _tensors(self, rows: torch.Tensor, fields: Fields) -> list[torch.Tensor]:
        table, at = self.table, np.ascontiguousarray(rows.numpy()).ravel()
        tensors = table.tensors(at, table.select(fields))
        return tensors if rows.ndim == 1 else [t.view(rows.shape + t.shape[1:]) for t in tensors]

    def _read_column(self, path: Path, rows: torch.Tensor) -> torch.Tensor:
        with self.table.store.lock:
            return self._tensors(rows, name_of(path))[0]

    def _write_column(self, path: Path, rows: torch.Tensor, tensor: torch.Tensor) -> None:
        with self.table.store.lock:
            self._write(rows.numpy(), {path: tensor})

    def view(self) -> Any:
        """Every row, with nothing decoded. In-place changes to it are stored."""

        def column_view(path: Path) -> torch.Tensor:
            leaf, column = self._leaf_and_column(path)
            if _can_be_viewed(column, self.table.device):
                tensor = torch.from_numpy(column).view(leaf.dtype).view(self.shape + leaf.shape)
                self._viewed.append((tensor, tensor.data_ptr()))
                return tensor
            read, write = partial(self._read_column, path), partial(self._write_column, path)
            return self._deferred(leaf, Source(read, write, self.grid))

        with self.table.store.lock, torch.inference_mode(False):
            self._viewed = []
            return self._build(column_view, self.grid)

    def is_view_detached(self) -> bool:
        """Whether `share_memory_`, or a queue, has moved a part of the last view off its column."""
        return any(tensor.data_ptr() != address for tensor, address in self._viewed)

    def read_small_fields(self, rows: torch.Tensor) -> Any:
        """Like `read`, but decodes a compressed field only once it is used, or about to change."""
        table = self.table
        with table.store.lock:
            small = [p for p, c in self.columns.items() if isinstance(table.columns[c], np.ndarray)]
            read = self._tensors(rows, [*map(name_of, small)]) if small else []
            tensors = dict(zip(small, read, strict=True))
            for path in self.columns.keys() - tensors.keys():
                source = Source(partial(self._read_column, path), None, rows)
                self._copies.add(source)
                tensors[path] = self._deferred(self._leaf_and_column(path)[0], source)
            return self._build(tensors.__getitem__, rows)

    def _leaf_and_column(self, path: Path) -> tuple[Leaf, Any]:
        c = self.columns[path]
        return self.table.require_schema().leaves[c], self.table.columns[c]

    def _deferred(self, leaf: Leaf, source: Source) -> torch.Tensor:
        meta = torch.empty(source.rows.shape + leaf.shape, dtype=leaf.dtype, device="meta")
        return DeferredTensor(source, meta, self.table.device)

    def _build(self, tensor_at: Any, rows: torch.Tensor) -> Any:
        return build(self.outline, tensor_at, rows.shape, self.table.device)

    def _freeze_copies(self) -> None:
        while self._copies:
            self._copies.pop().freeze()

    def clear(self) -> None:
        """Frees the frames. The fields stay."""
        with self.table.store.lock:
            self._freeze_copies()
            self._viewed = []
            self.table.clear([(self, "_used", 0)])

    def state(self, for_file: bool) -> dict[str, Any]:
        own = {"shape": list(self.shape), "outline": self.outline, "used": self._used}
        return self.table.state(for_file, self._used) | own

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


def _can_be_viewed(column: Column, device: torch.device) -> bool:
    """Whether a tensor on `device` can share the column's own memory."""
    return isinstance(column, np.ndarray) and device.type == "cpu"


def consecutive(index: Any, length: int) -> range:
    """The places that an index names, if it is a tensor that counts up within `length`."""
    if type(index) is torch.Tensor and index.dtype == torch.int64 and index.ndim == 1:
        places = index.tolist()
        if places and 0 <= places[0] <= length - len(places):
            run = range(places[0], places[0] + len(places))
            return run if places == list(run) else range(0)
    return range(0)


def _index(rows: list[int]) -> Rows:
    """A slice if the rows are consecutive, since the store then writes them in one native call."""
    if rows and rows == list(range(rows[0], rows[0] + len(rows))):
        return slice(rows[0], rows[-1] + 1)
    return np.array(rows, np.int64)


def _arrays(
    rows: Refs, tensors: Mapping[Path, torch.Tensor], leaves: list[Leaf]
) -> tuple[list[int], dict[Path, Array]]:
    """Distinct rows along one axis, and the values for them in the order of `leaves`."""
    values, shape = {}, rows.shape
    for leaf in leaves:
        if (tensor := tensors.get(leaf.path)) is not None:
            array = leaf.convert(tensor)
            if array.shape != shape + leaf.shape:
                array = _broadcast(leaf, array, shape)
            values[leaf.path] = array
    listed = rows.ravel().tolist()
    # Of a row that is named twice, as by a batch larger than the storage, the last counts.
    if len(set(listed)) < len(listed):
        _, from_end = np.unique(listed[::-1], return_index=True)
        last = np.unravel_index(np.sort(rows.size - 1 - from_end), shape)
        return rows[last].tolist(), {path: array[last] for path, array in values.items()}
    if rows.ndim == 1 or not values:
        return listed, values
    # Steps go in the order of the largest field's memory, so that merging axes copies nothing.
    strides = max(values.values(), key=lambda array: array.nbytes).strides
    axes = sorted(range(rows.ndim), key=lambda axis: -strides[axis])
    for path, array in values.items():
        array = array.transpose(*axes, *range(rows.ndim, array.ndim)) if rows.ndim else array
        values[path] = array.reshape(rows.size, *array.shape[rows.ndim :])
    return rows.transpose(axes).ravel().tolist(), values


def _broadcast(leaf: Leaf, array: Array, rows: tuple[int, ...]) -> Array:
    """Repeats whole items only, so that a wrong shape is not mistaken for a row of them."""
    lead = array.ndim - len(leaf.shape)
    is_possible = 0 <= lead <= len(rows) and array.shape[lead:] == leaf.shape
    given = zip(reversed(array.shape[: max(lead, 0)]), reversed(rows), strict=False)
    if not is_possible or any(extent not in (1, wanted) for extent, wanted in given):
        raise ValueError(
            f"{leaf.name!r} has shape {array.shape}, but an index of shape {rows} and items of "
            f"shape {leaf.shape} call for {rows + leaf.shape}"
        )
    return np.broadcast_to(array, rows + leaf.shape)
