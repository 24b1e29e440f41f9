/* Selects rows of plain arrays, as selection.py describes.
 *
 * This takes only the usual cases. On anything else, mistakes included, the functions that Python
 * calls return None, and NumPy does the work or names the fault. */
#ifndef TXB_PY_TAKE_H
#define TXB_PY_TAKE_H

#include "python/array.h"

/* With no axes, the columns are the batch already. */
typedef struct {
    int axes;
    const NdArray *first;
    const int64_t *along[2];
    int64_t highest[2];
    size_t items;
} Index;

typedef struct {
    const NdArray *values, *flags; /* `flags` only for a Masked column */
    size_t row_bytes;
} Column;

/* Reads a list of arrays, or takes None. Returns 1, 0 if it is not a usual index, or
 * -1 with an exception. */
int txb_read_index(PyObject *entries, Index *index);

/* Returns 0 unless `object` is a usual column that has all the rows of the index. */
int txb_read_column(PyObject *object, const Index *index, Column *column);

/* Copies the rows to `out`, which has room for `index->items * column->row_bytes`. */
void txb_copy_rows(uint8_t *out, const Column *column, const Index *index);

/* The rows as an array, which is new unless the index has no axes; or null with an exception. */
PyObject *txb_take_column(const Column *column, const Index *index);

/* A list of every column's rows. Returns None if NumPy must take them, or null with an exception. */
PyObject *txb_take(PyObject *columns, PyObject *entries);

#endif
