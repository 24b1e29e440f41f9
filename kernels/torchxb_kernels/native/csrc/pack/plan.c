/* Finds the distinct frames and records of a batch, and brings the records to the device.
 *
 * Each step is a loop over what the step before found. Most of its time would go to misses of the
 * cache and the TLB, which overlap best if many prefetches are made in a row. */
#include "pack/plan.h"

enum { BURST = 128 }; /* prefetches in a row */

/* One place in the output. */
typedef struct {
    uint32_t frame;
    int64_t out;
} Use;

static uint32_t node_count(const Planner *p) { return (uint32_t)(p->nodes.size / sizeof(Node)); }
static uint32_t frame_count(const Planner *p) { return (uint32_t)(p->frames.size / sizeof(Frame)); }
static Frame *frame_of(const Planner *p, uint32_t number) { return (Frame *)p->frames.bytes + (number - 1); }

/* Asks the cache for the header of a stack or record, its links, and its first tile's header. */
ALWAYS_INLINE void prefetch_start(const Field *field, uint64_t at) {
    const uint8_t *start = locate(field, at, 1);
    if (!start) return;
    PREFETCH(start);
    PREFETCH(start + 24);
}

static uint32_t fail(Planner *p, int status) {
    p->status = status;
    return 0;
}

ALWAYS_INLINE uint32_t new_node(Planner *p, Source *source, uint64_t at, size_t length) {
    Node *node = extend(p, &p->nodes, sizeof *node);
    if (!node) return 0;
    /* Only these members are set, since clearing the whole node would take a tenth of the planning. */
    node->source = source, node->at = at, node->length = (uint32_t)length;
    node->record.kind = KIND_RAW;
    node->base = node->frame = 0;
    node->offset = node->decoded_at = 0;
    return node->same_as = node_count(p);
}

/* The slot that has this record's node, or else the empty one where it belongs. */
ALWAYS_INLINE uint32_t *slot_for(const Planner *p, const Source *source, uint64_t at, size_t length) {
    for (size_t i = hash(at + (uintptr_t)source);; i++) {
        uint32_t *slot = &p->slots[i & p->slot_mask];
        const Node *node = *slot ? node_of(p, *slot) : NULL;
        if (!node || (node->at == at && node->source == source && node->length == length)) return slot;
    }
}

/* Keeps the slots so empty, with this many nodes, that few searches take a second step. */
static int make_slots(Planner *p, size_t nodes) {
    size_t count = 64;
    while (count < 4 * nodes) count *= 2;
    free(p->slots);
    p->slots = calloc(count, sizeof *p->slots), p->slot_mask = count - 1;
    for (uint32_t n = 1; p->slots && n <= node_count(p); n++)
        *slot_for(p, node_of(p, n)->source, node_of(p, n)->at, node_of(p, n)->length) = n;
    return p->slots != NULL;
}

ALWAYS_INLINE uint32_t node_at(Planner *p, Source *source, uint64_t at, size_t length) {
    if (2 * (size_t)node_count(p) >= p->slot_mask && !make_slots(p, 2 * (size_t)node_count(p))) return fail(p, TXB_NO_MEMORY);
    uint32_t *slot = slot_for(p, source, at, length);
    return *slot ? *slot : (*slot = new_node(p, source, at, length));
}

ALWAYS_INLINE void use_frame(Planner *p, uint32_t node, size_t length, int64_t chunk, int64_t stride, int64_t out) {
    uint32_t number = node ? node_of(p, node)->frame : 0;
    Frame *frame = number ? frame_of(p, number) : NULL;
    if (!frame || frame->target.place_count == MOST_PLACES || frame->target.chunk != chunk ||
        frame->target.stride != stride) {
        if (!(frame = extend(p, &p->frames, sizeof *frame))) return;
        *frame = (Frame){node, (uint32_t)length, {.chunk = chunk, .stride = stride}};
        number = frame_count(p);
        if (node) node_of(p, node)->frame = number;
    }
    frame->target.place_count++;
    Use *use = extend(p, &p->uses, sizeof *use);
    if (use) *use = (Use){number, out - p->origin};
}

