#include "codec/zstd.h"

#include <stdlib.h>

ZstdLibrary txb_zstd;

int txb_zstd_decode(Workspace *workspace, uint8_t *frame, const uint8_t *base, const Record *record, size_t length) {
    if (!txb_zstd.decompress) return txb_decode_in_python(workspace, frame, base, record, length);
    if (!workspace->zstd && !(workspace->zstd = txb_zstd.create_decoder())) return TXB_NO_MEMORY;
    /* An error code is a size close to SIZE_MAX, so it never equals `length`. */
    size_t made = txb_zstd.decompress(workspace->zstd, frame, length, record->payload, record->size);
    return made == length ? 0 : TXB_CORRUPT;
}

/* The library would also take several frames in a row, or one that does not state its size. */
int txb_zstd_check(Workspace *workspace, const Record *record, size_t length) {
    if (!txb_zstd.decompress) return txb_decode_in_python(workspace, NULL, NULL, record, length);
    if (txb_zstd.content_size(record->payload, record->size) != length ||
        txb_zstd.compressed_size(record->payload, record->size) != record->size)
        return TXB_CORRUPT;
    uint8_t *frame = malloc(length);
    int status = frame ? txb_zstd_decode(workspace, frame, NULL, record, length) : TXB_NO_MEMORY;
    free(frame);
    return status;
}
