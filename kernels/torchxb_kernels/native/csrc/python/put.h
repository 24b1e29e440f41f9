/* What python/put.c shares with python/append.c. */
#ifndef TXB_PY_PUT_H
#define TXB_PY_PUT_H

#include "python/array.h"

enum { MAX_COLUMNS_PUT = 48, MAX_ATTRIBUTES = 8 };

/* One row, or a run of rows, which is one more axis in the values. */
typedef struct {
    Py_ssize_t start, count;
    int is_run;
} Rows;

/* Returns 0, with no exception, for anything but a whole number or a plain slice. */
int txb_read_rows(PyObject *at, Rows *rows);

/* Whether each value fits those rows of its column; then, `for_real`, writes them all. Columns with a
 * bit in `skipped` are left out. */
int txb_put(PyObject *columns, PyObject *values, const Rows *rows, uint64_t any_shape, uint64_t skipped,
            int for_real);

/* The attributes that a commit sets. The references are borrowed. */
typedef struct {
    Py_ssize_t count;
    PyObject *targets[MAX_ATTRIBUTES], *names[MAX_ATTRIBUTES], *values[MAX_ATTRIBUTES];
} Attributes;

/* Returns 0, with no exception, for anything but a short list or tuple of (target, name, value). */
int txb_read_attributes(PyObject *assignments, Attributes *attributes);

/* Returns 0 with an exception if one cannot be set. */
int txb_set_attributes(const Attributes *attributes);

#endif
