"""A buffer's random generator, which gives each DataLoader worker draws of its own.

Note [Randomness in workers]
A worker starts with a copy of the buffer, generator included, and the original never advances. Left
alone, every worker and every epoch would repeat the same draws. So the first draw in a worker seeds
new generators from the copied state and the worker's seed, which torch picks anew for each epoch
from its own generator. Persistent workers keep their generators, and simply go on drawing.

A copy that is made in a worker, by `load`, `converted` or pickle, seeds its generators in the same
way, from the state that the workers have in common. A persistent worker has one seed for all its
epochs, so the number of earlier such copies goes into the seed too.
"""

from collections import Counter
from collections.abc import Hashable, Mapping
from copy import deepcopy
from typing import Any, Self

import numpy as np
from torch.utils.data import get_worker_info

# How often this process, if it is a worker, has copied each file or generator state.
_copies = Counter[Hashable]()


class RandomSource:
    """Outside workers this is one PCG64. A seed that is given in a worker is used as it is."""

    def __init__(self, seed: int | None) -> None:
        self._own = self._common = np.random.PCG64(seed)
        self._worker = get_worker_info()  # the worker that the generators were seeded in, if any
        self._earlier_copies = 0

    @classmethod
    def from_state(cls, state: Mapping[str, Any], path: str | None = None) -> Self:
        """Goes on from a saved state. In a worker, it counts as copied from the main process.

        `path` names the file that held the state, if one did.
        """
        source = cls(0)
        source._own.state = state  # type: ignore[assignment]
        if source._worker is not None:
            original = path or str(state["state"])
            source._earlier_copies = _copies[original]
            _copies[original] += 1
        source._worker = None
        return source

    @property
    def state(self) -> Mapping[str, Any]:
        """What a copy goes on from. In workers it is the same, however much each has sampled."""
        own = self.generator()
        return (own if self._worker is None else self._common).state

    def generator(self) -> np.random.PCG64:
        """The generator for draws that differ from worker to worker."""
        if get_worker_info() is not self._worker:
            self._enter_worker()
        return self._own

    def common_generator(self) -> np.random.PCG64:
        """The generator for draws that all workers of an epoch must agree on."""
        self.generator()
        return self._common

    def copy(self) -> Self:
        """A source that goes on from this one, without advancing it."""
        if self.generator() is not self._common:  # A worker has derived generators of its own.
            return self.from_state(self.state)
        return deepcopy(self, {id(self._worker): self._worker})

    def diverge(self) -> None:
        """Makes the draws outside workers independent of the state that this was copied from."""
        self._own = np.random.PCG64()

    def _enter_worker(self) -> None:
        worker = get_worker_info()
        if worker is not None:
            # Torch gives each worker the epoch's base seed plus the worker's id.
            copied, base_seed = self._common.state["state"], worker.seed - worker.id
            entropy = [copied["state"], copied["inc"], base_seed % 2**64, self._earlier_copies]
            self._common = np.random.PCG64(np.random.SeedSequence(entropy))
            self._own = np.random.PCG64(np.random.SeedSequence(entropy, spawn_key=[worker.id]))
        self._worker = worker
