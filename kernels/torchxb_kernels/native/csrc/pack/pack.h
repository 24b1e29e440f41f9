/* Gathers a batch into one page. See Note [Gathered pages] in plan.py, which has the same constants. */
#ifndef TXB_PACK_H
#define TXB_PACK_H

#include "codec/decoder.h"

enum { FIRST_OFFSET = 64, ALIGNMENT = 64 };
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

/* Returns 0 or a negative error. Like txb_decode, it trusts that tiles are valid. */
int txb_gather(const Isa *isa, const Picked *picked, Gathered *gathered, Page *page);

#endif
