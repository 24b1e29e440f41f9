"""Memory and call times as a buffer of MsPacman grows, with the recording played over and over.

python benchmarks/benchmark_growth.py
"""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from statistics import mean
from typing import Any

from harness.measure import (
    argument_parser,
    in_fresh_process,
    microseconds,
    resident_bytes,
    steady_timing,
    take_turns,
    write_json,
)
from harness.peers import CONTESTANTS
from harness.workload import N_ENVS, transitions, workload

SB3_UP_TO = 100_000  # which takes 5.6 GB
TIMED_STEPS = 2_500


def endless(env: Any, steps: int) -> Iterator[tuple[Any, ...]]:
    while True:
        yield from transitions(env, steps)


def bytes_when_full(contestant: str, size: int) -> int:
    env, steps = workload("MsPacman")
    deque(transitions(env, 100), 0)  # the wrappers' own working memory
    before = resident_bytes()
    buffer = CONTESTANTS[contestant](env, size)
    for transition in islice(endless(env, steps), size // N_ENVS):
        buffer.add(*transition)
    return resident_bytes() - before


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--sizes", nargs="+", type=int, default=[10_000, 100_000, 1_000_000])
    args = parser.parse_args()
    steady_timing()

    env, steps = workload("MsPacman")
    entries = [("SB3", size) for size in args.sizes if size <= SB3_UP_TO]
    entries += [("torchxb", size) for size in args.sizes]
    buffers = {entry: CONTESTANTS[entry[0]](env, entry[1]) for entry in entries}
    stream, longest = endless(env, steps), max(args.sizes) // N_ENVS
    with ThreadPoolExecutor(1) as pool:  # nothing is timed meanwhile
        memory = {
            entry: pool.submit(in_fresh_process, bytes_when_full, *entry) for entry in entries
        }
        for step, transition in enumerate(islice(stream, longest)):
            for (_, size), buffer in buffers.items():
                if longest - step <= size // N_ENVS:  # so that all become full together
                    buffer.add(*transition)

    adds: dict[Any, list[float]] = {entry: [] for entry in entries}
    for step, transition in enumerate(islice(stream, TIMED_STEPS)):
        first = step % len(entries)
        for entry in entries[first:] + entries[:first]:
            adds[entry].append(microseconds(buffers[entry].add, *transition))
    samples = {
        f"sample({n})": take_turns({e: partial(b.sample, n) for e, b in buffers.items()}, rounds)
        for n, rounds in ((32, 400), (256, 80))
    }
    rows = []
    for entry in entries:
        times = {"add": mean(adds[entry])} | {call: by[entry] for call, by in samples.items()}
        held = memory[entry].result()
        rows.append({"library": entry[0], "transitions": entry[1], "bytes": held, **times})
        cells = [f"{call} {time:6,.0f} us" for call, time in times.items()]
        print(f"{entry[0]:8} {entry[1]:9,}  {held / 1e6:7,.1f} MB ", "  ".join(cells))
    write_json(args.json, {"sizes": rows})


if __name__ == "__main__":
    main()
