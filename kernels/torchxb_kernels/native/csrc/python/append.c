/* A whole add in one call: encodes one field's values, appends them to its last page, and writes the
 * rows of every column. Taken one by one in Python, those steps cost twice as much as the encoding.
 *
 * It takes only the usual case. From the append on it holds the GIL and runs no Python, so nothing
 * sees half of an add. See Note [When a page may go] for the counts. */
#include "python/encode.h"
#include "python/put.h"

enum { MAX_ITEMS = 256, MAX_PAGES = 16 };

/* Takes values that have the dtype, item shape and strides of `like`, one for each of the rows. */
static int read_member(const NdArray *column, const NdArray *value, const NdArray *like, const Rows *rows,
                       Input *input, int64_t **row_refs) {
    if (!column || !value || column->dims < 1 || rows->start > column->shape[0] - rows->count) return 0;
    int lead = column->dims - 1 + rows->is_run, dims = like->dims - 1;
    size_t width = elements_from(column, 1), extents = (size_t)dims * sizeof(Py_ssize_t);
    size_t itemsize = number_bytes(like->dtype);
    if (lead > 1 || value->dims != lead + dims || !itemsize || !is_type(value, like->dtype->kind, itemsize) ||
        (lead ? value->shape[0] : 1) != input->items || rows->count * (Py_ssize_t)width != input->items ||
        memcmp(value->shape + lead, like->shape + 1, extents) != 0 ||
        memcmp(value->strides + lead, like->strides + 1, extents) != 0)
        return 0;
    row_refs[input->arrays] = (int64_t *)column->data + (size_t)rows->start * width;
    input->data[input->arrays] = value->data;
    input->strides[input->arrays++] = value->strides[0];
    return 1;
}

/* How the use counts of a few pages change. */
typedef struct {
    size_t count;
    int64_t numbers[MAX_PAGES], changes[MAX_PAGES], uses[MAX_PAGES];
} Tally;

static int tally_refs(Tally *tally, const int64_t *refs, Py_ssize_t count, unsigned shift, int change) {
    for (Py_ssize_t i = 0; i < count; i++) {
        size_t p = 0;
        if (!refs[i]) continue;
        while (p < tally->count && tally->numbers[p] != refs[i] >> shift) p++;
        if (p == MAX_PAGES) return 0;
        if (p == tally->count) tally->count++, tally->numbers[p] = refs[i] >> shift, tally->changes[p] = 0;
        tally->changes[p] += change;
    }
    return 1;
}

/* Works out the new counts. Returns 0 if a page would fall idle, which is for Python to handle. */
static int all_stay_in_use(Tally *tally, PyObject *uses) {
    for (size_t p = 0; p < tally->count; p++) {
        PyObject *number = PyLong_FromLongLong(tally->numbers[p]);
        PyObject *before = number ? PyDict_GetItem(uses, number) : NULL;
        Py_XDECREF(number);
        if (!before || (tally->uses[p] = PyLong_AsLongLong(before) + tally->changes[p]) <= 0) return 0;
    }
    return 1;
}

/* Stores the counts that rise, or else those that fall. */
static int store_uses(const Tally *tally, PyObject *uses, int rising) {
    int is_done = 1;
    for (size_t p = 0; p < tally->count && is_done; p++) {
        if (!tally->changes[p] || (tally->changes[p] > 0) != rising) continue;
        PyObject *number = PyLong_FromLongLong(tally->numbers[p]), *count = PyLong_FromLongLong(tally->uses[p]);
        is_done = number && count && PyDict_SetItem(uses, number, count) == 0;
        Py_XDECREF(number);
        Py_XDECREF(count);
    }
    return is_done;
}

static PyObject *append(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 7 || !as_array(args[1], 0) || !PyDict_Check(args[4]) || PyTuple_Size(args[6]) != 6)
        return PyErr_Format(PyExc_TypeError, "expected an encoder, its form, a page table's parts and a write");
    PyObject *encoder = args[0], *like = args[1], *uses = args[4], *write = args[6];
    PyObject *columns = PyTuple_GetItem(write, 1), *values = PyTuple_GetItem(write, 2);
    PyObject *at = PyTuple_GetItem(write, 3);
    const NdArray *entries = txb_int64_array(args[2]), *head = txb_int64_array(args[5]);
    const NdArray *streams = txb_int64_array(PyTuple_GetItem(write, 5));
    const uint64_t members = PyLong_AsUnsignedLongLongMask(PyTuple_GetItem(write, 0));
    const uint64_t any_shape = PyLong_AsUnsignedLongLongMask(PyTuple_GetItem(write, 4));
    Field field; /* only as much as finds a page */
    field.shift = (unsigned)PyLong_AsLong(args[3]);
    if (PyList_Size(columns) < 0 || PyList_Size(values) < 0 || PyErr_Occurred()) return NULL;
    field.table = (const PageEntry *)entries->data;
    field.mask = (size_t)entries->shape[0] - 1;

    Rows rows;
    Input input = {.items = (Py_ssize_t)elements_from(streams, 0), .streams = (const int64_t *)streams->data};
    int64_t *row_refs[MAX_ARRAYS], refs[MAX_ARRAYS * MAX_ITEMS], *cursor = (int64_t *)head->data;
    int is_usual = input.items <= MAX_ITEMS && txb_read_rows(at, &rows) &&
                   txb_put(columns, values, &rows, any_shape, members, 0);
    for (Py_ssize_t c = 0; is_usual && c < PyList_Size(columns); c++)
        if (members >> c & 1)
            is_usual = input.arrays < MAX_ARRAYS &&
                       read_member(as_numbers(PyList_GetItem(columns, c), 'i', 8, ARRAY_WRITABLE),
                                   as_array(PyList_GetItem(values, c), 0), (NdArray *)like, &rows, &input, row_refs);
    if (!is_usual) Py_RETURN_NONE;

    const Block *block = txb_encode(encoder, &input, (uint64_t)*cursor, refs);
    if (!block) return NULL;
    uint8_t *room = (uint8_t *)locate(&field, block->start, block->size);
    Tally tally;
    tally.count = 0;
    is_usual = room && tally_refs(&tally, refs, input.arrays * input.items, field.shift, 1);
    for (Py_ssize_t a = 0; is_usual && a < input.arrays; a++)
        is_usual = tally_refs(&tally, row_refs[a], input.items, field.shift, -1);
    if (!is_usual || !all_stay_in_use(&tally, uses))
        return PyErr_Occurred() ? NULL : txb_block_tuple(block, &input, refs);

    if (!store_uses(&tally, uses, 1)) return NULL;
    if (!txb_put(columns, values, &rows, any_shape, members, 1))
        return PyErr_Format(PyExc_RuntimeError, "another thread changed a value while it was being added");
    if (block->size) memcpy(room, block->bytes, block->size);
    *cursor += (int64_t)block->size;
    for (Py_ssize_t a = 0; a < input.arrays; a++)
        memcpy(row_refs[a], refs + a * input.items, (size_t)input.items * sizeof *refs);
    return store_uses(&tally, uses, 0) ? txb_block_tuple(block, &input, NULL) : NULL;
}

PyMethodDef txb_append_methods[] = {{"append", FAST(append), NULL}, {NULL, NULL, 0, NULL}};
