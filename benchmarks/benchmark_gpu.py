"""A sample's time until its tensors are ready on a GPU, beside SB3's and an uncompressed tensor's.

    python benchmarks/benchmark_gpu.py [--workloads MsPacman Crafter] [--json results.json]

The default workloads need no emulator: 500 recorded steps of MsPacman, played again and again, and
two made-up scenes of `torchxb check`. Any of harness/workload.py may be named too.
benchmark_training.py with --device times whole runs of DQN and PPO on a GPU.
"""

from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np
import torch

from benchmark_devices import SMALL_RECORDING
from harness.measure import argument_parser, steady_timing, write_json
from harness.workload import Playback, stacked, transitions, workload
from torchxb._cli.check import speed
from torchxb._cli.check.scenes import SCENES
from torchxb._cli.check.setups import Setup, setups_of
from torchxb._cli.machine import device_argument, devices
from torchxb._delivery.device import choice

REPLAYED = "MsPacman, replayed"
WORKLOADS = REPLAYED, "drawn colour", "filmed colour"
MOST_STEPS, ROUNDS = 5_000, 150


def contestants(device: torch.device, is_thorough: bool) -> list[Setup]:
    """The default back end in each of its ways, and if `is_thorough` one way of each other."""
    names = [n for n in ("triton", "metal", "nvcomp", "torch") if choice.is_present(n, device)]
    for name in names:
        choice.require(name, device)
    best, *others = names
    if choice.has_fetch(best, device) and (problem := choice.diagnose_fetch(best, device)):
        raise RuntimeError(f"{best} cannot fetch: {problem}")
    setups = [*setups_of(best, device), *setups_of("native", device)]
    return setups + [setups_of(name, device)[0] for name in others if is_thorough]


def load(name: str) -> speed.Workload:
    if name in SCENES:
        return speed.made_up(name)
    if name == REPLAYED:
        env, steps = stacked(Playback(SMALL_RECORDING)), MOST_STEPS
        laps = (transitions(env, min(500, steps - done)) for done in range(0, steps, 500))
        played = chain.from_iterable(laps)
    else:
        env, steps = workload(name)
        played = transitions(env, steps := min(steps, MOST_STEPS))
    return speed.Workload(env.observation_space, env.action_space, env.num_envs, steps, played)


def beside_sb3(calls: dict[str, speed.Call], device: torch.device) -> dict[str, speed.Times]:
    """SB3's turn empties the caches, so each buffer takes turns with it alone."""
    rows: dict[str, speed.Times] = {}
    for name in list(calls)[1:]:
        pair = {"SB3": calls["SB3"], name: calls[name]}
        theirs, ours = speed.wall_times(pair, device, ROUNDS).values()
        rows.setdefault("SB3", theirs)
        rows[name] = ours | {"speedup": theirs["ready"] / ours["ready"]}
    return rows


def profiles(calls: dict[str, speed.Call], device: torch.device) -> dict[str, speed.Times]:
    return {name: speed.device_times(call, device) for name, call in calls.items()}


def measure(
    name: str, setups: list[Setup], device: torch.device, how: Callable[..., Any]
) -> dict[str, dict[str, speed.Times]]:
    """By call and buffer. It raises rather than give the times of one way another's name."""
    contest = speed.Contest(load(name), setups, device)
    results = {call: how(by_buffer, device) for call, by_buffer in contest.calls.items()}
    contest.confirm()
    return results


def main(arguments: list[str] | None = None) -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--device", type=device_argument, default=[*devices(), "cuda"][1])
    parser.add_argument("--workloads", nargs="+", default=WORKLOADS)
    args = parser.parse_args(arguments)
    steady_timing()
    np.random.seed(0)
    device, workloads = choice.resolved(args.device), dict[str, Any]()
    results = {"device": devices().get(str(device), device.type), "workloads": workloads}
    # The profiler slows every later launch, so it comes last.
    for how in [beside_sb3, profiles] if speed.can_profile(device) else [beside_sb3]:
        for name in args.workloads:
            setups = contestants(device, is_thorough=name == args.workloads[0])
            for call, rows in measure(name, setups, device, how).items():
                saved = workloads.setdefault(name, {}).setdefault(call, {})
                for label, row in rows.items():
                    saved.setdefault(label, {}).update(row)
                    figures = ", ".join(f"{part} {value:,.1f}" for part, value in row.items())
                    print(f"{name:18} {call:12} {label:26} {figures}", flush=True)
            write_json(args.json, results, "triton", "nvidia-libnvcomp-cu13")


if __name__ == "__main__":
    main()
