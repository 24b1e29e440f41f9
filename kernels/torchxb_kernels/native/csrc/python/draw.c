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

/* Made on first use, and kept. */
static PyObject *capsule_name, *lock_name, *acquire_name, *release_name, *no_numbers;

static int make_constants(void) {
    return (capsule_name = PyUnicode_InternFromString("capsule")) && (lock_name = PyUnicode_InternFromString("lock")) &&
           (acquire_name = PyUnicode_InternFromString("acquire")) &&
           (release_name = PyUnicode_InternFromString("release")) &&
           (no_numbers = PyObject_CallFunction(txb_ndarray, "is", 0, "i8"));
}

static int call_method(PyObject *object, PyObject *name) {
    PyObject *result = PyObject_CallMethodObjArgs(object, name, NULL);
    Py_XDECREF(result);
    return result != NULL;
}

/* Returns 0 with an exception. */
static int fill_under_lock(PyObject *generator, int64_t *out, Py_ssize_t count, uint32_t highest) {
    PyObject *capsule = PyObject_GetAttr(generator, capsule_name);
    const BitGenerator *bits = capsule ? PyCapsule_GetPointer(capsule, "BitGenerator") : NULL;
    PyObject *lock = bits ? PyObject_GetAttr(generator, lock_name) : NULL;
    int is_locked = lock && call_method(lock, acquire_name);
    if (is_locked) fill(bits, out, count, highest);
    int is_done = is_locked && call_method(lock, release_name);
    Py_XDECREF(capsule);
    Py_XDECREF(lock);
    return is_done;
}

/* Returns None if NumPy must draw the numbers. */
static PyObject *draw(PyObject *module, PyObject *const *args, Py_ssize_t arguments) {
    if (arguments != 3) return PyErr_Format(PyExc_TypeError, "expected a bit generator, a bound and a count");
    long long bound = PyLong_AsLongLong(args[1]);
    Py_ssize_t count = PyErr_Occurred() ? 0 : PyNumber_AsSsize_t(args[2], NULL);
    if (PyErr_Occurred() || (!no_numbers && !make_constants())) return NULL;
    if (bound < 1 || bound > UINT32_MAX || count < 0 || count > INT32_MAX) return Py_NewRef(Py_None);
    PyObject *out = txb_new_array(&count, 1, ((NdArray *)no_numbers)->dtype);
    if (out && !fill_under_lock(args[0], (int64_t *)((NdArray *)out)->data, count, (uint32_t)(bound - 1))) Py_CLEAR(out);
    return out;
}

PyMethodDef txb_draw_methods[] = {{"draw", FAST(draw), NULL}, {NULL, NULL, 0, NULL}};
