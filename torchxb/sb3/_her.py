"""Hindsight experience replay."""

from copy import deepcopy
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import her
from stable_baselines3.common.type_aliases import DictReplayBufferSamples
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from stable_baselines3.her.goal_selection_strategy import (
    KEY_TO_GOAL_STRATEGY,
    GoalSelectionStrategy,
)
from typing_extensions import Unpack

from torchxb._core.array import Column
from torchxb._core.options import OptionValues
from torchxb._core.values import conform
from torchxb._store.store import Store
from torchxb.sb3._base import Columns
from torchxb.sb3._files import SavedBuffer
from torchxb.sb3._replay import DictReplayBuffer
from torchxb_kernels.interface import Array, Assignment

_GOAL_KEYS = ("achieved_goal", "desired_goal")
_EPISODE_COLUMNS = ("ep_start", "ep_length")


class HerReplayBuffer(DictReplayBuffer, her.HerReplayBuffer):
    """SB3's `HerReplayBuffer` with compressed observations and goals.

    :param buffer_size: The capacity in transitions, over all environments
    :param observation_space: A Dict space with the keys `achieved_goal` and `desired_goal`
    :param action_space: The space of one action
    :param env: The environment, whose `compute_reward` scores new goals. Files and pickles leave
        it out, so call `set_env` after loading one
    :param device: Where samples go
    :param n_envs: The number of environments. Each `add` takes a step of them all
    :param optimize_memory_usage: Only changes the random draws, to match SB3's
    :param handle_timeout_termination: Whether samples treat a time limit as not done
    :param n_sampled_goal: The relabelled transitions in a batch for each real one
    :param goal_selection_strategy: Where new goals come from: `future`, `final` or `episode`
    :param copy_info_dict: Whether to keep each step's info for `compute_reward`. Then only a
        pickle can hold the buffer, and `save` raises ValueError
    :param options: Keyword options of `ReplayBuffer`, such as `codec` and `max_bytes`
    :raises ValueError: If the space lacks a goal, its two goals differ in shape, or the model
        that builds the buffer has `n_steps` above 1

    >>> from stable_baselines3 import DQN
    >>> from stable_baselines3.common.envs import BitFlippingEnv
    >>> from torchxb.sb3 import HerReplayBuffer
    >>> env = BitFlippingEnv(n_bits=4)
    >>> model = DQN("MultiInputPolicy", env, buffer_size=1000, replay_buffer_class=HerReplayBuffer)
    >>> model.learn(100).replay_buffer.sample(32).observations["desired_goal"].shape
    torch.Size([32, 4])
    """

    __module__ = "torchxb.sb3"
    _SMALL = (*DictReplayBuffer._ADDED, *_EPISODE_COLUMNS)
    _DERIVED = (*DictReplayBuffer._DERIVED, "env", "infos", "_current_ep_start")
    _KIND = "HerReplayBuffer"
    _ARGUMENTS = (*SavedBuffer._ARGUMENTS, "n_sampled_goal", "goal_selection_strategy")

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Dict,
        action_space: spaces.Space[Any],
        env: VecEnv | None,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_sampled_goal: int = 4,
        goal_selection_strategy: GoalSelectionStrategy | str = "future",
        copy_info_dict: bool = False,
        **options: Unpack[OptionValues],
    ) -> None:
        _check_goals(observation_space)
        if n_sampled_goal < 0:
            raise ValueError(f"n_sampled_goal cannot be negative, and is {n_sampled_goal}")
        if options.keys() & {"n_steps", "gamma"}:
            raise TypeError("HerReplayBuffer has no n-step returns: leave out n_steps and gamma")
        self.goal_selection_strategy = _strategy(goal_selection_strategy)
        sb3_arguments = device, n_envs, optimize_memory_usage, handle_timeout_termination
        super().__init__(buffer_size, observation_space, action_space, *sb3_arguments, **options)
        if self.n_steps > 1:
            raise ValueError(
                f"HerReplayBuffer has no n-step returns, and the model has n_steps={self.n_steps}: "
                "give the model n_steps=1"
            )
        self.env = env
        self.copy_info_dict = copy_info_dict
        self.n_sampled_goal = n_sampled_goal
        self.her_ratio = 1 - 1 / (n_sampled_goal + 1)

    def _attach(self, store: Store) -> None:
        super()._attach(store)
        self.env = None
        self._current_ep_start = np.zeros(self.n_envs, np.int64)
        # The slots share one empty dict, where SB3 spends memory on a dict for each.
        self.infos = np.full((self.buffer_size, self.n_envs), {})
        self._row = self._row._replace(
            names=[*self._row.names, "ep_start"],
            other_bytes=2 * 8 * self.infos.size,  # The budget counts `ep_length` and `infos` too.
        )

    def _allocate(self, action_dtype: Any) -> None:
        super()._allocate(action_dtype)
        for name in _EPISODE_COLUMNS:
            setattr(self, name, np.zeros((self.buffer_size, self.n_envs), np.int64))

    def _extra_state(self) -> dict[str, Any]:
        return {
            "current_ep_start": self._current_ep_start.tolist(),
            "infos": self.infos[: self.size() if self.copy_info_dict else 0].tolist(),
        }

    def _restore(self, state: dict[str, Any], store: Store, columns: Columns) -> None:
        super()._restore(state, store, columns)
        self.goal_selection_strategy = _strategy(self.goal_selection_strategy)
        self._current_ep_start = np.array(state["current_ep_start"], np.int64).reshape(self.n_envs)
        for row, infos in enumerate(state["infos"]):
            self.infos[row] = infos
        rows = self.ep_start, self.ep_length, self._current_ep_start
        if not all(0 <= array.min() <= array.max() < self.buffer_size for array in rows):
            raise ValueError("an episode lies outside the buffer")

    def _arguments(self) -> dict[str, Any]:
        strategy = self.goal_selection_strategy.name.lower()
        return super()._arguments() | {"goal_selection_strategy": strategy}

    def _extend_write(
        self,
        columns: list[Any],
        values: list[Any],
        cursor_updates: list[Assignment],
        done: Any,
        infos: Any,
        abandoned: Any,
    ) -> None:
        """Updates SB3's record of the episodes, in the same commit as the transition."""
        row, size, starts = self.pos, self.buffer_size, self._current_ep_start
        for env in abandoned:
            cursor_updates += self._episode_ended(env, starts[env], row)
            starts = np.where(self._streams == env, row, starts)
        columns.append(self.ep_start)
        values.append(starts)
        for env in self.ep_length[row].nonzero()[0]:
            # An episode that loses a step can no longer be sampled.
            end = self.ep_start[row, env] + self.ep_length[row, env]
            cursor_updates.append(self._set_length(np.arange(row, end) % size, env, 0))
        for env in conform("dones", done, (self.n_envs,), self.dones.dtype).nonzero()[0]:
            cursor_updates += self._episode_ended(env, starts[env], (row + 1) % size)
        if self.copy_info_dict:
            copies = np.empty(self.n_envs, object)
            copies[:] = deepcopy(infos)
            cursor_updates.append((self.infos, row, copies))

    def _episode_ended(self, env: Any, start: int, stop: int) -> list[Assignment]:
        """The assignments that record an episode in the rows from `start`, up to `stop`."""
        length = (stop - start) % self.buffer_size
        steps = (start + np.arange(length)) % self.buffer_size
        return [self._set_length(steps, env, length), (self._current_ep_start, env, stop)]

    def _set_length(self, rows: Array, env: Any, length: int) -> Assignment:
        self._before_changing([self.ep_length], rows)
        return self.ep_length, (rows, env), length

    def reset(self) -> None:
        """Empties the buffer, and forgets its episodes."""
        with self._store.lock:
            self._before_changing([self.ep_length], slice(None))
            self.ep_length[:] = self._current_ep_start[:] = 0
            super().reset()

    def truncate_last_trajectory(self) -> None:
        """Ends each unfinished episode as a time limit would, so that it can be sampled."""
        with self._store.lock:
            self._before_changing([self.ep_length, self.dones, self.timeouts], slice(None))
            super().truncate_last_trajectory()

    def sample(  # type: ignore[override]
        self, batch_size: int, env: VecNormalize | None = None
    ) -> DictReplayBufferSamples:
        """Draws real transitions and then relabelled ones, using `np.random` exactly as SB3 does.

        :param batch_size: The number of transitions
        :param env: The `VecNormalize` whose current statistics normalise the batch, if any
        :return: SB3's named tuple of tensors, on `device`
        :raises RuntimeError: If no episode has ended yet
        """
        with self._store.lock:
            if _overrides_sampling(type(self)):
                return her.HerReplayBuffer.sample(self, batch_size, env)
            virtual = int(self.her_ratio * batch_size)
            slots = self._draw_slots(batch_size)
            rows, envs = np.divmod(np.concatenate([slots[virtual:], slots[:virtual]]), self.n_envs)
            columns = self._observation_columns()
            columns += self.actions, self.rewards, self.dones, self.timeouts
            *observed, actions, rewards, dones, timeouts = self._store.take(columns, (rows, envs))
            real = batch_size - virtual
            relabelled = rows[real:], envs[real:]
            goals = self._replace_goals(observed, (rows[:real], envs[:real]), relabelled)
            rewards[real:] = self._rewards_for(goals, relabelled)
            dones *= 1 - timeouts
            batch: DictReplayBufferSamples = self._to_samples(
                observed, actions, dones, rewards, env
            )
        return batch

    def _draw_slots(self, count: int) -> Array:
        """Draws what `np.random.choice` would from the slots of whole episodes."""
        lengths = self.ep_length[: self.size()].ravel()
        gaps = np.flatnonzero(lengths == 0)
        if len(gaps) == len(lengths):
            raise RuntimeError(
                "Unable to sample before the end of the first episode. Set learning_starts above "
                "the length of the longest episode, times the number of environments."
            )
        ranks = np.random.randint(len(lengths) - len(gaps), size=count)
        slots: Array = ranks + np.searchsorted(gaps - np.arange(len(gaps)), ranks, side="right")
        return slots

    def _replace_goals(
        self, observed: list[Column], real: tuple[Array, Array], relabelled: tuple[Array, Array]
    ) -> Array:
        """Gives the relabelled transitions at the end of a batch new goals, and returns those."""
        goals = self._sample_goals(*relabelled)
        columns = [self.observations["desired_goal"], self.next_observations["desired_goal"]]
        at = list(self._spaces).index("desired_goal")
        for side, kept in enumerate(self._store.decode(self._store.take(columns, real))):
            shape = (len(kept) + len(goals), *kept.shape[1:])
            both = self._store.outputs.empty(shape, np.result_type(kept, goals))
            observed[at + side * len(self._spaces)] = np.concatenate([kept, goals], out=both)
        return goals

    def _rewards_for(self, goals: Array, index: tuple[Array, Array]) -> Array:
        if self.env is None:
            raise AssertionError(
                "You must initialize HerReplayBuffer with a VecEnv so it can compute rewards for "
                "virtual transitions: call set_env()"
            )
        store = self._store
        (achieved,) = store.decode(store.take([self.next_observations["achieved_goal"]], index))
        goals = np.require(goals, requirements="W")  # Compiled code may refuse a read-only array.
        infos: Any = deepcopy(self.infos[index]) if self.copy_info_dict else [{} for _ in index[0]]
        (rewards,) = self.env.env_method("compute_reward", achieved, goals, infos, indices=[0])
        if np.size(rewards) != len(goals):
            raise ValueError(
                f"compute_reward gave {np.size(rewards)} reward(s) for {len(goals)} goals: "
                "it must take a batch of goals and return a reward for each"
            )
        return np.ravel(rewards)


