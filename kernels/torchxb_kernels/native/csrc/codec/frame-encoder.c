#include "codec/frame-encoder.h"

#include "codec/rle.h"
#include "pixel/pixel.h"

/* reference/frame_encoder.py gives the reason for each. */
enum { KEY_COST = 128, PATIENCE = 8, FIRST_COMPARISON = 8, COMPARISON_PERIOD = 128 };
enum { ROOT_MEMORY = 1 << 20, ROOT_LIFE_BYTES = 1 << 18, ROOT_LIFE_SIZES = 32 };

static size_t run_trial(const FrameEncoder *e, const Trial *t, uint8_t *payload) {
    size_t most = e->length - 1 - (t->base ? smaller(LINK_BYTES, e->length - 1) : 0);
    if (t->limit < most) most = (size_t)t->limit;
    if (t->is_pixel) return txb_pixel_encode(e->isa, payload, most, t->frame, t->base, e->length, e->codec.image);
    return txb_rle_encode(e->isa, payload, most, t->frame, t->base, e->length);
}

/* Encodes to `e->payload`, or copies there what the draft has. Returns the size, or 0 if that would be above
 * the limit. */
static size_t encode(FrameEncoder *e, Trial t) {
    for (size_t i = 0; e->draft && i < e->draft->count; i++) {
        const Trial *done = &e->draft->trials[i];
        if (done->is_pixel == t.is_pixel && done->frame == t.frame && done->base == t.base &&
            done->base_added == t.base_added && done->limit == t.limit)
            return memcpy(e->payload, e->draft->payload, done->size), done->size;
    }
    return run_trial(e, &t, e->payload);
}

static uint64_t largest_delta(uint64_t key_bytes) { return key_bytes * 3 / 4; }

static Trial alone(const FrameEncoder *e, int is_pixel, const uint8_t *frame) {
    return (Trial){.is_pixel = is_pixel, .frame = frame, .limit = e->length};
}

static Trial against_root(const Root *root, const uint8_t *frame) {
    return (Trial){root->is_pixel, frame, first_buffer(root->memory), root->added, largest_delta(root->size), 0};
}

static Trial against_key(const History *h, const uint8_t *frame) {
    const uint64_t mean = h->spent / h->records, worthwhile = largest_delta(h->standalone_bytes);
    return (Trial){h->key_is_pixel, frame, h->key, 0, mean < worthwhile ? mean : worthwhile, 0};
}

static int write_record(FrameEncoder *e, int kind, const uint8_t *payload, size_t size, Link base, Link *link) {
    const size_t prefix = base.at ? LINK_BYTES : txb_kinds[kind].is_root ? DIGEST_BYTES : 0;
    uint8_t *record = reserve(e->block, RECORD_HEADER + prefix + size, &link->at);
    if (!record) return TXB_NO_MEMORY;
    record[0] = (uint8_t)kind;
    store32(record + 1, (uint32_t)(prefix + size));
    if (base.at) store32(record + RECORD_HEADER, (uint32_t)(link->at - base.at));
    else if (prefix) store64(record + RECORD_HEADER, txb_digest(payload, size));
    memcpy(record + RECORD_HEADER + prefix, payload, size);
    link->needs = base.at ? base.needs : link->at;
    return 0;
}

static const Link NO_BASE = {0, 0};

static int write_delta(FrameEncoder *e, int is_pixel, size_t size, Link base, Link *link) {
    return write_record(e, is_pixel ? KIND_PIXEL_DELTA : KIND_DELTA, e->payload, size, base, link);
}

static int write_root(FrameEncoder *e, Root *root, Link *link) {
    int status = write_record(e, root->is_pixel ? KIND_PIXEL_ROOT : KIND_ROOT, e->payload, root->size, NO_BASE, link);
    root->at = link->at;
    return status;
}

static int write_with_library(FrameEncoder *e, const uint8_t *frame, Link *link) {
    const Codec *codec = &e->codec;
    ptrdiff_t size = 0;
    if (codec->kind != KIND_RAW) size = codec->compress(codec->context, e->payload, e->length - 1, frame, e->length);
    if (size < 0) return (int)size;
    if (size) return write_record(e, codec->kind, e->payload, (size_t)size, NO_BASE, link);
    return write_record(e, KIND_RAW, frame, e->length, NO_BASE, link);
}

