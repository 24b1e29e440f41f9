/* Chooses between rle and a library codec, for one stream. reference/contest.py explains it. */
#ifndef TXB_CONTEST_H
#define TXB_CONTEST_H

#include <stdint.h>

enum { WINDOW_FRAMES = 32, FRAMES_FOR_A_SAMPLE = 8, LONGEST_REST = 64 };

/* All zeros is the start: rle leads, and is on trial. */
typedef struct {
    int library_leads;
    unsigned frames, rest, last_rest;
    uint64_t spent, rival_spent, least, most;
} Contest;

/* For how many frames the next one's size under the rival should count. 0 is not to try it. */
static inline unsigned rival_weight(const Contest *c) {
    if (c->rest) return 0;
    return c->library_leads ? 1 : c->frames % FRAMES_FOR_A_SAMPLE == FRAMES_FOR_A_SAMPLE - 1 ? FRAMES_FOR_A_SAMPLE : 0;
}

static inline void judge(Contest *c) {
    uint64_t rle = c->library_leads ? c->rival_spent : c->spent;
    uint64_t library = c->library_leads ? c->spent : c->rival_spent;
    int library_wins = 8 * library < 7 * rle;
    c->last_rest = library_wins != c->library_leads ? 0 : c->last_rest ? 2 * c->last_rest : 1;
    c->rest = c->last_rest = c->last_rest < LONGEST_REST ? c->last_rest : LONGEST_REST;
    c->library_leads = library_wins;
    c->least = library_wins ? library / 2 : 0;
    c->most = library_wins ? 2 * library : 2 * rle > library / 2 ? 2 * rle : library / 2;
}

static inline void count_frame(Contest *c, uint64_t size, uint64_t rival_size) {
    c->rival_spent += rival_weight(c) * rival_size;
    c->spent += size;
    if (++c->frames < WINDOW_FRAMES) return;
    if (!c->rest) judge(c);
    else if (c->spent < c->least || c->spent > c->most) c->rest = c->last_rest = 0;
    else c->rest--;
    c->frames = 0;
    c->spent = c->rival_spent = 0;
}

#endif
