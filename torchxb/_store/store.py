"""The storage core that every buffer is built on.

A buffer keeps its data in columns, which it may hand out or replace as it likes: ndarrays for small
fields and compressed arrays for large ones. The store makes them, writes rows to several at once,
and gathers batches from them. It knows nothing of cursors, episodes or SB3.

A usual sample is one call of `tensors`. A buffer that works on the values first calls `take`.
"""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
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
from torchxb._core.disk import DiskAllocator, bytes_in_file, check_directory, region_of
from torchxb._core.field import WRITTEN, Field
from torchxb._core.field_reader import FieldSpec
from torchxb._core.lock import Guard, commit
from torchxb._core.options import Options
from torchxb._core.pages import Allocate, Geometry, check_item_size
from torchxb._core.stats import FieldStats, Stats
from torchxb._delivery.delivery import Delivery
from torchxb._store.budget import Budget
from torchxb._store.general_write import ColumnSet, GeneralWrite, RowSpec
from torchxb._store.ranges import ADD, DECODE, GATHER, profiler
from torchxb_kernels.interface import Array, Assignment, Block, Refs, Rows
from torchxb_kernels.selection import Index

_COMPRESS_FROM_BYTES = 256  # below this an item needs a fast gather, not a codec
# `auto` only shares vectors of floats. On Humanoid's, rle saves a fifth and doubles the time.
_MOST_VECTOR_BYTES = 4096


