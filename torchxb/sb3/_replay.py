"""Buffers for off-policy algorithms."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from torchxb._core.array import Column
from torchxb._core.backends import Backend
from torchxb._core.options import Directory, Options, Storage
from torchxb._core.values import conform, reshaped, whole_number
from torchxb._delivery.download import on_host
from torchxb._store.store import Store
from torchxb.sb3._base import Columns, positive
from torchxb.sb3._convert import ConvertibleBuffer
from torchxb.sb3._n_step import n_step_returns, n_step_settings
from torchxb_kernels.interface import Array, Assignment
from torchxb_kernels.selection import Masked

# With this, `Store.draw` gives the same numbers as `np.random.randint`, with less overhead.
_global_bits = np.random.get_bit_generator  # type: ignore[attr-defined]


class ReplayBuffer(ConvertibleBuffer, buffers.ReplayBuffer):
    """SB3's `ReplayBuffer` with compressed observations. It also takes Dict spaces.

    :param buffer_size: The capacity in transitions, over all environments
    :param observation_space: The space of one observation
    :param action_space: The space of one action
    :param device: Where samples go
    :param n_envs: The number of environments. Each `add` takes a step of them all
    :param optimize_memory_usage: Only changes the random draws, to match SB3's
    :param handle_timeout_termination: Whether samples treat a time limit as not done
    :param n_steps: Samples hold returns over up to this many steps, and their `discounts`. By
        default, that of the model that builds the buffer, or else 1
    :param gamma: The discount factor, which n-step returns need. By default, that model's
    :param codec: `auto`, `none`, `rle`, `pixel`, `lz4`, `zstd` or `gzip`, with any level after a
        slash; or a dict of these by Dict key
    :param backend: Who decodes: `auto`, `native`, `numpy`, `torch`, `triton`, `nvcomp` or `metal`
    :param storage: `host`, or `device` to keep the compressed pages in device memory too
    :param pin_memory: False keeps the pages pageable on CUDA
    :param max_bytes: A budget: an `add` that would pass it raises MemoryError
    :param directory: A folder whose disk holds the compressed pages, in place of memory
    :raises ValueError: If a size or an option is impossible
    :raises OSError: If no file can be made in `directory`
    :raises BackendUnavailableError: If `backend` cannot run here

    >>> from stable_baselines3 import DQN
    >>> from torchxb.sb3 import ReplayBuffer
    >>> model = DQN("MlpPolicy", "CartPole-v1", replay_buffer_class=ReplayBuffer).learn(100)
    >>> model.replay_buffer.sample(32).observations.shape
    torch.Size([32, 4])
    """

    __module__ = "torchxb.sb3"
    _OBSERVATIONS = ("observations", "next_observations")
    _ADDED = ("actions", "rewards", "dones", "timeouts")
    _SMALL: ClassVar[tuple[str, ...]] = _ADDED
    _ARGUMENTS = (*ConvertibleBuffer._ARGUMENTS, "n_steps", "gamma")

    # HER and prioritised replay define this method, to add their changes to the commit of `add`.
    _extend_write: Any = None

    next_observations: Any
    gamma: Any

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
        n_steps: int | None = None,
        gamma: float | None = None,
        codec: str | Mapping[str, str] = "auto",
        backend: Backend = "auto",
        storage: Storage = "host",
        pin_memory: bool | None = None,
        max_bytes: float | None = None,
        directory: Directory = None,
    ) -> None:
        self.n_steps, self.gamma = n_step_settings(n_steps, gamma, (1, None))
        rows = max(whole_number("buffer_size", buffer_size, 0) // positive("n_envs", n_envs), 1)
        options = Options(codec, backend, storage, pin_memory, max_bytes, directory)
        self._set_up(rows, observation_space, action_space, device, n_envs, options)
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        self._allocate(self._maybe_cast_dtype(action_space.dtype))

    def _restore(self, state: dict[str, Any], store: Store, columns: Columns) -> None:
        super()._restore(state, store, columns)
        self._may_have_restarted = True

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: Any,
        reward: Any,
        done: Any,
        infos: list[dict[str, Any]],
    ) -> None:
        """Stores one transition for each environment. If it raises, nothing has changed.

        :param obs: The observations, with the environments on the first axis
        :param next_obs: The observations that followed. At an episode's end, its last one
        :param action: The actions taken
        :param reward: The rewards
        :param done: Whether each episode ended
        :param infos: Each environment's info, whose `TimeLimit.truncated` marks a time limit
        :raises ValueError: If a value has the wrong shape
        :raises MemoryError: If the step would pass `max_bytes`
        :raises OSError: If the disk of `directory` is full
        """
        timeouts = []
        if self.handle_timeout_termination:
            for info in infos:  # For a few environments, this is quicker than a comprehension.
                timeouts.append(info.get("TimeLimit.truncated", False))
        else:
            timeouts = [False] * self.n_envs  # This clears any that marked a cut in the row.
        values = [obs, next_obs, action, reward, done, timeouts]
        columns = [
            self.observations, self.next_observations,
            self.actions, self.rewards, self.dones, self.timeouts,
        ]  # fmt: skip
        if self._is_dict:
            columns[:2] = self._observation_columns()
            values[:2] = self._dict_values(obs) + self._dict_values(next_obs)
        if type(obs) is not np.ndarray:
            values = on_host(values)
        store = self._store
        with store.lock:
            pos = self.pos
            cursor_updates: list[Assignment] = [(self, "pos", pos + 1)]
            if pos + 1 == self.buffer_size:
                cursor_updates = [(self, "pos", 0), (self, "full", True)]
            try:
                abandoned: Any = ()
                if self._may_have_restarted:
                    abandoned = self._end_abandoned_episodes(values, cursor_updates)
                if self._extend_write is not None:
                    self._extend_write(columns, values, cursor_updates, done, infos, abandoned)
                store.write(
                    self._row, columns, values, pos, self._streams, self.full, cursor_updates
                )
            except ValueError as error:
                if len(infos) == self.n_envs:
                    raise
                raise ValueError(
                    f"{error}. This buffer has n_envs={self.n_envs}, and the step has {len(infos)} "
                    f"infos. buffer.converted(n_envs={len(infos)}) makes one to match."
                ) from None

    def _end_abandoned_episodes(self, values: list[Any], updates: list[Assignment]) -> Any:
        """Marks a time limit in each open episode that the step in `values` does not continue.

        Otherwise n-step returns and HER's goals would run on into the new episode, as SB3's do.
        Appends the changes to the `updates` of the step's commit, and returns those environments.
        """
        updates.append((self, "_may_have_restarted", False))
        if not (self._looks_ahead() and self.size() and self.buffer_size > 1):
            return ()
        last, differs = (self.pos - 1) % self.buffer_size, np.zeros(self.n_envs, np.bool_)
        for c, column in enumerate(self._unnest(self.next_observations)):
            name, expected, given = self._row.names[c], column[last], values[c]
            if self._row.any_shape >> c & 1:
                given = reshaped(name, given, expected.shape)
            given = conform(name, given, expected.shape, expected.dtype)
            differs |= [a.tobytes() != b.tobytes() for a, b in zip(given, expected, strict=True)]
        envs = np.flatnonzero(differs & (self.dones[last] == 0))
        self._before_changing([self.dones, self.timeouts], last)
        updates += (self.dones, (last, envs), 1), (self.timeouts, (last, envs), 1)
        return envs

    def reset(self) -> None:
        """Empties the buffer. Under `max_bytes` it also clears the rows, to free their memory."""
        with self._store.lock:
            super().reset()
            if self._store.options.max_bytes is not None:  # Otherwise the rows stay, as in SB3.
                self._allocate(self.actions.dtype)

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> ReplayBufferSamples:
        """Draws transitions with replacement, using `np.random` exactly as SB3 does.

        :param batch_size: The number of transitions
        :param env: The `VecNormalize` whose current statistics normalise the batch, if any
        :return: SB3's named tuple of tensors, on `device`
        :raises ValueError: If the buffer is empty
        """
        with self._store.lock:
            batch: ReplayBufferSamples = self._get_samples(self._draw_rows(batch_size), env=env)
        return batch

    def _draw_rows(self, batch_size: int) -> Array:
        size = self.size()
        if not (self.optimize_memory_usage and self.full):
            if size == 0 and batch_size:
                raise ValueError(
                    "cannot sample from an empty buffer (high <= 0): add() to it first"
                )
            return self._store.draw(_global_bits(), size, batch_size)
        if size == 1 and batch_size:
            raise ValueError(
                "optimize_memory_usage never draws the oldest row, and this buffer has only one "
                "(low >= high): make it larger"
            )
        rows: Array = np.random.randint(1, size, batch_size) + self.pos
        return rows % size

    def _get_samples(self, batch_inds: Any, env: VecNormalize | None = None) -> Any:
        envs = self._store.draw(_global_bits(), self.n_envs, len(batch_inds))
        return self._samples_at(batch_inds, envs, env)

    def _samples_at(self, rows: Array, envs: Array, env: VecNormalize | None) -> Any:
        if self.n_steps != 1:
            return self._n_step_samples(rows, envs, env)
        with self._store.lock:
            # This reads as `dones * (1 - timeouts)`: a time limit is not the end of the task.
            dones = Masked(self.dones[..., None], self.timeouts[..., None])
            rewards = self.rewards[..., None]
            columns = [self.observations, self.next_observations, self.actions, dones, rewards]
            if self._is_dict:
                columns[:2] = self._observation_columns()
            if env is None and rewards.ndim == 3:
                return self._named(self._tensors(columns, [rows, envs]))
            *observed, actions, ends, rewards = self._store.take(columns, (rows, envs))
            return self._to_samples(observed, actions, ends, rewards, env)

    def _n_step_samples(self, rows: Array, envs: Array, env: VecNormalize | None) -> Any:
        n_steps, size, take = self.n_steps, self.buffer_size, self._store.take
        with self._store.lock:
            *observed, actions = take(
                [*self._unnest(self.observations), self.actions], (rows, envs)
            )
            windows = (np.add.outer(rows, np.arange(n_steps)) % size).ravel()
            rewards, dones, timeouts = take(
                [self.rewards, self.dones, self.timeouts], (windows, envs.repeat(n_steps))
            )
            # A window also stops at the newest row, since the next row is the oldest or empty.
            stops = np.logical_or(dones, timeouts) | (windows == (self.pos - 1) % size)
            rewards = self._normalize_reward(rewards.reshape(-1, n_steps), env)
            last, returns, discounts = n_step_returns(
                rewards, stops.reshape(-1, n_steps), self.gamma
            )
            last += np.arange(0, len(windows), n_steps)
            observed += take(self._unnest(self.next_observations), (windows[last], envs))
            ends = dones[last] * (1 - timeouts[last])
            return self._to_samples(observed, actions, ends, returns, env, discounts)

    def _observation_columns(self) -> list[Any]:
        return self._unnest(self.observations) + self._unnest(self.next_observations)

    def _to_samples(
        self,
        observed: list[Column],
        actions: Array,
        dones: Array,
        rewards: Array,
        env: VecNormalize | None,
        *discounts: Array,
    ) -> Any:
        """Makes SB3's tuple. `observed` has each field's observations, then its next ones."""
        dones, rewards = dones.reshape(-1, 1), rewards.reshape(-1, 1)
        if env is not None:
            observed = self._normalized(observed, env)
            if not discounts:  # The rewards in n-step returns are normalised already.
                rewards = self._normalize_reward(rewards, env)
        return self._named(self._tensors([*observed, actions, dones, rewards, *discounts]))

    def _named(self, tensors: list[torch.Tensor]) -> Any:
        """SB3's tuple, from observations, next ones, actions, dones, rewards and any discounts."""
        if not self._is_dict:
            return ReplayBufferSamples(tensors[0], tensors[2], tensors[1], *tensors[3:])
        fields = len(self._spaces)
        obs, next_obs = self._nest(tensors[:fields]), self._nest(tensors[fields : 2 * fields])
        return DictReplayBufferSamples(
            obs, tensors[2 * fields], next_obs, *tensors[2 * fields + 1 :]
        )

    def _normalized(self, observed: list[Column], env: VecNormalize) -> list[Column]:
        """Decodes on the host only the fields that `env` changes."""
        keys = list(self._spaces) * 2
        changed = list(range(len(keys)))
        if type(env) is VecNormalize:  # A subclass of it may change any field.
            wanted = env.norm_obs_keys if self._is_dict else keys
            changed = [c for c in changed if env.norm_obs and keys[c] in (wanted or ())]
        arrays = dict(zip(changed, self._store.decode([observed[c] for c in changed]), strict=True))
        result = observed.copy()
        for side in (0, 1) if arrays else ():
            members = [c for c in changed if c // len(self._spaces) == side]
            obs: Any = {keys[c]: arrays[c] for c in members} if self._is_dict else arrays[side]
            obs = self._normalize_obs(obs, env)
            for c in members:
                result[c] = obs[keys[c]] if self._is_dict else obs
        return result


class DictReplayBuffer(ReplayBuffer, buffers.DictReplayBuffer):
    """SB3's `DictReplayBuffer` with compressed observations. Takes `ReplayBuffer`'s arguments.

    >>> from gymnasium import spaces
    >>> from torchxb.sb3 import DictReplayBuffer
    >>> space = spaces.Dict(camera=spaces.Box(0, 255, (4, 84, 84), "uint8"))
    >>> buffer = DictReplayBuffer(1000, space, spaces.Discrete(4), codec={"camera": "lz4"})
    >>> buffer.stats().fields["camera"].codec
    'lz4'
    """

    __module__ = "torchxb.sb3"

    if TYPE_CHECKING:

        def sample(  # type: ignore[override]
            self, batch_size: int, env: VecNormalize | None = None
        ) -> DictReplayBufferSamples: ...


class NStepReplayBuffer(ReplayBuffer, buffers.NStepReplayBuffer):
    """SB3's `NStepReplayBuffer` with compressed observations.

    :param args: Positional arguments of `ReplayBuffer`: the size, the two spaces and so on
    :param n_steps: Samples hold returns over up to this many steps, and their `discounts`. By
        default, that of the model that builds the buffer if it is above 1, or else 3
    :param gamma: The discount factor. By default, that model's, or else 0.99
    :param kwargs: Keyword arguments of `ReplayBuffer`, such as `n_envs` and `codec`
    :raises ValueError: If `n_steps` is below 1, or `gamma` is not from 0 to 1

    >>> from stable_baselines3 import DQN
    >>> from torchxb.sb3 import NStepReplayBuffer
    >>> model = DQN("MlpPolicy", "CartPole-v1", replay_buffer_class=NStepReplayBuffer)
    >>> model.learn(100).replay_buffer.sample(32).discounts.shape
    torch.Size([32, 1])
    """

    __module__ = "torchxb.sb3"
    _KIND = "NStepReplayBuffer"

    def __init__(
        self, *args: Any, n_steps: int | None = None, gamma: float | None = None, **kwargs: Any
    ) -> None:
        n_steps, gamma = n_step_settings(n_steps, gamma, (3, 0.99))
        super().__init__(*args, n_steps=n_steps, gamma=gamma, **kwargs)

    def _samples_at(self, rows: Array, envs: Array, env: VecNormalize | None) -> Any:
        return self._n_step_samples(rows, envs, env)  # As in SB3, even one step has discounts.
