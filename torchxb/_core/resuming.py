"""Finds the keys of stored items, for streams that their encoder has forgotten.

Note [Resuming a stream]
After a load, or after a block that was never committed, each stream starts afresh with a key. With
many streams of few rows, those keys can outweigh all the rest. A budget would then refuse them, the
refusal would start the streams afresh again, and no write would ever pass. So under a budget the
streams take up the keys that are stored. A file that was loaded without being verified may have
damaged items, and those streams start afresh.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from torchxb._core.codecs import expand
from torchxb_kernels.format import IMAGE_HEADER, KINDS
from torchxb_kernels.interface import EncoderConfig, Layout, Refs, Rows, StoredKey
from torchxb_kernels.page_table import PageTable
from torchxb_kernels.reference.kinds import check_record, decode_record
from torchxb_kernels.reference.records import Stack, read_chain, read_filter, read_stack


def last_turn(column: Refs, at: Rows, streams: int) -> Refs:
    """The items just before `column[at]`: one of each stream, if they take turns.

    If they do not, a key of another stream costs only memory.
    """
    rows = range(len(column))[at] if isinstance(at, slice) else np.ravel(at)
    first = int(rows[0]) * (column.size // len(column)) if len(rows) else 0
    return column.reshape(-1)[np.arange(first - streams, first) % column.size]


def layout_of(stack: Stack) -> Layout:
    return Layout(len(stack.records), stack.axis)


def stored_keys(
    table: PageTable, config: EncoderConfig, first_stream: int, earlier: Sequence[Refs]
) -> list[StoredKey]:
    """A key for each stream that can have one. `earlier` has each column's `last_turn`."""
    keys = []
    for c, refs in enumerate(earlier if config.columns_apart else earlier[-1:]):
        for turn, ref in enumerate(refs.tolist()):
            stream = (first_stream + turn) % config.streams + c * config.streams
            with suppress(ValueError):
                keys.append(_key_of(table, config, stream, ref))
    return list(filter(None, keys))


def _key_of(table: PageTable, config: EncoderConfig, stream: int, ref: int) -> StoredKey | None:
    """The key under an item's newest frame, if a delta of this encoder's may link to it."""
    stack = read_stack(table, ref)
    if not stack.records[-1] or layout_of(stack) != config.layout:
        return None
    chain = [*read_chain(table, stack.records[-1], stack.frame_bytes).items()]
    needs, first = chain[-1]
    if not KINDS[first.kind].is_tiled:
        return None
    for _, record in chain:
        check_record(record, stack.frame_bytes, expand)
    is_pixel = KINDS[first.kind].codec == "pixel"
    found = read_filter(table, stack) if stack.filter_at else None
    image = replace(config, filter=found).image if found else config.image
    if is_pixel and IMAGE_HEADER.unpack_from(first.payload.data) != image:
        return None
    at, frame = needs, decode_record(first, None, stack.frame_bytes, expand)
    if KINDS[first.kind].is_root and len(chain) > 1:
        at, frame = chain[-2][0], decode_record(chain[-2][1], frame, stack.frame_bytes, expand)
    return StoredKey(stream, frame.tobytes(), at, needs, is_pixel, len(first.payload), found)
