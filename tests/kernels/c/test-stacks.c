/* Streams of stacks go through the encoder, into pages and back, in each layout and at each size.
 * Every instruction set must store what the scalar one does, and decode what it was given. */
#include "codec/decoder.h"
#include "codec/encoder.h"
#include "harness.h"

enum { STEPS = 14, RESTART = 7, NEAR_MISS = 10, REPEAT = 12, MAX_PAGES = 32 };

/* In memory a stack is (pixels, frames, width). It decodes as it is, or as (frames, width, pixels),
 * which is how SB3 transposes images. */
typedef struct {
    size_t pixels, frames, width;
    int transposed;
} Layout;

static size_t item_bytes(Layout l) { return l.pixels * l.frames * l.width; }

static uint32_t random_below(size_t bound) {
    static uint64_t state = 1;
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)((state >> 33) % bound);
}

static void move_on(uint8_t *stack, Layout l, int is_noise) {
    for (size_t p = 0; p < l.pixels; p++) {
        uint8_t *pixel = stack + p * l.frames * l.width, *newest = pixel + (l.frames - 1) * l.width;
        memmove(pixel, pixel + l.width, (l.frames - 1) * l.width);
        for (size_t w = 0; w < l.width; w++)
            if (is_noise || random_below(20) == 0) newest[w] = (uint8_t)random_below(256);
    }
}

static void make_stream(uint8_t *stacks[STEPS], Layout l) {
    size_t size = item_bytes(l);
    for (size_t t = 0; t < STEPS; t++) {
        stacks[t] = exactly(size);
        if (t == 0 || t == RESTART) memset(stacks[t], 0, size);
        else memcpy(stacks[t], stacks[t - 1], size);
        if (t != REPEAT) move_on(stacks[t], l, t == 4);
    }
    /* The last byte that a shift carries over, which a loop's tail must not miss. */
    if (l.frames > 1) stacks[NEAR_MISS][size - l.width - 1] ^= 1;
}

static Split split_of(Layout l) {
    Split split = {.frames = l.frames, .axis = !l.transposed, .run = l.width, .chunk = l.width};
    if (l.transposed && l.width > 1) {
        split.chunk = split.strides[0] = 1;
        split.extents[split.dims++] = l.width;
    }
    split.extents[split.dims] = l.pixels;
    split.strides[split.dims++] = l.frames * l.width;
    return split;
}

static int decodes_to(const uint8_t *out, const uint8_t *stack, Layout l) {
    size_t channels = l.frames * l.width;
    if (!l.transposed) return memcmp(out, stack, item_bytes(l)) == 0;
    for (size_t p = 0; p < l.pixels; p++)
        for (size_t c = 0; c < channels; c++)
            if (out[c * l.pixels + p] != stack[p * channels + c]) return 0;
    return 1;
}

static Field paged(const Block *block, PageEntry table[MAX_PAGES], unsigned shift, Layout l) {
    size_t page_bytes = (size_t)1 << shift, channels = l.frames * l.width;
    for (size_t n = 0; n < MAX_PAGES; n++) table[n] = (PageEntry){.number = -1};
    for (size_t at = 0, n = 1; at < block->size; at += page_bytes, n++) {
        size_t filled = smaller(page_bytes - SLACK, block->size - at);
        CHECK(n < MAX_PAGES);
        table[n] = (PageEntry){(int64_t)n, (uintptr_t)with_slack(block->bytes + at, filled), filled};
    }
    return (Field){
        .table = table, .mask = MAX_PAGES - 1, .shift = shift, .item_bytes = item_bytes(l), .dims = 2,
        .extents = {l.transposed ? channels : l.pixels, l.transposed ? l.pixels : channels},
    };
}

