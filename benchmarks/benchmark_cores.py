"""What a second thread gives: `sample` on colour scenes beside cpprb, and a large `extend`.

    python benchmarks/benchmark_cores.py

The `extend` is one step of 256 cameras of 128x128, which play the Video and ViZDoom scenes.
"""

from functools import partial
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch

from harness.measure import argument_parser, in_long_turns, steady_timing, take_turns, write_json
from harness.peers import CONTESTANTS
from harness.scenes import SCENES
from harness.workload import N_ENVS, SCENE_STEPS, SHORT_SCENES, recording, transitions, workload
from torchxb import TensorBuffer

MOST_STEPS, CAMERAS, SIDE, CAMERA_STEPS = 1_200, 256, 128, 40


def on_threads(threads: int, function: Any, *args: Any) -> None:
    torch.set_num_threads(threads)
    function(*args)


def sampling(scene: str, threads: int, rounds: int) -> dict[str, dict[str, float]]:
    env, steps = workload(scene)
    steps = min(steps, MOST_STEPS)
    ours, theirs = (CONTESTANTS[name](env, steps * N_ENVS) for name in ("torchxb", "cpprb"))
    for transition in islice(transitions(env, steps), steps):
        ours.add(*transition)
        theirs.add(*transition)
    results = {}
    for size in 32, 256:
        calls = {
            "one thread": partial(on_threads, 1, ours.sample, size),
            "threads": partial(on_threads, threads, ours.sample, size),
            "cpprb": partial(on_threads, 1, theirs.sample, size),
        }
        results[f"sample({size})"] = in_long_turns(calls, 512 // size, rounds)
    return results


def extending(scene: str, threads: int) -> dict[str, float]:
    with np.load(recording(scene, N_ENVS, SHORT_SCENES.get(scene, SCENE_STEPS))) as file:
        film = np.concatenate(file["frames"][:500].swapaxes(0, 1))
    rows, columns = (np.arange(SIDE) * extent // SIDE for extent in film.shape[1:3])
    film = np.ascontiguousarray(film[:, rows][:, :, columns])
    starts = np.linspace(0, len(film) - CAMERA_STEPS, CAMERAS, dtype=int)
    steps = [film[starts + step] for step in range(CAMERA_STEPS)]

    def extender(count: int) -> Any:
        buffer, batches = TensorBuffer(CAMERAS * CAMERA_STEPS, streams=CAMERAS), cycle(steps)
        return lambda: on_threads(count, buffer.extend, next(batches))

    return take_turns({"one thread": extender(1), "threads": extender(threads)}, CAMERA_STEPS)


def show(name: str, call: str, times: dict[str, float]) -> None:
    figures = "  ".join(f"{key} {time:7,.0f} us" for key, time in times.items())
    print(f"{name:17}{call:12}{figures}", flush=True)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--scenes", nargs="*", choices=SCENES, default=list(SCENES))
    parser.add_argument("--cameras", nargs="*", choices=SCENES, default=["Video", "ViZDoom"])
    args = parser.parse_args()
    steady_timing()
    scenes, cameras = {}, {}
    for scene in args.scenes:
        scenes[scene] = sampling(scene, args.threads, args.rounds)
        for call, times in scenes[scene].items():
            show(scene, call, times)
    for scene in args.cameras:
        cameras[scene] = extending(scene, args.threads)
        show(scene, "extend", cameras[scene])
    write_json(args.json, {"threads": args.threads, "scenes": scenes, "cameras": cameras}, "cpprb")


if __name__ == "__main__":
    main()
