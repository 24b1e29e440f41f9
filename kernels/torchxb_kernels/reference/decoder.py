"""Decodes batches of observations from pages, and checks pages that come from outside."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from torchxb_kernels.format import MAX_CHAIN, MAX_FRAMES
from torchxb_kernels.interface import Array, Expand, Refs
from torchxb_kernels.page_table import PageTable
from torchxb_kernels.reference.kinds import check_record, decode_record
from torchxb_kernels.reference.records import read_chain, read_filter, read_stack
from torchxb_kernels.reference.rle import Bytes
from torchxb_kernels.selection import Decoding, Index, Selectable, take


def read(
    columns: list[Selectable], index: Index | None, decodings: list[Decoding], expand: Expand
) -> list[Array]:
    arrays: list[Any] = list(columns if index is None else take(columns, index))
    for table, positions, outs in decodings:
        decode(table, [arrays[c] for c in positions], outs, expand)
        for c, out in zip(positions, outs, strict=True):
            arrays[c] = out
    return arrays


def decode(table: PageTable, refs: list[Refs], outs: list[Array], expand: Expand) -> None:
    items = [out.reshape(-1).view(np.uint8).reshape(-1, table.item_bytes) for out in outs]
    recent: dict[tuple[int, int], Bytes] = {}
    for item, item_refs in enumerate(zip(*(r.reshape(-1).tolist() for r in refs), strict=True)):
        if len(recent) > MAX_CHAIN * MAX_FRAMES:
            recent.clear()
        for ref, out in zip(item_refs, items, strict=True):
            stack = read_stack(table, ref)
            chunks = math.prod(table.shape[: stack.axis])
            pieces = out[item].reshape(chunks, len(stack.records), -1)
            for index, at in enumerate(stack.records):
                frame = decode_frame(table, at, stack.frame_bytes, expand, recent)
                if stack.filter_at:
                    frame = read_filter(table, stack).undo(frame).view(np.uint8)
                pieces[:, index] = frame.reshape(chunks, -1)


def check(table: PageTable, refs: Refs, span: int, expand: Expand) -> int:
    @lru_cache(maxsize=4096)
    def oldest_read(at: int, length: int) -> int:
        """The oldest offset that decoding the frame reads. Raises ValueError if it is damaged."""
        record = read_chain(table, at, length)[at]
        check_record(record, length, expand)
        return oldest_read(record.base_at, length) if record.base_at else at

    for count, ref in enumerate(refs.reshape(-1).tolist()):
        try:
            stack = read_stack(table, ref)
            if stack.filter_at and read_filter(table, stack) and ref - stack.filter_at > span:
                return count
            if any(ref - oldest_read(at, stack.frame_bytes) > span for at in stack.records if at):
                return count
        except ValueError:
            return count
    return refs.size


def first_alike(table: PageTable, refs: Refs) -> Refs:
    firsts, seen = np.full(len(refs), -1, np.int64), dict[object, int]()
    for position, stack in enumerate(read_stack(table, ref) for ref in refs.tolist()):
        if stack.filter_at:
            form = read_filter(table, stack), len(stack.records), stack.axis
            firsts[position] = seen.setdefault(form, position)
    return firsts


def decode_frame(
    table: PageTable, at: int, length: int, expand: Expand, cache: dict[tuple[int, int], Bytes]
) -> Bytes:
    """The frame of the record at `at`, or zeros if that is 0. Adds what it decodes to `cache`."""
    frame = None
    if at:
        for offset, record in reversed(read_chain(table, at, length).items()):
            if (offset, length) not in cache:
                cache[offset, length] = decode_record(record, frame, length, expand)
            frame = cache[offset, length]
    return np.zeros(length, np.uint8) if frame is None else frame
