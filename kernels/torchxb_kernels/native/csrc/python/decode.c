#include "python/take.h"
#include "python/threads.h"

#include "codec/decoder.h"
#include "codec/zstd.h"
#include "pack/alike.h"

typedef struct {
    const Isa *isa;
    const Field *field;
    Batch batch;
} Decoding;

static int decode_parts(void *context, void *parts) {
    const Decoding *decoding = context;
    return txb_decode_parts(decoding->isa, decoding->field, &decoding->batch, txb_next_part, parts);
}

/* Helpers cannot call Python. So the items that need it, which are those with a gzip record, are flagged in
 * `deferred`, and the calling thread decodes them afterwards. */
static int decode_on_threads(const Field *field, const Batch *batch, size_t threads) {
    Decoding decoding = {txb_isa, field, *batch};
    uint8_t *deferred = NULL;
    if (threads > 1 && !(deferred = decoding.batch.deferred = PyMem_Calloc(batch->items + 1, 1))) return TXB_NO_MEMORY;
    txb_start_helpers(threads);
    begin_kernel(batch->context, batch->columns * batch->items * field->item_bytes);
    int status = txb_share_work(decode_parts, &decoding, batch->items, threads);
    for (size_t start = 0, stop; deferred && start < batch->items && !status; start = stop) {
        for (stop = start; stop < batch->items && deferred[stop] == deferred[start];) stop++;
        const Batch run = part_of(batch, field, start, stop);
        if (deferred[start]) status = txb_decode(decoding.isa, field, &run);
    }
    end_kernel(batch->context);
    PyMem_Free(deferred);
    return status;
}

/* Outputs may be of any dtype: only their size matters. */
static uint8_t *output_of(PyObject *object, size_t bytes) {
    const NdArray *out = as_array(object, ARRAY_CONTIGUOUS | ARRAY_WRITABLE);
    if (!out) return NULL;
    size_t itemsize = number_bytes(out->dtype);
    if (!itemsize) {
        PyObject *size = PyObject_GetAttrString(object, "itemsize");
        itemsize = size ? PyLong_AsSize_t(size) : 0;
        Py_XDECREF(size);
    }
    return elements_from(out, 0) * itemsize == bytes ? out->data : NULL;
}

/* Adds a column to `batch`. Returns 0 with an exception. */
static int add_column(PyObject *ref_array, PyObject *out, size_t item_bytes, Batch *batch) {
    const NdArray *refs = ref_array && out ? txb_int64_array(ref_array) : NULL;
    if (!refs) return 0;
    size_t c = batch->columns++, items = elements_from(refs, 0);
    batch->refs[c] = (const int64_t *)refs->data;
    batch->outs[c] = output_of(out, items * item_bytes);
    if (batch->outs[c] && (!c || items == batch->items)) return batch->items = items, 1;
    return PyErr_SetString(PyExc_ValueError, "each output needs one item for each of its references"), 0;
}

/* Decodes one or two columns of references, and puts their outputs in their places in `arrays`.
 * Returns 0 with an exception. */
static int decode_columns(PyObject *arrays, PyObject *entry, PyObject *expand) {
    PyObject *description, *positions, *outs;
    Py_ssize_t threads, at[MAX_COLUMNS];
    Callback callback = {.function = expand};
    Field field;
    Batch batch = {.expand = txb_expand, .context = &callback};
    if (!PyArg_ParseTuple(entry, "O!O!O!pn", &PyTuple_Type, &description, &PyList_Type, &positions, &PyList_Type,
                          &outs, &batch.streaming, &threads) ||
        !txb_read_field(description, &field))
        return 0;
    const Py_ssize_t count = PyList_Size(positions);
    if (count < 1 || count > MAX_COLUMNS) return PyErr_SetString(PyExc_ValueError, "expected one or two columns"), 0;
    for (Py_ssize_t c = 0; c < count; c++) {
        at[c] = PyLong_AsSsize_t(PyList_GetItem(positions, c));
        if (!add_column(PyList_GetItem(arrays, at[c]), PyList_GetItem(outs, c), field.item_bytes, &batch)) return 0;
    }
    int status = decode_on_threads(&field, &batch, threads < 1 ? 1 : (size_t)threads);
    for (Py_ssize_t c = 0; c < count && !status; c++) PyList_SetItem(arrays, at[c], Py_NewRef(PyList_GetItem(outs, c)));
    return !status || txb_raise(status);
}

