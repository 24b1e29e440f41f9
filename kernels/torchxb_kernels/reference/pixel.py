"""The pixel codec, which docs/format.md describes. csrc/pixel/ gives the same bytes."""

import itertools
import struct
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from torchxb_kernels.format import IMAGE_HEADER
from torchxb_kernels.image import Image

Bytes: TypeAlias = NDArray[np.uint8]
Marks: TypeAlias = NDArray[np.bool_]

TILE_SIZE = struct.Struct("<H")
PALETTE_HEADER = struct.Struct("<BBHH")  # index bits, marked blocks, marked groups, colours
RESIDUAL_HEADER = struct.Struct("<BB")  # RESIDUAL, marked blocks
RESIDUAL = 255  # in the place of a palette tile's index bits
TILE_ROWS, TILE_COLUMNS = 128, 32
MAX_COLOURS = 256


def encode(frame: Bytes, base: Bytes | None, image: Image) -> bytes:
    """Encodes a frame against its base, or as a key."""
    parts = [IMAGE_HEADER.pack(*image)]
    bases = itertools.repeat(None) if base is None else _tiles(image, base)
    for tile, predicted in zip(_tiles(image, frame), bases, strict=False):
        if predicted is None:
            predicted = np.concatenate([np.zeros_like(tile[:, :1]), tile[:, :-1]], axis=1)
        body = _encode_tile(_padded(tile), _padded(tile - predicted))
        parts += [TILE_SIZE.pack(len(body)), body]
    return b"".join(parts)


def decode(payload: Bytes, base: Bytes | None, length: int) -> Bytes:
    """Undoes `encode`. Raises ValueError unless `payload` is a valid encoding of such a frame."""
    image, rest = read_image(payload, length), payload[IMAGE_HEADER.size :]
    frame = np.zeros(length, np.uint8) if base is None else base.copy()
    for tile in _tiles(image, frame):
        size, rest = _cut(rest, TILE_SIZE.size)
        body, rest = _cut(rest, *TILE_SIZE.unpack(size.data))
        if len(body):
            decode_tile = _decode_residuals if body[0] == RESIDUAL else _decode_palette
            pixels = decode_tile(body, _padded(tile), base is None)
            tile[:] = pixels[:, : tile.shape[1], : tile.shape[2]]
    if len(rest):
        raise ValueError("bytes are left after the last tile")
    return frame


def read_image(payload: Bytes, length: int) -> Image:
    """The header of a payload whose frame has `length` bytes."""
    image = Image(*IMAGE_HEADER.unpack(_cut(payload, IMAGE_HEADER.size)[0].data))
    if not image.fits(length):
        raise ValueError("the image does not fit its frame")
    return image


def _tiles(image: Image, frame: Bytes) -> Iterator[Bytes]:
    """A view of each tile of the frame, by channel, row and column."""
    if image.interleaved:
        images = frame.reshape(-1, image.height, image.width, image.channels).transpose(0, 3, 1, 2)
    else:
        images = frame.reshape(-1, image.channels, image.height, image.width)
    tops, lefts = range(0, image.height, TILE_ROWS), range(0, image.width, TILE_COLUMNS)
    for planes, top, left in itertools.product(images, tops, lefts):
        yield planes[:, top : top + TILE_ROWS, left : left + TILE_COLUMNS]


def _padded(tile: Bytes) -> Bytes:
    """The tile with zeros added, up to whole blocks."""
    channels, rows, columns = tile.shape
    padded = np.zeros((channels, rows + rows % 2, TILE_COLUMNS), np.uint8)
    padded[:, :rows, :columns] = tile
    return padded


def _encode_tile(pixels: Bytes, residuals: Bytes) -> bytes:
    marks = np.logical_or.reduce(residuals != 0)
    if not marks.any():
        return b""
    return min(_encode_palette(pixels, marks), _encode_residuals(residuals), key=len)


def _encode_palette(pixels: Bytes, marks: Marks) -> bytes:
    pixel_masks = _pack_marks(marks)
    group_masks = _pack_marks(pixel_masks)
    masks = _pack_marks(group_masks), group_masks[group_masks != 0], pixel_masks[pixel_masks != 0]
    literals = pixels[:, marks]
    values = (256 ** np.arange(len(literals), dtype=np.int64)) @ literals
    _, firsts, indices = np.unique(values, return_index=True, return_inverse=True)
    bits = max(1, (len(firsts) - 1).bit_length())
    colours = literals[:, np.sort(firsts)]  # in the order of their first appearance
    packed = _pack_fields(firsts.argsort().argsort()[indices].astype(np.uint8), min(bits, 8))
    if len(firsts) > MAX_COLOURS or colours.size + len(packed) >= literals.size:
        bits, colours, packed = 0, literals, packed[:0]
    header = PALETTE_HEADER.pack(bits, len(masks[1]), len(masks[2]), colours.shape[1])
    return header + np.concatenate([*masks, colours.ravel(), packed]).tobytes()


