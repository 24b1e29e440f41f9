/* The streaming copy of isa.h on x86. The including file defines TARGET and stream64(out, in). */

TARGET static void stream(uint8_t *stack, const uint8_t *frame, size_t length) {
    /* Frames follow each other at any multiple of 16. Streaming the partial cache lines at their
     * ends too lets the processor combine them, where an ordinary store would first read one. */
    size_t at = smaller(length, (16 - (uintptr_t)stack % 16) % 16);
    if (at) memcpy(stack, frame, at);
    for (; at + 16 <= length && (uintptr_t)(stack + at) % 64; at += 16)
        _mm_stream_si128((__m128i *)(stack + at), _mm_loadu_si128((const __m128i *)(frame + at)));
    for (; at + 64 <= length; at += 64) stream64(stack + at, frame + at);
    for (; at + 16 <= length; at += 16)
        _mm_stream_si128((__m128i *)(stack + at), _mm_loadu_si128((const __m128i *)(frame + at)));
    if (at < length) memcpy(stack + at, frame + at, length - at);
}

static void fence(void) { _mm_sfence(); }
