/* The rle codec on whole frames, tile by tile. Buffers end in SLACK, as isa.h describes. */
#ifndef TXB_RLE_H
#define TXB_RLE_H

#include "simd/isa.h"

/* Encodes `frame` against `key`, or as a key if that is null; then the byte before `frame` must be
 * readable. Returns the bytes written, or 0 if they would be more than `limit`. */
size_t txb_rle_encode(const Isa *isa, uint8_t *out, size_t limit, const uint8_t *frame,
                      const uint8_t *key, size_t length);

/* Decodes tiles that are known to be sound: a key's, or a delta's over a copy of its key. */
void txb_rle_decode(const Isa *isa, uint8_t *frame, const uint8_t *tiles, size_t length, int is_key);

/* Decodes a sound delta straight to a stack, as the `emit` of isa.h does a tile. */
void txb_rle_emit(const Isa *isa, uint8_t *stack, uint8_t *twin, uint8_t *key, const uint8_t *tiles,
                  size_t length, int streaming);

/* Whether `size` bytes from anywhere are tiles that decode safely to `length` bytes. */
int txb_rle_is_sound(const uint8_t *tiles, size_t size, size_t length, int is_key);

#endif
