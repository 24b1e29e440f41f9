#include "codec/kinds.h"

#include "codec/lz4.h"
#include "codec/rle.h"

static int decode_raw(Workspace *workspace, uint8_t *frame, const uint8_t *base, const Record *record,
                      size_t length) {
    (void)workspace, (void)base;
    memcpy(frame, record->payload, length);
    return 0;
}

static int check_raw(Workspace *workspace, const Record *record, size_t length) {
    (void)workspace;
    return record->size == length ? 0 : TXB_CORRUPT;
}

static int decode_in_python(Workspace *workspace, uint8_t *frame, const uint8_t *base, const Record *record,
                            size_t length) {
    (void)base;
    return workspace->expand ? workspace->expand(workspace->context, frame, length, record) : TXB_DEFERRED;
}

static int check_in_python(Workspace *workspace, const Record *record, size_t length) {
    return decode_in_python(workspace, NULL, NULL, record, length);
}

const KindInfo txb_kinds[KIND_COUNT] = {
    [KIND_RAW] = {.name = "raw", .is_tiled = 1, .decode = decode_raw, .check = check_raw},
    [KIND_KEY] = {.name = "key", .is_tiled = 1, .decode = txb_rle_decode, .check = txb_rle_check},
    [KIND_DELTA] = {.name = "delta", .bases = KIND_BIT(KIND_RAW) | KIND_BIT(KIND_KEY), .is_tiled = 1,
                    .decode = txb_rle_decode, .check = txb_rle_check, .emit = txb_rle_emit},
    [KIND_LZ4] = {.name = "lz4", .decode = decode_in_python, .check = txb_lz4_check},
    [KIND_ZSTD] = {.name = "zstd", .decode = decode_in_python, .check = check_in_python},
    [KIND_GZIP] = {.name = "gzip", .decode = decode_in_python, .check = check_in_python},
};
