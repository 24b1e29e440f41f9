/* The inner loops, once for each instruction set. All of them give the same bytes. */
#ifndef TXB_ISA_H
#define TXB_ISA_H

#include "codec/filter.h"
#include "compiler.h"
#include "format.h"
#include "pixel/tiles.h"
#include "simd/output-prefetch.h"

/* A tile's masks and literals while it is being encoded. */
typedef struct {
    uint64_t block_mask[TILE_BYTES / 64 / 64];
    uint8_t group_masks[TILE_BYTES / 64 + SLACK];
    uint8_t byte_masks[TILE_BYTES / 8 + SLACK];
    uint8_t literals[TILE_BYTES + SLACK];
    size_t blocks, groups, bytes;
} TileParts;

/* The pixel codec's loops. Frames and outputs are followed by SLACK bytes, as for Isa. */
typedef struct {
    /* Encodes a tile against `base`, or as a key's if that is null. Returns its size, and writes
     * nothing if that is above `limit`. */
    size_t (*encode_tile)(uint8_t *out, size_t limit, const uint8_t *frame, const uint8_t *base,
                          const TilePlace *place);
    /* Decodes a valid tile whose size is not 0: a key's, or a delta's over a copy of its base. */
    void (*decode_tile)(uint8_t *frame, const uint8_t *tile, size_t size, const TilePlace *place, int is_key,
                        OutputPrefetch *ahead);
} PixelLoops;

/* One filter's loops, for frames of `count` numbers. They stay within both frames. */
typedef struct {
    /* Returns 0 if the filter cannot hold the frame. Unless `last` is null, `stored` has the result for that
     * frame already, so what has not changed may be skipped. */
    int (*apply)(uint8_t *stored, const uint8_t *frame, const uint8_t *last, size_t count, const Filter *filter);
    void (*undo)(uint8_t *frame, const uint8_t *stored, size_t count, const Filter *filter, int streaming);
    int can_stream; /* whether `undo` heeds `streaming`, and writes past the cache */
} FilterLoops;

/* These functions may read SLACK bytes past a tile, a frame or a record, and may write as many past
 * a `frame` that is their output. A `stack` is the user's own array, so they stay within it. */
typedef struct {
    const char *name;
    /* Marks the bytes of `frame` that differ from `base`, and those in `forced` of the first 64. */
    void (*mark)(TileParts *parts, const uint8_t *frame, const uint8_t *base, size_t length,
                 uint64_t forced);
    /* Decodes a key tile: each literal fills up to the next mark. */
    void (*fill_runs)(uint8_t *frame, const Tile *tile, size_t length, OutputPrefetch *ahead);
    /* Writes a delta tile's literals over its key. */
    void (*patch)(uint8_t *frame, const Tile *tile, size_t length, OutputPrefetch *ahead);
    /* Counts the bytes that differ, in whole blocks of 64 only. It may stop once it reaches `enough`. */
    size_t (*count_differing)(const uint8_t *a, const uint8_t *b, size_t length, size_t enough);
    /* Whether two stacks agree wherever the repeating `mask` is set. */
    int (*equal_under_mask)(const uint8_t *a, const uint8_t *b, size_t length, const uint8_t *mask,
                            size_t mask_length);
    /* Copies `count` chunks that lie `stride` apart in a stack to consecutive bytes. */
    void (*deinterleave)(uint8_t *frame, const uint8_t *stack, size_t count, size_t chunk, size_t stride);
    /* Writes `count` chunks of each frame to a stack, the frames taking turns. */
    void (*interleave)(uint8_t *stack, const uint8_t *const *frames, size_t frame_count,
                       size_t count, size_t chunk);
    /* Moves a stack of four single-byte channels on by one step, in one pass: copies `stack` over
     * `last` and its fourth channel to `frame`. Returns whether the other three had shifted. */
    int (*advance_quads)(uint8_t *frame, uint8_t *last, const uint8_t *stack, size_t pixels);
    /* A memcpy that bypasses the cache, and the fence that must follow; null where there is no such store. */
    void (*stream)(uint8_t *stack, const uint8_t *frame, size_t length);
    void (*fence)(void);
    /* Writes a key with a delta tile over it to a stack, and to `second_stack` unless that is null.
     * It may change the key, but restores it. `streaming` needs `stream`. */
    void (*emit)(uint8_t *stack, uint8_t *second_stack, uint8_t *key, const Tile *tile, size_t length,
                 int streaming, OutputPrefetch *ahead);
    const PixelLoops *pixel;
    const FilterLoops *filters; /* by their numbers */
} Isa;

enum { MAX_ISAS = 3 };

/* Lists what this processor runs, fastest first. Call it before any kernel. */
size_t txb_detect_isas(const Isa *found[MAX_ISAS]);

extern const Isa txb_scalar, txb_avx2, txb_avx512, txb_neon;
extern const PixelLoops txb_avx2_pixel; /* A row of a tile is 32 bytes, so AVX-512 uses these too. */

/* Tables by 8-bit mask. A shuffle lane of 0x80 selects zero, on x86 and Arm alike. */
typedef struct {
    uint8_t count[256];
    uint8_t pack[256][8];   /* moves the marked bytes to the front */
    uint8_t spread[256][8]; /* moves the front bytes to the marked lanes */
    uint8_t runs[256][8];   /* the number of marks up to and including each lane */
    uint8_t spread_and_count[256][16]; /* `spread`, then `count` eight times, to add to the next group's */
    uint16_t lanes[256][8]; /* `pack`, widened */
} MaskTables;

extern MaskTables txb_masks;

/* How to unpack two groups of eight signed numbers to 16-bit lanes. A shuffle fetches the two bytes
 * that hold each number, one multiplication raises it to the top of its lane, and the high half of
 * another lowers it again with its sign. */
typedef struct {
    _Alignas(128) uint8_t windows[32];
    uint16_t raise[16], lower[16];
    size_t bytes; /* that the two groups take */
} FieldTable;

extern FieldTable txb_fields[0x88 + 1]; /* by a byte of two four-bit widths */

#endif
