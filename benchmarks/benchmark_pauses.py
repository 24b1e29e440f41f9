"""The slowest write, and the peak of memory, while large buffers clean up after themselves.

python benchmarks/benchmark_pauses.py
"""

from contextlib import suppress
from statistics import mean

import numpy as np
import psutil
import torch

from harness.items import Items, batches_of, joined
from harness.measure import argument_parser, microseconds, resident_bytes, write_json
from harness.workload import N_ENVS
from torchxb import TensorBuffer

STREAMS, RECORDED_STEPS, UPDATED = 4096, 1000, 64
LATENT_FLOATS = 1024


def summary(times: list[float]) -> dict[str, float]:
    return {"mean_ms": mean(times) / 1e3, "slowest_ms": max(times) / 1e3}


def latents(items: int) -> dict[str, float]:
    """Updates random latent states, until half as many have been written as the field holds."""
    rng, process, before = np.random.default_rng(0), psutil.Process(), resident_bytes()
    values = rng.random((1000, LATENT_FLOATS), np.float32)
    buffer = TensorBuffer(items)
    for _ in range(items // len(values)):
        buffer.extend({"latent": values})
    fresh, times, peak = buffer.stats().held_bytes, [], 0
    for _ in range(items // 2 // UPDATED):
        new = {"latent": values[rng.integers(len(values), size=UPDATED)]}
        times.append(microseconds(buffer.update, rng.integers(items, size=UPDATED), new))
        peak = max(peak, process.memory_info().rss - before)
    return summary(times) | {"bytes": fresh, "peak": peak / fresh}


def many_streams(items: int, updates: int) -> dict[str, dict[str, float]]:
    """Goes on adding to a full ring of MsPacman for half a lap, and then updates random items."""
    rng, game = np.random.default_rng(0), joined(list(batches_of("MsPacman", RECORDED_STEPS, 100)))
    game = {name: np.ascontiguousarray(game[name]) for name in ("obs", "next_obs")}
    starts, recorded = rng.integers(len(game["obs"]), size=STREAMS), len(game["obs"])
    batch = {name: array[:UPDATED].copy() for name, array in game.items()}

    def picked(some: np.ndarray) -> Items:
        return {name: game[name].take(some, 0, batch[name], "clip") for name in game}

    buffer, adds, peak = TensorBuffer(items, streams=STREAMS), [], 0
    for step in range(items * 3 // 2 // STREAMS):
        if step == items // STREAMS:
            fresh, adds = buffer.stats().held_bytes, []
        for some in np.split((starts + step * N_ENVS) % recorded, STREAMS // UPDATED):
            adds.append(microseconds(buffer.extend, picked(some)))
        peak = max(peak, buffer.stats().held_bytes)
    figures = {"add": summary(adds) | {"bytes": fresh, "peak": peak / fresh}}
    times, peak = [], 0
    for _ in range(updates):
        ids = rng.integers(buffer.ids.start, buffer.ids.stop, UPDATED)
        some = rng.integers(recorded, size=UPDATED)
        times.append(microseconds(buffer.update, ids, picked(some)))
        peak = max(peak, buffer.stats().held_bytes)
    return figures | {"update": summary(times) | {"bytes": fresh, "peak": peak / fresh}}


def refusals(items: int) -> dict[str, float]:
    """Adds to a ring that has used up its budget, and whose new items are larger than the old."""
    rng = np.random.default_rng(0)
    small = np.zeros((10_000, 256), np.uint8)
    small[:, :2] = rng.integers(1, 256, (len(small), 2))
    buffer = TensorBuffer(items, codec="rle")
    for _ in range(items // len(small) + 1):
        buffer.extend(small)
    buffer.max_bytes = buffer.stats().held_bytes // 2

    def add() -> None:
        with suppress(MemoryError):
            buffer.add(rng.integers(256, size=256, dtype=np.uint8))

    return summary([microseconds(add) for _ in range(3)])


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--scale", type=float, default=1, help="of the buffers' sizes (1)")
    args = parser.parse_args()
    torch.set_num_threads(1)  # The allocator keeps its defaults, which decide the peak.
    results = {"latents": latents(round(250 * args.scale) * 1000)}
    results |= many_streams(round(1_000_000 * args.scale), round(150 * args.scale))
    results["refusals"] = refusals(round(10_000_000 * args.scale))
    for name, figures in results.items():
        print(f"{name}: {figures}")
    write_json(args.json, results)


if __name__ == "__main__":
    main()
