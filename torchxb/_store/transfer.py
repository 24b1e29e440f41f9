"""Moves encoded items from one process's pages to another's, without decoding them.

Note [Write batches]
A write batch holds every stack and record that its items need, so any receiver can take it,
whatever it has seen before. It cannot be appended as it is: links are distances, no record may
straddle a page, and other senders' batches come in between. So both ends copy it with the `move`
kernel, which writes the links anew.

A sender never reuses an offset, so a sender and an offset always name the same bytes. The receiver
links to a piece that it already has instead of copying it, if that piece is still within reach.
Small batches thus repeat keys and frames on the wire, but not in memory.
"""

import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from torchxb._core.array import Column, by_stored_field
from torchxb._core.field import Field
from torchxb._core.lock import commit
from torchxb_kernels.format import SLACK
from torchxb_kernels.interface import Array, Block, Destination, Refs
from torchxb_kernels.page_table import PageTable

_WIRE = Destination(head=1, shift=44, reach=1 << 31)  # one endless page; offset 0 means zeros
# A receiver remembers between one and two times this many pieces, at about 250 bytes each.
_PIECES_REMEMBERED = 1 << 14


class WriteBatch(NamedTuple):
    """One field's part of some items."""

    sender: bytes
    data: Array
    refs: Refs  # into `data`, a row for each item and a column for each array
    origins: Refs  # a row for each stack or record: its offset in the sender's pages, and in `data`


class Sender:
    """Encodes items for `Store.receive`. It keeps only what the next items may share."""

    def __init__(self, columns: Sequence[Column]) -> None:
        """`columns` are new ones, in the order of the receivers'. One row is enough."""
        self._name = uuid.uuid4().bytes
        self._groups = by_stored_field(columns)
        self._newest = {field: np.zeros(field.spec.streams, np.int64) for field in self._groups}

    def encode(self, values: Sequence[Array], streams: Refs) -> list[Any]:
        """`values`, with a write batch in place of each compressed column's."""
        encoded: list[Any] = list(values)
        for field, members in self._groups.items():
            batch = self._encode_field(field, [values[c] for c in members], streams)
            for c in members:
                encoded[c] = batch  # pickled once
        return encoded

    def _encode_field(self, field: Field, arrays: list[Array], streams: Refs) -> WriteBatch:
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
        return WriteBatch(self._name, data, moved.refs.reshape(refs.shape), moved.copies[:, :2])


class Receiver:
    """Turns write batches into blocks for one field."""

    def __init__(self, field: Field) -> None:
        self._field = field
        # By sender and origin: where a piece now is, and the oldest offset that it leads to.
        self._recent: dict[tuple[bytes, int], tuple[int, int]] = {}
        self._earlier: dict[tuple[bytes, int], tuple[int, int]] = {}
        self._end = field.pages.head

    def receive(self, batch: WriteBatch) -> Block:
        """As for an encoder, a block that is not committed is never referred to."""
        spec, pages, move = self._field.spec, self._field.pages, self._field.kernels.move
        if self._end != pages.head:
            self._recent, self._earlier = {}, {}
        elif len(self._recent) > _PIECES_REMEMBERED:
            self._recent, self._earlier = {}, self._recent
        names = {at: (batch.sender, origin) for origin, at in batch.origins.tolist()}
        known = [
            (at, *copy)
            for at, name in names.items()
            if (copy := self._recent.get(name) or self._earlier.get(name))
            and copy[1] >= pages.floor
        ]
        source = PageTable(spec.shape, spec.dtype.itemsize, _WIRE.shift)
        source.insert(0, batch.data)
        head, size, reach = pages.head, pages.page_bytes, pages.geometry.copy_reach(spec.item_bytes)
        to = Destination(head, pages.geometry.shift, reach, np.array(known, np.int64))
        refs = batch.refs.ravel()
        data = bytearray(move(source, refs, to, []).end - head)
        outs = np.split(np.frombuffer(data, np.uint8), range(size - head % size, len(data), size))
        moved = move(source, refs, to, outs)
        self._end = moved.end
        self._recent.update((names[at], (copy, needs)) for at, copy, needs in moved.copies.tolist())
        oldest = int(moved.copies[:, 2].min(initial=head))
        columns: Any = moved.refs.reshape(batch.refs.shape).T.tolist()
        return Block(data, columns, 0, 0, oldest)
