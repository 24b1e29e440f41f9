"""What boundary="auto", Windows and a buffer with no capacity cost, beside their plain twins.

python benchmarks/benchmark_episodes.py [--baseline CHECKOUT] [--json PATH]
"""

import json
import os
import subprocess
import sys
from itertools import count
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

from torch.utils.data import DataLoader

from harness.basic_calls import transitions
from harness.items import batches_of
from harness.measure import (
    argument_parser,
    microseconds,
    steady_timing,
    take_turns,
    write_json,
)
from harness.workload import N_ENVS
from torchxb import TensorBuffer, Windows

HERE = Path(__file__).resolve().parent
FLAGS = ["terminated", "truncated"]
CHUNK = 1000


def filled(capacity: int | None, items: int) -> TensorBuffer:
    buffer = TensorBuffer(capacity, seed=0)
    for first in range(0, items, CHUNK):
        buffer.extend(transitions(CHUNK, first))
    return buffer


def sequences_after_adds(size: int) -> dict[str, float]:
    """The median microseconds of `sample_sequences(16, 64)`, with an `add` before each."""
    buffers = {"named": (filled(size, size), FLAGS), "auto": (filled(size, size), "auto")}
    first = microseconds(buffers["auto"][0].sample_sequences, 16, 64)
    steps, times = transitions(3000, size), {name: [] for name in buffers}
    for at in range(3000):
        for name, (buffer, boundary) in buffers.items():
            buffer.add({key: value[at] for key, value in steps.items()})
            times[name].append(microseconds(buffer.sample_sequences, 16, 64, boundary))
    return {name: median(each) for name, each in times.items()} | {"first auto": first}


def loader_batches(buffer: TensorBuffer, size: int) -> dict[str, float]:
    """Microseconds for a batch of two observations and 16 actions."""
    offsets = {"obs": [-1, 0], "action": range(16)}
    loader = DataLoader(Windows(buffer, offsets), size, shuffle=True, drop_last=True)
    # As in a training loop, both hold a batch until the next one has come.
    drawn = (batch for _ in count() for batch in [buffer.sample_around(size, offsets)])
    loaded = (batch for _ in count() for batch in loader)
    return take_turns({"sample_around": drawn.__next__, "Windows": loaded.__next__}, 500)


def fill(capacity: int | None, items: int) -> dict[str, float]:
    """The seconds that filling takes, and how far it raises peak memory, as Linux counts it."""
    status = Path("/proc/self/status")

    def peak_bytes() -> int:
        return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])

    filled(capacity, 2 * CHUNK)  # A fork pages the code in again.
    batch, seconds, before = transitions(100), [], peak_bytes()
    for _ in range(5):
        start, buffer = perf_counter(), TensorBuffer(capacity)
        for _ in range(items // 100):
            buffer.extend(batch)
        seconds.append(perf_counter() - start)
        if len(seconds) == 1:
            peak = peak_bytes() - before
        del buffer
    return {"seconds": min(seconds), "peak_bytes": peak}


def fill_in_a_fork(capacity: int | None, items: int) -> dict[str, float]:
    with get_context("fork").Pool(1) as pool:
        return pool.apply(fill, (capacity, items))


def basic_calls(checkouts: dict[str, Path]) -> dict[str, dict[str, float]]:
    """`harness.basic_calls` in each checkout, at its best of two runs."""

    def run(root: Path) -> dict[str, float]:
        env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [root, root / "kernels"]))}
        command = [sys.executable, "-m", "harness.basic_calls"]
        return json.loads(subprocess.check_output(command, cwd=HERE, env=env))

    first, second = ({name: run(root) for name, root in checkouts.items()} for _ in range(2))
    return {n: {call: min(first[n][call], second[n][call]) for call in first[n]} for n in first}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument(
        "--baseline", type=Path, help="a built checkout to compare add and sample to"
    )
    args = parser.parse_args()
    # This comes first, while the heap has no freed memory to hide growth in.
    filling = {
        n: {"right size": fill_in_a_fork(n, n), "no capacity": fill_in_a_fork(None, n)}
        for n in (100_000, 1_000_000)
    }
    steady_timing()
    frames = TensorBuffer(None, streams=N_ENVS, seed=0)
    for batch in batches_of("MsPacman", 2500, 100):
        frames.extend(batch)
    results: dict[str, Any] = {
        "sequences_us": {size: sequences_after_adds(size) for size in (10_000, 1_000_000)},
        "loader_us": {
            "MsPacman, 64": loader_batches(frames, 64),
            "17 floats, 256": loader_batches(filled(None, 100_000), 256),
        },
        "filling": filling,
    }
    if args.baseline:
        results["basic_calls"] = basic_calls({"baseline": args.baseline, "now": HERE.parent})
    for title, rows in results.items():
        for name, figures in rows.items():
            print(f"{title:14}{name!s:16}{figures}")
    write_json(args.json, results)


if __name__ == "__main__":
    main()
