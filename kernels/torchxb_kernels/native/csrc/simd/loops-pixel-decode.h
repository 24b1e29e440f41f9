/* Decodes a pixel tile, a row of 32 pixels at a time. The including file defines TARGET, the spread8 and
 * count_bits of loops-rle.h, and the type Row of 32 bytes with these operations:
 *
 *   load_row(at), store_row(at, row), filled_row(byte)
 *   add_rows(a, b), subtract_rows(a, b), and_rows(a, b), or_rows(a, b)      byte by byte
 *   select_rows(mask, a, b)             a where the mask's byte is 0xff, and b where it is 0
 *   unpack_row(packed, low, high)       four groups of signed numbers; `low` and `high` are two widths each
 *   look_up_row(out, indices, colours, count, channels)    a row of colours for each channel
 *   find_spread(marks)                  a Spread, from four bytes of marks
 *   spread_row(row, literals, spread)   the row, with literals in its marked lanes
 */

/* A tile's pixels, with a plane for each channel. */
typedef struct {
    uint8_t *pixels;
    size_t row_stride, plane_stride;
} Planes;

/* 0xff in the lanes that are columns of the image. */
TARGET ALWAYS_INLINE Row inside_lanes(size_t columns) {
    uint8_t lanes[2 * TILE_COLUMNS];
    store_row(lanes, filled_row(0xff));
    store_row(lanes + columns, filled_row(0));
    return load_row(lanes);
}

TARGET ALWAYS_INLINE void split_row_as(uint8_t *restrict planes, const uint8_t *restrict pixels, size_t columns,
                                       size_t channels) {
    for (size_t x = 0; x < columns; x++)
        for (size_t c = 0; c < channels; c++) planes[c * TILE_PIXELS + x] = pixels[x * channels + c];
}

TARGET ALWAYS_INLINE void merge_row_as(uint8_t *restrict pixels, const uint8_t *restrict planes, size_t columns,
                                       size_t channels) {
    for (size_t x = 0; x < columns; x++)
        for (size_t c = 0; c < channels; c++) pixels[x * channels + c] = planes[c * TILE_PIXELS + x];
}

/* Copies some blocks of an interleaved tile to planes of TILE_PIXELS bytes. The compiler vectorises a
 * whole row, so a shorter one is padded first. */
TARGET ALWAYS_INLINE void split_channels(uint8_t *planes, const uint8_t *frame, const TilePlace *place,
                                         uint64_t blocks, size_t channels) {
    uint8_t padded[MAX_CHANNELS * TILE_COLUMNS] = {0};
    for (size_t y = 0; y < place->rows; y++) {
        const uint8_t *row = frame + place->start + y * place->image.width * channels;
        if (!(blocks >> y / 2 & 1)) continue;
        if (place->columns < TILE_COLUMNS) row = memcpy(padded, row, place->columns * channels);
        split_row_as(planes + y * TILE_COLUMNS, row, TILE_COLUMNS, channels);
    }
}

/* Undoes split_channels. */
TARGET ALWAYS_INLINE void merge_channels(uint8_t *frame, const uint8_t *planes, const TilePlace *place,
                                         uint64_t blocks, size_t channels) {
    uint8_t padded[MAX_CHANNELS * TILE_COLUMNS];
    for (size_t y = 0; y < place->rows; y++) {
        uint8_t *row = frame + place->start + y * place->image.width * channels;
        if (!(blocks >> y / 2 & 1)) continue;
        merge_row_as(place->columns < TILE_COLUMNS ? padded : row, planes + y * TILE_COLUMNS, TILE_COLUMNS, channels);
        if (place->columns < TILE_COLUMNS) memcpy(row, padded, place->columns * channels);
    }
}

/* Writes a row of each channel. At the image's right edge, the lanes outside it belong to the next row,
 * and keep their bytes. */
TARGET ALWAYS_INLINE void put_rows(uint8_t *at, size_t plane_stride, const Row *rows, int is_edge, Row inside,
                                   size_t channels) {
    if (is_edge) {
        UNROLLED for (size_t c = 0; c < channels; c++, at += plane_stride)
            store_row(at, select_rows(inside, rows[c], load_row(at)));
    } else {
        UNROLLED for (size_t c = 0; c < channels; c++, at += plane_stride) store_row(at, rows[c]);
    }
}

