"""Moves encoded items from one field's pages to another's, without decoding them.

Note [Write batches]
A batch holds every stack, record and key that its items need, so any receiver can take it,
whatever it has or has not seen before. It cannot be appended as it is: links are distances, no
record may straddle a page, and other senders' batches come in between. The receiver therefore
copies it piece by piece and writes the links anew.

A sender never reuses an offset, so a sender and an offset always name the same bytes. A piece that
the receiver already has, and that is still within the span of Note [When a page may go], is linked
to instead of copied. Small batches thus repeat keys and frames on the wire, but not in memory.
"""

import struct
import uuid
from collections.abc import Sequence
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

from torchxb._core.array import Column, by_field
from torchxb._core.field import Field
from torchxb._core.pages import Pages
from torchxb_kernels.format import KINDS, LINK, RECORD_HEADER, SLACK, STACK_HEADER
from torchxb_kernels.interface import Array, Block, Refs

_DELTAS = {int(kind) for kind, info in KINDS.items() if info.bases}
_AFTER_LINK = RECORD_HEADER.size + LINK.size
# A receiver remembers between one and two times this many pieces, at about 250 bytes each.
_PIECES_REMEMBERED = 1 << 14


class WriteBatch(NamedTuple):
    """Offsets are the sender's."""

    sender: bytes
    refs: list[list[int]]  # a row for each column
    stacks: dict[int, bytes]
    records: dict[int, bytes]


class Sender:
    """Encodes items for `Store.receive`. It keeps only what the next items may share."""

    def __init__(self, columns: Sequence[Column]) -> None:
        """`columns` are new ones, in the order of the receivers'. One row is enough."""
        self._name = uuid.uuid4().bytes
        self._groups = by_field(columns)

    def encode(self, values: Sequence[Array], streams: Refs) -> list[Any]:
        """`values`, with a write batch in place of each compressed column's."""
        encoded: list[Any] = list(values)
        for field, members in self._groups.items():
            block = field.encode([values[c] for c in members], streams)
            field.commit(block)
            batch = _gather(self._name, field.pages, block.refs)
            for c, refs in zip(members, block.refs, strict=True):
                encoded[c] = batch  # pickled once
                field.pages.release(refs)
        return encoded


def _gather(sender: bytes, pages: Pages, refs: list[list[int]]) -> WriteBatch:
    """Copies out all that these live references lead to."""
    views = {number: page.data for number, page in pages.table.pages.items()}
    stacks: dict[int, bytes] = {}
    records: dict[int, bytes] = {}
    wanted = []
    for at in set(chain(*refs)):
        number, start = divmod(at, pages.page_bytes)
        layout = _stack_layout(views[number][start])
        stack = stacks[at] = views[number][start : start + layout.size].tobytes()
        wanted += [at - distance for distance in layout.unpack(stack)[2:] if distance]
    for at in wanted:
        if at not in records:
            number, start = divmod(at, pages.page_bytes)
            kind, size = RECORD_HEADER.unpack_from(views[number], start)
            records[at] = views[number][start : start + RECORD_HEADER.size + size].tobytes()
            if kind in _DELTAS:
                wanted.append(_key_of(at, records[at]))
    return WriteBatch(sender, refs, stacks, records)


_Copy = tuple[int, int]  # where a piece now is, and the oldest offset that decoding it reads


class Receiver:
    """Turns batches into blocks for one field."""

    def __init__(self, field: Field) -> None:
        self._pages = pages = field.pages
        # Here each frame of an item may bring its key, which takes twice an encoder's margin.
        span = pages.geometry.span_pages * pages.page_bytes
        self._reach = 2 * pages.geometry.reach(field.spec.item_bytes) - span
        self._recent: dict[tuple[bytes, int], _Copy] = {}
        self._earlier: dict[tuple[bytes, int], _Copy] = {}
        self._end = pages.head

    def receive(self, batch: WriteBatch) -> Block:
        """As for an encoder, a block that is not committed is never referred to."""
        sender = batch.sender
        if self._end != self._pages.head:
            self._recent, self._earlier = {}, {}
        elif len(self._recent) > _PIECES_REMEMBERED:
            self._recent, self._earlier = {}, self._recent
        copies = {
            at: copy
            for at in chain(batch.stacks, batch.records)
            if (copy := self._recent.get((sender, at)) or self._earlier.get((sender, at)))
        }
        mover = _Mover(batch, copies, self._pages, self._reach)
        items = [[mover.stack(ref) for ref in item] for item in zip(*batch.refs, strict=True)]
        self._end = mover.cursor
        self._recent.update(((sender, at), copy) for at, copy in copies.items())
        return Block(b"".join(mover.parts), list(map(list, zip(*items, strict=True))), 0, 0)


class _Mover:
    """Lays one batch out from the head on, and adds what it copies to `copies`."""

    def __init__(
        self, batch: WriteBatch, copies: dict[int, _Copy], pages: Pages, reach: int
    ) -> None:
        self._batch, self._copies = batch, copies
        self._page_bytes, self._reach = pages.page_bytes, reach
        self.cursor = pages.head
        self.parts: list[bytes] = []

    def stack(self, at: int) -> int:
        horizon = self.cursor - self._reach
        copy = self._copies.get(at)
        if copy and copy[1] >= horizon:
            return copy[0]
        stack = self._batch.stacks[at]
        layout = _stack_layout(stack[0])
        frames, axis, *distances = layout.unpack(stack)
        records = [distance and self._record(at - distance, horizon) for distance in distances]
        here = self._reserve(layout.size)
        self.parts.append(layout.pack(frames, axis, *(r and here - r[0] for r in records)))
        self._copies[at] = here, min((record[1] for record in records if record), default=here)
        return here

    def _record(self, at: int, horizon: int) -> _Copy:
        copy = self._copies.get(at)
        if copy and copy[1] >= horizon:
            return copy
        record = self._batch.records[at]
        is_delta = record[0] in _DELTAS
        key_at, needs = self._record(_key_of(at, record), horizon) if is_delta else (0, 0)
        here = self._reserve(len(record))
        if key_at:
            record = record[: RECORD_HEADER.size] + LINK.pack(here - key_at) + record[_AFTER_LINK:]
        self.parts.append(record)
        copy = self._copies[at] = here, needs or here
        return copy

    def _reserve(self, size: int) -> int:
        """Where the next part goes: on the next page if this one has no room for it."""
        left = self._page_bytes - self.cursor % self._page_bytes
        if size + SLACK > left:
            self.parts.append(bytes(left))
            self.cursor += left
        self.cursor += size
        return self.cursor - size


def _key_of(at: int, delta: bytes) -> int:
    distance: int = LINK.unpack_from(delta, RECORD_HEADER.size)[0]
    return at - distance


@cache
def _stack_layout(frames: int) -> struct.Struct:
    return struct.Struct(f"{STACK_HEADER.format}{frames}{LINK.format[1:]}")
