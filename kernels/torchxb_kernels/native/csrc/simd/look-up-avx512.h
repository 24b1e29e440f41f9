/* The `look_up_run` of loops-table.h, for 64 numbers at a time and with no loads that depend on them.
 *
 * The table is split into byte planes of four registers each, so two shuffles and a blend give one byte
 * of all 64 numbers. Unpacking then joins the bytes. It works within each 16 bytes of a register, so the
 * slots are first put in the order which that undoes. */
#define HAS_VECTOR_LOOK_UP

TARGET ALWAYS_INLINE __m512i look_up_plane(const uint8_t *plane, __m512i slots, __mmask64 is_high) {
    __m512i low = _mm512_permutex2var_epi8(_mm512_load_si512(plane), slots, _mm512_load_si512(plane + 64));
    __m512i high = _mm512_permutex2var_epi8(_mm512_load_si512(plane + 128), slots, _mm512_load_si512(plane + 192));
    return _mm512_mask_blend_epi8(is_high, low, high);
}

TARGET ALWAYS_INLINE void join_bytes(__m512i *bytes, size_t size) {
    UNROLLED for (size_t width = 1; width < size; width *= 2) {
        __m512i joined[8];
        UNROLLED for (size_t i = 0; i < size / 2; i++) {
            joined[2 * i] = _mm512_unpacklo_epi8(bytes[i], bytes[i + size / 2]);
            joined[2 * i + 1] = _mm512_unpackhi_epi8(bytes[i], bytes[i + size / 2]);
        }
        UNROLLED for (size_t i = 0; i < size; i++) bytes[i] = joined[i];
    }
}

TARGET ALWAYS_INLINE void look_up_run(uint8_t *restrict out, const uint8_t *restrict stored, size_t count,
                                      const uint8_t *restrict values, size_t channels, int streaming, size_t size) {
    _Alignas(64) uint8_t planes[MAX_CHANNELS][8][TABLE_SLOTS], order[64], lane_channels[64];
    __mmask64 lanes_of[2 * MAX_CHANNELS]; /* by channel, counted from that of a vector's first number */
    for (size_t c = 0; c < channels; c++)
        for (size_t slot = 0; slot < TABLE_SLOTS; slot++)
            UNROLLED for (size_t b = 0; b < size; b++) planes[c][b][slot] = values[(c * TABLE_SLOTS + slot) * size + b];
    for (uint8_t lane = 0; lane < 64; lane++) {
        order[lane] = (uint8_t)(lane % 16 / (16 / size) * (64 / size) + lane / 16 * (16 / size) + lane % (16 / size));
        lane_channels[lane] = channels == 3 ? order[lane] % 3 : order[lane] & (uint8_t)(channels - 1);
    }
    for (size_t c = 0; c < channels; c++)
        lanes_of[c] = lanes_of[c + channels] = _mm512_cmpeq_epi8_mask(_mm512_load_si512(lane_channels), _mm512_set1_epi8((char)c));

    /* Vectors are stored in whole cache lines. The numbers before and after those are copied singly. */
    const size_t head = (uintptr_t)out % size ? count : smaller(count, (0 - (uintptr_t)out) % 64 / size);
    const size_t tail = count - (count - head) % 64, turn = 64 % channels;
    for (size_t i = head ? 0 : tail; i < count; i = i + 1 == head ? tail : i + 1)
        memcpy(out + i * size, values + (i % channels * TABLE_SLOTS + stored[i]) * size, size);
    for (size_t i = head, first = head % channels; i < tail; i += 64, first += turn, first -= first < channels ? 0 : channels) {
        const __m512i slots = _mm512_permutexvar_epi8(_mm512_load_si512(order), _mm512_loadu_si512(stored + i));
        const __mmask64 is_high = _mm512_movepi8_mask(slots);
        __m512i bytes[8];
        UNROLLED for (size_t b = 0; b < size; b++) bytes[b] = look_up_plane(planes[0][b], slots, is_high);
        for (size_t c = 1; c < channels; c++)
            UNROLLED for (size_t b = 0; b < size; b++)
                bytes[b] = _mm512_mask_blend_epi8(lanes_of[c + channels - first], bytes[b], look_up_plane(planes[c][b], slots, is_high));
        join_bytes(bytes, size);
        UNROLLED for (size_t b = 0; b < size; b++) {
            if (streaming) _mm512_stream_si512((void *)(out + i * size + 64 * b), bytes[b]);
            else _mm512_store_si512(out + i * size + 64 * b, bytes[b]);
        }
    }
}
