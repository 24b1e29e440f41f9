"""16 sequences of 64 on MsPacman, beside sample(1024) and TorchRL's SliceSampler.

python benchmarks/benchmark_sequences.py [--json results.json]
"""

import numpy as np
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, ReplayBuffer, SliceSampler

import torchxb
from harness.items import Items, batches_of, joined
from harness.measure import argument_parser, steady_timing, take_turns, write_json
from harness.workload import N_ENVS

COUNT, LENGTH, STEPS = 16, 64, 5_000


def torchrl_buffer(items: Items) -> ReplayBuffer:
    """At its best: uncompressed, each environment's steps together, the episodes' ends cached."""
    sampler = SliceSampler(slice_len=LENGTH, end_key="done", truncated_key=None, cache_values=True)
    buffer = ReplayBuffer(storage=LazyTensorStorage(STEPS * N_ENVS), sampler=sampler)
    for env in range(N_ENVS):
        stream = {name: np.ascontiguousarray(array[env::N_ENVS]) for name, array in items.items()}
        stream["done"][-1] = True  # the next environment's steps do not continue these
        buffer.extend(TensorDict(stream, batch_size=[STEPS]))
    return buffer


def main() -> None:
    args = argument_parser(__doc__).parse_args()
    steady_timing()
    items = joined(list(batches_of("MsPacman", STEPS, 100)))
    ours = torchxb.TensorBuffer(STEPS * N_ENVS, streams=N_ENVS, seed=0)
    ours.extend(items)
    theirs = torchrl_buffer(items)
    calls = {
        "sample_sequences(16, 64)": lambda: ours.sample_sequences(COUNT, LENGTH),
        "sample(1024)": lambda: ours.sample(COUNT * LENGTH),
        "TorchRL SliceSampler": lambda: theirs.sample(COUNT * LENGTH),
    }
    assert {call()["obs"].numel() for call in calls.values()} == {COUNT * LENGTH * 4 * 84 * 84}
    times = take_turns(calls, 100)
    for name, time in times.items():
        print(f"{name:26}{time / 1000:6.1f} ms")
    write_json(args.json, {"microseconds": times}, "torchrl")


if __name__ == "__main__":
    main()
