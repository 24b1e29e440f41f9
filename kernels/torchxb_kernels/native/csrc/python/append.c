/* The fast path of a write, in one call: encodes each field's values, appends them to its last page,
 * writes the rows of every column, and moves the buffer's cursor. Taken one by one in Python, those
 * steps cost twice as much as the encoding.
 *
 * It takes only the usual case. After the encoding it holds the GIL and runs no Python, as Note
 * [One commit] asks. See Note [When a page may go] for the counts. */
#include "python/encode.h"
#include "python/put.h"

enum { MAX_ITEMS = 256, MAX_FIELDS = 8 };
enum { DECLINED, ENCODED, WRITTEN }; /* the Outcome of interface.py */
enum { FIELDS, COLUMNS, VALUES, AT, ANY_SHAPE, STREAMS, CURSOR_UPDATES, ARGUMENTS };
enum { ENCODER, LIKE, ENTRIES, COUNTS, HEAD, SHIFT, TABLE, MEMBERS, FIELD_ARGUMENTS };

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

/* One field's part of the write. */
typedef struct {
    PyObject *encoder, *table;
    const NdArray *like;
    Field pages; /* only the members that find a page */
    PageCounts *counts;
    int64_t *head;
    uint64_t members;
    Input input;
    int64_t *row_refs[MAX_ARRAYS], refs[MAX_ARRAYS * MAX_ITEMS];
    const Block *block;
    uint8_t *room; /* where the block goes, or null if it needs a new page */
} Part;

/* Reads a tuple from `Encoder.describe`. Returns 0 with an exception. */
static int read_part(PyObject *tuple, const NdArray *streams, Part *part) {
    if (!PyTuple_Check(tuple) || PyTuple_Size(tuple) != FIELD_ARGUMENTS ||
        !(part->like = as_array(PyTuple_GetItem(tuple, LIKE), 0)))
        return PyErr_SetString(PyExc_TypeError, "expected an encoder, its form and a page table's parts"), 0;
    const NdArray *entries = txb_int64_array(PyTuple_GetItem(tuple, ENTRIES));
    const NdArray *counts = txb_int64_array(PyTuple_GetItem(tuple, COUNTS));
    const NdArray *head = txb_int64_array(PyTuple_GetItem(tuple, HEAD));
    part->members = PyLong_AsUnsignedLongLongMask(PyTuple_GetItem(tuple, MEMBERS));
    part->pages.shift = (unsigned)PyLong_AsLong(PyTuple_GetItem(tuple, SHIFT));
    if (PyErr_Occurred()) return 0;
    part->encoder = PyTuple_GetItem(tuple, ENCODER);
    part->table = PyTuple_GetItem(tuple, TABLE);
    part->pages.table = (const PageEntry *)entries->data;
    part->pages.mask = (size_t)entries->shape[0] - 1;
    part->counts = (PageCounts *)counts->data;
    part->head = (int64_t *)head->data;
    part->input = (Input){.items = (Py_ssize_t)elements_from(streams, 0), .streams = (const int64_t *)streams->data};
    return 1;
}

static int read_members(PyObject *columns, PyObject *values, const Rows *rows, Part *part) {
    int is_usual = part->input.items <= MAX_ITEMS;
    for (Py_ssize_t c = 0; is_usual && c < PyList_Size(columns); c++)
        if (part->members >> c & 1)
            is_usual = part->input.arrays < MAX_ARRAYS &&
                       read_member(as_numbers(PyList_GetItem(columns, c), 'i', 8, ARRAY_WRITABLE),
                                   as_array(PyList_GetItem(values, c), 0), part->like, rows, &part->input,
                                   part->row_refs);
    return is_usual;
}

static PageCounts *counts_at(const Part *part, uint64_t at) {
    return &part->counts[at >> part->pages.shift & part->pages.mask];
}

/* Tells the PageTable that the page at this offset has no references. Returns 0 if memory ran out. */
static int mark_idle(const Part *part, uint64_t at) {
    PyObject *idle = PyObject_GetAttrString(part->table, "idle");
    PyObject *number = idle ? PyLong_FromUnsignedLongLong(at >> part->pages.shift) : NULL;
    int is_marked = number && PySet_Add(idle, number) == 0 &&
                    PyObject_SetAttrString(part->table, "may_have_dead", Py_True) == 0;
    Py_XDECREF(idle);
    Py_XDECREF(number);
    if (!is_marked) PyErr_Clear();
    return is_marked;
}

