"""Moves encoded items from one process's pages to another's, without decoding them.

Note [Write batches]
A write batch holds every stack and record that its items need, so any receiver can take it,
whatever it has seen before. It cannot be appended as it is: links are distances, no record may
straddle a page, and other senders' batches come in between. So both ends copy it with the `move`
kernel, which writes the links anew.

A sender never reuses an offset, so a sender's name and an offset in its pages always identify the
same stack or record. If the receiver already has that one, and it is still within reach of a link,
the receiver links to it instead of copying it. Small batches thus repeat keys and frames on the
wire, but not in memory.
"""

import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import DTypeLike

from torchxb._core.array import Column, by_stored_field
from torchxb._core.backends import host_kernels
from torchxb._core.codecs import expand
from torchxb._core.field import Field
from torchxb._core.lock import commit
from torchxb_kernels.format import SLACK
from torchxb_kernels.interface import Array, Assignment, Block, Destination, Refs
from torchxb_kernels.page_table import PageTable

# A write batch is laid out as one endless page. It starts at 1, since offset 0 stands for zeros.
_WIRE = Destination(head=1, shift=44, reach=1 << 31)
# A receiver remembers between one and two times this many copies, at about 250 bytes each.
_PIECES_REMEMBERED = 1 << 14


class WriteBatch(NamedTuple):
    """One field's part of some items."""

    sender: bytes
    shape: tuple[int, ...]  # of an item
    dtype: str
    data: Array
    origins: Refs  # a row for each stack or record: its offset in the sender's pages, and in `data`

    def pages(self) -> PageTable:
        table = PageTable(self.shape, np.dtype(self.dtype).itemsize, _WIRE.shift)
        table.insert(0, self.data)
        return table


class Encoded:
    """One column's values in a write batch. It stands in for their array on the way to the store.

    The store moves its records as they are. Anything else that needs the values decodes them.
    """

    def __init__(self, batch: WriteBatch, refs: Refs) -> None:
        self.batch, self.refs = batch, refs

    @property
    def shape(self) -> tuple[int, ...]:
        return self.refs.shape + self.batch.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.batch.dtype)

    def __len__(self) -> int:
        return len(self.refs)

    def __getitem__(self, items: slice | Refs) -> "Encoded":
        return Encoded(self.batch, self.refs[items])

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        out = np.empty(self.shape, self.dtype)
        host_kernels("auto").decode(self.batch.pages(), [self.refs.copy()], [out], expand)
        return np.asarray(out, dtype)


class Sender:
    """Encodes items for another process's store. It keeps only what the next items may share."""

    def __init__(self, columns: Sequence[Column]) -> None:
        """`columns` are empty ones, in the same order as the receiver's. One row is enough."""
        self._name = uuid.uuid4().bytes
        self._groups = by_stored_field(columns)
        self._newest = {field: np.zeros(field.spec.streams, np.int64) for field in self._groups}

    def encode(self, values: Sequence[Array], streams: Refs) -> list[Any]:
        """Returns `values`, with an `Encoded` in place of each compressed column's array."""
        encoded: list[Any] = list(values)
        for field, members in self._groups.items() if len(streams) else ():
            batch, refs = self._encode_field(field, [values[c] for c in members], streams)
            for at, c in enumerate(members):
                encoded[c] = Encoded(batch, refs[:, at])
        return encoded

    def _encode_field(
        self, field: Field, arrays: list[Array], streams: Refs
    ) -> tuple[WriteBatch, Refs]:
        """Returns the batch, and its references: a row for each item, a column for each array."""
        block, pages = field.encode(arrays, streams), field.pages
        end = pages.stage(block.data)
        refs = np.array(block.refs, np.int64).T.copy()
        size = field.kernels.move(pages.table, refs.ravel(), _WIRE, []).end
        data = np.zeros(size + SLACK, np.uint8)
        moved = field.kernels.move(pages.table, refs.ravel(), _WIRE, [data[_WIRE.head :]])
        # Only each stream's newest item counts as live, which keeps the pages that it leads to.
        newest = dict(zip(streams.tolist(), block.refs[-1], strict=True))
        held, numbers, kept = self._newest[field], list(newest), list(newest.values())
        counts = pages.count(kept, held[numbers].tolist(), block.oldest, end)
        commit([*counts, (held, numbers, kept)])
        field.drop_dead_pages()
        spec = field.spec
        batch = WriteBatch(self._name, spec.shape, spec.dtype.str, data, moved.copies[:, :2])
        return batch, moved.refs.reshape(refs.shape)


class Receiver:
    """Turns write batches into blocks for one field, and remembers what it has copied there."""

    def __init__(self) -> None:
        # By sender and origin: where the copy is, and the oldest offset that it leads to.
        self._recent: dict[tuple[bytes, int], tuple[int, int]] = {}
        self._earlier: dict[tuple[bytes, int], tuple[int, int]] = {}
        self._committed: dict[tuple[bytes, int], tuple[int, int]] = {}  # by the last write

    def receive(self, field: Field, columns: list[Encoded]) -> tuple[Block, Assignment]:
        """Returns a block for the field's head, and an assignment to commit together with it.

        Later blocks link to this one only once that assignment has been made.
        """
        batch, pages, move = columns[0].batch, field.pages, field.kernels.move
        if len(self._recent) > _PIECES_REMEMBERED:
            self._recent, self._earlier = {}, self._recent
        self._recent.update(self._committed)
        self._committed = {}
        names = {at: (batch.sender, origin) for origin, at in batch.origins.tolist()}
        known = [
            (at, *copy)
            for at, name in names.items()
            if (copy := self._recent.get(name) or self._earlier.get(name))
            and copy[1] >= pages.floor
        ]
        source, head, size = batch.pages(), pages.head, pages.page_bytes
        reach = pages.geometry.copy_reach(field.spec.item_bytes)
        to = Destination(head, pages.geometry.shift, reach, np.array(known, np.int64))
        refs = np.array([column.refs for column in columns]).T.ravel()
        data = bytearray(move(source, refs, to, []).end - head)
        whole = np.frombuffer(data, np.uint8)
        outs = [whole[max(at, 0) : at + size] for at in range(-(head % size), len(data), size)]
        moved = move(source, refs, to, outs)
        copies = {names[at]: (copy, needs) for at, copy, needs in moved.copies.tolist()}
        oldest = int(moved.copies[:, 2].min(initial=head))
        by_column: Any = moved.refs.reshape(-1, len(columns)).T.tolist()
        return Block(data, by_column, 0, 0, oldest), (self, "_committed", copies)


_receivers = WeakKeyDictionary[Field, Receiver]()


def receiver_of(field: Field) -> Receiver:
    return _receivers.get(field) or _receivers.setdefault(field, Receiver())
