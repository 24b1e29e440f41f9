#include "codec/decoder.h"

#include <stdlib.h>

#include "codec/frame-cache.h"

typedef struct {
    const Isa *isa;
    const Field *field;
    const Batch *batch;
    int is_streaming;
    int is_in_sequence; /* whether the next item shares frames with this one */
    int has_slack;      /* whether each output has SLACK bytes after this item, to be written later */
    FrameCache cache;
    uint8_t *scratch; /* room for an item, from the first filtered one that needs it */
} Decoder;

static void copy_frame(const Decoder *d, uint8_t *out, const uint8_t *frame, size_t length) {
    if (d->is_streaming) d->isa->stream(out, frame, length);
    else memcpy(out, frame, length);
}

/* Whether the frame at `later` is a delta against the one at `at`. */
static int is_base_of(const Field *field, uint64_t at, uint64_t later, size_t length) {
    Record record;
    return later > at && read_record(field, later, length, &record) && record.base_at == at;
}

/* Writes a frame to `out`, and to `second_out` unless that is null. `later` is the next frame's record.
 * A frame that is not needed again skips the cache, if its kind can be emitted. Any other is decoded in
 * the output, unless that is streamed and so must not be read. */
static void write_frame(Decoder *d, uint64_t at, uint64_t later, size_t length, uint8_t *out, uint8_t *second_out) {
    Record record;
    const int kind = at && read_record(d->field, at, length, &record) ? record.kind : KIND_COUNT;
    const int can_emit = kind != KIND_COUNT && txb_kinds[kind].emit;
    if (can_emit && !d->is_in_sequence && !is_base_of(d->field, at, later, length)) {
        if (!txb_base_frame(&d->cache, &record, length)) return;
        uint8_t *base = txb_own_frame(&d->cache, record.base_at, length);
        if (base) {
            txb_kinds[record.kind].emit(&d->cache.workspace, out, second_out, base, &record, length, d->is_streaming);
            return;
        }
    }
    uint8_t *place = d->has_slack && !d->is_streaming && !can_emit ? out : NULL;
    const uint8_t *frame = kind == KIND_RAW ? record.payload : txb_frame(&d->cache, at, length, place);
    if (frame && frame != out) copy_frame(d, out, frame, length);
    if (frame && second_out) copy_frame(d, second_out, frame, length);
}

static void interleave_stack(Decoder *d, const Stack *stack, uint8_t *out) {
    const uint8_t *frames[MAX_FRAMES];
    for (size_t f = 0; f < stack->frames; f++)
        if (!(frames[f] = txb_frame(&d->cache, stack->at[f], stack->frame_bytes, NULL))) return;
    d->isa->interleave(out, frames, stack->frames, stack->chunks, stack->frame_bytes / stack->chunks);
}

static uint8_t *scratch_of(Decoder *d) {
    if (!d->scratch && !(d->scratch = malloc(d->field->item_bytes))) d->cache.status = TXB_NO_MEMORY;
    return d->scratch;
}

/* Undoes a filter on `count` numbers. A streamed output must not be read, and some filters read theirs. */
static void undo_into(Decoder *d, uint8_t *out, const uint8_t *stored, size_t count, const Filter *filter) {
    const FilterLoops *loops = &d->isa->filters[filter->number];
    uint8_t *frame = d->is_streaming && !loops->can_stream ? scratch_of(d) : out;
    if (frame) loops->undo(frame, stored, count, filter, d->is_streaming && loops->can_stream);
    if (frame && frame != out) copy_frame(d, out, frame, count * filter->itemsize);
}

/* See Note [Filters]. The stored frames are decoded in the frame cache, and the filter writes the output. */
static void write_filtered(Decoder *d, const Stack *stack, uint8_t *out) {
    const uint8_t *frames[MAX_FRAMES];
    Filter filter;
    if (!read_filter(d->field, stack, &filter)) d->cache.status = TXB_CORRUPT;
    for (size_t f = 0; f < stack->frames && !d->cache.status; f++)
        frames[f] = txb_frame(&d->cache, stack->at[f], stack->frame_bytes, NULL);
    if (d->cache.status) return;
    const size_t length = d->field->item_bytes / stack->frames, count = length / filter.itemsize, chunks = stack->item_chunks;
    const FilterLoops *loops = &d->isa->filters[filter.number];
    if (chunks == 1) {
        for (size_t f = 0; f < stack->frames; f++) undo_into(d, out + f * length, frames[f], count, &filter);
    } else if (!scratch_of(d)) {
        return;
    } else if (is_narrow(&filter) && (filter.channels == 1 || (filter.span == 1 && count / chunks % filter.channels == 0))) {
        /* Each number keeps its channel when the frames take turns, so their slots do that, which are smaller. */
        d->isa->interleave(d->scratch, frames, stack->frames, chunks, count / chunks);
        loops->undo(out, d->scratch, count * stack->frames, &filter, d->is_streaming && loops->can_stream);
    } else {
        for (size_t f = 0; f < stack->frames; f++) {
            loops->undo(d->scratch + f * length, frames[f], count, &filter, 0);
            frames[f] = d->scratch + f * length;
        }
        d->isa->interleave(out, frames, stack->frames, chunks, length / chunks);
    }
}

