/* Checks all that a reference leads to, so that the decoder may trust it. */
#include <stdlib.h>

#include "codec/decoder.h"

/* Records that have passed, by a hash of their offset: neighbouring items share most of theirs. */
typedef struct {
    uint64_t at;
    size_t length;
} Passed;

enum { PASSED_BITS = 12 };

typedef struct {
    const Field *field;
    uint64_t span;
    Workspace workspace;
    Passed passed[1 << PASSED_BITS];
} Checker;

static int check_record(Checker *c, uint64_t at, const Record *record, size_t length) {
    Passed *entry = &c->passed[at * 0x9e3779b97f4a7c15 >> (64 - PASSED_BITS)];
    if (entry->at == at && entry->length == length) return 0;
    *entry = (Passed){at, length};
    if (txb_kinds[record->kind].is_root && record->digest != txb_digest(record->payload, record->size))
        return TXB_CORRUPT;
    return txb_kinds[record->kind].check(&c->workspace, record, length);
}

static int check_stack(Checker *c, int64_t ref) {
    Stack stack;
    Chain chain;
    Filter filter;
    if (!read_stack(c->field, ref, &stack)) return TXB_CORRUPT;
    if (is_filtered(&stack) && (!read_filter(c->field, &stack, &filter) || (uint64_t)ref - stack.at[stack.frames] > c->span))
        return TXB_CORRUPT;
    int status = 0;
    for (size_t f = 0; f < stack.frames && !status; f++) {
        if (!stack.at[f]) continue;
        if (!read_chain(c->field, stack.at[f], stack.frame_bytes, &chain) ||
            (uint64_t)ref - chain.at[chain.count - 1] > c->span)
            return TXB_CORRUPT;
        for (int i = 0; i < chain.count && !status; i++)
            status = check_record(c, chain.at[i], &chain.records[i], stack.frame_bytes);
    }
    return status;
}

ptrdiff_t txb_check(const Field *field, const int64_t *refs, size_t count, uint64_t span, Expand expand,
                    void *context) {
    Checker *c = calloc(1, sizeof *c);
    if (!c) return TXB_NO_MEMORY;
    c->field = field;
    c->span = span;
    c->workspace = (Workspace){.isa = &txb_scalar, .expand = expand, .context = context};
    size_t valid = 0;
    int status = 0;
    while (valid < count && !(status = check_stack(c, refs[valid]))) valid++;
    txb_close_workspace(&c->workspace);
    free(c);
    return status == TXB_NO_MEMORY ? status : (ptrdiff_t)valid;
}
