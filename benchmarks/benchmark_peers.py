"""Memory and speed beside SB3, sb3-extra-buffers, cpprb and TorchRL.

    python benchmarks/benchmark_peers.py
    python benchmarks/benchmark_peers.py --workloads MsPacman Crafter --peers cpprb

docs/benchmarks.md explains the method.
"""

import json
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import mean
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.vec_env import VecEnv

import torchxb
from harness.agent import GAME, trained_recording
from harness.measure import (
    argument_parser,
    in_forked_process,
    in_fresh_process,
    microseconds,
    resident_bytes,
    steady_timing,
    take_turns,
    write_json,
)
from harness.peers import CONTESTANTS, PACKAGES
from harness.scenes import SCENES, VECTORS
from harness.workload import (
    GAME_STEPS,
    GAMES,
    SCENE_STEPS,
    Playback,
    stacked,
    transitions,
    workload,
)
from torchxb_kernels import native

TRAINED = f"{GAME}-trained"
WORKLOADS = [*GAMES, TRAINED, *SCENES, *VECTORS]
SAMPLE_ROUNDS = {32: 400, 256: 80}
FEW_STEPS = 1_000


def load(name: str) -> tuple[VecEnv, int]:
    if name == TRAINED:
        return stacked(Playback(trained_recording()[0])), GAME_STEPS
    return workload(name)


def is_slow(contestant: str, name: str) -> bool:
    """Whether it gets fewer steps and rounds. These peers treat each observation alone."""
    if name in SCENES and contestant == "sb3-extra lz4":  # the closest peer
        return False
    return contestant.startswith("sb3-extra") or (contestant == "TorchRL" and name not in VECTORS)


def fill(contestant: str, env: VecEnv, steps: int) -> Any:
    buffer = CONTESTANTS[contestant](env, steps * env.num_envs)
    for transition in transitions(env, steps):
        buffer.add(*transition)
    return buffer


def bytes_per_transition(contestant: str, name: str) -> float:
    """Growth of the resident set, from before the buffer is made until it is full."""
    env, steps = load(name)
    is_atari = name not in SCENES | VECTORS
    if is_slow(contestant, name) or (is_atari and contestant != "torchxb"):
        steps = min(steps, FEW_STEPS)
    deque(transitions(env, 100), 0)  # the wrappers' own working memory
    # What a peer loads on first use is not held against it.
    kept = [] if contestant == "torchxb" else [fill(contestant, env, 10)]
    before = resident_bytes()
    kept.append(fill(contestant, env, steps))
    # A small buffer can fit in memory that the process had freed, and seem to take none.
    counted = kept[-1].stats().held_bytes if contestant == "torchxb" else 0
    return max(resident_bytes() - before, counted) / (steps * env.num_envs)


def measure_memory(contestants: list[str], name: str) -> dict[str, float]:
    def one(contestant: str) -> float:
        run = in_fresh_process if contestant == "torchxb" else in_forked_process
        return run(bytes_per_transition, contestant, name)

    with ThreadPoolExecutor(2) as pool:  # nothing is timed meanwhile
        return dict(zip(contestants, pool.map(one, contestants), strict=True))


def time_adds(
    env: VecEnv, buffers: dict[str, Any], laps: dict[str, int], most: int
) -> dict[str, float]:
    """The mean of at most `most` adds of each second lap. On the first, SB3 faults pages in."""
    times: dict[str, list[float]] = {contestant: [] for contestant in buffers}
    ends = {contestant: laps[contestant] + min(laps[contestant], most) for contestant in buffers}
    for step, transition in enumerate(transitions(env, max(ends.values(), default=0))):
        # Whoever goes later finds the observations in the cache.
        for contestant in sorted(buffers, reverse=step % 2 == 1):
            if step < ends[contestant]:
                times[contestant].append(microseconds(buffers[contestant].add, *transition))
    return {contestant: mean(taken[laps[contestant] :]) for contestant, taken in times.items()}


def floor(buffer: Any, size: int) -> Callable[[], Any]:
    """Merely writes a batch's observations: one from the cache, with the decoder's own stores."""
    space = buffer.observation_space
    raw = torchxb.TensorBuffer(1, codec="none")
    raw.add(dict.fromkeys(("obs", "next_obs"), space.sample()))
    store, rows = raw._store, np.zeros(size, np.int64)
    return lambda: store.decode(store.take(raw._ring.table.columns, (rows,)))


