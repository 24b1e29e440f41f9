/* Gathers rows of several plain arrays in one call. On anything but the usual cases, mistakes
 * included, it returns None, and NumPy does the work or names the fault. */
#include "python/array.h"

typedef struct {
    int axes;
    const NdArray *first;
    const int64_t *along[2];
    int64_t highest[2];
    size_t items;
} Index;

static int read_index(PyObject *arrays, Index *index) {
    Py_ssize_t axes = PyTuple_Size(arrays);
    if (axes < 1 || axes > 2) return 0;
    index->axes = (int)axes;
    for (int a = 0; a < axes; a++) {
        const NdArray *array = as_numbers(PyTuple_GetItem(arrays, a), 'i', 8, 0);
        if (a == 0) index->first = array;
        if (!array || array->dims != index->first->dims) return 0;
        for (int d = 0; d < array->dims; d++)
            if (array->shape[d] != index->first->shape[d]) return 0;
        const int64_t *along = index->along[a] = (const int64_t *)array->data;
        int64_t lowest = 0, highest = -1;
        size_t items = index->items = elements_from(array, 0);
        for (size_t i = 0; i < items; i++) {
            lowest = along[i] < lowest ? along[i] : lowest;
            highest = along[i] > highest ? along[i] : highest;
        }
        if (lowest < 0) return 0;
        index->highest[a] = highest;
    }
    return 1;
}

static const NdArray *as_column(PyObject *object, const Index *index) {
    const NdArray *column = as_array(object, ARRAY_CONTIGUOUS);
    if (!column || !number_bytes(column->dtype) || column->dims < index->axes ||
        index->first->dims + column->dims > MAX_DIMS)
        return NULL;
    for (int a = 0; a < index->axes; a++)
        if (index->highest[a] >= column->shape[a]) return NULL;
    return column;
}

/* For short rows, a call to memcpy would cost as much as the copy. */
ALWAYS_INLINE void copy_row(uint8_t *to, const uint8_t *from, size_t bytes) {
    if (bytes < 16 || bytes > 128) {
        memcpy(to, from, bytes);
        return;
    }
    for (size_t at = 0; at + 16 < bytes; at += 16) memcpy(to + at, from + at, 16);
    memcpy(to + bytes - 16, from + bytes - 16, 16);
}

ALWAYS_INLINE void gather_rows(uint8_t *out, const NdArray *column, const Index *index, size_t bytes) {
    enum { AHEAD = 24 };
    const int64_t *rows = index->along[0], *inner = index->axes == 2 ? index->along[1] : NULL;
    const int64_t width = inner ? column->shape[1] : 1;
    const uint8_t *base = column->data;
    const size_t items = index->items, lead = bytes > 8 ? AHEAD : 0;
#define ROW(i) (base + (size_t)(rows[i] * width + (inner ? inner[i] : 0)) * bytes)
    for (size_t i = 0; i < items + lead; i++) {
        if (lead && i < items) {
            PREFETCH(ROW(i));
            PREFETCH(ROW(i) + bytes - 1);
        }
        if (i >= lead) copy_row(out + (i - lead) * bytes, ROW(i - lead), bytes);
    }
#undef ROW
}

static PyObject *take_column(const NdArray *column, const Index *index) {
    Py_ssize_t shape[MAX_DIMS];
    int dims = 0;
    for (int d = 0; d < index->first->dims; d++) shape[dims++] = index->first->shape[d];
    for (int d = index->axes; d < column->dims; d++) shape[dims++] = column->shape[d];
    PyObject *out = txb_new_array(shape, dims, column->dtype);
    if (!out) return NULL;
    size_t bytes = number_bytes(column->dtype) * elements_from(column, index->axes);
    if (bytes == 4) gather_rows(((NdArray *)out)->data, column, index, 4);
    else if (bytes == 8) gather_rows(((NdArray *)out)->data, column, index, 8);
    else gather_rows(((NdArray *)out)->data, column, index, bytes);
    return out;
}

static PyObject *take(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 2 || !PyList_Check(args[0]) || !PyTuple_Check(args[1]))
        return PyErr_Format(PyExc_TypeError, "expected a list of columns and an index");
    Index index = {0};
    if (!read_index(args[1], &index)) Py_RETURN_NONE;
    Py_ssize_t columns = PyList_Size(args[0]);
    PyObject *outs = PyList_New(columns);
    for (Py_ssize_t c = 0; outs && c < columns; c++) {
        const NdArray *column = as_column(PyList_GetItem(args[0], c), &index);
        if (!column) {
            Py_DECREF(outs);
            Py_RETURN_NONE;
        }
        PyObject *out = take_column(column, &index);
        if (!out || PyList_SetItem(outs, c, out) < 0) Py_CLEAR(outs);
    }
    return outs;
}

static PyObject *mask_out(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 2) return PyErr_Format(PyExc_TypeError, "expected values and flags");
    const NdArray *values = as_numbers(args[0], 'f', 4, ARRAY_WRITABLE), *flags = as_numbers(args[1], 'f', 4, 0);
    if (!values || !flags || values->dims != 1 || flags->dims != 1 || values->shape[0] != flags->shape[0])
        Py_RETURN_FALSE;
    for (Py_ssize_t i = 0; i < values->shape[0]; i++) ((float *)values->data)[i] *= 1 - ((float *)flags->data)[i];
    Py_RETURN_TRUE;
}

PyMethodDef txb_take_methods[] = {
    {"take", FAST(take), NULL},
    {"mask_out", FAST(mask_out), NULL},
    {NULL, NULL, 0, NULL},
};
