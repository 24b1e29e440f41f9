/* np.random.randint(0, bound, count), without the 10 us that it spends on its arguments. NumPy
 * guarantees that this stream never changes: masked 32-bit words, those too large thrown away. */
#include "python/array.h"

/* NumPy's public bitgen_t. */
typedef struct {
    void *state;
    uint64_t (*next_uint64)(void *state);
    uint32_t (*next_uint32)(void *state);
} BitGenerator;

static void fill(const BitGenerator *bits, int64_t *out, Py_ssize_t count, uint32_t highest) {
    uint32_t mask = highest;
    for (int shift = 1; shift < 32; shift *= 2) mask |= mask >> shift;
    if (!highest) memset(out, 0, (size_t)count * sizeof *out); /* this consumes nothing */
    for (Py_ssize_t i = 0; highest && i < count; i += out[i] <= highest)
        out[i] = bits->next_uint32(bits->state) & mask;
}

static PyObject *draw(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 4) return PyErr_Format(PyExc_TypeError, "expected a capsule, a bound, a count and int64");
    const BitGenerator *bits = PyCapsule_GetPointer(args[0], "BitGenerator");
    long long bound = bits ? PyLong_AsLongLong(args[1]) : -1;
    Py_ssize_t draws = PyErr_Occurred() ? 0 : PyNumber_AsSsize_t(args[2], NULL);
    if (PyErr_Occurred()) return NULL;
    if (bound < 1 || bound > UINT32_MAX || draws < 0 || draws > INT32_MAX) Py_RETURN_NONE;
    PyObject *out = txb_new_array(&draws, 1, (Dtype *)args[3]);
    if (out) fill(bits, (int64_t *)((NdArray *)out)->data, draws, (uint32_t)(bound - 1));
    return out;
}

PyMethodDef txb_draw_methods[] = {{"draw", FAST(draw), NULL}, {NULL, NULL, 0, NULL}};
