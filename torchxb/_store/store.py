"""The storage core that every buffer is built on.

A buffer keeps its data in columns, which it may hand out or replace as it likes: ndarrays for small
fields and compressed arrays for large ones. The store makes them, writes rows to several at once,
and gathers batches from them. It knows nothing of cursors, episodes or SB3.

A usual sample is one call of `tensors`. A buffer that works on the values first calls `take`.
"""

import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from torchxb._core.array import (
    Column,
    CompressedArray,
    by_stored_field,
    refs_of,
    stored_array,
    stored_field,
)
from torchxb._core.backends import host_kernels
from torchxb._core.codecs import Codec
from torchxb._core.disk import DiskAllocator, check_directory
from torchxb._core.field import WRITTEN, Field
from torchxb._core.field_reader import FieldSpec
from torchxb._core.filter_choice import filters_in_use
from torchxb._core.lock import Guard, commit
from torchxb._core.options import Options
from torchxb._core.pages import Geometry, check_item_size
from torchxb._core.prefetch import prefetch_batches
from torchxb._core.reencoder import StoredRows
from torchxb._core.stats import FieldStats, Stats
from torchxb._delivery.delivery import Delivery
from torchxb._store.accounting import Budget, codec_in_use, measure
from torchxb._store.general_write import ColumnSet, GeneralWrite, RowSpec
from torchxb._store.mapped_rows import count_as_changed
from torchxb._store.ranges import ADD, DECODE, GATHER, profiler
from torchxb_kernels.interface import Array, Assignment, Block, Refs, Rows
from torchxb_kernels.selection import Index

_COMPRESS_FROM_BYTES = 256  # A smaller item needs a fast gather, not a codec.
# `auto` stores float vectors up to this size uncompressed, and only shares them with their `next_`
# partner. On Humanoid's observations, rle saves a fifth and doubles the time.
_MOST_VECTOR_BYTES = 4096


