"""The write that takes any rows and values: it checks, encodes, stages, and then commits once."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from torchxb._core.array import CompressedArray, by_stored_field, stored_array
from torchxb._core.compaction import Compaction
from torchxb._core.disk import bytes_in_file
from torchxb._core.field import Field
from torchxb._core.lock import commit
from torchxb._core.resuming import last_turn
from torchxb._core.values import conform, reshaped
from torchxb._store.budget import Budget
from torchxb._store.transfer import Encoded, receiver_of
from torchxb_kernels.interface import Array, Assignment, Block, HostKernels, Refs, Rows

_CHEAP_COPY_BYTES = 1 << 24


class RowSpec(NamedTuple):
    """What a buffer says once about the columns that it writes."""

    names: Sequence[str]  # for error messages
    any_shape: int = 0  # a bit for each column that takes its values in any shape of the right size
    other_bytes: int = 0  # of the plain columns that it keeps besides these


class ColumnSet(NamedTuple):
    """What follows from the columns of a write. They seldom change from one write to the next."""

    columns: list[Any]
    stored: list[Array]  # each plain column itself, and each compressed one's references
    groups: dict[Field, list[int]]
    compressed: int  # a bit for each compressed column
    fields: list[tuple[Field, int]]  # each with the bits of its own columns
    stored_bytes: int

    @classmethod
    def of(cls, columns: list[Any]) -> Self:
        groups = by_stored_field(columns)
        fields = [(field, sum(1 << c for c in members)) for field, members in groups.items()]
        bits = sum(own for _, own in fields)
        stored = list(map(stored_array, columns))
        return cls(columns.copy(), stored, groups, bits, fields, sum(a.nbytes for a in stored))

    @property
    def allocated_bytes(self) -> int:
        """All the rows and pages, however little of them is written."""
        return self.stored_bytes + sum(field.pages.allocated_bytes for field in self.groups)

    def refs_of(self, field: Field) -> list[Refs]:
        return [self.stored[c] for c in self.groups[field]]


class GeneralWrite:
    """One write's steps, in order. Nothing that a reader sees changes before `commit`."""

    def __init__(
        self,
        kernels: HostKernels,
        spec: RowSpec,
        target: ColumnSet,
        values: list[Any],
        at: Rows,
        part_of: ColumnSet | None = None,
    ) -> None:
        """Checks the values of the plain columns.

        With `part_of`, it rewrites some of those columns in items that are stored already.
        """
        self._all, self._is_rewrite = part_of or target, part_of is not None
        self._kernels, self._spec, self._target, self._at = kernels, spec, target, at
        fits = kernels.fits(target.columns, values, at, spec.any_shape, target.compressed)
        self._values = values.copy() if fits else _conform_plain(spec, target.columns, values, at)
        self._blocks: dict[Field, Block] = {}
        self._replaced: dict[Field, list[int]] = {}  # the references that the rows now hold
        self._compactions: dict[Field, Compaction] = {}
        self._receipts: list[Assignment] = []  # These tell receivers that their blocks were stored.

    def encode(self, streams: Refs, budget: Budget, encoded: Mapping[Field, Block]) -> None:
        """Puts references in place of each field's values. Some fields are `encoded` already."""
        names, values, stored = self._spec.names, self._values, self._target.stored
        for field, members in self._target.groups.items():
            block, arrays, replaced = encoded.get(field), [], []
            if type(values[members[0]]) is Encoded:  # by another process
                block, receipt = receiver_of(field).receive(field, [values[c] for c in members])
                self._receipts.append(receipt)
            for c in members:
                old = stored[c][self._at]
                replaced += old.ravel().tolist()
                if block is None:
                    arrays.append(field.conform(names[c], values[c], old.shape))
            if block is None:
                check = None if field.pages.is_in_directory else budget.check_bytes
                block = field.encode(arrays, streams, check, self._to_resume(field, budget))
            for c, refs in zip(members, block.refs, strict=True):
                values[c] = refs if old.ndim == 1 else np.reshape(refs, old.shape)
            self._blocks[field], self._replaced[field] = block, replaced

    def _to_resume(self, field: Field, budget: Budget) -> list[Refs]:
        """See Note [Resuming a stream]."""
        if budget.max_bytes is None or self._is_rewrite or not field.starts_afresh:
            return []
        return [last_turn(refs, self._at, field.spec.streams) for refs in self._all.refs_of(field)]

    def check(self, budget: Budget, used_rows: int, copied: int = 0) -> None:
        """Raises MemoryError if the result would pass the budget even without its dead records.

        The write brings `copied` bytes of mapped columns into memory.
        """
        plain = self._all.stored_bytes + self._spec.other_bytes
        used = used_rows / len(self._all.stored[0])
        if budget.max_bytes is None:
            budget.warn_if_memory_will_run_out(self._blocks, plain, used)
            return
        sizes = {
            field: field.pages.memory_bytes + len(block.data)
            for field, block in self._blocks.items()
            if not field.pages.is_in_directory
        }
        others = sum(f.pages.memory_bytes for f in self._all.groups if f not in sizes)
        rows = max(round(plain * used) - sum(map(bytes_in_file, self._all.stored)), 0)
        needed = sum(sizes.values()) + others + rows + copied
        for field, size in sizes.items():
            if needed > budget.max_bytes:
                needed -= self._plan_compaction(field, size)
        if needed > budget.max_bytes:
            for field in sizes:
                field.drop_dead_pages()  # those that were only staged
        budget.check_bytes(needed)

    def commit(self, cursor_updates: Sequence[Assignment]) -> None:
        """Writes the rows, page counts and `cursor_updates` at once, and frees dead pages."""
        try:
            self._commit(cursor_updates)
        except BaseException:
            # After a full disk or Ctrl-C, pages that were only staged or have just died still go.
            for field in self._blocks:
                field.drop_dead_pages()
            raise

    def _commit(self, cursor_updates: Sequence[Assignment]) -> None:
        target, at, any_shape = self._target, self._at, self._spec.any_shape
        assignments = [*self._stage(), *self._receipts, *cursor_updates]
        if self._kernels.fits(target.stored, self._values, at, any_shape, 0):
            put = self._kernels.put, target.stored, self._values, at, any_shape, ()
            if not commit(assignments, put):
                raise RuntimeError("another thread changed a value while it was being added")
        else:
            commit([*self._row_assignments(), *assignments])
        for field in self._blocks:
            if field in self._compactions:
                field.finish_compaction(self._compactions[field])
            if field.table.may_have_dead:
                field.drop_dead_pages()
            if field.items_written >= field.review_at:
                field.review(self._all.refs_of(field))

    def _stage(self) -> list[Assignment]:
        assignments: list[Assignment] = []
        for field, block in self._blocks.items():
            if compaction := self._compactions.get(field):
                copied = compaction.end - field.pages.head - len(block.data)
                assignments += compaction.stage(self._all.refs_of(field))
                assignments += field.tally(block, compaction.end, copied, self._is_rewrite)
            else:
                assignments += field.stage(block, self._replaced[field], self._is_rewrite)
        return assignments

    def _row_assignments(self) -> list[Assignment]:
        stored, at = self._target.stored, self._at
        if not all(array.flags.writeable for array in stored):
            raise ValueError("assignment destination is read-only: one of the buffer's arrays is")
        values = _conform_plain(self._spec, stored, self._values, at)
        # The values are copied, since they may be views of the rows themselves.
        return [(array, at, value.copy()) for array, value in zip(stored, values, strict=True)]

    def _plan_compaction(self, field: Field, size: int) -> int:
        """Has the commit compact a field that would hold `size` bytes. Returns the bytes saved."""
        pages, columns = field.pages, self._all.refs_of(field)
        has_dead = any(self._replaced[field]) or pages.estimate_live_bytes() < pages.held_bytes
        if not has_dead or not pages.are_all_references(columns):
            return 0
        end = pages.stage(self._blocks[field].data)
        after = {id(column): column.copy() for column in columns}
        for c in self._target.groups[field]:
            after[id(self._target.stored[c])][self._at] = self._values[c]
        compaction = Compaction(pages, field.kernels, [after[id(one)] for one in columns], end)
        saved = size - compaction.live_bytes
        # A large field that is nearly all live would double for a moment, and gain next to nothing.
        if saved <= (size // 16 if size > _CHEAP_COPY_BYTES else 0):
            return 0
        self._compactions[field] = compaction
        return saved


def _conform_plain(spec: RowSpec, columns: list[Any], values: list[Any], at: Rows) -> list[Any]:
    conformed = values.copy()
    for c, column in enumerate(columns):
        if type(column) is not CompressedArray:
            name, shape = spec.names[c], column[at].shape
            value = reshaped(name, values[c], shape) if spec.any_shape >> c & 1 else values[c]
            conformed[c] = conform(name, value, shape, column.dtype)
    return conformed