void txb_plan_items(Planner *p, Source *source, const int64_t *refs, size_t count, int64_t out) {
    const Field *field = &source->field;
    const size_t usual_nodes = 8 * smaller(count, 1024);
    Stack stack;
    if (!p->slots && !(make_slots(p, usual_nodes) && reserve_list(&p->nodes, usual_nodes * sizeof(Node)) &&
                       reserve_list(&p->frames, usual_nodes * sizeof(Frame))))
        p->status = TXB_NO_MEMORY;
    for (size_t i = 0; i < count && !p->status; i++, out += (int64_t)field->item_bytes) {
        for (size_t ahead = i; i % BURST == 0 && ahead < smaller(count, i + BURST); ahead++)
            prefetch_start(field, (uint64_t)refs[ahead]);
        if (!read_stack(field, refs[i], &stack)) p->status = TXB_CORRUPT;
        p->has_filters |= is_filtered(&stack);
        int64_t chunk = (int64_t)(stack.frame_bytes / stack.chunks);
        int64_t stride = stack.chunks > 1 ? chunk * (int64_t)stack.frames : chunk;
        for (size_t f = 0; f < stack.frames && !p->status; f++) {
            uint32_t node = stack.at[f] ? node_at(p, source, stack.at[f], stack.frame_bytes) : 0;
            use_frame(p, node, stack.frame_bytes, chunk, stride, out + (int64_t)f * chunk);
        }
    }
}

static uint8_t *claim_aligned(Page *page, size_t size, uint64_t *at) {
    *at = page->cursor = round_up(page->cursor, ALIGNMENT);
    return claim(page, size, 0);
}

uint8_t *txb_plan_bytes(Planner *p, size_t size, int64_t out) {
    uint64_t at;
    uint8_t *bytes = claim_aligned(p->page, size, &at);
    for (size_t done = 0; done < size && !p->status; done += MOST_PLAIN_BYTES) {
        size_t length = smaller(size - done, MOST_PLAIN_BYTES);
        uint32_t node = new_node(p, NULL, 0, length);
        if (node) node_of(p, node)->offset = (int64_t)(at + done);
        use_frame(p, node, length, (int64_t)length, (int64_t)length, out + (int64_t)done);
    }
    return bytes;
}

/* The first node that holds the same root as this one. */
static uint32_t first_copy(Planner *p, uint32_t number) {
    const Node *node = node_of(p, number);
    uint64_t *known = entry_for(&p->roots_by_digest, node->record.digest);
    if (!known) return fail(p, TXB_NO_MEMORY);
    const Node *first = *known ? node_of(p, (uint32_t)*known) : NULL;
    if (!first || first->source != node->source || first->length != node->length ||
        !is_same_root(&first->record, &node->record))
        *known = number;
    return (uint32_t)*known;
}

/* Returns whether the device decodes every record. The list grows as the bases are found. */
static int read_nodes(Planner *p) {
    int is_known = 1;
    for (uint32_t n = 1, ahead = 1; n <= node_count(p) && !p->status; n++) {
        for (uint32_t end = n == ahead ? (uint32_t)smaller(node_count(p) + 1, n + BURST) : 0; ahead < end; ahead++)
            if (node_of(p, ahead)->source) prefetch_start(&node_of(p, ahead)->source->field, node_of(p, ahead)->at);
        Node *node = node_of(p, n);
        if (!node->source) continue;
        if (!read_record(&node->source->field, node->at, node->length, &node->record)) return (int)fail(p, TXB_CORRUPT);
        if (!is_among(node->record.kind, p->kinds)) {
            node->source->unknown_kinds |= KIND_BIT(node->record.kind);
            is_known = 0;
        }
        if (node->record.digest) node->same_as = first_copy(p, n);
        if (node->record.base_at) {
            uint32_t base = node_at(p, node->source, node->record.base_at, node->length);
            node_of(p, n)->base = base;
        }
    }
    return is_known && !p->status;
}

static void fetch_node(Planner *p, Node *node) {
    uint64_t address = (uintptr_t)node->record.payload, first = address - address % SECTOR_BYTES;
    uint64_t end = (address + node->record.size + SECTOR_BYTES - 1) / SECTOR_BYTES * SECTOR_BYTES;
    node->offset = (int64_t)(p->scratch_end + (address - first));
    p->fetched_bytes += end - first;
    for (FetchJob *job; first < end && (job = extend(p, &p->fetches, sizeof *job)); first += MOST_FETCH_BYTES) {
        *job = (FetchJob){(int64_t)first, (int64_t)p->scratch_end, (int64_t)smaller(end - first, MOST_FETCH_BYTES)};
        p->scratch_end += (uint64_t)job->size;
    }
}

