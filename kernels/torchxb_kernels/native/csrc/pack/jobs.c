/* Cuts a frame into the jobs of its codec. A codec that a device decodes has a function here. */
#include "pack/plan.h"
#include "pixel/tiles.h"

ALWAYS_INLINE void *new_job(Planner *p, int kind, size_t size, size_t length, const Frame *frame, int records) {
    Section *section = &p->sections[kind];
    size_t places = (size_t)frame->target.place_count;
    section->count++;
    if (section->longest < length) section->longest = length;
    if (section->most_places < places) section->most_places = places;
    if (section->most_records < (size_t)records) section->most_records = (size_t)records;
    return extend(p, &section->jobs, size);
}

/* `chain` has only rle records. If they are over a raw frame, that is at `raw`. */
static void add_tile_jobs(Planner *p, int section, const Frame *frame, int64_t raw, Node *const *chain, int count) {
    size_t passed[MAX_CHAIN] = {0};
    for (size_t start = 0; start < frame->length; start += TILE_BYTES) {
        size_t length = smaller(TILE_BYTES, frame->length - start);
        TileJob *job = new_job(p, section, sizeof *job, length, frame, count);
        if (!job) return;
        *job = (TileJob){.target = frame->target, .start = (int64_t)start, .length = (int64_t)length};
        job->raw = raw ? raw + job->start : 0;
        for (int r = 0; r < count; r++) {
            const uint8_t *tiles = chain[r]->record.payload;
            if (start) passed[r] = (size_t)(open_tile(tiles + passed[r], TILE_BYTES).end - tiles);
            *(raw ? &job->deltas[r] : r ? &job->deltas[r - 1] : &job->key) = chain[r]->offset + (int64_t)passed[r];
        }
    }
}

static void add_pixel_jobs(Planner *p, const Frame *frame, Node *const *chain, int count) {
    const Image image = read_image(chain[0]->record.payload);
    PixelJob job = {.target = frame->target, .channels = (int64_t)image.channels};
    job.column_step = image.interleaved ? job.channels : 1;
    job.channel_step = image.interleaved ? 1 : (int64_t)(image.height * image.width);
    job.row_step = (int64_t)image.width * job.column_step;
    size_t passed[MAX_CHAIN] = {0};
    for (TilePlace place = first_tile(image); place.start < frame->length; next_tile(&place)) {
        job.start = (int64_t)place.start, job.rows = (int64_t)place.rows, job.columns = (int64_t)place.columns;
        for (int r = 0; r < count; r++) {
            size_t at = IMAGE_HEADER + passed[r], size = load16(chain[r]->record.payload + at);
            job.tiles[r] = size ? chain[r]->offset + (int64_t)(at + TILE_SIZE_BYTES) : 0;
            passed[r] += TILE_SIZE_BYTES + size;
        }
        PixelJob *listed = new_job(p, KIND_PIXEL_KEY, sizeof job, place.rows, frame, count);
        if (!listed) return;
        *listed = job;
    }
}

/* A library decodes the record to scratch, and the frame is copied from there. */
static void add_library_jobs(Planner *p, const Frame *frame, Node *node) {
    if (!node->decoded_at) {
        RecordJob *job = new_job(p, node->record.kind, sizeof *job, frame->length, frame, 1);
        if (!job) return;
        node->decoded_at = (int64_t)round_up(p->scratch_end, ALIGNMENT);
        p->scratch_end = (uint64_t)node->decoded_at + frame->length;
        *job = (RecordJob){node->offset, (int64_t)node->record.size, node->decoded_at, frame->length};
    }
    /* With an origin, all offsets count from the landing tensor, so these need no launch of their own. */
    add_tile_jobs(p, p->origin ? KIND_KEY : KIND_RAW, frame, node->decoded_at, NULL, 0);
}

static int is_rle(int kind) { return kind == KIND_KEY || kind == KIND_DELTA || kind == KIND_ROOT; }
static int is_pixel(int kind) { return kind == KIND_PIXEL_KEY || kind == KIND_PIXEL_DELTA || kind == KIND_PIXEL_ROOT; }

void txb_add_jobs(Planner *p, const Frame *frame, Node *const *chain, int count) {
    int kind = count ? chain[0]->record.kind : KIND_KEY;
    if (kind == KIND_RAW) add_tile_jobs(p, KIND_KEY, frame, chain[0]->offset, chain + 1, count - 1);
    else if (is_rle(kind)) add_tile_jobs(p, KIND_KEY, frame, 0, chain, count);
    else if (is_pixel(kind)) add_pixel_jobs(p, frame, chain, count);
    else add_library_jobs(p, frame, chain[0]);
}

void txb_prefetch_tile(const Node *node, size_t tile) {
    const uint8_t *at = node->record.payload;
    if (is_rle(node->record.kind) && tile * TILE_BYTES < node->length) {
        while (tile--) at = open_tile(at, TILE_BYTES).end;
        PREFETCH(at);
    } else if (is_pixel(node->record.kind)) {
        const uint8_t *end = at + node->record.size;
        for (at += IMAGE_HEADER; tile-- && at < end;) at += TILE_SIZE_BYTES + load16(at);
        PREFETCH(at);
    }
}
