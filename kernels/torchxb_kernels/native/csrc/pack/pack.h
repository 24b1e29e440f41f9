/* Gathers batches and plans them for a device. plan.py explains both, and has the same constants. */
#ifndef TXB_PACK_H
#define TXB_PACK_H

#include "codec/decoder.h"

enum { FIRST_OFFSET = 64, ALIGNMENT = 64, GATHERED_SHIFT = 44 };
#define MOST_LINK ((uint64_t)1 << 31)

/* The items of a batch, and a bit for each kind of record that its reader takes. */
typedef struct {
    const Field *field;
    const int64_t *refs;
    size_t items;
    unsigned kinds;
} Picked;

/* The cursor may pass the end: the bytes are then only counted. */
typedef struct {
    uint8_t *bytes;
    uint64_t size, cursor;
} Page;

typedef struct {
    int64_t *refs;
    Expand expand;
    void *context;
} Gathered;

typedef struct {
    int64_t out, start, length, chunk, stride, raw, key, delta;
} TileJob;

typedef struct {
    int64_t source, size, out, length;
} RecordJob;

typedef struct {
    unsigned long long start, jobs, longest;
} Section;

/* The jobs for kind KIND_LZ4 + n are in section RECORDS + n. */
enum { TILES, COPIES, RECORDS, SECTIONS = RECORDS + KIND_GZIP + 1 - KIND_LZ4 };

typedef struct {
    const int64_t *places, *outs;
    uint8_t *is_declined; /* for each item; zeros at first */
    Section sections[SECTIONS];
    uint64_t scratch_bytes;
} Plan;

/* Both return 0 or a negative error. Like txb_decode, they trust tiles. */
int txb_gather(const Isa *isa, const Picked *picked, Gathered *gathered, Page *page);
int txb_plan(const Picked *picked, Plan *plan, Page *page);

#endif
