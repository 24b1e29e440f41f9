#include "python/take.h"

static int read_arrays(PyObject *arrays, Index *index) {
    Py_ssize_t axes = PyList_Size(arrays);
    if (axes < 1 || axes > 2) return 0;
    index->axes = (int)axes;
    for (int a = 0; a < axes; a++) {
        const NdArray *array = as_numbers(PyList_GetItem(arrays, a), 'i', 8, 0);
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

int txb_read_index(PyObject *entries, Index *index) {
    *index = (Index){.items = 1};
    if (entries == Py_None) return 1;
    if (!PyList_Check(entries)) return PyErr_SetString(PyExc_TypeError, "an index is a list or None"), -1;
    return read_arrays(entries, index);
}

static const NdArray *as_column(PyObject *object, const Index *index) {
    const NdArray *column = as_array(object, ARRAY_CONTIGUOUS);
    if (!column || !number_bytes(column->dtype) || column->dims < index->axes ||
        (index->axes && index->first->dims + column->dims > MAX_DIMS))
        return NULL;
    for (int a = 0; a < index->axes; a++)
        if (index->highest[a] >= column->shape[a]) return NULL;
    return column;
}

int txb_read_column(PyObject *object, const Index *index, Column *column) {
    int is_masked = PyTuple_Check(object) && PyTuple_Size(object) == 2;
    const NdArray *values = as_column(is_masked ? PyTuple_GetItem(object, 0) : object, index), *flags = NULL;
    if (!values) return 0;
    *column = (Column){values, NULL, number_bytes(values->dtype) * elements_from(values, index->axes)};
    if (!is_masked) return 1;
    column->flags = flags = as_column(PyTuple_GetItem(object, 1), index);
    return flags && index->axes && column->row_bytes == sizeof(float) && is_type(values, 'f', 4) && is_type(flags, 'f', 4) &&
           flags->dims == values->dims && !memcmp(flags->shape, values->shape, (size_t)flags->dims * sizeof *flags->shape);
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

static void mask_rows(uint8_t *out, const NdArray *flags, const Index *index) {
    const int64_t *rows = index->along[0], *inner = index->axes == 2 ? index->along[1] : NULL;
    for (size_t i = 0; i < index->items; i++) {
        float flag;
        size_t row = (size_t)(inner ? rows[i] * flags->shape[1] + inner[i] : rows[i]);
        memcpy(&flag, flags->data + row * sizeof flag, sizeof flag);
        ((float *)out)[i] *= 1 - flag;
    }
}

void txb_copy_rows(uint8_t *out, const Column *column, const Index *index) {
    if (!index->axes) memcpy(out, column->values->data, column->row_bytes);
    else if (column->row_bytes == 4) gather_rows(out, column->values, index, 4);
    else if (column->row_bytes == 8) gather_rows(out, column->values, index, 8);
    else gather_rows(out, column->values, index, column->row_bytes);
    if (column->flags) mask_rows(out, column->flags, index);
}

PyObject *txb_take_column(const Column *column, const Index *index) {
    const NdArray *values = column->values;
    if (!index->axes) return Py_NewRef((PyObject *)values);
    Py_ssize_t shape[MAX_DIMS];
    int dims = 0;
    for (int d = 0; d < index->first->dims; d++) shape[dims++] = index->first->shape[d];
    for (int d = index->axes; d < values->dims; d++) shape[dims++] = values->shape[d];
    PyObject *out = txb_new_array(shape, dims, values->dtype);
    if (out) txb_copy_rows(((NdArray *)out)->data, column, index);
    return out;
}

PyObject *txb_take(PyObject *columns, PyObject *entries) {
    Index index;
    Column column;
    int outcome = txb_read_index(entries, &index);
    if (outcome <= 0) return outcome ? NULL : Py_NewRef(Py_None);
    Py_ssize_t count = PyList_Size(columns);
    PyObject *outs = count < 0 ? NULL : PyList_New(count);
    for (Py_ssize_t c = 0; outs && c < count; c++) {
        if (!txb_read_column(PyList_GetItem(columns, c), &index, &column)) return Py_DECREF(outs), Py_NewRef(Py_None);
        PyObject *out = txb_take_column(&column, &index);
        if (!out || PyList_SetItem(outs, c, out) < 0) Py_CLEAR(outs);
    }
    return outs;
}

static PyObject *take(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 2) return PyErr_Format(PyExc_TypeError, "expected a list of columns and an index");
    return txb_take(args[0], args[1]);
}

PyMethodDef txb_take_methods[] = {{"take", FAST(take), NULL}, {NULL, NULL, 0, NULL}};
