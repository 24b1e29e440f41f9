/* Decodes single frames, each after the chain of bases that it links to, and keeps the latest.
 *
 * Note [The frame cache]
 * A slot names a decoded frame by its record's offset, so a key is decoded once for all the frames of
 * a transition, and a frame once for all the items of a sequence. The frame lies in the slot's own
 * memory or in the output. Slots are reused as early as they may be, which keeps them in the
 * processor's cache. The exception is a root that a second item needs: it is found by its digest, and
 * stays for the rest of the batch. */
#ifndef TXB_FRAME_CACHE_H
#define TXB_FRAME_CACHE_H

#include "codec/records.h"

typedef struct {
    uint64_t at, digest;
    size_t item;   /* the last that used it; it stays for good if that is SIZE_MAX */
    size_t length; /* 0 if the slot is empty */
    int kind, is_in_output;
    uint8_t *frame, *memory;
    size_t capacity;
} Slot;

/* Set `field` and `workspace`, and leave the rest zero. */
typedef struct {
    const Field *field;
    Workspace workspace;
    int status; /* 0, or the negative error for which a function returned null */
    Slot *slots;
    size_t slot_count, lasting_roots;
    size_t item, oldest_kept;
} FrameCache;

/* Call this before each item. The frames that it uses stay in their slots until the next call, and so
 * do the last item's if it `keeps_last`. */
static inline void begin_item(FrameCache *cache, int keeps_last) {
    cache->oldest_kept = ++cache->item - (keeps_last != 0);
    cache->status = 0;
}

/* The frame of the record at an offset, or zeros for offset 0. SLACK readable bytes follow it. If it
 * has to be decoded and `out` is not null, it is decoded there. The SLACK bytes after `out` may then be
 * overwritten, and `out` must not change while the cache lives. */
const uint8_t *txb_frame(FrameCache *cache, uint64_t at, size_t length, uint8_t *out);

/* The same for the base of a record that has one. */
const uint8_t *txb_base_frame(FrameCache *cache, const Record *record, size_t length);

/* The frame if it is in a slot's own memory, where it and its slack may be changed and restored; or else
 * null. A raw frame never is: it is read from its page. */
uint8_t *txb_own_frame(FrameCache *cache, uint64_t at, size_t length);

/* The slot with any copy of this record, if that is a root; or else null. */
Slot *txb_find_root(FrameCache *cache, const Record *record, size_t length);

void txb_free_frames(FrameCache *cache);

#endif
