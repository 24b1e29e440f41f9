/* Every instruction set encodes each case to the NumPy reference's bytes, and decodes those.
 *
 * The input is a key and a frame, then the cases. A case is a start and a length in those two, and
 * that window of the frame encoded as a key and as a delta. Bytes follow their 32-bit count. */
#include "harness.h"
#include "codec/rle.h"

typedef struct {
    uint8_t *bytes;
    size_t size;
} Bytes;

static int read_number(size_t *number) {
    uint8_t bytes[4];
    if (fread(bytes, sizeof bytes, 1, stdin) != 1) return 0;
    *number = load32(bytes);
    return 1;
}

static Bytes read_bytes(void) {
    Bytes read;
    CHECK(read_number(&read.size));
    read.bytes = exactly(read.size + SLACK);
    CHECK(fread(read.bytes, 1, read.size, stdin) == read.size);
    return read;
}

static Record record_of(Bytes tiles, int is_delta) {
    return (Record){.kind = is_delta ? KIND_DELTA : KIND_KEY, .payload = tiles.bytes, .size = tiles.size,
                    .base_at = (uint64_t)is_delta};
}

static void check_encoding(const Isa *isa, const uint8_t *frame, const uint8_t *key, size_t length,
                           Bytes expected) {
    uint8_t *out = exactly(expected.size);
    CHECK(txb_rle_encode(isa, out, expected.size, frame, key, length) == expected.size);
    CHECK(memcmp(out, expected.bytes, expected.size) == 0);
    CHECK(txb_rle_encode(isa, out + 1, expected.size - 1, frame, key, length) == 0);
    free(out);
}

static void check_decoding(const Isa *isa, const uint8_t *frame, const uint8_t *key, size_t length,
                           Bytes tiles) {
    uint8_t *out = exactly(length + SLACK);
    Record record = record_of(tiles, key != NULL);
    txb_rle_decode(&(Workspace){.isa = isa}, out, key, &record, length);
    CHECK(memcmp(out, frame, length) == 0);
    free(out);
}

/* A stack has no slack, and starts anywhere. ASan does not see masked or streaming stores. */
static void check_emitting(const Isa *isa, const uint8_t *frame, const uint8_t *key, size_t length,
                           Bytes tiles, size_t offset) {
    for (int streaming = 0; streaming <= (isa->stream != NULL); streaming++) {
        uint8_t *outs[] = {exactly(offset + length + SLACK), exactly(offset + length + SLACK)};
        uint8_t *base = with_slack(key, length);
        Record record = record_of(tiles, 1);
        txb_rle_emit(&(Workspace){.isa = isa}, outs[0] + offset, outs[1] + offset, base, &record, length, streaming);
        if (streaming) isa->fence();
        CHECK(memcmp(base, key, length) == 0);
        for (int o = 0; o < 2; o++) {
            CHECK(memcmp(outs[o] + offset, frame, length) == 0);
            for (size_t i = 0; i < offset; i++) CHECK(outs[o][i] == 0xa5);
            for (size_t i = 0; i < SLACK; i++) CHECK(outs[o][offset + length + i] == 0xa5);
            free(outs[o]);
        }
        free(base);
    }
}

int main(void) {
    const Isa *isas[MAX_ISAS];
    size_t isa_count = announce_isas(isas), start, length, cases = 0;
    Bytes keys = read_bytes(), frames = read_bytes();
    for (; read_number(&start) && read_number(&length); cases++) {
        /* A key's encoder reads, and must ignore, the byte before its frame. */
        uint8_t *before = with_slack(frames.bytes + start - 1, length + 1), *frame = before + 1;
        uint8_t *key = with_slack(keys.bytes + start, length);
        memset(key + length, 0x5a, SLACK);
        for (int is_delta = 0; is_delta < 2; is_delta++) {
            Bytes tiles = read_bytes();
            for (size_t i = 0; i < isa_count; i++) {
                TRYING("%s, %s of %zu bytes from %zu", isas[i]->name, is_delta ? "delta" : "key", length, start);
                check_encoding(isas[i], frame, is_delta ? key : NULL, length, tiles);
                check_decoding(isas[i], frame, is_delta ? key : NULL, length, tiles);
                if (is_delta) check_emitting(isas[i], frame, key, length, tiles, cases % 67);
            }
            Record record = record_of(tiles, is_delta);
            CHECK(txb_rle_check(NULL, &record, length) == 0);
            record.size--;
            CHECK(txb_rle_check(NULL, &record, length) == TXB_CORRUPT);
            free(tiles.bytes);
        }
        free(before);
        free(key);
    }
    free(keys.bytes);
    free(frames.bytes);
    printf("%zu\n", cases);
    return 0;
}
