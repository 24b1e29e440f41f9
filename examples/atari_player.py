"""The network and the actor of processes_atari.py and ray_atari.py."""

from copy import deepcopy

import ale_py
import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.common.vec_env import VecFrameStack, VecTransposeImage
from torch import nn

GAME, ACTIONS, ENVS_AN_ACTOR, STEPS_A_WRITE = "MsPacman", 9, 2, 25


class QNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = NatureCNN(spaces.Box(0, 255, (4, 84, 84), np.uint8))
        self.head = nn.Linear(self.body.features_dim, ACTIONS)

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        return self.head(self.body(obs / 255))


class Player:
    """Plays a few games at once, with its own rate of exploration."""

    def __init__(self, number: int) -> None:
        self.epsilon, self.rng = 0.4 ** (1 + number % 8), np.random.default_rng(number)
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        gymnasium.register_envs(ale_py)
        env = make_atari_env(f"{GAME}NoFrameskip-v4", ENVS_AN_ACTOR, number * ENVS_AN_ACTOR)
        self.env = VecTransposeImage(VecFrameStack(env, 4))
        self.obs, self.q = self.env.reset(), QNetwork().requires_grad_(False)

    def play(self, weights: dict[str, torch.Tensor]) -> dict[str, np.ndarray]:
        """Returns some steps as one batch, in which the environments take turns."""
        self.q.load_state_dict(weights)
        steps = [self.step() for _ in range(STEPS_A_WRITE)]
        return {key: np.concatenate([step[key] for step in steps]) for key in steps[0]}

    def step(self) -> dict[str, np.ndarray]:
        obs, explores = self.obs, self.rng.random(ENVS_AN_ACTOR) < self.epsilon
        greedy = self.q(torch.from_numpy(obs)).argmax(dim=1).numpy()
        action = np.where(explores, self.rng.integers(ACTIONS, size=ENVS_AN_ACTOR), greedy)
        self.obs, reward, done, infos = self.env.step(action)
        next_obs = deepcopy(self.obs)
        for env in np.flatnonzero(done):
            next_obs[env] = infos[env]["terminal_observation"]
        return {"obs": obs, "next_obs": next_obs, "action": action, "reward": reward, "done": done}
