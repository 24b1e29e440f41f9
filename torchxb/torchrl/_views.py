"""Tensors that stand for a table's columns, so that what is done to them in place is stored."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import numpy as np
import torch

from torchxb._core.array import Column
from torchxb._table.leaf import Leaf
from torchxb._table.paths import Path
from torchxb._table.table import Table
from torchxb.torchrl._deferred import DeferredTensor, Source, ViewError
from torchxb.torchrl._rows import row_numbers
from torchxb.torchrl._texts import TextView
from torchxb_kernels.interface import Array, Refs


class Views:
    """Makes the views of one table, whose rows have the axes of `shape`, and keeps them valid.

    A small column's view is a plain tensor on its own memory. Any other is a `DeferredTensor`,
    or for text a `TextView`.
    """

    def __init__(
        self, table: Table, shape: tuple[int, ...], assign: Callable[[Path, Refs, Any], None]
    ) -> None:
        self._table, self._shape, self._assign = table, shape, assign
        self._is_replaced = False  # by the views of a table that was loaded
        self._copies = WeakSet[_LazyCopy]()
        # Each plain column's memory, in an array that lives as long as some tensor uses it.
        self._lent = WeakValueDictionary[Path, Array]()
        self._shown: list[Any] | None = None  # the table's list of columns, when it was last viewed
        self._columns: list[Any] = []
        self._addresses: dict[int, int] = {}  # of the views that are plain tensors

    def columns(self) -> list[Any]:
        """A view of each column. It is the same list for as long as they all are valid."""
        table, known = self._table, self._columns
        # `share_memory_`, or a queue, moves a plain tensor off its column.
        is_moved = any(known[c].data_ptr() != at for c, at in self._addresses.items())
        if is_moved or table.columns is not self._shown:
            with torch.inference_mode(False):
                pairs = zip(table.require_schema().leaves, table.columns, strict=True)
                views = [self._view(leaf, column) for leaf, column in pairs]
            plain = {c: one.data_ptr() for c, one in enumerate(views) if type(one) is torch.Tensor}
            self._addresses, self._columns, self._shown = plain, views, table.columns
        return self._columns

    def _view(self, leaf: Leaf, column: Any) -> Any:
        read, write = partial(self._read, leaf), partial(self._write, leaf)
        if leaf.is_text:
            return TextView.of(row_numbers(self._shape), read, write, self._table.device)
        if not _can_be_viewed(column, self._table.device):
            return self._deferred(leaf, self._shape, read, write)
        lent = self._lent.get(leaf.path)
        if lent is None or not np.may_share_memory(lent, column):
            lent = self._lent[leaf.path] = column.view()
        return torch.from_numpy(lent).view(leaf.dtype).view((*self._shape, *leaf.shape))

    def copies(self, rows: Refs) -> list[Any]:
        """These rows of each column. A compressed one's are decoded only when they are needed."""
        table, schema = self._table, self._table.require_schema()
        pairs = zip(schema.leaves, table.columns, strict=True)
        small = [leaf for leaf, column in pairs if isinstance(column, np.ndarray)]
        read = table.tensors(rows, schema.select([leaf.name for leaf in small])) if small else []
        copies = {leaf.path: tensor for leaf, tensor in zip(small, read, strict=True)}
        for leaf in schema.leaves:
            if leaf.path not in copies:
                self._copies.add(copy := _LazyCopy(partial(self._read, leaf), rows.ravel()))
                copies[leaf.path] = self._deferred(leaf, rows.shape, copy.read, copy.write)
        return [copies[leaf.path] for leaf in schema.leaves]

    def freeze_copies(self) -> None:
        """Decodes the copies that are still in use. It must come before any change to the table."""
        while self._copies:
            self._copies.pop().freeze()

    def move_to(self, other: "Views", replaced: list[Any]) -> None:
        """Has the views that are in use show `other`'s columns, in place of the `replaced` ones.

        A plain tensor cannot be redirected, so its memory takes on the new column's values and its
        place. A deferred one goes on if the table is the same, and otherwise refuses.
        """
        self.freeze_copies()
        self._addresses, self._columns, self._shown = {}, [], None
        self._is_replaced = other is not self
        for hook in self._table.store.guard.before_write if self._lent else ():
            hook(replaced, slice(None))  # A save may still be reading them.
        table, schema = other._table, other._table.schema
        for path, lent in list(self._lent.items()):
            if schema is None or path not in schema.by_path:
                continue
            new = table.columns[c := schema.by_path[path]]
            is_alike = (new.shape, new.dtype) == (lent.shape, lent.dtype) and c not in schema.texts
            if is_alike and isinstance(new, np.ndarray):
                _copy_changes(new, lent)
                table.columns[c], other._lent[path] = lent.view(), lent

    def _deferred(self, leaf: Leaf, rows: tuple[int, ...], read: Any, write: Any) -> torch.Tensor:
        meta = torch.empty((*rows, *leaf.shape), dtype=leaf.dtype, device="meta")
        source = Source(math.prod(leaf.shape) * leaf.dtype.itemsize, read, write)
        return DeferredTensor(source, meta, self._table.device)

    def _read(self, leaf: Leaf, rows: Refs) -> Any:
        with self._table.store.lock:
            self._require_current()
            return self._table.tensors(rows, self._table.select(leaf.name))[0]

    def _write(self, leaf: Leaf, rows: Refs, value: Any) -> None:
        with self._table.store.lock:
            self._require_current()
            self._assign(leaf.path, rows, value)

    def _require_current(self) -> None:
        if self._is_replaced:
            raise ViewError(
                "this is a view of what a CompressedStorage held before it was loaded into: index "
                "the storage again, or clone() a view to keep its values"
            )


class _LazyCopy:
    """Some rows of a column, which are a column of their own once they have been frozen."""

    def __init__(self, read: Callable[[Refs], torch.Tensor], rows: Refs) -> None:
        self._read, self._rows = read, rows
        self._frozen: torch.Tensor | None = None

    def freeze(self) -> torch.Tensor:
        if self._frozen is None:
            with torch.inference_mode(False):
                self._frozen = self._read(self._rows)
        return self._frozen

    def read(self, rows: Refs) -> torch.Tensor:
        return self.freeze()[torch.from_numpy(rows)]

    def write(self, rows: Refs, tensor: torch.Tensor) -> None:
        self.freeze()[torch.from_numpy(rows)] = tensor


def _can_be_viewed(column: Column, device: torch.device) -> bool:
    """Whether a tensor on `device` can share the column's own memory."""
    return isinstance(column, np.ndarray) and device.type == "cpu"


def _copy_changes(source: Array, target: Array) -> None:
    """`target[:] = source`, but leaves equal parts alone, so that unused rows take no memory."""
    for start in range(0, len(source), step := 1 << 12):
        part = slice(start, start + step)
        if source[part].tobytes() != target[part].tobytes():
            target[part] = source[part]
