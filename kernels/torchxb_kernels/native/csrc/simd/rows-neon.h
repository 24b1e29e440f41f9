/* The Row operations of loops-pixel-decode.h and loops-pixel-encode.h, in NEON. */

typedef struct {
    uint8x16_t low, high;
} Row;

#define BY_HALF(operation) return (Row){operation(a.low, b.low), operation(a.high, b.high)}

ALWAYS_INLINE Row load_row(const uint8_t *at) { return (Row){vld1q_u8(at), vld1q_u8(at + 16)}; }
ALWAYS_INLINE void store_row(uint8_t *at, Row row) { vst1q_u8(at, row.low), vst1q_u8(at + 16, row.high); }
ALWAYS_INLINE Row filled_row(uint8_t byte) { return (Row){vdupq_n_u8(byte), vdupq_n_u8(byte)}; }
ALWAYS_INLINE Row add_rows(Row a, Row b) { BY_HALF(vaddq_u8); }
ALWAYS_INLINE Row subtract_rows(Row a, Row b) { BY_HALF(vsubq_u8); }
ALWAYS_INLINE Row and_rows(Row a, Row b) { BY_HALF(vandq_u8); }
ALWAYS_INLINE Row or_rows(Row a, Row b) { BY_HALF(vorrq_u8); }
ALWAYS_INLINE Row select_rows(Row mask, Row a, Row b) {
    return (Row){vbslq_u8(mask.low, a.low, b.low), vbslq_u8(mask.high, a.high, b.high)};
}

ALWAYS_INLINE uint32_t nonzero_lanes(Row row) {
    uint8x16_t weights = vreinterpretq_u8_u64(vdupq_n_u64(0x8040201008040201));
    uint8x16_t sums = vpaddq_u8(vbicq_u8(weights, vceqzq_u8(row.low)), vbicq_u8(weights, vceqzq_u8(row.high)));
    sums = vpaddq_u8(sums, sums);
    return vgetq_lane_u32(vreinterpretq_u32_u8(vpaddq_u8(sums, sums)), 0);
}

/* See FieldTable. NEON's high multiplication doubles its product, so the factor is halved. */
ALWAYS_INLINE int8x8_t unpack_group(uint8x16_t packed, const FieldTable *table, int group) {
    uint16x8_t windows = vreinterpretq_u16_u8(vqtbl1q_u8(packed, vld1q_u8(table->windows + 16 * group)));
    int16x8_t raised = vreinterpretq_s16_u16(vmulq_u16(windows, vld1q_u16(table->raise + 8 * group)));
    int16x8_t lower = vreinterpretq_s16_u16(vshrq_n_u16(vld1q_u16(table->lower + 8 * group), 1));
    return vmovn_s16(vqdmulhq_s16(raised, lower));
}

ALWAYS_INLINE uint8x16_t unpack_pair(const uint8_t *at, const FieldTable *table) {
    uint8x16_t packed = vld1q_u8(at);
    return vreinterpretq_u8_s8(vcombine_s8(unpack_group(packed, table, 0), unpack_group(packed, table, 1)));
}

ALWAYS_INLINE Row unpack_row(const uint8_t *packed, size_t low, size_t high) {
    return (Row){unpack_pair(packed, &txb_fields[low]), unpack_pair(packed + txb_fields[low].bytes, &txb_fields[high])};
}

/* A table look-up covers 32 colours, and leaves the lanes with any other index as they are. */
ALWAYS_INLINE void look_up_row(Row *out, Row indices, const uint8_t *colours, size_t count, size_t channels) {
    UNROLLED for (size_t c = 0; c < channels; c++) out[c] = filled_row(0);
    for (size_t first = 0; first < count; first += 32, indices = subtract_rows(indices, filled_row(32))) {
        UNROLLED for (size_t c = 0; c < channels; c++) {
            Row part = load_row(colours + c * count + first);
            uint8x16x2_t table = {{part.low, part.high}};
            out[c] = (Row){vqtbx2q_u8(out[c].low, table, indices.low), vqtbx2q_u8(out[c].high, table, indices.high)};
        }
    }
}

/* Each half of a row is shuffled from its own 16 literals. */
typedef struct {
    Row lanes;
    size_t second_half;
} Spread;

ALWAYS_INLINE uint8x16_t spread_lanes(const uint8_t *marks) {
    uint8x16_t odd = vcombine_u8(vdup_n_u8(0), vld1_u8(txb_masks.spread[marks[1]]));
    return vaddq_u8(vld1q_u8(txb_masks.spread_and_count[marks[0]]), odd);
}

ALWAYS_INLINE Spread find_spread(const uint8_t *marks) {
    size_t second_half = txb_masks.count[marks[0]] + txb_masks.count[marks[1]];
    return (Spread){{spread_lanes(marks), spread_lanes(marks + 2)}, second_half};
}

ALWAYS_INLINE Row spread_row(Row row, const uint8_t *literals, Spread spread) {
    return (Row){vqtbx1q_u8(row.low, vld1q_u8(literals), spread.lanes.low),
                 vqtbx1q_u8(row.high, vld1q_u8(literals + spread.second_half), spread.lanes.high)};
}

#include "simd/rows-words.h"
