"""See Note [Gathered pages]. gather.c gives the same bytes."""

import numpy as np

from torchxb_kernels.format import (
    DIGEST,
    KINDS,
    LINK,
    RECORD_HEADER,
    SLACK,
    STACK_HEADER,
    Kind,
)
from torchxb_kernels.interface import Expand, Refs
from torchxb_kernels.page_table import PageTable
from torchxb_kernels.plan import (
    MOST_LINK,
)
from torchxb_kernels.reference import rle
from torchxb_kernels.reference.decoder import decode_frame
from torchxb_kernels.reference.planner import plan
from torchxb_kernels.reference.records import (
    linked_records,
    read_chain,
    read_description,
    read_stack,
    root_identity,
)

__all__ = ["gather", "plan"]


def gather(
    table: PageTable, refs: Refs, kinds: int, expand: Expand, page: rle.Bytes, start: int
) -> tuple[Refs, int]:
    data = bytearray()
    moved: dict[int, int] = {}
    roots: dict[tuple[object, ...], int] = {}  # the first copy of each
    descriptions: dict[bytes, int] = {}  # the first copy of each filter's
    root_length: list[int] = []  # only roots for frames of the first length met are shared

    def move(at: int, length: int) -> int:
        if at in moved and start + len(data) - moved[at] < MOST_LINK:
            return moved[at]
        chain = read_chain(table, at, length)
        record = chain[at]
        if record.digest:
            root_length.append(length)
            first = roots.setdefault(root_identity(record, length), at)
            if first != at and length == root_length[0]:
                return move(first, length)
        kind, payload = record.kind, record.payload.tobytes()
        if not all(_is_among(link.kind, kinds) for link in chain.values()):
            kind, payload = Kind.RAW, decode_frame(table, at, length, expand, {}).tobytes()
        elif record.base_at:
            base_at = move(record.base_at, length)
            payload = LINK.pack(start + len(data) - base_at) + payload
        elif KINDS[kind].is_root:
            payload = DIGEST.pack(record.digest) + payload
        moved[at] = start + len(data)
        data.extend(RECORD_HEADER.pack(kind, len(payload)) + payload)
        return moved[at]

    gathered = np.zeros(len(refs), np.int64)
    for item in np.flatnonzero(refs).tolist():
        ref = int(refs[item])
        stack = read_stack(table, ref)
        if stack.filter_at:
            first = descriptions.setdefault(read_description(table, stack), stack.filter_at)
            stack = stack._replace(filter_at=first)
        records = [at and move(at, length) for at, length in linked_records(table, stack)]
        gathered[item] = here = start + len(data)
        number, within = divmod(ref, 1 << table.shift)
        data.extend(table.pages[number][within : within + STACK_HEADER.size].data)
        data.extend(b"".join(LINK.pack(at and here - at) for at in records))
    end = start + len(data) + SLACK
    if end <= len(page):
        page[start:end] = np.frombuffer(data + bytes(SLACK), np.uint8)
    return gathered, end


def _is_among(kind: Kind, kinds: int) -> bool:
    return kind == Kind.RAW or bool(kinds >> kind & 1)
