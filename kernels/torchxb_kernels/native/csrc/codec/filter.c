#include "codec/filter.h"

/* If this many multipliers all failed, some values would seem not to be in the table. That is still exact. */
enum { MOST_MULTIPLIERS = 4096 };

/* Returns whether each value got a place of its own. A repeated value keeps its first slot. */
static int fill_hash(SlotHash *hash, const uint8_t *values, size_t size) {
    const uint64_t first = load_number(values, size);
    memset(hash->slots, 0, sizeof hash->slots);
    for (size_t slot = 1; slot < TABLE_SLOTS; slot++) {
        const uint64_t number = load_number(values + slot * size, size);
        const size_t place = hash_number(number, hash->multiplier);
        if (load_number(values + hash->slots[place] * size, size) == number) continue;
        if (hash->slots[place] || place == hash_number(first, hash->multiplier)) return 0;
        hash->slots[place] = (uint8_t)slot;
    }
    return 1;
}

int txb_set_filter(OwnFilter *own, const uint8_t *description, size_t size, size_t itemsize, size_t count) {
    Filter filter;
    if (!parse_filter(description, size, itemsize, count, &filter)) return 0;
    memcpy(own->description, description, own->size = size);
    filter.values = own->description + FILTER_HEADER;
    filter.hashes = own->hashes;
    own->filter = filter;
    for (size_t c = 0; filter.number == FILTER_TABLE && c < filter.channels; c++) {
        SlotHash *hash = &own->hashes[c];
        for (int tries = 0; tries < MOST_MULTIPLIERS; tries++) {
            if (fill_hash(hash, filter.values + c * TABLE_SLOTS * itemsize, itemsize) && hash->multiplier) break;
            hash->multiplier = (hash->multiplier * 6364136223846793005u + 0x9e3779b97f4a7c15) | 1;
        }
    }
    return 1;
}
