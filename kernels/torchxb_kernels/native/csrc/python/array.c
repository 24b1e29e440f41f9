#include "python/array.h"

PyObject *txb_ndarray;

static int has_known_fields(PyObject *probe) {
    const NdArray *array = as_numbers(probe, 'f', 4, ARRAY_WRITABLE);
    return array && array->dims == 2 && array->shape[1] == 3 && array->strides[0] == 12;
}

/* Two functions of NumPy's C interface, which keep their places in its table from 1.7 through 2.x.
 * Calling the ndarray type instead takes five times as long. */
enum { NEW_FROM_DESCR = 94, SET_BASE_OBJECT = 282 };
static PyObject *(*new_from_descr)(PyObject *type, Dtype *stolen, int dims, const Py_ssize_t *shape,
                                   const Py_ssize_t *strides, void *data, int flags, PyObject *prototype);
static int (*set_base_object)(PyObject *array, PyObject *stolen);

static void import_table(void) {
    PyObject *core = PyImport_ImportModule("numpy._core._multiarray_umath");
    if (!core) PyErr_Clear(), core = PyImport_ImportModule("numpy.core._multiarray_umath");
    PyObject *capsule = core ? PyObject_GetAttrString(core, "_ARRAY_API") : NULL;
    void **table = capsule ? PyCapsule_GetPointer(capsule, NULL) : NULL;
    Py_XDECREF(core);
    Py_XDECREF(capsule);
    if (!table) return;
    unsigned (*abi_version)(void);
    memcpy(&abi_version, &table[0], sizeof *table);
    memcpy(&new_from_descr, &table[NEW_FROM_DESCR], sizeof *table);
    memcpy(&set_base_object, &table[SET_BASE_OBJECT], sizeof *table);
    if (abi_version() >> 24 <= 2) txb_ndarray = table[2];
}

int txb_import_numpy(void) {
    import_table();
    PyObject *probe = txb_ndarray ? PyObject_CallFunction(txb_ndarray, "(ii)s", 2, 3, "f4") : NULL;
    if (!PyErr_Occurred() && !(probe && has_known_fields(probe)))
        PyErr_SetString(PyExc_ImportError, "this NumPy lays its arrays out in an unknown way");
    Py_XDECREF(probe);
    return PyErr_Occurred() ? -1 : 0;
}

/* An array on memory that `owner` keeps alive. It steals the reference to `owner`. */
static PyObject *array_on(PyObject *owner, void *data, const Py_ssize_t *shape, int dims, Dtype *dtype) {
    Py_INCREF((PyObject *)dtype);
    PyObject *array = new_from_descr(txb_ndarray, dtype, dims, shape, NULL, data, ARRAY_WRITABLE, NULL);
    if (!array) Py_DECREF(owner);
    else if (set_base_object(array, owner) < 0) Py_CLEAR(array);
    return array;
}

PyObject *txb_new_array(const Py_ssize_t *shape, int dims, Dtype *dtype) {
    Py_ssize_t size = (Py_ssize_t)number_bytes(dtype);
    for (int d = 0; d < dims; d++) size *= shape[d];
    PyObject *memory = PyByteArray_FromStringAndSize(NULL, size + OUTPUT_ALIGNMENT);
    if (!memory) return NULL;
    char *start = PyByteArray_AsString(memory);
    return array_on(memory, start + (0 - (uintptr_t)start) % OUTPUT_ALIGNMENT, shape, dims, dtype);
}

NdArray *txb_int64_array(PyObject *object) {
    NdArray *array = as_numbers(object, 'i', 8, 0);
    if (!array) PyErr_SetString(PyExc_TypeError, "expected a contiguous int64 array");
    return array;
}

/* Whether torch can wrap an array without a copy, and find it aligned as its own tensors are. */
static PyObject *is_aligned(PyObject *module, PyObject *object) {
    const NdArray *array = as_array(object, ARRAY_CONTIGUOUS | ARRAY_WRITABLE);
    return PyBool_FromLong(array && (uintptr_t)array->data % OUTPUT_ALIGNMENT == 0);
}

PyMethodDef txb_array_methods[] = {{"is_aligned", is_aligned, METH_O, NULL}, {NULL, NULL, 0, NULL}};
