#include "codec/kinds.h"

#include "codec/lz4.h"
#include "codec/rle.h"
#include "codec/zstd.h"
#include "pixel/pixel.h"

void txb_close_workspace(Workspace *workspace) {
    if (workspace->zstd) txb_zstd.free_decoder(workspace->zstd);
}

static uint64_t mix(uint64_t word) {
    word = (word ^ word >> 30) * 0xbf58476d1ce4e5b9;
    word = (word ^ word >> 27) * 0x94d049bb133111eb;
    return word ^ word >> 31;
}

uint64_t txb_digest(const uint8_t *payload, size_t size) {
    const uint64_t step = 0x9e3779b97f4a7c15;
    uint64_t digest = 0, salt = step;
    for (; size >= 8; payload += 8, size -= 8, salt += step) digest += mix(load64(payload) + salt);
    return size ? digest + mix((load64(payload) & ~(~(uint64_t)0 << 8 * size)) + salt) : digest;
}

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

int txb_decode_in_python(Workspace *workspace, uint8_t *frame, const uint8_t *base, const Record *record,
                         size_t length) {
    (void)base;
    return workspace->expand ? workspace->expand(workspace->context, frame, length, record) : TXB_DEFERRED;
}

static int check_in_python(Workspace *workspace, const Record *record, size_t length) {
    return txb_decode_in_python(workspace, NULL, NULL, record, length);
}

const KindInfo txb_kinds[KIND_COUNT] = {
    [KIND_RAW] = {.name = "raw", .is_tiled = 1, .decode = decode_raw, .check = check_raw},
    [KIND_KEY] = {.name = "key", .is_tiled = 1, .decode = txb_rle_decode, .check = txb_rle_check},
    [KIND_DELTA] = {.name = "delta", .is_tiled = 1,
                    .bases = KIND_BIT(KIND_RAW) | KIND_BIT(KIND_KEY) | KIND_BIT(KIND_DELTA) | KIND_BIT(KIND_ROOT),
                    .decode = txb_rle_decode, .check = txb_rle_check, .emit = txb_rle_emit},
    [KIND_LZ4] = {.name = "lz4", .decode = txb_lz4_decode, .check = txb_lz4_check},
    [KIND_ZSTD] = {.name = "zstd", .decode = txb_zstd_decode, .check = txb_zstd_check},
    [KIND_GZIP] = {.name = "gzip", .decode = txb_decode_in_python, .check = check_in_python},
    [KIND_PIXEL_KEY] = {.name = "pixel_key", .is_tiled = 1, .decode = txb_pixel_decode, .check = txb_pixel_check},
    [KIND_PIXEL_DELTA] = {.name = "pixel_delta", .is_tiled = 1, .shared_header = IMAGE_HEADER,
                          .bases = KIND_BIT(KIND_PIXEL_KEY) | KIND_BIT(KIND_PIXEL_DELTA) | KIND_BIT(KIND_PIXEL_ROOT),
                          .decode = txb_pixel_decode, .check = txb_pixel_check},
    [KIND_ROOT] = {.name = "root", .is_tiled = 1, .is_root = 1, .decode = txb_rle_decode, .check = txb_rle_check},
    [KIND_PIXEL_ROOT] = {.name = "pixel_root", .is_tiled = 1, .is_root = 1,
                         .decode = txb_pixel_decode, .check = txb_pixel_check},
};
