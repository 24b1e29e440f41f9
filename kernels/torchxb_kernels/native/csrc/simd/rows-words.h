/* The Row operations that plain C and NEON both do on 64-bit words, a group at a time. */

static const uint64_t EACH_BYTE = 0x0101010101010101;

ALWAYS_INLINE uint32_t group_width(uint64_t group) {
    uint64_t used = ((group << 1) & ~EACH_BYTE) ^ (group >> 7 & EACH_BYTE) * 255; /* the zigzag code */
    used |= used >> 32;
    used |= used >> 16;
    unsigned bits = (used | used >> 8) & 255;
    bits |= bits >> 1;
    bits |= bits >> 2;
    return txb_masks.count[bits | bits >> 4];
}

ALWAYS_INLINE uint32_t block_widths(Row upper, Row lower) {
    uint8_t block[2 * TILE_COLUMNS];
    store_row(block, upper);
    store_row(block + TILE_COLUMNS, lower);
    uint32_t widths = 0;
    for (int g = 0; g < 8; g++) widths |= group_width(load64(block + 8 * g)) << 4 * g;
    return widths;
}

/* Moves the bits that are outside `low` down by `gap`. */
ALWAYS_INLINE uint64_t close_gaps(uint64_t fields, uint64_t low, unsigned gap) {
    return (fields & low) | (fields & ~low) >> gap;
}

ALWAYS_INLINE uint8_t *pack_row(uint8_t *out, Row row, unsigned widths) {
    uint8_t groups[TILE_COLUMNS];
    store_row(groups, row);
    for (int g = 0; g < 4; out += widths & 15, widths >>= 4, g++) {
        unsigned gap = 8 - (widths & 15);
        uint64_t fields = load64(groups + 8 * g) & (255u >> gap) * EACH_BYTE;
        fields = close_gaps(close_gaps(fields, 0x00ff00ff00ff00ff, gap), 0x0000ffff0000ffff, 2 * gap);
        store64(out, close_gaps(fields, 0x00000000ffffffff, 4 * gap));
    }
    return out;
}
