#include "python/threads.h"

/* Python's locks serve as semaphores here, since they are the same on every system. */
enum { MAX_HELPERS = 15, IDLE_MICROSECONDS = 1000000 };
/* A helper's last part is short, so the caller tries this often for the result before it sleeps. */
enum { TRIES_BEFORE_SLEEPING = 2000 };

typedef struct {
    PyThread_type_lock lock; /* null if there is only one thread */
    size_t next, count, threads;
    Work work;
    void *context;
} Loop;

typedef struct {
    PyThread_type_lock wake, done; /* each is held, except to give that signal */
    Loop *loop;                    /* null while no call has hired this helper */
    int is_alive, status;
} Helper;

static Helper helpers[MAX_HELPERS];
static PyThread_type_lock hiring; /* guards each helper's `loop` and `is_alive` */

int txb_next_part(void *parts, size_t *start, size_t *stop) {
    Loop *loop = parts;
    if (loop->lock) PyThread_acquire_lock(loop->lock, WAIT_LOCK);
    /* The parts shrink towards the end, so that the threads finish together. */
    const size_t left = loop->count - loop->next, share = left / (2 * loop->threads);
    *start = loop->next;
    *stop = loop->next += loop->lock ? smaller(left, share + 1) : left;
    if (loop->lock) PyThread_release_lock(loop->lock);
    return left != 0;
}

static void help(void *argument) {
    Helper *helper = argument;
    for (int is_alive = 1; is_alive;) {
        if (PyThread_acquire_lock_timed(helper->wake, IDLE_MICROSECONDS, 0) == PY_LOCK_ACQUIRED) {
            helper->status = helper->loop->work(helper->loop->context, helper->loop);
            PyThread_release_lock(helper->done);
            continue;
        }
        PyThread_acquire_lock(hiring, WAIT_LOCK);
        is_alive = helper->is_alive = helper->loop != NULL;
        PyThread_release_lock(hiring);
    }
}

static int make_held(PyThread_type_lock *lock) {
    return *lock || ((*lock = PyThread_allocate_lock()) && PyThread_acquire_lock(*lock, WAIT_LOCK));
}

void txb_start_helpers(size_t threads) {
    if (threads < 2 || !hiring) return;
    PyThread_acquire_lock(hiring, WAIT_LOCK);
    for (Helper *helper = helpers; helper < helpers + smaller(threads - 1, MAX_HELPERS); helper++)
        if (!helper->is_alive)
            helper->is_alive = make_held(&helper->wake) && make_held(&helper->done) &&
                               PyThread_start_new_thread(help, helper) != (unsigned long)-1;
    PyThread_release_lock(hiring);
}

/* Wakes free helpers for the loop, and returns how many it got. */
static size_t hire(Loop *loop, Helper **hired) {
    size_t count = 0;
    PyThread_acquire_lock(hiring, WAIT_LOCK);
    for (Helper *helper = helpers; helper < helpers + MAX_HELPERS && count + 1 < loop->threads; helper++) {
        if (helper->loop || !helper->is_alive) continue;
        helper->status = 0;
        helper->loop = loop;
        PyThread_release_lock((hired[count++] = helper)->wake);
    }
    PyThread_release_lock(hiring);
    return count;
}

/* Takes back a helper's signal to wake if it has not yet seen that, or else waits for its result. */
static int dismiss(Helper *helper) {
    int is_done = PyThread_acquire_lock(helper->wake, NOWAIT_LOCK);
    for (int tries = 0; !is_done; tries++) is_done = PyThread_acquire_lock(helper->done, tries >= TRIES_BEFORE_SLEEPING);
    const int status = helper->status;
    PyThread_acquire_lock(hiring, WAIT_LOCK);
    helper->loop = NULL;
    PyThread_release_lock(hiring);
    return status;
}

int txb_share_work(Work work, void *context, size_t count, size_t threads) {
    Loop loop = {.count = count, .threads = smaller(smaller(threads, count), MAX_HELPERS + 1), .work = work, .context = context};
    Helper *hired[MAX_HELPERS];
    if (loop.threads > 1 && hiring) loop.lock = PyThread_allocate_lock();
    if (!loop.lock) loop.threads = 1;
    size_t helping = loop.lock ? hire(&loop, hired) : 0;
    int status = work(context, &loop);
    while (helping--) {
        const int own = dismiss(hired[helping]);
        if (own) status = own;
    }
    if (loop.lock) PyThread_free_lock(loop.lock);
    return status;
}

/* Runs on import, and in a forked child. The old locks are not freed, since a lost thread may hold one. */
static PyObject *forget_threads(PyObject *module, PyObject *unused) {
    memset(helpers, 0, sizeof helpers);
    hiring = PyThread_allocate_lock();
    Py_RETURN_NONE;
}

PyMethodDef txb_threads_methods[] = {{"forget_threads", forget_threads, METH_NOARGS, NULL}, {NULL, NULL, 0, NULL}};
