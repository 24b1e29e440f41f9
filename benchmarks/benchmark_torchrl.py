"""TorchRL's replay buffer on MsPacman: CompressedStorage beside LazyTensorStorage.

python benchmarks/benchmark_torchrl.py [--steps 5000] [--json results.json]
"""

from collections.abc import Iterator
from functools import partial
from statistics import median

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer

from harness.items import batches_of
from harness.measure import argument_parser, microseconds, steady_timing, take_turns, write_json
from harness.workload import N_ENVS
from torchxb.torchrl import CompressedStorage

STORAGES = {"LazyTensorStorage": LazyTensorStorage, "CompressedStorage": CompressedStorage}
SLICES, SLICE_LENGTH = 8, 32


def collected(steps: int, length: int) -> Iterator[TensorDict]:
    """Batches as a collector gives them: contiguous, with the axes (environments, `length`)."""
    episodes = torch.zeros(N_ENVS, 1, dtype=torch.long)
    for items in batches_of("MsPacman", steps // length * length, length):
        obs, next_obs, action, reward, done = (
            torch.from_numpy(np.ascontiguousarray(array))
            .unflatten(0, (length, N_ENVS))
            .transpose(0, 1)
            .contiguous()
            for array in items.values()
        )
        ids = (episodes + done.cumsum(1) - done.long()) * N_ENVS + torch.arange(N_ENVS)[:, None]
        episodes += done.sum(1, keepdim=True)
        after = {"pixels": next_obs, "reward": reward[..., None], "done": done[..., None]}
        fields = {"pixels": obs, "action": action, "next": after, "collector": {"traj_ids": ids}}
        yield TensorDict(fields, [N_ENVS, length])


def filled(steps: int, length: int, ndim: int) -> tuple[dict, dict[str, float]]:
    """A full buffer on each storage, and its median `extend` once its memory has been touched."""
    buffers = {
        name: TensorDictReplayBuffer(storage=storage(steps * N_ENVS, ndim=ndim))
        for name, storage in STORAGES.items()
    }
    times: dict[str, list[float]] = {name: [] for name in buffers}
    for lap_steps, lap_length in (steps, 100), (min(steps, 200 * length), length):
        for turn, batch in enumerate(collected(lap_steps, lap_length)):
            batch = batch if ndim == 2 else batch.reshape(-1)
            for name in sorted(buffers, reverse=turn % 2 == 1):  # The second finds it in the cache.
                times[name].append(microseconds(buffers[name].extend, batch.copy()))
    return buffers, {name: median(times[name][steps // 100 :]) for name in times}


def slicing(storage: LazyTensorStorage | CompressedStorage) -> partial:
    sampler = SliceSampler(slice_len=SLICE_LENGTH, cache_values=True)
    buffer = TensorDictReplayBuffer(storage=storage, sampler=sampler)
    return partial(buffer.sample, SLICES * SLICE_LENGTH)


def measure(steps: int, most_steps: int, rounds: int) -> dict:
    times = {}
    for length, ndim in (4, 1), (64, 2):
        buffers = None  # Frees the last ones first.
        buffers, times[f"extend({length * N_ENVS}), ndim={ndim}"] = filled(steps, length, ndim)
    for n in 32, 256:
        calls = {name: partial(buffer.sample, n) for name, buffer in buffers.items()}
        times[f"sample({n})"] = take_turns(calls, rounds)
    calls = {name: slicing(buffer.storage) for name, buffer in buffers.items()}
    times[f"{SLICES} slices of {SLICE_LENGTH}"] = take_turns(calls, rounds)

    lazy, ours = (buffers[name].storage for name in STORAGES)
    raw = sum(tensor.nbytes for tensor in lazy[:].values(True, True))
    sizes = dict(zip(STORAGES, (raw / len(lazy), ours.stats().held_bytes / len(ours)), strict=True))

    large = TensorDictReplayBuffer(storage=CompressedStorage(most_steps * N_ENVS, ndim=2))
    while len(large) < most_steps * N_ENVS:
        for start in range(0, steps, 100):
            large.extend(lazy[start : start + 100].transpose(0, 1))
    by_size = take_turns({str(len(s)): slicing(s) for s in (ours, large.storage)}, rounds)
    return {"bytes a step": sizes, "microseconds": times, "slices by size": by_size}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--steps", type=int, default=5_000, help="of each environment, in hundreds")
    parser.add_argument("--most-steps", type=int, default=250_000, help="for the larger slices")
    args = parser.parse_args()
    steady_timing()
    results = measure(args.steps, args.most_steps, 100)
    rows = {"bytes a step": results["bytes a step"], **results["microseconds"]}
    for label, row in (rows | {"slices by size": results["slices by size"]}).items():
        print(f"{label:24}", *(f"{name} {value:9,.0f}" for name, value in row.items()), sep="   ")
    write_json(args.json, results, "torchrl")


if __name__ == "__main__":
    main()
