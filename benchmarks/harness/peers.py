"""Each library's replay buffer, set up as its own docs advise, behind SB3's `add` and `sample`.

Where the fit is loose the peer gets the benefit: none is made to transpose or join its batches.
"""

from collections.abc import Callable
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
import torch
from stable_baselines3.common import buffers as stock
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, unwrap_vec_wrapper

import torchxb.sb3

PACKAGES = ("sb3-extra-buffers", "cpprb", "torchrl")


def sb3_style(cls: type, env: VecEnv, size: int, **options: Any) -> Any:
    """A replay or rollout buffer with SB3's constructor."""
    spaces = env.observation_space, env.action_space
    return cls(size, *spaces, device="cpu", n_envs=env.num_envs, **options)


def extra_buffers_options(env: VecEnv, method: str) -> dict[str, Any]:
    from sb3_extra_buffers.compressed import find_buffer_dtypes

    space = env.observation_space
    dtypes = find_buffer_dtypes(space.shape, space.dtype.type, method)
    return {"dtypes": dtypes, "compression_method": method}


def extra_buffers(method: str, env: VecEnv, capacity: int) -> Any:
    from sb3_extra_buffers.compressed import CompressedReplayBuffer

    return sb3_style(CompressedReplayBuffer, env, capacity, **extra_buffers_options(env, method))


def _has_images(env: VecEnv) -> bool:
    return len(env.observation_space.shape) == 3


class Cpprb:
    """With `next_of` for images, and `stack_compress` for stacks.

    Both need consecutive steps, so each env then has a buffer, and the buffers take turns to give
    a whole batch. Images go in and come out channels last, as cpprb stacks them.
    """

    def __init__(self, env: VecEnv, capacity: int) -> None:
        import cpprb

        space, actions = env.observation_space, env.action_space
        obs = {"shape": (*space.shape[1:], space.shape[0]), "dtype": space.dtype}
        act = {"shape": actions.shape or 1, "dtype": actions.dtype}
        fields = {"obs": obs, "act": act, "rew": {}, "done": {}}
        self.is_shared = not _has_images(env)
        if self.is_shared:
            self.buffers = [cpprb.ReplayBuffer(capacity, fields | {"next_obs": obs})]
        else:
            # `stack_compress` takes each channel for a frame, so it suits only stacks of grey ones.
            wrapper = unwrap_vec_wrapper(env, VecFrameStack)
            stack = "obs" if wrapper and wrapper.venv.observation_space.shape[-1] == 1 else None
            self.buffers = [
                cpprb.ReplayBuffer(
                    capacity // env.num_envs, fields, next_of="obs", stack_compress=stack
                )
                for _ in range(env.num_envs)
            ]
        self.turns = cycle(self.buffers)

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, _: Any) -> None:
        if self.is_shared:
            self.buffers[0].add(obs=obs, next_obs=next_obs, act=action, rew=reward, done=done)
            return
        obs, next_obs = obs.transpose(0, 2, 3, 1), next_obs.transpose(0, 2, 3, 1)
        for e, buffer in enumerate(self.buffers):
            buffer.add(obs=obs[e], next_obs=next_obs[e], act=action[e], rew=reward[e], done=done[e])
            if done[e]:
                buffer.on_episode_end()

    def sample(self, size: int) -> dict[str, torch.Tensor]:
        batch = next(self.turns).sample(size)
        return {name: torch.from_numpy(array) for name, array in batch.items()}


class TorchRL:
    """`CompressedListStorage` for images, and `LazyTensorStorage` for vectors."""

    def __init__(self, env: VecEnv, capacity: int) -> None:
        from tensordict import TensorDict
        from torchrl.data import CompressedListStorage, LazyTensorStorage, ReplayBuffer

        storage = CompressedListStorage if _has_images(env) else LazyTensorStorage
        buffer = ReplayBuffer(storage=storage(capacity))
        self.extend, self.sample = buffer.extend, buffer.sample
        self.batch = partial(TensorDict, batch_size=[env.num_envs])

    def add(self, *transition: np.ndarray) -> None:
        names = "obs", "next_obs", "action", "reward", "done"
        self.extend(self.batch(dict(zip(names, map(torch.from_numpy, transition), strict=False))))


CONTESTANTS: dict[str, Callable[[VecEnv, int], Any]] = {
    "SB3": partial(sb3_style, stock.ReplayBuffer),
    "torchxb": partial(sb3_style, torchxb.sb3.ReplayBuffer),
    "cpprb": Cpprb,
    "sb3-extra lz4": partial(extra_buffers, "lz4-block/1"),
    "sb3-extra zstd": partial(extra_buffers, "zstd-3"),
    "TorchRL": TorchRL,
}
