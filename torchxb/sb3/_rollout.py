"""Buffers for on-policy algorithms."""

from collections.abc import Generator, Mapping
from operator import attrgetter
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.type_aliases import DictRolloutBufferSamples, RolloutBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from torchxb._core.array import Column, CompressedArray, refs_of, with_refs
from torchxb._core.backends import Backend, host_kernels
from torchxb._core.options import Directory, Options, Storage
from torchxb._core.values import as_array
from torchxb._delivery.download import on_host
from torchxb.sb3._base import CompressedBuffer
from torchxb_kernels.interface import Array, Assignment

Names = tuple[str, ...]


class RolloutBuffer(CompressedBuffer, buffers.RolloutBuffer):
    """SB3's `RolloutBuffer` with compressed observations. It also takes Dict spaces.

    :param buffer_size: The steps of each environment in one rollout
    :param observation_space: The space of one observation
    :param action_space: The space of one action
    :param device: Where samples go
    :param gae_lambda: The trade between bias and variance in GAE
    :param gamma: The discount factor
    :param n_envs: The number of environments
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

    >>> from stable_baselines3 import PPO
    >>> from torchxb.sb3 import RolloutBuffer
    >>> model = PPO("MlpPolicy", "CartPole-v1", n_steps=64, rollout_buffer_class=RolloutBuffer)
    >>> model.learn(64).rollout_buffer.stats().items
    64
    """

    __module__ = "torchxb.sb3"
    _OBSERVATIONS = ("observations",)
    _ADDED: ClassVar[Names] = ("actions", "rewards", "episode_starts", "values", "log_probs")
    _SMALL: ClassVar[Names] = (*_ADDED, "advantages", "returns")
    _SAMPLED: ClassVar[Names] = ("actions", "values", "log_probs", "advantages", "returns")
    _IN_EPOCHS = True

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: torch.device | str = "auto",
        gae_lambda: float = 1,
        gamma: float = 0.99,
        n_envs: int = 1,
        *,
        codec: str | Mapping[str, str] = "auto",
        backend: Backend = "auto",
        storage: Storage = "host",
        pin_memory: bool | None = None,
        max_bytes: float | None = None,
        directory: Directory = None,
    ) -> None:
        options = Options(codec, backend, storage, pin_memory, max_bytes, directory)
        self._set_up(buffer_size, observation_space, action_space, device, n_envs, options)
        self.gae_lambda = gae_lambda
        self.gamma = gamma
        self.reset()

    def reset(self) -> None:
        """Empties the buffer for the next rollout."""
        with self._store.lock:
            buffers.BaseBuffer.reset(self)
            self._attach(self._store)  # A user may have assigned `buffer_size` or `n_envs`.
            self._allocate(self.action_space.dtype)
            self.generator_ready = False

    def add(
        self, obs: Any, action: Any, reward: Any, episode_start: Any, value: Any, log_prob: Any
    ) -> None:
        """Stores one step for each environment. If it raises, nothing has changed.

        :param obs: The observations
        :param action: The actions taken
        :param reward: The rewards
        :param episode_start: Whether each observation is the first of its episode
        :param value: The critic's estimates
        :param log_prob: The log probabilities of the actions
        :raises ValueError: If a value has the wrong shape
        :raises IndexError: If the rollout is already complete
        :raises MemoryError: If the step would pass `max_bytes`
        :raises OSError: If the disk of `directory` is full
        """
        self._add_row(obs, action, reward, episode_start, value, log_prob)

    def _add_row(self, *step: Any) -> None:
        """Takes the observation, and then a value for each name in `_ADDED`."""
        obs, action, reward, start, value, log_prob, *rest = on_host(step)
        values = self._dict_values(obs) if self._is_dict else [obs]
        values += action, reward, start, as_array(value).ravel(), as_array(log_prob)
        if rest:
            values += map(as_array, rest)
        with self._store.lock:
            if self.pos >= self.buffer_size or self.generator_ready:
                raise IndexError(
                    f"index {self.pos} is out of bounds for axis 0 with size {self.buffer_size}: "
                    "the rollout is complete, so reset() it before adding more"
                )
            columns = self._unnest(self.observations)
            columns += attrgetter(*self._ADDED)(self)
            cursor_updates: list[Assignment] = [(self, "pos", self.pos + 1)]
            if self.pos + 1 == self.buffer_size:
                cursor_updates.append((self, "full", True))
            self._store.write(
                self._row, columns, values, self.pos, self._streams, False, cursor_updates
            )

    def compute_returns_and_advantage(self, last_values: torch.Tensor, dones: Array) -> None:
        """Fills `advantages` and `returns` by GAE, with the same bits as SB3's.

        :param last_values: The critic's estimate for the state after each env's last step
        :param dones: Whether that step ended its episode
        """
        rollout = self.rewards, self.values, self.episode_starts
        last = last_values.numpy(force=True).ravel(), dones.astype(np.float32)
        returns = np.empty_like(self.advantages)
        # If gamma or lambda is a NumPy scalar, SB3 computes partly in float64, so its loop is used.
        gae = host_kernels(self._store.options.backend).gae
        if {type(self.gamma), type(self.gae_lambda)} <= {int, float} and gae(
            *rollout, *last, self.gamma, self.gae_lambda, self.advantages, returns
        ):
            self.returns = returns
        else:
            super().compute_returns_and_advantage(last_values.detach(), dones)

    @staticmethod
    def swap_and_flatten(arr: Any) -> Any:
        """Merges the axes of steps and environments. Compressed data stays compressed.

        :param arr: An array with the axes `(steps, envs, ...)`
        :return: The same values with the axes `(envs * steps, ...)`
        """
        if isinstance(arr, CompressedArray):
            return with_refs(arr, refs_of(arr).T.flatten())
        return buffers.BaseBuffer.swap_and_flatten(arr)

    def get(self, batch_size: int | None = None) -> Generator[RolloutBufferSamples, None, None]:
        """Goes through the rollout once, shuffled, using `np.random` exactly as SB3 does.

        :param batch_size: The steps in a minibatch. By default, all of them
        :return: The minibatches, each SB3's named tuple of tensors on `device`
        :raises AssertionError: If the rollout is not yet complete
        """
        minibatches = self._minibatches(batch_size)
        indices = np.random.permutation(self.buffer_size * self.n_envs)
        self._flatten()
        for minibatch in minibatches:
            yield self._get_samples(indices[minibatch])

    def _minibatches(self, batch_size: int | None) -> list[slice]:
        if not self.full:
            raise AssertionError(
                "Rollout buffer must be full before sampling from it, and has "
                f"{self.pos} of its {self.buffer_size} steps: add() the rest first"
            )
        if batch_size is not None and batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, or None for all, not {batch_size}")
        count = self.buffer_size * self.n_envs
        step = batch_size or count
        return [slice(start, start + step) for start in range(0, count, step)]

    def _flatten(self) -> None:
        with self._store.lock:
            if not self.generator_ready:
                flat = {n: self.swap_and_flatten(self._rows_first(n)) for n in self._SAMPLED}
                observed = list(map(self.swap_and_flatten, self._unnest(self.observations)))
                self.__dict__.update(flat, observations=self._nest(observed), generator_ready=True)

    def _get_samples(self, batch_inds: Array, env: VecNormalize | None = None) -> Any:
        with self._store.lock:
            observed, (actions, *scalars) = self._take(self._SAMPLED, batch_inds)
            small = [actions.astype(np.float32, copy=False), *[one.ravel() for one in scalars]]
            batch = self._nested_tensors(observed, small)
        return DictRolloutBufferSamples(*batch) if self._is_dict else RolloutBufferSamples(*batch)

    def _take(self, names: Names, indices: Array) -> tuple[list[Column], list[Array]]:
        """Picks these steps from each observation field, and from the named columns."""
        columns = self._unnest(self.observations) + [getattr(self, name) for name in names]
        batch, fields = self._store.take(columns, (indices,)), len(self._spaces)
        return batch[:fields], batch[fields:]

    def _nested_tensors(self, observed: list[Column], small: list[Array]) -> list[Any]:
        """The observation as a policy takes it, then a tensor for each of `small`."""
        tensors, fields = self._tensors([*observed, *small]), len(observed)
        return [self._nest(tensors[:fields]), *tensors[fields:]]


class DictRolloutBuffer(RolloutBuffer, buffers.DictRolloutBuffer):
    """SB3's `DictRolloutBuffer` with compressed observations. Takes `RolloutBuffer`'s arguments.

    >>> from gymnasium import spaces
    >>> from torchxb.sb3 import DictRolloutBuffer
    >>> space = spaces.Dict(camera=spaces.Box(0, 255, (4, 84, 84), "uint8"))
    >>> buffer = DictRolloutBuffer(128, space, spaces.Discrete(4), n_envs=8)
    >>> buffer.observations["camera"].shape
    (128, 8, 4, 84, 84)
    """

    __module__ = "torchxb.sb3"

    if TYPE_CHECKING:

        def get(  # type: ignore[override]
            self, batch_size: int | None = None
        ) -> Generator[DictRolloutBufferSamples, None, None]: ...
