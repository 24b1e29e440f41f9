/* NumPy's arrays, read in place.
 *
 * The buffer protocol would cost more than all the rest of a small add, and NumPy's headers would
 * tie a build to NumPy. These leading fields are the ones that its own macros inline into every
 * extension, in 1.x and 2.x alike. txb_import_numpy refuses to go on if they have moved. */
#ifndef TXB_PY_ARRAY_H
#define TXB_PY_ARRAY_H

#include "python/module.h"

typedef struct {
    PyObject_HEAD
    PyTypeObject *scalar_type;
    char kind, code, byte_order, flags;
    int number;
} Dtype;

typedef struct {
    PyObject_HEAD
    uint8_t *data;
    int dims;
    Py_ssize_t *shape, *strides;
    PyObject *base;
    Dtype *dtype;
    int flags;
} NdArray;

enum { ARRAY_CONTIGUOUS = 0x1, ARRAY_ALIGNED = 0x100, ARRAY_WRITABLE = 0x400 };
enum { OUTPUT_ALIGNMENT = 64 }; /* see Note [Outputs are aligned] */

extern PyObject *txb_ndarray;

/* Returns 0, or -1 with an exception. */
int txb_import_numpy(void);

/* A new array that starts on OUTPUT_ALIGNMENT, or null with an exception. */
PyObject *txb_new_array(const Py_ssize_t *shape, int dims, Dtype *dtype);

/* The array, if `object` is exactly an ndarray with all these flags; otherwise null. */
static inline NdArray *as_array(PyObject *object, int flags) {
    NdArray *array = (NdArray *)object;
    return (PyObject *)Py_TYPE(object) == txb_ndarray && (array->flags & flags) == flags ? array : NULL;
}

/* The bytes of a plain number in this machine's order; 0 for any other dtype. */
static inline size_t number_bytes(const Dtype *dtype) {
    static const uint8_t sizes[24] = {
        1, 1, 1, 2, 2, 4, 4, sizeof(long), sizeof(long), 8, 8, 4, 8, [14] = 8, 16, [23] = 2,
    };
    return (unsigned)dtype->number < 24 && dtype->byte_order != '>' ? sizes[dtype->number] : 0;
}

static inline int is_type(const NdArray *array, char kind, size_t bytes) {
    return array->dtype->kind == kind && number_bytes(array->dtype) == bytes;
}

/* The array, if `object` is a contiguous one of this kind and size of number; otherwise null. */
static inline NdArray *as_numbers(PyObject *object, char kind, size_t bytes, int flags) {
    NdArray *array = as_array(object, ARRAY_CONTIGUOUS | ARRAY_ALIGNED | flags);
    return array && is_type(array, kind, bytes) ? array : NULL;
}

/* The product of the extents from `axis` on. */
static inline size_t elements_from(const NdArray *array, int axis) {
    size_t count = 1;
    for (int d = axis; d < array->dims; d++) count *= (size_t)array->shape[d];
    return count;
}

/* Like as_numbers for int64, but raises TypeError. */
NdArray *txb_int64_array(PyObject *object);

#endif
