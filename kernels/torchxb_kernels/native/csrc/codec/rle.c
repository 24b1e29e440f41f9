#include "codec/rle.h"

static uint8_t *append(uint8_t *out, const void *bytes, size_t count) {
    memcpy(out, bytes, count);
    return out + count;
}

size_t txb_rle_encode(const Isa *isa, uint8_t *out, size_t limit, const uint8_t *frame,
                      const uint8_t *key, size_t length) {
    const uint8_t *base = key ? key : frame - 1;
    size_t size = 0;
    TileParts parts;
    for (size_t at = 0; at < length; at += TILE_BYTES) {
        size_t n = smaller(TILE_BYTES, length - at);
        isa->mark(&parts, frame + at, base + at, n, key == NULL);
        uint8_t *tile = out + size;
        size += TILE_HEADER + block_mask_bytes(n) + parts.blocks + parts.groups + parts.bytes;
        if (size > limit) return 0;
        tile[0] = (uint8_t)parts.blocks;
        store16(tile + 1, (uint16_t)parts.groups);
        store16(tile + 3, (uint16_t)parts.bytes);
        tile = append(tile + TILE_HEADER, parts.block_mask, block_mask_bytes(n));
        tile = append(tile, parts.group_masks, parts.blocks);
        tile = append(tile, parts.byte_masks, parts.groups);
        append(tile, parts.literals, parts.bytes);
    }
    return size;
}

void txb_rle_decode(const Isa *isa, uint8_t *frame, const uint8_t *tiles, size_t length, int is_key) {
    for (size_t at = 0; at < length; at += TILE_BYTES) {
        size_t n = smaller(TILE_BYTES, length - at);
        Tile tile = open_tile(tiles, n);
        (is_key ? isa->fill_runs : isa->patch)(frame + at, &tile, n);
        tiles = tile.end;
    }
}

void txb_rle_emit(const Isa *isa, uint8_t *stack, uint8_t *twin, uint8_t *key, const uint8_t *tiles,
                  size_t length, int streaming) {
    for (size_t at = 0; at < length; at += TILE_BYTES) {
        size_t n = smaller(TILE_BYTES, length - at);
        Tile tile = open_tile(tiles, n);
        isa->emit(stack + at, twin ? twin + at : NULL, key + at, &tile, n, streaming);
        tiles = tile.end;
    }
}

/* Whether the masks in [masks, next) mark exactly as many bytes as there are in [next, end). */
static int marks_exactly(const uint8_t *masks, const uint8_t *next, const uint8_t *end, int dense) {
    size_t marks = 0, zeros = 0;
    for (; masks < next; masks++) {
        marks += txb_masks.count[*masks];
        zeros += *masks == 0;
    }
    return marks == (size_t)(end - next) && (dense || zeros == 0);
}

static size_t highest_bit(unsigned mask) {
    size_t bit = 0;
    while (mask >>= 1) bit++;
    return bit;
}

static int tile_is_sound(const Tile *tile, size_t length, int is_key) {
    if (!marks_exactly(tile->block_mask, tile->group_masks, tile->byte_masks, 1) ||
        !marks_exactly(tile->group_masks, tile->byte_masks, tile->literals, 0) ||
        !marks_exactly(tile->byte_masks, tile->literals, tile->end, 0))
        return 0;
    if (tile->literals == tile->end) return !is_key;
    if (is_key && !(tile->block_mask[0] & tile->group_masks[0] & tile->byte_masks[0] & 1)) return 0;
    size_t top = block_mask_bytes(length) - 1;
    while (!tile->block_mask[top]) top--;
    size_t last_mark = 512 * top + 64 * highest_bit(tile->block_mask[top]) +
                       8 * highest_bit(tile->byte_masks[-1]) + highest_bit(tile->literals[-1]);
    return last_mark < length;
}

int txb_rle_is_sound(const uint8_t *tiles, size_t size, size_t length, int is_key) {
    for (size_t at = 0; at < length; at += TILE_BYTES) {
        size_t n = smaller(TILE_BYTES, length - at);
        if (size < TILE_HEADER) return 0;
        size_t claimed = TILE_HEADER + block_mask_bytes(n) + tiles[0] + load16(tiles + 1) + load16(tiles + 3);
        if (claimed > size) return 0;
        Tile tile = open_tile(tiles, n);
        if (!tile_is_sound(&tile, n, is_key)) return 0;
        tiles += claimed;
        size -= claimed;
    }
    return size == 0;
}
