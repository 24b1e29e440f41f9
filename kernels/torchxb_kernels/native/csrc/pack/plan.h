/* Lists the jobs that decode a batch on a device. Note [Plans] in plan.py explains it, and that file
 * describes the jobs' fields and has the same constants. */
#ifndef TXB_PLAN_H
#define TXB_PLAN_H

#include "pack/walk.h"

enum { MOST_PLACES = 16, SECTOR_BYTES = 32, MOST_FETCH_BYTES = 4096, MOST_PLAIN_BYTES = 1 << 30 };

/* Where a frame's bytes go. Every job that writes the output starts with this. */
typedef struct {
    int64_t places, place_count, chunk, stride;
} Target;

typedef struct {
    Target target;
    int64_t start, length, raw, key, deltas[MAX_CHAIN - 1];
} TileJob;

typedef struct {
    Target target;
    int64_t start, rows, columns, channels, row_step, column_step, channel_step, tiles[MAX_CHAIN];
} PixelJob;

typedef struct {
    int64_t source, size, out, length;
} RecordJob;

typedef struct {
    int64_t address, out, size;
} FetchJob;

typedef struct {
    List jobs;
    size_t start, count, longest, most_places, most_records;
} Section;

typedef struct {
    Field field;
    const int64_t *places; /* may be null */
    int is_resident;
    unsigned unknown_kinds; /* the planner adds to this */
} Source;

/* A record that the batch reads. Nodes refer to each other by number, from 1; 0 is none. */
typedef struct {
    Source *source; /* null for a plain column */
    uint64_t at;
    Record record;
    uint32_t length;    /* of its frame */
    uint32_t base;      /* the node that `record.base_at` leads to */
    uint32_t same_as;   /* the node to read in its place: itself, or an earlier copy of its root */
    uint32_t frame;     /* its newest Frame */
    int64_t offset;     /* of its payload, as the device sees it */
    int64_t decoded_at; /* in scratch, once a library has a job for it */
} Node;

/* A frame that is decoded once, and stored in each of its places. */
typedef struct {
    uint32_t node, length; /* no node means zeros */
    Target target;
} Frame;

/* Start with zeros, and set the first three fields. */
typedef struct {
    Page *page;
    unsigned kinds;
    int64_t origin;
    List nodes, frames, uses, fetches;
    uint32_t *slots; /* a hash table of the nodes' numbers */
    size_t slot_mask;
    Map roots_by_digest;
    Section sections[KIND_COUNT];
    uint64_t scratch_end, fetches_start, fetched_bytes, staged_bytes;
    int has_filters;
    int status; /* 0, or the first negative error */
} Planner;

/* Asks that item `i` be written at `out + i * item_bytes`. `source` must outlive the planner. */
void txb_plan_items(Planner *planner, Source *source, const int64_t *refs, size_t count, int64_t out);

/* Asks that `size` bytes be written at `out`. Returns where to put them, or null if they do not fit. */
uint8_t *txb_plan_bytes(Planner *planner, size_t size, int64_t out);

/* Writes the plan to the page, and frees all that the planner holds. Returns its status. Like the
 * decoder, it trusts that tiles are valid. */
int txb_plan_finish(Planner *planner);

/* The rest is what plan.c and jobs.c share. */

static inline Node *node_of(const Planner *p, uint32_t number) { return (Node *)p->nodes.bytes + (number - 1); }

/* Room for one more element. Null means that memory ran out, which the planner's status then says. */
ALWAYS_INLINE void *extend(Planner *p, List *list, size_t size) {
    void *element = append_to(list, size);
    if (!element) p->status = TXB_NO_MEMORY;
    return element;
}

/* Lists the jobs for a frame, given its records from the key to its own. Zeros have no record. */
void txb_add_jobs(Planner *p, const Frame *frame, Node *const *chain, int count);

/* Asks the cache for the header of a record's tile. */
void txb_prefetch_tile(const Node *node, size_t tile);

#endif
