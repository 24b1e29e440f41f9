/* Encodes a pixel tile in the smaller of its two forms. The including file has included loops-rle.h
 * and loops-pixel-decode.h, and also defines:
 *
 *   nonzero_lanes(row)              a bit for each byte that is not zero
 *   block_widths(upper, lower)      a four-bit width for each group of two rows of signed numbers
 *   pack_row(out, row, widths)      undoes unpack_row, given four widths; returns the end
 */

/* How a tile differs from its prediction. The arrays have an entry for each marked block. */
typedef struct {
    uint64_t block_mask;
    size_t blocks, groups, literals, residual_bytes;
    uint64_t marks[TILE_BLOCKS];
    uint32_t widths[TILE_BLOCKS * MAX_CHANNELS];
    uint8_t residuals[TILE_BLOCKS * MAX_CHANNELS][64];
} Differences;

TARGET ALWAYS_INLINE size_t sum_of_widths(uint32_t widths) {
    return ((widths & 0x0f0f0f0f) + (widths >> 4 & 0x0f0f0f0f)) * 0x01010101 >> 24;
}

TARGET ALWAYS_INLINE void find_differences(Differences *d, Planes in, const uint8_t *base, size_t rows,
                                           size_t columns, size_t channels) {
    const Row inside = inside_lanes(columns);
    uint64_t block_mask = 0;
    size_t blocks = 0, groups = 0, literals = 0, residual_bytes = 0;
    Row above[MAX_CHANNELS];
    for (size_t c = 0; c < channels; c++) above[c] = filled_row(0);
    for (size_t y = 0; y < rows; y += 2) {
        Row residuals[2][MAX_CHANNELS];
        uint64_t marks = 0;
        UNROLLED for (size_t half = 0; half < 2; half++) {
            const int is_missing = half && y + 1 == rows;
            Row any = filled_row(0);
            UNROLLED for (size_t c = 0; c < channels; c++) {
                const size_t at = c * in.plane_stride + (y + half - is_missing) * in.row_stride;
                const Row pixels = load_row(in.pixels + at);
                const Row predicted = base && !is_missing ? load_row(base + at) : above[c];
                residuals[half][c] = and_rows(subtract_rows(pixels, predicted), inside);
                any = or_rows(any, residuals[half][c]);
                above[c] = pixels;
            }
            marks |= (uint64_t)nonzero_lanes(any) << 32 * half;
        }
        if (!marks) continue;
        UNROLLED for (size_t c = 0; c < channels; c++) {
            Row upper = residuals[0][c], lower = residuals[1][c];
            if (channels >= 3 && c % 2 == 0) {
                upper = subtract_rows(upper, residuals[0][1]);
                lower = subtract_rows(lower, residuals[1][1]);
            }
            const size_t entry = blocks * channels + c;
            store_row(d->residuals[entry], upper);
            store_row(d->residuals[entry] + TILE_COLUMNS, lower);
            residual_bytes += sum_of_widths(d->widths[entry] = block_widths(upper, lower));
        }
        block_mask |= (uint64_t)1 << y / 2;
        d->marks[blocks++] = marks;
        groups += txb_masks.count[nonzero_bytes(marks)];
        literals += count_bits(marks);
    }
    d->block_mask = block_mask;
    d->blocks = blocks, d->groups = groups, d->literals = literals, d->residual_bytes = residual_bytes;
}

TARGET static void write_residuals(uint8_t *out, const Differences *d, size_t rows, size_t channels) {
    const size_t entries = d->blocks * channels;
    out[0] = RESIDUAL;
    out[1] = (uint8_t)d->blocks;
    store64(out + RESIDUAL_HEADER, d->block_mask);
    out += RESIDUAL_HEADER + tile_mask_bytes(rows);
    memcpy(out, d->widths, 4 * entries);
    out += 4 * entries;
    for (size_t i = 0; i < entries; i++) {
        out = pack_row(out, load_row(d->residuals[i]), d->widths[i] & 0xffff);
        out = pack_row(out, load_row(d->residuals[i] + TILE_COLUMNS), d->widths[i] >> 16);
    }
}

