"""`sample` and `add` on Crafter, alone and beside a Python thread that never waits.

    python benchmarks/benchmark_threads.py

Whenever a call lets go of the GIL, that thread keeps it for a switch interval, which is 5 ms. Times
are means, since a call that keeps the GIL is seldom slow, but then by that much.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import cycle
from time import perf_counter
from typing import Any

import torch
from stable_baselines3.common import buffers as stock

import torchxb.sb3
from harness.measure import argument_parser, steady_timing, write_json
from harness.peers import sb3_style
from harness.workload import N_ENVS, SCENE_STEPS, transitions, workload

CODECS = ("auto", "lz4", "zstd")
TURN_SECONDS = 0.05


@contextmanager
def busy_thread() -> Iterator[None]:
    is_running = True

    def spin() -> None:
        while is_running:
            pass

    thread = threading.Thread(target=spin)
    thread.start()
    try:
        yield
    finally:
        is_running = False
        thread.join()


def mean_microseconds(calls: dict[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """The buffers take turns, each calling for at least TURN_SECONDS."""
    seconds, counts = dict.fromkeys(calls, 0.0), dict.fromkeys(calls, 0)
    for _ in range(rounds):
        for name, call in calls.items():
            start = perf_counter()
            while (elapsed := perf_counter() - start) < TURN_SECONDS:
                call()
                counts[name] += 1
            seconds[name] += elapsed
    return {name: 1e6 * seconds[name] / counts[name] for name in calls}


def add_next(buffer: Any, steps: Iterator[tuple[Any, ...]]) -> None:
    buffer.add(*next(steps))


def measure(name: str, steps: int, rounds: int) -> dict[str, dict[str, dict[str, float]]]:
    env, _ = workload(name)
    added, size = list(transitions(env, steps)), steps * N_ENVS
    buffers = {"SB3": sb3_style(stock.ReplayBuffer, env, size)}
    buffers |= {c: sb3_style(torchxb.sb3.ReplayBuffer, env, size, codec=c) for c in CODECS}
    for buffer in buffers.values():
        for transition in added:
            buffer.add(*transition)
    calls = {
        "sample(256)": {key: partial(buffer.sample, 256) for key, buffer in buffers.items()},
        "sample(32)": {key: partial(buffer.sample, 32) for key, buffer in buffers.items()},
        "add": {key: partial(add_next, buffer, cycle(added)) for key, buffer in buffers.items()},
    }
    results = {}
    for company, context in (("alone", nullcontext), ("busy", busy_thread)):
        with context():
            results[company] = {call: mean_microseconds(calls[call], rounds) for call in calls}
    return results


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--threads", type=int, default=1, help="torch's, which torchxb follows")
    parser.add_argument("--rounds", type=int, default=10)
    args = parser.parse_args()
    steady_timing()
    torch.set_num_threads(args.threads)
    results = measure("Crafter", SCENE_STEPS, args.rounds)
    for company, calls in results.items():
        for call, times in calls.items():
            figures = "  ".join(f"{name} {time:7.0f} us" for name, time in times.items())
            print(f"{company:6}{call:12}{figures}")
    write_json(args.json, {"threads": args.threads, **results}, "lz4", "zstandard")


if __name__ == "__main__":
    main()
