"""Draws leaves in proportion to their values, in logarithmic time.

A node is always added up afresh from its children, never adjusted by a difference. The sums
therefore depend on the leaves alone, and cannot drift however often those change.
"""

import numpy as np

from torchxb_kernels.interface import Array, HostKernels, Refs
from torchxb_kernels.reference.tree import FAN


class SumTree:
    def __init__(self, size: int, kernels: HostKernels) -> None:
        self._kernels = kernels
        self._levels = [_level(size)]
        while len(self._levels[-1]) > FAN:
            self._levels.append(_level(len(self._levels[-1]) // FAN))
        self._levels.append(_level(1))
        self.leaves = self._levels[0][:size]

    @property
    def total(self) -> float:
        return float(self._levels[-1][0])

    def set(self, leaves: Refs, values: Array) -> None:
        """Sets these leaves. If one is named twice, its last value counts."""
        self._kernels.tree_set(self._levels, leaves, values)

    def find(self, fractions: Array) -> Refs:
        """The leaves at these fractions of the total, which must be above zero."""
        leaves = np.empty(len(fractions), np.int64)
        self._kernels.tree_find(self._levels, leaves, fractions * self.total)
        return leaves


def _level(nodes: int) -> Array:
    """A level of zeros, aligned so that each group of siblings fills one cache line."""
    size = -(-nodes // FAN) * FAN
    memory = np.zeros(size + FAN)
    start = -memory.ctypes.data // memory.itemsize % FAN
    return memory[start : start + size]
