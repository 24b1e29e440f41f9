"""The arithmetic of prioritised replay (Schaul et al., 2016), for any ring of items.

An item's mass is its priority to the power alpha. Its position counts the items before it since the
ring was last empty, and it lies in row `position % capacity`.
"""

import math
import sys
from numbers import Real
from typing import Any

import numpy as np

from torchxb._core.values import as_array, whole_number
from torchxb._sampling.sum_tree import SumTree
from torchxb_kernels.interface import Array, HostKernels, Refs


class Masses:
    """A mass for each row. Its owner holds a lock, and calls `catch_up` before any other use."""

    def __init__(self, capacity: int, alpha: float, kernels: HostKernels) -> None:
        self.alpha = exponent("alpha", alpha)
        self.tree = SumTree(capacity, kernels)
        self.highest = 1.0
        self.seen = 0  # how many positions have been given a mass
        self._capacity = capacity
        self._most = sys.float_info.max / 2 / capacity  # so that no sum overflows

    def catch_up(self, inserted: int) -> None:
        """Gives the highest mass to the items that are new, of the `inserted` so far.

        Only `set` changes the highest mass, and this is called before it. The result is therefore
        the same as if every add did it, and adds cost no more.
        """
        if self.seen < inserted:
            new = np.arange(max(self.seen, inserted - self._capacity), inserted, dtype=np.int64)
            self.tree.set(new % self._capacity, np.full(len(new), self.highest))
            self.seen = inserted

    def clear(self) -> None:
        rows = np.arange(min(self.seen, self._capacity), dtype=np.int64)
        self.tree.set(rows, np.zeros(len(rows)))
        self.seen = 0

    def draw(self, fractions: Array, beta: float) -> tuple[Refs, Array]:
        """A row for each uniform fraction, and its importance weight, of which the largest is 1."""
        if not self.tree.total:
            raise ValueError("every item's priority is 0, so none can be drawn")
        rows = self.tree.find(fractions)
        masses = self.tree.leaves[rows]
        return rows, ((masses.min(initial=math.inf) / masses) ** beta).astype(np.float32)

    def of(self, priorities: Any, count: int) -> Array:
        """Checks the priorities that were given for `count` ids, and returns their masses."""
        given = as_array(priorities)
        if given.dtype.kind not in "biuf":
            raise TypeError(f"priorities are real numbers, not {given.dtype}")
        values = given.astype(np.float64, copy=False).reshape(-1)
        highest = float(values.max(initial=0))
        if not 0 <= values.min(initial=0) <= highest < math.inf:
            wrong = values[~(np.isfinite(values) & (values >= 0))][0]
            raise ValueError(f"a priority is finite and at least 0, and {wrong} is not")
        if highest > 1 and self.alpha * math.log(highest) >= math.log(self._most):
            raise ValueError(f"the priority {highest} to the power {self.alpha} is too large")
        if len(values) != count:
            raise ValueError(f"there are {count} ids and {len(values)} priorities")
        return values**self.alpha

    def set(self, rows: Refs, masses: Array) -> None:
        self.highest = float(masses.max(initial=self.highest))
        self.tree.set(rows, masses)

    def state(self) -> dict[str, Any]:
        return {
            "alpha": self.alpha,
            "highest_mass": self.highest,
            "seen": self.seen,
            "masses": self.tree.leaves[: self.seen].copy(),
        }

    def restore(self, saved: dict[str, Any], inserted: int) -> None:
        """Fills new masses from a `state`. Raises ValueError unless it fits the ring."""
        masses, highest, seen = saved["masses"], float(saved["highest_mass"]), saved["seen"]
        if not (
            whole_number("seen", seen, 0) <= inserted
            and masses.shape == (min(seen, self._capacity),)
            and 1 <= highest <= self._most
            and np.all((masses >= 0) & (masses <= highest))
        ):
            raise ValueError("the masses do not fit the buffer")
        self.tree.set(np.arange(len(masses), dtype=np.int64), np.array(masses, np.float64))
        self.highest, self.seen = highest, seen


def exponent(name: str, value: Any) -> float:
    """Checks an `alpha` or a `beta`."""
    if not isinstance(value, (float, Real)):
        raise TypeError(f"{name} is a number, not {value!r}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} is finite and at least 0, not {value}")
    return float(value)
