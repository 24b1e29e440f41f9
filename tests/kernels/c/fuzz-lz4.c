/* Compares the LZ4 decoder with liblz4, on whole blocks and on damaged ones.
 *
 * The decoder must stay within its slack on any bytes, decode all that the check passes, and
 * give the same bytes as liblz4 wherever both decode. Arguments: a seed and a number of rounds. */
#include <lz4.h>
#include <lz4hc.h>

#include "codec/lz4.h"
#include "harness.h"

static uint64_t state;

static size_t below(size_t bound) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (size_t)(state >> 32) % bound;
}

/* Mostly small, sometimes up to the longest distance that a match can have. */
static size_t any_count(void) { return 1 + below((size_t)4 << below(below(8) ? 6 : 15)); }

/* Noise and repeats of every length and distance. */
static void make_frame(uint8_t *frame, size_t length) {
    for (size_t at = 0; at < length;) {
        size_t distance = below(3) ? any_count() : 0, end = smaller(length, at + any_count());
        for (; at < end; at++) frame[at] = distance && distance <= at ? frame[at - distance] : (uint8_t)below(256);
    }
}

static size_t read_length(const uint8_t **at, size_t count) {
    for (int more = count == 15; more; more = *(*at)++ == 255) count += **at;
    return count;
}

/* Trusts its input as a device's decoder does. Its buffers have not a byte to spare. */
static void decode_trustingly(uint8_t *out, size_t length, const uint8_t *block, size_t size) {
    const uint8_t *at = block;
    size_t made = 0;
    for (;;) {
        size_t token = *at++, literals = read_length(&at, token >> 4);
        memcpy(out + made, at, literals);
        at += literals;
        made += literals;
        if (at == block + size) break;
        size_t distance = load16(at);
        at += 2;
        CHECK(distance > 0);
        for (size_t left = read_length(&at, token & 15) + 4; left; left--, made++) out[made] = out[made - distance];
    }
    CHECK(made == length);
}

/* Returns whether the block passed the check. */
static int compare(const uint8_t *bytes, size_t size, size_t length) {
    /* liblz4 wants room after a match, which the check demands and the decoder does not. */
    enum { ROOM = 32 };
    uint8_t *block = memcpy(exactly(size), bytes, size), *padded = with_slack(bytes, size);
    uint8_t *ours = exactly(length + SLACK), *theirs = exactly(length + ROOM), *trusted = exactly(length);
    int is_valid = txb_lz4_check(NULL, &(Record){.payload = block, .size = size}, length) == 0;
    int decodes = txb_lz4_decode(NULL, ours, NULL, &(Record){.payload = padded, .size = size}, length) == 0;
    int made = LZ4_decompress_safe((char *)block, (char *)theirs, (int)size, (int)length + (is_valid ? 0 : ROOM));
    if (decodes) {
        decode_trustingly(trusted, length, block, size);
        CHECK(memcmp(ours, trusted, length) == 0);
        CHECK(made < 0 || (made == (int)length && memcmp(ours, theirs, length) == 0));
    }
    if (is_valid) CHECK(decodes && made == (int)length);
    free(block), free(padded), free(ours), free(theirs), free(trusted);
    return is_valid;
}

int main(int argc, char **argv) {
    CHECK(argc == 3);
    state = strtoull(argv[1], NULL, 10);
    size_t rounds = strtoull(argv[2], NULL, 10), passed = 0, refused = 0;
    for (size_t round = 0; round < rounds; round++) {
        TRYING("round %zu", round);
        size_t length = below(64) ? 1 + below(1500) : 1 + below(150000);
        int capacity = LZ4_compressBound((int)length);
        uint8_t *frame = exactly(length), *block = exactly((size_t)capacity);
        make_frame(frame, length);
        size_t size = (size_t)(below(8) ? LZ4_compress_default((char *)frame, (char *)block, (int)length, capacity)
                                        : LZ4_compress_HC((char *)frame, (char *)block, (int)length, capacity, 3));
        CHECK(compare(block, size, length));
        CHECK(!compare(block, size, length + 1 + below(40)));
        if (length > 1) CHECK(!compare(block, size, 1 + below(length - 1)));
        compare(block, 1 + below(size), length);
        for (int damages = 0; damages < 6; damages++) {
            size_t at = below(2) ? below(size) : size - 1 - below(smaller(size, 20));
            const uint8_t before = block[at];
            const uint8_t choices[] = {0, 15, 240, 255, (uint8_t)(before + 1), (uint8_t)(before - 16), (uint8_t)below(256)};
            block[at] = choices[below(sizeof choices)];
            if (compare(block, size, length)) passed++;
            else refused++;
            if (below(4)) block[at] = before;
        }
        free(frame), free(block);
    }
    printf("%zu %zu\n", passed, refused);
    return 0;
}
