"""Packs a batch, still compressed, into bytes that another process or machine can decode."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchxb._core.array import Column, CompressedArray, by_field, refs_of
from torchxb._core.backends import packer_of
from torchxb._core.codecs import expand
from torchxb._core.field_reader import FieldReader, FieldSpec
from torchxb._core.lock import Guard
from torchxb_kernels.format import Kind
from torchxb_kernels.interface import Array, HostKernels, Refs
from torchxb_kernels.page_table import PageTable
from torchxb_kernels.plan import ALIGNMENT, FIRST_OFFSET, GATHERED_SHIFT, Packer

_EVERY_KIND = (1 << len(Kind)) - 1


class Arena:
    """Bytes that are filled from the start, and move to a larger array when they run out."""

    def __init__(self, size: int) -> None:
        self.bytes = self._allocate(size)
        self.clear()

    def clear(self) -> None:
        self.used = FIRST_OFFSET

    def claim(self, size: int) -> int:
        """Reserves `size` bytes and returns their offset. It may replace the `bytes` array."""
        start = self.used + -self.used % ALIGNMENT
        if start + size > len(self.bytes):
            self._grow(start + size)
        self.used = start + size
        return start

    def put(self, array: Array) -> int:
        start = self.claim(array.nbytes)
        np.ndarray(array.shape, array.dtype, self.bytes, start)[...] = array
        return start

    def gather(self, packer: Packer, table: PageTable, refs: Refs, kinds: int) -> Refs:
        """Copies the stacks and records of these items, and returns references to the copies."""
        while True:
            gathered, end = packer.gather(table, refs, kinds, expand, self.bytes, self.used)
            if self.extends_to(end):
                return gathered

    def extends_to(self, end: int) -> bool:
        """Marks the bytes up to `end` as used. If they do not fit, it grows and returns False.

        The packer that asked for those bytes has then not written them, and must run again.
        """
        if end > len(self.bytes):
            self._grow(end)
            return False
        self.used = end
        return True

    def _grow(self, size: int) -> None:
        grown = self._allocate(size + size // 8)
        grown[: self.used] = self.bytes[: self.used]
        self.bytes = grown

    def _allocate(self, size: int) -> NDArray[np.uint8]:
        return np.zeros(max(size, FIRST_OFFSET), np.uint8)


class Stored(NamedTuple):
    """Where a column's plain array is in the bytes, or a compressed column's references."""

    start: int
    shape: tuple[int, ...]
    dtype: str
    field: tuple[str, tuple[int, ...], str] | None  # its name, and the shape and dtype of an item
    objects: Array | None = None  # A column of text is here instead, since it has no plain bytes.


class Packed(NamedTuple):
    """A packed batch. Like a pickle, it must come from a trusted process: nothing checks it."""

    data: NDArray[np.uint8]
    columns: list[Stored]


def pack(batch: Sequence[Column], arena: Arena | None = None) -> Packed:
    """Copies what `Store.take` gave, still compressed. Callers hold the store's lock.

    If an `arena` is given, the result lies in it, and is valid until the arena is next used.
    """
    arena = arena or Arena(0)
    arena.clear()
    columns: list[Any] = list(batch)
    stored = {}
    for field, members in by_field(batch).items():
        by_column = {c: refs_of(columns[c]) for c in members}
        refs = np.concatenate([own.ravel() for own in by_column.values()])
        refs = arena.gather(packer_of(field.kernels.NAME), field.table, refs, _EVERY_KIND)
        start, spec = arena.put(refs), field.spec
        for c, own in by_column.items():
            item = spec.name, spec.shape, spec.dtype.str
            stored[c] = Stored(start, own.shape, refs.dtype.str, item)
            start += own.nbytes
    for c, column in enumerate(columns):
        if c not in stored and column.dtype.hasobject:
            stored[c] = Stored(0, column.shape, column.dtype.str, None, column)
        elif c not in stored:
            stored[c] = Stored(arena.put(column), column.shape, column.dtype.str, None)
    return Packed(arena.bytes[: arena.used], [stored[c] for c in range(len(batch))])


def unpack(
    packs: Sequence[Packed], kernels: HostKernels, order: Refs | None = None
) -> list[Column]:
    """Joins packs into a batch like `Store.take`'s, which any store can decode.

    No record is copied: each pack becomes one page. The rows are those of each pack in turn, and
    are then indexed by `order`, if there is one.
    """
    # The dtypes of a plain column may differ, since its field may have widened in only some.
    forms = [[(c.shape[1:], c.field) for c in packed.columns] for packed in packs]
    if not forms or any(form != forms[0] for form in forms):
        raise ValueError("only batches with the same columns can be joined, and at least one")
    fields: dict[str, FieldReader] = {}
    batch: list[Column] = []
    for c, (_, item) in enumerate(forms[0]):
        parts = [_read(packed.data, packed.columns[c]) for packed in packs]
        if item is not None:
            parts = [np.where(p, p + (n << GATHERED_SHIFT), 0) for n, p in enumerate(parts)]
        rows = np.concatenate(parts) if len(parts) > 1 else parts[0].copy()
        rows = rows if order is None else rows[order]
        if item is None:
            batch.append(rows)
            continue
        name, shape, dtype = item
        if name not in fields:
            spec = FieldSpec(name, shape, np.dtype(dtype), capacity=0, streams=1)
            table = PageTable(shape, spec.dtype.itemsize, GATHERED_SHIFT)
            for number, packed in enumerate(packs):
                table.insert(number, packed.data)
            fields[name] = FieldReader(spec, table, kernels, Guard())
        batch.append(CompressedArray(fields[name], rows))
    return batch


def _read(data: NDArray[np.uint8], stored: Stored) -> Array:
    if stored.objects is not None:
        return stored.objects
    count = math.prod(stored.shape)
    return np.frombuffer(data.data, stored.dtype, count, stored.start).reshape(stored.shape)
