#include "codec/encoder.h"

#include <stdlib.h>

#include "codec/selector.h"
#include "codec/rle.h"

/* A stored frame, and the oldest offset that decoding it reads. Both are 0 for a frame of zeros. */
typedef struct {
    uint64_t at, needs;
} Link;

typedef struct {
    uint8_t *memory;
    uint8_t *last;         /* the last observation, as it arrived */
    uint8_t *newest, *key; /* two frames */
    Link links[MAX_FRAMES], newest_link;
    uint64_t stack_at, key_at; /* 0 when there is none */
    uint64_t oldest;           /* the oldest offset that any of this leads to */
    uint64_t spent, records;   /* since the key, which counts too; no records, no key */
    Selector selector;
} Stream;

enum { MASKED_PERIOD = 64, MASK_BYTES = 4096 };

struct Encoder {
    EncoderConfig config;
    size_t frame_bytes;
    Stream *streams;
    Block block;
    uint8_t *memory, *frame, *payload;
    /* Set over the bytes that move from one observation to the next, for short periods. */
    uint8_t shift_mask[MASK_BYTES];
    size_t mask_bytes;
};

/* Room for `length` bytes on a cache line, with slack on both sides. */
static size_t padded(size_t length) { return round_up(length, 64) + 2 * SLACK; }

static uint8_t *first_buffer(uint8_t *memory) { return memory + SLACK + (64 - (uintptr_t)memory % 64); }

Encoder *txb_encoder_new(const EncoderConfig *config) {
    Encoder *e = calloc(1, sizeof *e);
    if (!e) return NULL;
    const Split *split = &config->split;
    e->config = *config;
    e->frame_bytes = config->item_bytes / split->frames;
    e->streams = calloc(config->streams, sizeof *e->streams);
    e->memory = calloc(1, 64 + 2 * padded(e->frame_bytes));
    if (!e->streams || !e->memory) {
        txb_encoder_free(e);
        return NULL;
    }
    e->frame = first_buffer(e->memory);
    e->payload = e->frame + padded(e->frame_bytes);
    size_t period = split->run * split->frames;
    if (period <= MASKED_PERIOD) {
        e->mask_bytes = MASK_BYTES / (64 * period) * (64 * period);
        for (size_t i = 0; i < e->mask_bytes; i++)
            e->shift_mask[i] = i % period < period - split->run ? 0xff : 0;
    }
    return e;
}

void txb_encoder_free(Encoder *e) {
    if (!e) return;
    for (size_t s = 0; e->streams && s < e->config.streams; s++) free(e->streams[s].memory);
    free(e->streams);
    free(e->memory);
    free(e->block.bytes);
    free(e);
}

static int allocate_stream(const Encoder *e, Stream *s) {
    s->memory = calloc(1, 64 + 2 * padded(e->frame_bytes) + padded(e->config.item_bytes));
    if (!s->memory) return 0;
    s->newest = first_buffer(s->memory);
    s->key = s->newest + padded(e->frame_bytes);
    s->last = s->key + padded(e->frame_bytes);
    return 1;
}

static void forget(Stream *s) {
    s->stack_at = s->key_at = s->records = s->newest_link.at = s->newest_link.needs = 0;
}

static uint64_t cursor(const Encoder *e) { return e->block.start + e->block.size; }

const Block *txb_encoder_begin(Encoder *e, uint64_t head) {
    if (head != cursor(e))
        for (size_t s = 0; s < e->config.streams; s++) forget(&e->streams[s]);
    e->block.start = e->block.oldest = head;
    e->block.size = e->block.shifted = e->block.unrelated = 0;
    return &e->block;
}

/* Appends `size` bytes to the block, on the next page if this one has no room for them. */
static uint8_t *reserve(Encoder *e, size_t size, uint64_t *at) {
    Block *block = &e->block;
    size_t left = e->config.page_bytes - (size_t)(cursor(e) & (e->config.page_bytes - 1));
    size_t padding = size + SLACK > left ? left : 0, needed = block->size + padding + size;
    if (needed > block->capacity) {
        uint8_t *grown = realloc(block->bytes, 2 * needed);
        if (!grown) return NULL;
        block->bytes = grown;
        block->capacity = 2 * needed;
    }
    memset(block->bytes + block->size, 0, padding);
    *at = cursor(e) + padding;
    block->size = needed;
    return block->bytes + needed - size;
}

/* `e->frame` in some codec: in `e->payload`, unless it is raw. A negative kind is an error. */
typedef struct {
    int kind;
    size_t size;
} Packed;

