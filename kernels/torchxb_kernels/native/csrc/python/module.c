/* The extension module. _native.pyi describes its functions. */
#include "python/array.h"

const Isa *txb_isa;
static const Isa *isas[MAX_ISAS];
static size_t isa_count;

PyObject *txb_raise(int status) {
    if (status == TXB_NO_MEMORY) return PyErr_NoMemory();
    if (status == TXB_CORRUPT) PyErr_SetString(PyExc_ValueError, "a stored record is damaged");
    return NULL; /* A callback that failed has set its own exception. */
}

Py_ssize_t txb_read_sizes(PyObject *tuple, size_t *sizes) {
    Py_ssize_t count = PyTuple_Size(tuple);
    if (count > MAX_DIMS) PyErr_SetString(PyExc_ValueError, "too many dimensions");
    for (Py_ssize_t i = 0; i < count && !PyErr_Occurred(); i++)
        sizes[i] = PyLong_AsSize_t(PyTuple_GetItem(tuple, i));
    return PyErr_Occurred() ? -1 : count;
}

static PyObject *expand_in_python(PyObject *function, const Record *record, size_t length) {
    static const char slow_zstd[] = "zstd records are decoded one at a time in Python, which is slow beside other "
                                    "threads: run pip install 'zstandard[cffi]'";
    if (record->kind == KIND_ZSTD && PyErr_WarnEx(PyExc_RuntimeWarning, slow_zstd, 1) < 0) return NULL;
    PyObject *payload = PyBytes_FromStringAndSize((const char *)record->payload, (Py_ssize_t)record->size);
    return PyObject_CallFunction(function, "iNn", record->kind, payload, (Py_ssize_t)length);
}

int txb_expand(void *context, uint8_t *frame, size_t length, const Record *record) {
    Callback *callback = context;
    enter_python(callback);
    PyObject *whole = expand_in_python(callback->function, record, length);
    char *bytes;
    Py_ssize_t size;
    int status = 0;
    if (!whole || PyBytes_AsStringAndSize(whole, &bytes, &size) < 0) status = TXB_CALLBACK_FAILED;
    else if ((size_t)size != length) status = TXB_CORRUPT;
    else if (frame) memcpy(frame, bytes, length);
    Py_XDECREF(whole);
    leave_python(callback);
    return status;
}

int txb_read_field(PyObject *description, Field *field) {
    PyObject *entries, *shape;
    if (!PyArg_ParseTuple(description, "OInO", &entries, &field->shift, &field->item_bytes, &shape))
        return 0;
    Py_ssize_t dims = txb_read_sizes(shape, field->extents);
    const NdArray *table = dims < 0 ? NULL : txb_int64_array(entries);
    if (!table) return 0;
    field->dims = (size_t)dims;
    field->table = (const PageEntry *)table->data;
    field->mask = elements_from(table, 0) * sizeof(int64_t) / sizeof(PageEntry) - 1;
    return 1;
}

static PyObject *instruction_sets(PyObject *module, PyObject *unused) {
    PyObject *names = PyTuple_New((Py_ssize_t)isa_count);
    for (size_t i = 0; names && i < isa_count; i++) {
        PyObject *name = PyUnicode_FromString(isas[i]->name);
        if (!name || PyTuple_SetItem(names, (Py_ssize_t)i, name) < 0) Py_CLEAR(names);
    }
    return names;
}

static PyObject *instruction_set(PyObject *module, PyObject *unused) {
    return PyUnicode_FromString(txb_isa->name);
}

static PyObject *use_instruction_set(PyObject *module, PyObject *name) {
    for (size_t i = 0; PyUnicode_Check(name) && i < isa_count; i++) {
        if (PyUnicode_CompareWithASCIIString(name, isas[i]->name) == 0) {
            txb_isa = isas[i];
            Py_RETURN_NONE;
        }
    }
    return PyErr_Format(PyExc_ValueError, "this processor does not run %R", name);
}

static PyMethodDef methods[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS, NULL},
    {"instruction_set", instruction_set, METH_NOARGS, NULL},
    {"use_instruction_set", use_instruction_set, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = methods};

/* Each python/NAME.c lists its own functions in txb_NAME_methods. */
#define PARTS(X) X(append) X(array) X(decode) X(draw) X(encode) X(gae) X(move) X(pack) X(put) X(take) X(threads) X(tree)
#define DECLARE(name) extern PyMethodDef txb_##name##_methods[];
#define LIST(name) txb_##name##_methods,
PARTS(DECLARE)

PyMODINIT_FUNC PyInit__native(void) {
    PyMethodDef *parts[] = {PARTS(LIST) NULL};
    isa_count = txb_detect_isas(isas);
    txb_isa = isas[0];
    PyObject *module = txb_import_numpy() < 0 ? NULL : PyModule_Create(&definition);
    for (PyMethodDef **part = parts; module && *part; part++)
        if (PyModule_AddFunctions(module, *part) < 0) Py_CLEAR(module);
#ifdef Py_GIL_DISABLED
    /* The globals are constant after import or have a lock, and each buffer's lock guards what it passes in. */
    if (module && PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED) < 0) Py_CLEAR(module);
#endif
    return module;
}
