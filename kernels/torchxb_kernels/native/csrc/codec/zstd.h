/* Decodes Zstandard frames with the copy of libzstd that the zstandard package has loaded. */
#ifndef TXB_ZSTD_H
#define TXB_ZSTD_H

#include "codec/kinds.h"

/* Functions of libzstd's stable interface. native/zstd.py finds them, in this order. */
typedef struct {
    void *(*create_decoder)(void);
    size_t (*free_decoder)(void *decoder);
    size_t (*decompress)(void *decoder, void *out, size_t capacity, const void *in, size_t size);
    size_t (*compressed_size)(const void *in, size_t size);
    unsigned long long (*content_size)(const void *in, size_t size);
} ZstdLibrary;

/* It is filled once, on import. If it stays null, records are decoded in Python. */
extern ZstdLibrary txb_zstd;

/* The functions of kinds.h. */
int txb_zstd_decode(Workspace *workspace, uint8_t *frame, const uint8_t *base, const Record *record, size_t length);
int txb_zstd_check(Workspace *workspace, const Record *record, size_t length);

#endif
