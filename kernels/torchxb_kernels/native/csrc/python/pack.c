#include "python/array.h"

#include <stdlib.h>

#include "pack/pack.h"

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
    callback.thread = PyEval_SaveThread();
    int status = txb_gather(isa, &picked, &gathered, &page);
    PyEval_RestoreThread(callback.thread);
    return status ? txb_raise(status) : PyLong_FromUnsignedLongLong(page.cursor);
}

static PyObject *positions_of(const uint8_t *flags, size_t count) {
    PyObject *list = PyList_New(0);
    for (size_t i = 0; list && i < count; i++) {
        if (!flags[i]) continue;
        PyObject *position = PyLong_FromSize_t(i);
        if (!position || PyList_Append(list, position) < 0) Py_CLEAR(list);
        Py_XDECREF(position);
    }
    return list;
}

/* Returns the end, the scratch bytes, the declined items, and then each section. */
static PyObject *plan_batch(PyObject *module, PyObject *args) {
    PyObject *description, *refs, *places, *outs, *page_array;
    Py_ssize_t start;
    Field field;
    Picked picked;
    Page page;
    Plan plan = {0};
    if (!PyArg_ParseTuple(args, "O!OIOOOn", &PyTuple_Type, &description, &refs, &picked.kinds, &places,
                          &outs, &page_array, &start) ||
        !read_picked(description, refs, &field, &picked) || !read_page(page_array, start, &page) ||
        !(plan.places = numbers_of(places, field.mask + 1, 0)) ||
        !(plan.outs = numbers_of(outs, picked.items, 0)))
        return NULL;
    if (!(plan.is_declined = calloc(picked.items + 1, 1))) return PyErr_NoMemory();
    PyThreadState *thread = PyEval_SaveThread();
    int status = txb_plan(&picked, &plan, &page);
    PyEval_RestoreThread(thread);
    PyObject *declined = status ? txb_raise(status) : positions_of(plan.is_declined, picked.items);
    free(plan.is_declined);
    if (!declined) return NULL;
#define SECTION(n) plan.sections[n].start, plan.sections[n].jobs, plan.sections[n].longest
    _Static_assert(SECTIONS == 5, "each section is returned");
    return Py_BuildValue("KKN(KKK)(KKK)(KKK)(KKK)(KKK)", (unsigned long long)page.cursor,
                         (unsigned long long)plan.scratch_bytes, declined, SECTION(0), SECTION(1),
                         SECTION(2), SECTION(3), SECTION(4));
#undef SECTION
}

PyMethodDef txb_pack_methods[] = {
    {"gather", gather, METH_VARARGS, NULL},
    {"plan", plan_batch, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