enum { COLOUR_HASH_BITS = 11, BLOCKS_A_RUN = 8 };

/* The marked pixels of a tile, and their colours in the order of first appearance. */
typedef struct {
    uint8_t literals[MAX_CHANNELS * LITERAL_STRIDE], indices[LITERAL_STRIDE];
    size_t count; /* of colours; MAX_COLOURS + 1 if there are more */
    uint32_t colours[MAX_COLOURS];
    uint8_t by_hash[1 << COLOUR_HASH_BITS]; /* 0 is both an empty slot and the first colour */
} Palette;

/* Returns the index of a colour that is not in its first slot, and adds it if it is new. */
TARGET static size_t probe_colour(Palette *p, uint32_t colour, size_t slot) {
    for (; p->by_hash[slot]; slot = (slot + 1) % sizeof p->by_hash)
        if (p->colours[p->by_hash[slot]] == colour) return p->by_hash[slot];
    if (colour == p->colours[0]) return 0;
    if (p->count < MAX_COLOURS) p->colours[p->by_hash[slot] = (uint8_t)p->count] = colour;
    return p->count++;
}

/* Apart from its caller, this loop has all that it needs in registers. */
TARGET NEVER_INLINE void index_colours(Palette *p, uint8_t *indices, const uint32_t *colours, size_t count) {
    if (count && !p->count) p->colours[p->count++] = colours[0];
    for (size_t i = 0; i < count; i++) {
        const size_t slot = colours[i] * 0x9e3779b1 >> (32 - COLOUR_HASH_BITS);
        size_t index = p->by_hash[slot];
        if (UNLIKELY(p->colours[index] != colours[i]) && (index = probe_colour(p, colours[i], slot)) == MAX_COLOURS)
            return;
        indices[i] = (uint8_t)index;
    }
}

TARGET ALWAYS_INLINE void index_literals(Palette *p, size_t start, size_t end, size_t channels) {
    uint32_t colours[64 * BLOCKS_A_RUN];
    for (size_t first = 0; start + first < end; first += TILE_COLUMNS) { /* whole rows vectorise */
        const uint8_t *literals = p->literals + start + first;
        for (size_t i = 0; i < TILE_COLUMNS; i++) {
            uint32_t colour = 0;
            UNROLLED for (size_t c = 0; c < channels; c++) colour |= (uint32_t)literals[c * LITERAL_STRIDE + i] << 8 * c;
            colours[first + i] = colour;
        }
    }
    index_colours(p, p->indices + start, colours, end - start);
}

TARGET ALWAYS_INLINE size_t index_bits(size_t colours) {
    size_t bits = 1;
    while ((size_t)1 << bits < colours) bits++;
    return bits;
}

/* The bytes of colours and indices; or of whole pixels, if the palette is full or saves nothing. */
TARGET ALWAYS_INLINE size_t colour_bytes(size_t colours, size_t literals, size_t channels) {
    const size_t indexed = channels * colours + (literals * index_bits(colours) + 7) / 8;
    return colours > MAX_COLOURS ? channels * literals : smaller(indexed, channels * literals);
}

/* Returns the palette's colour_bytes, and stops early once those are above `limit`. */
TARGET ALWAYS_INLINE size_t find_palette(Palette *p, const Differences *d, Planes in, size_t limit,
                                         size_t channels) {
    memset(p->by_hash, 0, sizeof p->by_hash);
    p->count = 0;
    size_t size = colour_bytes(1, d->literals, channels), count = 0, entry = 0;
    for (uint64_t left = d->block_mask; left && size <= limit;) {
        const size_t start = count;
        for (int i = 0; i < BLOCKS_A_RUN && left; i++, left &= left - 1) {
            uint64_t marks = d->marks[entry++];
            const uint8_t *row = in.pixels + 2 * lowest_bit(left) * in.row_stride;
            /* A row with no marks may lie below the frame, so it is not read. */
            for (; marks; marks >>= 32, row += marks ? in.row_stride : 0) {
                UNROLLED for (size_t x = 0; x < TILE_COLUMNS; x += 8) {
                    const size_t mask = marks >> x & 255;
                    UNROLLED for (size_t c = 0; c < channels; c++)
                        pack8(p->literals + c * LITERAL_STRIDE + count, row + c * in.plane_stride + x, mask);
                    count += count_bits(mask);
                }
            }
        }
        if (p->count <= MAX_COLOURS) index_literals(p, start, count, channels);
        size = colour_bytes(p->count, d->literals, channels);
    }
    return size;
}

