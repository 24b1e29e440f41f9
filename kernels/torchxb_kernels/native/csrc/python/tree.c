/* The sum tree's two loops; reference/tree.py gives the same bits. A batch moves through the tree
 * a level at a time, so that its cache misses overlap. */
#include "python/array.h"

#include <math.h>

enum { FAN = 8, MAX_LEVELS = 24, AHEAD = 16 }; /* a node's children fill one cache line */

typedef struct {
    double *levels[MAX_LEVELS]; /* the leaves first, the root last */
    size_t sizes[MAX_LEVELS];
    int root;
} Tree;

static int read_tree(PyObject *list, Tree *tree) {
    Py_ssize_t count = PyList_Check(list) ? PyList_Size(list) : 0;
    int is_valid = count >= 2 && count <= MAX_LEVELS;
    for (Py_ssize_t l = 0; is_valid && l < count; l++) {
        const NdArray *level = as_numbers(PyList_GetItem(list, l), 'f', 8, ARRAY_WRITABLE);
        size_t size = tree->sizes[l] = level ? elements_from(level, 0) : 0;
        is_valid = size && size % FAN == 0 && (l == 0 || size * FAN >= tree->sizes[l - 1]);
        if (is_valid) tree->levels[l] = (double *)level->data;
    }
    tree->root = (int)count - 1;
    if (!is_valid) PyErr_SetString(PyExc_TypeError, "expected the levels of a sum tree");
    return is_valid;
}

/* The arguments that both functions take: a tree, leaf numbers, and as many doubles. */
typedef struct {
    Tree tree;
    int64_t *leaves;
    double *values;
    size_t count;
} Batch;

static int read_batch(PyObject *const *args, Py_ssize_t count, int flags, Batch *batch) {
    const NdArray *leaves = count == 3 ? as_numbers(args[1], 'i', 8, flags) : NULL;
    const NdArray *values = leaves ? as_numbers(args[2], 'f', 8, flags) : NULL;
    if (!values || elements_from(values, 0) != elements_from(leaves, 0)) {
        PyErr_SetString(PyExc_TypeError, "expected a tree, int64 leaves and as many float64 values");
        return 0;
    }
    batch->leaves = (int64_t *)leaves->data;
    batch->values = (double *)values->data;
    batch->count = elements_from(leaves, 0);
    return read_tree(args[0], &batch->tree);
}

ALWAYS_INLINE void running_sums(const double *children, double *sums) {
    sums[0] = 0;
    for (int c = 0; c < FAN; c++) sums[c + 1] = sums[c] + children[c];
}

/* No Python code runs in here, so Ctrl-C cannot come between a leaf and its sums. */
static PyObject *tree_set(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    Batch b;
    if (!read_batch(args, count, 0, &b)) return NULL;
    for (size_t i = 0; i < b.count; i++)
        if ((uint64_t)b.leaves[i] >= b.tree.sizes[0]) return PyErr_Format(PyExc_IndexError, "no such leaf");
    for (size_t i = 0; i < b.count; i++) b.tree.levels[0][b.leaves[i]] = b.values[i];
    for (int l = 1; l <= b.tree.root; l++) {
        int64_t done = -1;
        for (size_t i = 0; i < b.count; i++) {
            int64_t node = b.leaves[i] >> 3 * l;
            double sums[FAN + 1];
            if (node == done) continue;
            running_sums(b.tree.levels[l - 1] + FAN * node, sums);
            b.tree.levels[l][done = node] = sums[FAN];
        }
    }
    Py_RETURN_NONE;
}

static PyObject *tree_find(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    Batch b;
    if (!read_batch(args, count, ARRAY_WRITABLE, &b)) return NULL;
    memset(b.leaves, 0, b.count * sizeof *b.leaves);
    for (int l = b.tree.root - 1; l >= 0; l--) {
        const double *level = b.tree.levels[l];
        for (size_t i = 0; i < b.count; i++) {
            int64_t first = FAN * b.leaves[i];
            if ((size_t)first >= b.tree.sizes[l]) return PyErr_Format(PyExc_ValueError, "the sums are wrong");
            if (i + AHEAD < b.count) PREFETCH(level + FAN * b.leaves[i + AHEAD]);
            double sums[FAN + 1], point = b.values[i];
            running_sums(level + first, sums);
            /* Rounding must not carry a point past the last child that is not zero. */
            if (point >= sums[FAN]) point = nextafter(sums[FAN], 0);
            int child = 0;
            for (int c = 1; c < FAN; c++) child += sums[c] <= point;
            b.leaves[i] = first + child;
            b.values[i] = point - sums[child];
        }
    }
    Py_RETURN_NONE;
}

PyMethodDef txb_tree_methods[] = {
    {"tree_set", FAST(tree_set), NULL},
    {"tree_find", FAST(tree_find), NULL},
    {NULL, NULL, 0, NULL},
};
