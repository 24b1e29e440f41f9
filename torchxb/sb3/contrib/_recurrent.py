"""Rollouts with LSTM states, which are read back as padded sequences."""

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib.common.recurrent import buffers
from sb3_contrib.common.recurrent.type_aliases import (
    RecurrentDictRolloutBufferSamples,
    RecurrentRolloutBufferSamples,
    RNNStates,
)
from stable_baselines3.common.vec_env import VecNormalize
from typing_extensions import Unpack

from torchxb._core.array import stored_array
from torchxb._core.options import OptionValues
from torchxb.sb3._rollout import DictRolloutBuffer, RolloutBuffer
from torchxb_kernels.interface import Array

_STATES = ("hidden_states_pi", "cell_states_pi", "hidden_states_vf", "cell_states_vf")
_PADDED = (*RolloutBuffer._SAMPLED, "episode_starts")


class RecurrentRolloutBuffer(RolloutBuffer, buffers.RecurrentRolloutBuffer):
    """sb3-contrib's `RecurrentRolloutBuffer` with compressed observations.

    It takes Dict spaces as well. This module's `RecurrentPPO` builds one for itself.

    :param buffer_size: The steps of each environment in one rollout
    :param observation_space: The space of one observation
    :param action_space: The space of one action
    :param hidden_state_shape: The numbers of steps, LSTM layers, environments and hidden units
    :param device: Where samples go
    :param gae_lambda: The trade between bias and variance in GAE
    :param gamma: The discount factor
    :param n_envs: The number of environments
    :param options: Keyword options of `torchxb.sb3.RolloutBuffer`, such as `codec` and `max_bytes`
    :raises ValueError: If `hidden_state_shape` does not agree with `buffer_size` and `n_envs`

    >>> from gymnasium import spaces
    >>> from torchxb.sb3.contrib import RecurrentRolloutBuffer
    >>> space = spaces.Box(0, 255, (4, 84, 84), "uint8")
    >>> buffer = RecurrentRolloutBuffer(128, space, spaces.Discrete(4), (128, 1, 1, 64))
    >>> buffer.observations.shape
    (128, 1, 4, 84, 84)
    """

    __module__ = "torchxb.sb3.contrib"
    _ADDED = (*RolloutBuffer._ADDED, *_STATES)
    _SMALL = (*RolloutBuffer._SMALL, *_STATES)
    _SAMPLED = (*_PADDED, *_STATES)

    seq_start_indices: Any

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        hidden_state_shape: tuple[int, int, int, int],
        device: torch.device | str = "auto",
        gae_lambda: float = 1,
        gamma: float = 0.99,
        n_envs: int = 1,
        **options: Unpack[OptionValues],
    ) -> None:
        if len(hidden_state_shape) != 4 or tuple(hidden_state_shape[::2]) != (buffer_size, n_envs):
            raise ValueError(
                f"hidden_state_shape must be ({buffer_size}, layers, {n_envs}, hidden size) for "
                f"{buffer_size} steps of {n_envs} environment(s), not {hidden_state_shape}"
            )
        self.hidden_state_shape = hidden_state_shape
        self.seq_start_indices = self.seq_end_indices = None
        sb3_arguments = device, gae_lambda, gamma, n_envs
        super().__init__(buffer_size, observation_space, action_space, *sb3_arguments, **options)

    def _allocate(self, action_dtype: Any) -> None:
        super()._allocate(action_dtype)
        for name in _STATES:
            setattr(self, name, np.zeros(self.hidden_state_shape, np.float32))

    def add(  # type: ignore[override]
        self,
        obs: Any,
        action: Any,
        reward: Any,
        episode_start: Any,
        value: Any,
        log_prob: Any,
        *,
        lstm_states: RNNStates,
    ) -> None:
        """Stores one step for each environment. If it raises, nothing has changed.

        :param obs: The observations
        :param action: The actions taken
        :param reward: The rewards
        :param episode_start: Whether each observation is the first of its episode
        :param value: The critic's estimates
        :param log_prob: The log probabilities of the actions
        :param lstm_states: The actor's and the critic's hidden and cell states before the step
        :raises ValueError: If a value has the wrong shape
        :raises IndexError: If the rollout is already complete
        :raises MemoryError: If the step would pass `max_bytes`
        """
        states = [pair[at] for pair in (lstm_states.pi, lstm_states.vf) for at in (0, 1)]
        self._add_row(obs, action, reward, episode_start, value, log_prob, *states)

    def get(  # type: ignore[override]
        self, batch_size: int | None = None
    ) -> Generator[RecurrentRolloutBufferSamples, None, None]:
        """Goes through the rollout once, in order of time from a random step.

        It uses `np.random` exactly as sb3-contrib does.

        :param batch_size: The steps in a minibatch, before padding. By default, all of them
        :return: The minibatches, each cut into sequences that are padded to one length
        :raises AssertionError: If the rollout is not yet complete
        """
        minibatches = self._minibatches(batch_size)
        self._flatten()
        steps = np.arange(self.buffer_size * self.n_envs)
        indices = np.roll(steps, -np.random.randint(len(steps)))
        env_change = (steps % self.buffer_size == 0)[:, None]
        for minibatch in minibatches:
            yield self._get_samples(indices[minibatch], env_change)

    def _rows_first(self, name: str) -> Any:
        column = getattr(self, name)
        return column.swapaxes(1, 2) if name in _STATES and not self.generator_ready else column

    def _get_samples(  # type: ignore[override]
        self, batch_inds: Array, env_change: Array, env: VecNormalize | None = None
    ) -> Any:
        with self._store.lock:
            is_start = np.logical_or(self.episode_starts[batch_inds], env_change[batch_inds])
            is_start[0] = True
            self.seq_start_indices = starts = np.flatnonzero(is_start)
            places, is_real = _sequences(starts, len(batch_inds))
            observed, small = self._take(_PADDED, batch_inds[places])
            # A compressed reference of 0 decodes to zeros, so this pads both kinds of column.
            for column in (*observed, *small):
                stored_array(column)[~is_real] = 0
            firsts = self._store.take([getattr(self, s) for s in _STATES], (batch_inds[starts],))
            states = [np.ascontiguousarray(state.swapaxes(0, 1)) for state in firsts]
            actions, *scalars = small
            mask = is_real.astype(self.returns.dtype)
            *steps, episode_starts, mask, hidden_pi, cell_pi, hidden_vf, cell_vf = (
                self._nested_tensors(observed, [actions, *map(np.ravel, scalars), mask, *states])
            )
        batch: list[Any] = [
            *steps,
            RNNStates((hidden_pi, cell_pi), (hidden_vf, cell_vf)),
            episode_starts,
            mask,
        ]
        if self._is_dict:
            return RecurrentDictRolloutBufferSamples(*batch)
        return RecurrentRolloutBufferSamples(*batch)


