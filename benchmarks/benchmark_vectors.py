"""Small observations beside SB3 and rlox, then n-step and HER on images.

python benchmarks/benchmark_vectors.py [--vectors-only] [--json results.json]
"""

from collections.abc import Iterator
from functools import partial
from itertools import count
from types import SimpleNamespace
from typing import Any

import numpy as np
import rlox
import stable_baselines3
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers as stock

import torchxb.sb3
from harness.measure import (
    argument_parser,
    in_fresh_process,
    in_long_turns,
    resident_bytes,
    steady_timing,
    take_turns,
    write_json,
)
from harness.workload import transitions, workload

CONTESTANTS = {"sb3": stock, "torchxb": torchxb.sb3}
OBSERVATION, ACTION = spaces.Box(-np.inf, np.inf, (17,)), spaces.Box(-1, 1, (6,))
CAPACITY, GAMMA, LAMBDA = 100_000, 0.99, 0.95
GAME, TIMED_IMAGES = "MsPacman", 10_000

Figures = dict[str, float]


def time_vector_replay() -> dict[str, Figures]:
    rng = np.random.default_rng(0)
    obs, next_obs = rng.standard_normal((2, 1, *OBSERVATION.shape), np.float32)
    action = rng.standard_normal((1, *ACTION.shape), np.float32)
    step = obs, next_obs, action, np.ones(1, np.float32), np.zeros(1, bool), [{}]
    buffers = {
        name: module.ReplayBuffer(CAPACITY, OBSERVATION, ACTION, device="cpu")
        for name, module in CONTESTANTS.items()
    }
    rust = rlox.ReplayBuffer(CAPACITY, *OBSERVATION.shape, *ACTION.shape)
    adds = {name: partial(buffer.add, *step) for name, buffer in buffers.items()}
    adds["rlox"] = partial(rust.push, obs[0], action[0], 1.0, False, False, next_obs[0])
    in_long_turns(adds, CAPACITY, 1)  # the first lap pays for page faults

    seeds = count()

    def sample_rlox() -> list[torch.Tensor]:
        batch = rust.sample(256, next(seeds))
        names = "obs", "actions", "next_obs", "terminated", "rewards"
        return [torch.from_numpy(batch[name]) for name in names]

    samples = {name: partial(buffer.sample, 256) for name, buffer in buffers.items()}
    return {
        "sample(256)": in_long_turns(samples | {"rlox": sample_rlox}, 10, 300),
        "add": in_long_turns(adds, 200, 300),
    }


def time_gae(steps: int, n_envs: int) -> Figures:
    rng = np.random.default_rng(0)
    rewards, values = rng.standard_normal((2, steps, n_envs), np.float32)
    starts = (rng.random((steps, n_envs)) < 0.01).astype(np.float32)
    last_values, last_dones = torch.zeros(n_envs, 1), np.zeros(n_envs, bool)
    calls = {}
    for name, module in CONTESTANTS.items():
        buffer = module.RolloutBuffer(steps, OBSERVATION, ACTION, "cpu", LAMBDA, GAMMA, n_envs)
        buffer.rewards[:], buffer.values[:], buffer.episode_starts[:] = rewards, values, starts
        calls[name] = partial(buffer.compute_returns_and_advantage, last_values, last_dones)
    sb3 = in_long_turns({"sb3": calls.pop("sb3")}, 1, 30)  # long enough to cool the others' caches

    # rlox gets its own layout and dtypes ready made, and the quickest of its functions counts.
    dones = np.vstack([starts[1:], last_dones])
    singles = [array.T.ravel() for array in (rewards, values, dones, last_values.numpy())]
    doubles = [array.astype(np.float64) for array in singles]
    theirs = {
        "float32": partial(rlox.compute_gae_batched_f32, *singles, steps, GAMMA, LAMBDA),
        "float64": partial(rlox.compute_gae_batched, *doubles, steps, GAMMA, LAMBDA),
    }
    if n_envs == 1:
        theirs["single"] = partial(rlox.compute_gae, *doubles[:3], 0.0, GAMMA, LAMBDA)
    times = in_long_turns(calls | theirs, 20, 200)
    return sb3 | {"torchxb": times["torchxb"], "rlox": min(times[name] for name in theirs)}


