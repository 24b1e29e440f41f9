/* What gathering and planning share: lists, a hash table, and reading ahead of the cache. */
#ifndef TXB_WALK_H
#define TXB_WALK_H

#include <stdlib.h>

#include "pack/pack.h"

static inline int is_among(int kind, unsigned kinds) { return kind == KIND_RAW || kinds >> kind & 1; }

/* Moves the cursor on, and returns the bytes that it passed: null unless they and `slack` fit. */
static inline uint8_t *claim(Page *page, size_t size, size_t slack) {
    page->cursor += size;
    return page->cursor + slack <= page->size ? page->bytes + (page->cursor - size) : NULL;
}

typedef struct {
    uint8_t *bytes;
    size_t size, capacity;
} List;

/* Makes the capacity at least this. Returns 0 if memory ran out. */
static inline int reserve_list(List *list, size_t capacity) {
    if (capacity <= list->capacity) return 1;
    uint8_t *bytes = realloc(list->bytes, capacity);
    if (bytes) list->bytes = bytes, list->capacity = capacity;
    return bytes != NULL;
}

/* Returns room for a small element, or null if memory ran out. */
ALWAYS_INLINE void *append_to(List *list, size_t size) {
    if (UNLIKELY(list->size + size > list->capacity) && !reserve_list(list, 2 * list->capacity + (1 << 16))) return NULL;
    list->size += size;
    return list->bytes + (list->size - size);
}

/* A hash table of numbers. No key is 0. */
typedef struct {
    uint64_t key, value;
} Entry;

typedef struct {
    Entry *entries;
    size_t mask, count;
} Map;

static inline size_t hash(uint64_t key) { return (size_t)(key * 0x9e3779b97f4a7c15 >> 32); }

static inline Entry *probe(const Map *map, uint64_t key) {
    size_t i = hash(key);
    while (map->entries[i &= map->mask].key && map->entries[i].key != key) i++;
    return &map->entries[i];
}

/* Makes room for at least so many entries. Returns 0 if memory ran out. */
static inline int grow_map(Map *map, size_t least) {
    size_t size = 64;
    while (size < least) size *= 2;
    Map grown = {calloc(size, sizeof(Entry)), size - 1, map->count};
    if (!grown.entries) return 0;
    for (size_t i = 0; map->entries && i <= map->mask; i++)
        if (map->entries[i].key) *probe(&grown, map->entries[i].key) = map->entries[i];
    free(map->entries);
    *map = grown;
    return 1;
}

/* The value for a key, which is 0 at first; or null if memory ran out. It is good until the next call. */
ALWAYS_INLINE uint64_t *entry_for(Map *map, uint64_t key) {
    if (2 * map->count >= map->mask && !grow_map(map, 8 * (map->mask + 1))) return NULL;
    Entry *entry = probe(map, key);
    map->count += !entry->key;
    entry->key = key;
    return &entry->value;
}

ALWAYS_INLINE void fetch(const Field *field, uint64_t at, size_t size) {
    const uint8_t *bytes = locate(field, at, size);
    for (size_t i = 0; bytes && i < size; i += 64) PREFETCH(bytes + i);
}

/* Makes each copy a few copies late, so that its bytes have reached the cache by then. */
enum { COPIES_AHEAD = 8 };

typedef struct {
    struct Copy {
        uint8_t *to;
        const uint8_t *from;
        size_t size;
    } waiting[COPIES_AHEAD];
    size_t count;
} Copier;

static inline void copy_soon(Copier *copier, uint8_t *to, const uint8_t *from, size_t size) {
    for (size_t i = 0; i < smaller(size, TILE_BYTES); i += 64) {
        PREFETCH(from + i);
        PREFETCH(to + i);
    }
    struct Copy *due = &copier->waiting[copier->count++ % COPIES_AHEAD];
    if (due->size) memcpy(due->to, due->from, due->size);
    *due = (struct Copy){to, from, size};
}

static inline void finish_copies(Copier *copier) {
    for (int i = 0; i < COPIES_AHEAD; i++) copy_soon(copier, NULL, NULL, 0);
}

#endif