static void check_decoding(const Isa *isa, const Field *field, const int64_t refs[STEPS],
                           uint8_t *stacks[STEPS], Layout l, int streaming) {
    size_t size = item_bytes(l);
    Batch batch = {.columns = 2, .items = STEPS - 1, .refs = {refs, refs + 1}, .streaming = streaming};
    for (size_t c = 0; c < 2; c++) batch.outs[c] = exactly(batch.items * size);
    CHECK(txb_decode(isa, field, &batch) == 0);
    for (size_t c = 0; c < 2; c++) {
        for (size_t i = 0; i < batch.items; i++)
            CHECK(decodes_to(batch.outs[c] + i * size, stacks[i + c], l));
        free(batch.outs[c]);
    }
}

static void check_layout(const Isa **isas, size_t isa_count, Layout l) {
    uint8_t *stacks[STEPS];
    make_stream(stacks, l);
    unsigned shift = 9; /* the smallest pages that will do, so that many records end one */
    while ((size_t)1 << shift < 2 * item_bytes(l)) shift++;
    Encoder *encoders[MAX_ISAS];
    const Block *scalar = NULL;
    for (size_t i = isa_count; i--;) {
        TRYING("%s, (%zu, %zu, %zu), transposed %d", isas[i]->name, l.pixels, l.frames, l.width, l.transposed);
        EncoderConfig config = {
            .isa = isas[i], .streams = 1, .item_bytes = item_bytes(l), .page_bytes = (size_t)1 << shift,
            .reach = 1 << 30, .codec.kind = KIND_KEY, .split = split_of(l),
        };
        CHECK((encoders[i] = txb_encoder_new(&config)));
        const Block *block = txb_encoder_begin(encoders[i], config.page_bytes);
        int64_t refs[STEPS];
        for (size_t t = 0; t < STEPS; t++) CHECK((refs[t] = txb_encoder_add(encoders[i], 0, stacks[t])) > 0);
        CHECK(refs[REPEAT] == refs[REPEAT - 1]);
        CHECK(l.frames == 1 || (block->shifted >= 4 && block->unrelated >= 2));
        if (!scalar) scalar = block;
        CHECK(block->size == scalar->size && memcmp(block->bytes, scalar->bytes, block->size) == 0);

        PageEntry table[MAX_PAGES];
        Field field = paged(block, table, shift, l);
        CHECK(txb_check(&field, refs, STEPS, config.reach, NULL, NULL) == STEPS);
        for (int streaming = 0; streaming < 2; streaming++)
            check_decoding(isas[i], &field, refs, stacks, l, streaming);
        for (size_t n = 0; n < MAX_PAGES; n++) free((void *)(uintptr_t)table[n].address);
    }
    for (size_t i = 0; i < isa_count; i++) txb_encoder_free(encoders[i]);
    for (size_t t = 0; t < STEPS; t++) free(stacks[t]);
}

static void check_both_orders(const Isa **isas, size_t isa_count, Layout l) {
    for (l.transposed = 0; l.transposed < 2; l.transposed++) check_layout(isas, isa_count, l);
}

int main(void) {
    static const size_t frames[] = {1, 2, 3, 4, 9}, widths[] = {1, 2, 3, 4, 17};
    const Isa *isas[MAX_ISAS];
    size_t isa_count = announce_isas(isas), cases = 0;
    for (size_t f = 0; f < 5; f++) {
        for (size_t w = 0; w < 5; w++) {
            /* Single bytes have the most vector code: try every remainder of it. */
            size_t step = widths[w] == 1 ? 1 : 13, over_a_tile = TILE_BYTES / widths[w] + 1;
            for (size_t pixels = 32; pixels <= 97; pixels += step, cases += 2)
                check_both_orders(isas, isa_count, (Layout){pixels, frames[f], widths[w], 0});
            if (frames[f] == 4) check_both_orders(isas, isa_count, (Layout){over_a_tile, 4, widths[w], 0});
        }
    }
    for (size_t width = 32; width <= 97; width++, cases++) /* whole frames, one after the other */
        check_layout(isas, isa_count, (Layout){1, width % 16 ? 4 : MAX_FRAMES, width, 0});
    printf("%zu\n", cases);
    return 0;
}