def with_goals(steps: Iterator[tuple[Any, ...]]) -> Iterator[tuple[Any, ...]]:
    """The achieved goal is the newest frame, and the desired one the last of the life before."""
    desired = None
    for obs, next_obs, action, reward, done, infos in steps:
        if desired is None:
            desired = obs[:, -1:].copy()
        observed = [
            {"observation": stack, "achieved_goal": stack[:, -1:], "desired_goal": desired}
            for stack in (obs, next_obs)
        ]
        yield *observed, action, reward, done, infos
        desired[done] = next_obs[done, -1:]


def sparse_rewards(_: str, achieved: Any, desired: Any, infos: Any, indices: Any) -> list[Any]:
    return [-(achieved != desired).any(axis=(1, 2, 3)).astype(np.float32)]


def image_buffer(cls: type, env: Any, capacity: int, goals: bool) -> Any:
    space = env.observation_space
    if goals:
        frame = spaces.Box(0, 255, (1, *space.shape[1:]), np.uint8)
        space = spaces.Dict(observation=space, achieved_goal=frame, desired_goal=frame)
    is_her = issubclass(cls, stable_baselines3.HerReplayBuffer)
    rewards = {"env": SimpleNamespace(env_method=sparse_rewards)} if is_her else {}
    return cls(capacity, space, env.action_space, device="cpu", n_envs=env.num_envs, **rewards)


def fill(buffers: list[Any], env: Any, steps: int, goals: bool) -> None:
    played = transitions(env, steps)
    for transition in with_goals(played) if goals else played:
        for buffer in buffers:
            buffer.add(*transition)


def bytes_a_transition(cls: type, goals: bool) -> float:
    env, steps = workload(GAME)
    fill([image_buffer(cls, env, 400, goals)], env, 100, goals)  # pages in the code
    before = resident_bytes()
    buffer = image_buffer(cls, env, steps * env.num_envs, goals)
    fill([buffer], env, steps, goals)
    return (resident_bytes() - before) / (steps * env.num_envs)


def measure_images(label: str, theirs: type, goals: bool) -> dict[str, Figures]:
    ours = getattr(torchxb.sb3, theirs.__name__)
    sizes = {"torchxb": ours, "torchxb's ReplayBuffer": torchxb.sb3.ReplayBuffer}
    memory = {name: in_fresh_process(bytes_a_transition, cls, goals) for name, cls in sizes.items()}
    env, _ = workload(GAME)
    classes = {"sb3": theirs, "torchxb": ours}
    buffers = {name: image_buffer(cls, env, TIMED_IMAGES, goals) for name, cls in classes.items()}
    fill(list(buffers.values()), env, TIMED_IMAGES // env.num_envs, goals)
    results = {}
    for size, rounds in (32, 300), (256, 50):
        calls = {name: partial(buffer.sample, size) for name, buffer in buffers.items()}
        results[f"{label} sample({size})"] = take_turns(calls, rounds)
    return results | {f"{label} bytes a transition": memory}


def report(results: dict[str, Figures]) -> dict[str, Figures]:
    for label, figures in results.items():
        cells = [
            f"{name} {value:,.1f}" + f" ({value / figures['torchxb']:.2f}x)" * (name != "torchxb")
            for name, value in figures.items()
        ]
        print(f"{label:28}", " | ".join(cells), flush=True)
    return results


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--vectors-only", action="store_true", help="leave out n-step and HER")
    args = parser.parse_args()
    steady_timing()

    print("Microseconds a call, or bytes; in brackets, as a multiple of torchxb's")
    results = report(time_vector_replay())
    results |= report({"GAE, 2048 steps of 1 env": time_gae(2048, 1)})
    results |= report({"GAE, 128 steps of 8 envs": time_gae(128, 8)})
    if not args.vectors_only:
        results |= report(measure_images("n-step", stock.NStepReplayBuffer, goals=False))
        results |= report(measure_images("HER", stable_baselines3.HerReplayBuffer, goals=True))
    write_json(args.json, {"figures": results}, "rlox")


if __name__ == "__main__":
    main()
