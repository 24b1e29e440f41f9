/* AVX-512 with VBMI2, which packs and spreads 64 bytes under a mask in one instruction. */
#include "simd/isa.h"

#ifdef TXB_X86
#include <immintrin.h>

#define TARGET USES("avx512f,avx512bw,avx512vl,avx512vbmi,avx512vbmi2,avx512bitalg,bmi,bmi2,popcnt")

/* Compress and expand work on registers throughout: their memory forms are slow on AMD.
 * The rle loops do not prefetch the output, since `emit` hides its decoding behind its writes. */

TARGET ALWAYS_INLINE size_t count_bits(uint64_t bits) { return (size_t)_mm_popcnt_u64(bits); }

/* Copies the bytes that are not zero, and gives a bit for each byte. Returns how many. */
TARGET ALWAYS_INLINE size_t drop_zeros(uint8_t *out, uint64_t *kept, const void *in, size_t words) {
    size_t count = 0;
    for (size_t i = 0; i < words; i++) {
        __m512i bytes = _mm512_loadu_si512((const uint8_t *)in + 64 * i);
        kept[i] = _mm512_test_epi8_mask(bytes, bytes);
        _mm512_storeu_si512(out + count, _mm512_maskz_compress_epi8(kept[i], bytes));
        count += count_bits(kept[i]);
    }
    return count;
}

TARGET static void mark(TileParts *parts, const uint8_t *frame, const uint8_t *base, size_t length,
                        uint64_t forced) {
    uint64_t marks[TILE_BYTES / 64], groups[TILE_BYTES / 512] = {0};
    size_t blocks = (length + 63) / 64, bytes = 0;
    for (size_t b = 0; b < blocks; b++) {
        __m512i block = _mm512_loadu_si512(frame + 64 * b);
        uint64_t marked = _mm512_cmpneq_epi8_mask(block, _mm512_loadu_si512(base + 64 * b));
        marks[b] = _bzhi_u64(marked | forced, (unsigned)smaller(64, length - 64 * b));
        forced = 0;
        _mm512_storeu_si512(parts->literals + bytes, _mm512_maskz_compress_epi8(marks[b], block));
        bytes += count_bits(marks[b]);
    }
    for (size_t b = blocks; b % 8; b++) marks[b] = 0;
    parts->bytes = bytes;
    parts->groups = drop_zeros(parts->byte_masks, groups, marks, block_mask_bytes(length));
    parts->blocks = drop_zeros(parts->group_masks, parts->block_mask, groups, 2);
}

/* Undoes the upper two mask levels: a bit for each byte of the tile. */
TARGET ALWAYS_INLINE void unfold_marks(uint64_t *marks, const Tile *tile, size_t length) {
    uint64_t groups[TILE_BYTES / 512];
    const uint8_t *from = tile->group_masks;
    for (size_t first = 0; 64 * first < length; first += 64) {
        uint64_t marked = block_marks(tile, first, length);
        _mm512_storeu_si512(groups + first / 8,
                            _mm512_maskz_expand_epi8(marked, _mm512_loadu_si512(from)));
        from += count_bits(marked);
    }
    from = tile->byte_masks;
    for (size_t i = 0; i < block_mask_bytes(length); i++) {
        _mm512_storeu_si512(marks + 8 * i,
                            _mm512_maskz_expand_epi8(groups[i], _mm512_loadu_si512(from)));
        from += count_bits(groups[i]);
    }
}

TARGET static void fill_runs(uint8_t *frame, const Tile *tile, size_t length, OutputPrefetch *ahead) {
    (void)ahead;
    uint64_t marks[TILE_BYTES / 64];
    unfold_marks(marks, tile, length);
    const uint64_t ones = 0x0101010101010101;
    const __m512i own_group = _mm512_set_epi64(7 * ones, 6 * ones, 5 * ones, 4 * ones, 3 * ones,
                                               2 * ones, ones, 0);
    const __m512i earlier_groups = _mm512_set_epi64(~0ull >> 8, ~0ull >> 16, ~0ull >> 24,
                                                    ~0ull >> 32, ~0ull >> 40, ~0ull >> 48, 0xff, 0);
    const __m512i up_to_lane = _mm512_set1_epi64((long long)0xff7f3f1f0f070301);
    const __m512i zero = _mm512_setzero_si512();
    const uint8_t *run = tile->literals - 1;
    for (size_t b = 0; 64 * b < length; b++) {
        /* With the first mark taken out, a lane's rank is at most 63 and indexes one register. */
        __m512i later = _mm512_set1_epi64((long long)(marks[b] & ~1ull));
        __m512i before = _mm512_sad_epu8(_mm512_popcnt_epi8(_mm512_and_si512(later, earlier_groups)), zero);
        __m512i within = _mm512_popcnt_epi8(_mm512_and_si512(_mm512_shuffle_epi8(later, own_group), up_to_lane));
        __m512i rank = _mm512_add_epi8(within, _mm512_multishift_epi64_epi8(zero, before));
        __m512i literals = _mm512_loadu_si512(run + (marks[b] & 1));
        _mm512_storeu_si512(frame + 64 * b, _mm512_permutexvar_epi8(rank, literals));
        run += count_bits(marks[b]);
    }
}

