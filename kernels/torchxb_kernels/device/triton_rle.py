"""rle in Triton: a program for each TileJob, and a lane for each group of 8 bytes.

A lane keeps its bytes in one 64-bit word. See Note [Triton kernels take addresses].
"""

# Triton gives annotations a meaning of its own, so only the addresses have one.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls

import triton
import triton.language as tl


@triton.jit
def count_bits(byte):
    pairs = byte - ((byte >> 1) & 0x55)
    nibbles = (pairs & 0x33) + ((pairs >> 2) & 0x33)
    return (nibbles + (nibbles >> 4)) & 0x0F


@triton.jit
def load_byte(at):
    return tl.load(at).to(tl.int32)


@triton.jit
def load_short(at):
    return load_byte(at) | load_byte(at + 1) << 8


@triton.jit
def expand_masks(block_mask, group_masks, last_masks, group, is_inside):
    """For each group, its mask from the last of three levels, and the count of marks before it."""
    masks = tl.load(block_mask + (group >> 6), mask=is_inside, other=0).to(tl.int32)
    is_marked = (masks >> ((group >> 3) & 7)) & 1
    rank = tl.cumsum(tl.where(group & 7 == 0, is_marked, 0), 0)
    masks = tl.load(group_masks + (rank - 1), mask=is_marked != 0, other=0).to(tl.int32)
    is_marked = (masks >> (group & 7)) & 1
    rank = tl.cumsum(is_marked, 0)
    masks = tl.load(last_masks + (rank - 1), mask=is_marked != 0, other=0).to(tl.int32)
    counts = count_bits(masks)
    return masks, tl.cumsum(counts, 0) - counts


@triton.jit
def spread(byte, chunk, stride):
    """Where a byte of a frame lies in its stack, counted from the frame's place."""
    if stride != chunk:  # contiguous frames are spared the division
        byte += byte // chunk * (stride - chunk)
    return byte


@triton.jit
def _open_tile(tile, length, group):
    """For each group, the mask of its marked bytes and the address of the first one's literal."""
    group_masks = tile + 5 + (length + 511) // 512
    byte_masks = group_masks + load_byte(tile)
    masks, before = expand_masks(tile + 5, group_masks, byte_masks, group, group * 8 < length)
    return masks, byte_masks + load_short(tile + 1) + before


@triton.jit
def _fill_runs(tile, length, group):
    masks, literal = _open_tile(tile, length, group)
    byte, words = tl.load(literal - 1), tl.zeros_like(group).to(tl.uint64)
    for at in tl.static_range(8):
        is_marked = (masks >> at) & 1
        byte = tl.load(literal, mask=is_marked != 0, other=byte)
        words |= byte.to(tl.uint64) << 8 * at
        literal += is_marked
    return words


@triton.jit
def _patch(words, tile, length, group):
    masks, literal = _open_tile(tile, length, group)
    patched = tl.zeros_like(words)
    for at in tl.static_range(8):
        is_marked = (masks >> at) & 1
        byte = tl.load(literal, mask=is_marked != 0, other=(words >> 8 * at).to(tl.uint8))
        patched |= byte.to(tl.uint64) << 8 * at
        literal += is_marked
    return patched


@triton.jit
def _store_bytes(frame, words, start, length, chunk, stride, lane):
    """Neighbouring lanes store neighbouring bytes, which they take from each other's words."""
    done = 0
    while done < length:
        byte = done + lane
        values = (tl.gather(words, byte >> 3, 0) >> (byte & 7).to(tl.uint64) * 8).to(tl.uint8)
        tl.store(frame + spread(start + byte, chunk, stride), values, mask=byte < length)
        done += 1024


@triton.jit(do_not_specialize=["plan", "jobs", "source", "out"])
def decode_tiles(plan: tl.int64, jobs: tl.int64, source: tl.int64, out: tl.int64):
    job = jobs.to(tl.pointer_type(tl.int64)) + tl.program_id(0).to(tl.int64) * 10
    places, count = (plan + tl.load(job)).to(tl.pointer_type(tl.int64)), tl.load(job + 1)
    chunk, stride = tl.load(job + 2).to(tl.int32), tl.load(job + 3).to(tl.int32)
    start, length = tl.load(job + 4).to(tl.int32), tl.load(job + 5).to(tl.int32)
    raw, key = tl.load(job + 6), tl.load(job + 7)
    records, group = source.to(tl.pointer_type(tl.uint8)), tl.arange(0, 1024)

    words = tl.zeros_like(group).to(tl.uint64)
    if key != 0:
        words = _fill_runs(records + key, length, group)
    elif raw != 0:
        for at in tl.static_range(8):
            byte = tl.load(records + raw + at + group * 8, mask=group * 8 + at < length, other=0)
            words |= byte.to(tl.uint64) << 8 * at
    for link in range(2):
        delta = tl.load(job + 8 + link)
        if delta != 0:
            words = _patch(words, records + delta, length, group)

    while count > 0:
        count -= 1
        frame = out + tl.load(places + count)
        if (stride == chunk) & ((frame | length) & 7 == 0):
            tile = (frame + start).to(tl.pointer_type(tl.uint64))
            tl.store(tile + group, words, mask=group * 8 < length)
        else:
            first = frame.to(tl.pointer_type(tl.uint8))
            _store_bytes(first, words, start, length, chunk, stride, group)
