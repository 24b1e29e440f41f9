"""See Note [Gather, then plan]. pack.c and plan.c give the same bytes."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from torchxb_kernels.format import (
    LINK,
    RECORD_HEADER,
    SLACK,
    STACK_HEADER,
    TILE_BYTES,
    TILE_HEADER,
    Kind,
)
from torchxb_kernels.interface import Expand, Refs
from torchxb_kernels.page_table import PageTable
from torchxb_kernels.plan import (
    ALIGNMENT,
    FIRST_OFFSET,
    MOST_LINK,
    Plan,
    RecordJob,
    Section,
    TileJob,
)
from torchxb_kernels.reference import rle
from torchxb_kernels.reference.decoder import decode_frame
from torchxb_kernels.reference.records import (
    Record,
    Stack,
    read_chain,
    read_key,
    read_record,
    read_stack,
)

_TILED = (Kind.RAW, Kind.KEY, Kind.DELTA)


def gather(
    table: PageTable, refs: Refs, kinds: int, expand: Expand, page: rle.Bytes, start: int
) -> tuple[Refs, int]:
    data = bytearray()
    moved: dict[int, int] = {}

    def move(at: int, length: int) -> int:
        if at in moved and start + len(data) - moved[at] < MOST_LINK:
            return moved[at]
        chain = read_chain(table, at, length)
        record = chain[at]
        kind, payload = record.kind, record.payload.tobytes()
        if not all(_is_among(link.kind, kinds) for link in chain.values()):
            kind, payload = Kind.RAW, decode_frame(table, at, length, expand, {}).tobytes()
        elif record.base_at:
            base_at = move(record.base_at, length)
            payload = LINK.pack(start + len(data) - base_at) + payload
        moved[at] = start + len(data)
        data.extend(RECORD_HEADER.pack(kind, len(payload)) + payload)
        return moved[at]

    gathered = np.zeros(len(refs), np.int64)
    for item in np.flatnonzero(refs).tolist():
        ref = int(refs[item])
        stack = read_stack(table, ref)
        records = [at and move(at, stack.frame_bytes) for at in stack.records]
        gathered[item] = here = start + len(data)
        number, within = divmod(ref, 1 << table.shift)
        data.extend(table.pages[number][within : within + STACK_HEADER.size].data)
        data.extend(b"".join(LINK.pack(at and here - at) for at in records))
    end = start + len(data) + SLACK
    if end <= len(page):
        page[start:end] = np.frombuffer(data + bytes(SLACK), np.uint8)
    return gathered, end


def plan(
    table: PageTable, refs: Refs, kinds: int, places: Refs, outs: Refs, page: rle.Bytes, start: int
) -> Plan:
    tiles: list[TileJob] = []
    copies: list[TileJob] = []
    jobs: defaultdict[Kind, list[RecordJob]] = defaultdict(list)
    declined, expanded, scratch_bytes = [], {}, FIRST_OFFSET

    def place(at: int, record: Record) -> int:
        """Where a record's payload is in the source."""
        number, within = divmod(at, 1 << table.shift)
        header = RECORD_HEADER.size + LINK.size * (record.kind == Kind.DELTA)
        return int(places[number % len(places)]) + within + header

    for item, (ref, out) in enumerate(zip(refs.tolist(), outs.tolist(), strict=True)):
        stack = read_stack(table, ref)
        length = stack.frame_bytes
        records = [read_record(table, at, length) if at else None for at in stack.records]
        if not all(record is None or _is_among(record.kind, kinds) for record in records):
            declined.append(item)
            continue
        for frame, (at, record) in enumerate(zip(stack.records, records, strict=True)):
            if record is None:
                tiles += _tile_jobs(stack, frame, out, {})
            elif record.kind in _TILED:
                parts = {record.kind: _tile_places(record, place(at, record), length)}
                if record.key_at:
                    key = read_key(table, record.key_at, length)
                    parts[key.kind] = _tile_places(key, place(record.key_at, key), length)
                tiles += _tile_jobs(stack, frame, out, parts)
            else:
                if at not in expanded:
                    expanded[at] = scratch_bytes
                    job = RecordJob(place(at, record), len(record.payload), scratch_bytes, length)
                    jobs[record.kind].append(job)
                    scratch_bytes += length + -length % ALIGNMENT
                raw = list(range(expanded[at], expanded[at] + length, TILE_BYTES))
                copies += _tile_jobs(stack, frame, out, {Kind.RAW: raw})

    sections, end = [], start
    lists: list[Sequence[TileJob | RecordJob]] = [tiles, copies, *(jobs[k] for k in sorted(jobs))]
    for rows in lists:
        data, at = np.array(rows, np.int64).reshape(-1).view(np.uint8), end + -end % ALIGNMENT
        end = at + len(data)
        if end <= len(page):
            page[at:end] = data
        sections.append(Section(at, len(rows), max((row.length for row in rows), default=0)))
    by_kind = dict(zip(sorted(jobs), sections[2:], strict=True))
    return Plan(end + -end % ALIGNMENT, scratch_bytes, declined, sections[0], sections[1], by_kind)


def _is_among(kind: Kind, kinds: int) -> bool:
    return kind == Kind.RAW or bool(kinds >> kind & 1)


def _tile_places(record: Record, payload_at: int, length: int) -> list[int]:
    places, within = [], 0
    for start in range(0, length, TILE_BYTES):
        places.append(payload_at + within)
        size = min(TILE_BYTES, length - start)
        if record.kind != Kind.RAW:
            counts = TILE_HEADER.unpack_from(record.payload.data, within)
            size = TILE_HEADER.size + -(-size // 512) + sum(counts)
        within += size
    return places


def _tile_jobs(stack: Stack, frame: int, out: int, parts: dict[Kind, list[int]]) -> list[TileJob]:
    length = stack.frame_bytes
    chunk = length // stack.chunks
    stride = chunk * len(stack.records) if stack.chunks > 1 else chunk
    return [
        TileJob(
            out + frame * chunk,
            start,
            min(TILE_BYTES, length - start),
            chunk,
            stride,
            *(parts[kind][tile] if kind in parts else 0 for kind in _TILED),
        )
        for tile, start in enumerate(range(0, length, TILE_BYTES))
    ]
