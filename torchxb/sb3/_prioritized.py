"""Prioritised experience replay for SB3's off-policy algorithms."""

from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize
from typing_extensions import Unpack

from torchxb._core.errors import warn
from torchxb._core.options import OptionValues
from torchxb._core.values import whole_number
from torchxb._sampling.masses import Masses, exponent
from torchxb._store.store import Store
from torchxb._table.table import MOST_ITEMS
from torchxb.sb3._base import Columns
from torchxb.sb3._replay import ReplayBuffer
from torchxb_kernels.interface import Assignment, Refs

_SAMPLES_BEFORE_WARNING = 256


class PrioritizedSamples(NamedTuple):
    """The fields of SB3's `ReplayBufferSamples`, and two more."""

    observations: Any  # A tensor, or a dict of them for a Dict space.
    actions: torch.Tensor
    next_observations: Any
    dones: torch.Tensor
    rewards: torch.Tensor
    discounts: torch.Tensor | None
    weights: torch.Tensor
    ids: torch.Tensor


class PrioritizedReplayBuffer(ReplayBuffer):
    """A `ReplayBuffer` that draws transitions in proportion to their priorities to a power.

    A transition starts at the highest priority given so far, which is 1 until a higher one is
    given. SB3's algorithms neither weight their loss nor call `update_priorities`: a subclass must.

    :param buffer_size: The capacity in transitions, over all environments
    :param observation_space: The space of one observation, which may be a Dict
    :param action_space: The space of one action
    :param device: Where samples go
    :param n_envs: The number of environments. Each `add` takes a step of them all
    :param optimize_memory_usage: Changes no draw. As in `ReplayBuffer`, `converted` then leaves
        out a full buffer's oldest row, which SB3 half overwrites
    :param handle_timeout_termination: Whether samples treat a time limit as not done
    :param alpha: The power: 0 is uniform, even over priorities of 0, and 1 is in plain proportion
    :param beta: How much the weights correct for the priorities: 0 not at all, and 1 fully
    :param n_steps: Samples hold returns over up to this many steps, and their `discounts`. By
        default, that of the model that builds the buffer, or else 1
    :param gamma: The discount factor, which n-step returns need. By default, that model's
    :param options: Keyword options of `ReplayBuffer`, such as `codec` and `max_bytes`
    :raises ValueError: If `alpha` or `beta` is negative, or a size or an option is impossible

    >>> from stable_baselines3 import DQN
    >>> from torchxb.sb3 import PrioritizedReplayBuffer
    >>> model = DQN("MlpPolicy", "CartPole-v1", replay_buffer_class=PrioritizedReplayBuffer)
    >>> buffer = model.learn(100).replay_buffer
    >>> batch = buffer.sample(32)
    >>> buffer.update_priorities(batch.ids, batch.rewards.abs())
    >>> batch.weights.shape
    torch.Size([32, 1])
    """

    __module__ = "torchxb.sb3"
    _KIND = "PrioritizedReplayBuffer"
    _ARGUMENTS = (*ReplayBuffer._ARGUMENTS, "alpha", "beta")
    _DERIVED = (*ReplayBuffer._DERIVED, "_masses", "_laps", "_first_id", "_samples_left")

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        alpha: float = 0.6,
        beta: float = 0.4,
        n_steps: int | None = None,
        gamma: float | None = None,
        **options: Unpack[OptionValues],
    ) -> None:
        # Both are kept under their public names, which are what a pickle holds.
        vars(self).update(alpha=exponent("alpha", alpha), beta=exponent("beta", beta))
        sb3_arguments = device, n_envs, optimize_memory_usage, handle_timeout_termination
        keywords: dict[str, Any] = {"n_steps": n_steps, "gamma": gamma, **options}
        super().__init__(buffer_size, observation_space, action_space, *sb3_arguments, **keywords)

    def _attach(self, store: Store) -> None:
        super()._attach(store)
        self._masses = Masses(self.buffer_size * self.n_envs, self.alpha, store.kernels)
        self._laps = 0  # How often `pos` has wrapped since the buffer was last empty.
        self._first_id = 0  # The id of the first transition since then.
        self._samples_left = _SAMPLES_BEFORE_WARNING  # It is 0 after the warning, or an update.

    @property
    def alpha(self) -> float:
        """The power to which the priorities are raised."""
        return float(vars(self)["alpha"])

    @property
    def beta(self) -> float:
        """How much the weights correct for the priorities. Assign it to follow a schedule."""
        return float(vars(self)["beta"])

    @beta.setter
    def beta(self, beta: float) -> None:
        vars(self)["beta"] = exponent("beta", beta)

    def sample(  # type: ignore[override]
        self, batch_size: int, env: VecNormalize | None = None
    ) -> PrioritizedSamples:
        """Draws transitions by priority, independently and with replacement, using `np.random`.

        :param batch_size: The number of transitions
        :param env: The `VecNormalize` whose current statistics normalise the batch, if any
        :return: SB3's named tuple, with `weights` and `ids`. The weights are shaped like the
            rewards: each transition's probability to the power `-beta`, divided by the largest such
            value in the batch. The ids count insertions, and are on the CPU
        :raises ValueError: If the buffer is empty, or every priority is 0
        """
        batch_size = whole_number("batch_size", batch_size, 0)
        with self._store.lock:
            if not self._catch_up():
                raise ValueError("cannot sample from an empty buffer: add() to it first")
            self._warn_if_never_updated()
            slots, weights = self._masses.draw(np.random.random(batch_size), self.beta)
            batch = self._samples_at(*np.divmod(slots, self.n_envs), env)
            (on_device,) = self._tensors([weights[:, None]])
            return PrioritizedSamples._make((*batch, on_device, self._masses.ids_of(slots)))

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """Sets the priority of each id, or raises and changes nothing.

        Transitions that have since been overwritten are left out. Of an id that is given twice, the
        last priority counts.

        :param ids: Ids that `sample` returned
        :param priorities: A finite number, 0 or more, for each id. At 0 it is never drawn again,
            unless `alpha` is 0
        :raises TypeError: If the ids are not whole numbers, or the priorities are not real
        :raises ValueError: If the lengths differ, an id was never issued, or a priority is invalid
        """
        with self._store.lock:
            self._catch_up()
            self._masses.update(ids, priorities)
            self._samples_left = 0

    def reset(self) -> None:
        """Empties the buffer. Ids do not start again."""
        with self._store.lock:
            inserted = self._catch_up().stop
            super().reset()
            self._first_id, self._laps = inserted, 0

    def _extend_write(
        self, columns: Any, values: Any, cursor_updates: list[Assignment], *_: Any
    ) -> None:
        if self.pos + 1 == self.buffer_size:
            cursor_updates.append((self, "_laps", self._laps + 1))

    def _inserted(self) -> int:
        """The transitions since the buffer was last empty. Users may assign `pos` and `full`."""
        laps = max(self._laps, 1) if self.full else 0
        return int(laps * self.buffer_size + self.pos) * self.n_envs

    def _catch_up(self) -> range:
        """Gives new transitions their priority, and returns the ids of the stored ones."""
        if self._first_id + self._inserted() < self._masses.stored.stop:
            # The cursor was moved back by hand, which counts as emptying the buffer.
            self._first_id, self._laps = self._masses.stored.stop, 0
        self._laps = max(self._laps, int(self.full))
        self._masses.follow(self._first_id, self._inserted())
        return self._masses.stored

    def _warn_if_never_updated(self) -> None:
        if self._samples_left:
            self._samples_left -= 1
            if not self._samples_left:
                warn(
                    f"This {type(self).__name__} has been sampled {_SAMPLES_BEFORE_WARNING} times "
                    "and update_priorities() has not been called, so its priorities do not follow "
                    "the loss. SB3's algorithms never call it: see examples/sb3_prioritized_dqn.py."
                )

    def _finish_copy(self, source: Any, slots: Refs) -> None:
        super()._finish_copy(source, slots)
        self._catch_up()
        if isinstance(source, PrioritizedReplayBuffer):
            source._catch_up()
            old, power = source._masses, self.alpha / source.alpha if source.alpha else 1
            masses = old.tree.leaves[slots] ** power
            self._masses.highest = old.highest**power
            self._masses.set(np.arange(len(masses), dtype=np.int64), masses)
        elif source.optimize_memory_usage and source.full:
            # SB3 has overwritten the oldest row's observations, so that row must not be drawn.
            oldest = source.pos * self.n_envs + np.arange(self.n_envs, dtype=np.int64)
            self._masses.set(oldest, np.zeros(self.n_envs))

    def _extra_state(self) -> dict[str, Any]:
        self._catch_up()
        return {"priorities": self._masses.state(), "laps": self._laps, "first_id": self._first_id}

    def _restore(self, state: dict[str, Any], store: Store, columns: Columns) -> None:
        super()._restore(state, store, columns)
        self._laps = whole_number("laps", state["laps"], 0, MOST_ITEMS)
        self._first_id = whole_number("first_id", state["first_id"], 0, MOST_ITEMS)
        inserted = whole_number("the count of transitions", self._inserted(), 0, MOST_ITEMS - 1)
        self._masses.restore(state["priorities"], inserted, self._first_id)
