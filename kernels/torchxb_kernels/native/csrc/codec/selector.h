/* Chooses between rle and a library codec, for one stream. reference/selector.py explains it. */
#ifndef TXB_SELECTOR_H
#define TXB_SELECTOR_H

#include <stdint.h>

enum { WINDOW_FRAMES = 32, FRAMES_FOR_A_SAMPLE = 8, LONGEST_REST = 64 };

/* All zeros is the start: rle is in use, and the first window is a trial. */
typedef struct {
    int uses_library;
    unsigned frames, rest, last_rest;
    uint64_t spent, trial_spent, least, most;
} Selector;

/* How many frames the next one stands for in the trial, or 0 if it is not measured. */
static inline unsigned trial_weight(const Selector *c) {
    if (c->rest) return 0;
    return c->uses_library ? 1 : c->frames % FRAMES_FOR_A_SAMPLE == FRAMES_FOR_A_SAMPLE - 1 ? FRAMES_FOR_A_SAMPLE : 0;
}

static inline void choose_codec(Selector *c) {
    uint64_t rle = c->uses_library ? c->trial_spent : c->spent;
    uint64_t library = c->uses_library ? c->spent : c->trial_spent;
    int prefers_library = 8 * library < 7 * rle;
    c->last_rest = prefers_library != c->uses_library ? 0 : c->last_rest ? 2 * c->last_rest : 1;
    c->rest = c->last_rest = c->last_rest < LONGEST_REST ? c->last_rest : LONGEST_REST;
    c->uses_library = prefers_library;
    c->least = prefers_library ? library / 2 : 0;
    c->most = prefers_library ? 2 * library : 2 * rle > library / 2 ? 2 * rle : library / 2;
}

static inline void count_frame(Selector *c, uint64_t size, uint64_t trial_size) {
    c->trial_spent += trial_weight(c) * trial_size;
    c->spent += size;
    if (++c->frames < WINDOW_FRAMES) return;
    if (!c->rest) choose_codec(c);
    else if (c->spent < c->least || c->spent > c->most) c->rest = c->last_rest = 0;
    else c->rest--;
    c->frames = 0;
    c->spent = c->trial_spent = 0;
}

#endif
