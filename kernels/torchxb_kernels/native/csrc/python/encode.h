/* What python/encode.c shares with python/append.c. */
#ifndef TXB_PY_ENCODE_H
#define TXB_PY_ENCODE_H

#include "python/array.h"

#include "codec/encoder.h"

enum { MAX_ARRAYS = 2 };

/* Item `i` of each array continues stream `streams[i]`. */
typedef struct {
    Py_ssize_t arrays, items;
    const uint8_t *data[MAX_ARRAYS];
    Py_ssize_t strides[MAX_ARRAYS];
    const int64_t *streams;
} Input;

/* Fills `refs`, an array's after another's. The block is good until the encoder's next; null comes
 * with an exception. */
const Block *txb_encode(PyObject *encoder, const Input *input, uint64_t head, int64_t *refs);

/* The Block of interface.py, as a tuple. */
PyObject *txb_block_tuple(const Block *block, const Input *input, const int64_t *refs);

#endif
