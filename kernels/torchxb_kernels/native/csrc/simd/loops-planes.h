/* Byte planes, with or without a gradient. filters/planes.py describes them, and gives the same bytes. */

enum { PLANE_BLOCK = 512 }; /* numbers; their differences stay in the first-level cache */

/* The loops are written out for each width, so that the compiler fills its vectors with that type. */
#define DEFINE_PLANES(bits)                                                                                       \
    TARGET ALWAYS_INLINE uint##bits##_t back##bits(const uint8_t *frame, size_t i, size_t distance) {             \
        return i < distance ? 0 : load##bits(frame + (i - distance) * (bits / 8));                                \
    }                                                                                                             \
                                                                                                                  \
    TARGET static void split##bits(uint8_t *restrict planes, const uint8_t *restrict frame, size_t count,         \
                                   size_t left, size_t above) {                                                   \
        typedef uint##bits##_t Number;                                                                            \
        const size_t size = bits / 8, both = left + above;                                                        \
        const Number bias = (Number)0x8080808080808080;                                                           \
        Number block[PLANE_BLOCK];                                                                                \
        uint8_t bytes[bits / 8][PLANE_BLOCK];                                                                     \
        for (size_t start = 0; start < count; start += PLANE_BLOCK) {                                             \
            const size_t n = smaller(PLANE_BLOCK, count - start);                                                 \
            const uint8_t *at = frame + start * size;                                                             \
            size_t i = above ? 0 : n;                                                                             \
            memcpy(block, at, n * size);                                                                          \
            for (; i < n && start + i < both; i++)                                                                \
                block[i] -= back##bits(frame, start + i, left) + back##bits(frame, start + i, above);             \
            for (; i < n; i++)                                                                                    \
                block[i] -= load##bits(at + i * size - left * size) + load##bits(at + i * size - above * size) -  \
                            load##bits(at + i * size - both * size);                                              \
            for (i = 0; above && i < n; i++) block[i] = (Number)(block[i] + bias) ^ bias;                         \
            for (i = 0; i < n; i++)                                                                               \
                UNROLLED for (size_t byte = 0; byte < size; byte++) bytes[byte][i] = ((uint8_t *)block)[i * size + byte];\
            for (size_t byte = 0; byte < size; byte++) memcpy(planes + byte * count + start, bytes[byte], n);     \
        }                                                                                                         \
    }                                                                                                             \
                                                                                                                  \
    TARGET static void join##bits(uint8_t *restrict frame, const uint8_t *restrict planes, size_t count,          \
                                  size_t left, size_t above) {                                                    \
        typedef uint##bits##_t Number;                                                                            \
        const size_t size = bits / 8;                                                                             \
        const Number bias = (Number)0x8080808080808080;                                                           \
        for (size_t i = 0; i < count; i++)                                                                        \
            UNROLLED for (size_t byte = 0; byte < size; byte++) frame[i * size + byte] = planes[byte * count + i];\
        for (size_t channel = 0; above && channel < left; channel++) {                                            \
            Number sum = 0;                                                                                       \
            UNROLLED for (size_t i = channel; i < count; i += left)                                               \
                store##bits(frame + i * size, sum += (Number)((load##bits(frame + i * size) ^ bias) - bias));     \
        }                                                                                                         \
        for (uint8_t *row = frame + above * size; above && row < frame + count * size; row += above * size)       \
            for (size_t at = 0; at < above * size; at += size)                                                    \
                store##bits(row + at, (Number)(load##bits(row + at) + load##bits(row + at - above * size)));      \
    }
DEFINE_PLANES(16)
DEFINE_PLANES(32)
DEFINE_PLANES(64)

TARGET static int split_planes(uint8_t *stored, const uint8_t *frame, const uint8_t *last, size_t count, const Filter *filter) {
    const size_t size = filter->itemsize;
    (void)last;
    (size == 2 ? split16 : size == 4 ? split32 : split64)(stored, frame, count, filter->channels,
                                                          filter->channels * filter->span);
    return 1;
}

TARGET static void join_planes(uint8_t *frame, const uint8_t *stored, size_t count, const Filter *filter, int streaming) {
    const size_t size = filter->itemsize;
    (void)streaming;
    (size == 2 ? join16 : size == 4 ? join32 : join64)(frame, stored, count, filter->channels,
                                                       filter->channels * filter->span);
}
