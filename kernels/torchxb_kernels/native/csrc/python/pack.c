#include "python/take.h"

#include "pack/plan.h"

static int read_picked(PyObject *description, PyObject *ref_array, Field *field, Picked *picked) {
    const NdArray *refs = txb_read_field(description, field) ? txb_int64_array(ref_array) : NULL;
    if (!refs) return 0;
    picked->field = field;
    picked->refs = (const int64_t *)refs->data;
    picked->items = elements_from(refs, 0);
    return 1;
}

/* The numbers of an int64 array that has exactly `count`, or null with an exception. */
static int64_t *numbers_of(PyObject *object, size_t count, int flags) {
    const NdArray *array = as_numbers(object, 'i', 8, flags);
    if (array && elements_from(array, 0) == count) return (int64_t *)array->data;
    PyErr_Format(PyExc_ValueError, "expected a contiguous array of %zu int64", count);
    return NULL;
}

static int read_page(PyObject *object, Py_ssize_t start, Page *page) {
    const NdArray *array = as_numbers(object, 'u', 1, ARRAY_WRITABLE);
    if (array && start > 0) *page = (Page){array->data, elements_from(array, 0), (uint64_t)start};
    else PyErr_SetString(PyExc_ValueError, "expected a writable page and a positive start");
    return array && start > 0;
}

static PyObject *gather(PyObject *module, PyObject *args) {
    PyObject *description, *refs, *page_array, *new_refs;
    Py_ssize_t start;
    Callback callback;
    Field field;
    Picked picked;
    Page page;
    Gathered gathered = {.expand = txb_expand, .context = &callback};
    if (!PyArg_ParseTuple(args, "O!OIOOnO", &PyTuple_Type, &description, &refs, &picked.kinds,
                          &callback.function, &page_array, &start, &new_refs) ||
        !read_picked(description, refs, &field, &picked) || !read_page(page_array, start, &page) ||
        !(gathered.refs = numbers_of(new_refs, picked.items, ARRAY_WRITABLE)))
        return NULL;
    const Isa *isa = txb_isa;
    begin_kernel(&callback, picked.items * field.item_bytes);
    int status = txb_gather(isa, &picked, &gathered, &page);
    end_kernel(&callback);
    return status ? txb_raise(status) : PyLong_FromUnsignedLongLong(page.cursor);
}

/* Reads one Source of plan.py, and notes it as the owner of its columns. Returns 0 with an exception. */
static int read_source(PyObject *entry, Source *source, Source **owners, Py_ssize_t columns) {
    PyObject *description, *positions, *places;
    if (!PyArg_ParseTuple(entry, "O!O!Op", &PyTuple_Type, &description, &PyList_Type, &positions, &places,
                          &source->is_resident) ||
        !txb_read_field(description, &source->field))
        return 0;
    if ((places != Py_None || source->is_resident) && !(source->places = numbers_of(places, source->field.mask + 1, 0)))
        return 0;
    for (Py_ssize_t i = 0; i < PyList_Size(positions); i++) {
        Py_ssize_t c = PyLong_AsSsize_t(PyList_GetItem(positions, i));
        if (c < 0 || c >= columns) return PyErr_SetString(PyExc_IndexError, "a source names no column"), 0;
        owners[c] = source;
    }
    return 1;
}

/* Returns 1, 0 if the column is not a usual one, or -1 with an exception. */
static int plan_column(Planner *planner, PyObject *object, const Index *index, Source *source, PyObject *place) {
    Column column;
    int64_t out = PyLong_AsLongLong(place);
    if (PyErr_Occurred()) return -1;
    if (!txb_read_column(object, index, &column)) return 0;
    if (!source) {
        uint8_t *bytes = txb_plan_bytes(planner, index->items * column.row_bytes, out);
        if (bytes) txb_copy_rows(bytes, &column, index);
        return 1;
    }
    PyObject *taken = txb_take_column(&column, index);
    const NdArray *refs = taken ? txb_int64_array(taken) : NULL;
    if (refs) txb_plan_items(planner, source, (const int64_t *)refs->data, elements_from(refs, 0), out);
    Py_XDECREF(taken);
    return refs ? 1 : -1;
}

