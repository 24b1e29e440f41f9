#include "codec/decoder.h"

#include <stdlib.h>

#include "codec/rle.h"

/* Note [The frame cache]
 * Frames are decoded in a few slots and copied from there to the output, which is then written once
 * and never read. The slots are found by record offset, so a key serves all the frames of a
 * transition, and a frame serves all the items of a sequence. A stack of n frames touches at most 2n
 * records, so with 2n slots the least recently used one is never in use. */
typedef struct {
    uint64_t at, used;
    size_t length;
    uint8_t *memory;
    size_t capacity;
} Slot;

typedef struct {
    const Isa *isa;
    const Field *field;
    const Batch *batch;
    Slot slots[2 * MAX_FRAMES];
    size_t slot_count;
    uint64_t clock;
    int is_streaming, status;
} Decoder;

static uint8_t *slot_frame(const Slot *slot) { return slot->memory + (64 - (uintptr_t)slot->memory % 64); }

static uint8_t *fail(Decoder *d, int status) {
    d->status = status;
    return NULL;
}

static uint8_t *claim_slot(Decoder *d, uint64_t at, size_t length) {
    Slot *slot = d->slots;
    for (size_t i = 1; i < d->slot_count; i++)
        if (d->slots[i].used < slot->used) slot = &d->slots[i];
    if (slot->capacity < length) {
        free(slot->memory);
        slot->memory = malloc(64 + length + SLACK);
        if (!slot->memory) return fail(d, TXB_NO_MEMORY);
        slot->capacity = length;
    }
    slot->at = at;
    slot->length = length;
    slot->used = ++d->clock;
    return slot_frame(slot);
}

static uint8_t *cached_frame(Decoder *d, uint64_t at, size_t length) {
    for (size_t i = 0; i < d->slot_count; i++) {
        Slot *slot = &d->slots[i];
        if (slot->at == at && slot->length == length) {
            slot->used = ++d->clock;
            return slot_frame(slot);
        }
    }
    return NULL;
}

static const uint8_t *get_frame(Decoder *d, uint64_t at, size_t length, int must_be_key) {
    const uint8_t *known = cached_frame(d, at, length), *key = NULL;
    if (known) return known;
    Record record = {0};
    if (at) {
        if (!(must_be_key ? read_key : read_record)(d->field, at, length, &record))
            return fail(d, TXB_CORRUPT);
        if (record.kind == KIND_RAW) return record.payload;
        if (record.kind > KIND_DELTA && d->batch->deferred) return fail(d, TXB_DEFERRED);
        if (record.key_at && !(key = get_frame(d, record.key_at, length, 1))) return NULL;
    }
    uint8_t *frame = claim_slot(d, at, length);
    if (!frame) return NULL;
    if (!at) {
        memset(frame, 0, length);
    } else if (record.kind == KIND_KEY || record.kind == KIND_DELTA) {
        if (key) memcpy(frame, key, length);
        txb_rle_decode(d->isa, frame, record.payload, length, key == NULL);
    } else {
        d->status = d->batch->expand(d->batch->context, frame, length, &record);
    }
    return d->status ? NULL : frame;
}

static void copy_frame(const Decoder *d, uint8_t *out, const uint8_t *frame, size_t length) {
    if (d->is_streaming) d->isa->stream(out, frame, length);
    else memcpy(out, frame, length);
}

/* `twin` is a second place for the frame, or null. A delta is decoded into a slot only if `is_kept`. */
static void write_frame(Decoder *d, uint64_t at, size_t length, uint8_t *out, uint8_t *twin, int is_kept) {
    Record record;
    if (!is_kept && at && read_record(d->field, at, length, &record) && record.key_at) {
        if (!get_frame(d, record.key_at, length, 1)) return;
        uint8_t *key = cached_frame(d, record.key_at, length); /* null if it is raw, and in a page */
        if (key) {
            txb_rle_emit(d->isa, out, twin, key, record.payload, length, d->is_streaming);
            return;
        }
    }
    const uint8_t *frame = get_frame(d, at, length, 0);
    if (frame) copy_frame(d, out, frame, length);
    if (frame && twin) copy_frame(d, twin, frame, length);
}

static void interleave_stack(Decoder *d, const Stack *stack, uint8_t *out) {
    const uint8_t *frames[MAX_FRAMES];
    for (size_t f = 0; f < stack->frames && !d->status; f++)
        frames[f] = get_frame(d, stack->at[f], stack->frame_bytes, 0);
    if (!d->status)
        d->isa->interleave(out, frames, stack->frames, stack->chunks, stack->frame_bytes / stack->chunks);
}

