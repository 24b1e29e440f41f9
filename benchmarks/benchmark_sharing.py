"""A shared TensorBuffer on MsPacman: an actor's speed, the bytes an item, and the owner's calls.

python benchmarks/benchmark_sharing.py [--json results.json]
"""

import multiprocessing
from collections.abc import Callable
from functools import partial
from itertools import cycle
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np

import torchxb
from harness.items import Items, batches_of, joined
from harness.measure import argument_parser, in_long_turns, steady_timing, write_json
from harness.workload import N_ENVS

STEPS, STEPS_A_CALL, ROUNDS = 4_000, 20, 7
FORK = multiprocessing.get_context("fork")


def one_environment() -> Items:
    batches = batches_of("MsPacman", STEPS, 50)
    return joined([{name: a[::N_ENVS].copy() for name, a in batch.items()} for batch in batches])


def calls_of(items: Items, size: int) -> list[Items]:
    return [{name: a[at : at + size] for name, a in items.items()} for at in range(0, STEPS, size)]


def start_actor(write: Callable[[Any], Any], calls: list[Any]) -> Any:
    """Forks an actor. It starts to write when this returns, so the fork is not timed."""
    ready = FORK.Barrier(2)

    def act() -> None:
        ready.wait()
        for call in calls:
            write(call)

    actor = FORK.Process(target=act)
    actor.start()
    ready.wait()
    return actor


def through_a_queue(calls: list[Items], ring: Items) -> float:
    """Items a second. The queue holds a few batches, so that the two ends work at once."""
    queue = FORK.Queue(8)
    actor, start = start_actor(queue.put, calls), perf_counter()
    for number in range(len(calls)):
        at = number * STEPS_A_CALL % STEPS
        for name, array in queue.get().items():
            ring[name][at : at + STEPS_A_CALL] = array
    seconds = perf_counter() - start
    actor.join()
    return len(calls) * STEPS_A_CALL / seconds


def through_a_shared_buffer(calls: list[Items], buffer: torchxb.TensorBuffer) -> float:
    finished = FORK.Event()
    actor = start_actor(lambda call: buffer.extend(call) if call else finished.set(), [*calls, {}])
    start = perf_counter()
    finished.wait()
    seconds = perf_counter() - start
    actor.join()
    return len(calls) * STEPS_A_CALL / seconds


def actor_speed(items: Items) -> dict[str, float]:
    calls = calls_of(items, STEPS_A_CALL)
    ways = {
        "queue": partial(through_a_queue, calls, {name: a.copy() for name, a in items.items()}),
        "torchxb": partial(through_a_shared_buffer, calls, torchxb.TensorBuffer(STEPS).share()),
    }
    rounds = [{name: way() for name, way in ways.items()} for _ in range(ROUNDS)]
    return {name: median(each[name] for each in rounds) for name in ways}


def bytes_an_item(steps: list[Items]) -> dict[str, float]:
    local, shared = torchxb.TensorBuffer(STEPS), torchxb.TensorBuffer(STEPS).share()
    start_actor(shared.add, steps).join()
    for step in steps:
        local.add(step)
    buffers = {"local": local, "shared": shared}
    return {name: buffer.stats().held_bytes / len(buffer) for name, buffer in buffers.items()}


def owner_times(steps: list[Items]) -> dict[str, dict[str, float]]:
    buffers = {"local": torchxb.TensorBuffer(STEPS), "shared": torchxb.TensorBuffer(STEPS).share()}

    def adder(buffer: torchxb.TensorBuffer) -> Callable[[], Any]:
        endless = cycle(steps)
        return lambda: buffer.add(next(endless))

    adds = {name: adder(buffer) for name, buffer in buffers.items()}
    samples = {name: partial(buffer.sample, 32) for name, buffer in buffers.items()}
    return {"add": in_long_turns(adds, 100, 200), "sample(32)": in_long_turns(samples, 20, 200)}


def measure() -> dict[str, Any]:
    items = one_environment()
    steps = [{name: np.asarray(a[at]) for name, a in items.items()} for at in range(STEPS)]
    return {
        "items_a_second": actor_speed(items),
        "bytes_an_item": bytes_an_item(steps),
        "owner_microseconds": owner_times(steps),
    }


def main() -> None:
    args = argument_parser(__doc__).parse_args()
    steady_timing()
    results = measure()
    rows = {name: results[name] for name in ("items_a_second", "bytes_an_item")}
    for name, figures in (rows | results["owner_microseconds"]).items():
        first, second = figures.values()
        described = ", ".join(f"{way} {figure:,.1f}" for way, figure in figures.items())
        print(f"{name:16}{described}: {second / first:.2f}x")
    write_json(args.json, results)


if __name__ == "__main__":
    main()
