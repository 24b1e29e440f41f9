"""The benchmarks' data: real environments under a random policy, recorded once and played back.

The standard workload is Atari as SB3 sets it up, stacked by four. Recordings are kept under
build/recordings. They are played back through SB3's own wrappers, so buffers get the very arrays
that training would give them:

    for transition in transitions(*workload("Crafter")):
        buffer.add(*transition)
"""

import os
from collections.abc import Callable, Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecTransposeImage

from harness.scenes import SCENES, STACKS, VECTORS, scene_env

RECORDINGS = Path(__file__).resolve().parents[2] / "build" / "recordings"
GAMES = [
    *("MsPacman", "Pong", "BeamRider", "Breakout", "Qbert", "Seaquest", "SpaceInvaders"),
    *("Enduro", "Riverraid", "RoadRunner"),  # these scroll
]
N_ENVS = 4
GAME_STEPS, SCENE_STEPS = 10_000, 2_500
# These take long to render, or have no more to show.
SHORT_SCENES = {"walker-walk": 600, "cartpole-swingup": 600, "CarRacing": 1_200, "Video": 500}


def atari_env(game: str, n_envs: int, seed: int = 0) -> VecEnv:
    """The emulator with SB3's Atari wrappers, not yet stacked."""
    import ale_py
    import gymnasium
    from stable_baselines3.common.env_util import make_atari_env

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    gymnasium.register_envs(ale_py)
    return make_atari_env(f"{game}NoFrameskip-v4", n_envs=n_envs, seed=seed)


def stacked(env: VecEnv) -> VecEnv:
    return VecTransposeImage(VecFrameStack(env, 4))


def random_actions(env: VecEnv) -> Callable[[], np.ndarray]:
    """A seeded random policy."""
    rng, space, n_envs = np.random.default_rng(0), env.action_space, env.num_envs
    if isinstance(space, spaces.Discrete):
        return lambda: rng.integers(space.n, size=n_envs)
    return lambda: rng.uniform(space.low, space.high, (n_envs, *space.shape)).astype(space.dtype)


def record(env: VecEnv, policy: Callable[[], np.ndarray], steps: int, path: Path) -> None:
    """Plays `env` under `policy` and writes the file."""
    frames, rewards, dones, terminals = [env.reset()], [], [], []
    for _ in range(steps):
        frame, reward, done, infos = env.step(policy())
        frames.append(frame)
        rewards.append(reward)
        dones.append(done)
        terminals += [infos[e]["terminal_observation"] for e in np.flatnonzero(done)]
    arrays = {"frames": frames, "rewards": rewards, "dones": dones, "terminals": terminals}
    if isinstance(env.action_space, spaces.Box):
        arrays["action_shape"] = env.action_space.shape
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}.npz")
    np.savez_compressed(partial, **arrays)
    partial.replace(path)


def recording(name: str, n_envs: int, steps: int) -> Path:
    """The file with these steps of a game or scene, which is recorded if it is not there."""
    path = RECORDINGS / f"{name}-{n_envs}x{steps}.npz"
    if not path.exists():
        env = scene_env(name, n_envs) if name in SCENES | VECTORS else atari_env(name, n_envs)
        try:
            record(env, random_actions(env), steps, path)
        finally:
            env.close()
    return path


class Playback(VecEnv):
    """Plays a recording, whatever the actions."""

    def __init__(self, path: Path) -> None:
        with np.load(path) as file:
            self.data = dict(file)
        frames, action_shape = self.data["frames"], self.data.get("action_shape")
        _, n_envs, *shape = frames.shape
        bounds = (0, 255) if frames.dtype == np.uint8 else (-np.inf, np.inf)
        actions = spaces.Discrete(18) if action_shape is None else spaces.Box(-1, 1, action_shape)
        super().__init__(n_envs, spaces.Box(*bounds, shape, frames.dtype), actions)

    def reset(self) -> np.ndarray:
        self.time = 0
        self.terminals = iter(self.data["terminals"])
        return self.data["frames"][0]

    def step_wait(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        rewards, dones = self.data["rewards"][self.time], self.data["dones"][self.time]
        self.time += 1
        infos = [{"terminal_observation": next(self.terminals)} if done else {} for done in dones]
        return self.data["frames"][self.time], rewards, dones, infos

    def get_attr(self, attr_name: str, indices: Any = None) -> list[None]:
        return [None] * self.num_envs

    def _ignore(self, *args: Any, **kwargs: Any) -> None:
        pass

    step_async = close = set_attr = env_method = env_is_wrapped = _ignore


def workload(name: str) -> tuple[VecEnv, int]:
    """The playback of a game, scene or vector task, as SB3 would wrap it, and its steps."""
    if name in VECTORS:
        return Playback(recording(name, N_ENVS, GAME_STEPS)), GAME_STEPS
    if name in SCENES:
        steps = SHORT_SCENES.get(name, SCENE_STEPS)
        env = Playback(recording(name, N_ENVS, steps))
        return VecTransposeImage(VecFrameStack(env, STACKS[name]) if name in STACKS else env), steps
    return stacked(Playback(recording(name, N_ENVS, GAME_STEPS))), GAME_STEPS


def transitions(env: VecEnv, steps: int) -> Iterator[tuple[Any, ...]]:
    """The arguments of each `ReplayBuffer.add`, made as SB3's off-policy algorithms make them."""
    policy = random_actions(env)
    obs = env.reset()
    for _ in range(steps):
        action = policy()
        new_obs, reward, done, infos = env.step(action)
        next_obs = deepcopy(new_obs)
        for e in np.flatnonzero(done):
            next_obs[e] = infos[e]["terminal_observation"]
        yield obs, next_obs, action, reward, done, infos
        obs = new_obs