/* Gives each record its offset on the device. */
static void place_nodes(Planner *p) {
    Copier copier = {0};
    for (uint32_t n = 1; n <= node_count(p); n++) {
        Node *node = node_of(p, n);
        if (!node->source || node->same_as != n) continue;
        const Source *source = node->source;
        size_t row = (size_t)(node->at >> source->field.shift) & source->field.mask;
        uint64_t page_address = source->field.table[row].address;
        if (source->is_resident) {
            node->offset = source->places[row] - p->origin + (int64_t)((uintptr_t)node->record.payload - page_address);
        } else if (source->places && (uint64_t)source->places[row] == page_address) {
            fetch_node(p, node);
        } else {
            node->offset = (int64_t)p->page->cursor;
            p->staged_bytes += node->record.size;
            uint8_t *to = claim(p->page, node->record.size, 0);
            if (to) copy_soon(&copier, to, node->record.payload, node->record.size);
        }
    }
    finish_copies(&copier);
}

/* Writes the places of each frame side by side, by a counting sort. */
static void write_places(Planner *p) {
    const Use *uses = (const Use *)p->uses.bytes;
    size_t count = p->uses.size / sizeof *uses;
    uint64_t end;
    int fits = claim_aligned(p->page, count * sizeof(int64_t), &end) != NULL;
    for (uint32_t f = 1; f <= frame_count(p); f++) {
        Target *target = &frame_of(p, f)->target;
        target->places = (int64_t)(end += (uint64_t)target->place_count * sizeof(int64_t));
    }
    while (count--) {
        int64_t at = frame_of(p, uses[count].frame)->target.places -= (int64_t)sizeof(int64_t);
        if (fits) store64(p->page->bytes + at, (uint64_t)uses[count].out);
    }
}

/* Fills the end of `chain` with a frame's records, the key first. Returns how many there are. */
static int chain_of(Planner *p, const Frame *frame, Node *chain[MAX_CHAIN]) {
    int count = 0;
    for (uint32_t n = frame->node; n; n = chain[MAX_CHAIN - count]->base) {
        Node *node = node_of(p, node_of(p, n)->same_as);
        if (count == MAX_CHAIN || (count && !may_be_base(&node->record, &chain[MAX_CHAIN - count]->record)))
            return (int)fail(p, TXB_CORRUPT);
        chain[MAX_CHAIN - ++count] = node;
    }
    return count;
}

static void list_jobs(Planner *p) {
    enum { TILES_AHEAD = 3, FRAMES_A_TILE = 4 };
    Node *chain[MAX_CHAIN];
    if (!reserve_list(&p->sections[KIND_KEY].jobs, frame_count(p) * sizeof(TileJob))) p->status = TXB_NO_MEMORY;
    for (uint32_t f = 1; f <= frame_count(p) && !p->status; f++) {
        /* Each tile's header says where the next one is, so a frame is visited once for each. */
        for (uint32_t tile = 1; tile <= TILES_AHEAD; tile++) {
            uint32_t later = f + (TILES_AHEAD + 1 - tile) * FRAMES_A_TILE;
            const Frame *frame = later <= frame_count(p) ? frame_of(p, later) : NULL;
            if (frame && frame->node && frame->length > TILE_BYTES) txb_prefetch_tile(node_of(p, frame->node), tile);
        }
        int count = chain_of(p, frame_of(p, f), chain);
        if (!p->status) txb_add_jobs(p, frame_of(p, f), chain + MAX_CHAIN - count, count);
    }
}

/* Returns where the list starts in the page. */
static uint64_t write_list(Page *page, const List *list) {
    uint64_t at;
    uint8_t *bytes = claim_aligned(page, list->size, &at);
    if (bytes && list->size) memcpy(bytes, list->bytes, list->size);
    return at;
}

int txb_plan_finish(Planner *p) {
    p->scratch_end = round_up(p->page->size, ALIGNMENT);
    if (read_nodes(p)) {
        place_nodes(p);
        write_places(p);
        list_jobs(p);
    }
    for (Section *section = p->sections; section < p->sections + KIND_COUNT; section++) {
        if (section->count) section->start = write_list(p->page, &section->jobs);
        free(section->jobs.bytes);
    }
    p->fetches_start = write_list(p->page, &p->fetches);
    free(p->nodes.bytes), free(p->frames.bytes), free(p->uses.bytes), free(p->fetches.bytes);
    free(p->slots), free(p->roots_by_digest.entries);
    return p->status;
}
