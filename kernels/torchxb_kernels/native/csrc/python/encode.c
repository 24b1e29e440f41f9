#include "python/encode.h"
#include "python/threads.h"

static const char CAPSULE[] = "torchxb_kernels.encoder";

/* Encoding items of so many bytes takes a few times as long as waking a thread. */
enum { RLE_BYTES_FOR_A_THREAD = 1 << 20, PIXEL_BYTES_FOR_A_THREAD = 1 << 17 };

typedef struct {
    Encoder *encoder;
    Callback callback; /* to the library's compressor; or if there is a filter, to what extends that */
    OwnFilter *filter;
    PyObject *count_threads; /* null if the codec is a library's, which needs Python */
    size_t streams, item_bytes, thread_items; /* a thread is worth so many items */
    int columns_apart; /* whether the second array's items continue streams of their own */
} Handle;

static void free_handle(Handle *handle) {
    txb_encoder_free(handle->encoder);
    Py_DECREF(handle->callback.function);
    Py_XDECREF(handle->count_threads);
    PyMem_Free(handle->filter);
    PyMem_Free(handle);
}

static void free_capsule(PyObject *capsule) { free_handle(PyCapsule_GetPointer(capsule, CAPSULE)); }

static ptrdiff_t compress(void *context, uint8_t *out, size_t limit, const uint8_t *frame, size_t length) {
    Callback *callback = context;
    enter_python(callback);
    /* A copy, not a view: a traceback may keep the argument for longer than the frame lives. */
    PyObject *copy = PyBytes_FromStringAndSize((const char *)frame, (Py_ssize_t)length);
    PyObject *packed = PyObject_CallFunction(callback->function, "(N)", copy);
    char *bytes;
    Py_ssize_t size;
    if (!packed || PyBytes_AsStringAndSize(packed, &bytes, &size) < 0) size = TXB_CALLBACK_FAILED;
    else if ((size_t)size > limit) size = 0;
    else memcpy(out, bytes, (size_t)size);
    Py_XDECREF(packed);
    leave_python(callback);
    return size;
}

/* Returns 0 with an exception. */
static int set_filter(OwnFilter *filter, PyObject *description, size_t itemsize, size_t frame_bytes) {
    char *bytes;
    Py_ssize_t size;
    if (PyBytes_AsStringAndSize(description, &bytes, &size) < 0) return 0;
    if (txb_set_filter(filter, (const uint8_t *)bytes, (size_t)size, itemsize, frame_bytes / itemsize)) return 1;
    return PyErr_SetString(PyExc_ValueError, "the filter does not suit the frames"), 0;
}

static int extend_filter(void *context, OwnFilter *filter, const uint8_t *frame, size_t length) {
    Callback *callback = context;
    enter_python(callback);
    PyObject *copy = PyBytes_FromStringAndSize((const char *)frame, (Py_ssize_t)length);
    PyObject *description = PyObject_CallFunction(callback->function, "(N)", copy);
    int status = description != Py_None;
    if (!description || (status && !set_filter(filter, description, filter->filter.itemsize, length))) status = TXB_CALLBACK_FAILED;
    Py_XDECREF(description);
    leave_python(callback);
    return status;
}

static PyObject *new_encoder(PyObject *module, PyObject *args) {
    EncoderConfig config = {.isa = txb_isa, .codec.compress = compress, .extend = extend_filter};
    Split *split = &config.split;
    Codec *codec = &config.codec;
    Image *image = &codec->image;
    PyObject *function, *extents, *strides, *description, *count_threads;
    size_t itemsize;
    int columns_apart;
    if (!PyArg_ParseTuple(args, "nnnKip(nnnn)O(nnnnOO)pOnO", &config.streams, &config.item_bytes,
                          &config.page_bytes, &config.reach, &codec->kind, &codec->is_auto, &image->channels,
                          &image->interleaved, &image->height, &image->width, &function, &split->frames,
                          &split->axis, &split->run, &split->chunk, &extents, &strides, &columns_apart,
                          &description, &itemsize, &count_threads))
        return NULL;
    Py_ssize_t dims = txb_read_sizes(extents, split->extents);
    if (dims < 0 || txb_read_sizes(strides, split->strides) < 0) return NULL;
    split->dims = (size_t)dims;

    Handle *handle = PyMem_Calloc(1, sizeof *handle);
    if (!handle) return PyErr_NoMemory();
    handle->callback.function = Py_NewRef(function);
    if (codec->kind == KIND_KEY || codec->kind == KIND_PIXEL_KEY) handle->count_threads = Py_NewRef(count_threads);
    handle->thread_items = (codec->kind == KIND_KEY ? RLE_BYTES_FOR_A_THREAD : PIXEL_BYTES_FOR_A_THREAD) / config.item_bytes + 1;
    handle->streams = config.streams;
    handle->item_bytes = config.item_bytes;
    handle->columns_apart = columns_apart;
    if (columns_apart) config.streams *= MAX_ARRAYS;
    codec->context = &handle->callback;
    if (description != Py_None) {
        if (!(config.filter = handle->filter = PyMem_Calloc(1, sizeof *handle->filter))) PyErr_NoMemory();
        if (!config.filter || !set_filter(config.filter, description, itemsize, config.item_bytes / split->frames))
            return free_handle(handle), NULL;
    }
    handle->encoder = txb_encoder_new(&config);
    PyObject *capsule = handle->encoder ? PyCapsule_New(handle, CAPSULE, free_capsule) : PyErr_NoMemory();
    if (!capsule) free_handle(handle);
    return capsule;
}

