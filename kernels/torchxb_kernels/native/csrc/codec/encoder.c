#include "codec/encoder.h"

/* What a thread has worked out of a stream's next observations: see Note [Drafts]. */
typedef struct {
    size_t repeats;   /* so many repeat the stream's last one */
    int has_advanced; /* whether `advance` has been run on the one after those, with these two results: */
    int is_shifted;
    uint8_t *frame;
    int is_stored; /* whether the stream's `stored` has that frame */
    FrameDraft record;
} Draft;

enum { MAX_DRAFTS = 128, DRAFT_MEMORY = 8 << 20 };

typedef struct {
    Draft *draft; /* null once the wave's observations have been added */
    uint64_t wave; /* the last that it was in */
    uint8_t *memory;
    uint8_t *last, *newest; /* the last observation as it arrived, and the last frame written */
    uint8_t *stored;        /* the last frame that was filtered */
    int has_stored_newest;  /* whether that is `newest` */
    Link links[MAX_FRAMES], newest_link;
    uint64_t stack_at; /* 0 when there is none */
    uint64_t oldest;   /* the oldest offset that any of this leads to */
    int is_filtered;   /* whether that stack is */
    History history;
} Stream;

enum { MASKED_PERIOD = 64, MASK_BYTES = 4096 };
enum { DESCRIPTION_LIFE_SIZES = 256 }; /* reference/encoder.py gives the reason */
enum { DOES_NOT_FIT = 1 };             /* a result of link_frame */

struct Encoder {
    EncoderConfig config;
    size_t frame_bytes;
    Stream *streams;
    Block block;
    FrameEncoder frames;
    uint8_t *memory, *frame;
    Link description; /* of the filter as it now is, or zeros if it must be written again */
    /* Set over the bytes that move from one observation to the next, for short periods. */
    uint8_t shift_mask[MASK_BYTES];
    size_t mask_bytes;
    Draft *drafts; /* followed by their buffers; null until the first wave */
    size_t draft_count;
    uint64_t waves;
};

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
    e->block.page_bytes = config->page_bytes;
    e->frames = (FrameEncoder){
        .isa = config->isa, .codec = config->codec, .length = e->frame_bytes, .reach = config->reach,
        .block = &e->block, .payload = e->frame + padded(e->frame_bytes),
    };
    if (config->filter && is_narrow(&config->filter->filter)) e->frames.length /= config->filter->filter.itemsize;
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
    txb_free_roots(&e->frames);
    free(e->streams);
    free(e->memory);
    free(e->drafts);
    free(e->block.bytes);
    free(e);
}

static int allocate_stream(const Encoder *e, Stream *s) {
    const size_t stored = padded(e->frames.length);
    s->memory = calloc(1, 64 + padded(e->frame_bytes) + padded(e->config.item_bytes) + (e->config.filter ? 2 : 1) * stored);
    if (!s->memory) return 0;
    s->newest = first_buffer(s->memory);
    s->history.key = s->newest + padded(e->frame_bytes);
    s->last = s->history.key + stored;
    s->stored = e->config.filter ? s->last + padded(e->config.item_bytes) : NULL;
    return 1;
}

static void forget(Stream *s) {
    s->draft = NULL;
    s->stack_at = 0;
    s->newest_link = s->history.key_link = (Link){0, 0};
}

const Block *txb_encoder_begin(Encoder *e, uint64_t head) {
    if (head != block_end(&e->block)) {
        for (size_t s = 0; s < e->config.streams; s++) forget(&e->streams[s]);
        txb_forget_roots_before(&e->frames, UINT64_MAX);
        e->description.at = 0;
    }
    e->block.start = e->block.oldest = head;
    e->block.size = e->block.shifted = e->block.unrelated = 0;
    return &e->block;
}