/* A whole sample: the rows of every column, and the decoding. */
static PyObject *read_batch(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 4 || !PyList_Check(args[2]))
        return PyErr_Format(PyExc_TypeError, "expected columns, an index, a list of fields and a function");
    PyObject *arrays = args[1] == Py_None ? PySequence_List(args[0]) : txb_take(args[0], args[1]);
    for (Py_ssize_t f = 0; arrays && arrays != Py_None && f < PyList_Size(args[2]); f++)
        if (!decode_columns(arrays, PyList_GetItem(args[2], f), args[3])) Py_CLEAR(arrays);
    return arrays;
}

static PyObject *check(PyObject *module, PyObject *args) {
    PyObject *description, *ref_array;
    unsigned long long span;
    Field field;
    const NdArray *refs;
    Callback callback;
    if (!PyArg_ParseTuple(args, "O!OKO", &PyTuple_Type, &description, &ref_array, &span, &callback.function) ||
        !txb_read_field(description, &field) || !(refs = txb_int64_array(ref_array)))
        return NULL;
    size_t count = elements_from(refs, 0);
    begin_kernel(&callback, count * field.item_bytes);
    ptrdiff_t valid = txb_check(&field, (const int64_t *)refs->data, count, span, txb_expand, &callback);
    end_kernel(&callback);
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_ValueError)) return NULL;
    PyErr_Clear(); /* A ValueError means a damaged record, which the result already reports. */
    return valid < 0 ? txb_raise((int)valid) : PyLong_FromSsize_t(valid);
}

static PyObject *find_alike(PyObject *module, PyObject *args) {
    PyObject *description, *ref_array;
    const NdArray *refs;
    Field field;
    if (!PyArg_ParseTuple(args, "O!O", &PyTuple_Type, &description, &ref_array) ||
        !txb_read_field(description, &field) || !(refs = txb_int64_array(ref_array)))
        return NULL;
    const Py_ssize_t count = (Py_ssize_t)elements_from(refs, 0);
    PyObject *firsts = txb_new_array(&count, 1, refs->dtype);
    int status = firsts ? first_alike(&field, (const int64_t *)refs->data, (size_t)count, (int64_t *)((NdArray *)firsts)->data) : 0;
    return status ? (Py_DECREF(firsts), txb_raise(status)) : firsts;
}

/* The kind of the first item's newest record, which stands for the batch. Zeros count as raw. */
static PyObject *first_kind(PyObject *module, PyObject *args) {
    PyObject *description, *ref_array;
    const NdArray *refs;
    Field field;
    Stack stack;
    Record record;
    if (!PyArg_ParseTuple(args, "O!O", &PyTuple_Type, &description, &ref_array) ||
        !txb_read_field(description, &field) || !(refs = txb_int64_array(ref_array)))
        return NULL;
    int is_found = elements_from(refs, 0) && read_stack(&field, *(const int64_t *)refs->data, &stack) &&
                   read_record(&field, stack.at[stack.frames - 1], stack.frame_bytes, &record);
    return PyLong_FromLong(is_found ? record.kind : KIND_RAW);
}

static PyObject *record_kinds(PyObject *module, PyObject *unused) {
    PyObject *kinds = PyList_New(KIND_COUNT);
    for (int kind = 0; kinds && kind < KIND_COUNT; kind++) {
        const KindInfo *info = &txb_kinds[kind];
        PyObject *entry = Py_BuildValue("sIi", info->name, info->bases, info->is_tiled);
        if (!entry || PyList_SetItem(kinds, kind, entry) < 0) Py_CLEAR(kinds);
    }
    return kinds ? Py_BuildValue("Ni", kinds, MAX_CHAIN) : NULL;
}

static PyObject *link_zstd(PyObject *module, PyObject *args) {
    unsigned long long at[5];
    _Static_assert(sizeof txb_zstd == 5 * sizeof(uintptr_t), "there is an address for each function");
    if (!PyArg_ParseTuple(args, "KKKKK", &at[0], &at[1], &at[2], &at[3], &at[4])) return NULL;
    uintptr_t addresses[5];
    for (int i = 0; i < 5; i++) addresses[i] = (uintptr_t)at[i];
    memcpy(&txb_zstd, addresses, sizeof txb_zstd);
    Py_RETURN_NONE;
}

PyMethodDef txb_decode_methods[] = {
    {"first_alike", find_alike, METH_VARARGS, NULL},
    {"first_kind", first_kind, METH_VARARGS, NULL},
    {"link_zstd", link_zstd, METH_VARARGS, NULL},
    {"record_kinds", record_kinds, METH_NOARGS, NULL},
    {"read", FAST(read_batch), NULL},
    {"check", check, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