static int append_new(PyObject *list, PyObject *item) {
    int is_done = item && PyList_Append(list, item) == 0;
    Py_XDECREF(item);
    return is_done;
}

/* The Plan of plan.py, in plain tuples. */
static PyObject *plan_tuple(const Planner *planner, const Source *sources, Py_ssize_t count) {
    PyObject *sections = PyList_New(0), *unknown = PyList_New(0), *result = NULL;
    int is_done = sections && unknown;
    for (int kind = KIND_COUNT - 1; is_done && kind >= 0; kind--) {
        const Section *s = &planner->sections[kind];
        if (s->count)
            is_done = append_new(sections, Py_BuildValue("innnnn", kind, s->start, s->count, s->longest,
                                                         s->most_places, s->most_records));
    }
    for (Py_ssize_t s = 0; is_done && s < count; s++)
        is_done = append_new(unknown, PyLong_FromUnsignedLong(sources[s].unknown_kinds));
    if (is_done)
        result = Py_BuildValue("KKKKKOOO", (unsigned long long)planner->page->cursor, (unsigned long long)planner->scratch_end,
                               (unsigned long long)planner->fetches_start, (unsigned long long)planner->fetched_bytes,
                               (unsigned long long)planner->staged_bytes, planner->has_filters ? Py_True : Py_False,
                               sections, unknown);
    Py_XDECREF(sections);
    Py_XDECREF(unknown);
    return result;
}

/* Its work grows with the records, which are at most the decoded bytes, only if the host copies them. */
static int finish_plan(Planner *planner, const Source *sources, Py_ssize_t count, size_t items) {
    size_t bytes = 0;
    for (Py_ssize_t s = 0; s < count; s++) bytes += sources[s].places ? 0 : items * sources[s].field.item_bytes;
    Callback nothing = {NULL, NULL};
    begin_kernel(&nothing, bytes);
    int status = txb_plan_finish(planner);
    end_kernel(&nothing);
    return status;
}

static PyObject *plan_batch(PyObject *module, PyObject *args) {
    PyObject *columns, *entries, *fields, *outs, *page_array, *result = NULL;
    Py_ssize_t start;
    long long origin;
    Index index = {0};
    Page page;
    Planner planner = {.page = &page};
    if (!PyArg_ParseTuple(args, "O!OO!O!ILOn", &PyList_Type, &columns, &entries, &PyList_Type, &fields, &PyList_Type,
                          &outs, &planner.kinds, &origin, &page_array, &start) ||
        !read_page(page_array, start, &page))
        return NULL;
    planner.origin = origin;
    const Py_ssize_t column_count = PyList_Size(columns), source_count = PyList_Size(fields);
    if (PyList_Size(outs) != column_count) return PyErr_Format(PyExc_ValueError, "each column needs an output");
    Source *sources = PyMem_Calloc((size_t)source_count + 1, sizeof *sources);
    Source **owners = PyMem_Calloc((size_t)column_count + 1, sizeof *owners);
    int outcome = sources && owners ? txb_read_index(entries, &index) : (PyErr_NoMemory(), -1);
    for (Py_ssize_t s = 0; outcome > 0 && s < source_count; s++)
        if (!read_source(PyList_GetItem(fields, s), &sources[s], owners, column_count)) outcome = -1;
    for (Py_ssize_t c = 0; outcome > 0 && c < column_count; c++)
        outcome = plan_column(&planner, PyList_GetItem(columns, c), &index, owners[c], PyList_GetItem(outs, c));
    int status = finish_plan(&planner, sources, outcome > 0 ? source_count : 0, index.items);
    if (outcome == 0) result = Py_NewRef(Py_None);
    if (outcome > 0) result = status ? txb_raise(status) : plan_tuple(&planner, sources, source_count);
    PyMem_Free(sources);
    PyMem_Free(owners);
    return result;
}

PyMethodDef txb_pack_methods[] = {
    {"gather", gather, METH_VARARGS, NULL},
    {"plan", plan_batch, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
