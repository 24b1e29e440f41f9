/* Writes each new frame as a record: chooses its codec, and whether it is a delta, a key or a root.
 * reference/frame_encoder.py explains the choices, and gives the same bytes. */
#ifndef TXB_FRAME_ENCODER_H
#define TXB_FRAME_ENCODER_H

#include "codec/block.h"
#include "simd/isa.h"

/* Compresses with a library. Returns the size, 0 if that is over `limit`, or a negative error. */
typedef ptrdiff_t (*Compress)(void *context, uint8_t *out, size_t limit, const uint8_t *frame,
                              size_t length);

typedef struct {
    int kind;    /* KIND_RAW, KIND_KEY for rle, KIND_PIXEL_KEY for pixel, or the kind that `compress` makes */
    int is_auto; /* whether a stream may change between rle and pixel */
    Image image; /* for pixel */
    Compress compress;
    void *context;
} Codec;

/* A stored frame, and the oldest offset that decoding it reads. Both are 0 for a frame of zeros. */
typedef struct {
    uint64_t at, needs;
} Link;

/* What one stream's next frame is encoded with. Point `key` at a padded buffer, and zero the rest. */
typedef struct {
    uint8_t *key;
    Link key_link; /* zeros if there is no key */
    int key_is_pixel, has_switched;
    uint64_t standalone_bytes; /* about the size that the key would have with no base */
    uint64_t spent, records;   /* the bytes and the number of the key and its deltas so far */
    uint64_t misses;           /* how many frames in a row were near to no key and no root */
    uint64_t frames, window_spent, window_frames; /* in all, and since `auto` last compared codecs */
} History;

typedef struct {
    uint8_t *memory; /* holds the frame, at first_buffer; null if the slot is empty */
    uint64_t at;     /* of the latest copy, or 0 if none may be linked to */
    uint64_t added, last_used; /* by the encoder's `clock` */
    size_t size;
    int is_pixel;
} Root;

enum { MAX_ROOTS = 8 };

/* One run of a codec, which depends on nothing but these arguments. */
typedef struct {
    int is_pixel;
    const uint8_t *frame, *base;
    uint64_t base_added, limit; /* `base_added` is that of a root, whose memory may be used again; or else 0 */
    size_t size;                /* 0 if it was above the limit */
} Trial;

/* The runs that writing a frame is likely to need: see Note [Drafts]. Only the last can have a size. */
typedef struct {
    uint8_t *payload; /* a padded buffer, with that run's result */
    size_t count;
    Trial trials[3];
} FrameDraft;

/* Set the first six members, and zero the rest. */
typedef struct {
    const Isa *isa;
    Codec codec;
    size_t length;    /* of a stored frame */
    uint64_t reach;   /* how far back from the block's end an observation may refer */
    Block *block;     /* where the records go */
    uint8_t *payload; /* a padded buffer for a frame, as it is before any filter */
    Root roots[MAX_ROOTS];
    uint64_t clock;
    const FrameDraft *draft; /* for the frame that is being written, or null */
} FrameEncoder;

/* Appends a record for `frame`, which is in a padded buffer. Returns 0 or a negative error. */
int txb_write_frame(FrameEncoder *encoder, History *history, const uint8_t *frame, Link *link);

/* Adds to a draft that has no trials. It changes nothing else, so several threads may do this at once. */
void txb_draft_frame(const FrameEncoder *encoder, const History *history, const uint8_t *frame, FrameDraft *draft);

int txb_write_raw(FrameEncoder *encoder, const uint8_t *bytes, size_t size, Link *link);

/* Appends a frame that the filter cannot hold, as an rle key that nothing else is encoded against. */
int txb_write_unfiltered(FrameEncoder *encoder, const uint8_t *frame, size_t length, Link *link);

/* The roots that lie before `floor` will be written again before their next use. */
void txb_forget_roots_before(FrameEncoder *encoder, uint64_t floor);

void txb_free_roots(FrameEncoder *encoder);

#endif
