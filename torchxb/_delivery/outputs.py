"""Memory for batches, and their way into tensors.

Note [Outputs are aligned]
Matrix routines choose their order of summation by their input's alignment. Batches therefore start
on a multiple of 64 bytes, as torch's own tensors do, or the trained weights could differ.
"""

import math
import mmap
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from torchxb._core.array import Column, by_field
from torchxb_kernels.interface import Array, HostKernels

_ALIGNMENT = 64
# Smaller blocks are recycled by malloc anyway; larger ones are too much to keep around.
_POOLED_BYTES = range(1 << 17, 1 << 29)
_REQUESTS_BEFORE_DROPPING = 32


@dataclass
class _Block:
    memory: mmap.mmap
    lease: weakref.ref[Array]
    last_request: int


class Outputs:
    """Lends large blocks again, because faulting in fresh ones costs more than decoding.

    Every view of a lent array and every tensor on it keeps that array alive, so its block is free
    exactly when the array is gone.
    """

    def __init__(self, kernels: HostKernels) -> None:
        self._is_aligned = kernels.is_aligned
        self._blocks: list[_Block] = []
        self._requests = 0

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if size in _POOLED_BYTES:
            return self._lend(shape, dtype, size)
        memory = np.empty(size + _ALIGNMENT, np.uint8)
        return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)

    def decode(self, batch: list[Any]) -> list[Array]:
        """The batch with its compressed columns decoded."""
        arrays = batch.copy()
        for field, members in by_field(batch).items():
            shape, dtype = field.spec.shape, field.spec.dtype
            refs, outs = [], []
            for c in members:
                refs.append(batch[c]._refs)
                arrays[c] = self.empty(refs[-1].shape + shape, dtype)
                outs.append(arrays[c])
            field.decode(refs, outs)
        return arrays

    def tensors(self, batch: list[Column]) -> list[torch.Tensor]:
        """The batch as tensors on the host, which take its arrays over where they can."""
        is_aligned = self._is_aligned
        return [torch.from_numpy(a if is_aligned(a) else self._copy(a)) for a in self.decode(batch)]

    def _copy(self, array: Array) -> Array:
        copy = self.empty(array.shape, array.dtype)
        copy[...] = array
        return copy

    def _lend(self, shape: tuple[int, ...], dtype: np.dtype[Any], size: int) -> Array:
        self._requests = now = self._requests + 1
        if now % _REQUESTS_BEFORE_DROPPING == 0:
            self._blocks = [
                b for b in self._blocks if now - b.last_request < _REQUESTS_BEFORE_DROPPING
            ]
        for block in self._blocks:
            if size <= len(block.memory) < 2 * size and block.lease() is None:
                array: Array = np.ndarray(shape, dtype, block.memory)
                block.lease, block.last_request = weakref.ref(array), now
                return array
        try:
            memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)  # private, so safe across a fork
        except OSError as error:
            raise MemoryError(f"cannot allocate {size:,} bytes for a batch: {error}") from None
        array = np.ndarray(shape, dtype, memory)
        self._blocks.append(_Block(memory, weakref.ref(array), now))
        return array
