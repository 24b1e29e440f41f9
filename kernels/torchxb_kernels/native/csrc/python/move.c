#include "python/array.h"

#include "pack/move.h"

static int read_outs(PyObject *list, Page *outs, size_t count) {
    for (size_t i = 0; i < count; i++) {
        const NdArray *array = as_numbers(PyList_GetItem(list, (Py_ssize_t)i), 'u', 1, ARRAY_WRITABLE);
        if (!array) return PyErr_SetString(PyExc_TypeError, "expected writable arrays of bytes"), 0;
        outs[i] = (Page){.bytes = array->data, .size = elements_from(array, 0)};
    }
    return 1;
}

/* Replaces each reference with its copy's. Returns the end, and the bytes of all the copies' rows. */
static PyObject *move_items(PyObject *module, PyObject *args) {
    PyObject *description, *ref_array, *known_array, *out_list, *result = NULL;
    unsigned long long head, reach;
    Field field;
    Mover mover = {.source = &field};
    if (!PyArg_ParseTuple(args, "O!OKIKO!O", &PyTuple_Type, &description, &ref_array, &head, &mover.shift, &reach,
                          &PyList_Type, &out_list, &known_array) ||
        !txb_read_field(description, &field))
        return NULL;
    const NdArray *refs = txb_int64_array(ref_array), *known = refs ? txb_int64_array(known_array) : NULL;
    if (!known) return NULL;
    mover.head = mover.cursor = head;
    mover.reach = reach;
    mover.out_count = (size_t)PyList_Size(out_list);
    Page *outs = PyMem_Calloc(mover.out_count + 1, sizeof *outs);
    if (!outs) return PyErr_NoMemory();
    mover.outs = outs;
    if (read_outs(out_list, outs, mover.out_count)) {
        size_t items = elements_from(refs, 0);
        uint64_t *offsets = (uint64_t *)refs->data;
        Callback callback = {NULL, NULL};
        begin_kernel(&callback, items * field.item_bytes);
        for (size_t i = 0; i < elements_from(known, 0) / 3 && !mover.status; i++)
            txb_mover_note(&mover, ((const Copied *)known->data)[i]);
        for (size_t i = 0; i < items && !mover.status; i++)
            if (offsets[i]) offsets[i] = txb_mover_move(&mover, offsets[i]);
        end_kernel(&callback);
        Py_ssize_t size = (Py_ssize_t)mover.copies.size;
        result = mover.status ? txb_raise(mover.status)
                              : Py_BuildValue("KN", (unsigned long long)mover.cursor,
                                              PyBytes_FromStringAndSize((const char *)mover.copies.bytes, size));
    }
    txb_mover_free(&mover);
    PyMem_Free(outs);
    return result;
}

PyMethodDef txb_move_methods[] = {{"move", move_items, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};
