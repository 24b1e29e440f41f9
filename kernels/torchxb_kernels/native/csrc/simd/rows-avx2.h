/* The Row operations of loops-pixel-decode.h and loops-pixel-encode.h, in AVX2. They avoid pdep and
 * pext, which take hundreds of cycles on AMD processors before Zen 3. */

typedef __m256i Row;

TARGET ALWAYS_INLINE Row load_row(const void *at) { return _mm256_loadu_si256(at); }
TARGET ALWAYS_INLINE void store_row(void *at, Row row) { _mm256_storeu_si256(at, row); }
TARGET ALWAYS_INLINE Row filled_row(uint8_t byte) { return _mm256_set1_epi8((char)byte); }
TARGET ALWAYS_INLINE Row add_rows(Row a, Row b) { return _mm256_add_epi8(a, b); }
TARGET ALWAYS_INLINE Row subtract_rows(Row a, Row b) { return _mm256_sub_epi8(a, b); }
TARGET ALWAYS_INLINE Row and_rows(Row a, Row b) { return _mm256_and_si256(a, b); }
TARGET ALWAYS_INLINE Row or_rows(Row a, Row b) { return _mm256_or_si256(a, b); }
TARGET ALWAYS_INLINE Row select_rows(Row mask, Row a, Row b) { return _mm256_blendv_epi8(b, a, mask); }

TARGET ALWAYS_INLINE Row load_twice(const void *at) { return _mm256_broadcastsi128_si256(_mm_loadu_si128(at)); }

TARGET ALWAYS_INLINE uint32_t nonzero_lanes(Row row) {
    return ~(uint32_t)_mm256_movemask_epi8(_mm256_cmpeq_epi8(row, filled_row(0)));
}

/* Two groups, in 16-bit lanes. See FieldTable. */
TARGET ALWAYS_INLINE Row unpack_pair(const uint8_t *packed, const FieldTable *table) {
    Row windows = _mm256_shuffle_epi8(load_twice(packed), load_row(table->windows));
    return _mm256_mulhi_epi16(_mm256_mullo_epi16(windows, load_row(table->raise)), load_row(table->lower));
}

TARGET ALWAYS_INLINE Row unpack_row(const uint8_t *packed, size_t low, size_t high) {
    Row first = unpack_pair(packed, &txb_fields[low]);
    Row second = unpack_pair(packed + txb_fields[low].bytes, &txb_fields[high]);
    return _mm256_permute4x64_epi64(_mm256_packs_epi16(first, second), 0xd8);
}

/* A shuffle looks up 16 colours. Adding 0x70 with saturation makes any other index select zero. */
TARGET ALWAYS_INLINE void look_up_row(Row *out, Row indices, const uint8_t *colours, size_t count,
                                      size_t channels) {
    UNROLLED for (size_t c = 0; c < channels; c++) out[c] = filled_row(0);
    for (size_t first = 0; first < count; first += 16, indices = subtract_rows(indices, filled_row(16))) {
        Row lanes = _mm256_adds_epu8(indices, filled_row(0x70));
        UNROLLED for (size_t c = 0; c < channels; c++)
            out[c] = or_rows(out[c], _mm256_shuffle_epi8(load_twice(colours + c * count + first), lanes));
    }
}

TARGET ALWAYS_INLINE Row load_halves(const void *low, const void *high) { return _mm256_loadu2_m128i(high, low); }

/* Each half of a row is shuffled from its own 16 literals. */
typedef struct {
    Row lanes;
    size_t second_half;
} Spread;

TARGET ALWAYS_INLINE Spread find_spread(const uint8_t *marks) {
    Row even = load_halves(txb_masks.spread_and_count[marks[0]], txb_masks.spread_and_count[marks[2]]);
    Row odd = load_halves(txb_masks.spread_and_count[marks[1]], txb_masks.spread_and_count[marks[3]]);
    return (Spread){add_rows(even, _mm256_slli_si256(odd, 8)), count_bits(load16(marks))};
}

TARGET ALWAYS_INLINE Row spread_row(Row row, const uint8_t *literals, Spread spread) {
    Row source = load_halves(literals, literals + spread.second_half);
    return select_rows(spread.lanes, row, _mm256_shuffle_epi8(source, spread.lanes));
}

TARGET ALWAYS_INLINE __m256 zigzag(Row row) {
    return _mm256_castsi256_ps(_mm256_xor_si256(add_rows(row, row), _mm256_cmpgt_epi8(filled_row(0), row)));
}

TARGET ALWAYS_INLINE uint32_t block_widths(Row upper, Row lower) {
    /* The bits that each group uses, in the top byte of a 32-bit lane: two groups of each row in turn. */
    __m256 a = zigzag(upper), b = zigzag(lower);
    Row used = _mm256_castps_si256(_mm256_or_ps(_mm256_shuffle_ps(a, b, 0x88), _mm256_shuffle_ps(a, b, 0xdd)));
    used = or_rows(used, _mm256_slli_epi32(used, 16));
    used = _mm256_srli_epi32(or_rows(used, _mm256_slli_epi32(used, 8)), 24);
    /* As a float, a number has its bit length plus 126 for an exponent. */
    Row exponents = _mm256_srli_epi32(_mm256_castps_si256(_mm256_cvtepi32_ps(used)), 23);
    Row widths = _mm256_subs_epu8(exponents, _mm256_set1_epi32(126));
    widths = or_rows(widths, _mm256_srli_epi64(widths, 28));
    widths = _mm256_shuffle_epi8(widths, _mm256_set_epi32(0, 0, 0, 0x08010001, 0, 0, 0, 0x01080100));
    return (uint32_t)_mm_cvtsi128_si32(_mm_or_si128(_mm256_castsi256_si128(widths), _mm256_extracti128_si256(widths, 1)));
}

/* Moves the part of each lane that is outside `low` down by `gap` bits. */
TARGET ALWAYS_INLINE Row close_gaps(Row fields, long long low, Row gap) {
    Row mask = _mm256_set1_epi64x(low);
    return or_rows(and_rows(fields, mask), _mm256_srlv_epi64(_mm256_andnot_si256(mask, fields), gap));
}

TARGET ALWAYS_INLINE uint8_t *pack_row(uint8_t *out, Row row, unsigned widths) {
    Row width = _mm256_srlv_epi64(_mm256_set1_epi64x(widths), _mm256_set_epi64x(12, 8, 4, 0));
    Row gap = _mm256_sub_epi64(_mm256_set1_epi64x(8), and_rows(width, _mm256_set1_epi64x(15)));
    Row kept = _mm256_shuffle_epi8(_mm256_srlv_epi64(_mm256_set1_epi64x(255), gap), _mm256_set_epi64x(
        0x0808080808080808, 0, 0x0808080808080808, 0));
    row = close_gaps(and_rows(row, kept), 0x00ff00ff00ff00ff, gap);
    row = close_gaps(row, 0x0000ffff0000ffff, _mm256_slli_epi64(gap, 1));
    row = close_gaps(row, 0x00000000ffffffff, _mm256_slli_epi64(gap, 2));
    uint64_t groups[4];
    store_row(groups, row);
    UNROLLED for (int g = 0; g < 4; out += widths >> 4 * g++ & 15) store64(out, groups[g]);
    return out;
}
