/* Plain C, for every processor. */
#include "simd/isa.h"

#define TARGET

ALWAYS_INLINE unsigned nonzero_bytes(uint64_t bits);

ALWAYS_INLINE uint64_t differing(const uint8_t *a, const uint8_t *b) {
    uint64_t marks = 0;
    for (int at = 0; at < 64; at += 8)
        marks |= (uint64_t)nonzero_bytes(load64(a + at) ^ load64(b + at)) << at;
    return marks;
}

ALWAYS_INLINE void pack8(uint8_t *out, const uint8_t *group, size_t mask) {
    for (; mask; mask &= mask - 1) *out++ = group[lowest_bit(mask)];
}

ALWAYS_INLINE void patch8(uint8_t *group, const uint8_t *literals, size_t mask) {
    for (; mask; mask &= mask - 1) group[lowest_bit(mask)] = *literals++;
}

ALWAYS_INLINE void spread8(uint8_t *group, const uint8_t *literals, size_t mask) {
    memset(group, 0, 8);
    patch8(group, literals, mask);
}

ALWAYS_INLINE const uint8_t *runs64(uint8_t *restrict block, const uint8_t *run, const uint8_t *masks) {
    for (int g = 0; g < 8; run += txb_masks.count[masks[g++]], block += 8) {
        if (!masks[g]) memset(block, *run, 8);
        else for (int lane = 0; lane < 8; lane++) block[lane] = run[txb_masks.runs[masks[g]][lane]];
    }
    return run;
}

ALWAYS_INLINE void fill64(uint8_t *block, uint8_t value) { memset(block, value, 64); }

#define copy_out(stack, frame, length, streaming) ((void)(streaming), memcpy(stack, frame, length))

static size_t count_bits(uint64_t bits) {
    size_t count = 0;
    for (; bits; bits >>= 8) count += txb_masks.count[bits & 255];
    return count;
}

#include "simd/loops-rle.h"
#include "simd/loops-stack.h"
#include "simd/loops-filters.h"
#include "simd/rows-scalar.h"
#include "simd/loops-pixel-decode.h"
#include "simd/loops-pixel-encode.h"

static const PixelLoops pixel_loops = {encode_tile, decode_tile};

const Isa txb_scalar = {
    "scalar", mark, fill_runs, patch, count_differing, equal_under_mask, deinterleave, interleave,
    advance_quads, NULL, NULL, emit, &pixel_loops, filter_loops,
};
