/* What the Python bindings share. The C in the other folders does not depend on Python. */
#ifndef TXB_PY_MODULE_H
#define TXB_PY_MODULE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h> /* It must come before any system header, so every file includes this one first. */

/* Note [Newer headers]
 * One abi3 wheel serves Python 3.10 and later, whichever of them built it. Two things break that:
 * - Some headers from 3.12 on return None, True and False without the reference that older
 *   versions need, so the macros are defined again here.
 * - With those from 3.13 on, a format that has `#` fails on older versions, so none is used. */
#undef Py_RETURN_NONE
#undef Py_RETURN_TRUE
#undef Py_RETURN_FALSE
#undef Py_RETURN_NOTIMPLEMENTED
#define Py_RETURN_NONE return Py_NewRef(Py_None)
#define Py_RETURN_TRUE return Py_NewRef(Py_True)
#define Py_RETURN_FALSE return Py_NewRef(Py_False)
#define Py_RETURN_NOTIMPLEMENTED return Py_NewRef(Py_NotImplemented)

#include "simd/isa.h"
#include "codec/records.h"

extern const Isa *txb_isa;

/* A Python function that a kernel may call, and the state of the thread that runs the kernel. */
typedef struct {
    PyObject *function;
    PyThreadState *thread; /* null while the thread holds the GIL */
} Callback;

/* Note [Keeping the GIL]
 * Beside a busy Python thread, taking the GIL back costs a switch interval, which is 5 ms. So a kernel
 * keeps the GIL for work that takes less: zstd, the slowest decoder, writes this much in about 3 ms. */
enum { GIL_RELEASE_BYTES = 2 << 20 };

/* Releases the GIL if the work ahead, in decoded bytes, is long enough. */
static inline void begin_kernel(Callback *callback, size_t bytes) {
    callback->thread = bytes >= GIL_RELEASE_BYTES ? PyEval_SaveThread() : NULL;
}

static inline void end_kernel(Callback *callback) {
    if (callback->thread) PyEval_RestoreThread(callback->thread);
}

/* A kernel puts these two around a call to Python. */
static inline void enter_python(Callback *callback) { end_kernel(callback); }

static inline void leave_python(Callback *callback) {
    if (callback->thread) callback->thread = PyEval_SaveThread();
}

/* The Expand of kinds.h, with a Callback as its context. */
int txb_expand(void *context, uint8_t *frame, size_t length, const Record *record);

/* Raises the exception for a kernel's negative result, and returns null. */
PyObject *txb_raise(int status);

/* Reads a tuple of at most MAX_DIMS sizes; returns how many, or -1 with an exception. */
Py_ssize_t txb_read_sizes(PyObject *tuple, size_t *sizes);

/* Fills `field` from a (page entries, page shift, item bytes, item shape) tuple, which the caller
 * keeps alive. Returns 0 with an exception if it is not one. */
int txb_read_field(PyObject *description, Field *field);

#define FAST(function) (PyCFunction)(void (*)(void))(function), METH_FASTCALL

#endif
