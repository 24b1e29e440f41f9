/* The bytes in a page. docs/format.md describes them; format.py holds the same constants. */
#ifndef TXB_FORMAT_H
#define TXB_FORMAT_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "the native kernels need a little-endian processor"
#endif

/* codec/kinds.c says what each kind of record is. */
enum {
    KIND_RAW, KIND_KEY, KIND_DELTA, KIND_LZ4, KIND_ZSTD, KIND_GZIP,
    KIND_PIXEL_KEY, KIND_PIXEL_DELTA, KIND_ROOT, KIND_PIXEL_ROOT, KIND_COUNT,
};

enum {
    STACK_HEADER = 2,  /* u8 frames, u8 axis */
    /* Flags in the axis byte: the stack has one more link, to its filter; and that stores a byte a number. */
    FILTERED = 0x80, NARROW = 0x40,
    FILTER_HEADER = 6, /* u8 filter, u8 channels, u32 span */
    LINK_BYTES = 4,    /* u32 distance back to a record; 0 is a frame of zeros */
    DIGEST_BYTES = 8,  /* u64, the same in every copy of a root */
    RECORD_HEADER = 5, /* u8 kind, u32 payload bytes */
    TILE_HEADER = 5,   /* u8 marked blocks, u16 marked groups, u16 literals */
    TILE_BYTES = 8192,
    MAX_FRAMES = 64,
    MAX_CHAIN = 3, /* the most records that one frame is decoded from: itself, its base, and so on */
    MAX_DIMS = 64,
    /* Vector code reads and writes this far past its data, so pages and scratch end in slack. */
    SLACK = 64,
};

/* Negative results of the kernels. TXB_DEFERRED means that only Python can decode a record. */
enum { TXB_NO_MEMORY = -1, TXB_CALLBACK_FAILED = -2, TXB_CORRUPT = -3, TXB_DEFERRED = -4 };

#define DEFINE_UNALIGNED(bits)                                        \
    static inline uint##bits##_t load##bits(const uint8_t *at) {      \
        uint##bits##_t value;                                         \
        memcpy(&value, at, sizeof value);                             \
        return value;                                                 \
    }                                                                 \
    static inline void store##bits(uint8_t *at, uint##bits##_t value) { \
        memcpy(at, &value, sizeof value);                             \
    }
DEFINE_UNALIGNED(16)
DEFINE_UNALIGNED(32)
DEFINE_UNALIGNED(64)

static inline size_t smaller(size_t a, size_t b) { return a < b ? a : b; }
static inline size_t round_up(size_t n, size_t unit) { return (n + unit - 1) / unit * unit; }

/* One rle tile. A block is 64 bytes and a group is 8; each mask marks what the next one holds. */
typedef struct {
    const uint8_t *block_mask, *group_masks, *byte_masks, *literals, *end;
} Tile;

static inline size_t block_mask_bytes(size_t length) { return (length + 511) / 512; }

static inline Tile open_tile(const uint8_t *at, size_t length) {
    Tile tile;
    tile.block_mask = at + TILE_HEADER;
    tile.group_masks = tile.block_mask + block_mask_bytes(length);
    tile.byte_masks = tile.group_masks + at[0];
    tile.literals = tile.byte_masks + load16(at + 1);
    tile.end = tile.literals + load16(at + 3);
    return tile;
}

/* A bit for each of the 64 blocks from `first` on, which is set if the block is marked. */
static inline uint64_t block_marks(const Tile *tile, size_t first, size_t length) {
    size_t left = (length + 63) / 64 - first;
    uint64_t marks = load64(tile->block_mask + first / 8);
    return left < 64 ? marks & (((uint64_t)1 << left) - 1) : marks;
}

#endif
