/* Copies the stacks and records of a batch into one page, each record once. */
#include "codec/frame-cache.h"
#include "pack/alike.h"

typedef struct {
    const Picked *picked;
    Page *page;
    Map moved; /* from a record's offset to its offset in the new page */
    Map roots; /* from a digest to the offset of the first copy met */
    Map descriptions; /* for `first_description` */
    size_t root_length; /* of those roots' frames */
    FrameCache cache;
    Copier copier;
    int status;
} Gatherer;

static uint64_t fail(Gatherer *g, int status) {
    g->status = status;
    return 0;
}

static uint8_t *claim_record(Page *page, int kind, size_t size) {
    uint8_t *bytes = claim(page, RECORD_HEADER + size, SLACK);
    if (!bytes) return NULL;
    bytes[0] = (uint8_t)kind;
    store32(bytes + 1, (uint32_t)size);
    return bytes + RECORD_HEADER;
}

static int decode_record(Gatherer *g, uint8_t *frame, size_t length, const Record *record) {
    const uint8_t *base = NULL;
    if (record->base_at && !(base = txb_base_frame(&g->cache, record, length))) return g->cache.status;
    return txb_kinds[record->kind].decode(&g->cache.workspace, frame, base, record, length);
}

/* The offset of the first copy of a root that the batch has met, or 0 if memory ran out. */
static uint64_t first_copy(Gatherer *g, uint64_t at, const Record *root, size_t length) {
    if (!g->root_length) g->root_length = length;
    if (length != g->root_length) return at;
    uint64_t *first = entry_for(&g->roots, root->digest);
    Record known;
    if (first && !(*first && read_record(g->picked->field, *first, length, &known) && is_same_root(&known, root))) *first = at;
    return first ? *first : 0;
}

/* Returns the record's offset in the new page, or 0 after an error. */
static uint64_t move_record(Gatherer *g, uint64_t from, size_t length) {
    Page *page = g->page;
    uint64_t *moved = entry_for(&g->moved, from);
    if (!moved) return fail(g, TXB_NO_MEMORY);
    uint64_t to = *moved, base_to = 0;
    if (to && page->cursor - to < MOST_LINK) return to;
    Chain chain;
    if (!read_chain(g->picked->field, from, length, &chain)) return fail(g, TXB_CORRUPT);
    const Record record = chain.records[0];
    uint64_t first = record.digest ? first_copy(g, from, &record, length) : from;
    if (first != from) return first ? move_record(g, first, length) : fail(g, TXB_NO_MEMORY);
    int is_kept = 1; /* It is stored raw unless the reader takes every record of its chain. */
    for (int i = 0; i < chain.count; i++) is_kept &= is_among(chain.records[i].kind, g->picked->kinds);
    if (is_kept && record.base_at && !(base_to = move_record(g, record.base_at, length))) return 0;
    to = page->cursor;
    if (is_kept) {
        size_t prefix = base_to ? LINK_BYTES : txb_kinds[record.kind].is_root ? DIGEST_BYTES : 0;
        uint8_t *payload = claim_record(page, record.kind, prefix + record.size);
        if (payload) memcpy(payload, record.payload - prefix, prefix);
        if (payload && base_to) store32(payload, (uint32_t)(to - base_to));
        if (payload) copy_soon(&g->copier, payload + prefix, record.payload, record.size);
    } else {
        uint8_t *frame = claim_record(page, KIND_RAW, length);
        if (frame && (g->status = decode_record(g, frame, length, &record)) != 0) return 0;
    }
    return probe(&g->moved, from)->value = to;
}

static uint64_t move_stack(Gatherer *g, int64_t ref) {
    const Field *field = g->picked->field;
    Stack stack;
    if (!read_stack(field, ref, &stack)) return fail(g, TXB_CORRUPT);
    begin_item(&g->cache, 0);
    if (is_filtered(&stack)) {
        const int64_t first = first_description(&g->descriptions, field, &stack);
        if (first < 0) return fail(g, (int)first);
        stack.at[stack.frames] = (uint64_t)first;
    }
    for (size_t f = 0; f < stack.links; f++)
        if (stack.at[f] && !(stack.at[f] = move_record(g, stack.at[f], linked_bytes(field, &stack, f)))) return 0;
    uint64_t to = g->page->cursor;
    uint8_t *bytes = claim(g->page, STACK_HEADER + LINK_BYTES * stack.links, SLACK);
    if (!bytes) return to;
    memcpy(bytes, locate(field, (uint64_t)ref, STACK_HEADER), STACK_HEADER);
    for (size_t f = 0; f < stack.links; f++)
        store32(bytes + STACK_HEADER + LINK_BYTES * f, stack.at[f] ? (uint32_t)(to - stack.at[f]) : 0);
    return to;
}

/* Asks the cache for the stacks and record headers of the items after this one. See Note [Prefetching]. */
static void fetch_ahead(const Picked *picked, size_t item) {
    const Field *field = picked->field;
    Stack stack;
    Record record;
    if (item + 16 < picked->items) fetch(field, (uint64_t)picked->refs[item + 16], STACK_HEADER);
    if (item + 8 < picked->items && read_stack(field, picked->refs[item + 8], &stack))
        for (size_t f = 0; f < stack.frames; f++) fetch(field, stack.at[f], RECORD_HEADER + LINK_BYTES);
    if (item + 4 < picked->items && read_stack(field, picked->refs[item + 4], &stack) &&
        read_record(field, stack.at[0], stack.frame_bytes, &record) && record.base_at)
        fetch(field, record.base_at, RECORD_HEADER);
}

int txb_gather(const Isa *isa, const Picked *picked, Gathered *gathered, Page *page) {
    Workspace workspace = {.isa = isa, .expand = gathered->expand, .context = gathered->context};
    Gatherer g = {.picked = picked, .page = page, .cache = {.field = picked->field, .workspace = workspace}};
    for (size_t i = 0; i < picked->items && !g.status; i++) {
        fetch_ahead(picked, i);
        gathered->refs[i] = picked->refs[i] ? (int64_t)move_stack(&g, picked->refs[i]) : 0;
    }
    finish_copies(&g.copier);
    free(g.moved.entries), free(g.roots.entries), free(g.descriptions.entries);
    txb_free_frames(&g.cache);
    uint8_t *slack = claim(page, SLACK, 0);
    if (slack) memset(slack, 0, SLACK);
    return g.status;
}
