/* Copies stacks and their records into a field's pages. `HostKernels.move` describes it, and
 * reference/mover.py gives the same bytes. */
#ifndef TXB_MOVE_H
#define TXB_MOVE_H

#include "codec/encoder.h"
#include "pack/walk.h"

typedef struct {
    const Field *source;
    uint64_t head, cursor, reach;
    unsigned shift;
    const Page *outs; /* one for each page from the head's on; with too few, bytes are only counted */
    size_t out_count;
    List copies; /* of Copied */
    Map newest;  /* from an offset in the source to where its newest copy ends in `copies` */
    int status;
} Mover;

/* Records a copy, which later items may link to. Returns it, or null with `status` set. */
const Copied *txb_mover_note(Mover *mover, Copied copy);

/* Returns the stack's new offset, or 0 with `status` set. */
uint64_t txb_mover_move(Mover *mover, uint64_t ref);

void txb_mover_free(Mover *mover);

#endif
