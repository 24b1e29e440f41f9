"""Reads stacks and records out of pages. Anything impossible raises ValueError."""

import math
from typing import NamedTuple

from torchxb_kernels.filters import Filter, parse
from torchxb_kernels.format import (
    DIGEST,
    FILTERED,
    KINDS,
    LINK,
    MAX_CHAIN,
    MAX_FRAMES,
    NARROW,
    RECORD_HEADER,
    SLACK,
    STACK_HEADER,
    Kind,
)
from torchxb_kernels.page_table import PageTable
from torchxb_kernels.reference.rle import Bytes


class Stack(NamedTuple):
    """If it is filtered, `frame_bytes` and `chunks` describe its stored frames, laid end to end."""

    records: list[int]  # an offset for each frame, or 0 for zeros
    frame_bytes: int
    chunks: int  # the pieces that each frame is cut into; 1 if each frame is contiguous
    axis: int = 0
    filter_at: int = 0  # the record that describes its filter, or 0 if it has none


class Record(NamedTuple):
    kind: Kind
    payload: Bytes  # after any link or digest
    base_at: int = 0  # the record that this one is a difference from, or 0
    digest: int = 0  # a root's, which all its copies share


def read_stack(table: PageTable, ref: int) -> Stack:
    if ref == 0:
        return Stack([0], table.item_bytes, 1)
    frames, axis = STACK_HEADER.unpack(_locate(table, ref, 0, STACK_HEADER.size).data)
    flags, axis = axis & (FILTERED | NARROW), axis & ~(FILTERED | NARROW)
    _require(1 <= frames <= MAX_FRAMES and flags != NARROW and axis < len(table.shape))
    _require(table.shape[axis] % frames == 0)
    links = _locate(table, ref, STACK_HEADER.size, LINK.size * (frames + bool(flags)))
    distances = links.view("<u4").tolist()
    _require(max(distances) < ref)
    records = [distance and ref - distance for distance in distances]
    if not flags:
        return Stack(records, table.item_bytes // frames, math.prod(table.shape[:axis]), axis)
    _require(records[-1] != 0)
    stored_bytes = math.prod(table.shape) if flags & NARROW else table.item_bytes
    return Stack(records[:-1], stored_bytes // frames, 1, axis, records[-1])


def read_description(table: PageTable, stack: Stack) -> bytes:
    """The bytes that describe a filtered stack's filter. They are the payload of a raw record."""
    kind, size = RECORD_HEADER.unpack(_locate(table, stack.filter_at, 0, RECORD_HEADER.size).data)
    _require(kind == Kind.RAW)
    return _locate(table, stack.filter_at, RECORD_HEADER.size, size).tobytes()


def read_filter(table: PageTable, stack: Stack) -> Filter:
    numbers = math.prod(table.shape)
    itemsize, count = table.item_bytes // numbers, numbers // len(stack.records)
    found = parse(read_description(table, stack), itemsize, count)
    _require(stack.frame_bytes == (count if found.IS_NARROW else count * itemsize))
    return found


def linked_records(table: PageTable, stack: Stack) -> list[tuple[int, int]]:
    """The offset of each record that a stack links to, and the length to read it with."""
    links = [(at, stack.frame_bytes) for at in stack.records]
    if stack.filter_at:
        links.append((stack.filter_at, len(read_description(table, stack))))
    return links


def read_record(table: PageTable, at: int, frame_bytes: int) -> Record:
    kind, size = RECORD_HEADER.unpack(_locate(table, at, 0, RECORD_HEADER.size).data)
    _require(size == frame_bytes if kind == Kind.RAW else 0 < size <= frame_bytes)
    payload = _locate(table, at, RECORD_HEADER.size, size)
    if KINDS[Kind(kind)].is_root:
        _require(size > DIGEST.size)
        return Record(Kind(kind), payload[DIGEST.size :], 0, *DIGEST.unpack_from(payload.data))
    if not KINDS[Kind(kind)].bases:
        return Record(Kind(kind), payload)
    _require(size > LINK.size)
    (distance,) = LINK.unpack_from(payload.data)
    _require(0 < distance < at)
    return Record(Kind(kind), payload[LINK.size :], at - distance)


def read_chain(table: PageTable, at: int, frame_bytes: int) -> dict[int, Record]:
    """All the records that a frame is decoded from, by offset: its own, then the base of each."""
    record = read_record(table, at, frame_bytes)
    chain = {at: record}
    while record.base_at:
        base = chain[record.base_at] = read_record(table, record.base_at, frame_bytes)
        _require(len(chain) <= MAX_CHAIN and base.kind in KINDS[record.kind].bases)
        header = slice(KINDS[record.kind].shared_header)
        _require(record.payload[header].tobytes() == base.payload[header].tobytes())
        record = base
    return chain


def root_identity(root: Record, frame_bytes: int) -> tuple[object, ...]:
    """What two copies of a root share, if one can be read in the other's place."""
    return root.digest, frame_bytes, root.kind, len(root.payload), root.payload[:8].tobytes()


def _locate(table: PageTable, at: int, skip: int, size: int) -> Bytes:
    number, start = divmod(at, 1 << table.shift)
    end = start + skip + size
    _require(number in table.pages and end <= len(table.pages[number]) - SLACK)
    return table.pages[number][start + skip : end]


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError("a stored record is damaged")
