/* Finds the instruction sets that this processor and its operating system support. */
#include "simd/isa.h"

MaskTables txb_masks;
FieldTable txb_fields[0x88 + 1];

static void build_mask_tables(void) {
    for (unsigned mask = 0; mask < 256; mask++) {
        uint8_t rank = 0;
        for (uint8_t lane = 0; lane < 8; lane++) {
            int marked = mask >> lane & 1;
            txb_masks.spread[mask][lane] = marked ? rank : 0x80;
            if (marked) txb_masks.lanes[mask][rank] = txb_masks.pack[mask][rank] = lane;
            rank += (uint8_t)marked;
            txb_masks.runs[mask][lane] = rank;
        }
        txb_masks.count[mask] = rank;
        memcpy(txb_masks.spread_and_count[mask], txb_masks.spread[mask], 8);
        memset(txb_masks.spread_and_count[mask] + 8, rank, 8);
    }
}

static void build_field_table(unsigned low, unsigned high) {
    FieldTable *table = &txb_fields[high << 4 | low];
    for (unsigned lane = 0, bit = 0; lane < 16; lane++) {
        unsigned width = lane < 8 ? low : high;
        table->windows[2 * lane] = (uint8_t)(bit / 8);
        table->windows[2 * lane + 1] = (uint8_t)(bit / 8 + 1);
        table->raise[lane] = (uint16_t)(1u << (16 - width - bit % 8));
        table->lower[lane] = (uint16_t)(1u << width);
        bit += width;
    }
    table->bytes = low + high;
}

#ifdef TXB_X86
#include <immintrin.h>
#ifndef _MSC_VER
#include <cpuid.h>
#endif

typedef struct {
    unsigned eax, ebx, ecx, edx;
} Registers;

static Registers cpu_leaf(unsigned leaf) {
    Registers r;
#ifdef _MSC_VER
    __cpuidex((int *)&r, (int)leaf, 0);
#else
    __cpuid_count(leaf, 0, r.eax, r.ebx, r.ecx, r.edx);
#endif
    return r;
}

static int has_all(uint64_t bits, uint64_t wanted) { return (bits & wanted) == wanted; }

USES("xsave") static size_t detect_vector_isas(const Isa **found) {
    const unsigned popcnt = 1u << 23, osxsave = 1u << 27, avx = 1u << 28;
    const unsigned bmi = 1u << 3, avx2 = 1u << 5, bmi2 = 1u << 8;
    const unsigned avx512f = 1u << 16, avx512bw = 1u << 30, avx512vl = 1u << 31;
    const unsigned vbmi = 1u << 1, vbmi2 = 1u << 6, bitalg = 1u << 12;
    const unsigned saves_ymm = 0x06, saves_zmm = 0xe6;
    if (cpu_leaf(0).eax < 7 || !has_all(cpu_leaf(1).ecx, popcnt | osxsave | avx)) return 0;
    Registers features = cpu_leaf(7);
    uint64_t saved = _xgetbv(0);
    if (!has_all(saved, saves_ymm) || !has_all(features.ebx, bmi | avx2 | bmi2)) return 0;
    size_t count = 0;
    if (has_all(saved, saves_zmm) && has_all(features.ebx, avx512f | avx512bw | avx512vl) &&
        has_all(features.ecx, vbmi | vbmi2 | bitalg))
        found[count++] = &txb_avx512;
    found[count++] = &txb_avx2;
    return count;
}
#elif defined(TXB_ARM)
static size_t detect_vector_isas(const Isa **found) {
    found[0] = &txb_neon; /* part of every 64-bit Arm processor */
    return 1;
}
#else
static size_t detect_vector_isas(const Isa **found) {
    (void)found;
    return 0;
}
#endif

size_t txb_detect_isas(const Isa *found[MAX_ISAS]) {
    build_mask_tables();
    for (unsigned widths = 0; widths < 9 * 9; widths++) build_field_table(widths % 9, widths / 9);
    size_t count = detect_vector_isas(found);
    found[count] = &txb_scalar;
    return count + 1;
}
