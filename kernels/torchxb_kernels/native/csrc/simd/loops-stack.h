/* The stack loops of isa.h in plain C. Each isa-*.c defines TARGET and includes this file, so that
 * the compiler vectorises them for that instruction set. */

TARGET static int equal_under_mask(const uint8_t *a, const uint8_t *b, size_t length,
                                   const uint8_t *mask, size_t mask_length) {
    for (size_t at = 0; at < length; at += mask_length) {
        size_t n = smaller(mask_length, length - at);
        uint8_t differs = 0;
        for (size_t i = 0; i < n; i++) differs |= (a[at + i] ^ b[at + i]) & mask[i];
        if (differs) return 0;
    }
    return 1;
}

/* Inlined with constant sizes, the copies below become moves and shuffles. */
TARGET ALWAYS_INLINE void deinterleave_as(uint8_t *restrict frame, const uint8_t *restrict stack,
                                          size_t count, size_t chunk, size_t stride) {
    for (size_t i = 0; i < count; i++) memcpy(frame + i * chunk, stack + i * stride, chunk);
}

TARGET ALWAYS_INLINE void deinterleave_bytes(uint8_t *restrict frame, const uint8_t *restrict stack,
                                             size_t count, size_t stride) {
    for (size_t i = 0; i < count; i++) frame[i] = stack[i * stride];
}

TARGET static void deinterleave(uint8_t *frame, const uint8_t *stack, size_t count, size_t chunk,
                                size_t stride) {
    if (chunk == 1 && stride == 2) deinterleave_bytes(frame, stack, count, 2);
    else if (chunk == 1 && stride == 3) deinterleave_bytes(frame, stack, count, 3);
    else if (chunk == 1 && stride == 4) deinterleave_bytes(frame, stack, count, 4);
    else if (chunk == 1) deinterleave_bytes(frame, stack, count, stride);
    else if (chunk == 2) deinterleave_as(frame, stack, count, 2, stride);
    else if (chunk == 3) deinterleave_as(frame, stack, count, 3, stride);
    else if (chunk == 4) deinterleave_as(frame, stack, count, 4, stride);
    else deinterleave_as(frame, stack, count, chunk, stride);
}

TARGET ALWAYS_INLINE void interleave_as(uint8_t *restrict stack, const uint8_t *const *frames,
                                        size_t frame_count, size_t count, size_t chunk) {
    for (size_t f = 0; f < frame_count; f++) {
        const uint8_t *frame = frames[f];
        for (size_t i = 0; i < count; i++)
            memcpy(stack + (i * frame_count + f) * chunk, frame + i * chunk, chunk);
    }
}

TARGET static void interleave_quads(uint8_t *restrict stack, const uint8_t *const *frames,
                                    size_t count) {
    const uint8_t *a = frames[0], *b = frames[1], *c = frames[2], *d = frames[3];
    for (size_t i = 0; i < count; i++) {
        stack[4 * i] = a[i];
        stack[4 * i + 1] = b[i];
        stack[4 * i + 2] = c[i];
        stack[4 * i + 3] = d[i];
    }
}

TARGET static void interleave(uint8_t *stack, const uint8_t *const *frames, size_t frame_count,
                              size_t count, size_t chunk) {
    if (chunk == 1 && frame_count == 4) interleave_quads(stack, frames, count);
    else if (chunk == 1) interleave_as(stack, frames, frame_count, count, 1);
    else if (chunk == 2) interleave_as(stack, frames, frame_count, count, 2);
    else if (chunk == 3) interleave_as(stack, frames, frame_count, count, 3);
    else if (chunk == 4) interleave_as(stack, frames, frame_count, count, 4);
    else interleave_as(stack, frames, frame_count, count, chunk);
}

TARGET static int advance_quads(uint8_t *restrict frame, uint8_t *restrict last,
                                const uint8_t *restrict stack, size_t pixels) {
    uint32_t differs = 0;
    for (size_t i = 0; i < pixels; i++) {
        uint32_t pixel = load32(stack + 4 * i);
        differs |= pixel ^ load32(last + 4 * i) >> 8;
        store32(last + 4 * i, pixel);
        frame[i] = (uint8_t)(pixel >> 24);
    }
    return (differs & 0xffffff) == 0;
}
