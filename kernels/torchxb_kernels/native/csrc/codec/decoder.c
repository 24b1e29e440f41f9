#include "codec/decoder.h"

#include "codec/frame-cache.h"

typedef struct {
    const Isa *isa;
    const Field *field;
    const Batch *batch;
    int is_streaming;
    int is_in_sequence; /* whether the next item shares frames with this one */
    int has_slack;      /* whether each output has SLACK bytes after this item, to be written later */
    FrameCache cache;
} Decoder;

static void copy_frame(const Decoder *d, uint8_t *out, const uint8_t *frame, size_t length) {
    if (d->is_streaming) d->isa->stream(out, frame, length);
    else memcpy(out, frame, length);
}

/* Writes a frame to `out`, and to `second_out` unless that is null. A frame that is not `needed_again`
 * skips the cache, if its kind can be emitted. Any other is decoded in the output, unless that is streamed
 * and so must not be read. */
static void write_frame(Decoder *d, uint64_t at, size_t length, uint8_t *out, uint8_t *second_out,
                        int needed_again) {
    Record record;
    int can_emit = at && read_record(d->field, at, length, &record) && txb_kinds[record.kind].emit;
    if (can_emit && !needed_again) {
        if (!txb_base_frame(&d->cache, &record, length)) return;
        uint8_t *base = txb_own_frame(&d->cache, record.base_at, length);
        if (base) {
            txb_kinds[record.kind].emit(d->isa, out, second_out, base, &record, length, d->is_streaming);
            return;
        }
    }
    const uint8_t *frame = txb_frame(&d->cache, at, length, d->has_slack && !d->is_streaming && !can_emit ? out : NULL);
    if (frame && frame != out) copy_frame(d, out, frame, length);
    if (frame && second_out) copy_frame(d, second_out, frame, length);
}

/* Whether the frame at `later` is a delta against the one at `at`. */
static int is_base_of(const Field *field, uint64_t at, uint64_t later, size_t length) {
    Record record;
    return later > at && read_record(field, later, length, &record) && record.base_at == at;
}

static void interleave_stack(Decoder *d, const Stack *stack, uint8_t *out) {
    const uint8_t *frames[MAX_FRAMES];
    for (size_t f = 0; f < stack->frames; f++)
        if (!(frames[f] = txb_frame(&d->cache, stack->at[f], stack->frame_bytes, NULL))) return;
    d->isa->interleave(out, frames, stack->frames, stack->chunks, stack->frame_bytes / stack->chunks);
}

/* Whether `later` is `earlier` without its oldest frame, and with a new one. */
static int follows(const Stack *later, const Stack *earlier) {
    size_t shared = earlier->frames - 1;
    return shared && later->frames == earlier->frames && later->chunks == earlier->chunks &&
           memcmp(later->at, earlier->at + 1, shared * sizeof *later->at) == 0;
}

static int decode_item(Decoder *d, size_t item) {
    const Batch *batch = d->batch;
    Stack stacks[MAX_COLUMNS], next;
    uint8_t *outs[MAX_COLUMNS];
    for (size_t c = 0; c < batch->columns; c++) {
        if (!read_stack(d->field, batch->refs[c][item], &stacks[c])) return TXB_CORRUPT;
        outs[c] = batch->outs[c] + item * d->field->item_bytes;
    }
    /* The frames that an observation shares with the next one are written to both outputs at once. */
    int shares_frames = batch->columns == 2 && follows(&stacks[1], &stacks[0]);
    begin_item(&d->cache, d->is_in_sequence);
    d->is_in_sequence = item + 1 < batch->items && read_stack(d->field, batch->refs[0][item + 1], &next) &&
                        follows(&next, &stacks[0]);
    d->has_slack = (batch->items - item - 1) * d->field->item_bytes >= SLACK;
    for (size_t c = 0; c < batch->columns && !d->cache.status; c++) {
        const Stack *stack = &stacks[c], *last = &stacks[batch->columns - 1];
        size_t length = stack->frame_bytes;
        if (stack->chunks > 1) {
            interleave_stack(d, stack, outs[c]);
            continue;
        }
        for (size_t f = c && shares_frames ? stack->frames - 1 : 0; f < stack->frames && !d->cache.status; f++) {
            uint8_t *second_out = shares_frames && !c && f ? outs[1] + (f - 1) * length : NULL;
            uint64_t later = f + 1 < stack->frames ? stack->at[f + 1] : last->at[last->frames - 1];
            int needed_again = d->is_in_sequence || is_base_of(d->field, stack->at[f], later, length);
            write_frame(d, stack->at[f], length, outs[c] + f * length, second_out, needed_again);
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
 * only once its header has arrived. So each item is visited several times before it is decoded. Visit
 * 0 fetches its stacks and visit 1 the headers of their records. Each later visit fetches the payloads
 * whose headers the last one fetched, and the headers of their bases. */
enum { VISITS = 2 + MAX_CHAIN };
enum { PREFETCHED_BYTES = 1024 }; /* of a payload; the processor fetches the rest as it is read */

/* `seen` holds the last base met at each depth, since the frames of an item mostly share theirs. */
static void prefetch_chain(Decoder *d, uint64_t at, size_t length, int visit, uint64_t *seen) {
    const Field *field = d->field;
    Record record;
    for (int depth = 0; depth + 1 < visit; depth++) {
        if (!read_record(field, at, length, &record)) return;
        if (depth + 2 == visit && !txb_find_root(&d->cache, &record, length))
            prefetch(field, at, smaller(record.size, PREFETCHED_BYTES));
        if (!record.base_at || record.base_at == seen[depth]) return;
        at = seen[depth] = record.base_at;
    }
    prefetch(field, at, RECORD_HEADER);
}

static void prefetch_item(Decoder *d, size_t item, int visit) {
    const Field *field = d->field;
    const Batch *batch = d->batch;
    uint64_t newest = 0, seen[MAX_CHAIN] = {0};
    Stack stack;
    for (size_t c = 0; c < batch->columns && item < batch->items; c++) {
        if (visit == 0) prefetch(field, (uint64_t)batch->refs[c][item], STACK_HEADER);
        if (visit == 0 || !read_stack(field, batch->refs[c][item], &stack)) continue;
        for (size_t f = 0; f < stack.frames; f++) {
            if (stack.at[f] <= newest) continue; /* The frame is zeros, or the column before has it too. */
            newest = stack.at[f];
            prefetch_chain(d, newest, stack.frame_bytes, visit, seen);
        }
    }
}

int txb_decode(const Isa *isa, const Field *field, const Batch *batch) {
    Decoder d = {
        .isa = isa, .field = field, .batch = batch, .is_streaming = batch->streaming && isa->stream,
        .cache = {.field = field, .workspace = {.isa = isa, .context = batch->context}},
    };
    if (!batch->deferred) d.cache.workspace.expand = batch->expand;
    int status = 0;
    for (int visit = 0; visit < VISITS; visit++)
        for (int i = 0; i < VISITS - visit; i++) prefetch_item(&d, (size_t)i, visit);
    for (size_t i = 0; i < batch->items && !status; i++) {
        for (int visit = 0; visit < VISITS; visit++) prefetch_item(&d, i + VISITS - visit, visit);
        status = decode_item(&d, i);
        if (status == TXB_DEFERRED && batch->deferred) batch->deferred[i] = 1, status = 0;
    }
    if (d.is_streaming) isa->fence();
    txb_free_frames(&d.cache);
    return status;
}
