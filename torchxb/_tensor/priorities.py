"""Prioritised experience replay (Schaul et al., 2016), as a sampler beside a TensorBuffer."""

import os
from typing import Any, Self

import numpy as np
import torch

from torchxb._core.errors import FormatError
from torchxb._core.values import whole_number
from torchxb._io import archive
from torchxb._io.archive import refusing_damage
from torchxb._io.mapped import send_by_path
from torchxb._sampling.masses import Masses, exponent
from torchxb._table.fields import Fields
from torchxb._tensor.buffer import TensorBuffer, loaded_buffer, ring_of, saved_extras
from torchxb._tensor.ring import Ring


class PrioritizedSampler:
    """Draws a buffer's items in proportion to their priorities to the power `alpha`.

    Go on adding to the buffer itself. An item starts at the highest priority given so far, which
    is 1 until a higher one is given.

    >>> import torch
    >>> from torchxb import PrioritizedSampler, TensorBuffer
    >>> buffer = TensorBuffer(100, seed=0)
    >>> _ = buffer.extend({"reward": torch.tensor([0.0, 0.0, 5.0])})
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
        self._masses = Masses(buffer.capacity, alpha, ring_of(buffer).table.store.kernels)

    @property
    def buffer(self) -> TensorBuffer:
        """The buffer that the items are drawn from."""
        return self._buffer

    @property
    def alpha(self) -> float:
        """The power to which the priorities are raised."""
        return self._masses.alpha

    def __repr__(self) -> str:
        return f"PrioritizedSampler({self._buffer!r}, alpha={self.alpha})"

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
        n, beta = whole_number("n", n, 0), exponent("beta", beta)
        ring = ring_of(self._buffer)
        with ring.lock:
            ring.require_items()
            chosen = ring.table.select(fields)
            self._catch_up()
            fractions = np.random.Generator(ring.random.generator()).random(n)
            rows, weights = self._masses.draw(fractions, beta)
            batch, (on_device,) = ring.table.gather(rows, chosen, [weights])
            return batch, self._masses.ids_of(rows), on_device

    def update(self, ids: Any, priorities: Any) -> None:
        """Sets the priority of each id, or raises and changes nothing.

        Items that have since been overwritten are left out. Of an id that is given twice, the last
        priority counts.

        :param ids: Ids that `sample` returned
        :param priorities: A finite number, 0 or more, for each id
        :raises TypeError: If the ids are not whole numbers, or the priorities are not real
        :raises ValueError: If the lengths differ, an id was never issued, or a priority is invalid
        """
        with ring_of(self._buffer).lock:
            self._catch_up()
            self._masses.update(ids, priorities)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the buffer with its priorities. `TensorBuffer.load` also reads the file.

        :param path: The file's name, to which no suffix is added
        :raises OSError: If the file cannot be written. An older file there is then still whole
        :raises ValueError: If the buffer has an attribute that `TensorBuffer.save` refuses
        """
        ring = ring_of(self._buffer)
        with ring.lock:
            extras = saved_extras(self._buffer) | {"priorities": self._state()}
            state = ring.capture() | {"extras": extras}
        archive.write(path, state)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        device: torch.device | str = "cpu",
        seed: int | None = None,
        mmap: bool = False,
        verify: bool = True,
    ) -> Self:
        """Reads what `save` wrote. It runs no code from the file.

        :param path: The file's name
        :param device: Where batches are delivered
        :param seed: A new seed for sampling. With None, the saved generator goes on
        :param mmap: Whether to map the file instead, as `TensorBuffer.load` does
        :param verify: As for `TensorBuffer.load`
        :return: The sampler. The items are in its `buffer`
        :raises FormatError: If the file is damaged, or holds no priorities
        :raises OSError: If the file cannot be read
        """
        if mmap:
            send_by_path(TensorBuffer)
        ring, extras = Ring.load(path, device, seed, mmap, verify)
        if "priorities" not in extras:
            raise FormatError(
                f"{os.fspath(path)} has a buffer and no priorities: "
                "use PrioritizedSampler(TensorBuffer.load(path))"
            )
        sampler, buffer = cls.__new__(cls), loaded_buffer(TensorBuffer, ring, extras)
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
        with refusing_damage("the saved priorities are"):
            PrioritizedSampler.__init__(self, buffer, saved["alpha"])
            self._masses.restore(saved, ring_of(buffer).inserted, ring_of(buffer).origin)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_waiting" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        self.__setstate__(vars(self).pop("_waiting"))
        return object.__getattribute__(self, name)

    def _state(self) -> dict[str, Any]:
        self._catch_up()
        return self._masses.state()

    def _catch_up(self) -> None:
        """Follows what has been added to the buffer, or cleared from it, since the last call."""
        ring = ring_of(self._buffer)
        self._masses.follow(ring.origin, ring.inserted)
