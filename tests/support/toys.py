"""Small, fast stand-ins for games: frames of moving sprites, and environments that show them."""

from copy import deepcopy

import gymnasium
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    VecFrameStack,
    VecNormalize,
    VecTransposeImage,
)


def sprite_frames(count, shape=(84, 84), seed=0):
    """`count` uint8 frames of (H, W) or (H, W, C): sprites that move over a still, blocky scene."""
    rng = np.random.default_rng(seed)
    height, width, *channels = shape
    tiles = rng.integers(1, 100, (-(-height // 8), -(-width // 8), *channels), np.uint8)
    frames = np.tile(tiles.repeat(8, 0).repeat(8, 1)[:height, :width], (count, *[1] * len(shape)))
    time = np.arange(count)[:, None, None]
    for _ in range(3):
        down, across = rng.integers(1, 3, (2, count, 1, 1)).cumsum(axis=1)
        rows = (rng.integers(height) + down + np.arange(3)[:, None]) % height
        columns = (rng.integers(width) + across + np.arange(3)) % width
        frames[time, rows, columns] = rng.integers(128, 256, channels, np.uint8)
    return frames


def sprite_stacks(count, shape=(84, 84), stack=4, seed=0):
    """`count` contiguous observations of (stack, *shape), each the last one moved on by a frame."""
    frames = sprite_frames(count + stack - 1, shape, seed)
    return frames[np.arange(count)[:, None] + np.arange(stack)]


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def image_space(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


class SpriteEnv(gymnasium.Env):
    """Shows sprites, in any observation space. Actions change what comes next.

    Episodes last from 1 to `longest` steps, and end as often in a time limit as in a true end.
    """

    def __init__(self, observation_space, continuous=False, longest=14):
        self.observation_space = observation_space
        self.action_space = spaces.Box(-1, 1, (2,)) if continuous else spaces.Discrete(3)
        self.longest = longest
        self.film = None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.film is None or seed is not None:
            self.film = _film(self.observation_space, self.np_random)
        self.time = self.np_random.integers(_FILM_LENGTH)
        self.steps_left = self.np_random.integers(1, self.longest + 1)
        return deepcopy(self.film[self.time]), {}

    def step(self, action):
        self.time = (self.time + 1 + int(np.sum(action) > 0.5)) % _FILM_LENGTH
        self.steps_left -= 1
        reward = float(self.np_random.normal() + np.sum(action))
        is_over, is_timeout = bool(self.steps_left <= 0), bool(self.time % 2)
        ends = is_over and not is_timeout, is_over and is_timeout
        return deepcopy(self.film[self.time]), reward, *ends, {}


_FILM_LENGTH = 61


def _film(space, rng):
    if isinstance(space, spaces.Dict):
        films = {key: _film(member, rng) for key, member in space.items()}
        return [{key: films[key][at] for key in films} for at in range(_FILM_LENGTH)]
    if isinstance(space, spaces.Box) and len(space.shape) > 1:
        is_channel_first = len(space.shape) == 3 and space.shape[0] < space.shape[2]
        shape = (*space.shape[1:], space.shape[0]) if is_channel_first else space.shape
        frames = sprite_frames(_FILM_LENGTH, shape, rng.integers(1 << 30))
        frames = np.moveaxis(frames, -1, 1) if is_channel_first else frames
        return (frames / 255 if space.dtype.kind == "f" else frames).astype(space.dtype, order="C")
    space = deepcopy(space)
    space.seed(int(rng.integers(1 << 30)))
    return [space.sample() for _ in range(_FILM_LENGTH)]


def sprite_env(observation_space, n_envs=2, wrap=lambda env: env, **options):
    """A seeded vector of `SpriteEnv`s, each inside the gymnasium wrapper `wrap`."""
    env = DummyVecEnv([lambda: wrap(SpriteEnv(observation_space, **options))] * n_envs)
    env.seed(0)
    return env


def _stacked_as_atari(env):
    return VecTransposeImage(VecFrameStack(env, 4))


_VECTOR = spaces.Box(-1, 1, (5,))
_DOUBLES = spaces.Box(-1, 1, (40,), np.float64)  # large enough to be compressed
_CAMERA = {"camera": image_space(20, 20, 1), "position": _VECTOR}

# The observation space of each toy, and its wrappers.
TOYS = {
    "grey": (image_space(20, 20, 1), _stacked_as_atari),
    "rgb": (image_space(20, 20, 3), _stacked_as_atari),
    "dict": (spaces.Dict(_CAMERA | {"room": spaces.Discrete(4)}), VecTransposeImage),
    "stacked dict": (spaces.Dict(_CAMERA), _stacked_as_atari),
    "vector": (_VECTOR, lambda env: env),
    "float64": (_DOUBLES, lambda env: env),
    "discrete": (spaces.Discrete(7), lambda env: env),
    "normalized": (_DOUBLES, lambda env: VecNormalize(VecFrameStack(env, 4))),
    "normalized dict": (
        spaces.Dict(_CAMERA | {"joints": _DOUBLES}),
        lambda env: VecNormalize(VecTransposeImage(env), norm_obs_keys=["joints"]),
    ),
}


def toy_env(name, n_envs=2, continuous=False):
    """One of `TOYS`, as the VecEnv that an algorithm sees."""
    space, wrap = TOYS[name]
    return wrap(sprite_env(space, n_envs, continuous=continuous))


def transitions(env, steps):
    """The arguments of `steps` calls of `ReplayBuffer.add`, made as SB3's algorithms make them."""
    env.action_space.seed(0)
    obs = env.reset()
    for _ in range(steps):
        action = np.array([env.action_space.sample() for _ in range(env.num_envs)])
        new_obs, reward, done, infos = env.step(action)
        next_obs = deepcopy(new_obs)
        for at in np.flatnonzero(done):
            last = infos[at]["terminal_observation"]
            if isinstance(last, dict):
                for key in last:
                    next_obs[key][at] = last[key]
            else:
                next_obs[at] = last
        yield obs, next_obs, action, reward, done, infos
        obs = new_obs
