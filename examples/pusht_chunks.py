"""Behaviour cloning with action chunks on PushT, from a scripted policy's recording.

    pip install gym-pusht
    python examples/pusht_chunks.py
    python examples/pusht_chunks.py --episodes 2000 --updates 100000 --device cuda

Each step is stored once. `sample_around` makes the stacks of two frames and the chunks of 16
actions when a batch is read, and marks the actions that lie past an episode's end.

The script nearly always solves the task. A few minutes on a CPU teach its clone only the rough
shape of the moves: after 100 episodes and 1,500 updates it covers about a tenth of the goal.
"""

import argparse
from collections import deque
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import nn

import torchxb

CHUNK, ACTIONS_USED = 16, 4  # The policy predicts a chunk, plays its first few, and looks again.
OFFSETS = {"pixels": [-1, 0], "position": 0, "action": range(CHUNK)}
TABLE, STRIDE = 512, 64  # in the environment's units: the table's width, and a usual move

# The block in its own frame is a bar and a stem, each given by its centre and half its size.
PARTS, HALVES = np.array([[0, 15], [0, 75]]), np.array([[60, 15], [15, 45]])
CENTRE, INERTIA, RADIUS = np.array([0, 45]), 3000, 15  # The radius is the pusher's.
# Where the script may touch the block, and which way it then pushes.
PUSHES = np.array(
    [(x, 0, 0, 1) for x in (-50, 0, 50)]
    + [(0, 120, 0, -1), (-50, 30, 0, -1), (50, 30, 0, -1)]
    + [(side * x, y, -side, 0) for side in (-1, 1) for x, y in ((60, 15), (15, 60), (15, 110))]
)


def rotation(angle: float) -> np.ndarray:
    return np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])


def scripted_action(info: dict[str, Any]) -> np.ndarray:
    """Picks the push that best moves the block to its goal, goes round to it, and pushes."""
    (*place, angle), (*goal, goal_angle) = info["block_pose"], info["goal_pose"]
    to_table = rotation(angle)
    pusher = (info["pos_agent"] - place) @ to_table
    error = (goal + rotation(goal_angle) @ CENTRE - place) @ to_table - CENTRE
    turn = (goal_angle - angle + np.pi) % (2 * np.pi) - np.pi

    points, ways = PUSHES[:, :2], PUSHES[:, 2:]
    torques = (points - CENTRE)[:, 0] * ways[:, 1] - (points - CENTRE)[:, 1] * ways[:, 0]
    gains = (ways @ error + torques * turn) / np.sqrt(1 + torques**2 / INERTIA)
    starts = points - (RADIUS + 8) * ways
    distances = np.linalg.norm(starts - pusher, axis=1)
    best = np.argmax(gains * (1 + 2 * np.exp(-distances / 40)))  # A near push is worth more.

    path = np.linspace(pusher, starts[best], 12)[2:, None]
    clearance = np.linalg.norm(np.maximum(abs(path - PARTS) - HALVES, 0), axis=-1).min()
    if distances[best] < 16:
        target = points[best] + (np.clip(gains[best] / 2, 1, 25) - RADIUS) * ways[best]
    elif clearance > RADIUS - 1:
        target = starts[best]
    else:
        here, there = pusher - CENTRE, starts[best] - CENTRE
        side = np.sign(here[0] * there[1] - here[1] * there[0]) or 1
        reach = np.linalg.norm(here)
        target = CENTRE + rotation(side * 0.6 * min(1, reach / 100) ** 3) @ here * 120 / reach
    move = to_table @ (target - pusher)
    return info["pos_agent"] + move * min(1, STRIDE / (np.linalg.norm(move) + 1e-9))