static int write_record(Encoder *e, Stream *s, Packed packed) {
    size_t link_bytes = packed.kind == KIND_DELTA ? LINK_BYTES : 0;
    Link *link = &s->newest_link;
    if (packed.kind < 0) return packed.kind;
    uint8_t *record = reserve(e, RECORD_HEADER + link_bytes + packed.size, &link->at);
    if (!record) return TXB_NO_MEMORY;
    record[0] = (uint8_t)packed.kind;
    store32(record + 1, (uint32_t)(link_bytes + packed.size));
    if (link_bytes) store32(record + RECORD_HEADER, (uint32_t)(link->at - s->key_at));
    memcpy(record + RECORD_HEADER + link_bytes, packed.kind == KIND_RAW ? e->frame : e->payload, packed.size);
    link->needs = link_bytes ? s->key_at : link->at;
    return 0;
}

static Packed or_raw(const Encoder *e, int kind, size_t size) {
    return size ? (Packed){kind, size} : (Packed){KIND_RAW, e->frame_bytes};
}

static Packed pack_rle(Encoder *e, Stream *s) {
    const Isa *isa = e->config.isa;
    size_t length = e->frame_bytes;
    /* A delta above the mean since the key would raise that mean: time for a new key. */
    if (s->records) {
        size_t limit = smaller((size_t)(s->spent / s->records), length - LINK_BYTES - 1);
        size_t size = txb_rle_encode(isa, e->payload, limit, e->frame, s->key, length);
        if (size) {
            s->spent += size;
            s->records++;
            return (Packed){KIND_DELTA, size};
        }
    }
    Packed key = or_raw(e, KIND_KEY, txb_rle_encode(isa, e->payload, length - 1, e->frame, NULL, length));
    memcpy(s->key, e->frame, length);
    s->spent = key.size;
    s->records = 1;
    return key;
}

static Packed pack_library(Encoder *e) {
    const EncoderConfig *config = &e->config;
    size_t length = e->frame_bytes;
    if (config->kind == KIND_RAW) return or_raw(e, KIND_RAW, 0);
    ptrdiff_t size = config->compress(config->context, e->payload, length - 1, e->frame, length);
    return size < 0 ? (Packed){(int)size, 0} : or_raw(e, config->kind, (size_t)size);
}

static int write_frame(Encoder *e, Stream *s) {
    Selector *selector = &s->selector;
    int is_auto = e->config.rivals_rle;
    int is_rle = is_auto ? !selector->uses_library : e->config.kind == KIND_KEY;
    Packed trial = {KIND_RAW, 0};
    if (is_auto && trial_weight(selector)) trial = is_rle ? pack_library(e) : pack_rle(e, s);
    if (trial.kind < 0) return trial.kind;
    Packed packed = is_rle ? pack_rle(e, s) : pack_library(e);
    int status = write_record(e, s, packed);
    if (is_rle && packed.kind != KIND_DELTA) s->key_at = s->newest_link.at;
    if (is_auto && !status) {
        count_frame(selector, packed.size, trial.size);
        /* A key is no use to a library, and one that was only measured is not in the pages. */
        if (selector->frames == 0 && (!is_rle || selector->uses_library)) s->key_at = s->records = 0;
    }
    return status;
}

/* Links `e->frame` to nothing if it is zeros, to the newest frame if it repeats that, or else to a
 * new record. */
static int link_frame(Encoder *e, Stream *s, Link *link) {
    size_t length = e->frame_bytes;
    if (e->frame[0] == 0 && memcmp(e->frame, e->frame + 1, length - 1) == 0) {
        link->at = link->needs = 0;
        return 0;
    }
    if (!s->newest_link.at || memcmp(e->frame, s->newest, length) != 0) {
        int status = write_frame(e, s);
        if (status) return status;
        /* Swapping spares a copy. All these buffers are freed together. */
        uint8_t *spare = s->newest;
        s->newest = e->frame;
        e->frame = spare;
    }
    *link = s->newest_link;
    return 0;
}

static uint8_t *gather_frame(const Encoder *e, uint8_t *out, const uint8_t *from, size_t dim) {
    const Split *split = &e->config.split;
    if (dim + 1 == split->dims) {
        e->config.isa->deinterleave(out, from, split->extents[dim], split->chunk, split->strides[dim]);
        return out + split->extents[dim] * split->chunk;
    }
    for (size_t i = 0; i < split->extents[dim]; i++)
        out = gather_frame(e, out, from + i * split->strides[dim], dim + 1);
    return out;
}

static int is_shifted(const Encoder *e, const uint8_t *last, const uint8_t *observation) {
    size_t run = e->config.split.run, period = run * e->config.split.frames;
    size_t length = e->config.item_bytes;
    if (e->mask_bytes)
        return e->config.isa->equal_under_mask(last + run, observation, length - run, e->shift_mask,
                                               e->mask_bytes);
    for (size_t at = 0; at < length; at += period)
        if (memcmp(last + at + run, observation + at, period - run) != 0) return 0;
    return 1;
}

