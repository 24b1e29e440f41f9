/* Writes rows of several plain arrays in one call.
 *
 * This takes only the usual cases. On anything else, mistakes included, it changes nothing and
 * returns False, and NumPy does the work or names the fault. It keeps the GIL: the work is short,
 * and no signal handler or other thread can then see a row half written. */
#include "python/put.h"

#include <float.h>
#include <math.h>

typedef enum { COPY, FROM_BOOL, FROM_DOUBLE, FROM_FLAG_LIST, FROM_INT_LIST } Conversion;

typedef struct {
    Conversion conversion;
    uint8_t *to;
    const void *from;
    size_t count, bytes;
} Write;

int txb_read_rows(PyObject *at, Rows *rows) {
    Py_ssize_t stop = 0, step = 1;
    rows->is_run = PySlice_Check(at);
    if (rows->is_run ? PySlice_Unpack(at, &rows->start, &stop, &step) < 0 : !PyLong_Check(at)) {
        PyErr_Clear();
        return 0;
    }
    if (!rows->is_run) rows->start = PyNumber_AsSsize_t(at, NULL);
    if (rows->start < 0 || step != 1 || (rows->is_run && stop < rows->start)) return 0;
    rows->count = rows->is_run ? stop - rows->start : 1;
    return 1;
}

static int plan_list(const NdArray *column, const Rows *rows, PyObject *list, Write *write) {
    int is_flags = is_type(column, 'f', 4);
    if (column->dims + rows->is_run != 2 || (size_t)PyList_Size(list) != write->count ||
        !(is_flags || is_type(column, 'i', 8)))
        return 0;
    for (size_t i = 0; i < write->count; i++) {
        PyObject *item = PyList_GetItem(list, (Py_ssize_t)i);
        int overflows = 0;
        if (is_flags ? !PyBool_Check(item) : !PyLong_CheckExact(item)) return 0;
        if (!is_flags) PyLong_AsLongLongAndOverflow(item, &overflows);
        if (overflows) return 0;
    }
    write->conversion = is_flags ? FROM_FLAG_LIST : FROM_INT_LIST;
    write->from = list;
    return 1;
}

static int has_shape(const NdArray *source, const NdArray *column, const Rows *rows) {
    if (source->dims != column->dims - 1 + rows->is_run) return 0;
    if (rows->is_run && source->shape[0] != rows->count) return 0;
    for (int d = 1; d < column->dims; d++)
        if (source->shape[d - 1 + rows->is_run] != column->shape[d]) return 0;
    return 1;
}

/* Whether a finite double would become an infinite float. */
static int overflows_float(const double *values, size_t count) {
    int overflows = 0;
    for (size_t i = 0; i < count; i++) overflows |= fabs(values[i]) > FLT_MAX && fabs(values[i]) <= DBL_MAX;
    return overflows;
}

static int plan_write(PyObject *array, const Rows *rows, PyObject *value, int any_shape, Write *write) {
    const int usual = ARRAY_CONTIGUOUS | ARRAY_ALIGNED;
    const NdArray *column = as_array(array, usual | ARRAY_WRITABLE), *source = as_array(value, usual);
    size_t size = column ? number_bytes(column->dtype) : 0;
    if (!size || column->dims < 1 || rows->start > column->shape[0] - rows->count) return 0;
    size_t row = elements_from(column, 1);
    write->to = column->data + (size_t)rows->start * row * size;
    write->count = (size_t)rows->count * row;
    write->bytes = write->count * size;
    if (PyList_CheckExact(value)) return plan_list(column, rows, value, write);
    if (!source || !(any_shape ? elements_from(source, 0) == write->count : has_shape(source, column, rows)))
        return 0;
    write->from = source->data;
    if (is_type(source, column->dtype->kind, size)) write->conversion = COPY;
    else if (is_type(column, 'f', 4) && is_type(source, 'b', 1)) write->conversion = FROM_BOOL;
    else if (is_type(column, 'f', 4) && is_type(source, 'f', 8)) write->conversion = FROM_DOUBLE;
    else return 0;
    return write->conversion != FROM_DOUBLE || !overflows_float(write->from, write->count);
}

