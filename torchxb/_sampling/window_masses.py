"""Priorities for windows, each of which has that of its first item.

Drawing items and rejecting those that begin no window would soon stall: they are never trained on,
so they keep the highest priority while all others fall. A second tree gives them no mass instead.
"""

import numpy as np

from torchxb._sampling.masses import Masses
from torchxb._sampling.steps import Steps
from torchxb._sampling.streams import Order, in_parts
from torchxb._sampling.sum_tree import SumTree
from torchxb_kernels.interface import HostKernels, Refs


class WindowMasses:
    """The masses of the items that begin a window of one length, under one rule for episodes."""

    def __init__(self, masses: Masses, steps: Steps, length: int, kernels: HostKernels) -> None:
        self.steps, self.tree = steps, SumTree(steps.capacity, kernels)
        self.scanned = 0  # the first position that is not yet known to end a window or not
        self._masses, self._length = masses, length
        self._is_start = np.zeros(steps.capacity, np.bool_)  # by row
        steps.dependants.add(self)

    def take_in(self, order: Order) -> None:
        """Follows the items that are new. The masses and the steps must have done so."""
        for positions in in_parts(self.scanned, order.stored):
            rows = positions % self.steps.capacity
            lasts = rows[order.count_before(rows) >= self._length - 1]
            starts = order.shift(lasts, 1 - self._length)
            self._is_start[rows] = False
            self._is_start[starts] = self.steps[lasts] >= self._length - 1
            self.copy_masses(np.concatenate([rows, starts]))
            self.scanned = int(positions[-1]) + 1

    def copy_masses(self, rows: Refs) -> None:
        self.tree.set(rows, self._masses.tree.leaves[rows] * self._is_start[rows])

    def has_windows(self, order: Order) -> bool:
        return bool(self._is_start[: len(order.stored)].any())
