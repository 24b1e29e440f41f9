/* Copies the stacks and records of a batch into one page, each record once. */
#include "codec/frame-cache.h"
#include "pack/pack-walk.h"

/* Payloads are copied a few records late, so that each can be fetched once its size is known. */
typedef struct {
    uint8_t *to;
    const uint8_t *from;
    size_t size;
} Copy;

enum { COPIES_AHEAD = 8 };

typedef struct {
    const Picked *picked;
    Page *page;
    Moves moves;
    FrameCache cache;
    Copy copies[COPIES_AHEAD];
    size_t copy_count;
    int status;
} Gatherer;

static uint64_t fail(Gatherer *g, int status) {
    g->status = status;
    return 0;
}

static void copy_soon(Gatherer *g, Copy copy) {
    for (size_t i = 0; i < smaller(copy.size, TILE_BYTES); i += 64) {
        PREFETCH(copy.from + i);
        PREFETCH(copy.to + i);
    }
    Copy *due = &g->copies[g->copy_count++ % COPIES_AHEAD];
    if (due->size) memcpy(due->to, due->from, due->size);
    *due = copy;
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

/* Returns the record's offset in the new page, or 0 after an error. */
static uint64_t move_record(Gatherer *g, uint64_t from, size_t length) {
    Page *page = g->page;
    uint64_t to = moved_to(&g->moves, from), base_to = 0;
    if (to && page->cursor - to < MOST_LINK) return to;
    Chain chain;
    if (!read_chain(g->picked->field, from, length, &chain)) return fail(g, TXB_CORRUPT);
    const Record record = chain.records[0];
    int is_kept = 1; /* It is stored raw unless the reader takes every record of its chain. */
    for (int i = 0; i < chain.count; i++) is_kept &= is_among(chain.records[i].kind, g->picked->kinds);
    if (is_kept && record.base_at && !(base_to = move_record(g, record.base_at, length))) return 0;
    to = page->cursor;
    if (is_kept) {
        size_t link = base_to ? LINK_BYTES : 0;
        uint8_t *payload = claim_record(page, record.kind, link + record.size);
        if (payload && link) store32(payload, (uint32_t)(to - base_to));
        if (payload) copy_soon(g, (Copy){payload + link, record.payload, record.size});
    } else {
        uint8_t *frame = claim_record(page, KIND_RAW, length);
        if (frame && (g->status = decode_record(g, frame, length, &record)) != 0) return 0;
    }
    return note_move(&g->moves, from, to) ? to : fail(g, TXB_NO_MEMORY);
}

static uint64_t move_stack(Gatherer *g, int64_t ref) {
    const Field *field = g->picked->field;
    Stack stack;
    if (!read_stack(field, ref, &stack)) return fail(g, TXB_CORRUPT);
    begin_stack(&g->cache, &stack);
    for (size_t f = 0; f < stack.frames; f++)
        if (stack.at[f] && !(stack.at[f] = move_record(g, stack.at[f], stack.frame_bytes))) return 0;
    uint64_t to = g->page->cursor;
    uint8_t *bytes = claim(g->page, STACK_HEADER + LINK_BYTES * stack.frames, SLACK);
    if (!bytes) return to;
    memcpy(bytes, locate(field, (uint64_t)ref, STACK_HEADER), STACK_HEADER);
    for (size_t f = 0; f < stack.frames; f++)
        store32(bytes + STACK_HEADER + LINK_BYTES * f, stack.at[f] ? (uint32_t)(to - stack.at[f]) : 0);
    return to;
}

int txb_gather(const Isa *isa, const Picked *picked, Gathered *gathered, Page *page) {
    Workspace workspace = {.isa = isa, .expand = gathered->expand, .context = gathered->context};
    Gatherer g = {.picked = picked, .page = page, .cache = {.field = picked->field, .workspace = workspace}};
    for (size_t i = 0; i < picked->items && !g.status; i++) {
        fetch_ahead(picked, i);
        gathered->refs[i] = picked->refs[i] ? (int64_t)move_stack(&g, picked->refs[i]) : 0;
    }
    for (int i = 0; i < COPIES_AHEAD; i++) copy_soon(&g, (Copy){NULL, NULL, 0});
    free(g.moves.slots);
    txb_free_frames(&g.cache);
    uint8_t *slack = claim(page, SLACK, 0);
    if (slack) memset(slack, 0, SLACK);
    return g.status;
}