def time_samples(buffers: dict[str, Any], slow: list[str], size: int) -> dict[str, float]:
    calls = {contestant: partial(buffer.sample, size) for contestant, buffer in buffers.items()}
    slow_calls = {contestant: calls.pop(contestant) for contestant in slow}
    rounds = SAMPLE_ROUNDS[size]
    output = np.empty(2 * calls["torchxb"]().observations.nbytes, np.uint8)
    calls |= {"fill": partial(output.fill, 1), "floor": floor(buffers["torchxb"], size)}
    times = take_turns(calls, rounds)
    times["floor"] = min(times["floor"], times.pop("fill"))
    return times | take_turns(slow_calls, rounds // 10)


def time_threads(buffer: Any) -> dict[str, float]:
    def on(threads: int, call: Callable[[], Any]) -> None:
        torch.set_num_threads(threads)
        call()

    sample = partial(buffer.sample, 1024)
    calls = {"2 threads": partial(on, 2, sample), "floor": partial(on, 2, floor(buffer, 1024))}
    return take_turns(calls | {"1 thread": partial(on, 1, sample)}, 40)


def time_with_fresh_pages(name: str) -> dict[str, dict[str, float]]:
    steady_timing(fresh_pages=True)
    env, steps = load(name)
    buffers = {contestant: fill(contestant, env, steps // 2) for contestant in ("SB3", "torchxb")}
    return {f"sample({size})": time_samples(buffers, [], size) for size in SAMPLE_ROUNDS}


def measure_speed(contestants: list[str], name: str) -> dict[str, dict[str, float]]:
    env, length = load(name)
    slow = [contestant for contestant in contestants if is_slow(contestant, name)]
    laps = {c: (min(length, FEW_STEPS) if c in slow else length) // 2 for c in contestants}
    buffers = {c: CONTESTANTS[c](env, laps[c] * env.num_envs) for c in contestants}
    # The peers' long adds would empty the caches between the two short ones.
    peers = buffers.copy()
    pair = {contestant: peers.pop(contestant) for contestant in ("SB3", "torchxb")}
    return {
        "add": time_adds(env, pair, laps, length) | time_adds(env, peers, laps, SCENE_STEPS // 2),
        **{f"sample({size})": time_samples(buffers, slow, size) for size in SAMPLE_ROUNDS},
        **({"sample(1024)": time_threads(buffers["torchxb"])} if name in GAMES else {}),
    }


def show(name: str, measures: dict[str, dict[str, float]]) -> None:
    print(name)
    for measure, figures in measures.items():
        first, unit = next(iter(figures.values())), "B" if measure == "bytes" else "us"
        cells = [f"{who} {x:,.0f} {unit} ({first / x:.2f}x)" for who, x in figures.items()]
        print(f"  {measure:13}", " | ".join(cells), flush=True)


def main() -> None:
    peers = list(CONTESTANTS)[2:]
    parser = argument_parser(__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers, help="besides SB3")
    parser.add_argument("--no-memory", action="store_true", help="measure speed only")
    parser.add_argument("--update", action="store_true", help="keep the other figures in --json")
    parser.add_argument("--instruction-set", choices=native.instruction_sets())
    args = parser.parse_args()
    if args.update and not args.json:
        parser.error("--update needs --json")
    steady_timing()
    if args.instruction_set:
        native.use_instruction_set(args.instruction_set)

    contestants = ["SB3", "torchxb", *args.peers]
    results: dict[str, Any] = {"games": [], "scenes": [], "workloads": {}}
    if args.update:
        results = json.loads(args.json.read_text())
        del results["machine"]
    for name in args.workloads:
        speed = measure_speed(contestants, name)  # first, since it records what is missing
        memory = {} if args.no_memory else {"bytes": measure_memory(contestants, name)}
        results["workloads"][name] = results["workloads"].get(name, {}) | memory | speed
        show(name, memory | speed)
    measured = [name for name in WORKLOADS if name in results["workloads"]]
    results["workloads"] = {name: results["workloads"][name] for name in measured}
    results["games"] = [name for name in measured if name in GAMES]
    results["scenes"] = [name for name in measured if name in SCENES]
    if "MsPacman" in args.workloads:
        results["fresh_pages"] = in_fresh_process(time_with_fresh_pages, "MsPacman")
        show("MsPacman, with fresh pages for each batch", results["fresh_pages"])
    if TRAINED in args.workloads:
        results["agent"] = trained_recording()[1]
    write_json(args.json, results, *PACKAGES)


if __name__ == "__main__":
    main()