static void perform(const Write *write) {
    float *floats = (float *)write->to;
    PyObject *list = (PyObject *)write->from;
    Py_ssize_t count = (Py_ssize_t)write->count;
    switch (write->conversion) {
    case COPY:
        memmove(write->to, write->from, write->bytes);
        break;
    case FROM_BOOL:
        for (Py_ssize_t i = 0; i < count; i++) floats[i] = ((const char *)write->from)[i] != 0;
        break;
    case FROM_DOUBLE:
        for (Py_ssize_t i = 0; i < count; i++) floats[i] = (float)((const double *)write->from)[i];
        break;
    case FROM_FLAG_LIST:
        for (Py_ssize_t i = 0; i < count; i++) floats[i] = PyList_GetItem(list, i) == Py_True;
        break;
    case FROM_INT_LIST:
        for (Py_ssize_t i = 0; i < count; i++)
            ((int64_t *)write->to)[i] = PyLong_AsLongLong(PyList_GetItem(list, i));
        break;
    }
}

int txb_put(PyObject *columns, PyObject *values, const Rows *rows, uint64_t any_shape, uint64_t skipped,
            int for_real) {
    Write writes[MAX_COLUMNS_PUT], *end = writes;
    Py_ssize_t count = PyList_Size(columns);
    int fits = count == PyList_Size(values) && count <= MAX_COLUMNS_PUT;
    for (Py_ssize_t c = 0; fits && c < count; c++)
        if (!(skipped >> c & 1))
            fits = plan_write(PyList_GetItem(columns, c), rows, PyList_GetItem(values, c), any_shape >> c & 1, end++);
    for (const Write *write = writes; fits && for_real && write < end; write++) perform(write);
    return fits;
}

int txb_read_attributes(PyObject *assignments, Attributes *attributes) {
    int is_list = PyList_CheckExact(assignments);
    if (!is_list && !PyTuple_CheckExact(assignments)) return 0;
    attributes->count = is_list ? PyList_Size(assignments) : PyTuple_Size(assignments);
    if (attributes->count > MAX_ATTRIBUTES) return 0;
    for (Py_ssize_t i = 0; i < attributes->count; i++) {
        PyObject *one = is_list ? PyList_GetItem(assignments, i) : PyTuple_GetItem(assignments, i);
        if (!PyTuple_CheckExact(one) || PyTuple_Size(one) != 3) return 0;
        attributes->targets[i] = PyTuple_GetItem(one, 0);
        attributes->names[i] = PyTuple_GetItem(one, 1);
        attributes->values[i] = PyTuple_GetItem(one, 2);
        if (!PyUnicode_CheckExact(attributes->names[i])) return 0;
    }
    return 1;
}

int txb_set_attributes(const Attributes *attributes) {
    for (Py_ssize_t i = 0; i < attributes->count; i++)
        if (PyObject_SetAttr(attributes->targets[i], attributes->names[i], attributes->values[i]) < 0) return 0;
    return 1;
}

/* Checks the arguments that `fits` and `put` share. Returns 0 with an exception. */
static int read_write(PyObject *const *args, Py_ssize_t count, uint64_t *any_shape) {
    if (count != 5 || !PyList_Check(args[0]) || !PyList_Check(args[1]))
        PyErr_SetString(PyExc_TypeError, "expected columns, values, rows, a mask and one more argument");
    else *any_shape = PyLong_AsUnsignedLongLongMask(args[3]);
    return !PyErr_Occurred();
}

static PyObject *fits(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    Rows rows;
    uint64_t any_shape = 0;
    if (!read_write(args, count, &any_shape)) return NULL;
    uint64_t skipped = PyLong_AsUnsignedLongLongMask(args[4]);
    if (PyErr_Occurred()) return NULL;
    return PyBool_FromLong(txb_read_rows(args[2], &rows) && txb_put(args[0], args[1], &rows, any_shape, skipped, 0));
}

static PyObject *put(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    Rows rows;
    Attributes then;
    uint64_t any_shape = 0;
    if (!read_write(args, count, &any_shape)) return NULL;
    if (!txb_read_rows(args[2], &rows) || !txb_read_attributes(args[4], &then) ||
        !txb_put(args[0], args[1], &rows, any_shape, 0, 1))
        Py_RETURN_FALSE;
    return txb_set_attributes(&then) ? Py_NewRef(Py_True) : NULL;
}

PyMethodDef txb_put_methods[] = {{"fits", FAST(fits), NULL}, {"put", FAST(put), NULL}, {NULL, NULL, 0, NULL}};
