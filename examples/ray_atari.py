"""Several Atari actors feed one DQN learner through a ShardedBuffer, on a local Ray.

    python examples/ray_atari.py [--actors 3] [--shards 2] [--updates 200] [--device cpu]

On a cluster, connect with `ray.init(address=...)` in place of `local_ray()`.
"""

import argparse
from copy import deepcopy
from itertools import islice
from typing import Any

import ale_py
import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.common.vec_env import VecFrameStack, VecTransposeImage
from torch import nn

import torchxb
from local_ray import local_ray
from prioritized_dqn import td_errors

GAME, ACTIONS, ENVS_AN_ACTOR, STEPS_A_WRITE, WRITES_A_TURN = "MsPacman", 9, 2, 25, 4


class QNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = NatureCNN(spaces.Box(0, 255, (4, 84, 84), np.uint8))
        self.head = nn.Linear(self.body.features_dim, ACTIONS)

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        return self.head(self.body(obs / 255))


class Player:
    """Plays with its own rate of exploration, and encodes what it sees in its own process."""

    def __init__(self, buffer: Any, seed: int, epsilon: float) -> None:
        self.buffer, self.epsilon, self.rng = buffer, epsilon, np.random.default_rng(seed)
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        gymnasium.register_envs(ale_py)
        env = make_atari_env(f"{GAME}NoFrameskip-v4", ENVS_AN_ACTOR, seed * ENVS_AN_ACTOR)
        self.env = VecTransposeImage(VecFrameStack(env, 4))
        self.obs, self.q = self.env.reset(), QNetwork().requires_grad_(False)

    def play(self, weights: dict[str, torch.Tensor]) -> None:
        self.q.load_state_dict(weights)
        for _ in range(WRITES_A_TURN):
            steps = [self.step() for _ in range(STEPS_A_WRITE)]
            self.buffer.extend({key: np.concatenate([s[key] for s in steps]) for key in steps[0]})

    def step(self) -> dict[str, np.ndarray]:
        obs, explores = self.obs, self.rng.random(ENVS_AN_ACTOR) < self.epsilon
        greedy = self.q(torch.from_numpy(obs)).argmax(dim=1).numpy()
        action = np.where(explores, self.rng.integers(ACTIONS, size=ENVS_AN_ACTOR), greedy)
        self.obs, reward, done, infos = self.env.step(action)
        next_obs = deepcopy(self.obs)
        for env in np.flatnonzero(done):
            next_obs[env] = infos[env]["terminal_observation"]
        return {"obs": obs, "next_obs": next_obs, "action": action, "reward": reward, "done": done}


def train(actors: int, shards: int, updates: int, device: str) -> torchxb.Stats:
    import ray

    from torchxb.ray import ShardedBuffer

    buffer = ShardedBuffer(1_000_000, shards=shards, streams=ENVS_AN_ACTOR, device=device)
    players = [ray.remote(Player).remote(buffer, n, 0.4 ** (1 + n % 8)) for n in range(actors)]
    q = QNetwork().to(device)
    target, optimizer = deepcopy(q), torch.optim.Adam(q.parameters(), 1e-4)

    def start(player: Any) -> Any:
        return player.play.remote({name: value.cpu() for name, value in q.state_dict().items()})

    playing = {start(player): player for player in players}
    ray.wait(list(playing), num_returns=actors)  # something to learn from
    for update, batch in enumerate(islice(buffer.batches(32), updates), 1):
        loss = td_errors(q, target, batch).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        for finished in ray.wait(list(playing), num_returns=actors, timeout=0)[0]:
            ray.get(finished)  # raises if the player did
            player = playing.pop(finished)
            playing[start(player)] = player
        if update % 50 == 0:
            target.load_state_dict(q.state_dict())
            print(f"update {update:,}: loss {loss.item():.4f}, {len(buffer):,} transitions")
    ray.get(list(playing))
    return buffer.stats()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--actors", type=int, default=3)
    parser.add_argument("--shards", type=int, default=2)
    parser.add_argument("--updates", type=int, default=200)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    with local_ray(cpus=args.actors):
        print(train(args.actors, args.shards, args.updates, args.device))
