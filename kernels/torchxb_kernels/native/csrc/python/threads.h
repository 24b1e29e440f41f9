/* Shares a loop among threads.
 *
 * Note [Threads]
 * Starting a thread takes as long as decoding a small batch, so helpers wait between calls, and end after
 * a second with no work. Every thread takes the next part of the loop whenever it is free, and a helper that
 * has not woken by the end is not waited for. So on a busy machine a call waits at most for each helper's
 * present part.
 *
 * Helpers never call Python, and are done with a call's memory when it returns, so Ctrl-C cannot leave one
 * reading pages. A forked child has none of them, and starts its own. */
#ifndef TXB_PY_THREADS_H
#define TXB_PY_THREADS_H

#include "python/module.h"

/* Runs on each thread, and calls txb_next_part with `parts` until there are none left. Returns 0 or a
 * negative error. */
typedef int (*Work)(void *context, void *parts);

/* Claims the iterations from `start` to before `stop`. Returns 0 if all are taken. */
int txb_next_part(void *parts, size_t *start, size_t *stop);

/* Starts the helpers that so many threads lack. Python needs the GIL for that. */
void txb_start_helpers(size_t threads);

/* Does a loop of `count` iterations on the calling thread and up to `threads - 1` helpers. It needs no GIL.
 * Returns 0, or the error of any of the threads. */
int txb_share_work(Work work, void *context, size_t count, size_t threads);

#endif
