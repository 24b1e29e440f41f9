/* Checks a pixel payload from outside, so that the decoders may trust it. */
#include "pixel/pixel.h"

static size_t count_marks(const uint8_t *masks, const uint8_t *end) {
    size_t marks = 0;
    while (masks < end) marks += txb_masks.count[*masks++];
    return marks;
}

/* Whether a block mask marks `count` blocks, all of them within the tile. */
static int block_mask_is_valid(const uint8_t *mask, size_t rows, size_t count) {
    size_t last_block = (rows - 1) / 2;
    return marked_blocks(mask, rows) >> last_block <= 1 && count_marks(mask, mask + tile_mask_bytes(rows)) == count;
}

static int residuals_are_valid(const uint8_t *at, size_t size, size_t rows, size_t channels) {
    size_t start = RESIDUAL_HEADER + tile_mask_bytes(rows), end = start + 4 * channels * at[1];
    if (end > size || !block_mask_is_valid(at + RESIDUAL_HEADER, rows, at[1])) return 0;
    size_t packed_bytes = 0;
    int is_too_wide = 0;
    for (size_t i = start; i < end; i++) {
        unsigned low = at[i] & 15, high = at[i] >> 4;
        is_too_wide |= (low > 8) | (high > 8);
        packed_bytes += low + high;
    }
    return !is_too_wide && end + packed_bytes == size;
}

static int palette_is_valid(const uint8_t *at, size_t size, size_t rows, size_t channels) {
    size_t bits = at[0], blocks = at[1], groups = load16(at + 2), colours = load16(at + 4);
    size_t fixed_bytes = PALETTE_HEADER + tile_mask_bytes(rows) + blocks + groups + channels * colours;
    if (bits > 8 || fixed_bytes > size) return 0;
    PaletteTile tile = open_palette(at, rows, channels);
    size_t marks = count_marks(tile.pixel_masks, tile.colours);
    if (!block_mask_is_valid(tile.block_mask, rows, blocks) ||
        count_marks(tile.group_masks, tile.pixel_masks) != groups || fixed_bytes + (marks * bits + 7) / 8 != size)
        return 0;
    if (!bits) return colours == marks;
    int is_outside = colours == 0 || colours > (size_t)1 << bits;
    for (size_t bit = 0; bit < marks * bits; bit += bits)
        is_outside |= (load16(tile.indices + bit / 8) >> bit % 8 & ((1u << bits) - 1)) >= colours;
    return !is_outside;
}

/* A header that is cut short is read from the slack, and the size then disagrees with it. */
int txb_pixel_check(Workspace *workspace, const Record *record, size_t length) {
    (void)workspace;
    Image image = read_image(record->payload);
    uint64_t image_bytes = (uint64_t)image.channels * image.height * image.width;
    if (image.channels > MAX_CHANNELS || image.interleaved > 1 || !image_bytes || length % image_bytes)
        return TXB_CORRUPT;
    size_t end = IMAGE_HEADER;
    for (TilePlace place = first_tile(image); place.start < length; next_tile(&place)) {
        size_t size = load16(record->payload + end);
        end += TILE_SIZE_BYTES + size;
        if (end > record->size) return TXB_CORRUPT;
        const uint8_t *tile = record->payload + end - size;
        if (size && !(*tile == RESIDUAL ? residuals_are_valid : palette_is_valid)(tile, size, place.rows, image.channels))
            return TXB_CORRUPT;
    }
    return end == record->size ? 0 : TXB_CORRUPT;
}
