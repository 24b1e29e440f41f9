#include "codec/frame-cache.h"

#include <stdlib.h>

static uint8_t *slot_frame(const Slot *slot) { return slot->memory + (64 - (uintptr_t)slot->memory % 64); }

static uint8_t *fail(FrameCache *cache, int status) {
    cache->status = status;
    return NULL;
}

/* Returns the least recently used slot, emptied, or a new one if the current stack uses them all. */
static Slot *claim_slot(FrameCache *cache, size_t length) {
    Slot *slot = cache->slots;
    for (size_t i = 1; i < cache->slot_count; i++)
        if (cache->slots[i].last_used < slot->last_used) slot = &cache->slots[i];
    if (slot->last_used > cache->stack_start && cache->slot_count < MAX_CHAIN * MAX_FRAMES)
        slot = &cache->slots[cache->slot_count++];
    slot->length = 0;
    if (slot->capacity < length) {
        free(slot->memory);
        slot->memory = malloc(64 + length + SLACK);
        slot->capacity = slot->memory ? length : 0;
    }
    return slot->memory ? slot : NULL;
}

uint8_t *txb_cached_frame(FrameCache *cache, uint64_t at, size_t length) {
    for (size_t i = 0; i < cache->slot_count; i++) {
        Slot *slot = &cache->slots[i];
        if (slot->at == at && slot->length == length) {
            slot->last_used = ++cache->clock;
            return slot_frame(slot);
        }
    }
    return NULL;
}

/* `child` is the record that links to `at`, or null. `depth` links were followed to get here. */
static const uint8_t *get_frame(FrameCache *cache, uint64_t at, size_t length, const Record *child, int depth) {
    const uint8_t *known = txb_cached_frame(cache, at, length), *base = NULL;
    if (known) return known;
    Record record = {0};
    if (at) {
        if (!(child ? read_base(cache->field, child, depth, length, &record)
                    : read_record(cache->field, at, length, &record)))
            return fail(cache, TXB_CORRUPT);
        if (record.kind == KIND_RAW) return record.payload;
        if (record.base_at && !(base = get_frame(cache, record.base_at, length, &record, depth + 1))) return NULL;
    }
    Slot *slot = claim_slot(cache, length);
    if (!slot) return fail(cache, TXB_NO_MEMORY);
    uint8_t *frame = slot_frame(slot);
    if (!at) memset(frame, 0, length);
    int status = at ? txb_kinds[record.kind].decode(&cache->workspace, frame, base, &record, length) : 0;
    if (status) return fail(cache, status);
    slot->at = at;
    slot->length = length;
    slot->last_used = ++cache->clock;
    return frame;
}

const uint8_t *txb_frame(FrameCache *cache, uint64_t at, size_t length) {
    return get_frame(cache, at, length, NULL, 0);
}

const uint8_t *txb_base_frame(FrameCache *cache, const Record *record, size_t length) {
    return get_frame(cache, record->base_at, length, record, 1);
}

void txb_free_frames(FrameCache *cache) {
    for (size_t i = 0; i < cache->slot_count; i++) free(cache->slots[i].memory);
    txb_close_workspace(&cache->workspace);
}