/* Copies the observation to `last` and its newest frame to `e->frame`, and returns whether its
 * other frames are the last observation's. */
static int advance(Encoder *e, Stream *s, const uint8_t *observation) {
    const Split *split = &e->config.split;
    if (split->frames == 4 && split->run == 1 && split->dims == 1)
        return e->config.isa->advance_quads(e->frame, s->last, observation, e->frame_bytes);
    int shifted = split->frames > 1 && is_shifted(e, s->last, observation);
    memcpy(s->last, observation, e->config.item_bytes);
    gather_frame(e, e->frame, s->last + (split->frames - 1) * split->run, 0);
    return shifted;
}

static int link_frames(Encoder *e, Stream *s, const uint8_t *observation) {
    size_t frames = e->config.split.frames;
    if (advance(e, s, observation) && s->stack_at) {
        e->block.shifted++;
        memmove(s->links, s->links + 1, (frames - 1) * sizeof(Link));
        return link_frame(e, s, &s->links[frames - 1]);
    }
    e->block.unrelated += s->stack_at != 0;
    for (size_t f = 0; f < frames; f++) {
        if (frames > 1) gather_frame(e, e->frame, s->last + f * e->config.split.run, 0);
        int status = link_frame(e, s, &s->links[f]);
        if (status) return status;
    }
    return 0;
}

static uint64_t older(uint64_t oldest, uint64_t at) { return at && at < oldest ? at : oldest; }

static int write_stack(Encoder *e, Stream *s) {
    const Split *split = &e->config.split;
    uint8_t *stack = reserve(e, STACK_HEADER + LINK_BYTES * split->frames, &s->stack_at);
    if (!stack) return TXB_NO_MEMORY;
    stack[0] = (uint8_t)split->frames;
    stack[1] = (uint8_t)split->axis;
    s->oldest = older(older(s->stack_at, s->key_at), s->newest_link.needs);
    for (size_t f = 0; f < split->frames; f++) {
        Link link = s->links[f];
        store32(stack + STACK_HEADER + LINK_BYTES * f, link.at ? (uint32_t)(s->stack_at - link.at) : 0);
        s->oldest = older(s->oldest, link.needs);
    }
    e->block.oldest = older(e->block.oldest, s->oldest);
    return 0;
}

int64_t txb_encoder_add(Encoder *e, size_t stream, const uint8_t *observation) {
    Stream *s = &e->streams[stream];
    if (s->stack_at && s->oldest + e->config.reach < cursor(e)) forget(s);
    if (s->stack_at && memcmp(observation, s->last, e->config.item_bytes) == 0)
        return (int64_t)s->stack_at;
    int status = s->memory || allocate_stream(e, s) ? link_frames(e, s, observation) : TXB_NO_MEMORY;
    if (!status) status = write_stack(e, s);
    if (!status) return (int64_t)s->stack_at;
    e->block.start = e->block.size = 0; /* no head is 0, so the next block starts afresh */
    return status;
}

void txb_encoder_forget_before(Encoder *e, uint64_t floor) {
    for (Stream *s = e->streams; s < e->streams + e->config.streams; s++)
        if (s->stack_at && s->oldest < floor) forget(s);
}

static int compare_origin(const void *key, const void *copy) {
    uint64_t at = *(const uint64_t *)key, from = ((const Copied *)copy)->from;
    return (at > from) - (at < from);
}

/* Points one of a stream's offsets at its copy. Returns 0 if it has none. */
static int follow(Stream *s, uint64_t *at, uint64_t *needs, const Copied *copies, size_t count) {
    if (!*at) return 1;
    const Copied *copy = count ? bsearch(at, copies, count, sizeof *copies, compare_origin) : NULL;
    if (!copy) return 0;
    *at = copy->to;
    if (needs) *needs = copy->needs;
    s->oldest = older(s->oldest, copy->needs);
    return 1;
}

void txb_encoder_relocate(Encoder *e, const Copied *copies, size_t count, uint64_t head) {
    for (Stream *s = e->streams; s < e->streams + e->config.streams; s++) {
        if (!s->stack_at) continue;
        s->oldest = head;
        int is_live = follow(s, &s->stack_at, NULL, copies, count) && follow(s, &s->key_at, NULL, copies, count) &&
                      follow(s, &s->newest_link.at, &s->newest_link.needs, copies, count);
        for (size_t f = 0; is_live && f < e->config.split.frames; f++)
            is_live = follow(s, &s->links[f].at, &s->links[f].needs, copies, count);
        if (!is_live) forget(s);
    }
    e->block.start = head;
    e->block.size = 0;
}
