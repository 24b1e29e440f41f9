"""The buffer's seconds in training, apart from the wall clock, on the real emulator.

    python benchmarks/benchmark_training.py [--device cuda --buffers SB3 torchxb]

The two runs are sb3-extra-buffers' examples, shortened, with one torch thread.
"""

import hashlib
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
import torch
from sb3_extra_buffers import compressed
from stable_baselines3 import DQN, PPO
from stable_baselines3.common import buffers as stock
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnv, VecTransposeImage

import torchxb.sb3
from harness.measure import (
    argument_parser,
    in_fresh_process,
    microseconds,
    steady_timing,
    write_json,
)
from harness.peers import extra_buffers_options, sb3_style
from harness.workload import Playback, atari_env, recording, stacked, transitions
from torchxb._cli.machine import devices
from torchxb._delivery.device.choice import resolved

CLASSES = {
    "SB3": (stock.RolloutBuffer, stock.ReplayBuffer),
    "sb3-extra rle-jit": (compressed.CompressedRolloutBuffer, compressed.CompressedReplayBuffer),
    "torchxb": (torchxb.sb3.RolloutBuffer, torchxb.sb3.ReplayBuffer),
}
RECORDED_STEPS = 25_000


class Stopwatch:
    """Adds up the time spent in a buffer's methods."""

    def __init__(self, buffer: Any) -> None:
        self.seconds = 0.0
        for name in ("reset", "add", "sample", "compute_returns_and_advantage"):
            if hasattr(buffer, name):
                setattr(buffer, name, partial(self._call, getattr(buffer, name)))
        if hasattr(buffer, "get"):
            buffer.get = partial(self._iterate, buffer.get)

    def _call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        start = perf_counter()
        result = method(*args, **kwargs)
        self.seconds += perf_counter() - start
        return result

    def _iterate(self, get: Callable[..., Iterator[Any]], *args: Any) -> Iterator[Any]:
        batches = get(*args)
        while (batch := self._call(next, batches, None)) is not None:
            yield batch


def options(contestant: str, env: VecEnv) -> dict[str, Any]:
    return extra_buffers_options(env, "rle-jit") if contestant.startswith("sb3-extra") else {}


def warm_up(model: Any, buffer: Any, options: dict[str, Any]) -> None:
    """Uses a small buffer of the same class, so that no compiler runs while the clock does."""
    env, state = model.env, np.random.get_state()
    small, zeros = sb3_style(type(buffer), env, env.num_envs, **options), torch.zeros(env.num_envs)
    obs = np.zeros((env.num_envs, *env.observation_space.shape), np.uint8)
    if isinstance(model, PPO):
        while not small.full:
            small.add(obs, *[zeros.numpy()] * 3, zeros, zeros)
        next(small.get())
    else:
        small.add(obs, obs, *[zeros.numpy()] * 3, [{}])
        small.sample(1)
    np.random.set_state(state)


def learn(model: Any, buffer: Any, steps: int) -> dict[str, Any]:
    stopwatch = Stopwatch(buffer)
    wall = microseconds(model.learn, steps) / 1e6
    weights = torch.nn.utils.parameters_to_vector(model.policy.parameters()).numpy(force=True)
    digest = hashlib.sha256(weights.tobytes()).hexdigest()[:12]
    return {"wall_seconds": wall, "buffer_seconds": stopwatch.seconds, "weights": digest}


def run_ppo(contestant: str, steps: int, device: str = "cpu") -> dict[str, Any]:
    env = VecTransposeImage(atari_env("Pong", 8))
    model = PPO(
        "CnnPolicy",
        env,
        learning_rate=LinearSchedule(2.5e-4, 0, 1),
        clip_range=LinearSchedule(0.1, 0, 1),
        n_steps=128,
        batch_size=256,
        n_epochs=4,
        ent_coef=0.01,
        gae_lambda=0.9,
        policy_kwargs={"normalize_images": False},
        rollout_buffer_class=CLASSES[contestant][0],
        rollout_buffer_kwargs=options(contestant, env),
        device=device,
        seed=0,
    )
    warm_up(model, model.rollout_buffer, options(contestant, env))
    return learn(model, model.rollout_buffer, steps)


