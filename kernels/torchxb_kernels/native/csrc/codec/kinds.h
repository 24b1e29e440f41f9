/* The table of record kinds: what each kind is, and who decodes and checks it.
 *
 * A new kind is a number in format.h, an entry in kinds.c, and its own files. The code that walks
 * records reads this table and knows no kind but KIND_RAW. format.py has the same table. */
#ifndef TXB_KINDS_H
#define TXB_KINDS_H

#include "simd/isa.h"

typedef struct {
    int kind;
    const uint8_t *payload; /* after any link or digest; SLACK readable bytes follow it */
    size_t size;
    uint64_t base_at; /* the record that this one is a difference from, or 0 */
    uint64_t digest; /* a root's, which all its copies share; otherwise 0 */
} Record;

/* Decompresses a record in Python, to exactly `length` bytes, which are dropped if `frame` is null.
 * Returns 0 or a negative error. */
typedef int (*Expand)(void *context, uint8_t *frame, size_t length, const Record *record);

/* What one thread needs to decode and check records. */
typedef struct {
    const Isa *isa;
    Expand expand; /* null on a thread that must not call Python */
    void *context;
    void *zstd; /* libzstd's decoder, which the first zstd record creates */
    OutputPrefetch ahead;
} Workspace;

void txb_close_workspace(Workspace *workspace);

/* The `decode` of a kind that C cannot decode. */
int txb_decode_in_python(Workspace *workspace, uint8_t *frame, const uint8_t *base, const Record *record,
                         size_t length);

typedef struct {
    const char *name;
    /* A bit for each kind that the record's base may be of, or 0 if it has no link to a base. */
    unsigned bases;
    /* How many bytes at the start of the payload must be the same in the base's. */
    size_t shared_header;
    /* Whether the payload starts with a digest. */
    int is_root;
    /* Whether the payload is a row of tiles that decode apart from each other. */
    int is_tiled;
    /* Decodes a valid record to `length` bytes, and may write SLACK more. `base` is the decoded base,
     * followed by SLACK readable bytes, or null. Returns 0 or a negative error. */
    int (*decode)(Workspace *workspace, uint8_t *frame, const uint8_t *base, const Record *record,
                  size_t length);
    /* Returns 0 if a payload from anywhere decodes safely over any base, or else a negative error. */
    int (*check)(Workspace *workspace, const Record *record, size_t length);
    /* Optional, for a kind with a base: decodes straight to an output, and to `second_out` unless that
     * is null. Neither has slack. It may change `base`, but restores it before it returns. */
    void (*emit)(Workspace *workspace, uint8_t *out, uint8_t *second_out, uint8_t *base, const Record *record,
                 size_t length, int streaming);
} KindInfo;

#define KIND_BIT(kind) (1u << (kind))

extern const KindInfo txb_kinds[KIND_COUNT];

/* The digest of a root's payload, which docs/format.md defines. SLACK readable bytes follow it. */
uint64_t txb_digest(const uint8_t *payload, size_t size);

#endif
