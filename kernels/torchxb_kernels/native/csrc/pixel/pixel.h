/* The pixel codec on whole frames. Frames and payloads are followed by SLACK bytes, as in isa.h.
 * reference/pixel.py gives the same bytes. */
#ifndef TXB_PIXEL_H
#define TXB_PIXEL_H

#include "codec/kinds.h"
#include "pixel/tiles.h"

/* Encodes `frame` against `base`, or as a key if that is null. Returns the bytes written, or 0 if
 * they would be more than `limit`. */
size_t txb_pixel_encode(const Isa *isa, uint8_t *out, size_t limit, const uint8_t *frame, const uint8_t *base,
                        size_t length, Image image);

/* The `decode` and `check` of kinds.h. */
int txb_pixel_decode(Workspace *workspace, uint8_t *frame, const uint8_t *base, const Record *record,
                     size_t length);
int txb_pixel_check(Workspace *workspace, const Record *record, size_t length);

#endif
