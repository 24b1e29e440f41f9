/* Every instruction set must filter a frame as the scalar one does, and undo that, within exact buffers. */
#include "harness.h"

static uint8_t random_byte(void) {
    static uint64_t state = 1;
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (uint8_t)(state >> 56);
}

/* Sets a number to one of its channel's values. */
static void set_number(uint8_t *frame, size_t i, const Filter *table) {
    const size_t channel = i / table->span % table->channels, size = table->itemsize;
    memcpy(frame + i * size, table->values + (channel * TABLE_SLOTS + random_byte()) * size, size);
}

static void check_filter(const Isa **isas, size_t isa_count, const Filter *filter, const Filter *table, size_t count) {
    const size_t size = filter->itemsize, length = count * size, stored_length = is_narrow(filter) ? count : length;
    uint8_t *last = exactly(length), *frame = exactly(length), *expected = exactly(stored_length);
    for (size_t i = 0; i < count; i++) set_number(last, i, table);
    memcpy(frame, last, length);
    for (size_t i = random_byte() % 64; i < count; i += 1 + random_byte()) set_number(frame, i, table);
    CHECK(txb_scalar.filters[filter->number].apply(expected, frame, NULL, count, filter));
    for (size_t i = 0; i < isa_count; i++) {
        TRYING("%s, filter %d, size %zu, %zu channels, span %zu, count %zu", isas[i]->name, filter->number, size,
               filter->channels, filter->span, count);
        const FilterLoops *loops = &isas[i]->filters[filter->number];
        const size_t offset = random_byte() % 8 ? random_byte() % 64 / size * size : 1;
        uint8_t *stored = exactly(stored_length), *out = exactly(offset + length);
        CHECK(loops->apply(stored, last, NULL, count, filter) && loops->apply(stored, frame, last, count, filter));
        CHECK(memcmp(stored, expected, stored_length) == 0);
        loops->undo(out + offset, stored, count, filter, loops->can_stream && random_byte() % 2);
        CHECK(memcmp(out + offset, frame, length) == 0 && (!offset || out[offset - 1] == 0xa5));
        frame[length - 1] ^= 0x80; /* No table has the last number now. */
        CHECK(loops->apply(stored, frame, NULL, count, filter) == !is_narrow(filter));
        frame[length - 1] ^= 0x80;
        free(stored), free(out);
    }
    free(last), free(frame), free(expected);
}

int main(void) {
    static OwnFilter table;
    static uint8_t description[MAX_DESCRIPTION];
    static const size_t spans[] = {1, 2, 47, 48, 131, 700};
    const Isa *isas[MAX_ISAS];
    size_t isa_count = announce_isas(isas), cases = 0;
    for (size_t size = 2; size <= 8; size *= 2) {
        for (size_t channels = 1; channels <= MAX_CHANNELS; channels++) {
            const size_t value_bytes = channels * TABLE_SLOTS * size;
            for (size_t i = 0; i < value_bytes; i++) description[FILTER_HEADER + i] = random_byte() >> (i % size == size - 1);
            for (const size_t *span = spans; span < spans + 6; span++) {
                description[0] = FILTER_TABLE, description[1] = (uint8_t)channels;
                store32(description + 2, (uint32_t)*span);
                CHECK(txb_set_filter(&table, description, FILTER_HEADER + value_bytes, size, channels * *span));
                for (size_t rows = 1; rows <= (*span == 1 ? 140 : 3); rows++, cases++) {
                    const Filter gradient = {FILTER_PLANES, size, channels, *span, NULL, NULL};
                    const Filter planes = {FILTER_PLANES, size, 1, 0, NULL, NULL};
                    const Filter *filters[] = {&table.filter, &gradient, &planes};
                    for (size_t f = 0; f < 3; f++) check_filter(isas, isa_count, filters[f], &table.filter, rows * *span * channels);
                }
            }
        }
    }
    printf("%zu\n", cases);
    return 0;
}
