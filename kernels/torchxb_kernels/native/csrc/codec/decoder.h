/* Decodes batches of observations from pages, and checks pages that come from outside. */
#ifndef TXB_DECODER_H
#define TXB_DECODER_H

#include "codec/records.h"

enum { MAX_COLUMNS = 2 };

/* Observation `refs[c][i]` goes to item `i` of `outs[c]`. */
typedef struct {
    size_t columns, items;
    const int64_t *refs[MAX_COLUMNS];
    uint8_t *outs[MAX_COLUMNS];
    int streaming; /* whether to write with stores that bypass the processor's cache */
    Expand expand;
    void *context;
    uint8_t *deferred; /* if not null, an item that needs `expand` is skipped and flagged here */
} Batch;

static inline Batch part_of(const Batch *whole, const Field *field, size_t start, size_t stop) {
    Batch part = *whole;
    part.items = stop - start;
    if (part.deferred) part.deferred += start;
    for (size_t c = 0; c < part.columns; c++) {
        part.refs[c] += start;
        part.outs[c] += start * field->item_bytes;
    }
    return part;
}

/* Decodes the parts of the batch that `next_part` gives until it returns 0, or all if that is null. Returns 0
 * or a negative error. Payloads are trusted: the encoder made them, or txb_check passed them. */
int txb_decode_parts(const Isa *isa, const Field *field, const Batch *batch,
                     int (*next_part)(void *parts, size_t *start, size_t *stop), void *parts);

static inline int txb_decode(const Isa *isa, const Field *field, const Batch *batch) {
    return txb_decode_parts(isa, field, batch, NULL, NULL);
}

/* Returns the index of the first reference that is unsafe to decode or reads more than `span` bytes
 * back, `count` if there is none, or a negative error. */
ptrdiff_t txb_check(const Field *field, const int64_t *refs, size_t count, uint64_t span, Expand expand,
                    void *context);

#endif
