"""Reads batches in C: draws rows, selects them, and decodes them."""

import numpy as np
import torch

from torchxb_kernels import reference, selection
from torchxb_kernels.format import KINDS, Kind
from torchxb_kernels.interface import Array, Expand, Refs
from torchxb_kernels.native import _native
from torchxb_kernels.page_table import PageTable
from torchxb_kernels.selection import Decoding, Index, Selectable

# An output this large would not stay in the processor's cache, and stores that bypass the cache are
# then twice as fast (14 MB on an Ice Lake Xeon). At 2 MB the two are level.
_STREAM_FROM_BYTES = 4 << 20
# Decoding this much rle takes about as long as waking a thread.
_BYTES_FOR_A_THREAD = 1 << 20
# Kinds that take about so many times as long for each byte, and so are worth a thread sooner.
_SLOWNESS: dict[int, int] = {Kind.LZ4: 4, Kind.ZSTD: 12} | {
    kind: 4 for kind, info in KINDS.items() if info.codec == "pixel"
}
_LEAST_BYTES_FOR_THREADS = 2 * _BYTES_FOR_A_THREAD // max(_SLOWNESS.values())


def draw(bits: np.random.BitGenerator, bound: int, count: int) -> Refs:
    drawn = _native.draw(bits, bound, count)
    return reference.draw(bits, bound, count) if drawn is None else drawn


def take(columns: list[Selectable], index: Index) -> list[Array]:
    return _native.take(columns, index) or selection.take(columns, index)


def read(
    columns: list[Selectable], index: Index | None, decodings: list[Decoding], expand: Expand
) -> list[Array]:
    fields = []
    for table, positions, outs in decodings:
        field, size, threads = _describe(table), len(outs) * outs[0].nbytes, 1
        if size >= _LEAST_BYTES_FOR_THREADS and (allowed := torch.get_num_threads()) > 1:
            slowness = _SLOWNESS.get(_native.first_kind(field, columns[positions[0]]), 1)
            threads = min(allowed, size * slowness // _BYTES_FOR_A_THREAD)
        fields.append((field, positions, outs, size >= _STREAM_FROM_BYTES, threads))
    arrays = _native.read(columns, index, fields, expand)
    if arrays is None:  # the C takes only usual arrays, so NumPy selects
        arrays = _native.read(selection.take(columns, index or []), None, fields, expand)
    return arrays or []


def decode(table: PageTable, refs: list[Refs], outs: list[Array], expand: Expand) -> None:
    read([*refs], None, [(table, [0, 1][: len(refs)], outs)], expand)


def check(table: PageTable, refs: Refs, span: int, expand: Expand) -> int:
    return _native.check(_describe(table), refs, span, expand)


def first_alike(table: PageTable, refs: Refs) -> Refs:
    return _native.first_alike(_describe(table), refs)


def _describe(table: PageTable) -> tuple[Refs, int, int, tuple[int, ...]]:
    return table.entries, table.shift, table.item_bytes, table.shape