def _overrides_sampling(cls: type) -> bool:
    """Whether a subclass changes a step of SB3's `sample` that ours does not call."""
    steps = "_get_real_samples", "_get_virtual_samples"
    return any(getattr(cls, step) is not getattr(her.HerReplayBuffer, step) for step in steps)


def _check_goals(space: spaces.Space[Any]) -> None:
    advice = f"HER needs the keys {_GOAL_KEYS}. For an environment without goals, use ReplayBuffer"
    if not isinstance(space, spaces.Dict):
        raise AssertionError(f"DictReplayBuffer must be used with Dict obs space only. {advice}")
    if not all(key in space.spaces for key in _GOAL_KEYS):
        raise ValueError(f"the observation has the keys {tuple(space.spaces)}, and {advice}")
    achieved, desired = (space[key].shape for key in _GOAL_KEYS)
    if achieved != desired:
        raise ValueError(
            f"HER uses achieved goals as desired ones, so give them one shape, not {achieved} "
            f"and {desired}"
        )


def _strategy(strategy: object) -> GoalSelectionStrategy:
    if isinstance(strategy, GoalSelectionStrategy):
        return strategy
    if isinstance(strategy, str) and strategy.lower() in KEY_TO_GOAL_STRATEGY:
        return KEY_TO_GOAL_STRATEGY[strategy.lower()]
    kind = KeyError if isinstance(strategy, str) else AssertionError  # These are SB3's types.
    raise kind(
        f"Invalid goal selection strategy {strategy!r}: use one of {list(KEY_TO_GOAL_STRATEGY)}"
    )
