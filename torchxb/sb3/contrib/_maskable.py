"""Rollouts with the mask of each step's valid actions."""

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces
from sb3_contrib.common.maskable import buffers
from stable_baselines3.common.vec_env import VecNormalize

from torchxb.sb3._rollout import DictRolloutBuffer, RolloutBuffer
from torchxb_kernels.interface import Array


class MaskableRolloutBuffer(RolloutBuffer, buffers.MaskableRolloutBuffer):
    """sb3-contrib's `MaskableRolloutBuffer` with compressed observations.

    It takes `torchxb.sb3.RolloutBuffer`'s arguments, and Dict spaces as well.

    :raises ValueError: If the action space is not Discrete, MultiDiscrete or MultiBinary

    >>> from sb3_contrib import MaskablePPO
    >>> from torchxb.sb3.contrib import MaskableRolloutBuffer
    >>> model = MaskablePPO("MlpPolicy", "CartPole-v1", rollout_buffer_class=MaskableRolloutBuffer)
    >>> model.rollout_buffer.action_masks.shape
    (2048, 1, 2)
    """

    __module__ = "torchxb.sb3.contrib"
    _ADDED = (*RolloutBuffer._ADDED, "action_masks")
    _SMALL = (*RolloutBuffer._SMALL, "action_masks")
    _SAMPLED = (*RolloutBuffer._SAMPLED, "action_masks")
    _RESHAPED = (*RolloutBuffer._RESHAPED, "action_masks")

    if TYPE_CHECKING:

        def get(  # type: ignore[override]
            self, batch_size: int | None = None
        ) -> Generator[buffers.MaskableRolloutBufferSamples, None, None]: ...

    def _allocate(self, action_dtype: Any) -> None:
        self.mask_dims = _mask_size(self.action_space)
        super()._allocate(action_dtype)
        self.action_masks = np.ones((self.buffer_size, self.n_envs, self.mask_dims), np.float32)

    def add(  # type: ignore[override]
        self,
        obs: Any,
        action: Any,
        reward: Any,
        episode_start: Any,
        value: Any,
        log_prob: Any,
        *,
        action_masks: Any = None,
    ) -> None:
        """Stores one step for each environment. If it raises, nothing has changed.

        :param obs: The observations
        :param action: The actions taken
        :param reward: The rewards
        :param episode_start: Whether each observation is the first of its episode
        :param value: The critic's estimates
        :param log_prob: The log probabilities of the actions
        :param action_masks: Which actions were valid. By default, all were
        :raises ValueError: If a value has the wrong shape
        :raises IndexError: If the rollout is already complete
        :raises MemoryError: If the step would pass `max_bytes`
        """
        if action_masks is None:
            action_masks = np.ones((self.n_envs, self.mask_dims), np.float32)
        self._add_row(obs, action, reward, episode_start, value, log_prob, action_masks)

    def _get_samples(self, batch_inds: Array, env: VecNormalize | None = None) -> Any:
        with self._store.lock:
            observed, (actions, *scalars, masks) = self._take(self._SAMPLED, batch_inds)
            batch = self._nested_tensors(observed, [actions, *map(np.ravel, scalars), masks])
        if self._is_dict:
            return buffers.MaskableDictRolloutBufferSamples(*batch)
        return buffers.MaskableRolloutBufferSamples(*batch)


class MaskableDictRolloutBuffer(  # type: ignore[misc]
    MaskableRolloutBuffer, DictRolloutBuffer, buffers.MaskableDictRolloutBuffer
):
    """`MaskableRolloutBuffer` for Dict spaces only. It takes that class's arguments.

    >>> from gymnasium import spaces
    >>> from torchxb.sb3.contrib import MaskableDictRolloutBuffer
    >>> space = spaces.Dict(camera=spaces.Box(0, 255, (4, 84, 84), "uint8"))
    >>> buffer = MaskableDictRolloutBuffer(128, space, spaces.Discrete(4), n_envs=8)
    >>> buffer.action_masks.shape
    (128, 8, 4)
    """

    __module__ = "torchxb.sb3.contrib"

    if TYPE_CHECKING:

        def get(  # type: ignore[override]
            self, batch_size: int | None = None
        ) -> Generator[buffers.MaskableDictRolloutBufferSamples, None, None]: ...


def _mask_size(space: spaces.Space[Any]) -> int:
    if isinstance(space, spaces.Discrete):
        return int(space.n)
    if isinstance(space, spaces.MultiDiscrete):
        return int(space.nvec.sum())
    if not isinstance(space, spaces.MultiBinary):
        raise ValueError(
            f"Unsupported action space {type(space)}: masks are for Discrete, MultiDiscrete and "
            "MultiBinary actions. For others, use torchxb.sb3.RolloutBuffer with PPO"
        )
    if not isinstance(space.n, int):
        raise AssertionError(
            f"Multi-dimensional MultiBinary({space.n}) action space is not supported: flatten it"
        )
    return 2 * space.n  # Each bit has one mask for being off and one for being on.
