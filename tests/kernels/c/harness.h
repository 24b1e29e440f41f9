/* What the C tests share. tests/kernels/test_c_kernels.py builds and runs them. */
#ifndef TXB_HARNESS_H
#define TXB_HARNESS_H

#include <stdio.h>
#include <stdlib.h>

#include "simd/isa.h"

/* Says what is being tried, for a failure's message. */
static char context[160];
#define TRYING(...) snprintf(context, sizeof context, __VA_ARGS__)

#define CHECK(condition)                                                                \
    do {                                                                                \
        if (condition) break;                                                           \
        fprintf(stderr, "%s:%d: %s (%s)\n", __FILE__, __LINE__, #condition, context); \
        exit(1);                                                                        \
    } while (0)

/* Exactly the size that a kernel is promised, so that ASan sees one byte too many; and not zeros,
 * so that a result cannot depend on the slack. */
static inline uint8_t *exactly(size_t size) {
    uint8_t *memory = malloc(size);
    CHECK(memory);
    return memset(memory, 0xa5, size);
}

static inline uint8_t *with_slack(const uint8_t *bytes, size_t size) {
    return memcpy(exactly(size + SLACK), bytes, size);
}

/* Lists the instruction sets, and names them on the first line of the output. */
static inline size_t announce_isas(const Isa *isas[MAX_ISAS]) {
    size_t count = txb_detect_isas(isas);
    for (size_t i = 0; i < count; i++) printf("%s%c", isas[i]->name, i + 1 < count ? ' ' : '\n');
    return count;
}

#endif