class Store:
    """One buffer's fields, budget and way to the device."""

    def __init__(
        self, options: Options, device: torch.device | None, in_epochs: bool = False
    ) -> None:
        """With no `device`, as after loading, none is checked until the first sample.

        `in_epochs` says that the data is written once and then read whole, several times.
        """
        self.options = options
        self.has_mapped_columns = False  # Whether any column is read from a saved file.
        self.is_growing = False  # Whether the columns are lengthened, and so are never full.
        self._is_ring = not in_epochs
        self.kernels = host_kernels(options.backend)
        self.guard = Guard(self)
        # A buffer holds this from reading its cursor until its write or its sample is done.
        self.lock = self.guard.lock
        if options.directory is not None:
            check_directory(str(options.directory))
            prefetch_batches(self.guard)
        self.delivery = Delivery(options, device, self.kernels, self.guard, in_epochs)
        self.outputs = self.delivery.outputs
        self.draw = self.kernels.draw
        self._budget = Budget(options.byte_limit)
        self._fields: dict[str, Field] = {}
        self._target = ColumnSet.of([])  # The columns of the last write, which the next reuses.
        # True when no column is compressed and there is no budget, so that writes skip encoding.
        self._is_plain = False

    def set_budget(self, max_bytes: float | None) -> None:
        with self.lock:
            self.options = replace(self.options, max_bytes=max_bytes)
            self._budget, self._is_plain = Budget(self.options.byte_limit), False

    def new_columns(self, spec: FieldSpec, rows: tuple[int, ...], count: int) -> list[Column]:
        """Makes `count` columns of zeros that share frames. The field's old ones stay readable."""
        is_plain = self.options.codec_for(spec.name).label == "plain"
        if is_plain or spec.item_bytes < _COMPRESS_FROM_BYTES:
            return [np.zeros(rows + spec.shape, spec.dtype) for _ in range(count)]
        self._target = ColumnSet.of([])  # It would keep the earlier columns alive.
        earlier = self._fields.get(spec.name)
        if earlier is not None and earlier.spec == spec:
            field = self._fields[spec.name] = earlier.emptied()
        else:
            most_items = sys.maxsize if self.is_growing else spec.capacity
            full_bytes = most_items * spec.item_bytes if self._codec(spec).label == "none" else 0
            field = self.new_field(spec, Geometry.choose(spec.item_bytes, spec.streams, full_bytes))
        return [CompressedArray(field, np.zeros(rows, np.int64)) for _ in range(count)]

    def new_field(self, spec: FieldSpec, geometry: Geometry) -> Field:
        check_item_size(spec.name, spec.item_bytes)
        directory = self.options.directory
        allocate = DiskAllocator(str(directory)) if directory else self.delivery.allocate_page
        field = Field(spec, geometry, self._codec(spec), self.kernels, self.guard, allocate)
        self._fields[spec.name], self._is_plain = field, False
        return field

    def lengthened(
        self, columns: list[Any], lengthen: Callable[[Array], Array]
    ) -> tuple[list[Column], list[Assignment]]:
        """The same columns with more rows of zeros, and the assignments that must come with them.

        `lengthen` does that for one array: a plain column, or a compressed one's references.
        """
        longer: list[Any] = [lengthen(stored_array(column)) for column in columns]
        assignments: list[Assignment] = [(self, "_target", ColumnSet.of([]))]
        for field, members in by_stored_field(columns).items():
            spec = replace(field.spec, capacity=longer[members[0]].size)
            assignments.append((field, "spec", spec))
            for c in members:
                longer[c] = CompressedArray(field, longer[c])
        return longer, assignments

    def _codec(self, spec: FieldSpec) -> Codec:
        codec = self.options.codec_for(spec.name)
        is_vector = len(spec.shape) == 1 and spec.item_bytes <= _MOST_VECTOR_BYTES
        return Codec("none") if codec.is_auto and is_vector and spec.dtype.kind == "f" else codec

    def write(
        self,
        spec: RowSpec,
        columns: list[Any],
        values: list[Any],
        at: Rows,
        streams: Refs,
        wrapped: bool,
        cursor_updates: Sequence[Assignment] = (),
    ) -> None:
        """Does `column[at] = value` for all columns, or raises and changes nothing.

        Item `i` of those written, in C order, continues stream `streams[i]`. Columns that share
        frames are compared in the order given. Unless `wrapped`, the rows after `at` are unused.
        `cursor_updates` are made in the same commit as the rows: see Note [One commit].
        A write may also clean a field, which changes the references in any of its rows.
        """
        if profiler._is_profiler_enabled and ADD.is_closed:
            ADD.around(self.write, spec, columns, values, at, streams, wrapped, cursor_updates)
            return
        for hook in self.guard.before_write:
            hook(columns, at)
        copied = 0
        if self.has_mapped_columns and wrapped:
            copied, cursor_updates = count_as_changed(columns, at, cursor_updates)
        # The fast paths are one native call: for plain columns only, or with compressed fields.
        if self._is_plain and self.kernels.put(columns, values, at, spec.any_shape, cursor_updates):
            return
        target = self._target
        if len(columns) != len(target.columns) or not all(
            map(operator.is_, columns, target.columns)
        ):
            target = self._target = ColumnSet.of(columns)
        is_check_due, limit = self._budget.is_due(len(streams)), self._budget.max_bytes
        encoded: dict[Field, Block] = {}
        # The fast path adds no page, so it cannot pass a budget that has room for the present ones.
        if target.fields and (limit is None or target.allocated_bytes + spec.other_bytes <= limit):
            outcome, encoded = Field.append_to_all(
                target.fields, target.stored, values, at, spec.any_shape, streams, cursor_updates
            )
            if outcome == WRITTEN:
                for field in target.groups:
                    if field.table.may_have_dead:
                        field.drop_dead_pages()
                    if field.items_written >= field.clean_at:
                        target.clean(limit and limit - target.stored_bytes - spec.other_bytes)
                return

        write = GeneralWrite(self.kernels, spec, target, values, at)
        write.encode(streams, self._budget, encoded)
        if is_check_due:
            if limit is not None or not self.is_growing:
                write.check(self._budget, _used_rows(columns, at, wrapped), copied)
            self._is_plain = not self._fields and self._budget.max_bytes is None
        write.commit(cursor_updates)
        write.clean()

    def rewrite(
        self,
        spec: RowSpec,
        columns: list[Any],
        values: list[Any],
        at: Refs,
        streams: Refs,
        used_rows: int,
        cursor_updates: Sequence[Assignment] = (),
        streams_of: Callable[[Refs], Refs] = np.zeros_like,
    ) -> None:
        """Like `write`, for rows that are in use. A column whose value is None is left alone.

        `streams_of` gives the stream of any row in use: see Note [Rewritten frames].
        """
        values, everything = values.copy(), ColumnSet.of(columns)
        for field, members in everything.groups.items():
            given = [c for c in members if values[c] is not None]
            for c in given:
                values[c] = field.conform(spec.names[c], values[c], at.shape)
            # Encoding the same frames again would stop them being shared.
            if all(self._holds(columns[c], at, values[c]) for c in given):
                for c in given:
                    values[c] = None
        chosen = [c for c, value in enumerate(values) if value is not None]
        if not chosen:
            commit(cursor_updates)
            return
        any_shape = sum((spec.any_shape >> c & 1) << n for n, c in enumerate(chosen))
        spec = spec._replace(names=[spec.names[c] for c in chosen], any_shape=any_shape)
        target, values = ColumnSet.of([columns[c] for c in chosen]), [values[c] for c in chosen]
        for hook in self.guard.before_write:
            hook(target.columns, at)
        write = GeneralWrite(self.kernels, spec, target, values, at, everything)
        copied = 0
        if self.has_mapped_columns:
            copied, cursor_updates = count_as_changed(target.columns, at, cursor_updates)
        write.encode(streams, self._budget, {})
        for field in target.groups:
            field.search_layout_again()
        if self._budget.max_bytes is not None:
            write.check(self._budget, used_rows, copied)
        write.commit(cursor_updates)
        for field, block in write.blocks.items():
            read = partial(self._arrays, [columns[c] for c in everything.groups[field]])
            stored = StoredRows(everything.refs_of(field), used_rows, streams_of, read)
            field.follow_update(stored, block)
        write.clean()

    def _arrays(self, columns: list[Any], rows: Refs) -> list[Array]:
        return self.decode(self.take(columns, [rows]))

    def _holds(self, column: Column, at: Refs, values: Array) -> bool:
        """Whether these rows have exactly these bytes. Usually the first one already differs."""
        return all(
            self._arrays([column], at[some])[0].tobytes() == values[some].tobytes()
            for some in (slice(1), slice(1, None))
        )

    def clean(self, columns: list[Any]) -> None:
        """Frees the dead records that these columns were loaded with, if they are many."""
        loaded = ColumnSet.of(columns)
        for field in loaded.groups:
            field.clean(loaded.flat_refs_of(field), is_loading=True)

    def commit(self, cursor_updates: Sequence[Assignment]) -> None:
        """Makes these assignments all at once, as a write does."""
        commit(cursor_updates)

    def take(self, columns: list[Any], index: Sequence[Any]) -> list[Any]:
        """`column[index]` for each column, in fresh arrays. Indexes whole items only.

        Compressed columns stay compressed, and are good only for as long as the lock is held.
        """
        if profiler._is_profiler_enabled and GATHER.is_closed:
            return GATHER.around(self.take, columns, index)
        for hook in self.guard.before_read:
            hook(columns, index)
        return self.delivery.take(columns, [*index])

    def decode(self, batch: list[Column]) -> list[Array]:
        """Turns what `take` returned into arrays on the host."""
        if profiler._is_profiler_enabled and DECODE.is_closed:
            return DECODE.around(self.decode, batch)
        return self.outputs.decode(batch)

    def tensors(
        self, columns: list[Any], device: torch.device, index: Index | None = None
    ) -> list[torch.Tensor]:
        """Each `column[index]` as a contiguous tensor on `device`, in one native call.

        With no index, the columns are the batch: what `take` returned, and any other fresh arrays.
        """
        if profiler._is_profiler_enabled and DECODE.is_closed:
            batch = self.take(columns, index) if index else columns  # This opens its own range.
            return DECODE.around(self.tensors, batch, device)
        for hook in self.guard.before_read if index else ():
            hook(columns, index)
        return self.delivery.tensors(columns, index, device)

    def stats(
        self,
        columns: Sequence[Column],
        named: Mapping[str, Column],
        items: int,
        capacity: int,
        device: torch.device,
    ) -> Stats:
        """Counts all `columns`, and lists the `named` ones as fields."""
        sizes = measure(columns, items, capacity, self._is_ring, self.is_growing)
        return Stats(
            items=items,
            capacity=capacity,
            fields={name: self._field_stats(c, items, device) for name, c in named.items()},
            instruction_set=self.kernels.instruction_set(),
            **sizes,
        )

    def _field_stats(self, column: Column, items: int, device: torch.device) -> FieldStats:
        if not isinstance(column, CompressedArray):
            return FieldStats("plain", self.kernels.NAME)
        some = refs_of(column).flat[np.linspace(0, max(items - 1, 0), 16, dtype=np.int64)]
        field = stored_field(column)
        codecs = codec_in_use(field, some)
        backend = self.delivery.backend(field, device, codecs)
        return FieldStats(codecs, backend, filters_in_use(field.table, some))


class StoreOwner:
    """A base class for the buffers that have a store of their own."""

    __slots__ = ()
    _store: Store

    @property
    def max_bytes(self) -> int | None:
        """The memory budget, or None for no limit. It can be assigned at any time."""
        return self._store.options.byte_limit

    @max_bytes.setter
    def max_bytes(self, max_bytes: float | None) -> None:
        self._store.set_budget(max_bytes)


def _used_rows(columns: list[Any], at: Rows, wrapped: bool) -> int:
    """How many rows are in use once those `at` are written."""
    if wrapped:
        return len(columns[0])
    if isinstance(at, slice):
        return at.indices(len(columns[0]))[1]
    return int(np.max(at, initial=-1)) + 1
