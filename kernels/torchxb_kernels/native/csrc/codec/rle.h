/* The rle codec on whole frames, tile by tile. Buffers end in SLACK, as isa.h describes. */
#ifndef TXB_RLE_H
#define TXB_RLE_H

#include "codec/kinds.h"

/* Encodes `frame` against `key`, or as a key if that is null; then the byte before `frame` must be
 * readable. Returns the bytes written, or 0 if they would be more than `limit`. */
size_t txb_rle_encode(const Isa *isa, uint8_t *out, size_t limit, const uint8_t *frame,
                      const uint8_t *key, size_t length);

/* The functions of kinds.h, for a key and for a delta. */
int txb_rle_decode(Workspace *workspace, uint8_t *frame, const uint8_t *base, const Record *record, size_t length);
int txb_rle_check(Workspace *workspace, const Record *record, size_t length);
void txb_rle_emit(Workspace *workspace, uint8_t *out, uint8_t *second_out, uint8_t *base, const Record *record,
                  size_t length, int streaming);

#endif
