"""Memory for batches, and their way into tensors.

Note [Outputs are aligned]
Matrix routines choose their order of summation by their input's alignment. Batches therefore start
on a multiple of 64 bytes, as torch's own tensors do, or the trained weights could differ.
"""

import math
import mmap
import weakref
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch

from torchxb._core.array import CompressedArray, reader_of, refs_of
from torchxb._core.codecs import expand
from torchxb_kernels.interface import Array, HostKernels
from torchxb_kernels.selection import Decoding, Index

_ALIGNMENT = 64
_LEAST_POOLED_BYTES = 1 << 17  # malloc recycles smaller blocks by itself
_MOST_POOL_BYTES = 1 << 28  # in all; what would pass this is freed as soon as it is unused
# A block is dropped once it has gone unused for this many requests, and for this many batches.
_REQUESTS_BEFORE_DROPPING, _BATCHES_BEFORE_DROPPING = 32, 4


@dataclass
class _Block:
    memory: mmap.mmap
    user: weakref.ref[Array]
    last_request: int


class Outputs:
    """A pool of large blocks for outputs, because faulting in fresh ones costs more than decoding.

    Every view of an output and every tensor on it keeps that array alive, so its block is free
    exactly when the array is gone.
    """

    def __init__(self, kernels: HostKernels) -> None:
        self._read, self._take, self._is_aligned = kernels.read, kernels.take, kernels.is_aligned
        self._blocks: list[_Block] = []
        self._requests = 0
        self._patience = _REQUESTS_BEFORE_DROPPING  # in requests; it grows with the widest batch
        # A batch's search for a free block goes on from here, past those that it has just taken.
        self._next_block = 0

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        size = math.prod(shape) * dtype.itemsize
        self._requests = now = self._requests + 1
        if now % self._patience == 0:
            self._blocks = [b for b in self._blocks if now - b.last_request < self._patience]
            self._next_block = 0
        if size >= _LEAST_POOLED_BYTES:
            return self._pooled(shape, dtype, size)
        memory = np.empty(size + _ALIGNMENT, np.uint8)
        return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)

    def decode(self, columns: list[Any], index: Index | None = None) -> list[Array]:
        """Each `column[index]`, decoded. With no index, the columns are the batch."""
        stored, self._next_block = columns.copy(), 0
        if (patience := _BATCHES_BEFORE_DROPPING * len(columns)) > self._patience:
            self._patience = patience
        decodings: list[Decoding] = []
        unpaired: dict[object, Decoding] = {}  # two columns of a field decode their frames once
        for c, column in enumerate(columns):
            if type(column) is CompressedArray:
                field, stored[c] = reader_of(column), refs_of(column)
                rows = index[0].shape + stored[c].shape[len(index) :] if index else stored[c].shape
                out = self.empty(rows + field.spec.shape, field.spec.dtype)
                first = unpaired.pop(field, None)
                if first and first[2][0].size == out.size:
                    first[1].append(c)
                    first[2].append(out)
                else:
                    unpaired[field] = field.table, [c], [out]
                    decodings.append(unpaired[field])
        return self._read(stored, index, decodings, expand)

    def tensors(self, columns: list[Any], index: Index | None) -> list[torch.Tensor]:
        """Like `decode`, as tensors on the host. They share the arrays' memory if it is aligned."""
        if CompressedArray in map(type, columns):
            arrays = self.decode(columns, index)
        else:
            arrays = self._take(columns, index) if index else columns
        is_aligned = self._is_aligned
        if not all(map(is_aligned, arrays)):
            arrays = [array if is_aligned(array) else self._copy(array) for array in arrays]
        return list(map(torch.from_numpy, arrays))

    def _copy(self, array: Array) -> Array:
        copy = self.empty(array.shape, array.dtype)
        copy[...] = array
        return copy

    def _pooled(self, shape: tuple[int, ...], dtype: np.dtype[Any], size: int) -> Array:
        blocks, start = self._blocks, self._next_block
        for position in chain(range(start, len(blocks)), range(start)):
            block = blocks[position]
            if size <= len(block.memory) < 2 * size and block.user() is None:
                array: Array = np.ndarray(shape, dtype, block.memory)
                block.user, block.last_request = weakref.ref(array), self._requests
                self._next_block = position + 1
                return array
        try:
            memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)  # private, so safe across a fork
        except (OSError, OverflowError) as error:
            raise MemoryError(f"cannot allocate {size:,} bytes for a batch: {error}") from None
        array = np.ndarray(shape, dtype, memory)
        if size + sum(len(block.memory) for block in self._blocks) <= _MOST_POOL_BYTES:
            self._blocks.append(_Block(memory, weakref.ref(array), self._requests))
        return array
