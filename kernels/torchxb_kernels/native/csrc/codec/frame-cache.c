#include "codec/frame-cache.h"

#include <stdlib.h>

enum { ROOT_SLOTS = 8, ROOT_SLOT_BYTES = 1 << 17 }; /* More would push the frames out of the cache. */

static uint8_t *slot_frame(const Slot *slot) { return slot->memory + (64 - (uintptr_t)slot->memory % 64); }

static uint8_t *fail(FrameCache *cache, int status) {
    cache->status = status;
    return NULL;
}

/* Returns the least recently used slot, emptied, or a new one if the current stack uses them all. */
static Slot *claim_slot(FrameCache *cache, Pool *pool, size_t length) {
    Slot *slot = pool->slots;
    for (size_t i = 1; i < pool->count; i++)
        if (pool->slots[i].last_used < slot->last_used) slot = &pool->slots[i];
    int has_room = pool == &cache->roots && pool->count < ROOT_SLOTS && pool->count * length < ROOT_SLOT_BYTES;
    if (has_room || (slot->last_used > cache->stack_start && pool->count < MAX_CHAIN * MAX_FRAMES))
        slot = &pool->slots[pool->count++];
    slot->length = 0;
    if (slot->capacity < length) {
        free(slot->memory);
        slot->memory = malloc(64 + length + SLACK);
        slot->capacity = slot->memory ? length : 0;
    }
    return slot->memory ? slot : NULL;
}

static uint8_t *use_slot(FrameCache *cache, Slot *slot, uint64_t at) {
    slot->at = at;
    slot->last_used = ++cache->clock;
    return slot_frame(slot);
}

static Slot *find_offset(Pool *pool, uint64_t at, size_t length) {
    for (Slot *slot = pool->slots; slot < pool->slots + pool->count; slot++)
        if (slot->at == at && slot->length == length) return slot;
    return NULL;
}

/* An rle root and a pixel root could have the same payload, and so the same digest. */
static uint64_t root_identity(const Record *record) { return record->digest + (uint64_t)record->kind; }

static Slot *find_root(FrameCache *cache, const Record *record, size_t length) {
    Pool *pool = &cache->roots;
    for (Slot *slot = pool->slots; record->digest && slot < pool->slots + pool->count; slot++)
        if (slot->digest == root_identity(record) && slot->length == length) return slot;
    return NULL;
}

int txb_has_root(FrameCache *cache, const Record *record, size_t length) {
    return find_root(cache, record, length) != NULL;
}

uint8_t *txb_cached_frame(FrameCache *cache, uint64_t at, size_t length) {
    Slot *slot = find_offset(&cache->frames, at, length);
    if (!slot) slot = find_offset(&cache->roots, at, length);
    return slot ? use_slot(cache, slot, at) : NULL;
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
        Slot *copy = find_root(cache, &record, length);
        if (copy) return use_slot(cache, copy, at);
        if (record.base_at && !(base = get_frame(cache, record.base_at, length, &record, depth + 1))) return NULL;
    }
    Slot *slot = claim_slot(cache, record.digest ? &cache->roots : &cache->frames, length);
    if (!slot) return fail(cache, TXB_NO_MEMORY);
    uint8_t *frame = slot_frame(slot);
    if (!at) memset(frame, 0, length);
    int status = at ? txb_kinds[record.kind].decode(&cache->workspace, frame, base, &record, length) : 0;
    if (status) return fail(cache, status);
    slot->length = length;
    slot->digest = root_identity(&record);
    return use_slot(cache, slot, at);
}

const uint8_t *txb_frame(FrameCache *cache, uint64_t at, size_t length) {
    return get_frame(cache, at, length, NULL, 0);
}

const uint8_t *txb_base_frame(FrameCache *cache, const Record *record, size_t length) {
    return get_frame(cache, record->base_at, length, record, 1);
}

void txb_free_frames(FrameCache *cache) {
    for (size_t i = 0; i < cache->frames.count; i++) free(cache->frames.slots[i].memory);
    for (size_t i = 0; i < cache->roots.count; i++) free(cache->roots.slots[i].memory);
    txb_close_workspace(&cache->workspace);
}