int txb_encoder_resume(Encoder *e, const StoredKey *key) {
    if (key->stream >= e->config.streams || key->length != e->frames.length) return TXB_CORRUPT;
    Stream *s = &e->streams[key->stream];
    History *h = &s->history;
    if (!s->memory && !allocate_stream(e, s)) return TXB_NO_MEMORY;
    forget(s);
    memcpy(h->key, key->frame, key->length);
    s->oldest = key->link.needs;
    h->key_link = key->link;
    h->key_is_pixel = key->is_pixel;
    h->spent = h->standalone_bytes = key->standalone_bytes;
    h->records = 1;
    return 0;
}

/* Swapping two frames' buffers spares a copy. They are all freed together. */
static void swap(uint8_t **a, uint8_t **b) {
    uint8_t *spare = *a;
    *a = *b, *b = spare;
}

static int is_zeros(const uint8_t *frame, size_t length) { return frame[0] == 0 && memcmp(frame, frame + 1, length - 1) == 0; }

/* Returns 0 if the filter cannot hold the frame. */
static int apply_filter(const Encoder *e, Stream *s, const uint8_t *frame) {
    const Filter *filter = &e->config.filter->filter;
    const uint8_t *last = s->has_stored_newest ? s->newest : NULL;
    s->has_stored_newest = 0;
    return e->config.isa->filters[filter->number].apply(s->stored, frame, last, e->frame_bytes / filter->itemsize, filter);
}

/* Filters `e->frame`, and has the filter extended if need be. Returns 0, DOES_NOT_FIT or a negative error. */
static int filter_frame(Encoder *e, Stream *s) {
    if (apply_filter(e, s, e->frame)) return 0;
    int status = e->config.extend(e->config.codec.context, e->config.filter, e->frame, e->frame_bytes);
    if (status < 0) return status;
    if (status) e->description.at = 0;
    return status && apply_filter(e, s, e->frame) ? 0 : DOES_NOT_FIT;
}

/* Links `e->frame` to the newest frame if it repeats that, to nothing if it is stored as zeros, or else to
 * a new record. Returns as filter_frame does. */