static int read_input(PyObject *arrays, const NdArray *streams, Input *input) {
    input->arrays = PyList_Size(arrays);
    input->items = (Py_ssize_t)elements_from(streams, 0);
    input->streams = (const int64_t *)streams->data;
    if (input->arrays < 1 || input->arrays > MAX_ARRAYS) return 0;
    for (Py_ssize_t a = 0; a < input->arrays; a++) {
        const NdArray *array = as_array(PyList_GetItem(arrays, a), 0);
        if (!array || array->dims < 1 || array->shape[0] != input->items) return 0;
        input->data[a] = array->data;
        input->strides[a] = array->strides[0];
    }
    return 1;
}

/* The items of an input from `first` on. */
typedef struct {
    const Handle *handle;
    const Input *input;
    Py_ssize_t first;
} Wave;

static size_t stream_of(const Wave *wave, Py_ssize_t array, Py_ssize_t item) {
    return (size_t)wave->input->streams[item] + (wave->handle->columns_apart ? (size_t)array * wave->handle->streams : 0);
}

static int draft_parts(void *context, void *parts) {
    const Wave *wave = context;
    const Input *input = wave->input;
    for (size_t start, stop; txb_next_part(parts, &start, &stop);)
        for (Py_ssize_t i = wave->first + (Py_ssize_t)start; i < wave->first + (Py_ssize_t)stop; i++)
            for (Py_ssize_t a = 0; a < input->arrays; a++)
                txb_encoder_draft(wave->handle->encoder, stream_of(wave, a, i), input->data[a] + i * input->strides[a]);
    return 0;
}

/* Drafts the wave on threads, if it is long enough for that. Returns the item after its last. */
static Py_ssize_t draft_wave(Wave *wave, size_t threads) {
    const Handle *handle = wave->handle;
    const size_t left = (size_t)(wave->input->items - wave->first);
    const size_t spacing = handle->columns_apart && wave->input->arrays > 1 ? handle->streams : 0;
    const size_t length = txb_encoder_plan_wave(handle->encoder, wave->input->streams + wave->first, left, spacing);
    threads = smaller(threads, length / handle->thread_items);
    if (threads > 1) txb_share_work(draft_parts, wave, length, threads);
    return wave->first + (Py_ssize_t)(length ? length : left);
}

/* Starts the helpers for an input, and returns how many threads it may use; or 0 with an exception. */
static size_t start_threads(const Handle *handle, const Input *input) {
    if (!handle->count_threads || smaller((size_t)input->items, handle->streams) < 2 * handle->thread_items) return 1;
    PyObject *allowed = PyObject_CallNoArgs(handle->count_threads);
    const size_t threads = allowed ? PyLong_AsSize_t(allowed) : 0;
    Py_XDECREF(allowed);
    if (PyErr_Occurred()) return 0;
    txb_start_helpers(smaller(threads, (size_t)input->items / handle->thread_items));
    return threads ? threads : 1;
}

/* Item by item, so that each observation is compared with the one before it in its stream. */
const Block *txb_encode(PyObject *encoder, const Input *input, uint64_t head, int64_t *refs) {
    Handle *handle = PyCapsule_GetPointer(encoder, CAPSULE);
    for (Py_ssize_t i = 0; handle && i < input->items; i++) {
        if ((uint64_t)input->streams[i] < handle->streams) continue;
        PyErr_SetString(PyExc_ValueError, "an item belongs to a stream that the encoder does not have");
        return NULL;
    }
    const size_t threads = handle ? start_threads(handle, input) : 0;
    if (!threads) return NULL;
    const Block *block = txb_encoder_begin(handle->encoder, head);
    Wave wave = {handle, input, 0};
    int64_t ref = 0;
    begin_kernel(&handle->callback, (size_t)(input->items * input->arrays) * handle->item_bytes);
    for (Py_ssize_t i = 0; i < input->items && ref >= 0; i++) {
        if (threads > 1 && i == wave.first) wave.first = draft_wave(&wave, threads);
        for (Py_ssize_t a = 0; a < input->arrays && ref >= 0; a++) {
            ref = txb_encoder_add(handle->encoder, stream_of(&wave, a, i), input->data[a] + i * input->strides[a]);
            refs[a * input->items + i] = ref;
        }
    }
    end_kernel(&handle->callback);
    if (ref < 0) txb_raise((int)ref);
    return ref < 0 ? NULL : block;
}

