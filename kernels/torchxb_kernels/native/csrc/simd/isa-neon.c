/* 64-bit Arm: table shuffles of eight bytes. */
#include "simd/isa.h"

#ifdef TXB_ARM
#include <arm_neon.h>

#define TARGET

ALWAYS_INLINE uint8x16_t weighted_differences(const uint8_t *a, const uint8_t *b) {
    uint8x16_t weights = vreinterpretq_u8_u64(vdupq_n_u64(0x8040201008040201));
    return vbicq_u8(weights, vceqq_u8(vld1q_u8(a), vld1q_u8(b)));
}

/* NEON has no movemask: give each lane its bit's value and add up neighbours. */
ALWAYS_INLINE uint64_t differing(const uint8_t *a, const uint8_t *b) {
    uint8x16_t low = vpaddq_u8(weighted_differences(a, b), weighted_differences(a + 16, b + 16));
    uint8x16_t high =
        vpaddq_u8(weighted_differences(a + 32, b + 32), weighted_differences(a + 48, b + 48));
    uint8x16_t sums = vpaddq_u8(low, high);
    return vgetq_lane_u64(vreinterpretq_u64_u8(vpaddq_u8(sums, sums)), 0);
}

ALWAYS_INLINE void pack8(uint8_t *out, const uint8_t *group, size_t mask) {
    vst1_u8(out, vtbl1_u8(vld1_u8(group), vld1_u8(txb_masks.pack[mask])));
}

ALWAYS_INLINE void patch8(uint8_t *group, const uint8_t *literals, size_t mask) {
    uint8x8_t lanes = vld1_u8(txb_masks.spread[mask]);
    vst1_u8(group, vqtbx1_u8(vld1_u8(group), vld1q_u8(literals), lanes));
}

ALWAYS_INLINE void spread8(uint8_t *group, const uint8_t *literals, size_t mask) {
    vst1_u8(group, vtbl1_u8(vld1_u8(literals), vld1_u8(txb_masks.spread[mask])));
}

ALWAYS_INLINE const uint8_t *runs64(uint8_t *block, const uint8_t *run, const uint8_t *masks) {
    for (int g = 0; g < 8; run += txb_masks.count[masks[g++]])
        vst1_u8(block + 8 * g, vqtbl1_u8(vld1q_u8(run), vld1_u8(txb_masks.runs[masks[g]])));
    return run;
}

ALWAYS_INLINE void fill64(uint8_t *block, uint8_t value) { memset(block, value, 64); }

#define copy_out(stack, frame, length, streaming) ((void)(streaming), memcpy(stack, frame, length))

ALWAYS_INLINE size_t count_bits(uint64_t bits) { return vaddv_u8(vcnt_u8(vcreate_u8(bits))); }

#include "simd/loops-rle.h"
#include "simd/loops-stack.h"
#include "simd/loops-filters.h"
#include "simd/rows-neon.h"
#include "simd/loops-pixel-decode.h"
#include "simd/loops-pixel-encode.h"

static const PixelLoops pixel_loops = {encode_tile, decode_tile};

const Isa txb_neon = {
    "neon", mark, fill_runs, patch, count_differing, equal_under_mask, deinterleave, interleave,
    advance_quads, NULL, NULL, emit, &pixel_loops, filter_loops,
};
#endif