/* In both forms, a key visits every block and predicts each row by the last. A delta visits only the
 * marked blocks, and predicts a row by what is there already. */
TARGET ALWAYS_INLINE void decode_residuals(Planes out, const uint8_t *tile, size_t rows, size_t columns,
                                           size_t channels, int is_key, OutputPrefetch *ahead) {
    const uint64_t marked = marked_blocks(tile + RESIDUAL_HEADER, rows);
    const uint8_t *widths = tile + RESIDUAL_HEADER + tile_mask_bytes(rows);
    const uint8_t *packed = widths + 4 * channels * tile[1];
    const Row inside = inside_lanes(columns);
    Row pixels[MAX_CHANNELS];
    for (size_t c = 0; c < channels; c++) pixels[c] = filled_row(0);
    uint8_t *at = out.pixels;
    for (uint64_t left = is_key ? ~(uint64_t)0 >> (64 - (rows + 1) / 2) : marked; left; left &= left - 1) {
        const size_t block = lowest_bit(left);
        if (ahead) prefetch_output(ahead, 2);
        Row residuals[2][MAX_CHANNELS];
        if (marked >> block & 1) {
            UNROLLED for (size_t i = 0; i < 2 * channels; i++, widths += 2) {
                residuals[i % 2][i / 2] = unpack_row(packed, widths[0], widths[1]);
                packed += txb_fields[widths[0]].bytes + txb_fields[widths[1]].bytes;
            }
        } else {
            UNROLLED for (size_t i = 0; i < 2 * channels; i++) residuals[i % 2][i / 2] = filled_row(0);
        }
        if (!is_key) at = out.pixels + 2 * block * out.row_stride;
        UNROLLED for (size_t half = 0; half < 2; half++, at += out.row_stride) {
            if (half && 2 * block + 1 == rows) return;
            UNROLLED for (size_t c = 0; c < channels; c++) {
                Row residual = residuals[half][c];
                if (channels >= 3 && c % 2 == 0) residual = add_rows(residual, residuals[half][1]);
                pixels[c] = add_rows(is_key ? pixels[c] : load_row(at + c * out.plane_stride), residual);
            }
            put_rows(at, out.plane_stride, pixels, columns < TILE_COLUMNS, inside, channels);
        }
    }
}

enum { LITERAL_STRIDE = TILE_PIXELS + SLACK };

TARGET ALWAYS_INLINE void look_up_literals(uint8_t *literals, const PaletteTile *tile, const uint8_t *end,
                                           size_t channels) {
    const size_t bits = tile->bits, colour_count = tile->colour_count;
    const uint8_t *packed = tile->indices, *colours = tile->colours;
    for (size_t c = 0; !bits && c < channels; c++)
        memcpy(literals + c * LITERAL_STRIDE, colours + c * colour_count, colour_count);
    const Row kept = filled_row((uint8_t)((1u << bits) - 1));
    for (size_t i = 0; packed < end; i += TILE_COLUMNS, packed += 4 * bits) {
        Row found[MAX_CHANNELS];
        look_up_row(found, and_rows(unpack_row(packed, 0x11 * bits, 0x11 * bits), kept), colours, colour_count, channels);
        UNROLLED for (size_t c = 0; c < channels; c++) store_row(literals + c * LITERAL_STRIDE + i, found[c]);
    }
}

/* Unfolds the masks to four bytes for each row of the marked blocks. */
TARGET ALWAYS_INLINE void unfold_marks(uint8_t *marks, const PaletteTile *tile, uint64_t marked) {
    const uint8_t *group_masks = tile->group_masks, *pixel_masks = tile->pixel_masks;
    for (; marked; marked &= marked - 1) {
        const size_t groups = *group_masks++;
        spread8(marks + 8 * lowest_bit(marked), pixel_masks, groups);
        pixel_masks += count_bits(groups);
    }
}

