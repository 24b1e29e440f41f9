"""Copies stacks and their records into a field's pages. move.c gives the same bytes."""

import numpy as np

from torchxb_kernels.format import LINK, RECORD_HEADER, SLACK, STACK_HEADER
from torchxb_kernels.interface import Array, Destination, Moved, Refs
from torchxb_kernels.page_table import PageTable
from torchxb_kernels.reference.records import linked_records, read_chain, read_stack


def move(table: PageTable, refs: Refs, to: Destination, outs: list[Array]) -> Moved:
    data, page_bytes = bytearray(), 1 << to.shift
    copies = to.known.tolist()
    newest = {origin: (at, needs) for origin, at, needs in copies}

    def copy(origin: int, size: int, links_at: int, bases: list[tuple[int, int]]) -> None:
        left = page_bytes - (to.head + len(data)) % page_bytes
        data.extend(bytes(left if size + SLACK > left else 0))
        at, piece = to.head + len(data), bytearray(source(origin)[:size])
        for n, (base, _) in enumerate(bases):
            LINK.pack_into(piece, links_at + n * LINK.size, base and at - base)
        data.extend(piece)
        newest[origin] = at, min((needs for _, needs in bases if needs), default=at)
        copies.append([origin, *newest[origin]])

    def source(at: int) -> memoryview:
        number, within = divmod(at, 1 << table.shift)
        return table.pages[number].data[within:]

    def move_record(at: int, length: int, horizon: int) -> tuple[int, int]:
        if at not in newest or newest[at][1] < horizon:
            base_at = read_chain(table, at, length)[at].base_at
            bases = [move_record(base_at, length, horizon)] if base_at else []
            size = RECORD_HEADER.size + RECORD_HEADER.unpack_from(source(at))[1]
            copy(at, size, RECORD_HEADER.size, bases)
        return newest[at]

    def move_stack(ref: int) -> int:
        horizon = to.head + len(data) - to.reach
        if ref not in newest or newest[ref][1] < horizon:
            links = linked_records(table, read_stack(table, ref))
            bases = [move_record(at, length, horizon) if at else (0, 0) for at, length in links]
            copy(ref, STACK_HEADER.size + LINK.size * len(bases), STACK_HEADER.size, bases)
        return int(newest[ref][0])

    moved = np.array([ref and move_stack(ref) for ref in refs.tolist()], np.int64)
    start = 0
    for out in outs:
        part = data[start : start + page_bytes - (to.head + start) % page_bytes]
        out[: len(part)] = np.frombuffer(part, np.uint8)
        start += len(part)
    return Moved(moved, np.array(copies, np.int64).reshape(-1, 3), to.head + len(data))