def run_dqn(contestant: str, steps: int, size: int, device: str = "cpu") -> dict[str, Any]:
    """The steps before learning starts, which are random, come from a recording."""
    env = stacked(atari_env("MsPacman", 1))
    model = DQN(
        "CnnPolicy",
        env,
        learning_rate=1e-4,
        buffer_size=size,
        learning_starts=0,
        batch_size=32,
        train_freq=4,
        target_update_interval=1_000,
        exploration_fraction=0.1,
        exploration_final_eps=0.01,
        replay_buffer_class=CLASSES[contestant][1],
        replay_buffer_kwargs=options(contestant, env),
        device=device,
        seed=0,
    )
    warm_up(model, model.replay_buffer, options(contestant, env))
    playback, filling = stacked(Playback(recording("MsPacman", 1, RECORDED_STEPS))), 0.0
    playback.action_space = env.action_space
    for done in range(0, size, RECORDED_STEPS):
        for transition in transitions(playback, min(RECORDED_STEPS, size - done)):
            filling += microseconds(model.replay_buffer.add, *transition) / 1e6
    return {"fill_seconds": filling, **learn(model, model.replay_buffer, steps)}


def time_ppo_iteration() -> dict[str, float]:
    """The buffer alone: reset, 128 adds of 8 envs, returns, 4 epochs of 256. Pong, stacked."""
    steady_timing()
    env = stacked(Playback(recording("Pong", 8, 128 * 11)))
    values = torch.rand(env.num_envs)

    def iterate(buffer: Any, rollout: list[tuple[Any, ...]]) -> None:
        buffer.reset()
        for obs, _, action, reward, done, _ in rollout:
            buffer.add(obs, action, reward, done, values, values)
        buffer.compute_returns_and_advantage(values, done)
        for _ in range(4):
            deque(buffer.get(256), 1)  # a batch lives until the next is made, as in training

    buffers = {name: sb3_style(CLASSES[name][0], env, 128) for name in ("SB3", "torchxb")}
    steps = transitions(env, 128 * 11)
    times = [
        {name: microseconds(iterate, buffer, rollout) for name, buffer in buffers.items()}
        for rollout in iter(lambda: list(islice(steps, 128)), [])
    ]
    return {name: median(turn[name] for turn in times) for name in buffers}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--ppo-steps", type=int, default=6 * 1024)
    parser.add_argument("--dqn-steps", type=int, default=1_200)
    parser.add_argument("--dqn-buffer", type=int, default=100_000)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--buffers", nargs="+", default=CLASSES, choices=CLASSES)
    args = parser.parse_args()
    torch.backends.cudnn.deterministic = True  # or no two runs would end in the same weights
    torch.set_num_threads(1)

    results: dict[str, Any] = {}
    if args.device == "cpu":  # In another process, so that training keeps the allocator as it is.
        iteration = results["ppo_iteration"] = in_fresh_process(time_ppo_iteration)
        times = (f"{name} {us / 1e3:.1f} ms" for name, us in iteration.items())
        print("PPO iteration:", ", ".join(times))
    results["runs"] = {}
    results["device"] = devices().get(str(resolved(torch.device(args.device))), args.device)
    runs = {
        "PPO": (run_ppo, {"steps": args.ppo_steps}),
        "DQN": (run_dqn, {"steps": args.dqn_steps, "size": args.dqn_buffer}),
    }
    for algorithm, (run, settings) in runs.items():
        if settings["steps"]:
            rows = {}
            if args.device != "cpu":  # The first run on a GPU loads libraries and compiles kernels.
                run("torchxb", **dict.fromkeys(settings, 1024), device=args.device)
            for name in args.buffers:
                row = rows[name] = run(name, **settings, device=args.device)
                print(
                    f"{algorithm} {name:18} buffer {row['buffer_seconds']:.3f} s of "
                    f"{row['wall_seconds']:.1f} s, weights {row['weights']}",
                    flush=True,
                )
            results["runs"][algorithm] = {**settings, "buffers": rows}
    write_json(args.json, results, "sb3-extra-buffers", "numba", "ale-py")


if __name__ == "__main__":
    main()