class Store:
    """One buffer's fields, budget and way to the device."""

    def __init__(
        self, options: Options, device: torch.device | None, in_epochs: bool = False
    ) -> None:
        """With no `device`, as after loading, none is checked until the first sample.

        `in_epochs` says that the data is written once and then read whole, several times.
        """
        if options.directory is not None:
            check_directory(str(options.directory))
        self.options = options
        self.has_mapped_columns = False
        self._is_ring = not in_epochs
        self.kernels = host_kernels(options.backend)
        self.guard = Guard(self)
        # A buffer holds this from reading its cursor until its write or its sample is done.
        self.lock = self.guard.lock
        self.delivery = Delivery(options, device, self.kernels, self.guard, in_epochs)
        self.outputs = self.delivery.outputs
        self.draw = self.kernels.draw  # `RandomState(bits).randint(0, bound, count)`
        self._budget = Budget(options.byte_limit)
        self._fields: dict[str, Field] = {}
        self._target = ColumnSet.of([])
        self._is_plain = False  # once it is, a write is no more than an assignment

    def set_budget(self, max_bytes: float | None) -> None:
        with self.lock:
            self.options = replace(self.options, max_bytes=max_bytes)
            self._budget, self._is_plain = Budget(self.options.byte_limit), False

    def move_to_directory(self, directory: str) -> None:
        """Gives a loaded store a directory, and moves its pages there."""
        self.options = replace(self.options, directory=directory)
        for field in self._fields.values():
            field.pages.allocate_with(self._allocator())

    def _allocator(self) -> Allocate:
        directory = self.options.directory
        return self.delivery.allocate_page if directory is None else DiskAllocator(str(directory))

    def new_columns(self, spec: FieldSpec, rows: tuple[int, ...], count: int) -> list[Column]:
        """`count` columns of zeros that share their frames. Earlier ones stay readable."""
        is_plain = self.options.codec_for(spec.name).label == "plain"
        if is_plain or spec.item_bytes < _COMPRESS_FROM_BYTES:
            return [np.zeros(rows + spec.shape, spec.dtype) for _ in range(count)]
        self._target = ColumnSet.of([])  # or it would keep the earlier ones alive
        earlier = self._fields.get(spec.name)
        if earlier is not None and earlier.spec == spec:
            field = self._fields[spec.name] = earlier.emptied()
        else:
            full_bytes = spec.capacity * spec.item_bytes if self._codec(spec).label == "none" else 0
            field = self.new_field(spec, Geometry.choose(spec.item_bytes, spec.streams, full_bytes))
        return [CompressedArray(field, np.zeros(rows, np.int64)) for _ in range(count)]

    def new_field(self, spec: FieldSpec, geometry: Geometry) -> Field:
        check_item_size(spec.name, spec.item_bytes)
        field = Field(
            spec, geometry, self._codec(spec), self.kernels, self.guard, self._allocator()
        )
        self._fields[spec.name], self._is_plain = field, False
        return field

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
        A write may also compact a field, which rewrites the references in all of its rows.
        """
        if profiler._is_profiler_enabled and ADD.is_closed:
            ADD.around(self.write, spec, columns, values, at, streams, wrapped, cursor_updates)
            return
        copied = 0
        if self.has_mapped_columns and wrapped:
            copied, cursor_updates = _count_as_changed(columns, at, cursor_updates)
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
                    if field.items_written >= field.review_at:
                        field.review(target.refs_of(field))
                return

        write = GeneralWrite(self.kernels, spec, target, values, at)
        write.encode(streams, self._budget, encoded)
        if is_check_due:
            write.check(self._budget, _used_rows(columns, at, wrapped), copied)
            self._is_plain = not self._fields and self._budget.max_bytes is None
        write.commit(cursor_updates)

    def receive(
        self,
        spec: RowSpec,
        columns: list[Any],
        values: list[Any],
        at: Refs,
        wrapped: bool,
        cursor_updates: Sequence[Assignment] = (),
    ) -> None:
        """Like `write`, for the values that `Sender.encode` made in another process."""
        self.write(spec, columns, values, at, np.zeros_like(at), wrapped, cursor_updates)

    def rewrite(
        self,
        spec: RowSpec,
        columns: list[Any],
        values: list[Any],
        at: Refs,
        streams: Refs,
        used_rows: int,
        cursor_updates: Sequence[Assignment] = (),
    ) -> None:
        """Like `write`, for rows that are in use. A column whose value is None is left alone."""
        chosen = [c for c, value in enumerate(values) if value is not None]
        any_shape = sum((spec.any_shape >> c & 1) << n for n, c in enumerate(chosen))
        spec = spec._replace(names=[spec.names[c] for c in chosen], any_shape=any_shape)
        target, values = ColumnSet.of([columns[c] for c in chosen]), [values[c] for c in chosen]
        write = GeneralWrite(self.kernels, spec, target, values, at, ColumnSet.of(columns))
        copied = 0
        if self.has_mapped_columns:
            copied, cursor_updates = _count_as_changed(target.columns, at, cursor_updates)
        write.encode(streams, self._budget, {})
        for field in target.groups:
            field.search_layout_again()
        if self._budget.max_bytes is not None:
            write.check(self._budget, used_rows, copied)
        write.commit(cursor_updates)

    def commit(self, cursor_updates: Sequence[Assignment]) -> None:
        """Makes these assignments all at once, as a write does."""
        commit(cursor_updates)

    def take(self, columns: list[Any], index: Sequence[Any]) -> list[Any]:
        """`column[index]` for each column, in fresh arrays. Indexes whole items only.

        Compressed columns stay compressed, and are good only for as long as the lock is held.
        """
        if profiler._is_profiler_enabled and GATHER.is_closed:
            return GATHER.around(self.take, columns, index)
        return self.delivery.take(columns, [*index])

    def decode(self, batch: list[Column]) -> list[Array]:
        """What was taken, as arrays on the host."""
        if profiler._is_profiler_enabled and DECODE.is_closed:
            return DECODE.around(self.decode, batch)
        return self.outputs.decode(batch)

    def tensors(
        self, columns: list[Any], device: torch.device, index: Index | None = None
    ) -> list[torch.Tensor]:
        """Each `column[index]` as a contiguous tensor on `device`, in one native call.

        With no index, the columns are what was taken, and any other fresh arrays.
        """
        if profiler._is_profiler_enabled and DECODE.is_closed:
            batch = self.take(columns, index) if index else columns  # for a range of its own
            return DECODE.around(self.tensors, batch, device)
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
        plain = sum(stored_array(column).nbytes for column in columns)
        # Rows that were never written are not resident.
        written = plain * items // capacity
        on_disk = min(sum(bytes_in_file(stored_array(column)) for column in columns), written)
        held, projected = plain * items / capacity - on_disk, float(plain - on_disk)
        for field in by_stored_field(columns):
            in_memory = field.pages.memory_bytes
            held, on_disk = held + in_memory, on_disk + field.pages.held_bytes - in_memory
            projected += field.projected_bytes(items, self._is_ring)
        return Stats(
            items=items,
            capacity=capacity,
            raw_bytes=sum(column.nbytes for column in columns) * items // capacity,
            held_bytes=round(held),
            projected_bytes=round(projected),
            fields={
                name: self._field_stats(column, items, device) for name, column in named.items()
            },
            instruction_set=self.kernels.instruction_set(),
            disk_bytes=on_disk,
        )

    def _field_stats(self, column: Column, items: int, device: torch.device) -> FieldStats:
        if not isinstance(column, CompressedArray):
            return FieldStats("plain", self.kernels.NAME)
        some = refs_of(column).flat[np.linspace(0, max(items - 1, 0), 16, dtype=np.int64)]
        codecs = stored_field(column).codec_in_use(some)
        return FieldStats(codecs, self.delivery.backend(stored_field(column), device, codecs))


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


def _count_as_changed(
    columns: list[Any], at: Rows, cursor_updates: Sequence[Assignment]
) -> tuple[int, list[Assignment]]:
    """A row of a mapped column moves to memory when it is first written.

    Returns how many bytes this write would move, and `cursor_updates` with those that count them.
    """
    total, assignments = 0, [*cursor_updates]
    for array in map(stored_array, columns):
        if (region := region_of(array)) is None or region.source is None:
            continue
        row_bytes = array.nbytes // len(array)
        if region.is_row_in_file is None or len(region.is_row_in_file) != len(array):
            is_in_file = np.zeros(len(array), np.bool_)
            is_in_file[: region.source.size // row_bytes] = True
            region.is_row_in_file = is_in_file
        if moved := int(np.count_nonzero(region.is_row_in_file[at])) * row_bytes:
            total += moved
            assignments.append((region.is_row_in_file, at, False))
            assignments.append((region, "changed_bytes", region.changed_bytes + moved))
    return total, assignments


def _used_rows(columns: list[Any], at: Rows, wrapped: bool) -> int:
    """How many rows are in use once those `at` are written."""
    if wrapped:
        return len(columns[0])
    if isinstance(at, slice):
        return at.indices(len(columns[0]))[1]
    return int(np.max(at, initial=-1)) + 1
