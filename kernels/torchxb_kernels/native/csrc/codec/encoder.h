/* Turns observations into a block of stacks and records, sharing frames with each stream's last
 * observation. reference/encoder.py is the same algorithm, and gives the same bytes. */
#ifndef TXB_ENCODER_H
#define TXB_ENCODER_H

#include "codec/frame-encoder.h"

/* How an observation splits into frames, and where they lie in the arrays that arrive. */
typedef struct {
    size_t frames, axis;
    size_t run;   /* in memory the frames take turns, this many bytes each */
    size_t chunk; /* a frame in C order: chunks of this size, at these extents and strides */
    size_t dims, extents[MAX_DIMS], strides[MAX_DIMS];
} Split;

/* `EncoderConfig.extend_filter` in interface.py. Returns 1 if it changed `filter`, or else 0 or a negative error. */
typedef int (*ExtendFilter)(void *context, OwnFilter *filter, const uint8_t *frame, size_t length);

typedef struct {
    const Isa *isa;
    size_t streams, item_bytes, page_bytes;
    uint64_t reach; /* how far back from the cursor an observation may refer */
    Codec codec;
    Split split;
    OwnFilter *filter; /* null if there is none. It must outlive the encoder. */
    ExtendFilter extend; /* takes the codec's context */
} EncoderConfig;

/* A stack or a record that was copied: a row of `Moved.copies` in interface.py. */
typedef struct {
    uint64_t from, to, needs;
} Copied;

/* The StoredKey of interface.py. */
typedef struct {
    size_t stream;
    const uint8_t *frame;
    size_t length;
    Link link;
    int is_pixel;
    uint64_t standalone_bytes;
} StoredKey;

typedef struct Encoder Encoder;

Encoder *txb_encoder_new(const EncoderConfig *config);
void txb_encoder_free(Encoder *encoder);

/* Starts a block at `head`. If the last block does not end there, it was never committed, and
 * everything that the encoder remembers is dropped. */
const Block *txb_encoder_begin(Encoder *encoder, uint64_t head);

/* Starts a stream afresh, with a key that is stored already. Returns 0 or a negative error. */
int txb_encoder_resume(Encoder *encoder, const StoredKey *key);

/* Adds an observation to the block. Returns the offset of its stack, or a negative error. */
int64_t txb_encoder_add(Encoder *encoder, size_t stream, const uint8_t *observation);

/* Note [Drafts]
 * Streams share their roots and one block, so their items must be added in order. But most of the time goes
 * into comparing and copying an observation and running a codec, which depend only on the item's own stream
 * and on the root that it is likely to choose. So threads first do that for a *wave* of items from different
 * streams, and the items are then added in order. An add takes from its draft only what it would have
 * worked out itself, so the bytes are the same with drafts and without. */

/* Makes room for the drafts of a wave, and returns its length: how many of these items come before the first
 * whose stream is in the wave already, at most. `spacing` is added to an item's stream for its second draft,
 * if that is not 0. */
size_t txb_encoder_plan_wave(Encoder *encoder, const int64_t *streams, size_t count, size_t spacing);

/* Drafts a stream's next observation in the wave, which must then be added. Several threads may do this at
 * once, each for its own streams. */
void txb_encoder_draft(const Encoder *encoder, size_t stream, const uint8_t *observation);

/* Drops what the encoder remembers of the offsets before `floor`, whose pages are about to go. */
void txb_encoder_forget_before(Encoder *encoder, uint64_t floor);

/* See `Encoder.relocate` in interface.py. `copies` are sorted by where they came from. */
void txb_encoder_relocate(Encoder *encoder, const Copied *copies, size_t count, uint64_t head, uint64_t end);

#endif
