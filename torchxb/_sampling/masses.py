"""The arithmetic of prioritised replay (Schaul et al., 2016), for any ring of items.

An item's mass is its priority to the power alpha. Ids count insertions. The first item since the
ring was last empty has the id `first_id` and lies in row 0, and the others follow round the ring.
"""

import math
import sys
from numbers import Real
from typing import Any

import numpy as np
import torch

from torchxb._core.values import as_array, whole_number
from torchxb._sampling.ids import as_ids, require_issued
from torchxb._sampling.sum_tree import SumTree
from torchxb_kernels.interface import Array, HostKernels, Refs


class Masses:
    """A mass for each row. Its owner holds a lock, and calls `follow` before any other use."""

    def __init__(self, capacity: int, alpha: float, kernels: HostKernels) -> None:
        self.alpha = exponent("alpha", alpha)
        self.tree, self._kernels = SumTree(capacity, kernels), kernels
        self.highest = 1.0
        self.first_id = 0
        self.seen = 0  # how many items, from `first_id` on, have been given a mass
        self._capacity = capacity
        self._most = sys.float_info.max / 2 / capacity  # so that no sum overflows

    @property
    def stored(self) -> range:
        """The ids of the stored items."""
        return range(self.first_id, self.first_id + self.seen)[-self._capacity :]

    def follow(self, first_id: int, inserted: int) -> None:
        """Gives the highest mass to the items that are new, of the `inserted` since `first_id`.

        Another `first_id` means that the ring was emptied. Only `set` changes the highest mass, and
        this is called before it, so the result is the same as if every add did it.
        """
        if first_id != self.first_id:
            rows = np.arange(len(self.stored), dtype=np.int64)
            self.tree.set(rows, np.zeros(len(rows)))
            self.first_id, self.seen = first_id, 0
        if self.seen < inserted:
            new = np.arange(max(self.seen, inserted - self._capacity), inserted, dtype=np.int64)
            self.tree.set(new % self._capacity, np.full(len(new), self.highest))
            self.seen = inserted

    def lengthened(self, capacity: int) -> "Masses":
        """The same masses, for a ring that has grown and so has overwritten nothing."""
        longer = Masses(capacity, self.alpha, self._kernels)
        longer.restore(self.state(), self.seen, self.first_id)
        return longer

    def ids_of(self, rows: Refs) -> torch.Tensor:
        """The ids of the items in these rows, on the CPU whatever torch's default device is."""
        oldest = max(self.seen - self._capacity, 0)
        return torch.from_numpy((rows - oldest) % self._capacity + (self.first_id + oldest))

    def update(self, ids: Any, priorities: Any) -> Refs:
        """Sets the priorities of those ids that are still stored, and returns their rows."""
        ids, stored = as_ids(ids).reshape(-1), self.stored
        masses = self._of(priorities, len(ids))
        if require_issued(ids, stored, ValueError) < stored.start:
            ids, masses = ids[ids >= stored.start], masses[ids >= stored.start]
        rows: Refs = (ids - self.first_id) % self._capacity
        self.set(rows, masses)
        return rows

    def draw(
        self, fractions: Array, beta: float, among: SumTree | None = None
    ) -> tuple[Refs, Array]:
        """A row for each uniform fraction, and its importance weight, of which the largest is 1.

        `among` is a tree with the masses of only some rows.
        """
        tree = among or self.tree
        if not tree.total:
            raise ValueError(
                f"every {'window' if among else 'item'}'s priority is 0, so none can be drawn"
            )
        rows = tree.find(fractions)
        masses = self.tree.leaves[rows]
        return rows, ((masses.min(initial=math.inf) / masses) ** beta).astype(np.float32)

    def _of(self, priorities: Any, count: int) -> Array:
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

    def restore(self, saved: dict[str, Any], inserted: int, first_id: int) -> None:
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
        self.highest, self.seen, self.first_id = highest, seen, first_id


def exponent(name: str, value: Any) -> float:
    """Checks an `alpha` or a `beta`."""
    if not isinstance(value, (float, Real)):
        raise TypeError(f"{name} is a number, not {value!r}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} is finite and at least 0, not {value}")
    return float(value)
