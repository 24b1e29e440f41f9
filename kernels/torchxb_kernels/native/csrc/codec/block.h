/* The bytes that an encoder has made, and that the store has yet to append to the pages. */
#ifndef TXB_BLOCK_H
#define TXB_BLOCK_H

#include <stdlib.h>

#include "format.h"

/* The bytes to append at offset `start`. `Block` in interface.py explains the counts. */
typedef struct {
    uint8_t *bytes;
    size_t size, capacity, page_bytes;
    uint64_t start;
    size_t shifted, unrelated;
    uint64_t oldest; /* no stack in the block leads to an offset before this */
} Block;

static inline uint64_t block_end(const Block *block) { return block->start + block->size; }

/* Appends `size` bytes, on the next page if this one has no room for them. Null if memory runs out. */
static inline uint8_t *reserve(Block *block, size_t size, uint64_t *at) {
    size_t left = block->page_bytes - (size_t)(block_end(block) & (block->page_bytes - 1));
    size_t padding = size + SLACK > left ? left : 0, needed = block->size + padding + size;
    if (needed > block->capacity) {
        uint8_t *grown = realloc(block->bytes, 2 * needed);
        if (!grown) return NULL;
        block->bytes = grown;
        block->capacity = 2 * needed;
    }
    memset(block->bytes + block->size, 0, padding);
    *at = block_end(block) + padding;
    block->size = needed;
    return block->bytes + needed - size;
}

/* Room for a frame of `length` bytes on a cache line, with slack on both sides. Several such buffers
 * may follow `first_buffer` in one allocation, which needs 64 bytes more. */
static inline size_t padded(size_t length) { return round_up(length, 64) + 2 * SLACK; }

static inline uint8_t *first_buffer(uint8_t *memory) { return memory + SLACK + (64 - (uintptr_t)memory % 64); }

#endif
