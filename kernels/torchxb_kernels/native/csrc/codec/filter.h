/* A filter, as its stored description gives it. See Note [Filters]. */
#ifndef TXB_FILTER_H
#define TXB_FILTER_H

#include "pixel/tiles.h"

enum { FILTER_TABLE = 1, FILTER_PLANES, FILTER_COUNT };
enum { TABLE_SLOTS = 256, MAX_DESCRIPTION = FILTER_HEADER + MAX_CHANNELS * TABLE_SLOTS * 8 };

/* Gives the slot of each value in one channel's table, and any slot for another number. At this size one
 * multiplier in eight sends 256 values to different places, so a search needs no branch. */
enum { SLOT_HASH_BITS = 14 };

typedef struct {
    uint64_t multiplier;
    uint8_t slots[1 << SLOT_HASH_BITS];
} SlotHash;

typedef struct {
    int number;
    size_t itemsize, channels, span;
    const uint8_t *values;
    const SlotHash *hashes; /* one for each channel; only for applying a table */
} Filter;

static inline uint64_t load_number(const uint8_t *at, size_t size) {
    return size == 2 ? load16(at) : size == 4 ? load32(at) : load64(at);
}

static inline size_t hash_number(uint64_t number, uint64_t multiplier) {
    return (size_t)(number * multiplier >> (64 - SLOT_HASH_BITS));
}

/* Whether it stores one byte for each number, or as many as the number has. */
static inline int is_narrow(const Filter *filter) { return filter->number == FILTER_TABLE; }

/* Reads the description of a filter for frames of `count` numbers. Returns 0 if it cannot be one. */
static inline int parse_filter(const uint8_t *description, size_t size, size_t itemsize, size_t count, Filter *filter) {
    if (size < FILTER_HEADER) return 0;
    *filter = (Filter){description[0], itemsize, description[1], load32(description + 2), description + FILTER_HEADER, NULL};
    const int is_table = filter->number == FILTER_TABLE;
    return filter->number >= 1 && filter->number < FILTER_COUNT && (itemsize == 2 || itemsize == 4 || itemsize == 8) &&
           filter->channels >= 1 && filter->channels <= MAX_CHANNELS && (filter->span || !is_table) &&
           count % ((uint64_t)filter->channels * (filter->span ? filter->span : 1)) == 0 &&
           size == FILTER_HEADER + (is_table ? filter->channels * TABLE_SLOTS * itemsize : 0);
}

/* A filter that an encoder applies, with its own copy of the description. */
typedef struct {
    Filter filter;
    size_t size;
    uint8_t description[MAX_DESCRIPTION];
    SlotHash hashes[MAX_CHANNELS];
} OwnFilter;

/* Returns 0, and changes nothing, if `parse_filter` does. */
int txb_set_filter(OwnFilter *own, const uint8_t *description, size_t size, size_t itemsize, size_t count);

#endif