TARGET static void patch(uint8_t *frame, const Tile *tile, size_t length, OutputPrefetch *ahead) {
    (void)ahead;
    uint64_t marks[TILE_BYTES / 64];
    unfold_marks(marks, tile, length);
    const uint8_t *literals = tile->literals;
    for (size_t first = 0; 64 * first < length; first += 64) {
        for (uint64_t marked = block_marks(tile, first, length); marked; marked &= marked - 1) {
            size_t b = first + lowest_bit(marked);
            __m512i key = _mm512_loadu_si512(frame + 64 * b);
            _mm512_storeu_si512(frame + 64 * b,
                                _mm512_mask_expand_epi8(key, marks[b], _mm512_loadu_si512(literals)));
            literals += count_bits(marks[b]);
        }
    }
}

TARGET ALWAYS_INLINE void stream64(uint8_t *out, const uint8_t *in) {
    _mm512_stream_si512((void *)out, _mm512_loadu_si512(in));
}

#include "simd/look-up-avx512.h"
#include "simd/loops-filters.h"
#include "simd/loops-stack.h"
#include "simd/loops-stream.h"

/* The next 64 bytes of a key with a delta over it. */
TARGET ALWAYS_INLINE __m512i patched(const uint8_t *key, const uint8_t **literals, uint64_t marked) {
    __m512i line = _mm512_mask_expand_epi8(_mm512_loadu_si512(key), marked, _mm512_loadu_si512(*literals));
    *literals += count_bits(marked);
    return line;
}

TARGET ALWAYS_INLINE void emit_part(uint8_t *stack, __m512i line, size_t count, int streaming) {
    uint8_t part[64];
    _mm512_storeu_si512(part, line);
    if (streaming) stream(stack, part, count);
    else _mm512_mask_storeu_epi8(stack, _bzhi_u64(~0ull, (unsigned)count), line);
}

/* Works in whole cache lines of the output. Writing them is the bottleneck, and hides the decoding. */
TARGET static void emit_one(uint8_t *stack, const uint8_t *key, const Tile *tile, size_t length, int streaming) {
    uint64_t marks[TILE_BYTES / 64 + 8];
    const size_t head = smaller(length, (0 - (uintptr_t)stack) % 64), lines = (length - head) / 64;
    const uint8_t *literals = tile->literals;
    unfold_marks(marks, tile, length);
    marks[8 * block_mask_bytes(length)] = 0;
    emit_part(stack, patched(key, &literals, _bzhi_u64(marks[0], (unsigned)head)), head, streaming);
    for (size_t b = 0; head && b <= lines; b += 8) {
        __m512i own = _mm512_loadu_si512(marks + b), next = _mm512_loadu_si512(marks + b + 8);
        next = _mm512_alignr_epi64(next, own, 1);
        _mm512_storeu_si512(marks + b, _mm512_shrdv_epi64(own, next, _mm512_set1_epi64((long long)head)));
    }
    stack += head;
    key += head;
    size_t b = 0;
    for (; streaming && b < lines; b++)
        _mm512_stream_si512((void *)(stack + 64 * b), patched(key + 64 * b, &literals, marks[b]));
    for (; b < lines; b++) _mm512_store_si512(stack + 64 * b, patched(key + 64 * b, &literals, marks[b]));
    emit_part(stack + 64 * b, patched(key + 64 * b, &literals, marks[b]), (length - head) % 64, streaming);
}

TARGET static void emit(uint8_t *stack, uint8_t *second_stack, uint8_t *key, const Tile *tile, size_t length,
                        int streaming, OutputPrefetch *ahead) {
    (void)ahead;
    emit_one(stack, key, tile, length, streaming);
    if (second_stack) emit_one(second_stack, key, tile, length, streaming);
}

TARGET static size_t count_differing(const uint8_t *a, const uint8_t *b, size_t length, size_t enough) {
    size_t count = 0;
    for (size_t at = 0; at + 64 <= length && count < enough; at += 64)
        count += count_bits(_mm512_cmpneq_epi8_mask(_mm512_loadu_si512(a + at), _mm512_loadu_si512(b + at)));
    return count;
}

const Isa txb_avx512 = {
    "avx512", mark, fill_runs, patch, count_differing, equal_under_mask, deinterleave, interleave,
    advance_quads, stream, fence, emit, &txb_avx2_pixel, filter_loops,
};
#endif
