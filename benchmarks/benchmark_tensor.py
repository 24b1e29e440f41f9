"""TensorBuffer's speed beside the SB3 class's, and saving and loading beside a copy of the file.

python benchmarks/benchmark_tensor.py [--json PATH]
"""

import os
import shutil
import tempfile
from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import Any

import numpy as np

from harness.measure import (
    argument_parser,
    in_fresh_process,
    microseconds,
    steady_timing,
    take_turns,
    write_json,
)
from harness.workload import N_ENVS, transitions, workload
from torchxb import TensorBuffer
from torchxb.sb3 import ReplayBuffer

TIMED_CAPACITY = 20_000
# Each source's passes through its recording: enough for a file of 100 MB or more.
FILES = {"MsPacman": 8, "ViZDoom": 1, "HalfCheetah": 25}
FILE_ROUNDS = 5


def as_batch(obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, _: Any) -> Any:
    return {"obs": obs, "next_obs": next_obs, "action": action, "reward": reward, "done": done}


def time_classes(name: str) -> dict[str, dict[str, float]]:
    env, steps = workload(name)
    replay = ReplayBuffer(TIMED_CAPACITY, env.observation_space, env.action_space, "cpu", N_ENVS)
    tensors = TensorBuffer(TIMED_CAPACITY, streams=N_ENVS, seed=0)
    adds: dict[str, list[float]] = {"ReplayBuffer": [], "TensorBuffer": []}
    for step, transition in enumerate(transitions(env, steps)):
        calls = partial(replay.add, *transition), partial(tensors.extend, as_batch(*transition))
        # Whoever goes second finds the observations in the cache.
        for cls, call in list(zip(adds, calls, strict=True))[:: 1 if step % 2 else -1]:
            adds[cls].append(microseconds(call))
    results = {"add": {cls: mean(times[steps // 2 :]) for cls, times in adds.items()}}
    for size, rounds in (32, 1000), (256, 200):
        samples = partial(replay.sample, size), partial(tensors.sample, size)
        results[f"sample({size})"] = take_turns(dict(zip(adds, samples, strict=True)), rounds)
    return results


def filled(name: str, laps: int) -> TensorBuffer:
    env, steps = workload(name)
    lap = TensorBuffer(steps * N_ENVS, streams=N_ENVS)
    for transition in transitions(env, steps):
        lap.extend(as_batch(*transition))
    if laps == 1:
        return lap
    buffer = TensorBuffer(laps * len(lap), streams=N_ENVS)
    for start in np.tile(np.arange(0, len(lap), 100), laps):
        buffer.extend(lap[start : start + 100])
    return buffer


def durable_copy(source: Path, target: Path) -> None:
    shutil.copyfile(source, target)
    with target.open("rb+") as file:
        os.fsync(file.fileno())


def time_files(buffer: TensorBuffer, path: Path) -> dict[str, float]:
    """Medians in milliseconds, in turns. Only saving over an older file waits for the disk."""
    target, loaded = path.with_name("target"), []
    calls = {
        "copy": partial(shutil.copyfile, path, target),
        "save": partial(buffer.save, target),
        "load": lambda: loaded.append(TensorBuffer.load(path)),
        "copy and fsync": partial(durable_copy, path, target),
        "save over a file": partial(buffer.save, target),
    }
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(FILE_ROUNDS):
        for name, call in calls.items():
            if name == "save over a file":
                target.touch()
            times[name].append(microseconds(call) / 1000)
            target.unlink(missing_ok=True)
            loaded.clear()
    return {name: median(each) for name, each in times.items()}


def status_bytes(key: str) -> int:
    words = Path("/proc/self/status").read_text().split()
    return int(words[words.index(f"{key}:") + 1]) * 1024


def extra_megabytes(path: Path) -> dict[str, float]:
    """How far the resident set peaks above the buffer itself. Linux only; in a fresh process."""

    def restart_peak() -> int:
        Path("/proc/self/clear_refs").write_text("5")
        return status_bytes("VmRSS")

    before = restart_peak()
    buffer = TensorBuffer.load(path)
    loading = status_bytes("VmHWM") - before - buffer.stats().held_bytes
    before = restart_peak()
    buffer.save(path.with_name("again"))
    return {"load": loading / 1e6, "save": (status_bytes("VmHWM") - before) / 1e6}


def main() -> None:
    args = argument_parser(__doc__).parse_args()
    steady_timing()
    results: dict[str, Any] = {"classes": {}, "files": {}}
    for name in ("MsPacman", "Pong", "HalfCheetah"):
        results["classes"][name] = time_classes(name)
        for call, times in results["classes"][name].items():
            replay, tensors = times.values()
            print(
                f"{name:12}{call:12} TensorBuffer {tensors:7.1f} us, ReplayBuffer {replay:7.1f} us:"
                f" {tensors / replay:.2f} of its time"
            )
    for name, laps in FILES.items():
        with tempfile.TemporaryDirectory() as folder:
            path, buffer = Path(folder) / "saved", filled(name, laps)
            buffer.save(path)
            size, times = path.stat().st_size / 1e6, time_files(buffer, path)
            extra = in_fresh_process(extra_megabytes, path)
        results["files"][name] = {"items": len(buffer), "MB": size, "ms": times, "extra MB": extra}
        print(f"{name}, {len(buffer):,} items, {size:.0f} MB")
        print("  " + ", ".join(f"{call} {ms:.0f} ms" for call, ms in times.items()))
        print("  extra memory: " + ", ".join(f"{call} {mb:.1f} MB" for call, mb in extra.items()))
    write_json(args.json, results)


if __name__ == "__main__":
    main()
