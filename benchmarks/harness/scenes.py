"""The environments besides Atari that workload.py records. Each needs its own package, once."""

import contextlib
import tempfile
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv


class Crafter(gymnasium.Env):
    """64x64x3: a scrolling tile world, with noise at night. The package predates Gymnasium."""

    observation_space = spaces.Box(0, 255, (64, 64, 3), np.uint8)
    action_space = spaces.Discrete(17)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, ...]:
        import crafter

        if seed is not None:
            self.game = crafter.Env(seed=seed)
        return self.game.reset(), {}

    def step(self, action: int) -> tuple[Any, ...]:
        frame, reward, done, _ = self.game.step(action)
        return frame, reward, done, False, {}


def vizdoom() -> gymnasium.Env:
    """120x160x3: turning and shooting in a textured 3-D arena, four tics a step."""
    from vizdoom import ScreenResolution, gymnasium_wrapper  # noqa: F401

    env = gymnasium.make(
        "VizdoomDefendCenter-v1", frame_skip=4, screen_resolution=ScreenResolution.RES_160X120
    )
    with contextlib.chdir(tempfile.gettempdir()):  # the engine leaves its settings where it starts
        env.reset()
    return TransformObservation(env, lambda obs: obs["screen"], env.observation_space["screen"])


def minigrid() -> gymnasium.Env:
    """56x56x3: the agent's own view of a grid with a door and a key."""
    from minigrid.wrappers import ImgObsWrapper, RGBImgPartialObsWrapper

    return ImgObsWrapper(RGBImgPartialObsWrapper(gymnasium.make("MiniGrid-DoorKey-8x8-v0")))


SCENES = {"Crafter": Crafter, "ViZDoom": vizdoom, "MiniGrid": minigrid}
# 17 and 348 float64 values: one on each side of the size from which torchxb compresses.
VECTORS = {name: partial(gymnasium.make, f"{name}-v5") for name in ("HalfCheetah", "Humanoid")}


def scene_env(name: str, n_envs: int) -> VecEnv:
    env = DummyVecEnv([(SCENES | VECTORS)[name]] * n_envs)
    env.seed(0)
    return env