def play(
    env: gymnasium.Env,
    act: Callable[[dict[str, Any], dict[str, Any]], np.ndarray],
    seed: int,
    buffer: torchxb.TensorBuffer | None = None,
) -> float:
    """Plays an episode, and returns its best reward: how much of the goal the block covered."""
    (obs, info), best, done = env.reset(seed=seed), 0.0, False
    while not done:
        action = act(obs, info).clip(0, TABLE).astype(np.float32)
        item = {"pixels": obs["pixels"], "position": np.float32(obs["agent_pos"]), "action": action}
        obs, reward, terminated, truncated, info = env.step(action)
        best, done = max(best, reward), terminated or truncated
        if buffer is not None:
            buffer.add(item | {"done": done})
    return best


class Policy(nn.Module):
    """Maps two frames and the pusher's position to the next `CHUNK` places to move to."""

    def __init__(self) -> None:
        super().__init__()
        layers = [nn.Conv2d(6, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU()]
        layers += [nn.Conv2d(64, 64, 3, 2), nn.ReLU(), nn.Flatten(), nn.LayerNorm(1024)]
        self.eye = nn.Sequential(*layers)
        self.head = nn.Sequential(nn.Linear(1026, 512), nn.ReLU(), nn.Linear(512, 2 * CHUNK))

    def forward(self, pixels: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        seen = self.eye(1 - pixels.permute(0, 1, 4, 2, 3).flatten(1, 2) / 255)
        moves = self.head(torch.cat([seen, position / TABLE * 2 - 1], 1)).view(-1, CHUNK, 2)
        return position[:, None] + STRIDE * moves


def chunk_error(policy: Policy, buffer: torchxb.TensorBuffer, batch_size: int) -> torch.Tensor:
    batch, is_pad = buffer.sample_around(batch_size, OFFSETS)
    errors = (policy(batch["pixels"], batch["position"]) - batch["action"]).abs()
    return errors[~is_pad["action"]].mean()


def play_cloned(env: gymnasium.Env, policy: Policy, device: str, seed: int) -> float:
    frames, planned = deque(maxlen=2), deque()

    @torch.no_grad()
    def act(obs: dict[str, Any], info: dict[str, Any]) -> np.ndarray:
        frames.append(torch.as_tensor(obs["pixels"], device=device))
        if not planned:  # At the first step the frame repeats, as it does in `sample_around`.
            position = torch.as_tensor(obs["agent_pos"], dtype=torch.float32, device=device)
            chunk = policy(torch.stack([frames[0], frames[-1]])[None], position[None])[0]
            planned.extend(chunk[:ACTIONS_USED].cpu().numpy())
        return planned.popleft()

    return play(env, act, seed)


def train(
    episodes: int, updates: int, trials: int, device: str
) -> tuple[float, float, list[float]]:
    """Returns the script's score, the clone's, and the error of each update."""
    torch.manual_seed(0)
    env = gymnasium.make("gym_pusht:gym_pusht/PushT-v0", obs_type="pixels_agent_pos")
    buffer = torchxb.TensorBuffer(None, device=device, seed=0)
    scores = [play(env, lambda _, info: scripted_action(info), n, buffer) for n in range(episodes)]
    print(buffer.stats())

    policy, errors = Policy().to(device), []
    optimizer = torch.optim.Adam(policy.parameters(), 3e-4)
    for update in range(1, updates + 1):
        optimizer.zero_grad()
        error = chunk_error(policy, buffer, 64)
        error.backward()
        optimizer.step()
        errors.append(error.item())
        if update % max(updates // 10, 1) == 0:
            print(f"update {update:,}: error {np.mean(errors[-20:]):.1f}", flush=True)
    cloned = [play_cloned(env, policy, device, episodes + n) for n in range(trials)]
    return float(np.mean(scores)), float(np.mean(cloned)), errors


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--episodes", type=int, default=200)
    parser.add_argument("--updates", type=int, default=5_000)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    scripted, cloned, _ = train(args.episodes, args.updates, 20, args.device)
    print(f"best coverage of the goal: script {scripted:.2f}, clone {cloned:.2f}")
