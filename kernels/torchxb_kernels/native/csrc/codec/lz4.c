/* A block is a row of sequences. Each has a token with two 4-bit counts, that many literal bytes, and a
 * match: a 16-bit distance back into the output, from where bytes are repeated. The last has no match. */
#include "codec/lz4.h"

enum { LONG_COUNT = 15, MIN_MATCH = 4 };

/* Reads the rest of a length whose first four bits are in `count`. */
ALWAYS_INLINE int read_length(const uint8_t **at, const uint8_t *end, uint64_t *count) {
    for (int more = *count == LONG_COUNT; more; (*at)++) {
        if (*at >= end) return 0;
        *count += **at;
        more = **at == 255;
    }
    return 1;
}

/* Copies forwards in pieces of `piece` bytes, and so may read and write up to 31 bytes too many. */
ALWAYS_INLINE void copy_in_pieces(uint8_t *to, const uint8_t *from, uint64_t count, size_t piece) {
    for (const uint8_t *end = to + count; to < end; to += 32, from += 32)
        for (size_t i = 0; i < 32; i += piece) memcpy(to + i, from + i, piece);
}

/* Repeats the last 1 to 7 bytes from a register, since reading bytes that were just stored would stall.
 * It may write up to 31 bytes too many. */
ALWAYS_INLINE void repeat_pattern(uint8_t *to, size_t distance, uint64_t count) {
    static const uint64_t repeaters[8] = {
        0, 0x0101010101010101, 0x0001000100010001, 0x0001000001000001,
        0x0000000100000001, 0x0000010000000001, 0x0001000000000001, 0x0100000000000001,
    };
    static const uint8_t steps[8] = {0, 8, 8, 6, 8, 5, 6, 7}; /* the whole repeats in 8 bytes */
    const uint64_t pattern = (load64(to - distance) & (((uint64_t)1 << 8 * distance) - 1)) * repeaters[distance];
    const size_t step = steps[distance];
    for (const uint8_t *end = to + count; to < end; to += 4 * step)
        for (size_t i = 0; i < 4; i++) store64(to + i * step, pattern);
}

/* Most sequences have short counts. Those are copied at a fixed size and checked only afterwards: they
 * can overrun the record by 18 bytes and the frame by 32, which is within SLACK. */
int txb_lz4_decode(Workspace *workspace, uint8_t *frame, const uint8_t *base, const Record *record, size_t length) {
    (void)workspace, (void)base;
    const uint8_t *at = record->payload, *const end = at + record->size;
    uint8_t *out = frame, *const out_end = frame + length;
    do {
        uint64_t literals = *at >> 4, match = *at & 15;
        at++;
        if (literals < LONG_COUNT) {
            memcpy(out, at, 16);
        } else {
            if (!read_length(&at, end, &literals) || literals > (uint64_t)(end - at) ||
                literals > (uint64_t)(out_end - out))
                break;
            copy_in_pieces(out, at, literals, 16);
        }
        at += literals;
        out += literals;
        if (at >= end) return at == end && out == out_end ? 0 : TXB_CORRUPT;
        const size_t distance = load16(at);
        at += 2;
        if (distance - 1 >= (size_t)(out - frame)) break;
        const uint8_t *from = out - distance;
        if (match < LONG_COUNT && distance >= 8) {
            memcpy(out, from, 8);
            memcpy(out + 8, from + 8, 8);
            memcpy(out + 16, from + 16, 2);
        } else {
            if (!read_length(&at, end, &match) || (int64_t)match + MIN_MATCH > out_end - out) break;
            if (distance >= 16) copy_in_pieces(out, from, match + MIN_MATCH, 16);
            else if (distance >= 8) copy_in_pieces(out, from, match + MIN_MATCH, 8);
            else repeat_pattern(out, distance, match + MIN_MATCH);
        }
        out += match + MIN_MATCH;
    } while (out <= out_end);
    return TXB_CORRUPT;
}

/* Follows the specification, which is stricter than liblz4: that lets a distance of zero pass, and a
 * device's decoder may not. */
int txb_lz4_check(Workspace *workspace, const Record *record, size_t length) {
    (void)workspace;
    const uint8_t *at = record->payload, *end = at + record->size;
    uint64_t made = 0;
    while (at < end) {
        uint64_t literals = *at >> 4, match = *at & 15;
        at++;
        if (!read_length(&at, end, &literals) || literals > (uint64_t)(end - at)) break;
        at += literals;
        made += literals;
        if (at == end) return made == length ? 0 : TXB_CORRUPT;
        if (end - at < 2 || made + 12 > length) break;
        uint64_t distance = load16(at);
        at += 2;
        if (distance - 1 >= made || !read_length(&at, end, &match)) break;
        made += match + MIN_MATCH;
        if (made + 5 > length) break;
    }
    return TXB_CORRUPT;
}
