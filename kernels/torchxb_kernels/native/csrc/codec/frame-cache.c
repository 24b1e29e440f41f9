#include "codec/frame-cache.h"

#include <stdlib.h>

enum { MAX_LASTING_ROOTS = 8, SLOTS_A_STEP = 16 };

static uint8_t *fail(FrameCache *cache, int status) {
    cache->status = status;
    return NULL;
}

/* Returns the first slot that may be reused, or else a new one; null if memory runs out. */
static Slot *claim_slot(FrameCache *cache) {
    for (size_t i = 0; i < cache->slot_count; i++)
        if (cache->slots[i].item < cache->oldest_kept) return &cache->slots[i];
    if (cache->slot_count % SLOTS_A_STEP == 0) {
        Slot *grown = realloc(cache->slots, (cache->slot_count + SLOTS_A_STEP) * sizeof *grown);
        if (!grown) return NULL;
        cache->slots = grown;
    }
    cache->slots[cache->slot_count] = (Slot){0};
    return &cache->slots[cache->slot_count++];
}

/* The slot's own room for a frame, on a cache line. */
static uint8_t *own_room(Slot *slot, size_t length) {
    if (slot->capacity < length) {
        free(slot->memory);
        slot->memory = malloc(64 + length + SLACK);
        slot->capacity = slot->memory ? length : 0;
    }
    return slot->memory ? slot->memory + (64 - (uintptr_t)slot->memory % 64) : NULL;
}

static uint8_t *use_slot(FrameCache *cache, Slot *slot, uint64_t at) {
    slot->at = at;
    if (slot->item >= cache->item) return slot->frame;
    int lasts = slot->digest && cache->lasting_roots < MAX_LASTING_ROOTS;
    cache->lasting_roots += (size_t)lasts;
    slot->item = lasts ? SIZE_MAX : cache->item;
    return slot->frame;
}

static Slot *find_slot(FrameCache *cache, uint64_t at, size_t length) {
    for (size_t i = 0; i < cache->slot_count; i++)
        if (cache->slots[i].at == at && cache->slots[i].length == length) return &cache->slots[i];
    return NULL;
}

uint8_t *txb_own_frame(FrameCache *cache, uint64_t at, size_t length) {
    Slot *slot = find_slot(cache, at, length);
    return slot && !slot->is_in_output ? slot->frame : NULL;
}

Slot *txb_find_root(FrameCache *cache, const Record *record, size_t length) {
    for (size_t i = 0; record->digest && i < cache->slot_count; i++) {
        Slot *slot = &cache->slots[i];
        if (slot->digest == record->digest && slot->kind == record->kind && slot->length == length) return slot;
    }
    return NULL;
}

/* `child` is the record that links to `at`, or null. `depth` links were followed to get here. */
static const uint8_t *get_frame(FrameCache *cache, uint64_t at, size_t length, const Record *child, int depth,
                                uint8_t *out) {
    Slot *known = find_slot(cache, at, length);
    if (known) return use_slot(cache, known, at);
    const uint8_t *base = NULL;
    Record record = {0};
    if (at) {
        if (!(child ? read_base(cache->field, child, depth, length, &record)
                    : read_record(cache->field, at, length, &record)))
            return fail(cache, TXB_CORRUPT);
        if (record.kind == KIND_RAW) return record.payload;
        Slot *copy = txb_find_root(cache, &record, length);
        if (copy) return use_slot(cache, copy, at);
        if (record.base_at && !(base = get_frame(cache, record.base_at, length, &record, depth + 1, NULL))) return NULL;
    }
    Slot *slot = claim_slot(cache);
    if (!slot) return fail(cache, TXB_NO_MEMORY);
    slot->length = 0;
    if (!(slot->frame = out ? out : own_room(slot, length))) return fail(cache, TXB_NO_MEMORY);
    if (!at) memset(slot->frame, 0, length);
    int status = at ? txb_kinds[record.kind].decode(&cache->workspace, slot->frame, base, &record, length) : 0;
    if (status) return fail(cache, status);
    slot->at = at;
    slot->digest = record.digest;
    slot->item = cache->item;
    slot->length = length;
    slot->kind = record.kind;
    slot->is_in_output = out != NULL;
    return slot->frame;
}

const uint8_t *txb_frame(FrameCache *cache, uint64_t at, size_t length, uint8_t *out) {
    return get_frame(cache, at, length, NULL, 0, out);
}

const uint8_t *txb_base_frame(FrameCache *cache, const Record *record, size_t length) {
    return get_frame(cache, record->base_at, length, record, 1, NULL);
}

void txb_free_frames(FrameCache *cache) {
    for (size_t i = 0; i < cache->slot_count; i++) free(cache->slots[i].memory);
    free(cache->slots);
    txb_close_workspace(&cache->workspace);
}
