"""TorchRL's `extend` of a single step: CompressedStorage beside LazyTensorStorage.

python benchmarks/benchmark_torchrl_steps.py [--steps 2000] [--json results.json]
"""

from statistics import median

import torch
from tensordict import TensorDict
from torchrl.data import TensorDictReplayBuffer

from benchmark_torchrl import STORAGES, collected
from harness.measure import argument_parser, microseconds, steady_timing, write_json


def with_vectors(steps: TensorDict) -> TensorDict:
    """The same steps, with 17 floats for each observation, as HalfCheetah has."""
    vectors = torch.randn(len(steps) + 1, 17, generator=torch.Generator().manual_seed(0))
    steps = steps.exclude("pixels", ("next", "pixels"))
    return steps.update({"observation": vectors[:-1], ("next", "observation"): vectors[1:]})


def median_extend(steps: TensorDict) -> dict[str, float]:
    """Times the second lap, so that both storages have touched their memory."""
    buffers = {
        name: TensorDictReplayBuffer(storage=cls(len(steps))) for name, cls in STORAGES.items()
    }
    times: dict[str, list[float]] = {name: [] for name in buffers}
    for buffer in buffers.values():
        buffer.extend(steps.copy())
    for turn, step in enumerate(steps.split(1)):
        for name in sorted(buffers, reverse=turn % 2 == 1):  # The second finds it in the cache.
            times[name].append(microseconds(buffers[name].extend, step.clone()))
    return {name: median(times[name]) for name in times}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--steps", type=int, default=2_000, help="in hundreds")
    args = parser.parse_args()
    steady_timing()
    frames = torch.cat([batch[0].clone() for batch in collected(args.steps, 100)])
    times = {"frames": median_extend(frames), "small vectors": median_extend(with_vectors(frames))}
    for label, row in times.items():
        print(f"{label:16}", *(f"{name} {value:6,.0f}" for name, value in row.items()), sep="   ")
    write_json(args.json, {"microseconds": times}, "torchrl")


if __name__ == "__main__":
    main()
