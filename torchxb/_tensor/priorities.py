"""Prioritised experience replay (Schaul et al., 2016), as a sampler beside a TensorBuffer."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from typing_extensions import Self

from torchxb._core.errors import FormatError
from torchxb._core.values import whole_number
from torchxb._io import archive
from torchxb._io.archive import refusing_damage
from torchxb._io.mapped import send_by_path
from torchxb._sampling.episodes import Episodes
from torchxb._sampling.masses import Masses, exponent
from torchxb._sampling.sequences import no_window_fits
from torchxb._sampling.window_masses import WindowMasses
from torchxb._sharing.links import Link, on_owner, reads
from torchxb._table.fields import Fields
from torchxb._tensor.buffer import TensorBuffer, as_state_dict, loaded_buffer, ring_of
from torchxb._tensor.ring import Ring

_WINDOW_LENGTHS_KEPT = 8  # Each takes about 10 bytes an item.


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
        self._start_afresh(alpha)
        self._key = self._link.register(self, partial(PrioritizedSampler, alpha=alpha))

    @property
    def _link(self) -> Link:
        return self._buffer._link

    def _start_afresh(self, alpha: float) -> None:
        ring = self._ring = ring_of(self._buffer)
        self._masses = Masses(ring.table.capacity, alpha, ring.table.store.kernels)
        self._windows: dict[Any, WindowMasses] = {}  # by the rule for episodes, and the length

    @property
    def buffer(self) -> TensorBuffer:
        """The buffer that the items are drawn from."""
        return self._buffer

    @property
    @on_owner
    def alpha(self) -> float:
        """The power to which the priorities are raised."""
        return self._masses.alpha

    def __repr__(self) -> str:
        return f"PrioritizedSampler({self._buffer!r}, alpha={self.alpha})"

    @reads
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

    @reads
    def sample_sequences(
        self,
        n: int,
        length: int,
        beta: float = 0.4,
        boundary: Fields = "auto",
        fields: Fields = None,
    ) -> tuple[Any, torch.Tensor, torch.Tensor]:
        """Draws whole windows of consecutive items, each by the priority of its first item.

        :param n: How many windows to draw
        :param length: How many items each window has
        :param beta: As for `sample`
        :param boundary: What ends an episode, as for `TensorBuffer.sample_sequences`
        :param fields: As for `sample`
        :return: `(batch, ids, weights)`, with a batch shaped `(n, length, ...)`. The ids and the
            weights are those of each window's first item, as `sample` gives them
        :raises ValueError: If no window fits, the priority of each is 0, `beta` is negative, there
            is no such field, or `boundary` does not show where episodes end
        """
        n, length = whole_number("n", n, 0), whole_number("length", length, 1)
        ring, beta = ring_of(self._buffer), exponent("beta", beta)
        with ring.lock:
            ring.require_items()
            chosen, episodes = ring.table.select(fields), ring.episodes(boundary)
            self._catch_up()
            windows = self._window_masses(episodes, length)
            fractions = np.random.Generator(ring.random.generator()).random(n)
            starts, weights = self._masses.draw(fractions, beta, windows.tree)
            rows = episodes.order.shift(starts[:, None], np.arange(length, dtype=np.int64))
            batch, (on_device,) = ring.table.gather(rows, chosen, [weights])
            return batch, self._masses.ids_of(starts), on_device

    def _window_masses(self, episodes: Episodes, length: int) -> WindowMasses:
        if length > len(episodes.order.stored):
            raise no_window_fits(episodes, length)
        steps, windows = episodes.steps(), self._windows.pop((episodes.rule, length), None)
        if windows is None or windows.steps is not steps:
            windows = WindowMasses(self._masses, steps, length, self._ring.table.store.kernels)
        if len(self._windows) >= _WINDOW_LENGTHS_KEPT:
            del self._windows[next(iter(self._windows))]  # This one was used longest ago.
        self._windows[episodes.rule, length] = windows
        windows.take_in(episodes.order)
        if not windows.tree.total and not windows.has_windows(episodes.order):
            raise no_window_fits(episodes, length)
        return windows

    @on_owner
    def update(self, ids: Any, priorities: Any) -> None:
        """Sets the priority of each id, or raises and changes nothing.

        Items that have since been overwritten are left out. Of an id that is given twice, the last
        priority counts.

        :param ids: Ids that `sample` or `sample_sequences` returned
        :param priorities: A finite number, 0 or more, for each id
        :raises TypeError: If the ids are not whole numbers, or the priorities are not real
        :raises ValueError: If the lengths differ, an id was never issued, or a priority is invalid
        """
        with ring_of(self._buffer).lock:
            self._catch_up()
            rows = self._masses.update(ids, priorities)
            for windows in self._windows.values():
                windows.copy_masses(rows)

    @on_owner
    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the buffer with its priorities. `TensorBuffer.load` also reads the file.

        :param path: The file's name, to which no suffix is added
        :raises OSError: If the file cannot be written. An older file there is then still whole
        :raises ValueError: If the buffer has an attribute that `TensorBuffer.save` refuses
        """
        archive.write(path, self._capture())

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
        return cls._loaded(*Ring.load(path, device, seed, mmap, verify), os.fspath(path))

    @classmethod
    def _loaded(cls, ring: Ring, extras: dict[str, Any], source: str) -> Self:
        if "priorities" not in extras:
            raise FormatError(
                f"{source} has a buffer and no priorities: give it to TensorBuffer.load or "
                "TensorBuffer.load_state_dict, and make a new PrioritizedSampler"
            )
        sampler, buffer = cls.__new__(cls), loaded_buffer(TensorBuffer, ring, extras)
        sampler.__setstate__({"buffer": buffer, "priorities": extras["priorities"]})
        return sampler

    @on_owner
    def state_dict(self) -> dict[str, torch.Tensor]:
        """Copies the buffer with its priorities, as `TensorBuffer.state_dict` does.

        :return: A dict that `torch.load` reads with its defaults
        """
        return as_state_dict(self._capture())

    @on_owner
    def load_state_dict(self, state: Mapping[str, torch.Tensor]) -> None:
        """Restores the buffer, as `TensorBuffer.load_state_dict` does, and the priorities.

        :param state: What `state_dict` returned
        :raises FormatError: If it is anything else, or damaged. Nothing has then changed
        """
        ring, extras = self._buffer._from_state_dict(state)
        loaded = PrioritizedSampler._loaded(ring, extras, "the state")
        self._buffer._restore(ring, extras)
        self._ring, self._masses, self._windows = ring, loaded._masses, {}

    def _capture(self) -> dict[str, Any]:
        with ring_of(self._buffer).lock:
            return self._buffer._capture(priorities=self._state())

    def __getstate__(self) -> dict[str, Any]:
        if self._link.is_shared and self._link.for_pickle():  # The priorities stay with the owner.
            return {"_buffer": self._buffer, "_key": self._key}
        return {"buffer": self._buffer, "priorities": self._state()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_key" in state:
            vars(self).update(state)
            return
        buffer, saved = state["buffer"], state["priorities"]
        if not hasattr(buffer, "ids"):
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

    @on_owner
    def _state(self) -> dict[str, Any]:
        with ring_of(self._buffer).lock:
            self._catch_up()
            return self._masses.state()

    def _catch_up(self) -> None:
        """Follows what has been added to the buffer, or cleared from it, since the last call."""
        ring = ring_of(self._buffer)
        if ring is not self._ring:  # The buffer's own `load_state_dict` has replaced the items.
            # A checkpoint may restore the sampler and then the buffer, both as of one moment.
            had = self._masses.first_id, self._masses.seen, len(self._masses.tree.leaves)
            if had != (ring.origin, ring.inserted, ring.table.capacity):
                self._start_afresh(self.alpha)
            self._ring = ring
        if len(self._masses.tree.leaves) < ring.table.capacity:
            self._masses, self._windows = self._masses.lengthened(ring.table.capacity), {}
        self._masses.follow(ring.origin, ring.inserted)
