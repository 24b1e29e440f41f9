"""A buffer's random generator, which gives each process draws of its own.

Note [Randomness in other processes]
A fork, a DDP rank or a DataLoader worker starts with a copy of the buffer, generator included. Left
alone, they would all draw the same batches. So a source has two generators. The common one is the
same in all of them, and orders `minibatches`. The process's own makes every other draw, and is
seeded at the first draw from the copied state and from what tells this process from the others:

- For a fork, how many forks its parent had made since the buffer was seeded.
- For a process that loaded or unpickled the buffer, its rank and its place among its parent's
  children. The state says where it was saved, so a rank that loads its own checkpoint goes on.
- For a worker, also its id and the seed that torch picks anew for each epoch, which renews the
  common generator too. A persistent worker has one seed for all its epochs, so a copy that is made
  in a worker also counts the earlier copies of the same original.

None of these is random, so a seeded run repeats.
"""

import multiprocessing
import os
from collections import Counter
from collections.abc import Hashable, Mapping
from copy import deepcopy
from typing import Any

import numpy as np
from torch import distributed
from torch.utils.data import get_worker_info
from typing_extensions import Self

# How often this process, if it is a worker, has copied each file or generator state.
_copies = Counter[Hashable]()
# How many forks each of this process's forking ancestors had made by its birth, and then its own.
_forks = [0]


class RandomSource:
    """In the process that gave the seed, this is one PCG64."""

    def __init__(self, seed: int | None) -> None:
        self._own = self._common = np.random.PCG64(seed)
        # The forks and the worker of the process that the generators are seeded for.
        self._forks, self._worker = _forks.copy(), get_worker_info()
        # The `_place` that the generators belong to, unless the seed was given in this process.
        self._copied_from: list[int] | None = None
        self._is_new_copy = self._awaits_rank = self._diverges = False
        self._earlier_copies = 0

    @classmethod
    def from_state(cls, state: Mapping[str, Any], path: str | None = None) -> Self:
        """Goes on from a saved state. `path` names the file that held it, if one did."""
        source = cls(0)
        source._own = source._common = _generator_at(state)
        if "own" in state:
            source._own = _generator_at(state["own"])
        if source._worker is not None:
            original = path or str(state["state"])
            source._earlier_copies = _copies[original]
            _copies[original] += 1
        source._copied_from = list(state.get("place", []))
        source._worker, source._is_new_copy = None, True
        return source

    @property
    def state(self) -> Mapping[str, Any]:
        """What a copy goes on from. In workers it is the same, however much each has sampled."""
        own = self.generator()
        if self._worker is not None:
            return self._common.state
        state = {**self._common.state, "place": _place()}
        return state if own is self._common else state | {"own": own.state}

    def generator(self) -> np.random.PCG64:
        """The generator for draws that differ from process to process."""
        if (
            len(_forks) != len(self._forks)
            or get_worker_info() is not self._worker
            or self._is_new_copy
            or (self._awaits_rank and distributed.is_initialized())
        ):
            self._seed_for_this_process()
        return self._own

    def common_generator(self) -> np.random.PCG64:
        """The generator for draws that all ranks, forks and workers of an epoch must agree on."""
        self.generator()
        return self._common

    def copy(self) -> Self:
        """A source that goes on from this one, without advancing it."""
        if self.generator() is not self._common:
            return self.from_state(self.state)
        return deepcopy(self, {id(self._worker): self._worker})

    def diverge(self) -> None:
        """Makes a new copy's draws independent of its state, unless it is first used in a worker.

        A spawned worker gets its copy before it knows that it is one, so the first draw decides.
        """
        self._diverges = True

    def _seed_for_this_process(self) -> None:
        """See Note [Randomness in other processes]."""
        worker, place, depth = get_worker_info(), _place(), len(self._forks)
        forks_since = _forks[depth - 1 : -2 if worker else -1]
        if forks_since:
            forks_since[0] -= self._forks[-1]
            self._own = _derived(self._own, _rank() + forks_since)
        elif place and self._copied_from not in (None, place):
            self._own = _derived(self._own, place)
        elif self._copied_from is not None and _rank():
            # The rank that saved the state goes on from it, without moving the common generator.
            self._own = deepcopy(self._own)
        if forks_since or self._copied_from is not None:
            self._copied_from = place
            self._awaits_rank = distributed.is_available() and not distributed.is_initialized()
        if worker is not None and worker is not self._worker:
            # Torch gives each worker the epoch's base seed plus the worker's id.
            epoch = [(worker.seed - worker.id) % 2**64, self._earlier_copies]
            self._own = _derived(self._own, [worker.id], epoch)
            self._common = _derived(self._common, [], epoch)
        elif self._diverges:
            self._own, self._diverges = np.random.PCG64(), False
        self._forks, self._worker, self._is_new_copy = _forks.copy(), worker, False


def _generator_at(state: Mapping[str, Any]) -> np.random.PCG64:
    generator = np.random.PCG64(0)
    generator.state = state  # type: ignore[assignment]
    return generator


def _derived(parent: np.random.PCG64, key: list[int], more: Any = ()) -> np.random.PCG64:
    """A generator that is independent of its parent, and of those with another `key` or `more`."""
    state = parent.state["state"]
    entropy = [state["state"], state["inc"], *more]
    return np.random.PCG64(np.random.SeedSequence(entropy, spawn_key=key))


def _rank() -> list[int]:
    """This process's rank, if it is one of several. Before they have met, torchrun names it."""
    if distributed.is_available() and distributed.is_initialized():
        return [distributed.get_rank()] if distributed.get_world_size() > 1 else []
    rank, ranks = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "1")
    return [int(rank)] if rank.isdecimal() and ranks != "1" else []


def _place() -> list[int]:
    """What tells this process, or in a worker its parent, from the others. Empty if it is alone."""
    # Multiprocessing numbers a process's children in order, whether they are forked or spawned.
    children, forks = multiprocessing.current_process()._identity, _forks[:-1]
    end = -1 if get_worker_info() else None
    return [*_rank(), *children[:end], *forks[:end]]


def _count_fork() -> None:
    _forks[-1] += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork, after_in_child=lambda: _forks.append(0))
