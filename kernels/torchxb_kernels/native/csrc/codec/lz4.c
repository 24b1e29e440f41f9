#include "codec/lz4.h"

/* Reads the rest of a length whose first four bits are in `count`. */
static int read_length(const uint8_t **at, const uint8_t *end, uint64_t *count) {
    for (int more = *count == 15; more; (*at)++) {
        if (*at == end) return 0;
        *count += **at;
        more = **at == 255;
    }
    return 1;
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
        made += match + 4;
        if (made + 5 > length) break;
    }
    return TXB_CORRUPT;
}