/* Whether `later` is `earlier` moved on by a frame. */
static int follows(const Stack *later, const Stack *earlier) {
    size_t shared = earlier->frames - 1;
    return shared && later->frames == earlier->frames && later->chunks == earlier->chunks &&
           memcmp(later->at, earlier->at + 1, shared * sizeof *later->at) == 0;
}

static void decode_item(Decoder *d, size_t item) {
    const Batch *batch = d->batch;
    Stack stacks[MAX_COLUMNS], next;
    uint8_t *outs[MAX_COLUMNS];
    for (size_t c = 0; c < batch->columns; c++) {
        if (!read_stack(d->field, batch->refs[c][item], &stacks[c])) d->status = TXB_CORRUPT;
        if (d->slot_count < 2 * stacks[c].frames) d->slot_count = 2 * stacks[c].frames;
        outs[c] = batch->outs[c] + item * d->field->item_bytes;
    }
    if (d->status) return;
    int has_twins = batch->columns == 2 && follows(&stacks[1], &stacks[0]);
    int is_in_sequence = item + 1 < batch->items && read_stack(d->field, batch->refs[0][item + 1], &next) &&
                         follows(&next, &stacks[0]);
    for (size_t c = 0; c < batch->columns && !d->status; c++) {
        const Stack *stack = &stacks[c];
        size_t length = stack->frame_bytes;
        if (stack->chunks > 1) interleave_stack(d, stack, outs[c]);
        for (size_t f = c && has_twins ? stack->frames - 1 : 0; stack->chunks == 1 && f < stack->frames; f++) {
            uint8_t *twin = has_twins && !c && f ? outs[1] + (f - 1) * length : NULL;
            if (!d->status) write_frame(d, stack->at[f], length, outs[c] + f * length, twin, is_in_sequence);
        }
    }
}

static void prefetch(const Field *field, uint64_t at, size_t size) {
    const uint8_t *bytes = locate(field, at, size);
    for (size_t i = 0; bytes && i < size; i += 64) PREFETCH(bytes + i);
}

/* Note [Prefetching]
 * A stack leads to records and those to keys, each a cache miss, and a record's size is known only
 * once its header is here. So each item is visited several times on its way, one link further. */
enum { STACKS = 4, HEADERS = 3, KEY_HEADERS = 2, KEYS = 1 };

static void prefetch_item(const Field *field, const Batch *batch, size_t item, int stage) {
    uint64_t newest = 0, last_key = 0;
    Stack stack;
    Record record;
    for (size_t c = 0; c < batch->columns && item < batch->items; c++) {
        if (stage == STACKS) prefetch(field, (uint64_t)batch->refs[c][item], STACK_HEADER);
        if (stage == STACKS || !read_stack(field, batch->refs[c][item], &stack)) continue;
        for (size_t f = 0; f < stack.frames; f++) {
            uint64_t at = stack.at[f];
            if (at <= newest) continue; /* zeros, or shared with the column before */
            newest = at;
            if (stage == HEADERS) prefetch(field, at, RECORD_HEADER);
            if (stage == HEADERS || !read_record(field, at, stack.frame_bytes, &record)) continue;
            if (stage == KEY_HEADERS) prefetch(field, at, smaller(record.size, TILE_BYTES));
            if (!record.key_at || record.key_at == last_key) continue;
            last_key = record.key_at;
            if (stage == KEY_HEADERS) prefetch(field, last_key, RECORD_HEADER);
            else if (read_record(field, last_key, stack.frame_bytes, &record))
                prefetch(field, last_key, smaller(record.size, TILE_BYTES));
        }
    }
}

int txb_decode(const Isa *isa, const Field *field, const Batch *batch) {
    Decoder d = {.isa = isa, .field = field, .batch = batch, .is_streaming = batch->streaming && isa->stream};
    for (int stage = STACKS; stage; stage--)
        for (int i = 0; i < stage; i++) prefetch_item(field, batch, (size_t)i, stage);
    for (size_t i = 0; i < batch->items && !d.status; i++) {
        prefetch_item(field, batch, i + STACKS, STACKS);
        prefetch_item(field, batch, i + HEADERS, HEADERS);
        prefetch_item(field, batch, i + KEY_HEADERS, KEY_HEADERS);
        prefetch_item(field, batch, i + KEYS, KEYS);
        decode_item(&d, i);
        if (d.status == TXB_DEFERRED) batch->deferred[i] = 1, d.status = 0;
    }
    if (d.is_streaming) isa->fence();
    for (size_t i = 0; i < d.slot_count; i++) free(d.slots[i].memory);
    return d.status;
}
