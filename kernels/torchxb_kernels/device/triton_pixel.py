"""The pixel codec in Triton: a program for each PixelJob, and a lane for each pixel.

A lane keeps its channels in one 32-bit word. Loads and stores are of flat tensors, since before 3.7
Triton spreads a warp along the first axis of any other, which scatters them.
See Note [Triton kernels take addresses].
"""

# Triton gives annotations a meaning of its own, so only the addresses have one.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls

import triton
import triton.language as tl

from torchxb_kernels.device.triton_rle import (
    count_bits,
    expand_masks,
    load_byte,
    load_short,
    spread,
)


@triton.jit
def _to_pixels(by_group):
    """Gives each pixel of the tile the value of its group of 8."""
    return tl.reshape(tl.broadcast_to(tl.reshape(by_group, (512, 1)), (512, 8)), (4096,))


@triton.jit
def _load_bits(data, first, width, is_wanted):
    """The `width` bits from bit `first` on, and nothing past the last of them."""
    at, shift = data + (first >> 3), first & 7
    low = tl.load(at, mask=is_wanted, other=0).to(tl.int32)
    high = tl.load(at + 1, mask=is_wanted & (shift + width > 8), other=0).to(tl.int32)
    return ((low | high << 8) >> shift) & ((1 << width) - 1)


@triton.jit
def _add_channels(a, b):
    """Adds each byte of two words, with no carry from one to the next."""
    return ((a & 0x7F7F7F7F) + (b & 0x7F7F7F7F)) ^ ((a ^ b) & -0x7F7F7F80)


@triton.jit
def _larger(a, b):
    return tl.maximum(a, b)


@triton.jit
def _sum_down(pairs):
    """The running sum down each column, of the first and third byte of each word."""
    sums = tl.cumsum(tl.reshape(pairs & 0x00FF00FF, (128, 32)), 0)
    return tl.reshape(sums, (4096,)) & 0x00FF00FF


@triton.jit
def _apply_palette(pixels, tile, rows, channels, is_key):
    bits, colour_count = load_byte(tile), load_short(tile + 4)
    group_masks = tile + 6 + (rows + 15) // 16
    pixel_masks = group_masks + load_byte(tile + 1)
    colours = pixel_masks + load_short(tile + 2)
    group, within = tl.arange(0, 512), tl.arange(0, 4096) & 7
    masks, before = expand_masks(tile + 6, group_masks, pixel_masks, group, group < 4 * rows)

    both = _to_pixels(before << 8 | masks)
    rank = ((both >> 8) + count_bits(both & ((2 << within) - 1))) * ((both >> within) & 1)
    if is_key:  # an unmarked pixel has the colour of the last marked one above it
        rank = tl.reshape(tl.associative_scan(tl.reshape(rank, (128, 32)), 0, _larger), (4096,))
    index = rank - 1
    if bits != 0:
        index = _load_bits(colours + colour_count * channels, index * bits, bits, rank != 0)
    found, channel = tl.zeros_like(pixels), 0
    while channel < channels:
        byte = tl.load(colours + channel * colour_count + index, mask=rank != 0, other=0)
        found |= byte.to(tl.int32) << 8 * channel
        channel += 1
    return tl.where(rank != 0, found, pixels)


@triton.jit
def _apply_residuals(pixels, tile, rows, channels, is_key):
    nibbles = tile + 2 + (rows + 15) // 16
    data = nibbles + 4 * channels * load_byte(tile + 1)
    group = tl.arange(0, 512)
    masks = tl.load(tile + 2 + (group >> 6), mask=(group >> 3) * 2 < rows, other=0).to(tl.int32)
    is_marked = (masks >> ((group >> 3) & 7)) & 1
    rank = tl.cumsum(tl.where(group & 7 == 0, is_marked, 0), 0)
    at = nibbles + (rank - 1) * 4 * channels + ((group & 7) >> 1)

    # Widths and offsets within a block fit a byte each, so one word has those of every channel.
    widths, channel = tl.zeros_like(group), 0
    while channel < channels:
        pair = tl.load(at + 4 * channel, mask=is_marked != 0, other=0).to(tl.int32)
        widths |= ((pair >> 4 * (group & 1)) & 15) << 8 * channel
        channel += 1
    widths = tl.reshape(widths, (64, 8))
    totals = tl.sum(widths, 1)
    in_block = tl.cumsum(widths, 1) - widths + (totals * 0x01010100)[:, None]
    halves = (totals & 0x00FF00FF) + ((totals >> 8) & 0x00FF00FF)
    sizes = (halves + (halves >> 16)) & 0xFFFF
    starts = tl.broadcast_to((tl.cumsum(sizes, 0) - sizes)[:, None], (64, 8))

    residuals, channel, within = tl.zeros_like(pixels), 0, tl.arange(0, 4096) & 7
    while channel < channels:
        first = starts + ((in_block >> 8 * channel) & 255)
        both = _to_pixels(first << 4 | ((widths >> 8 * channel) & 15))
        width = both & 15
        number = _load_bits(data, (both >> 4) * 8 + within * width, width, width != 0)
        sign = (1 << width) >> 1
        residuals |= (((number ^ sign) - sign) & 255) << 8 * channel
        channel += 1
    if channels >= 3:
        residuals = _add_channels(residuals, ((residuals >> 8) & 255) * 0x00010001)
    if is_key:  # 128 bytes sum to less than 16 bits, so two channels share a scan
        residuals = _sum_down(residuals) | _sum_down(residuals >> 8) << 8
    return _add_channels(pixels, residuals)


@triton.jit(do_not_specialize=["plan", "jobs", "source", "out"])
def decode_pixels(plan: tl.int64, jobs: tl.int64, source: tl.int64, out: tl.int64):
    job = jobs.to(tl.pointer_type(tl.int64)) + tl.program_id(0).to(tl.int64) * 14
    rows, channels = tl.load(job + 5).to(tl.int32), tl.load(job + 7).to(tl.int32)

    pixels = tl.zeros((4096,), tl.int32)
    for link in range(3):
        offset = tl.load(job + 11 + link)
        if offset != 0:
            tile = (source + offset).to(tl.pointer_type(tl.uint8))
            if load_byte(tile) == 255:
                pixels = _apply_residuals(pixels, tile, rows, channels, link == 0)
            else:
                pixels = _apply_palette(pixels, tile, rows, channels, link == 0)

    places, count = (plan + tl.load(job)).to(tl.pointer_type(tl.int64)), tl.load(job + 1)
    chunk, stride = tl.load(job + 2).to(tl.int32), tl.load(job + 3).to(tl.int32)
    row, column = tl.arange(0, 4096) >> 5, tl.arange(0, 4096) & 31
    is_inside = (row < rows) & (column < tl.load(job + 6).to(tl.int32))
    byte = row * tl.load(job + 8).to(tl.int32) + column * tl.load(job + 9).to(tl.int32)
    channel = 0
    while channel < channels:
        start = (tl.load(job + 4) + channel * tl.load(job + 10)).to(tl.int32)
        at, values = spread(start + byte, chunk, stride), (pixels >> 8 * channel).to(tl.uint8)
        place = 0
        while place < count:
            frame = (out + tl.load(places + place)).to(tl.pointer_type(tl.uint8))
            tl.store(frame + at, values, mask=is_inside)
            place += 1
        channel += 1