class RecurrentDictRolloutBuffer(  # type: ignore[misc]
    RecurrentRolloutBuffer, DictRolloutBuffer, buffers.RecurrentDictRolloutBuffer
):
    """`RecurrentRolloutBuffer` for Dict spaces only. It takes that class's arguments.

    >>> from gymnasium import spaces
    >>> from torchxb.sb3.contrib import RecurrentDictRolloutBuffer
    >>> space = spaces.Dict(camera=spaces.Box(0, 255, (4, 84, 84), "uint8"))
    >>> buffer = RecurrentDictRolloutBuffer(128, space, spaces.Discrete(4), (128, 1, 1, 64))
    >>> buffer.observations["camera"].shape
    (128, 1, 4, 84, 84)
    """

    __module__ = "torchxb.sb3.contrib"

    if TYPE_CHECKING:

        def get(  # type: ignore[override]
            self, batch_size: int | None = None
        ) -> Generator[RecurrentDictRolloutBufferSamples, None, None]: ...


def _sequences(starts: Array, count: int) -> tuple[Array, Array]:
    """Cuts `count` steps at `starts` and pads the pieces to one length.

    Returns the step at each place of the padded batch, and whether that place is a real step.
    """
    lengths = np.diff(starts, append=count)
    offsets = np.arange(lengths.max())
    is_real = offsets < lengths[:, None]
    return (starts[:, None] + offsets * is_real).ravel(), is_real.ravel()
