/* Checks all that a reference leads to, so that the decoder may trust it. */
#include <stdlib.h>

#include "codec/decoder.h"
#include "codec/rle.h"

/* Records that have passed, by a hash of their offset: neighbouring items share most of theirs. */
typedef struct {
    uint64_t at;
    size_t length;
} Passed;

enum { PASSED_BITS = 12 };

typedef struct {
    const Field *field;
    uint64_t span;
    Expand expand;
    void *context;
    Passed passed[1 << PASSED_BITS];
} Checker;

/* Reads the rest of an LZ4 length whose first four bits are in `count`. */
static int read_lz4_length(const uint8_t **at, const uint8_t *end, uint64_t *count) {
    for (int more = *count == 15; more; (*at)++) {
        if (*at == end) return 0;
        *count += **at;
        more = **at == 255;
    }
    return 1;
}

/* Walks an LZ4 block by its specification, which is stricter than liblz4: that lets a distance of
 * zero pass, and a device's decoder may not. */
static int lz4_is_sound(const uint8_t *at, size_t size, uint64_t length) {
    const uint8_t *end = at + size;
    uint64_t made = 0;
    while (at < end) {
        uint64_t literals = *at >> 4, match = *at & 15;
        at++;
        if (!read_lz4_length(&at, end, &literals) || literals > (uint64_t)(end - at)) return 0;
        at += literals;
        made += literals;
        if (at == end) return made == length;
        if (end - at < 2 || made + 12 > length) return 0;
        uint64_t distance = load16(at);
        at += 2;
        if (distance - 1 >= made || !read_lz4_length(&at, end, &match)) return 0;
        made += match + 4;
        if (made + 5 > length) return 0;
    }
    return 0;
}

static int record_is_sound(Checker *c, uint64_t at, const Record *record, size_t length) {
    if (record->kind == KIND_RAW) return 1;
    Passed *entry = &c->passed[at * 0x9e3779b97f4a7c15 >> (64 - PASSED_BITS)];
    if (entry->at == at && entry->length == length) return 1;
    entry->at = at;
    entry->length = length;
    if (record->kind == KIND_KEY || record->kind == KIND_DELTA)
        return txb_rle_is_sound(record->payload, record->size, length, record->kind == KIND_KEY);
    if (record->kind == KIND_LZ4) return lz4_is_sound(record->payload, record->size, length);
    return c->expand(c->context, NULL, length, record) == 0;
}

static int stack_is_sound(Checker *c, int64_t ref) {
    Stack stack;
    if (!read_stack(c->field, ref, &stack)) return 0;
    size_t length = stack.frame_bytes;
    for (size_t f = 0; f < stack.frames; f++) {
        uint64_t at = stack.at[f];
        Record record, key;
        if (!at) continue;
        if (!read_record(c->field, at, length, &record) || !record_is_sound(c, at, &record, length)) return 0;
        if (record.key_at) {
            at = record.key_at;
            if (!read_key(c->field, at, length, &key) || !record_is_sound(c, at, &key, length)) return 0;
        }
        if ((uint64_t)ref - at > c->span) return 0;
    }
    return 1;
}

ptrdiff_t txb_check(const Field *field, const int64_t *refs, size_t count, uint64_t span, Expand expand,
                    void *context) {
    Checker *c = calloc(1, sizeof *c);
    if (!c) return TXB_NO_MEMORY;
    c->field = field;
    c->span = span;
    c->expand = expand;
    c->context = context;
    size_t i = 0;
    while (i < count && stack_is_sound(c, refs[i])) i++;
    free(c);
    return (ptrdiff_t)i;
}