TARGET ALWAYS_INLINE void decode_palette(Planes out, const uint8_t *bytes, size_t size, size_t rows,
                                         size_t columns, size_t channels, int is_key, OutputPrefetch *ahead) {
    const PaletteTile tile = open_palette(bytes, rows, channels);
    const uint64_t marked = marked_blocks(tile.block_mask, rows);
    uint8_t marks[TILE_ROWS * 4], literals[MAX_CHANNELS * LITERAL_STRIDE];
    if (is_key) memset(marks, 0, 4 * rows);
    unfold_marks(marks, &tile, marked);
    look_up_literals(literals, &tile, bytes + size, channels);

    const Row inside = inside_lanes(columns);
    const uint8_t *next = literals;
    Row pixels[MAX_CHANNELS];
    for (size_t c = 0; c < channels; c++) pixels[c] = filled_row(0);
    /* A key is one run of rows, and a delta has a run for each block. */
    for (uint64_t left = is_key ? 1 : marked; left; left &= left - 1) {
        size_t y = 2 * lowest_bit(left);
        const size_t end = is_key ? rows : smaller(y + 2, rows);
        for (uint8_t *at = out.pixels + y * out.row_stride; y < end; y++, at += out.row_stride) {
            if (ahead && y % 2 == 0) prefetch_output(ahead, 2);
            const Spread spread = find_spread(marks + 4 * y);
            UNROLLED for (size_t c = 0; c < channels; c++) {
                Row predicted = is_key ? pixels[c] : load_row(at + c * out.plane_stride);
                pixels[c] = spread_row(predicted, next + c * LITERAL_STRIDE, spread);
            }
            next += count_bits(load32(marks + 4 * y));
            put_rows(at, out.plane_stride, pixels, columns < TILE_COLUMNS, inside, channels);
        }
    }
}

TARGET ALWAYS_INLINE void decode_tile_as(uint8_t *frame, const uint8_t *tile, size_t size, const TilePlace *place,
                                         int is_key, OutputPrefetch *ahead, size_t channels) {
    const Image *image = &place->image;
    const int is_interleaved = channels > 1 && image->interleaved;
    const uint8_t *block_mask = tile + (*tile == RESIDUAL ? RESIDUAL_HEADER : PALETTE_HEADER);
    const uint64_t written = is_key ? ~(uint64_t)0 : marked_blocks(block_mask, place->rows);
    const size_t rows = place->rows, columns = is_interleaved ? TILE_COLUMNS : place->columns;
    uint8_t planes[MAX_CHANNELS * TILE_PIXELS];
    Planes out = {frame + place->start, image->width, image->height * image->width};
    if (is_interleaved) out = (Planes){planes, TILE_COLUMNS, TILE_PIXELS};
    if (is_interleaved && !is_key) split_channels(planes, frame, place, written, channels);
    if (*tile == RESIDUAL && is_key) decode_residuals(out, tile, rows, columns, channels, 1, ahead);
    else if (*tile == RESIDUAL) decode_residuals(out, tile, rows, columns, channels, 0, ahead);
    else if (is_key) decode_palette(out, tile, size, rows, columns, channels, 1, ahead);
    else decode_palette(out, tile, size, rows, columns, channels, 0, ahead);
    if (is_interleaved) merge_channels(frame, planes, place, written, channels);
}

/* Calls a function with the number of channels as its last argument. A constant lets each channel
 * have its row in a register. */
#ifdef FOR_ANY_CHANNELS
#define WITH_CHANNELS(count, function, ...) function(__VA_ARGS__, smaller(count, MAX_CHANNELS))
#else
#define WITH_CHANNELS(count, function, ...)                                                  \
    (count == 1 ? function(__VA_ARGS__, 1) : count == 2 ? function(__VA_ARGS__, 2) \
     : count == 3 ? function(__VA_ARGS__, 3) : function(__VA_ARGS__, 4))
#endif

TARGET static void decode_tile(uint8_t *frame, const uint8_t *tile, size_t size, const TilePlace *place, int is_key,
                               OutputPrefetch *ahead) {
    const size_t channels = place->image.channels;
    /* With nothing to prefetch, loops that are compiled without it are up to 5% quicker. */
    if (ahead->at < ahead->end) WITH_CHANNELS(channels, decode_tile_as, frame, tile, size, place, is_key, ahead);
    else WITH_CHANNELS(channels, decode_tile_as, frame, tile, size, place, is_key, NULL);
}
