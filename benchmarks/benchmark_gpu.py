"""A sample's time until its tensors are ready on a GPU, beside SB3's.

    python benchmarks/benchmark_gpu.py [--workloads MsPacman Crafter] [--json results.json]

benchmark_training.py with --device times whole runs of DQN and PPO there.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from stable_baselines3.common import buffers as stock

import torchxb.sb3
from harness.measure import argument_parser, steady_timing, write_json
from harness.workload import N_ENVS, transitions, workload
from torchxb._cli.check.setups import Setup, setups_of
from torchxb._cli.check.speed import time_calls
from torchxb._cli.machine import device_argument, devices
from torchxb._delivery.device.choice import resolved, survey

WORKLOADS = "MsPacman", "Crafter", "PushT", "walker-walk"
MOST_STEPS, BATCHES, ROUNDS = 5_000, (32, 256), 150


def contestants(device: torch.device, is_thorough: bool) -> list[Setup]:
    """The default back end in each of its ways, and if `is_thorough` one way of each other."""
    best, *others = sorted(
        (name for name, problem in survey(device).items() if not problem),
        key=["triton", "metal", "nvcomp", "torch"].index,
    )
    setups = [*setups_of(best, device), Setup("native", "decoded")]
    return setups + [setups_of(name, device)[0] for name in others if is_thorough]


def measure(name: str, setups: list[Setup], device: torch.device) -> dict[str, Any]:
    env, steps = workload(name)
    steps = min(steps, MOST_STEPS)
    arguments = steps * N_ENVS, env.observation_space, env.action_space
    sb3, ours = stock.ReplayBuffer(*arguments, device, N_ENVS), {}
    for setup in setups:
        buffer = torchxb.sb3.ReplayBuffer(*arguments, n_envs=N_ENVS, **setup.options(device))
        setup.apply(buffer._store, device)
        ours[str(setup)] = buffer
    for transition in transitions(env, steps):
        for buffer in sb3, *ours.values():
            buffer.add(*transition)

    results: dict[str, Any] = {f"sample({batch})": {} for batch in BATCHES}
    for batch, (call, rows) in zip(BATCHES, results.items(), strict=True):
        for label, buffer in ours.items():
            # SB3's turn empties the caches, so each buffer takes turns with it alone.
            pair = {"SB3": partial(sb3.sample, batch), label: partial(buffer.sample, batch)}
            theirs, times = time_calls(pair, device, ROUNDS).values()
            rows.setdefault("SB3", theirs._asdict())
            rows[label] = times._asdict() | {"speedup": theirs.ready / times.ready}
        for label, row in rows.items():
            figures = ", ".join(f"{part} {value or 0:,.1f}" for part, value in row.items())
            print(f"{name:12} {call:12} {label:22} {figures}", flush=True)
    return results


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--device", type=device_argument, default=[*devices(), "cuda"][1])
    parser.add_argument("--workloads", nargs="+", default=WORKLOADS)
    args = parser.parse_args()
    steady_timing()
    np.random.seed(0)
    device = resolved(args.device)
    workloads = {
        name: measure(name, contestants(device, name == WORKLOADS[0]), device)
        for name in args.workloads
    }
    results = {"device": devices().get(str(device), device.type), "workloads": workloads}
    write_json(args.json, results, "triton", "nvidia-libnvcomp-cu13")


if __name__ == "__main__":
    main()
