"""Prioritised experience replay (Schaul et al., 2016), as a sampler beside a TensorBuffer."""

import math
import os
import sys
from numbers import Real
from typing import Any, Self

import numpy as np
import torch

from torchxb._core.backends import host_kernels
from torchxb._core.errors import FormatError
from torchxb._core.values import as_array, whole_number
from torchxb._tensor.buffer import TensorBuffer, buffer_on, ring_of
from torchxb._tensor.fields import Fields
from torchxb._tensor.ids import as_ids, require_issued
from torchxb._tensor.ring import Ring
from torchxb._tensor.sum_tree import SumTree
from torchxb_kernels.interface import Array


class PrioritizedSampler:
    """Draws a buffer's items in proportion to their priorities to the power `alpha`.

    Go on adding to the buffer itself. An item starts at the highest priority given so far, which
    is 1 until a higher one is given.

    >>> import torch
    >>> from torchxb import PrioritizedSampler, TensorBuffer
    >>> buffer = TensorBuffer(100, seed=0)
    >>> buffer.extend({"reward": torch.tensor([0.0, 0.0, 5.0])})
    >>> sampler = PrioritizedSampler(buffer)
    >>> batch, ids, weights = sampler.sample(32)
    >>> sampler.update(ids, batch["reward"].abs())
    >>> sampler.sample(4)[1]
    tensor([2, 2, 2, 2])

    :param buffer: The buffer to draw from. Its device receives the batches, and its seed decides
        the draws
    :param alpha: 0 is uniform, and 1 is in plain proportion to the priorities
    :raises TypeError: If `buffer` is not a `TensorBuffer`
    :raises ValueError: If `alpha` is negative or not finite
    """

    __module__ = "torchxb"

    def __init__(self, buffer: TensorBuffer, alpha: float = 0.6) -> None:
        if not isinstance(buffer, TensorBuffer):
            raise TypeError(f"PrioritizedSampler takes a TensorBuffer, not {type(buffer).__name__}")
        self._buffer = buffer
        self._alpha = _exponent("alpha", alpha)
        # An item's mass is its priority to the power alpha. The tree has one for each row.
        backend = ring_of(buffer).table.store.options.backend
        self._tree = SumTree(buffer.capacity, host_kernels(backend))
        self._highest_mass = 1.0
        self._most_mass = sys.float_info.max / 2 / buffer.capacity  # so that no sum overflows
        self._origin = ring_of(buffer).origin  # The buffer's changes when it is cleared.
        self._seen = 0  # how many of the items since then have been given a priority

    @property
    def buffer(self) -> TensorBuffer:
        """The buffer that the items are drawn from."""
        return self._buffer

    @property
    def alpha(self) -> float:
        """The power to which the priorities are raised."""
        return self._alpha

    def __repr__(self) -> str:
        return f"PrioritizedSampler({self._buffer!r}, alpha={self._alpha})"

    def sample(
        self, n: int, beta: float = 0.4, fields: Fields = None
    ) -> tuple[Any, torch.Tensor, torch.Tensor]:
        """Draws items by priority, independently and with replacement.

        :param n: How many items to draw
        :param beta: How much the weights correct for the priorities: 0 not at all, and 1 fully
        :param fields: The only fields to decode and return, as for `TensorBuffer.sample`
        :return: `(batch, ids, weights)`. The ids are insertion numbers, on the CPU. The weights are
            float32, on the buffer's device: each item's probability to the power `-beta`, divided
            by the largest such value in the batch
        :raises ValueError: If the buffer is empty, every priority is 0, `beta` is negative, or
            there is no such field
        """
        n, beta = whole_number("n", n, 0), _exponent("beta", beta)
        ring, tree = ring_of(self._buffer), self._tree
        with ring.lock:
            ring.require_items()
            chosen = ring.table.select(fields)
            self._catch_up()
            if not tree.total:
                raise ValueError("every item's priority is 0, so none can be drawn")
            rows = tree.find(np.random.Generator(ring.random.generator()).random(n))
            masses = tree.leaves[rows]
            weights = ((masses.min(initial=math.inf) / masses) ** beta).astype(np.float32)
            batch, (on_device,) = ring.table.gather(rows, chosen, [weights])
            return batch, torch.from_numpy(ring.ids_of(rows)), on_device

    def update(self, ids: Any, priorities: Any) -> None:
        """Sets the priority of each id, or raises and changes nothing.

        Items that have since been overwritten are left out. Of an id that is given twice, the last
        priority counts.

        :param ids: Ids that `sample` returned
        :param priorities: A finite number, 0 or more, for each id
        :raises TypeError: If the ids are not whole numbers, or the priorities are not real
        :raises ValueError: If the lengths differ, an id was never issued, or a priority is invalid
        """
        ids, masses = as_ids(ids).reshape(-1), self._masses(priorities)
        if len(ids) != len(masses):
            raise ValueError(f"there are {len(ids)} ids and {len(masses)} priorities")
        if not len(ids):
            return
        ring = ring_of(self._buffer)
        with ring.lock:
            self._catch_up()
            live = ring.ids
            if require_issued(ids, live, ValueError) < live.start:
                is_live = ids >= live.start
                ids, masses = ids[is_live], masses[is_live]
            self._highest_mass = float(masses.max(initial=self._highest_mass))
            self._tree.set(ring.rows_of(ids), masses)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the buffer with its priorities. `TensorBuffer.load` also reads the file.

        :param path: The file's name, to which no suffix is added
        :raises OSError: If the file cannot be written. An older file there is then still whole
        """
        ring = ring_of(self._buffer)
        with ring.lock:
            ring.save(path, extras={"priorities": self._state()})

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        device: torch.device | str = "cpu",
        seed: int | None = None,
    ) -> Self:
        """Reads what `save` wrote. It runs no code from the file.

        :param path: The file's name
        :param device: Where batches are delivered
        :param seed: A new seed for sampling. With None, the saved generator goes on
        :return: The sampler. The items are in its `buffer`
        :raises FormatError: If the file is damaged, or holds no priorities
        :raises OSError: If the file cannot be read
        """
        ring, extras = Ring.load(path, device, seed)
        if "priorities" not in extras:
            raise FormatError(
                f"{os.fspath(path)} has a buffer and no priorities: "
                "use PrioritizedSampler(TensorBuffer.load(path))"
            )
        sampler, buffer = cls.__new__(cls), buffer_on(ring, TensorBuffer)
        sampler.__setstate__({"buffer": buffer, "priorities": extras["priorities"]})
        return sampler

    def __getstate__(self) -> dict[str, Any]:
        with ring_of(self._buffer).lock:
            return {"buffer": self._buffer, "priorities": self._state()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        buffer, saved = state["buffer"], state["priorities"]
        if not hasattr(buffer, "capacity"):
            # The buffer has this sampler as an attribute, so pickle restores the buffer last.
            # `__getattr__` finishes the job when the sampler is first used.
            self._waiting = state
            return
        try:
            PrioritizedSampler.__init__(self, buffer, saved["alpha"])
            masses, highest, seen = saved["masses"], float(saved["highest_mass"]), saved["seen"]
            if not (
                whole_number("seen", seen, 0) <= ring_of(buffer).inserted
                and masses.shape == (min(seen, buffer.capacity),)
                and 1 <= highest <= self._most_mass
                and np.all((masses >= 0) & (masses <= highest))
            ):
                raise ValueError("they do not fit the buffer")
            self._tree.set(np.arange(len(masses), dtype=np.int64), np.array(masses, np.float64))
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
            raise FormatError(f"the saved priorities are damaged: {error}") from error
        self._highest_mass, self._seen = highest, seen

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_waiting" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        self.__setstate__(vars(self).pop("_waiting"))
        return object.__getattribute__(self, name)

    def _state(self) -> dict[str, Any]:
        masses = self._tree.leaves[: len(self._catch_up())].copy()
        return {
            "alpha": self._alpha,
            "highest_mass": self._highest_mass,
            "seen": self._seen,
            "masses": masses,
        }

    def _catch_up(self) -> range:
        """Gives new items their priority, and returns the positions of the stored ones.

        Only `update` changes the highest priority, and it calls this first. The result is
        therefore the same as if every add did it, and adds cost no more.
        """
        ring = ring_of(self._buffer)
        live = ring.positions
        if self._origin != ring.origin:
            rows = np.arange(min(self._seen, self._buffer.capacity), dtype=np.int64)
            self._tree.set(rows, np.zeros(len(rows)))
            self._seen, self._origin = 0, ring.origin
        if self._seen < live.stop:
            new = np.arange(max(self._seen, live.start), live.stop, dtype=np.int64)
            rows = new % self._buffer.capacity
            self._tree.set(rows, np.full(len(rows), self._highest_mass))
            self._seen = live.stop
        return live

    def _masses(self, priorities: Any) -> Array:
        given = as_array(priorities)
        if given.dtype.kind not in "biuf":
            raise TypeError(f"priorities are real numbers, not {given.dtype}")
        values = given.astype(np.float64, copy=False).reshape(-1)
        highest = float(values.max(initial=0))
        if not 0 <= values.min(initial=0) <= highest < math.inf:
            wrong = values[~(np.isfinite(values) & (values >= 0))][0]
            raise ValueError(f"a priority is finite and at least 0, and {wrong} is not")
        if highest > 1 and self._alpha * math.log(highest) >= math.log(self._most_mass):
            raise ValueError(f"the priority {highest} to the power {self._alpha} is too large")
        return values**self._alpha


def _exponent(name: str, value: Any) -> float:
    if not isinstance(value, (float, Real)):
        raise TypeError(f"{name} is a number, not {value!r}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} is finite and at least 0, not {value}")
    return float(value)
