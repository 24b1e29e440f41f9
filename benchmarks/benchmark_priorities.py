"""A prioritised sample(256) and its update, beside cpprb's.

python benchmarks/benchmark_priorities.py [--json results.json]
"""

from collections.abc import Callable

import cpprb
import numpy as np

import torchxb
from harness.measure import argument_parser, steady_timing, take_turns, write_json

BATCH, ALPHA, BETA = 256, 0.6, 0.4
SHAPES = {"obs": (17,), "action": (6,), "reward": (1,), "next_obs": (17,), "done": (1,)}


def contestants(size: int) -> dict[str, Callable[[], None]]:
    rng = np.random.default_rng(0)
    items = {name: rng.random((size, *shape), np.float32) for name, shape in SHAPES.items()}
    priorities = rng.lognormal(size=size)
    errors = rng.lognormal(size=BATCH)

    buffer = torchxb.TensorBuffer(size, seed=0)
    buffer.extend(items)
    ours = torchxb.PrioritizedSampler(buffer, alpha=ALPHA)
    ours.update(np.arange(size), priorities)

    fields = {name: {"shape": shape} for name, shape in SHAPES.items()}
    theirs = cpprb.PrioritizedReplayBuffer(size, fields, alpha=ALPHA)
    theirs.add(**items, priorities=priorities)

    return {
        "cpprb": lambda: theirs.update_priorities(theirs.sample(BATCH, BETA)["indexes"], errors),
        "torchxb": lambda: ours.update(ours.sample(BATCH, beta=BETA)[1], errors),
    }


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--sizes", nargs="+", type=int, default=[10**3, 10**4, 10**5, 10**6])
    args = parser.parse_args()
    steady_timing()
    results = {}
    for size in args.sizes:
        times = results[str(size)] = take_turns(contestants(size), 1000)
        cells = ", ".join(f"{name} {time:.0f} us" for name, time in times.items())
        print(f"{size:>9,} items: {cells}, {times['cpprb'] / times['torchxb']:.1f}x")
    write_json(args.json, {"microseconds": results}, "cpprb")


if __name__ == "__main__":
    main()
