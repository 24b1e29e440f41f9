"""rle and pixel in plain tensor operations, for any device.

No shape depends on a value, so nothing waits for the device. Each tensor has a row for each job.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from torchxb_kernels.device import Kernels, rows_of
from torchxb_kernels.format import TILE_HEADER, Kind
from torchxb_kernels.image import MAX_CHANNELS
from torchxb_kernels.plan import PixelJob, Section, TileJob
from torchxb_kernels.reference import pixel

# Each byte of output needs a few int64 indices for a moment: about 200 MB for this many.
_SLAB_BYTES = 1 << 22


def prepare(device: torch.device) -> Kernels:
    return Kernels(decode)


def decode(section: Section, plan: Tensor, source: Tensor, out: Tensor) -> None:
    slabs = _decode_pixels if section.kind == Kind.PIXEL_KEY else _decode_tiles
    numbers = plan.view(torch.int64)
    for jobs, byte, values in slabs(section, plan, source):
        places, count, chunk, stride = jobs[:, :4].unsqueeze(2).unbind(1)
        at = byte + byte // chunk * (stride - chunk)
        for place in range(section.most_places):  # a job that has fewer writes its last one again
            out[numbers[places // 8 + (count - 1).clamp(max=place)] + at] = values


_Slabs = Iterator[tuple[Tensor, Tensor, Tensor]]  # jobs, and bytes of their frames with the values


def _decode_tiles(section: Section, plan: Tensor, source: Tensor) -> _Slabs:
    lanes = torch.arange(section.longest + -section.longest % 512, device=plan.device)
    for jobs in torch.split(rows_of(section, plan, TileJob._fields), _SLAB_BYTES // len(lanes)):
        start, length, raw, key, *deltas = jobs[:, 4:].unsqueeze(2).unbind(1)
        # Lanes past a tile's end repeat its last byte, which is then written several times.
        byte = torch.minimum(lanes[: section.longest], length - 1)
        values = _read(source, raw + byte, raw > 0)
        for tile in [key, *deltas[: section.most_records]] if section.most_records else []:
            count = (length + 511) // 512
            marks, literals = _expand_masks(source, tile, TILE_HEADER.size, count, lanes, 3)
            is_set = key > 0 if tile is key else marks.gather(1, byte)
            values = torch.where(is_set, _read(source, literals.gather(1, byte), is_set), values)
        yield jobs, start + byte, values


def _decode_pixels(section: Section, plan: Tensor, source: Tensor) -> _Slabs:
    height = section.longest + -section.longest % 16
    lanes = torch.arange(height * pixel.TILE_COLUMNS, device=plan.device)
    slab = _SLAB_BYTES // (MAX_CHANNELS * len(lanes))
    for jobs in torch.split(rows_of(section, plan, PixelJob._fields), slab):
        start, rows, columns, channels, *rest = jobs[:, 4:].unsqueeze(2).unbind(1)
        (row_step, column_step, channel_step), tiles = rest[:3], rest[3:]
        # Channels, rows and columns past the last one repeat it.
        channel = torch.minimum(lanes[:MAX_CHANNELS], channels - 1).unsqueeze(2)
        pixels = source.new_zeros((len(jobs), MAX_CHANNELS, len(lanes)))
        for link, tile in enumerate(tiles[: section.most_records]):
            is_residual = _read(source, tile, tile > 0) == pixel.RESIDUAL
            form = (rows + 15) // 16, channels, channel, lanes, link == 0
            marks, colours = _palette(source, tile * ~is_residual, *form)
            pixels = torch.where(marks, colours, pixels)
            pixels += _residuals(source, tile * is_residual, *form)
        row = torch.minimum(lanes // pixel.TILE_COLUMNS, rows - 1)
        column = torch.minimum(lanes % pixel.TILE_COLUMNS, columns - 1)
        lane = (row * pixel.TILE_COLUMNS + column).unsqueeze(1).expand_as(pixels)
        byte = (start + row * row_step + column * column_step).unsqueeze(1)
        byte = byte + channel * channel_step.unsqueeze(1)
        yield jobs, byte.flatten(1), pixels.gather(2, lane).flatten(1)


def _palette(
    source: Tensor,
    tile: Tensor,
    mask_bytes: Tensor,
    channels: Tensor,
    channel: Tensor,
    lanes: Tensor,
    is_key: bool,
) -> tuple[Tensor, Tensor]:
    """Which pixels a palette tile sets, and their colours by channel."""
    bits, _, _, _, low, high = (
        _read(source, tile + lanes[:6], tile > 0).long().unsqueeze(2).unbind(1)
    )
    marks, literals = _expand_masks(source, tile, pixel.PALETTE_HEADER.size, mask_bytes, lanes, 3)
    colours, count = literals[:, :1] + ~marks[:, :1], low + 256 * high
    rank = (literals - colours + 1) * marks
    if is_key:  # a running maximum down the columns, by doubling, since MPS has no cummax
        step = pixel.TILE_COLUMNS
        while step < len(lanes):
            rank = torch.cat([rank[:, :step], torch.maximum(rank[:, step:], rank[:, :-step])], 1)
            step *= 2
    packed = _read_bits(source, colours + count * channels, (rank - 1) * bits, bits * (rank > 0))
    at = (colours + torch.where(bits > 0, packed, rank - 1)).unsqueeze(1)
    is_set = (rank > 0).unsqueeze(1)
    return is_set, _read(source, at + channel * count.unsqueeze(1), is_set)


def _residuals(
    source: Tensor,
    tile: Tensor,
    mask_bytes: Tensor,
    channels: Tensor,
    channel: Tensor,
    lanes: Tensor,
    is_key: bool,
) -> Tensor:
    """What a residual tile adds to each channel of each pixel."""
    jobs, eight = len(tile), lanes[:8]
    marks, places = _expand_masks(source, tile, pixel.RESIDUAL_HEADER.size, mask_bytes, lanes, 1)
    nibbles = tile + pixel.RESIDUAL_HEADER.size + mask_bytes
    # By block, channel and group, which is the order that they are stored in.
    first = (nibbles + (places - nibbles) * 4 * channels).view(jobs, -1, 1, 1)
    is_stored = marks.view(jobs, -1, 1, 1) & (lanes[:MAX_CHANNELS] < channels).view(jobs, 1, -1, 1)
    pairs = _read(source, first + 4 * channel.unsqueeze(1) + eight // 2, is_stored)
    widths = pairs.long() >> 4 * (eight % 2) & 15
    ends = widths.flatten(1).cumsum(1) + nibbles + 4 * channels * marks.sum(1, keepdim=True)
    starts, widths = (ends.view_as(widths) - widths).unsqueeze(4), widths.unsqueeze(4)
    signs = 1 << widths >> 1
    numbers = (_read_bits(source, starts, eight * widths, widths) ^ signs) - signs
    numbers = numbers.transpose(1, 2).flatten(2).gather(1, channel.expand(-1, -1, len(lanes)))
    has_green = (channels >= 3).unsqueeze(1) & (channel % 2 == 0)
    numbers = numbers + numbers[:, 1:2] * has_green
    if is_key:
        numbers = numbers.view(*numbers.shape[:2], -1, pixel.TILE_COLUMNS).cumsum(2).flatten(2)
    return (numbers & 255).to(torch.uint8)


def _read(source: Tensor, at: Tensor, is_wanted: Tensor) -> Tensor:
    """Zero where a byte is not wanted, wherever `at` then points."""
    return source[at * is_wanted] * is_wanted


def _read_bits(source: Tensor, data: Tensor, first: Tensor, width: Tensor) -> Tensor:
    at, shift = data + (first >> 3), first & 7
    low, high = (
        _read(source, at, width > 0),
        _read(source, at + 1, (width > 0) & (shift + width > 8)),
    )
    return (low.long() | high.long() << 8) >> shift & (1 << width) - 1


def _expand_masks(
    source: Tensor, tile: Tensor, header_bytes: int, count: Tensor, lanes: Tensor, levels: int
) -> tuple[Tensor, Tensor]:
    """Reads `levels` of masks, the first of `count` bytes.

    Returns each bit of the last level, and where the byte is that belongs to the last mark so far.
    """
    shifts, index = lanes[:8].to(torch.uint8), lanes[: len(lanes) // 512]
    at = tile + header_bytes
    marks, places = (tile > 0) & (index < count), at + index
    for _ in range(levels):
        masks = _read(source, places, marks)
        marks = (masks.unsqueeze(2) >> shifts & 1).flatten(1) > 0
        at = at + count
        ranks = marks.cumsum(1)
        places, count = ranks + (at - 1), ranks[:, -1:]
    return marks, places
