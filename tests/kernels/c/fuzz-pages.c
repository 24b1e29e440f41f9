/* Damages pages at random. Whatever txb_check then passes must decode within its bounds, and to the
 * same bytes on every instruction set. tests/io/test_fuzzed_files.py builds it with sanitizers.
 *
 * Arguments: a seed and a number of rounds. Input, in 64-bit words: the page shift, the item's bytes,
 * the number of axes, the extents, the number of references, the references, the bytes in page 1;
 * then those bytes. */
#include "codec/decoder.h"
#include "harness.h"

static uint64_t state;

static uint64_t below(uint64_t bound) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (state >> 32) % bound;
}

static uint64_t read_word(void) {
    uint64_t word;
    CHECK(fread(&word, sizeof word, 1, stdin) == 1);
    return word;
}

/* Aims at what the item leads to, and often at its headers and masks. */
static void damage(const Field *field, uint8_t *page, size_t size, int64_t ref) {
    Stack stack;
    Record record;
    uint64_t at = (uint64_t)ref, reach = 20;
    if (below(4) && read_stack(field, ref, &stack)) {
        at = stack.at[below(stack.frames)];
        if (read_record(field, at, stack.frame_bytes, &record)) {
            reach = below(2) ? 32 : record.size + 12;
            if (record.base_at && below(2)) at = record.base_at;
        }
    }
    size_t place = (at + below(reach) - ((uint64_t)1 << field->shift)) % (size - 1);
    uint8_t byte = page[place];
    switch (below(6)) {
    case 0: page[place] = (uint8_t)below(256); break;
    case 1: page[place] = below(2) ? 0 : 255; break;
    case 2: page[place] += below(2) ? 1 : -1; break;
    case 3: page[place] ^= 1 << below(8); break;
    /* These two keep the number of marks, and so get past the counts. */
    case 4: page[place] = (uint8_t)(byte << 1 | byte >> 7); break;
    default: page[place] = page[place + 1], page[place + 1] = byte;
    }
}

static void decode_everywhere(const Isa **isas, size_t isa_count, const Field *field, const int64_t *refs) {
    size_t bytes = 2 * field->item_bytes;
    uint8_t *first = NULL;
    for (size_t i = 0; i < isa_count; i++) {
        uint8_t *out = exactly(bytes);
        Batch batch = {.columns = 1, .items = 2, .refs = {refs}, .outs = {out}};
        batch.streaming = (int)below(2);
        CHECK(txb_decode(isas[i], field, &batch) == 0);
        CHECK(!first || memcmp(first, out, bytes) == 0);
        free(first);
        first = out;
    }
    free(first);
}

int main(int argc, char **argv) {
    CHECK(argc == 3);
    state = strtoull(argv[1], NULL, 10);
    const Isa *isas[MAX_ISAS];
    size_t isa_count = announce_isas(isas), rounds = strtoull(argv[2], NULL, 10), passed = 0;

    PageEntry table[2] = {{.number = -1}, {.number = 1}};
    Field field = {.table = table, .mask = 1};
    field.shift = (unsigned)read_word();
    field.item_bytes = read_word();
    field.dims = read_word();
    for (size_t d = 0; d < field.dims; d++) field.extents[d] = read_word();
    size_t items = read_word();
    int64_t *refs = (int64_t *)exactly(8 * items);
    for (size_t i = 0; i < items; i++) refs[i] = (int64_t)read_word();
    size_t size = table[1].filled = read_word();
    uint8_t *intact = exactly(size), *page = exactly(size + SLACK);
    CHECK(fread(intact, 1, size, stdin) == size);
    table[1].address = (uintptr_t)memcpy(page, intact, size);
    CHECK(txb_check(&field, refs, items, size, NULL, NULL) == (ptrdiff_t)items);

    for (size_t round = 0; round < rounds; round++) {
        TRYING("round %zu", round);
        memcpy(page, intact, size);
        size_t item = below(items - 1);
        int64_t picked[2] = {refs[item], refs[item + 1]};
        for (uint64_t left = 1 + below(3); left; left--) damage(&field, page, size, picked[below(2)]);
        if (!below(16)) picked[0] += (int64_t)below(128) - 64;
        if (txb_check(&field, picked, 2, size, NULL, NULL) < 2) continue;
        decode_everywhere(isas, isa_count, &field, picked);
        passed++;
    }
    printf("%zu\n", passed);
    free(refs);
    free(intact);
    free(page);
    return 0;
}
