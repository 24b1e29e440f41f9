/* What the files that face Python share. The files in the other folders know nothing of it. */
#ifndef TXB_PY_MODULE_H
#define TXB_PY_MODULE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "simd/isa.h"
#include "codec/records.h"

extern const Isa *txb_isa;

/* A Python function that the kernels call, although they run with the GIL released. */
typedef struct {
    PyObject *function;
    PyThreadState *thread;
} Callback;

/* The Expand of decoder.h, with a Callback as its context. */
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