/* Returns its slot, or -1 if no root is near enough. */
static int nearest_root(const FrameEncoder *e, int is_pixel, const uint8_t *frame) {
    const Image *image = &e->codec.image;
    const size_t step = is_pixel ? image->width * (image->interleaved ? image->channels : 1) : 1;
    size_t bound = e->isa->count_differing(frame + step, frame, e->length - step, e->length) * 7 / 10;
    int nearest = -1;
    for (int slot = 0; slot < MAX_ROOTS && e->roots[slot].memory; slot++) {
        if (e->roots[slot].is_pixel != is_pixel) continue;
        size_t count = e->isa->count_differing(frame, first_buffer(e->roots[slot].memory), e->length, bound);
        if (count < bound) bound = count, nearest = slot;
    }
    return nearest;
}

/* Returns the size of the delta, 0 if no root is near enough, or a negative error. */
static ptrdiff_t write_against_root(FrameEncoder *e, History *h, int is_pixel, const uint8_t *frame, Link *link) {
    const int slot = nearest_root(e, is_pixel, frame);
    if (slot < 0) return 0;
    Root *root = &e->roots[slot];
    const uint64_t wanted = (uint64_t)ROOT_LIFE_SIZES * root->size, life = wanted < ROOT_LIFE_BYTES ? ROOT_LIFE_BYTES : wanted;
    if (!root->at || root->at + (life < e->reach / 2 ? life : e->reach / 2) < block_end(e->block)) {
        encode(e, alone(e, is_pixel, first_buffer(root->memory)));
        if (write_root(e, root, link)) return TXB_NO_MEMORY;
    }
    size_t size = encode(e, against_root(root, frame));
    if (!size) return 0;
    root->last_used = ++e->clock;
    h->standalone_bytes = root->size;
    return write_delta(e, is_pixel, size, (Link){root->at, root->at}, link) ? TXB_NO_MEMORY : (ptrdiff_t)size;
}

/* Puts the frame whose key is in `e->payload` in the place of the least recently used root. */
static int add_root(FrameEncoder *e, int is_pixel, const uint8_t *frame, size_t size, Link *link) {
    Root *root = e->roots;
    for (size_t i = 1; i < smaller(MAX_ROOTS, ROOT_MEMORY / e->length); i++)
        if (e->roots[i].last_used < root->last_used) root = &e->roots[i];
    if (!root->memory && !(root->memory = calloc(1, 64 + padded(e->length)))) return TXB_NO_MEMORY;
    memcpy(first_buffer(root->memory), frame, e->length);
    root->added = root->last_used = ++e->clock;
    root->size = size;
    root->is_pixel = is_pixel;
    return write_root(e, root, link);
}

/* Writes a frame with no base. Returns its size, or a negative error. */
static ptrdiff_t write_alone(FrameEncoder *e, History *h, int may_be_root, const uint8_t *frame, Link *link) {
    size_t size = encode(e, alone(e, h->key_is_pixel, frame));
    int status;
    if (!size) {
        h->key_is_pixel = 0;
        status = write_record(e, KIND_RAW, frame, size = e->length, NO_BASE, link);
    } else if (may_be_root && size + DIGEST_BYTES < e->length && size <= e->reach / 8) {
        status = add_root(e, h->key_is_pixel, frame, size, link);
    } else {
        status = write_record(e, h->key_is_pixel ? KIND_PIXEL_KEY : KIND_KEY, e->payload, size, NO_BASE, link);
    }
    h->standalone_bytes = size;
    return status ? status : (ptrdiff_t)size;
}

static int looks_for_base(const History *h) { return h->misses < PATIENCE || h->misses % PATIENCE == 0; }

static ptrdiff_t write_key(FrameEncoder *e, History *h, int is_pixel, const uint8_t *frame, Link *link) {
    const int uses_roots = looks_for_base(h);
    h->key_is_pixel = is_pixel;
    ptrdiff_t size = uses_roots ? write_against_root(e, h, is_pixel, frame, link) : 0;
    h->misses = size ? 0 : h->misses + 1;
    if (!size) size = write_alone(e, h, uses_roots, frame, link);
    h->key_link = looks_for_base(h) ? *link : NO_BASE;
    if (h->key_link.at) memcpy(h->key, frame, e->length);
    h->spent = (uint64_t)size + (h->misses ? 0 : KEY_COST);
    h->records = 1;
    return size;
}