/* Counts references in or out. Returns 0 if a page that is left with none could not be marked. */
static int count_refs(const Part *part, const int64_t *refs, Py_ssize_t count, int uses, int added) {
    int is_done = 1;
    for (Py_ssize_t i = 0; i < count; i++) {
        if (!refs[i]) continue;
        PageCounts *page = counts_at(part, (uint64_t)refs[i]);
        page->added += added;
        page->uses += uses;
        if (!page->uses && !added) is_done &= mark_idle(part, (uint64_t)refs[i]);
    }
    return is_done;
}

/* With a `sign` of 1, counts the new references in and the rows' old ones out. -1 undoes that. */
static int count_write(const Part *part, int sign) {
    const Input *input = &part->input;
    int is_done = count_refs(part, part->refs, input->arrays * input->items, sign, sign);
    for (Py_ssize_t a = 0; a < input->arrays; a++)
        is_done &= count_refs(part, part->row_refs[a], input->items, -sign, 0);
    return is_done;
}

static void store_block(const Part *part) {
    const Block *block = part->block;
    PageCounts *last = counts_at(part, block->start);
    int64_t oldest = (int64_t)(block->oldest >> part->pages.shift);
    if (oldest < last->oldest) last->oldest = oldest;
    if (block->size) memcpy(part->room, block->bytes, block->size);
    *part->head += (int64_t)block->size;
    for (Py_ssize_t a = 0; a < part->input.arrays; a++)
        memcpy(part->row_refs[a], part->refs + a * part->input.items, (size_t)part->input.items * sizeof(int64_t));
}

/* The Appended of interface.py. */
static PyObject *result(int outcome, const Part *parts, Py_ssize_t count) {
    PyObject *list = PyList_New(count);
    for (Py_ssize_t f = 0; list && f < count; f++) {
        const Part *part = &parts[f];
        PyObject *block = outcome == ENCODED ? txb_block_tuple(part->block, &part->input, part->refs) : Py_NewRef(Py_None);
        PyObject *one = Py_BuildValue("nnN", part->block->shifted, part->block->unrelated, block);
        if (!one || PyList_SetItem(list, f, one) < 0) Py_CLEAR(list);
    }
    return Py_BuildValue("iN", outcome, list);
}

static PyObject *append(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != ARGUMENTS || !PyList_Check(args[FIELDS]) || !PyList_Check(args[COLUMNS]) || !PyList_Check(args[VALUES]))
        return PyErr_Format(PyExc_TypeError, "expected fields and a write");
    PyObject *columns = args[COLUMNS], *values = args[VALUES];
    const NdArray *streams = txb_int64_array(args[STREAMS]);
    const uint64_t any_shape = PyLong_AsUnsignedLongLongMask(args[ANY_SHAPE]);
    const Py_ssize_t fields = PyList_Size(args[FIELDS]);
    if (PyErr_Occurred()) return NULL;
    if (fields > MAX_FIELDS) return result(DECLINED, NULL, 0);

    /* Step one: is this the usual case? */
    Part parts[MAX_FIELDS], *part, *const end = parts + fields;
    Rows rows;
    Attributes cursor_updates;
    uint64_t members = 0;
    for (part = parts; part < end; members |= part++->members)
        if (!read_part(PyList_GetItem(args[FIELDS], part - parts), streams, part)) return NULL;
    int is_usual = txb_read_rows(args[AT], &rows) && txb_read_attributes(args[CURSOR_UPDATES], &cursor_updates) &&
                   txb_put(columns, values, &rows, any_shape, members, 0);
    for (part = parts; is_usual && part < end; part++) is_usual = read_members(columns, values, &rows, part);
    if (!is_usual) return result(DECLINED, NULL, 0);

    /* Step two: encode. Python finishes a write that needs a new page. */
    for (part = parts; part < end; part++) {
        if (!(part->block = txb_encode(part->encoder, &part->input, (uint64_t)*part->head, part->refs))) return NULL;
        part->room = (uint8_t *)locate(&part->pages, part->block->start, part->block->size);
    }
    for (part = parts; part < end; part++) is_usual &= count_write(part, 1) && part->room;
    if (!is_usual || !txb_put(columns, values, &rows, any_shape, members, 1)) {
        for (part = parts; part < end; part++) count_write(part, -1);
        return result(ENCODED, parts, fields);
    }

    /* Step three: the rest of the commit. */
    for (part = parts; part < end; part++) store_block(part);
    return txb_set_attributes(&cursor_updates) ? result(WRITTEN, parts, fields) : NULL;
}

PyMethodDef txb_append_methods[] = {{"append", FAST(append), NULL}, {NULL, NULL, 0, NULL}};
