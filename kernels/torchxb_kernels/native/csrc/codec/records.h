/* Reads stacks and records out of pages. Each `read_` function returns 0 if a header is damaged. */
#ifndef TXB_RECORDS_H
#define TXB_RECORDS_H

#include "codec/kinds.h"

/* Page `n` is at table[n & mask]: its number, its address and how many bytes it holds. */
typedef struct {
    int64_t number;
    uint64_t address, filled;
} PageEntry;

/* The pages of one field, and the shape of its items. */
typedef struct {
    const PageEntry *table;
    size_t mask;
    unsigned shift;
    size_t item_bytes, dims, extents[MAX_DIMS];
} Field;

/* For a filtered stack, `frame_bytes` and `chunks` describe its stored frames, laid end to end. */
typedef struct {
    size_t frames, frame_bytes;
    size_t chunks;      /* the pieces that each frame is cut into; 1 if each frame is contiguous */
    size_t item_chunks; /* the same for the frames of the delivered item */
    size_t links;       /* one more than `frames` if it is filtered */
    uint64_t at[MAX_FRAMES + 1]; /* each frame's record, or 0 for zeros; then that of its filter's description */
} Stack;

static inline int is_filtered(const Stack *stack) { return stack->links > stack->frames; }

static inline size_t item_numbers(const Field *field) {
    size_t count = 1;
    for (size_t d = 0; d < field->dims; d++) count *= field->extents[d];
    return count;
}

/* All the records that a frame is decoded from: its own first, and then the base of each. */
typedef struct {
    int count;
    uint64_t at[MAX_CHAIN];
    Record records[MAX_CHAIN];
} Chain;

/* The address of `size` bytes at an offset, or null if no page holds them. */
static inline const uint8_t *locate(const Field *field, uint64_t at, uint64_t size) {
    uint64_t number = at >> field->shift, within = at - (number << field->shift);
    const PageEntry *page = &field->table[number & field->mask];
    if (page->number != (int64_t)number || within + size > page->filled) return NULL;
    return (const uint8_t *)(uintptr_t)page->address + within;
}

static inline int read_stack(const Field *field, int64_t ref, Stack *stack) {
    stack->frames = stack->links = stack->chunks = stack->item_chunks = 1;
    stack->frame_bytes = field->item_bytes;
    stack->at[0] = 0;
    if (ref == 0) return 1;
    const uint8_t *bytes = locate(field, (uint64_t)ref, STACK_HEADER);
    if (!bytes) return 0;
    const size_t frames = bytes[0], flags = bytes[1] & (FILTERED | NARROW), axis = bytes[1] - flags;
    const size_t links = frames + (flags != 0);
    if (frames < 1 || frames > MAX_FRAMES || flags == NARROW || axis >= field->dims || field->extents[axis] % frames ||
        !locate(field, (uint64_t)ref, STACK_HEADER + LINK_BYTES * links))
        return 0;
    stack->frames = frames;
    stack->links = links;
    stack->frame_bytes = (UNLIKELY(flags & NARROW) ? item_numbers(field) : field->item_bytes) / frames;
    for (size_t d = 0; d < axis; d++) stack->item_chunks *= field->extents[d];
    if (!flags) stack->chunks = stack->item_chunks;
    for (size_t f = 0; f < links; f++) {
        uint64_t distance = load32(bytes + STACK_HEADER + LINK_BYTES * f);
        if (distance >= (uint64_t)ref) return 0;
        stack->at[f] = distance ? (uint64_t)ref - distance : 0;
    }
    return !flags || stack->at[frames];
}

/* The length to read one of a stack's records with: a frame's, or for the filter's its own size. */
static inline size_t linked_bytes(const Field *field, const Stack *stack, size_t link) {
    if (link < stack->frames) return stack->frame_bytes;
    const uint8_t *header = locate(field, stack->at[link], RECORD_HEADER);
    return header ? load32(header + 1) : 0;
}

static inline int read_record(const Field *field, uint64_t at, size_t frame_bytes, Record *record) {
    const uint8_t *bytes = locate(field, at, RECORD_HEADER);
    if (!bytes) return 0;
    record->kind = bytes[0];
    record->size = load32(bytes + 1);
    record->payload = bytes + RECORD_HEADER;
    record->base_at = record->digest = 0;
    if (record->kind >= KIND_COUNT || record->size == 0 || record->size > frame_bytes ||
        !locate(field, at, RECORD_HEADER + (uint64_t)record->size))
        return 0;
    if (record->kind == KIND_RAW) return record->size == frame_bytes;
    if (txb_kinds[record->kind].is_root) {
        if (record->size <= DIGEST_BYTES) return 0;
        record->digest = load64(record->payload);
        record->payload += DIGEST_BYTES;
        record->size -= DIGEST_BYTES;
    }
    if (!txb_kinds[record->kind].bases) return 1;
    uint64_t distance = load32(record->payload);
    if (record->size <= LINK_BYTES || distance == 0 || distance >= at) return 0;
    record->base_at = at - distance;
    record->payload += LINK_BYTES;
    record->size -= LINK_BYTES;
    return 1;
}

static inline int read_filter(const Field *field, const Stack *stack, Filter *filter) {
    const size_t numbers = item_numbers(field), count = numbers / stack->frames;
    const size_t itemsize = numbers ? field->item_bytes / numbers : 0;
    Record record;
    return read_record(field, stack->at[stack->frames], linked_bytes(field, stack, stack->frames), &record) &&
           record.kind == KIND_RAW && parse_filter(record.payload, record.size, itemsize, count, filter) &&
           stack->frame_bytes == (is_narrow(filter) ? count : count * itemsize);
}

static inline int may_be_base(const Record *base, const Record *record) {
    const KindInfo *info = &txb_kinds[record->kind];
    return info->bases & KIND_BIT(base->kind) &&
           (!info->shared_header || memcmp(record->payload, base->payload, info->shared_header) == 0);
}

/* Reads the base of `record`. `depth` counts the links from the frame's own record to that base. */
static inline int read_base(const Field *field, const Record *record, int depth, size_t frame_bytes, Record *base) {
    return depth < MAX_CHAIN && read_record(field, record->base_at, frame_bytes, base) && may_be_base(base, record);
}

/* Whether two roots with one digest, for frames of one length, can be read in each other's place. */
static inline int is_same_root(const Record *a, const Record *b) {
    return a->kind == b->kind && a->size == b->size && memcmp(a->payload, b->payload, smaller(a->size, 8)) == 0;
}

static inline int read_chain(const Field *field, uint64_t at, size_t frame_bytes, Chain *chain) {
    Record *record = chain->records;
    chain->at[0] = at;
    if (!read_record(field, at, frame_bytes, record)) return 0;
    for (chain->count = 1; record->base_at; record++) {
        if (!read_base(field, record, chain->count, frame_bytes, record + 1)) return 0;
        chain->at[chain->count++] = record->base_at;
    }
    return 1;
}

#endif