def _decode_palette(body: Bytes, pixels: Bytes, is_key: bool) -> Bytes:
    header, rest = _cut(body, PALETTE_HEADER.size)
    bits, blocks, groups, colour_count = PALETTE_HEADER.unpack(header.data)
    marked, rest = _read_blocks(rest, pixels, blocks)
    for count in (blocks, groups):
        masks, rest = _cut(rest, count)
        if count != len(marked):
            raise ValueError("a mask disagrees with the one above it")
        places = np.flatnonzero(np.unpackbits(masks, bitorder="little"))
        marked = marked[places >> 3] * 8 + (places & 7)
    colours, packed = _cut(rest, len(pixels) * colour_count)
    is_counted = 0 < colour_count <= 1 << bits if bits else colour_count == len(marked)
    if bits > 8 or not is_counted or len(packed) != -(-len(marked) * bits // 8):
        raise ValueError("the marks disagree with the colours")
    literals = colours.reshape(len(pixels), colour_count)
    if bits:
        indices = _unpack_fields(packed, np.full(len(marked), bits))
        if (indices >= colour_count).any():
            raise ValueError("an index is outside the palette")
        literals = literals[:, indices]
    ranks = np.zeros(pixels.shape[1:], np.intp)
    ranks.flat[marked] = np.arange(1, len(marked) + 1)
    if is_key:
        ranks = np.maximum.accumulate(ranks, axis=0)
    return np.where(ranks > 0, np.pad(literals, ((0, 0), (1, 0)))[:, ranks], pixels)


def _encode_residuals(residuals: Bytes) -> bytes:
    if len(residuals) >= 3:
        residuals[[0, 2]] -= residuals[1]
    blocks = residuals.reshape(len(residuals), -1, 64).swapaxes(0, 1)
    marks = blocks.max(axis=(1, 2)) != 0
    groups = blocks[marks].reshape(-1, 8)
    signed = groups.view(np.int8)
    zigzag = ((signed << 1) ^ (signed >> 7)).view(np.uint8)
    widths = np.frexp(zigzag.max(axis=1))[1].astype(np.uint8)  # the exponent is the bit length
    packed = _pack_fields(groups.ravel(), widths.repeat(8))
    parts = _pack_marks(marks), _pack_fields(widths, 4), packed
    return RESIDUAL_HEADER.pack(RESIDUAL, marks.sum()) + np.concatenate(parts).tobytes()


def _decode_residuals(body: Bytes, pixels: Bytes, is_key: bool) -> Bytes:
    header, rest = _cut(body, RESIDUAL_HEADER.size)
    channels, rows, _ = pixels.shape
    marked, rest = _read_blocks(rest, pixels, header.item(1))
    nibbles, packed = _cut(rest, 4 * channels * len(marked))
    widths = np.stack([nibbles & 15, nibbles >> 4], axis=1).ravel().astype(np.intp)
    if (widths > 8).any() or widths.sum() != len(packed):
        raise ValueError("the widths disagree with the residuals")
    signs = 1 << widths.repeat(8) >> 1
    values = (_unpack_fields(packed, widths.repeat(8)) ^ signs) - signs
    blocks = np.zeros((rows // 2, channels, 64), np.uint8)
    blocks[marked] = values.astype(np.uint8).reshape(-1, channels, 64)
    residuals = blocks.swapaxes(0, 1).reshape(pixels.shape)
    if channels >= 3:
        residuals[[0, 2]] += residuals[1]
    return residuals.cumsum(axis=1, dtype=np.uint8) if is_key else pixels + residuals


def _read_blocks(data: Bytes, pixels: Bytes, count: int) -> tuple[NDArray[np.intp], Bytes]:
    """The numbers of the `count` blocks that a block mask marks, and the bytes after the mask."""
    blocks = pixels.shape[1] // 2
    mask, rest = _cut(data, -(-blocks // 8))
    marked = np.flatnonzero(np.unpackbits(mask, bitorder="little"))
    if len(marked) != count or (marked >= blocks).any():
        raise ValueError("the block mask disagrees with its tile")
    return marked, rest


def _pack_marks(marks: Marks | Bytes) -> Bytes:
    return np.packbits(marks, bitorder="little")


def _pack_fields(values: Bytes, widths: int | Bytes) -> Bytes:
    """The low `widths` bits of each value, end to end and lowest first."""
    bits = np.unpackbits(values[:, None], axis=1, bitorder="little")
    is_kept = np.broadcast_to(np.arange(8) < np.reshape(widths, (-1, 1)), bits.shape)
    return _pack_marks(bits[is_kept])


def _unpack_fields(packed: Bytes, widths: NDArray[np.intp]) -> NDArray[np.intp]:
    starts, data = widths.cumsum() - widths, np.pad(packed, (0, 2)).astype(np.intp)
    pairs = data[starts >> 3] | data[(starts >> 3) + 1] << 8
    fields: NDArray[np.intp] = pairs >> (starts & 7) & (1 << widths) - 1
    return fields


def _cut(data: Bytes, count: int) -> tuple[Bytes, Bytes]:
    if len(data) < count:
        raise ValueError("a pixel record is cut short")
    return data[:count], data[count:]
