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

int txb_rle_decode(Workspace *workspace, uint8_t *frame, const uint8_t *base, const Record *record, size_t length) {
    const uint8_t *tiles = record->payload;
    if (base) memcpy(frame, base, length);
    for (size_t at = 0; at < length; at += TILE_BYTES) {
        size_t n = smaller(TILE_BYTES, length - at);
        Tile tile = open_tile(tiles, n);
        (base ? workspace->isa->patch : workspace->isa->fill_runs)(frame + at, &tile, n, &workspace->ahead);
        tiles = tile.end;
    }
    return 0;
}

void txb_rle_emit(Workspace *workspace, uint8_t *out, uint8_t *second_out, uint8_t *base, const Record *record,
                  size_t length, int streaming) {
    const uint8_t *tiles = record->payload;
    for (size_t at = 0; at < length; at += TILE_BYTES) {
        size_t n = smaller(TILE_BYTES, length - at);
        Tile tile = open_tile(tiles, n);
        workspace->isa->emit(out + at, second_out ? second_out + at : NULL, base + at, &tile, n, streaming,
                             &workspace->ahead);
        tiles = tile.end;
    }
}

/* Whether the masks in [masks, next) mark exactly as many bytes as there are in [next, end). */
static int marks_exactly(const uint8_t *masks, const uint8_t *next, const uint8_t *end, int may_be_zero) {
    size_t marks = 0, zeros = 0;
    for (; masks < next; masks++) {
        marks += txb_masks.count[*masks];
        zeros += *masks == 0;
    }
    return marks == (size_t)(end - next) && (may_be_zero || zeros == 0);
}

static size_t highest_bit(unsigned mask) {
    size_t bit = 0;
    while (mask >>= 1) bit++;
    return bit;
}

static int is_valid_tile(const Tile *tile, size_t length, int is_key) {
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

int txb_rle_check(Workspace *workspace, const Record *record, size_t length) {
    (void)workspace;
    const uint8_t *tiles = record->payload;
    size_t size = record->size;
    for (size_t at = 0; at < length; at += TILE_BYTES) {
        size_t n = smaller(TILE_BYTES, length - at);
        if (size < TILE_HEADER) return TXB_CORRUPT;
        size_t claimed = TILE_HEADER + block_mask_bytes(n) + tiles[0] + load16(tiles + 1) + load16(tiles + 3);
        if (claimed > size) return TXB_CORRUPT;
        Tile tile = open_tile(tiles, n);
        if (!is_valid_tile(&tile, n, !record->base_at)) return TXB_CORRUPT;
        tiles += claimed;
        size -= claimed;
    }
    return size == 0 ? 0 : TXB_CORRUPT;
}
