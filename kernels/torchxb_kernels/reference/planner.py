"""See Note [Plans]. plan.c and jobs.c give the same bytes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product

import numpy as np

from torchxb_kernels.format import IMAGE_HEADER, KINDS, MAX_CHAIN, TILE_BYTES, TILE_HEADER, Kind
from torchxb_kernels.interface import Refs
from torchxb_kernels.plan import (
    ALIGNMENT,
    MOST_FETCH_BYTES,
    MOST_PLACES,
    MOST_PLAIN_BYTES,
    SECTOR_BYTES,
    FetchJob,
    PixelJob,
    Plan,
    RecordJob,
    Section,
    Source,
    TileJob,
    as_bytes,
)
from torchxb_kernels.reference import pixel
from torchxb_kernels.reference.records import Record, read_chain, read_stack, root_identity
from torchxb_kernels.reference.rle import Bytes
from torchxb_kernels.selection import Index, Selectable

_Target = tuple[int, int, int, int]  # the first fields of a TileJob or a PixelJob


@dataclass(eq=False)
class _Node:
    """A record that the batch reads."""

    record: Record
    length: int  # of its frame
    source: int = -1  # none, for a plain column
    at: int = 0
    base: "_Node | None" = None
    frame: "_Frame | None" = None  # its newest
    offset: int = 0  # of its payload, as the device sees it
    decoded_at: int = 0  # in scratch, once a library has a job for it


@dataclass
class _Frame:
    """A frame that is decoded once, and stored in each of its places."""

    node: _Node | None  # None for zeros
    length: int
    spacing: tuple[int, int]  # chunk and stride
    places: list[int] = field(default_factory=list)


def plan(
    columns: list[Selectable],
    index: Index | None,
    sources: list[Source],
    outs: list[int],
    kinds: int,
    origin: int,
    page: Bytes,
    start: int,
) -> Plan:
    planner = _Planner(sources, origin, page, start)
    owners = {c: number for number, source in enumerate(sources) for c in source.columns}
    for c, (array, out) in enumerate(zip(as_bytes(columns, index, sources), outs, strict=True)):
        if c in owners:
            planner.add_items(owners[c], array, out - origin)
        else:
            planner.add_bytes(array, out - origin)
    return planner.finish(kinds | 1 << Kind.RAW)


class _Planner:
    def __init__(self, sources: list[Source], origin: int, page: Bytes, start: int) -> None:
        self._sources, self._origin, self._page, self._cursor = sources, origin, page, start
        self._scratch_end = len(page) + -len(page) % ALIGNMENT
        self._staged_bytes, self._has_filters = 0, False
        self._nodes: list[_Node] = []
        self._known: dict[tuple[int, int, int], _Node] = {}
        self._roots: dict[tuple[object, ...], _Node] = {}
        self._frames: list[_Frame] = []
        self._fetches: list[FetchJob] = []
        # By section: each job with its length, its places and its records.
        self._jobs: defaultdict[Kind, list[tuple[Sequence[int], int, int, int]]] = defaultdict(list)

    def add_items(self, source: int, refs: Refs, out: int) -> None:
        table = self._sources[source].table
        for item, ref in enumerate(refs.tolist()):
            records, length, chunks, _, filter_at = read_stack(table, ref)
            self._has_filters |= bool(filter_at)
            chunk = length // chunks
            spacing = chunk, chunk * len(records) if chunks > 1 else chunk
            for frame, at in enumerate(records):
                node = self._node_at(source, at, length) if at else None
                self._use(node, length, spacing, out + item * table.item_bytes + frame * chunk)

    def add_bytes(self, data: Bytes, out: int) -> None:
        at = self._write(data, ALIGNMENT)
        for done in range(0, len(data), MOST_PLAIN_BYTES):
            part = data[done : done + MOST_PLAIN_BYTES]
            node = _Node(Record(Kind.RAW, part), len(part), offset=at + done)
            self._use(node, len(part), (len(part), len(part)), out + done)

    def finish(self, kinds: int) -> Plan:
        unknown = [0] * len(self._sources)
        for node in self._nodes:  # which grows as the bases are found
            unknown[node.source] |= 1 << node.record.kind & ~kinds
            if node.record.base_at:
                node.base = self._node_at(node.source, node.record.base_at, node.length)
        if not any(unknown):
            for node in self._nodes:
                if self._first_copy(node) is node:
                    node.offset = self._place(node)
            at = self._write_numbers([place for frame in self._frames for place in frame.places])
            for frame in self._frames:
                self._add_jobs(frame, (at, len(frame.places), *frame.spacing))
                at += 8 * len(frame.places)
        sections = []
        for kind in sorted(self._jobs):
            jobs, lengths, places, records = zip(*self._jobs[kind], strict=True)
            at = self._write_numbers(jobs)
            sections.append(Section(kind, at, len(jobs), max(lengths), max(places), max(records)))
        fetches_start = self._write_numbers(self._fetches)
        fetched = sum(job.size for job in self._fetches)
        sizes = self._cursor, self._scratch_end, fetches_start, fetched, self._staged_bytes
        return Plan(*sizes, self._has_filters, sections[::-1], unknown)

    def _node_at(self, source: int, at: int, length: int) -> _Node:
        if (source, at, length) not in self._known:
            record = read_chain(self._sources[source].table, at, length)[at]
            self._nodes.append(_Node(record, length, source, at))
            self._known[source, at, length] = self._nodes[-1]
        return self._known[source, at, length]

    def _first_copy(self, node: _Node) -> _Node:
        """The first node that holds the same root, if this is one."""
        key = node.source, *root_identity(node.record, node.length)
        return self._roots.setdefault(key, node) if node.record.digest else node

    def _use(self, node: _Node | None, length: int, spacing: tuple[int, int], out: int) -> None:
        frame = node.frame if node else None
        if frame is None or len(frame.places) == MOST_PLACES or frame.spacing != spacing:
            frame = _Frame(node, length, spacing)
            self._frames.append(frame)
        if node:
            node.frame = frame
        frame.places.append(out)

    def _place(self, node: _Node) -> int:
        table, _, places, is_resident = self._sources[node.source]
        row, payload = (node.at >> table.shift) % len(table.entries), node.record.payload
        address, page_address = payload.ctypes.data, int(table.entries[row, 1])
        if places is not None and is_resident:
            return int(places[row]) - self._origin + address - page_address
        if places is None or places[row] != page_address:
            self._staged_bytes += len(payload)
            return self._write(payload)
        first, end = address - address % SECTOR_BYTES, address + len(payload)
        end += -end % SECTOR_BYTES
        offset = self._scratch_end + address - first
        for at in range(first, end, MOST_FETCH_BYTES):
            self._fetches.append(FetchJob(at, self._scratch_end, min(end - at, MOST_FETCH_BYTES)))
            self._scratch_end += self._fetches[-1].size
        return offset

    def _add_jobs(self, frame: _Frame, target: _Target) -> None:
        chain, node = list[_Node](), frame.node
        while node:
            chain.insert(0, self._first_copy(node))
            node = node.base
        codec = KINDS[chain[0].record.kind].codec if chain else "rle"
        section, raw = Kind.KEY, 0
        if codec == "pixel":
            for job in _pixel_jobs(target, frame.length, chain):
                self._jobs[Kind.PIXEL_KEY].append((job, job.rows, target[1], len(chain)))
            return
        if codec == "none":
            raw = chain.pop(0).offset
        elif codec != "rle":
            raw = self._decoded_at(chain.pop(), target[1])
            section = Kind.KEY if self._origin else Kind.RAW
        for tile in _tile_jobs(target, frame.length, raw, chain):
            self._jobs[section].append((tile, tile.length, target[1], len(chain)))

    def _decoded_at(self, node: _Node, places: int) -> int:
        if not node.decoded_at:
            node.decoded_at = self._scratch_end + -self._scratch_end % ALIGNMENT
            self._scratch_end = node.decoded_at + node.length
            job = RecordJob(node.offset, len(node.record.payload), node.decoded_at, node.length)
            self._jobs[node.record.kind].append((job, node.length, places, 1))
        return node.decoded_at

    def _write_numbers(self, numbers: Sequence[object]) -> int:
        return self._write(np.array(numbers, np.int64).ravel().view(np.uint8), ALIGNMENT)

    def _write(self, data: Bytes, alignment: int = 1) -> int:
        at = self._cursor + -self._cursor % alignment
        self._cursor = at + len(data)
        if self._cursor <= len(self._page):
            self._page[at : self._cursor] = data
        return at


def _tile_jobs(target: _Target, length: int, raw: int, chain: list[_Node]) -> Iterator[TileJob]:
    passed = [0] * len(chain)
    for start in range(0, length, TILE_BYTES):
        size = min(TILE_BYTES, length - start)
        tiles = [0] * bool(raw) + [node.offset + at for node, at in zip(chain, passed, strict=True)]
        tiles += [0] * (MAX_CHAIN - len(tiles))
        yield TileJob(*target, start, size, raw and raw + start, *tiles)
        for r, node in enumerate(chain):
            counts = TILE_HEADER.unpack_from(node.record.payload.data, passed[r])
            passed[r] += TILE_HEADER.size + -(-size // 512) + sum(counts)


def _pixel_jobs(target: _Target, length: int, chain: list[_Node]) -> Iterator[PixelJob]:
    channels, is_interleaved, height, width = pixel.read_image(chain[0].record.payload, length)
    steps = (width * channels, channels, 1) if is_interleaved else (width, 1, height * width)
    passed = [IMAGE_HEADER.size] * len(chain)
    for image, top, left in product(
        range(0, length, channels * height * width),
        range(0, height, pixel.TILE_ROWS),
        range(0, width, pixel.TILE_COLUMNS),
    ):
        tiles = [0] * MAX_CHAIN
        for r, node in enumerate(chain):
            (size,) = pixel.TILE_SIZE.unpack_from(node.record.payload.data, passed[r])
            tiles[r] = size and node.offset + passed[r] + pixel.TILE_SIZE.size
            passed[r] += pixel.TILE_SIZE.size + size
        rows, columns = min(height - top, pixel.TILE_ROWS), min(width - left, pixel.TILE_COLUMNS)
        start = image + top * steps[0] + left * steps[1]
        yield PixelJob(*target, start, rows, columns, channels, *steps, *tiles)
