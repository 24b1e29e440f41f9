"""Plays any Gymnasium environment at random, and keeps what SB3 would give a replay buffer."""

import importlib
import os
import sys
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass
from time import monotonic
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.preprocessing import (
    get_action_dim,
    get_obs_shape,
    is_image_space,
    is_image_space_channels_first,
)
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecFrameStack, VecTransposeImage
from tqdm import tqdm

from torchxb._cli.terminal import CommandError
from torchxb._core.stats import format_bytes
from torchxb._store.memory import free_bytes

Transition = tuple[Any, ...]  # The arguments of `ReplayBuffer.add`.

# Unless told how many transitions, recording stops at the first of these.
_TRANSITIONS, _SECONDS, _RAW_BYTES = 10_000, 25, 10**9
_ATARI_EXTRA = "pip install 'torchxb[atari]'"


@dataclass
class Recording:
    observation_space: spaces.Space[Any]
    action_space: spaces.Space[Any]
    n_envs: int
    step_bytes: int  # The size of the observations in one `add`.
    steps: list[Transition]

    @property
    def transitions(self) -> int:
        return len(self.steps) * self.n_envs


def record(env_id: str, n_envs: int, stack: int | None, transitions: int | None) -> Recording:
    if ":" in env_id and os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())  # `python -m` looks here for a module. A script does not.
    try:
        return _record(_wrapped(env_id, n_envs, stack), n_envs, transitions)
    except CommandError:
        raise
    except gymnasium.error.UnregisteredEnv as error:
        hint = "If a package registers it, name that too, as in module:Name-v0."
        raise CommandError(f"unknown environment {env_id!r}. {error} {hint}") from error
    except Exception as error:  # An environment may raise anything.
        raise CommandError(f"cannot play {env_id!r}: {type(error).__name__}: {error}") from error


def _record(env: VecEnv, n_envs: int, transitions: int | None) -> Recording:
    try:
        obs = env.reset()
        step_bytes = 2 * sum(array.nbytes for array in _by_key(obs).values())
        wanted = transitions or min(_TRANSITIONS, _RAW_BYTES * n_envs // step_bytes)
        length = max(1, -(-wanted // n_envs))
        _check_room(length * step_bytes)
        steps, deadline = [], monotonic() + _SECONDS
        with tqdm(desc="Recording", total=length * n_envs, leave=False, disable=None) as bar:
            for _, step in zip(range(length), _play(env, obs), strict=False):
                steps.append(step)
                bar.update(n_envs)
                if transitions is None and monotonic() > deadline:
                    break
    finally:
        env.close()
    return Recording(env.observation_space, env.action_space, n_envs, step_bytes, steps)


def _check_room(raw_bytes: int) -> None:
    needed, free = raw_bytes * 3 // 2, free_bytes()  # The recording adds half of SB3's size.
    if needed > free:
        raise CommandError(
            f"the recording and SB3's buffer would take {format_bytes(needed)}, and "
            f"{format_bytes(free)} is free: ask for fewer --transitions"
        )


def _by_key(value: Any) -> Mapping[str, Any]:
    """An observation or its space, as if it were a Dict one."""
    return value if isinstance(value, Mapping) else {"": value}


def _play(env: VecEnv, obs: Any) -> Iterator[Transition]:
    env.action_space.seed(0)
    while True:
        action = np.array([env.action_space.sample() for _ in range(env.num_envs)])
        new_obs, reward, done, infos = env.step(action)
        new_obs = deepcopy(new_obs)  # A wrapper may reuse its array.
        next_obs = deepcopy(new_obs) if done.any() else new_obs
        for e in np.flatnonzero(done):
            last = infos[e]["terminal_observation"]
            for key, array in _by_key(next_obs).items():
                array[e] = _by_key(last)[key]
        timeouts = [{"TimeLimit.truncated": info["TimeLimit.truncated"]} for info in infos]
        yield obs, next_obs, action, reward, done, timeouts
        obs = new_obs


def _wrapped(env_id: str, n_envs: int, stack: int | None) -> VecEnv:
    """The environment as an SB3 algorithm would see it."""
    is_atari = _is_atari(env_id)
    env = _atari(env_id, n_envs) if is_atari else DummyVecEnv([lambda: _make(env_id)] * n_envs)
    env.seed(0)
    stack = stack or (4 if is_atari else 1)
    stacked = VecFrameStack(env, stack) if stack > 1 else env
    members = _by_key(stacked.observation_space).values()
    if any(is_image_space(m) and not is_image_space_channels_first(m) for m in members):
        return VecTransposeImage(stacked)
    return stacked


def _make(env_id: str) -> gymnasium.Env[Any, Any]:
    env = gymnasium.make(env_id)
    try:
        get_obs_shape(env.observation_space)
        get_action_dim(env.action_space)
    except NotImplementedError as error:
        env.close()
        raise CommandError(f"SB3's buffers cannot hold {env_id!r}: {error}") from error
    return env


def _is_atari(env_id: str) -> bool:
    name = env_id.rpartition(":")[2]
    if name not in gymnasium.registry:
        try:
            importlib.import_module("ale_py")  # Importing it registers the games.
        except ImportError as error:
            if name.startswith("ALE/") or "NoFrameskip" in name:
                raise CommandError(f"{env_id!r} needs ale-py: {_ATARI_EXTRA}") from error
    spec = gymnasium.registry.get(name)
    if spec is None:  # The name may lack its version, which Gymnasium will fill in.
        return name.startswith("ALE/") or name.endswith("NoFrameskip")
    # Before Gymnasium 1.0, the games came through Shimmy.
    is_game = str(spec.entry_point).startswith(("ale_py", "shimmy.atari"))
    return is_game and spec.kwargs.get("obs_type") != "ram"


def _atari(env_id: str, n_envs: int) -> VecEnv:
    import ale_py

    try:
        importlib.import_module("cv2")
    except ImportError as error:
        raise CommandError(f"the Atari wrappers need OpenCV: {_ATARI_EXTRA}") from error
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    # The wrappers skip frames themselves.
    return make_atari_env(env_id, n_envs, env_kwargs={"frameskip": 1})
