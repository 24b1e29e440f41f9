"""Named streams, offsets and write-back, each beside the plainer call that it should match.

python benchmarks/benchmark_streams.py [--json results.json]
"""

from collections.abc import Iterator
from functools import partial
from time import perf_counter

import numpy as np
import torch

from harness.items import batches_of
from harness.measure import (
    argument_parser,
    in_long_turns,
    microseconds,
    steady_timing,
    take_turns,
    write_json,
)
from harness.workload import N_ENVS, SHORT_SCENES
from torchxb import TensorBuffer

ENVS, STEPS = 64, 600
SIZES = 10_000, 100_000, 1_000_000, 10_000_000
REWRITTEN_ITEMS, REWRITES = 10_000, 10


def recorded(name: str, steps: int) -> TensorBuffer:
    buffer = TensorBuffer(steps * N_ENVS, streams=N_ENVS, seed=0)
    for batch in batches_of(name, steps, 100):
        buffer.extend(batch)
    return buffer


def autoreset_steps(game: TensorBuffer) -> Iterator[tuple[dict[str, torch.Tensor], np.ndarray]]:
    """Steps of 64 environments, cut from the recording's four, and which rows are real.

    As in Gymnasium's default mode, the step after an episode's end only resets.
    """
    envs = np.arange(ENVS)
    ids, is_real = envs // N_ENVS * STEPS * N_ENVS + envs % N_ENVS, np.ones(ENVS, bool)
    for _ in range(STEPS):
        step, resets = game.get(ids), np.flatnonzero(~is_real)
        step["next_obs"][resets], step["done"][resets] = step["obs"][resets], False
        step["obs"][resets] = game.get(ids[resets] - N_ENVS, "next_obs")["next_obs"]
        yield step, is_real
        ids, is_real = ids + N_ENVS * is_real, ~step["done"].numpy()


def autoreset(game: TensorBuffer) -> tuple[dict[str, float], dict[str, float]]:
    """Bytes an item for each way to treat the rows that only reset, and the time of sequences."""
    kept, unnamed, named = (TensorBuffer(ENVS * STEPS, streams=ENVS, seed=0) for _ in range(3))
    for step, is_real in autoreset_steps(game):
        real = {name: value[is_real] for name, value in step.items()}
        kept.extend(step)
        unnamed.extend(real)
        named.extend(real, stream=np.flatnonzero(is_real))
    buffers = {"kept": kept, "unnamed": unnamed, "named": named}
    memory = {name: buffer.stats().held_bytes / len(buffer) for name, buffer in buffers.items()}
    calls = {"turns": kept.sample_sequences, "named": named.sample_sequences}
    return memory, take_turns({k: partial(call, 16, 64, None) for k, call in calls.items()}, 100)


def small_sequences(size: int) -> dict[str, float]:
    """Items of 69 bytes in episodes of about 500, where finding the windows is most of the time."""
    rng = np.random.default_rng(0)
    turns, named = (TensorBuffer(size, streams=16, seed=0) for _ in range(2))
    for _ in range(12):  # a little more than one lap
        count = size // 160 * 16
        batch = {"obs": np.ones((count, 17), np.float32), "done": rng.random(count) < 1 / 500}
        turns.extend(batch)
        named.extend(batch, stream=rng.integers(0, 16, count))
    buffers = {"turns": turns, "named": named}
    calls = {name: partial(buffer.sample_sequences, 16, 64) for name, buffer in buffers.items()}
    return in_long_turns(calls, 20, 40)


def action_chunks() -> dict[str, float]:
    buffer = recorded("walker-walk", SHORT_SCENES["walker-walk"])
    calls = {
        "sample": lambda: buffer.sample(256, fields=["obs"]),
        "sample_around": lambda: buffer.sample_around(256, {"obs": 0, "action": range(16)}),
    }
    return take_turns(calls, 100)


def rewrite(game: TensorBuffer) -> dict[str, float]:
    """Replaces every observation ten times with another of the game's, in a random order."""
    rng, fields = np.random.default_rng(0), ["obs", "next_obs"]
    buffer, updating = game.converted(REWRITTEN_ITEMS), 0.0
    for lap in range(REWRITES):
        for ids in np.array_split(rng.permutation(REWRITTEN_ITEMS), REWRITTEN_ITEMS // 256):
            values = game.get(ids + lap % 2 * REWRITTEN_ITEMS, fields)
            updating += microseconds(buffer.update, ids, values)
    fresh, adding = TensorBuffer(REWRITTEN_ITEMS, streams=N_ENVS), 0.0
    for first in buffer.ids[::256]:
        adding += microseconds(fresh.extend, buffer[first : first + 256])
    return {
        "extend_microseconds": adding / REWRITTEN_ITEMS,
        "fresh_bytes": fresh.stats().held_bytes / REWRITTEN_ITEMS,
        "rewritten_bytes": buffer.stats().held_bytes / REWRITTEN_ITEMS,
        "microseconds": updating / REWRITES / REWRITTEN_ITEMS,
    }


def latents() -> dict[str, float]:
    """The mean time to write 16 sequences of 64 latent states back, each of 1,024 floats."""
    times, values = {}, torch.randn(2, 16, 64, 1024)
    for codec in "auto", "plain":
        buffer = TensorBuffer(20_000, seed=0, codec=codec)
        buffer.extend({"latent": torch.randn(20_000, 1024)})
        ids = [buffer.sample_sequences(16, 64, None, return_ids=True)[1] for _ in range(100)]
        start = perf_counter()
        for turn, some in enumerate(ids):
            buffer.update(some, {"latent": values[turn % 2]})
        times[codec] = (perf_counter() - start) * 1e6 / len(ids)
    return times


def main() -> None:
    args = argument_parser(__doc__).parse_args()
    steady_timing()
    game = recorded("MsPacman", ENVS // N_ENVS * STEPS)
    memory, sequences = autoreset(game)
    results = {
        "autoreset_bytes": memory,
        "image_sequences": sequences,
        "small_sequences": {size: small_sequences(size) for size in SIZES},
        "action_chunks": action_chunks(),
        "rewrite": rewrite(game),
        "latents": latents(),
    }
    for name, figures in results.items():
        print(f"{name}: {figures}")
    write_json(args.json, results)


if __name__ == "__main__":
    main()
