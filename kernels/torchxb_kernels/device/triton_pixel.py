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
def _load_int(at):
    return tl.load(at).to(tl.int32)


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


@triton.jit
def _locate(job, byte):
    """The column and channel of one of the 128 bytes of a tile's row, counted in memory order."""
    channels = _load_int(job + 7)
    is_interleaved = tl.load(job + 9) != 1
    column = tl.where(is_interleaved, byte // channels, byte & 31)
    return column, tl.where(is_interleaved, byte % channels, byte >> 5)


@triton.jit
def _bytes_of_rows(pixels, job, byte):
    """Each lane takes a byte of its own row from the lane that has it."""
    column, channel = _locate(job, byte)
    taken = tl.gather(tl.reshape(pixels, (128, 32)), tl.reshape(column & 31, (128, 32)), 1)
    return (tl.reshape(taken, (4096,)) >> 8 * channel) & 255


@triton.jit
def _store_in_places(out, places, count, job, byte, values):
    """Each lane stores its value at a byte of its own row, so a warp's stores are neighbours."""
    row = tl.arange(0, 4096) >> 5
    column, channel = _locate(job, byte)
    is_inside = (row < _load_int(job + 5)) & (column < _load_int(job + 6))
    is_inside &= channel < _load_int(job + 7)
    at = _load_int(job + 4) + row * _load_int(job + 8) + column * _load_int(job + 9)
    at = spread(at + channel * _load_int(job + 10), _load_int(job + 2), _load_int(job + 3))
    while count > 0:
        count -= 1
        frame = (out + tl.load(places + count)).to(tl.pointer_type(tl.uint8))
        tl.store((frame + at).to(tl.pointer_type(values.dtype)), values, mask=is_inside)


@triton.jit(do_not_specialize=["plan", "jobs", "source", "out"])
def decode_pixels(plan: tl.int64, jobs: tl.int64, source: tl.int64, out: tl.int64):
    job = jobs.to(tl.pointer_type(tl.int64)) + tl.program_id(0).to(tl.int64) * 14
    rows, channels = _load_int(job + 5), _load_int(job + 7)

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
    column = tl.arange(0, 4096) & 31
    # Outputs are aligned, so if these two are multiples of 4, no word straddles two rows or chunks.
    if (tl.load(job + 2) | tl.load(job + 8)) & 3 == 0:
        words = tl.zeros_like(pixels)
        for byte in tl.static_range(4):
            words |= _bytes_of_rows(pixels, job, 4 * column + byte) << 8 * byte
        _store_in_places(out, places, count, job, 4 * column, words)
    else:
        done = 0
        while done < 32 * channels:
            values = _bytes_of_rows(pixels, job, done + column).to(tl.uint8)
            _store_in_places(out, places, count, job, done + column, values)
            done += 32
