/* Finds the copies of one filter's description, which the encoder writes again and again. */
#ifndef TXB_ALIKE_H
#define TXB_ALIKE_H

#include "pack/walk.h"

/* The offset of the first description met that has the same bytes as this filtered stack's, which is
 * what `seen` keeps. Returns a negative error if the description is damaged, or if memory runs out. */
static inline int64_t first_description(Map *seen, const Field *field, const Stack *stack) {
    const uint64_t at = stack->at[stack->frames];
    const size_t size = linked_bytes(field, stack, stack->frames);
    Record record, known;
    if (!read_record(field, at, size, &record) || record.kind != KIND_RAW) return TXB_CORRUPT;
    uint64_t *first = entry_for(seen, txb_digest(record.payload, size) | 1);
    if (!first) return TXB_NO_MEMORY;
    if (!*first || !read_record(field, *first, size, &known) || memcmp(known.payload, record.payload, size) != 0) *first = at;
    return (int64_t)*first;
}

/* See `HostKernels.first_alike` in interface.py. Returns 0 or a negative error. */
static inline int first_alike(const Field *field, const int64_t *refs, size_t count, int64_t *firsts) {
    Map seen = {0}, users = {0}; /* `users` has one more than the first position with each description */
    Stack stack;
    int64_t description = 0;
    for (size_t i = 0; i < count && description >= 0; i++) {
        firsts[i] = -1;
        if (!read_stack(field, refs[i], &stack)) description = TXB_CORRUPT;
        if (description < 0 || !is_filtered(&stack) || (description = first_description(&seen, field, &stack)) < 0) continue;
        uint64_t *user = entry_for(&users, (uint64_t)description);
        if (!user) {
            description = TXB_NO_MEMORY;
            break;
        }
        const uint8_t *header = locate(field, (uint64_t)refs[i], STACK_HEADER);
        if (!*user || memcmp(locate(field, (uint64_t)refs[*user - 1], STACK_HEADER), header, STACK_HEADER) != 0) *user = i + 1;
        firsts[i] = (int64_t)*user - 1;
    }
    free(seen.entries), free(users.entries);
    return description < 0 ? (int)description : 0;
}

#endif
