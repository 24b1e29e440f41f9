"""Trains DQN on Ms. Pac-Man with TorchRL, and a replay buffer of a million steps.

    python examples/torchrl_dqn.py [--frames 20000]

Only the storage is torchxb's. Frames stay uint8 until the network scales them, since bytes compress
far better than floats.
"""

import argparse

import ale_py
import gymnasium
import torch
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation
from tensordict.nn import TensorDictSequential
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import TensorDictReplayBuffer
from torchrl.envs import GymWrapper, SerialEnv
from torchrl.modules import EGreedyModule, QValueActor
from torchrl.objectives import DQNLoss, HardUpdate

from torchxb.torchrl import CompressedStorage

ENVS, FRAMES_A_BATCH = 4, 16


def make_env() -> GymWrapper:
    gymnasium.register_envs(ale_py)
    game = AtariPreprocessing(gymnasium.make("MsPacmanNoFrameskip-v4"))
    return GymWrapper(FrameStackObservation(game, 4), categorical_action_encoding=True)


class QNetwork(nn.Module):
    def __init__(self, actions: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU()),
            *(nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten(-3)),
            *(nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, actions)),
        )

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.layers(pixels / 255)


def train(frames: int, storage: CompressedStorage, learning_starts: int = 2_000) -> QValueActor:
    torch.manual_seed(0)
    env = SerialEnv(ENVS, make_env)
    env.set_seed(0)
    spec, (key,) = env.action_spec_unbatched, env.observation_keys
    actor = QValueActor(QNetwork(spec.n), in_keys=[key], spec=spec)
    explore = EGreedyModule(spec, eps_end=0.01, annealing_num_steps=100_000)
    collector = Collector(
        env,
        TensorDictSequential(actor, explore),
        frames_per_batch=FRAMES_A_BATCH,
        total_frames=frames,
        auto_register_policy_transforms=False,
    )
    buffer = TensorDictReplayBuffer(storage=storage, batch_size=32)
    loss = DQNLoss(actor, action_space=spec, loss_function="smooth_l1")
    target = HardUpdate(loss, value_network_update_interval=1_000)
    optimizer = torch.optim.Adam(loss.parameters(), 1e-4)

    for batch in collector:
        buffer.extend(batch.reshape(-1))
        explore.step(FRAMES_A_BATCH)
        if len(buffer) >= learning_starts:
            optimizer.zero_grad()
            loss(buffer.sample())["loss"].backward()
            optimizer.step()
            target.step()
    collector.shutdown()
    return actor


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--frames", type=int, default=20_000, help="how many steps to collect")
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    storage = CompressedStorage(1_000_000)
    train(parser.parse_args().frames, storage)
    print(storage.stats())
