"""ShardedBuffer's bytes on the wire, memory and speed on MsPacman.

python benchmarks/benchmark_ray.py [--json results.json]
"""

import pickle
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
import torch

import torchxb
from harness.items import Items, batches_of, joined
from harness.measure import argument_parser, in_long_turns, microseconds, steady_timing, write_json
from harness.workload import N_ENVS

SHARDS, STEPS = 2, 5_000
CAPACITY = STEPS * N_ENVS


class PlainShard:
    def __init__(self, like: Items) -> None:
        rows = CAPACITY // SHARDS
        self.arrays = {name: np.zeros((rows, *a.shape[1:]), a.dtype) for name, a in like.items()}
        self.count = 0

    def extend(self, batch: Items) -> None:
        rows = (self.count + np.arange(len(batch["obs"]))) % (CAPACITY // SHARDS)
        for name, array in self.arrays.items():
            array[rows] = batch[name]
        self.count += len(rows)

    def take(self, rows: np.ndarray) -> Items:
        return {name: array.take(rows, axis=0) for name, array in self.arrays.items()}


class PlainBuffer:
    """The same actors with plain arrays. It is spared putting a batch in random order."""

    def __init__(self, like: Items) -> None:
        import ray

        self.get, self.rng, self.writes = ray.get, np.random.default_rng(0), 0
        self.shards = [ray.remote(num_cpus=0)(PlainShard).remote(like) for _ in range(SHARDS)]

    def extend(self, batch: Items) -> None:
        self.writes += 1
        self.get(self.shards[self.writes % SHARDS].extend.remote(batch))

    def sample(self, n: int) -> dict[str, torch.Tensor]:
        counts = self.rng.multinomial(n, [1 / SHARDS] * SHARDS)
        rows = [self.rng.integers(CAPACITY // SHARDS, size=count) for count in counts]
        parts = self.get([s.take.remote(r) for s, r in zip(self.shards, rows, strict=True)])
        return {name: torch.from_numpy(array) for name, array in joined(parts).items()}


def wire_bytes(buffer: Any, action: Callable[[], Any]) -> int:
    """The pickled arguments and replies of all the calls to shards that `action` makes."""
    pool, sizes = buffer._pool, []

    def counting_call(*arguments: Any) -> Any:
        call = type(pool).call(pool, *arguments)
        sizes.append(len(pickle.dumps((arguments, call.reply.result()), 5)))
        return call

    pool.call = counting_call
    action()
    del pool.call
    return sum(sizes)


def measure_writes(buffer: Any, steps_a_batch: int) -> dict[str, float]:
    """Replaces all that the buffer holds. Pages that wait to be released count as held."""
    batches = batches_of("MsPacman", STEPS, steps_a_batch)
    sent = sum(wire_bytes(buffer, partial(buffer.extend, batch)) for batch in batches)
    return {"wire": sent / CAPACITY, "held": buffer.stats().held_bytes / CAPACITY}


def measure() -> dict[str, Any]:
    from torchxb.ray import ShardedBuffer

    writes = {}
    for steps in 1, 50:
        ours = ShardedBuffer(CAPACITY, shards=SHARDS, streams=N_ENVS, seed=0)
        writes[f"extend({steps * N_ENVS})"] = measure_writes(ours, steps)
    reads = {
        f"sample({n})": mean(wire_bytes(ours, partial(ours.sample, n)) / n for _ in range(20))
        for n in (32, 256)
    }

    local = torchxb.TensorBuffer(CAPACITY, streams=N_ENVS)
    buffers = {"plain": PlainBuffer(next(batches_of("MsPacman", 1))), "torchxb": ours}
    extends: dict[str, list[float]] = {name: [] for name in buffers}
    for lap in range(2):  # on the first, plain arrays pay for page faults
        for batch in batches_of("MsPacman", STEPS, 50):
            for name, buffer in buffers.items():
                extends[name].append(microseconds(buffer.extend, batch))
            if not lap:
                local.extend(batch)
    times = {"extend(200)": {name: mean(t[len(t) // 2 :]) for name, t in extends.items()}}
    for n in 32, 256, 1024:
        calls = {name: partial(buffer.sample, n) for name, buffer in buffers.items()}
        # In long turns, since Ray goes on freeing a reply's memory during the next call.
        calls["round trip"] = partial(len, ours)
        times[f"sample({n})"] = in_long_turns(calls, 10, 3_000 // max(n, 256) + 5)
    stats = local.stats()
    return {
        "bytes": {"raw": stats.raw_bytes / CAPACITY, "local": stats.held_bytes / CAPACITY},
        "bytes_written": writes,
        "bytes_read": reads,
        "microseconds": times,
    }


def main() -> None:
    args = argument_parser(__doc__).parse_args()
    steady_timing()
    sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))
    from local_ray import local_ray

    with local_ray():
        results = measure()
    print(
        "Bytes a transition: {raw:,.0f} raw, {local:,.0f} in a TensorBuffer".format(
            **results["bytes"]
        )
    )
    for call, sizes in results["bytes_written"].items():
        print(f"{call:14}{sizes['wire']:8,.0f} on the wire, {sizes['held']:,.0f} held")
    for call, size in results["bytes_read"].items():
        print(f"{call:14}{size:8,.0f} on the wire")
    print("Plain arrays / torchxb")
    for call, times in results["microseconds"].items():
        plain, ours, *_ = times.values()
        print(f"{call:14}{plain / 1000:.1f} / {ours / 1000:.1f} ms = {plain / ours:.1f}x")
    write_json(args.json, results, "ray")


if __name__ == "__main__":
    main()