static int link_frame(Encoder *e, Stream *s, const Draft *draft, Link *link) {
    if (!s->newest_link.at || memcmp(e->frame, s->newest, e->frame_bytes) != 0) {
        const uint8_t *stored = s->stored ? s->stored : e->frame;
        int status = s->stored && !(draft && draft->is_stored) ? filter_frame(e, s) : 0;
        if (status) return status;
        if (is_zeros(stored, e->frames.length)) return *link = (Link){0, 0}, 0;
        e->frames.draft = draft ? &draft->record : NULL;
        if ((status = txb_write_frame(&e->frames, &s->history, stored, &s->newest_link))) return status;
        swap(&s->newest, &e->frame);
        s->has_stored_newest = 1;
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

/* Copies the observation to `last` and its newest frame to `frame`, and returns whether its
 * other frames are the last observation's. */
static int advance(const Encoder *e, Stream *s, const uint8_t *observation, uint8_t *frame) {
    const Split *split = &e->config.split;
    if (split->frames == 4 && split->run == 1 && split->dims == 1)
        return e->config.isa->advance_quads(frame, s->last, observation, e->frame_bytes);
    int shifted = split->frames > 1 && is_shifted(e, s->last, observation);
    memcpy(s->last, observation, e->config.item_bytes);
    gather_frame(e, frame, s->last + (split->frames - 1) * split->run, 0);
    return shifted;
}

static int link_frames(Encoder *e, Stream *s, const uint8_t *observation, Draft *draft) {
    if (draft) swap(&e->frame, &draft->frame);
    const size_t frames = e->config.split.frames;
    const int has_shifted = (draft ? draft->is_shifted : advance(e, s, observation, e->frame)) && s->stack_at;
    const int has_filter = e->config.filter != NULL;
    e->block.shifted += (size_t)has_shifted;
    e->block.unrelated += !has_shifted && s->stack_at;
    int status = 0;
    if (has_shifted && s->is_filtered == has_filter) {
        memmove(s->links, s->links + 1, (frames - 1) * sizeof(Link));
        status = link_frame(e, s, draft, &s->links[frames - 1]);
    } else {
        for (size_t f = 0; f < frames && !status; f++) {
            if (frames > 1) gather_frame(e, e->frame, s->last + f * e->config.split.run, 0);
            status = link_frame(e, s, frames == 1 ? draft : NULL, &s->links[f]);
        }
    }
    s->is_filtered = has_filter && !status;
    if (status != DOES_NOT_FIT) return status;
    for (size_t f = status = 0; f < frames && !status; f++) {
        gather_frame(e, e->frame, s->last + f * e->config.split.run, 0);
        status = txb_write_unfiltered(&e->frames, e->frame, e->frame_bytes, &s->links[f]);
    }
    return status;
}

/* Writes the filter's description, unless a recent copy will do. */
static int describe_filter(Encoder *e) {
    const OwnFilter *own = e->config.filter;
    const uint64_t wanted = DESCRIPTION_LIFE_SIZES * own->size, life = wanted < e->config.reach / 2 ? wanted : e->config.reach / 2;
    if (e->description.at && e->description.at + life >= block_end(&e->block)) return 0;
    return txb_write_raw(&e->frames, own->description, own->size, &e->description);
}

static uint64_t older(uint64_t oldest, uint64_t at) { return at && at < oldest ? at : oldest; }

static int write_stack(Encoder *e, Stream *s) {
    const Split *split = &e->config.split;
    const size_t links = split->frames + (size_t)s->is_filtered;
    if (s->is_filtered && describe_filter(e)) return TXB_NO_MEMORY;
    uint8_t *stack = reserve(&e->block, STACK_HEADER + LINK_BYTES * links, &s->stack_at);
    if (!stack) return TXB_NO_MEMORY;
    stack[0] = (uint8_t)split->frames;
    stack[1] = (uint8_t)split->axis;
    if (s->is_filtered) stack[1] |= FILTERED | (is_narrow(&e->config.filter->filter) ? NARROW : 0);
    s->oldest = older(older(s->stack_at, s->history.key_link.needs), s->newest_link.needs);
    for (size_t f = 0; f < links; f++) {
        Link link = f < split->frames ? s->links[f] : e->description;
        store32(stack + STACK_HEADER + LINK_BYTES * f, link.at ? (uint32_t)(s->stack_at - link.at) : 0);
        s->oldest = older(s->oldest, link.needs);
    }
    e->block.oldest = older(e->block.oldest, s->oldest);
    return 0;
}

static int is_repeat(const Encoder *e, const Stream *s, const uint8_t *observation) {
    return s->stack_at && memcmp(observation, s->last, e->config.item_bytes) == 0;
}

static void allocate_drafts(Encoder *e) {
    const size_t buffer = padded(e->frame_bytes);
    const size_t count = smaller(smaller(MAX_DRAFTS, e->config.streams), DRAFT_MEMORY / (2 * buffer) + 4);
    if (!(e->drafts = calloc(1, count * (sizeof(Draft) + 2 * buffer) + 64))) return;
    uint8_t *next = first_buffer((uint8_t *)(e->drafts + count));
    for (e->draft_count = 0; e->draft_count < count; next += 2 * buffer)
        e->drafts[e->draft_count++] = (Draft){.frame = next, .record.payload = next + buffer};
}

size_t txb_encoder_plan_wave(Encoder *e, const int64_t *streams, size_t count, size_t spacing) {
    if (!e->drafts) allocate_drafts(e);
    const size_t each = spacing ? 2 : 1, wave = ++e->waves;
    size_t length = 0;
    for (; length < smaller(count, e->draft_count / each) && e->streams[streams[length]].wave != wave; length++) {
        for (size_t n = 0; n < each; n++) {
            Stream *s = &e->streams[(size_t)streams[length] + n * spacing];
            s->wave = wave;
            s->draft = &e->drafts[length * each + n];
            s->draft->repeats = s->draft->record.count = 0;
            s->draft->has_advanced = s->draft->is_stored = 0;
        }
    }
    return length;
}

void txb_encoder_draft(const Encoder *e, size_t stream, const uint8_t *observation) {
    Stream *s = &e->streams[stream];
    Draft *draft = s->draft;
    if (!s->memory && !allocate_stream(e, s)) s->draft = draft = NULL;
    if (!draft || draft->has_advanced) return;
    if (is_repeat(e, s, observation)) {
        draft->repeats++;
        return;
    }
    draft->has_advanced = 1;
    draft->is_shifted = advance(e, s, observation, draft->frame);
    /* If the older frames are new too, they will have changed the stream's key before this one's turn. */
    if (e->config.split.frames > 1 && !(draft->is_shifted && s->stack_at)) return;
    if (s->stored && !(draft->is_stored = apply_filter(e, s, draft->frame))) return;
    txb_draft_frame(&e->frames, &s->history, s->stored ? s->stored : draft->frame, &draft->record);
}

int64_t txb_encoder_add(Encoder *e, size_t stream, const uint8_t *observation) {
    Stream *s = &e->streams[stream];
    if (s->oldest + e->config.reach < block_end(&e->block)) forget(s);
    if (s->draft && s->draft->repeats) {
        if (!--s->draft->repeats && !s->draft->has_advanced) s->draft = NULL;
        return (int64_t)s->stack_at;
    }
    Draft *draft = s->draft && s->draft->has_advanced ? s->draft : NULL;
    s->draft = NULL;
    if (!draft && is_repeat(e, s, observation)) return (int64_t)s->stack_at;
    int status = s->memory || allocate_stream(e, s) ? link_frames(e, s, observation, draft) : TXB_NO_MEMORY;
    if (!status) status = write_stack(e, s);
    if (!status) return (int64_t)s->stack_at;
    e->block.start = e->block.size = 0; /* no head is 0, so the next block starts afresh */
    return status;
}

void txb_encoder_forget_before(Encoder *e, uint64_t floor) {
    for (Stream *s = e->streams; s < e->streams + e->config.streams; s++)
        if (s->oldest < floor) forget(s);
    txb_forget_roots_before(&e->frames, floor);
    if (e->description.at < floor) e->description.at = 0;
}

static int compare_origin(const void *key, const void *copy) {
    uint64_t at = *(const uint64_t *)key, from = ((const Copied *)copy)->from;
    return (at > from) - (at < from);
}

/* Points one of a stream's offsets at its copy. Returns 0 if it has none. */
static int follow(Stream *s, uint64_t *at, uint64_t *needs, const Copied *copies, size_t count) {
    if (!*at) return 1;
    const Copied *copy = bsearch(at, copies, count, sizeof *copies, compare_origin);
    if (!copy) return 0;
    *at = copy->to;
    if (needs) *needs = copy->needs;
    s->oldest = older(s->oldest, copy->needs);
    return 1;
}

void txb_encoder_relocate(Encoder *e, const Copied *copies, size_t count, uint64_t head, uint64_t end) {
    txb_encoder_begin(e, head);
    for (size_t i = 0; count && i < e->config.streams; i++) {
        Stream moved = e->streams[i], *s = &moved;
        s->oldest = end;
        int is_live = follow(s, &s->stack_at, NULL, copies, count) &&
                      follow(s, &s->history.key_link.at, &s->history.key_link.needs, copies, count) &&
                      follow(s, &s->newest_link.at, &s->newest_link.needs, copies, count);
        for (size_t f = 0; is_live && s->stack_at && f < e->config.split.frames; f++)
            is_live = follow(s, &s->links[f].at, &s->links[f].needs, copies, count);
        if (is_live) e->streams[i] = moved;
    }
    e->block.start = end;
}