static PyObject *list_refs(const Input *input, const int64_t *refs) {
    PyObject *lists = PyList_New(input->arrays);
    for (Py_ssize_t a = 0; lists && a < input->arrays; a++) {
        PyObject *list = PyList_New(input->items);
        for (Py_ssize_t i = 0; list && i < input->items; i++) {
            PyObject *ref = PyLong_FromLongLong(*refs++);
            if (!ref || PyList_SetItem(list, i, ref) < 0) Py_CLEAR(list);
        }
        if (!list || PyList_SetItem(lists, a, list) < 0) Py_CLEAR(lists);
    }
    return lists;
}

PyObject *txb_block_tuple(const Block *block, const Input *input, const int64_t *refs) {
    return Py_BuildValue("NNnnK", PyBytes_FromStringAndSize((const char *)block->bytes, (Py_ssize_t)block->size),
                         list_refs(input, refs), block->shifted, block->unrelated,
                         (unsigned long long)block->oldest);
}

static PyObject *encode(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 4 || !PyList_Check(args[1]))
        return PyErr_Format(PyExc_TypeError, "expected an encoder, a list of arrays, streams and a head");
    const NdArray *streams = txb_int64_array(args[2]);
    unsigned long long head = streams ? PyLong_AsUnsignedLongLong(args[3]) : 0;
    if (PyErr_Occurred()) return NULL;
    Input input;
    if (!read_input(args[1], streams, &input))
        return PyErr_Format(PyExc_ValueError, "each array needs one item for each of the streams given");
    int64_t *refs = PyMem_Malloc((size_t)(input.arrays * input.items) * sizeof *refs);
    if (!refs) return PyErr_NoMemory();
    const Block *block = txb_encode(args[0], &input, head, refs);
    PyObject *result = block ? txb_block_tuple(block, &input, refs) : NULL;
    PyMem_Free(refs);
    return result;
}

static PyObject *resume(PyObject *module, PyObject *args) {
    PyObject *encoder, *frame;
    unsigned long long head;
    StoredKey key;
    if (!PyArg_ParseTuple(args, "OK(nSKKpK)", &encoder, &head, &key.stream, &frame, &key.link.at, &key.link.needs,
                          &key.is_pixel, &key.standalone_bytes))
        return NULL;
    Handle *handle = PyCapsule_GetPointer(encoder, CAPSULE);
    if (!handle) return NULL;
    key.frame = (const uint8_t *)PyBytes_AsString(frame);
    key.length = (size_t)PyBytes_Size(frame);
    txb_encoder_begin(handle->encoder, head);
    int status = txb_encoder_resume(handle->encoder, &key);
    if (status) return txb_raise(status);
    Py_RETURN_NONE;
}

static PyObject *forget_before(PyObject *module, PyObject *args) {
    PyObject *encoder;
    unsigned long long floor;
    Handle *handle = PyArg_ParseTuple(args, "OK", &encoder, &floor) ? PyCapsule_GetPointer(encoder, CAPSULE) : NULL;
    if (!handle) return NULL;
    txb_encoder_forget_before(handle->encoder, floor);
    Py_RETURN_NONE;
}

static PyObject *relocate(PyObject *module, PyObject *args) {
    PyObject *encoder, *array;
    unsigned long long head, end;
    if (!PyArg_ParseTuple(args, "OOKK", &encoder, &array, &head, &end)) return NULL;
    Handle *handle = PyCapsule_GetPointer(encoder, CAPSULE);
    const NdArray *copies = handle ? txb_int64_array(array) : NULL;
    if (!copies) return NULL;
    txb_encoder_relocate(handle->encoder, (const Copied *)copies->data, elements_from(copies, 0) / 3, head, end);
    Py_RETURN_NONE;
}

PyMethodDef txb_encode_methods[] = {
    {"forget_before", forget_before, METH_VARARGS, NULL},
    {"resume", resume, METH_VARARGS, NULL},
    {"relocate", relocate, METH_VARARGS, NULL},
    {"new_encoder", new_encoder, METH_VARARGS, NULL},
    {"encode", FAST(encode), NULL},
    {NULL, NULL, 0, NULL},
};
