/* Note [Prefetching the output]
 * A batch's memory has usually left the cache since the last sample, so each line is read before it
 * is written. A burst of prefetches would stall just as the writes do. Instead the decoding loops ask
 * for a line of the next item every few steps, and the wait passes behind their own work. Stores that
 * bypass the cache are as quick for a small batch, but then whoever reads it waits instead. */
#ifndef TXB_OUTPUT_PREFETCH_H
#define TXB_OUTPUT_PREFETCH_H

#include "compiler.h"

/* The addresses that are yet to be asked for. All zeros is none. */
typedef struct {
    uintptr_t at, end;
    uintptr_t to_second; /* from each address to the same place in the other column's output */
} OutputPrefetch;

ALWAYS_INLINE void prefetch_output(OutputPrefetch *ahead, unsigned lines) {
    const uintptr_t at = ahead->at;
    if (at >= ahead->end) return;
    UNROLLED for (unsigned i = 0; i < lines; i++) {
        PREFETCH((const void *)(at + 64 * i));
        PREFETCH((const void *)(at + 64 * i + ahead->to_second));
    }
    ahead->at = at + 64 * lines;
}

#endif
