/* The Row operations of loops-pixel-decode.h and loops-pixel-encode.h, in plain C. */

/* A row fits no register here, so unrolling would only make the code large. */
#undef UNROLLED
#define UNROLLED
#define FOR_ANY_CHANNELS

typedef struct {
    uint8_t lanes[TILE_COLUMNS];
} Row;

#define BY_LANE(expression)                                                      \
    Row result;                                                                  \
    for (int i = 0; i < TILE_COLUMNS; i++) result.lanes[i] = (uint8_t)(expression); \
    return result

ALWAYS_INLINE Row load_row(const uint8_t *at) { BY_LANE(at[i]); }
ALWAYS_INLINE void store_row(uint8_t *at, Row row) { memcpy(at, row.lanes, TILE_COLUMNS); }
ALWAYS_INLINE Row filled_row(uint8_t byte) { BY_LANE(byte); }
ALWAYS_INLINE Row add_rows(Row a, Row b) { BY_LANE(a.lanes[i] + b.lanes[i]); }
ALWAYS_INLINE Row subtract_rows(Row a, Row b) { BY_LANE(a.lanes[i] - b.lanes[i]); }
ALWAYS_INLINE Row and_rows(Row a, Row b) { BY_LANE(a.lanes[i] & b.lanes[i]); }
ALWAYS_INLINE Row or_rows(Row a, Row b) { BY_LANE(a.lanes[i] | b.lanes[i]); }
ALWAYS_INLINE Row select_rows(Row mask, Row a, Row b) {
    BY_LANE((a.lanes[i] & mask.lanes[i]) | (b.lanes[i] & ~mask.lanes[i]));
}

static uint32_t nonzero_lanes(Row row) {
    uint32_t marks = 0;
    for (int at = 0; at < TILE_COLUMNS; at += 8) marks |= (uint32_t)nonzero_bytes(load64(row.lanes + at)) << at;
    return marks;
}

static Row unpack_row(const uint8_t *packed, size_t low, size_t high) {
    Row row;
    size_t widths = low | high << 8;
    for (int at = 0; at < TILE_COLUMNS; at += 8, packed += widths & 15, widths >>= 4) {
        const unsigned width = widths & 15, kept = (1u << width) - 1, sign = 1u << width >> 1;
        uint64_t fields = load64(packed);
        for (int i = 0; i < 8; i++, fields >>= width) row.lanes[at + i] = (uint8_t)(((fields & kept) ^ sign) - sign);
    }
    return row;
}

/* The lanes after a tile's last index hold any number, so they are kept within the palette. */
static void look_up_row(Row *out, Row indices, const uint8_t *colours, size_t count, size_t channels) {
    for (size_t c = 0; c < channels; c++)
        for (int i = 0; i < TILE_COLUMNS; i++) out[c].lanes[i] = colours[c * count + smaller(indices.lanes[i], count)];
}

typedef uint32_t Spread;

ALWAYS_INLINE Spread find_spread(const uint8_t *marks) { return load32(marks); }

static Row spread_row(Row row, const uint8_t *literals, Spread marks) {
    for (; marks; marks &= marks - 1) row.lanes[lowest_bit(marks)] = *literals++;
    return row;
}

#include "simd/rows-words.h"
