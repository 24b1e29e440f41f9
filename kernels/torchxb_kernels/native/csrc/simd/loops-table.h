/* The value table. filters/table.py describes it, and gives the same bytes. */

/* Calls a function with the size of a number as its last argument, as a constant. */
#define WITH_ITEMSIZE(itemsize, function, ...) \
    ((itemsize) == 2 ? function(__VA_ARGS__, 2) : (itemsize) == 4 ? function(__VA_ARGS__, 4) : function(__VA_ARGS__, 8))

/* Finds the slots of `count` numbers of a channel, which are `step` apart. Returns 0 if the table has them all. */
TARGET ALWAYS_INLINE uint64_t find_run(uint8_t *restrict stored, const uint8_t *restrict frame, size_t count, size_t step,
                                       const Filter *filter, size_t channel, size_t size) {
    const uint8_t *values = filter->values + channel * TABLE_SLOTS * size, *slots = filter->hashes[channel].slots;
    const uint64_t multiplier = filter->hashes[channel].multiplier;
    uint64_t differs = 0;
    UNROLLED for (size_t i = 0; i < count * step; i += step) {
        const uint64_t number = load_number(frame + i * size, size);
        const size_t slot = stored[i] = slots[hash_number(number, multiplier)];
        differs |= number ^ load_number(values + slot * size, size);
    }
    return differs;
}

enum { SEARCH_BLOCK = 48 }; /* numbers; any count of channels divides it */

TARGET ALWAYS_INLINE int is_same_block(const uint8_t *a, const uint8_t *b, size_t size) {
    uint64_t differs = 0;
    for (size_t at = 0; at < SEARCH_BLOCK * size; at += 8) differs |= load64(a + at) ^ load64(b + at);
    return !differs;
}

TARGET ALWAYS_INLINE int find_slots_as(uint8_t *stored, const uint8_t *frame, const uint8_t *last, size_t count,
                                       const Filter *filter, size_t size) {
    const size_t channels = filter->channels, step = filter->span == 1 ? channels : 1;
    const size_t run = filter->span == 1 ? count : filter->span;
    uint64_t differs = 0;
    for (size_t start = 0, channel = 0; start < count; start += run, channel = (channel + 1) % channels) {
        for (size_t at = start; at < start + run; at += SEARCH_BLOCK) {
            const size_t n = smaller(SEARCH_BLOCK, start + run - at);
            if (last && n == SEARCH_BLOCK && is_same_block(frame + at * size, last + at * size, size)) continue;
            if (step == 1 && n == SEARCH_BLOCK) differs |= find_run(stored + at, frame + at * size, SEARCH_BLOCK, 1, filter, channel, size);
            else for (size_t c = 0; c < step; c++)
                differs |= find_run(stored + at + c, frame + (at + c) * size, (unsigned)n / (unsigned)step, step, filter, channel + c, size);
        }
    }
    return !differs;
}

TARGET static int find_slots(uint8_t *stored, const uint8_t *frame, const uint8_t *last, size_t count, const Filter *filter) {
    return WITH_ITEMSIZE(filter->itemsize, find_slots_as, stored, frame, last, count, filter);
}

#ifdef HAS_VECTOR_LOOK_UP
enum { TABLE_CAN_STREAM = 1 };
#else
enum { TABLE_CAN_STREAM = 0 };

/* Looks up numbers whose `channels` take turns one by one. Gather instructions are no quicker than this. */
TARGET ALWAYS_INLINE void look_up_run(uint8_t *restrict out, const uint8_t *restrict stored, size_t count,
                                      const uint8_t *restrict values, size_t channels, int streaming, size_t size) {
    (void)streaming;
    for (size_t c = 0; c < channels; c++, values += TABLE_SLOTS * size)
        UNROLLED for (size_t i = c; i < count; i += channels) memcpy(out + i * size, values + stored[i] * size, size);
}
#endif

TARGET ALWAYS_INLINE void look_up_as(uint8_t *frame, const uint8_t *stored, size_t count, const Filter *filter,
                                     int streaming, size_t size) {
    const size_t channels = filter->channels, span = channels == 1 ? count : filter->span;
    if (span == 1) look_up_run(frame, stored, count, filter->values, channels, streaming, size);
    for (size_t at = 0; span > 1 && at < count; at += span) {
        const uint8_t *values = filter->values + at / span % channels * TABLE_SLOTS * size;
        look_up_run(frame + at * size, stored + at, span, values, 1, streaming, size);
    }
}

TARGET static void look_up(uint8_t *frame, const uint8_t *stored, size_t count, const Filter *filter, int streaming) {
    WITH_ITEMSIZE(filter->itemsize, look_up_as, frame, stored, count, filter, streaming);
}