/* Returns the size of the delta, 0 if it is time for a new key, or a negative error. */
static ptrdiff_t write_against_key(FrameEncoder *e, History *h, const uint8_t *frame, Link *link) {
    const Link key = h->key_link;
    if (!key.at || key.needs + e->reach / 4 * 3 < block_end(e->block)) return 0;
    size_t size = encode(e, against_key(h, frame));
    if (!size) return 0;
    h->spent += size;
    h->records++;
    h->misses = 0;
    return write_delta(e, h->key_is_pixel, size, key, link) ? TXB_NO_MEMORY : (ptrdiff_t)size;
}

static int uses_pixel(const FrameEncoder *e, const History *h) {
    return (e->codec.kind == KIND_PIXEL_KEY) != h->has_switched;
}

/* The smallest record that a codec could make of the frame. */
static uint64_t least_size(FrameEncoder *e, const History *h, int is_pixel, const uint8_t *frame) {
    size_t delta = h->key_link.at ? encode(e, (Trial){is_pixel, frame, h->key, 0, e->length, 0}) : 0;
    size_t key = encode(e, (Trial){is_pixel, frame, NULL, 0, delta ? delta : e->length, 0});
    return key ? key : delta ? delta : e->length;
}

static void compare_codecs(FrameEncoder *e, History *h, const uint8_t *frame) {
    const int prefers_rle = e->codec.kind == KIND_KEY, is_pixel = uses_pixel(e, h);
    const int is_sparse = h->window_spent <= h->window_frames * (e->length / 4);
    h->window_spent = h->window_frames = 0;
    if (prefers_rle && !is_pixel && is_sparse) return;
    const uint64_t used = least_size(e, h, is_pixel, frame), other = least_size(e, h, !is_pixel, frame);
    if (8 * other < 7 * used || (prefers_rle && is_pixel && other <= e->length / 8)) {
        h->has_switched ^= 1;
        h->key_link = NO_BASE;
    }
}

int txb_write_frame(FrameEncoder *e, History *h, const uint8_t *frame, Link *link) {
    if (e->codec.kind != KIND_KEY && e->codec.kind != KIND_PIXEL_KEY) return write_with_library(e, frame, link);
    if (e->codec.is_auto && h->frames++ % COMPARISON_PERIOD == FIRST_COMPARISON) compare_codecs(e, h, frame);
    ptrdiff_t size = write_against_key(e, h, frame, link);
    if (!size) size = write_key(e, h, uses_pixel(e, h), frame, link);
    if (size < 0) return (int)size;
    h->window_spent += (uint64_t)size;
    h->window_frames++;
    return 0;
}

static size_t add_trial(const FrameEncoder *e, FrameDraft *draft, Trial t) {
    t.size = run_trial(e, &t, draft->payload);
    return (draft->trials[draft->count++] = t).size;
}

void txb_draft_frame(const FrameEncoder *e, const History *h, const uint8_t *frame, FrameDraft *draft) {
    if (h->key_link.at && add_trial(e, draft, against_key(h, frame))) return;
    const int is_pixel = uses_pixel(e, h), slot = looks_for_base(h) ? nearest_root(e, is_pixel, frame) : -1;
    if (slot < 0 || !add_trial(e, draft, against_root(&e->roots[slot], frame))) add_trial(e, draft, alone(e, is_pixel, frame));
}

int txb_write_raw(FrameEncoder *e, const uint8_t *bytes, size_t size, Link *link) {
    return write_record(e, KIND_RAW, bytes, size, NO_BASE, link);
}

int txb_write_unfiltered(FrameEncoder *e, const uint8_t *frame, size_t length, Link *link) {
    size_t size = txb_rle_encode(e->isa, e->payload, length - 1, frame, NULL, length);
    return size ? write_record(e, KIND_KEY, e->payload, size, NO_BASE, link) : txb_write_raw(e, frame, length, link);
}

void txb_forget_roots_before(FrameEncoder *e, uint64_t floor) {
    for (size_t i = 0; i < MAX_ROOTS; i++)
        if (e->roots[i].at < floor) e->roots[i].at = 0;
}

void txb_free_roots(FrameEncoder *e) {
    for (size_t i = 0; i < MAX_ROOTS; i++) free(e->roots[i].memory);
}
