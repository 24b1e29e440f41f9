/* Encodes, checks and decodes the pixel cases on standard input with every instruction set.
 *
 * A case is a frame, its base or nothing, and the reference's payload; then damaged payloads, each with
 * the frame that the reference decodes it to, or nothing if it refuses. Each has its u32 size first. */
#include "harness.h"
#include "pixel/pixel.h"

typedef struct {
    uint8_t *bytes; /* null if there are none */
    size_t size;
} Data;

static int read_data(Data *data) {
    uint32_t size;
    if (fread(&size, sizeof size, 1, stdin) != 1) return 0;
    *data = (Data){size ? exactly(size + SLACK) : NULL, size};
    CHECK(!size || fread(data->bytes, size, 1, stdin) == 1);
    return 1;
}

static void check_encoding(const Isa *isa, Data frame, Data base, Data payload) {
    const size_t limits[] = {payload.size + 1000, payload.size, payload.size - 1, payload.size / 2, 0};
    for (size_t i = 0; i < sizeof limits / sizeof *limits; i++) {
        uint8_t *out = exactly(limits[i] + SLACK);
        size_t size = txb_pixel_encode(isa, out, limits[i], frame.bytes, base.bytes, frame.size, read_image(payload.bytes));
        CHECK(size == (limits[i] < payload.size ? 0 : payload.size) && memcmp(out, payload.bytes, size) == 0);
        free(out);
    }
}

static void check_decoding(const Isa *isa, Data expected, Data base, Data payload, size_t length) {
    Workspace workspace = {.isa = isa};
    Record record = {.payload = payload.bytes, .size = payload.size};
    CHECK(txb_pixel_check(&workspace, &record, length) == (expected.size ? 0 : TXB_CORRUPT));
    if (!expected.size) return;
    uint8_t *out = exactly(length + SLACK);
    CHECK(txb_pixel_decode(&workspace, out, base.bytes, &record, length) == 0);
    CHECK(memcmp(out, expected.bytes, length) == 0);
    free(out);
}

int main(void) {
    const Isa *isas[MAX_ISAS];
    size_t isa_count = announce_isas(isas), cases = 0;
    for (Data frame, base, payload, damaged, decoded; read_data(&frame); cases++) {
        CHECK(read_data(&base) && read_data(&payload));
        for (size_t i = 0; i < isa_count; i++) {
            TRYING("%s, case %zu", isas[i]->name, cases);
            check_encoding(isas[i], frame, base, payload);
            check_decoding(isas[i], frame, base, payload, frame.size);
        }
        while (read_data(&damaged) && damaged.size) {
            CHECK(read_data(&decoded));
            for (size_t i = 0; i < isa_count; i++) {
                TRYING("%s, case %zu, damaged", isas[i]->name, cases);
                check_decoding(isas[i], decoded, base, damaged, frame.size);
            }
            free(damaged.bytes), free(decoded.bytes);
        }
        free(frame.bytes), free(base.bytes), free(payload.bytes);
    }
    printf("%zu\n", cases);
}