/* Whether `later` is `earlier` without its oldest frame, and with a new one. */
static int follows(const Stack *later, const Stack *earlier) {
    size_t shared = earlier->frames - 1;
    return shared && later->frames == earlier->frames && later->chunks == earlier->chunks &&
           memcmp(later->at, earlier->at + 1, shared * sizeof *later->at) == 0;
}

/* See Note [Prefetching the output]. */
static void aim_at_next_item(Decoder *d, uint8_t *const *outs) {
    const uintptr_t first = (uintptr_t)outs[0], last = (uintptr_t)outs[d->batch->columns - 1];
    const size_t bytes = d->field->item_bytes;
    d->cache.workspace.ahead = (OutputPrefetch){first + bytes, first + 2 * bytes, last - first};
}

static int decode_item(Decoder *d, size_t item) {
    const Batch *batch = d->batch;
    Stack stacks[MAX_COLUMNS], next;
    uint8_t *outs[MAX_COLUMNS];
    for (size_t c = 0; c < batch->columns; c++) {
        if (!read_stack(d->field, batch->refs[c][item], &stacks[c])) return TXB_CORRUPT;
        outs[c] = batch->outs[c] + item * d->field->item_bytes;
    }
    if (!d->is_streaming && item + 1 < batch->items) aim_at_next_item(d, outs);
    /* The frames that an observation shares with the next one are written to both outputs at once. */
    int shares_frames = batch->columns == 2 && !is_filtered(&stacks[0]) && !is_filtered(&stacks[1]) &&
                        follows(&stacks[1], &stacks[0]);
    begin_item(&d->cache, d->is_in_sequence);
    d->is_in_sequence = item + 1 < batch->items && read_stack(d->field, batch->refs[0][item + 1], &next) &&
                        follows(&next, &stacks[0]);
    d->has_slack = (batch->items - item - 1) * d->field->item_bytes >= SLACK;
    for (size_t c = 0; c < batch->columns && !d->cache.status; c++) {
        const Stack *stack = &stacks[c], *last = &stacks[batch->columns - 1];
        size_t length = stack->frame_bytes;
        if (is_filtered(stack) || stack->chunks > 1) {
            (is_filtered(stack) ? write_filtered : interleave_stack)(d, stack, outs[c]);
            continue;
        }
        for (size_t f = c && shares_frames ? stack->frames - 1 : 0; f < stack->frames && !d->cache.status; f++) {
            uint8_t *second_out = shares_frames && !c && f ? outs[1] + (f - 1) * length : NULL;
            uint64_t later = f + 1 < stack->frames ? stack->at[f + 1] : last->at[last->frames - 1];
            write_frame(d, stack->at[f], later, length, outs[c] + f * length, second_out);
        }
    }
    return d->cache.status;
}

static void prefetch(const Field *field, uint64_t at, size_t size) {
    const uint8_t *bytes = locate(field, at, size);
    for (size_t i = 0; bytes && i < size; i += 64) PREFETCH(bytes + i);
}

/* Note [Prefetching]
 * A stack leads to records and those to their bases, each a cache miss, and a record's size is known
 * only once its header has arrived. So a group of items is walked breadth first before it is decoded.
 * Each pass asks for all that the next one reads, and the misses of the whole group overlap. */
enum { GROUP_ITEMS = 8, GROUP_RECORDS = 256 }; /* From 4 to 16 items, the times are within 5%. */
enum { PREFETCHED_BYTES = 512 }; /* of a payload; the processor fetches the rest as it is read */

/* A small item, such as a vector, is copied before the processor would start to fetch ahead. So all of
 * it is asked for, in groups short enough not to stall on the number of misses in flight. */
