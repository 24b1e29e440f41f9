/* Decodes single frames, each after the chain of bases that it links to, and keeps the latest.
 *
 * Note [The frame cache]
 * Frames are decoded in a few slots and copied from there to the output, which is then written once
 * and never read. A slot is found by its record's offset, so a key is decoded once for all the frames
 * of a transition, and a frame once for all the items of a sequence. Roots have slots of their
 * own, which are also found by digest, so a root is decoded once for the whole batch. */
#ifndef TXB_FRAME_CACHE_H
#define TXB_FRAME_CACHE_H

#include "codec/records.h"

typedef struct {
    uint64_t at, digest, last_used;
    size_t length, capacity;
    uint8_t *memory;
} Slot;

typedef struct {
    Slot slots[MAX_CHAIN * MAX_FRAMES];
    size_t count;
} Pool;

/* Set `field` and `workspace`, and leave the rest zero. */
typedef struct {
    const Field *field;
    Workspace workspace;
    int status; /* 0, or the negative error for which a function returned null */
    Pool frames, roots;
    uint64_t clock, stack_start;
} FrameCache;

/* Call this before each stack. Its frames then stay in their slots until the next call. */
static inline void begin_stack(FrameCache *cache, const Stack *stack) {
    if (cache->frames.count < 2 * stack->frames) cache->frames.count = 2 * stack->frames;
    cache->stack_start = cache->clock;
}

/* The frame of the record at an offset, or zeros for offset 0. SLACK readable bytes follow it. */
const uint8_t *txb_frame(FrameCache *cache, uint64_t at, size_t length);

/* The same for the base of a record that has one. */
const uint8_t *txb_base_frame(FrameCache *cache, const Record *record, size_t length);

/* The frame if it is in a slot, or else null. A raw frame never is: it is read from its page. */
uint8_t *txb_cached_frame(FrameCache *cache, uint64_t at, size_t length);

/* Whether the record is a root whose frame is in a slot. */
int txb_has_root(FrameCache *cache, const Record *record, size_t length);

void txb_free_frames(FrameCache *cache);

#endif
