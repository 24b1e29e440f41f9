/* The fast path of a write, in one call: encodes one field's values, appends them to its last page,
 * writes the rows of every column, and moves the buffer's cursor. Taken one by one in Python, those
 * steps cost twice as much as the encoding.
 *
 * It takes only the usual case. After the encoding it holds the GIL and runs no Python, as Note
 * [One commit] asks. See Note [When a page may go] for the counts. */
#include "python/encode.h"
#include "python/put.h"

enum { MAX_ITEMS = 256 };
enum { DECLINED, ENCODED, WRITTEN }; /* the Outcome of interface.py */
enum { ENCODER, LIKE, ENTRIES, COUNTS, HEAD, SHIFT, MEMBERS, COLUMNS, VALUES, AT, ANY_SHAPE, STREAMS, THEN, ARGUMENTS };

/* A row of `PageTable.counts`. */
typedef struct {
    int64_t uses, added, oldest;
} PageCounts;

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

/* Counts references in or out. Returns 0 if that leaves some page with none. */
static int count_refs(PageCounts *counts, const Field *field, const int64_t *refs, Py_ssize_t count, int uses,
                      int added) {
    int all_in_use = 1;
    for (Py_ssize_t i = 0; i < count; i++) {
        if (!refs[i]) continue;
        PageCounts *page = &counts[(uint64_t)refs[i] >> field->shift & field->mask];
        page->added += added;
        all_in_use &= (page->uses += uses) > 0;
    }
    return all_in_use;
}

/* With a `sign` of 1, counts the new references in and the rows' old ones out. -1 undoes that. */
static int count_write(PageCounts *counts, const Field *field, const Input *input, const int64_t *refs,
                       int64_t *const *row_refs, int sign) {
    int all_in_use = count_refs(counts, field, refs, input->arrays * input->items, sign, sign);
    for (Py_ssize_t a = 0; a < input->arrays; a++)
        all_in_use &= count_refs(counts, field, row_refs[a], input->items, -sign, 0);
    return all_in_use;
}

/* The Appended of interface.py. It takes the reference to `encoded` over. */
static PyObject *result(int outcome, const Block *block, PyObject *encoded) {
    return Py_BuildValue("innN", outcome, block ? block->shifted : 0, block ? block->unrelated : 0, encoded);
}

static PyObject *append(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != ARGUMENTS || !as_array(args[LIKE], 0) || !PyList_Check(args[COLUMNS]) || !PyList_Check(args[VALUES]))
        return PyErr_Format(PyExc_TypeError, "expected an encoder, its form, a page table's parts and a write");
    PyObject *columns = args[COLUMNS], *values = args[VALUES];
    const NdArray *entries = txb_int64_array(args[ENTRIES]), *count_array = txb_int64_array(args[COUNTS]);
    const NdArray *head = txb_int64_array(args[HEAD]), *streams = txb_int64_array(args[STREAMS]);
    const uint64_t members = PyLong_AsUnsignedLongLongMask(args[MEMBERS]);
    const uint64_t any_shape = PyLong_AsUnsignedLongLongMask(args[ANY_SHAPE]);
    Field field; /* only the members that find a page */
    field.shift = (unsigned)PyLong_AsLong(args[SHIFT]);
    if (PyErr_Occurred()) return NULL;
    field.table = (const PageEntry *)entries->data;
    field.mask = (size_t)entries->shape[0] - 1;

    /* Step one: is this the usual case? */
    Rows rows;
    Attributes then;
    Input input = {.items = (Py_ssize_t)elements_from(streams, 0), .streams = (const int64_t *)streams->data};
    int64_t *row_refs[MAX_ARRAYS], refs[MAX_ARRAYS * MAX_ITEMS], *cursor = (int64_t *)head->data;
    int is_usual = input.items <= MAX_ITEMS && txb_read_rows(args[AT], &rows) &&
                   txb_read_attributes(args[THEN], &then) && txb_put(columns, values, &rows, any_shape, members, 0);
    for (Py_ssize_t c = 0; is_usual && c < PyList_Size(columns); c++)
        if (members >> c & 1)
            is_usual = input.arrays < MAX_ARRAYS &&
                       read_member(as_numbers(PyList_GetItem(columns, c), 'i', 8, ARRAY_WRITABLE),
                                   as_array(PyList_GetItem(values, c), 0), (NdArray *)args[LIKE], &rows, &input,
                                   row_refs);
    if (!is_usual) return result(DECLINED, NULL, Py_NewRef(Py_None));

    /* Step two: encode. Python finishes a write that adds or frees a page. */
    const Block *block = txb_encode(args[ENCODER], &input, (uint64_t)*cursor, refs);
    if (!block) return NULL;
    uint8_t *room = (uint8_t *)locate(&field, block->start, block->size);
    PageCounts *counts = (PageCounts *)count_array->data;
    if (!count_write(counts, &field, &input, refs, row_refs, 1) || !room ||
        !txb_put(columns, values, &rows, any_shape, members, 1)) {
        count_write(counts, &field, &input, refs, row_refs, -1);
        return result(ENCODED, block, txb_block_tuple(block, &input, refs));
    }

    /* Step three: the rest of the commit. */
    PageCounts *last = &counts[block->start >> field.shift & field.mask];
    if ((int64_t)(block->oldest >> field.shift) < last->oldest) last->oldest = (int64_t)(block->oldest >> field.shift);
    if (block->size) memcpy(room, block->bytes, block->size);
    *cursor += (int64_t)block->size;
    for (Py_ssize_t a = 0; a < input.arrays; a++)
        memcpy(row_refs[a], refs + a * input.items, (size_t)input.items * sizeof *refs);
    return txb_set_attributes(&then) ? result(WRITTEN, block, Py_NewRef(Py_None)) : NULL;
}

PyMethodDef txb_append_methods[] = {{"append", FAST(append), NULL}, {NULL, NULL, 0, NULL}};
