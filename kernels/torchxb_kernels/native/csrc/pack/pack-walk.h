/* What gathering and planning share: fetching records ahead, and meeting each of them once. */
#ifndef TXB_PACK_WALK_H
#define TXB_PACK_WALK_H

#include <stdlib.h>

#include "pack/pack.h"

static inline int is_among(int kind, unsigned kinds) { return kind == KIND_RAW || kinds >> kind & 1; }

/* Moves the cursor on, and returns the bytes that it passed: null unless they and `slack` fit. */
static inline uint8_t *claim(Page *page, size_t size, size_t slack) {
    page->cursor += size;
    return page->cursor + slack <= page->size ? page->bytes + (page->cursor - size) : NULL;
}

/* A hash table from a record's offset to where it went. Neither is ever 0. */
typedef struct {
    uint64_t from, to;
} Move;

typedef struct {
    Move *slots;
    size_t mask, count;
} Moves;

static inline Move *slot_of(const Moves *moves, uint64_t from) {
    size_t i = (size_t)(from * 0x9e3779b97f4a7c15 >> 32);
    while (moves->slots[i &= moves->mask].from && moves->slots[i].from != from) i++;
    return &moves->slots[i];
}

static inline uint64_t moved_to(const Moves *moves, uint64_t from) {
    return moves->slots ? slot_of(moves, from)->to : 0;
}

/* Returns 0 if memory ran out. */
static inline int note_move(Moves *moves, uint64_t from, uint64_t to) {
    if (2 * moves->count >= moves->mask) {
        size_t size = moves->slots ? 4 * (moves->mask + 1) : 4096;
        Moves grown = {calloc(size, sizeof(Move)), size - 1, moves->count};
        if (!grown.slots) return 0;
        for (size_t i = 0; moves->slots && i <= moves->mask; i++)
            if (moves->slots[i].from) *slot_of(&grown, moves->slots[i].from) = moves->slots[i];
        free(moves->slots);
        *moves = grown;
    }
    *slot_of(moves, from) = (Move){from, to};
    moves->count++;
    return 1;
}

ALWAYS_INLINE void fetch(const Field *field, uint64_t at, size_t size) {
    const uint8_t *bytes = locate(field, at, size);
    for (size_t i = 0; bytes && i < size; i += 64) PREFETCH(bytes + i);
}

/* Note [Prefetching] for the items after this one, as far as the headers of their records. */
ALWAYS_INLINE void fetch_ahead(const Picked *picked, size_t item) {
    const Field *field = picked->field;
    Stack stack;
    Record record;
    if (item + 16 < picked->items) fetch(field, (uint64_t)picked->refs[item + 16], STACK_HEADER);
    if (item + 8 < picked->items && read_stack(field, picked->refs[item + 8], &stack))
        for (size_t f = 0; f < stack.frames; f++) fetch(field, stack.at[f], RECORD_HEADER + LINK_BYTES);
    if (item + 4 < picked->items && read_stack(field, picked->refs[item + 4], &stack) &&
        read_record(field, stack.at[0], stack.frame_bytes, &record) && record.key_at)
        fetch(field, record.key_at, RECORD_HEADER);
}

#endif