enum { SMALL_ITEM_BYTES = 4096, SMALL_GROUP_ITEMS = 2 };

static int has_small_items(const Decoder *d) { return d->field->item_bytes <= SMALL_ITEM_BYTES; }

static size_t group_items(const Decoder *d) { return has_small_items(d) ? SMALL_GROUP_ITEMS : GROUP_ITEMS; }

typedef struct {
    uint64_t at;
    size_t length;
} Wanted;

static void prefetch_stacks(const Decoder *d, size_t first) {
    const Batch *batch = d->batch;
    for (size_t i = first; i < smaller(first + group_items(d), batch->items); i++)
        for (size_t c = 0; c < batch->columns; c++) prefetch(d->field, (uint64_t)batch->refs[c][i], STACK_HEADER);
}

/* Lists the records that the group's stacks link to, and asks for their headers. */
static size_t list_records(const Decoder *d, size_t first, Wanted *wanted) {
    const Batch *batch = d->batch;
    size_t count = 0;
    Stack stack;
    for (size_t i = first; i < smaller(first + group_items(d), batch->items); i++) {
        uint64_t newest = 0;
        for (size_t c = 0; c < batch->columns && read_stack(d->field, batch->refs[c][i], &stack); c++) {
            for (size_t f = 0; f < stack.frames && count < GROUP_RECORDS; f++) {
                if (stack.at[f] <= newest) continue; /* The frame is zeros, or the column before has it too. */
                wanted[count++] = (Wanted){newest = stack.at[f], stack.frame_bytes};
                prefetch(d->field, newest, RECORD_HEADER);
            }
            if (is_filtered(&stack)) prefetch(d->field, stack.at[stack.frames], RECORD_HEADER + FILTER_HEADER);
        }
    }
    return count;
}

/* Asks for the listed records' payloads and the headers of their bases, and lists those in their place. */
static size_t list_bases(Decoder *d, Wanted *wanted, size_t count) {
    const size_t most_bytes = has_small_items(d) ? SMALL_ITEM_BYTES : PREFETCHED_BYTES;
    size_t bases = 0;
    Record record;
    for (size_t i = 0; i < count; i++) {
        const size_t length = wanted[i].length;
        if (!read_record(d->field, wanted[i].at, length, &record) || txb_find_root(&d->cache, &record, length)) continue;
        for (size_t at = 0; at < smaller(record.size + 63, most_bytes); at += 64) PREFETCH(record.payload + at);
        if (!record.base_at || (bases && record.base_at == wanted[bases - 1].at)) continue;
        wanted[bases++] = (Wanted){record.base_at, length};
        prefetch(d->field, record.base_at, RECORD_HEADER);
    }
    return bases;
}

static void prefetch_group(Decoder *d, size_t first) {
    Wanted wanted[GROUP_RECORDS];
    size_t count = list_records(d, first, wanted);
    prefetch_stacks(d, first + group_items(d));
    for (int depth = 0; depth < MAX_CHAIN; depth++) count = list_bases(d, wanted, count);
}

static int decode_items(Decoder *d) {
    const Batch *batch = d->batch;
    int status = 0;
    prefetch_stacks(d, 0);
    for (size_t i = 0, next_group = 0; i < batch->items && !status; i++) {
        if (i == next_group) prefetch_group(d, i), next_group += group_items(d);
        status = decode_item(d, i);
        if (status == TXB_DEFERRED && batch->deferred) batch->deferred[i] = 1, status = 0;
    }
    return status;
}

int txb_decode_parts(const Isa *isa, const Field *field, const Batch *batch,
                     int (*next_part)(void *parts, size_t *start, size_t *stop), void *parts) {
    Batch part = *batch;
    Decoder d = {
        .isa = isa, .field = field, .batch = &part, .is_streaming = batch->streaming && isa->stream,
        .cache = {.field = field, .workspace = {.isa = isa, .context = batch->context}},
    };
    if (!batch->deferred) d.cache.workspace.expand = batch->expand;
    int status = 0;
    if (!next_part) status = decode_items(&d);
    for (size_t start, stop; next_part && !status && next_part(parts, &start, &stop);) {
        part = part_of(batch, field, start, stop);
        status = decode_items(&d);
    }
    if (d.is_streaming) isa->fence();
    txb_free_frames(&d.cache);
    free(d.scratch);
    return status;
}
