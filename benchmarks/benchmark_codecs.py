"""sb3-extra-buffers' table of codecs, with torchxb's beside them: 40,000 steps of MsPacman.

    python benchmarks/benchmark_codecs.py

Memory and adding are a replay buffer's. Reading is one pass over a rollout, in batches of 64.
"""

from collections import deque
from collections.abc import Iterable
from functools import partial
from itertools import islice
from typing import Any

import torch
from stable_baselines3.common import buffers as stock
from stable_baselines3.common.vec_env import VecEnv

import torchxb.sb3
from harness.measure import (
    argument_parser,
    in_forked_process,
    microseconds,
    resident_bytes,
    write_json,
)
from harness.peers import extra_buffers_options, sb3_style
from harness.workload import GAME_STEPS, N_ENVS, transitions, workload

# sb3-extra-buffers compresses each observation alone, so its slower codecs are given only every
# tenth step, or fewer, and their figures are scaled up.
CODECS = {
    "SB3": {"none": 1},
    "sb3-extra-buffers": {
        **{"zstd-3": 1, "zstd3": 10, "zstd22": 200, "lz4-frame/1": 10, "lz4-block/1": 10},
        **{"igzip0": 10, "gzip1": 10, "rle": 10, "rle-jit": 10},
    },
    "torchxb": {"auto": 1, "none": 1, "lz4": 1, "zstd/-3": 1, "zstd/3": 1, "gzip/1": 1},
}


def constructors(library: str, codec: str, env: VecEnv) -> list[Any]:
    """For a replay buffer and for a rollout buffer, given the size."""
    classes, options = [stock.ReplayBuffer, stock.RolloutBuffer], {}
    if library == "torchxb":
        classes, options = [torchxb.sb3.ReplayBuffer, torchxb.sb3.RolloutBuffer], {"codec": codec}
    elif library == "sb3-extra-buffers":
        from sb3_extra_buffers import compressed

        classes = [compressed.CompressedReplayBuffer, compressed.CompressedRolloutBuffer]
        options = extra_buffers_options(env, codec)
    return [partial(sb3_style, cls, env, **options) for cls in classes]


def counted_bytes(library: str, buffer: Any) -> int:
    """What the library would say that its observations take."""
    if library == "torchxb":
        return buffer.stats().held_bytes
    both = buffer.observations, buffer.next_observations
    if library == "SB3":
        return sum(array.nbytes for array in both)
    return sum(len(blob) for array in both for blob in array.flat)


def time_reading(rollout: Any, added: Iterable[tuple[Any, ...]]) -> float:
    values = torch.zeros(N_ENVS)
    for obs, _, action, reward, done, _ in added:
        rollout.add(obs, action, reward, done, values, values)
    return microseconds(deque, rollout.get(64), 0)


def measure(library: str, codec: str, steps: int, stride: int) -> dict[str, float]:
    torch.set_num_threads(1)
    env, _ = workload("MsPacman")
    new_replay, new_rollout = constructors(library, codec, env)
    warm_up = new_replay(N_ENVS)
    for transition in transitions(env, 3):
        warm_up.add(*transition)
    warm_up.sample(1)

    def given() -> Iterable[tuple[Any, ...]]:
        return islice(transitions(env, steps), 0, None, stride)

    count = len(range(0, steps, stride))
    before = resident_bytes()
    replay = new_replay(count * N_ENVS)
    adding = sum(microseconds(replay.add, *transition) for transition in given())
    figures = {
        "resident_bytes": resident_bytes() - before,
        "counted_bytes": counted_bytes(library, replay),
        "add_seconds": adding / 1e6,
    }
    del replay
    figures["read_seconds"] = time_reading(new_rollout(count), given()) / 1e6
    scaled = {name: figure * steps / count for name, figure in figures.items()}
    return {"transitions": count * N_ENVS, **scaled}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--steps", type=int, default=GAME_STEPS, help="of each of the 4 envs")
    args = parser.parse_args()
    env, steps = workload("MsPacman")
    steps = min(steps, args.steps)
    raw = 2 * env.reset().nbytes * steps
    rows = []
    for library, codecs in CODECS.items():
        for codec, stride in codecs.items():
            row = in_forked_process(measure, library, codec, steps, stride)
            rows.append({"library": library, "codec": codec, **row})
            print(
                f"{library:18} {codec:12} resident {row['resident_bytes'] / raw:7.2%}  "
                f"counted {row['counted_bytes'] / raw:7.2%}  add {row['add_seconds']:7.2f} s  "
                f"read {row['read_seconds']:5.2f} s",
                flush=True,
            )
    results = {"transitions": steps * N_ENVS, "raw_bytes": raw, "codecs": rows}
    write_json(args.json, results, "sb3-extra-buffers", "zstd", "zstandard", "lz4")


if __name__ == "__main__":
    main()
