/* AVX2 compares, and SSSE3 table shuffles of eight bytes. */
#include "simd/isa.h"

#ifdef TXB_X86
#include <immintrin.h>

#define TARGET USES("avx2,bmi,bmi2,popcnt")

TARGET ALWAYS_INLINE __m128i get8(const uint8_t *at) { return _mm_loadl_epi64((const void *)at); }
TARGET ALWAYS_INLINE void put8(uint8_t *at, __m128i v) { _mm_storel_epi64((void *)at, v); }
TARGET ALWAYS_INLINE __m256i get32(const uint8_t *at) { return _mm256_loadu_si256((const void *)at); }

TARGET ALWAYS_INLINE uint64_t differing(const uint8_t *a, const uint8_t *b) {
    uint32_t low = (uint32_t)_mm256_movemask_epi8(_mm256_cmpeq_epi8(get32(a), get32(b)));
    uint32_t high = (uint32_t)_mm256_movemask_epi8(_mm256_cmpeq_epi8(get32(a + 32), get32(b + 32)));
    return ~((uint64_t)high << 32 | low);
}

TARGET ALWAYS_INLINE void pack8(uint8_t *out, const uint8_t *group, size_t mask) {
    put8(out, _mm_shuffle_epi8(get8(group), get8(txb_masks.pack[mask])));
}

TARGET ALWAYS_INLINE void patch8(uint8_t *group, const uint8_t *literals, size_t mask) {
    __m128i lanes = get8(txb_masks.spread[mask]);
    put8(group, _mm_blendv_epi8(_mm_shuffle_epi8(get8(literals), lanes), get8(group), lanes));
}

TARGET ALWAYS_INLINE void spread8(uint8_t *group, const uint8_t *literals, size_t mask) {
    put8(group, _mm_shuffle_epi8(get8(literals), get8(txb_masks.spread[mask])));
}

/* The running sums of bytes that are 0 or 1, within each 16. */
TARGET ALWAYS_INLINE __m256i running_sums(__m256i bits) {
    const long long ones = 0x0101010101010101;
    __m256i sums = _mm256_mullo_epi32(bits, _mm256_set1_epi8(1)); /* within each four */
    sums = _mm256_add_epi8(sums, _mm256_shuffle_epi8(sums, _mm256_set_epi32(
        0x0b0b0b0b, -1, 0x03030303, -1, 0x0b0b0b0b, -1, 0x03030303, -1)));
    return _mm256_add_epi8(sums, _mm256_shuffle_epi8(sums, _mm256_set_epi64x(7 * ones, -1, 7 * ones, -1)));
}

/* With the first mark of each 16 taken out, a lane's rank is at most 15 and indexes one register. */
TARGET ALWAYS_INLINE const uint8_t *runs32(uint8_t *out, const uint8_t *run, uint32_t marks) {
    const long long ones = 0x0101010101010101, bits = (long long)0x8040201008040201;
    __m256i ranks = _mm256_set1_epi32((int)marks);
    ranks = _mm256_shuffle_epi8(ranks, _mm256_set_epi64x(3 * ones, 2 * ones, ones, 0));
    ranks = _mm256_and_si256(ranks, _mm256_set_epi64x(bits, bits - 1, bits, bits - 1));
    ranks = running_sums(_mm256_min_epu8(ranks, _mm256_set1_epi8(1)));
    __m256i literals = _mm256_loadu2_m128i((const void *)(run + _mm_popcnt_u32(marks << 15)),
                                           (const void *)(run + (marks & 1)));
    _mm256_storeu_si256((void *)out, _mm256_shuffle_epi8(literals, ranks));
    return run + _mm_popcnt_u32(marks);
}

TARGET ALWAYS_INLINE const uint8_t *runs64(uint8_t *block, const uint8_t *run, const uint8_t *masks) {
    return runs32(block + 32, runs32(block, run, load32(masks)), load32(masks + 4));
}

TARGET ALWAYS_INLINE void fill64(uint8_t *block, uint8_t value) {
    __m256i run = _mm256_set1_epi8((char)value);
    _mm256_storeu_si256((void *)block, run);
    _mm256_storeu_si256((void *)(block + 32), run);
}

TARGET ALWAYS_INLINE void stream64(uint8_t *out, const uint8_t *in) {
    _mm256_stream_si256((void *)out, get32(in));
    _mm256_stream_si256((void *)(out + 32), get32(in + 32));
}

#include "simd/loops-stream.h"

TARGET ALWAYS_INLINE void copy_out(uint8_t *stack, const uint8_t *frame, size_t length, int streaming) {
    if (streaming) stream(stack, frame, length);
    else memcpy(stack, frame, length);
}

TARGET ALWAYS_INLINE size_t count_bits(uint64_t bits) { return (size_t)_mm_popcnt_u64(bits); }

#include "simd/loops-rle.h"
#include "simd/loops-stack.h"
#include "simd/loops-filters.h"
#include "simd/rows-avx2.h"
#include "simd/loops-pixel-decode.h"
#include "simd/loops-pixel-encode.h"

const PixelLoops txb_avx2_pixel = {encode_tile, decode_tile};

const Isa txb_avx2 = {
    "avx2", mark, fill_runs, patch, count_differing, equal_under_mask, deinterleave, interleave,
    advance_quads, stream, fence, emit, &txb_avx2_pixel, filter_loops,
};
#endif