TARGET static void write_palette(uint8_t *out, const Differences *d, Palette *p, size_t rows, size_t channels) {
    const int has_indices = colour_bytes(p->count, d->literals, channels) < channels * d->literals;
    const size_t bits = has_indices ? index_bits(p->count) : 0, colours = has_indices ? p->count : d->literals;
    out[0] = (uint8_t)bits;
    out[1] = (uint8_t)d->blocks;
    store16(out + 2, (uint16_t)d->groups);
    store16(out + 4, (uint16_t)colours);
    store64(out + PALETTE_HEADER, d->block_mask);
    uint8_t *group_masks = out + PALETTE_HEADER + tile_mask_bytes(rows);
    out = group_masks + d->blocks;
    for (size_t i = 0; i < d->blocks; i++) {
        const unsigned groups = nonzero_bytes(d->marks[i]);
        group_masks[i] = (uint8_t)groups;
        pack8(out, (const uint8_t *)&d->marks[i], groups);
        out += txb_masks.count[groups];
    }
    for (size_t c = 0; c < channels; c++, out += colours) {
        if (!has_indices) memcpy(out, p->literals + c * LITERAL_STRIDE, colours);
        else for (size_t i = 0; i < colours; i++) out[i] = (uint8_t)(p->colours[i] >> 8 * c);
    }
    if (!has_indices) return;
    store_row(p->indices + d->literals, filled_row(0));
    for (size_t i = 0; i < d->literals; i += TILE_COLUMNS)
        out = pack_row(out, load_row(p->indices + i), 0x1111 * (unsigned)bits);
}

TARGET ALWAYS_INLINE size_t encode_tile_as(uint8_t *out, size_t limit, const uint8_t *frame, const uint8_t *base,
                                           const TilePlace *place, size_t channels) {
    const Image *image = &place->image;
    const size_t rows = place->rows;
    uint8_t planes[2][MAX_CHANNELS * TILE_PIXELS];
    Planes in = {(uint8_t *)frame + place->start, image->width, image->height * image->width};
    const uint8_t *base_pixels = base ? base + place->start : NULL;
    if (channels > 1 && image->interleaved) {
        in = (Planes){planes[0], TILE_COLUMNS, TILE_PIXELS};
        split_channels(planes[0], frame, place, ~(uint64_t)0, channels);
        if (base) split_channels(planes[1], base, place, ~(uint64_t)0, channels), base_pixels = planes[1];
    }
    Differences d;
    if (base) find_differences(&d, in, base_pixels, rows, place->columns, channels);
    else find_differences(&d, in, NULL, rows, place->columns, channels);
    if (!d.blocks) return 0;

    const size_t as_residuals = RESIDUAL_HEADER + tile_mask_bytes(rows) + 4 * channels * d.blocks + d.residual_bytes;
    const size_t mask_bytes = PALETTE_HEADER + tile_mask_bytes(rows) + d.blocks + d.groups;
    const size_t most = smaller(as_residuals, limit);
    if (mask_bytes < most) {
        Palette palette;
        const size_t as_palette = mask_bytes + find_palette(&palette, &d, in, most - mask_bytes, channels);
        if (as_palette <= most) return write_palette(out, &d, &palette, rows, channels), as_palette;
    }
    if (as_residuals <= limit) write_residuals(out, &d, rows, channels);
    return as_residuals;
}

TARGET static size_t encode_tile(uint8_t *out, size_t limit, const uint8_t *frame, const uint8_t *base,
                                 const TilePlace *place) {
    return WITH_CHANNELS(place->image.channels, encode_tile_as, out, limit, frame, base, place);
}
