"""The write that takes any rows and values: it checks, encodes, stages, and then commits once."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchxb._core.array import CompressedArray, by_stored_field, stored_array
from torchxb._core.disk import bytes_in_file
from torchxb._core.field import Field
from torchxb._core.lock import commit
from torchxb._core.resuming import last_turn
from torchxb._core.values import conform, reshaped
from torchxb._store.accounting import Budget
from torchxb._store.transfer import Encoded, receiver_of
from torchxb_kernels.interface import Array, Assignment, Block, HostKernels, Refs, Rows


class RowSpec(NamedTuple):
    """What a buffer says once about the columns that it writes."""

    names: Sequence[str]  # These appear in error messages.
    any_shape: int = 0  # Bit `c` is set if column `c` takes any shape that has the right size.
    other_bytes: int = 0  # The size of any other plain columns, which the budget counts too.


class ColumnSet(NamedTuple):
    """Facts about a write's columns, which are kept because the next write has the same ones."""

    columns: list[Any]
    stored: list[Array]  # Each plain column itself, and each compressed one's references.
    groups: dict[Field, list[int]]  # The positions of each field's columns.
    compressed: int  # Bit `c` is set if column `c` is compressed.
    fields: list[tuple[Field, int]]  # `groups` with the positions as bits, for the native write.
    stored_bytes: int

    @classmethod
    def of(cls, columns: list[Any]) -> "ColumnSet":
        groups = by_stored_field(columns)
        fields = [(field, sum(1 << c for c in members)) for field, members in groups.items()]
        bits = sum(own for _, own in fields)
        stored = list(map(stored_array, columns))
        return cls(columns.copy(), stored, groups, bits, fields, sum(a.nbytes for a in stored))

    @property
    def allocated_bytes(self) -> int:
        """All the rows and pages, however little of them is written."""
        return self.stored_bytes + sum(field.pages.allocated_bytes for field in self.groups)

    @property
    def page_bytes(self) -> int:
        """The written part of the pages that are in memory."""
        return sum(field.pages.memory_bytes for field in self.groups)

    def refs_of(self, field: Field) -> list[Refs]:
        return [self.stored[c] for c in self.groups[field]]

    def flat_refs_of(self, field: Field) -> list[Refs]:
        """Flat views of the field's references, as its cleaner takes them."""
        return [refs.reshape(-1) for refs in {id(r): r for r in self.refs_of(field)}.values()]

    def clean(self, page_budget: int | None) -> None:
        """Does the cleaning that is due, and any more that gets the pages within their budget."""
        for field in self.groups:
            if field.items_written >= field.clean_at:
                field.clean(self.flat_refs_of(field))
        if page_budget is not None and self.page_bytes > page_budget:
            for field in sorted(self.groups, key=lambda f: f.pages.live_bytes() - f.held_bytes):
                excess = self.page_bytes - page_budget
                if excess > 0:
                    field.free_bytes(self.flat_refs_of(field), excess)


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
        self.blocks: dict[Field, Block] = {}
        self._replaced: dict[Field, list[int]] = {}  # The references that the rows now hold.
        self._page_budget: int | None = None  # What the budget leaves for the fields' pages.
        self._receipts: list[Assignment] = []  # These tell receivers that their blocks were stored.

    def encode(self, streams: Refs, budget: Budget, encoded: Mapping[Field, Block]) -> None:
        """Puts references in place of each field's values. Some fields are `encoded` already."""
        names, values, stored = self._spec.names, self._values, self._target.stored
        for field, members in self._target.groups.items():
            block, arrays, replaced = encoded.get(field), [], []
            if type(values[members[0]]) is Encoded:  # Another process has encoded them.
                block, receipt = receiver_of(field).receive(field, [values[c] for c in members])
                self._receipts.append(receipt)
                field.pass_over(block)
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
            self.blocks[field], self._replaced[field] = block, replaced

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
            budget.warn_if_memory_will_run_out(self.blocks, plain, used)
            return
        rows = max(round(plain * used) - sum(map(bytes_in_file, self._all.stored)), 0) + copied
        self._page_budget = budget.max_bytes - rows
        fields = [field for field in self.blocks if not field.pages.is_in_directory]
        needed = rows + self._all.page_bytes + sum(len(self.blocks[field].data) for field in fields)
        if needed <= budget.max_bytes:
            return
        guesses = {f: budget.guess_dead_bytes(f, self.blocks[f], self._replaced[f]) for f in fields}
        # Counting walks every record, so it is done only if it may let the write through.
        for field in fields if sum(guesses.values()) >= needed - budget.max_bytes else ():
            if guesses[field] and needed > budget.max_bytes:
                replaced, columns = self._replaced[field], self._refs_after(field, used_rows)
                needed -= budget.count_dead_bytes(field, self.blocks[field], replaced, columns)
                field.drop_dead_pages()  # Counting has staged the block.
        budget.check_bytes(needed)

    def _refs_after(self, field: Field, used_rows: int) -> list[Refs]:
        """Flat copies of the field's references as they will be, without the unused rows."""
        columns = self._all.refs_of(field)
        used = [column[:used_rows] for column in columns]
        if sum(map(np.count_nonzero, used)) < field.pages.reference_count:
            used = columns  # The user has moved the cursor back.
        after = {id(column): part.copy() for column, part in zip(columns, used, strict=True)}
        for c in self._target.groups[field]:
            after[id(self._target.stored[c])][self._at] = self._values[c]
        return [refs.reshape(-1) for refs in after.values()]

    def commit(self, cursor_updates: Sequence[Assignment]) -> None:
        """Writes the rows, page counts and `cursor_updates` at once, and frees dead pages."""
        try:
            self._commit(cursor_updates)
        finally:
            # Even after a full disk or Ctrl-C, pages go that were only staged or have just died.
            for field in self.blocks:
                field.drop_dead_pages()

    def clean(self) -> None:
        """Does the housekeeping that this write has made due. It is called after `commit`."""
        self._all.clean(self._page_budget)

    def _commit(self, cursor_updates: Sequence[Assignment]) -> None:
        target, at, any_shape = self._target, self._at, self._spec.any_shape
        assignments = [*self._receipts, *cursor_updates]
        for field, block in self.blocks.items():
            assignments += field.stage(block, self._replaced[field], self._is_rewrite)
        if self._kernels.fits(target.stored, self._values, at, any_shape, 0):
            put = self._kernels.put, target.stored, self._values, at, any_shape, ()
            if not commit(assignments, put):
                raise RuntimeError("another thread changed a value while it was being added")
        else:
            commit([*self._row_assignments(), *assignments])

    def _row_assignments(self) -> list[Assignment]:
        stored, at = self._target.stored, self._at
        if not all(array.flags.writeable for array in stored):
            raise ValueError("assignment destination is read-only: one of the buffer's arrays is")
        values = _conform_plain(self._spec, stored, self._values, at)
        # The values are copied, since they may be views of the rows themselves.
        return [(array, at, value.copy()) for array, value in zip(stored, values, strict=True)]


def _conform_plain(spec: RowSpec, columns: list[Any], values: list[Any], at: Rows) -> list[Any]:
    conformed = values.copy()
    for c, column in enumerate(columns):
        if type(column) is not CompressedArray:
            name, shape = spec.names[c], column[at].shape
            value = reshaped(name, values[c], shape) if spec.any_shape >> c & 1 else values[c]
            conformed[c] = conform(name, value, shape, column.dtype)
    return conformed
