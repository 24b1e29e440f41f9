/* Lists the jobs that decode a batch on a device. */
#include "pack/pack-walk.h"

typedef struct {
    uint8_t *bytes;
    size_t size, capacity;
} List;

typedef struct {
    const Picked *picked;
    Plan *plan;
    Page *page;
    List waiting[SECTIONS];
    Moves expanded;
} Planner;

/* A record's tiles, both here and in the device's copy. `at` is 0 if there is no such record. */
typedef struct {
    const uint8_t *bytes;
    int64_t at;
} Tiles;

/* Tiles go straight to the page. The other sections, which follow them there, wait in lists. */
ALWAYS_INLINE int add_job(Planner *p, int which, const void *job, size_t size, uint64_t length) {
    Section *section = &p->plan->sections[which];
    List *list = &p->waiting[which];
    section->jobs++;
    if (section->longest < length) section->longest = length;
    if (which == TILES) {
        uint8_t *bytes = claim(p->page, size, 0);
        if (bytes) memcpy(bytes, job, size);
        return 0;
    }
    if (list->size + size > list->capacity) {
        size_t capacity = list->capacity ? 2 * list->capacity : 4096;
        uint8_t *bytes = realloc(list->bytes, capacity);
        if (!bytes) return TXB_NO_MEMORY;
        list->bytes = bytes;
        list->capacity = capacity;
    }
    memcpy(list->bytes + list->size, job, size);
    list->size += size;
    return 0;
}

static Tiles tiles_of(const Planner *p, uint64_t at, const Record *record) {
    const Field *field = p->picked->field;
    uint64_t number = at >> field->shift, within = at - (number << field->shift);
    within += RECORD_HEADER + (record->key_at ? LINK_BYTES : 0);
    return (Tiles){record->payload, p->plan->places[number & field->mask] + (int64_t)within};
}

static void skip_tile(Tiles *tiles) {
    if (!tiles->at) return;
    const uint8_t *end = open_tile(tiles->bytes, TILE_BYTES).end;
    tiles->at += end - tiles->bytes;
    tiles->bytes = end;
}

/* `job` says where the frame goes. `parts` are by kind: raw, key and delta. */
ALWAYS_INLINE int list_tiles(Planner *p, int which, TileJob job, size_t length, Tiles *parts) {
    for (size_t start = 0;; start += TILE_BYTES) {
        job.start = (int64_t)start;
        job.length = (int64_t)smaller(TILE_BYTES, length - start);
        job.raw = parts[KIND_RAW].at ? parts[KIND_RAW].at + job.start : 0;
        job.key = parts[KIND_KEY].at;
        job.delta = parts[KIND_DELTA].at;
        int status = add_job(p, which, &job, sizeof job, (uint64_t)job.length);
        if (status || start + TILE_BYTES >= length) return status;
        skip_tile(&parts[KIND_KEY]);
        skip_tile(&parts[KIND_DELTA]);
    }
}

/* Finds a library's record its place in the scratch buffer. Returns 0 if memory ran out. */
static uint64_t expand_once(Planner *p, uint64_t at, const Record *record, size_t length) {
    Plan *plan = p->plan;
    uint64_t to = moved_to(&p->expanded, at);
    if (to) return to;
    to = plan->scratch_bytes;
    plan->scratch_bytes += round_up(length, ALIGNMENT);
    RecordJob job = {tiles_of(p, at, record).at, (int64_t)record->size, (int64_t)to, (int64_t)length};
    if (add_job(p, RECORDS + record->kind - KIND_LZ4, &job, sizeof job, length)) return 0;
    return note_move(&p->expanded, at, to) ? to : 0;
}

static int plan_frame(Planner *p, TileJob job, uint64_t at, const Record *record, size_t length) {
    Tiles parts[KIND_DELTA + 1] = {{NULL, 0}};
    Record key;
    if (at && record->kind > KIND_DELTA) {
        parts[KIND_RAW].at = (int64_t)expand_once(p, at, record, length);
        return parts[KIND_RAW].at ? list_tiles(p, COPIES, job, length, parts) : TXB_NO_MEMORY;
    }
    if (at) parts[record->kind] = tiles_of(p, at, record);
    if (at && record->key_at) {
        if (!read_key(p->picked->field, record->key_at, length, &key)) return TXB_CORRUPT;
        parts[key.kind] = tiles_of(p, record->key_at, &key);
    }
    return list_tiles(p, TILES, job, length, parts);
}

static int plan_item(Planner *p, size_t item) {
    const Field *field = p->picked->field;
    Stack stack;
    Record records[MAX_FRAMES];
    if (!read_stack(field, p->picked->refs[item], &stack)) return TXB_CORRUPT;
    for (size_t f = 0; f < stack.frames; f++) {
        if (!stack.at[f]) continue;
        if (!read_record(field, stack.at[f], stack.frame_bytes, &records[f])) return TXB_CORRUPT;
        if (!is_among(records[f].kind, p->picked->kinds)) {
            p->plan->is_declined[item] = 1;
            return 0;
        }
    }
    TileJob job = {.out = p->plan->outs[item], .chunk = (int64_t)(stack.frame_bytes / stack.chunks)};
    job.stride = stack.chunks > 1 ? job.chunk * (int64_t)stack.frames : job.chunk;
    int status = 0;
    for (size_t f = 0; f < stack.frames && !status; f++, job.out += job.chunk)
        status = plan_frame(p, job, stack.at[f], &records[f], stack.frame_bytes);
    return status;
}

int txb_plan(const Picked *picked, Plan *plan, Page *page) {
    Planner p = {.picked = picked, .plan = plan, .page = page};
    int status = 0;
    plan->scratch_bytes = FIRST_OFFSET;
    plan->sections[TILES].start = page->cursor = round_up(page->cursor, ALIGNMENT);
    for (size_t i = 0; i < picked->items && !status; i++) {
        if (picked->field->shift < GATHERED_SHIFT) fetch_ahead(picked, i); /* or it is in the cache */
        status = plan_item(&p, i);
    }
    for (int which = COPIES; which < SECTIONS; which++) {
        const List *list = &p.waiting[which];
        plan->sections[which].start = page->cursor;
        uint8_t *bytes = claim(page, round_up(list->size, ALIGNMENT), 0);
        if (bytes && list->size) memcpy(bytes, list->bytes, list->size);
        free(list->bytes);
    }
    free(p.expanded.slots);
    return status;
}
