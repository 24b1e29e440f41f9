"""The colour scenes' memory, beside PNG and lossless WebP as marks for what is possible.

    python benchmarks/benchmark_pictures.py

Nothing is timed. benchmark_peers.py has the speeds.
"""

import io
import subprocess
import sys
from pathlib import Path
from statistics import mean

import numpy as np
from PIL import Image

from harness.measure import argument_parser, write_json
from harness.scenes import SCENES
from harness.workload import N_ENVS, SCENE_STEPS, SHORT_SCENES, recording
from torchxb import TensorBuffer

FORMATS = {"PNG": {"optimize": True}, "WebP": {"lossless": True}}
FRAMES = 100  # of each scene, evenly spaced, for those formats


def picture_bytes(frames: np.ndarray) -> dict[str, float]:
    """The mean size of a frame, raw and in each of the formats."""
    chosen = frames[np.linspace(0, len(frames) - 1, FRAMES, dtype=int)]

    def size(frame: np.ndarray, name: str) -> int:
        Image.fromarray(frame).save(file := io.BytesIO(), name, **FORMATS[name])
        return file.getbuffer().nbytes

    sizes = {name: mean(size(frame, name) for frame in chosen) for name in FORMATS}
    return {"raw": frames[0].nbytes} | sizes


def resident_bytes(scene: str) -> float:
    """What a transition takes, in a new process."""
    command = [sys.executable, "-m", "harness.footprint", scene]
    return float(subprocess.check_output(command, cwd=Path(__file__).parent))


def with_sensor_noise(frames: np.ndarray) -> dict[str, float]:
    """The sizes with fresh Gaussian noise on every value, whose deviation is two levels."""
    noise = np.random.default_rng(0).standard_normal(frames.shape, np.float32) * 2
    noisy = np.rint(frames + noise).clip(0, 255).astype(np.uint8).reshape(-1, *frames.shape[2:])
    buffer = TensorBuffer(len(noisy) - N_ENVS, streams=N_ENVS)
    buffer.extend({"obs": noisy[:-N_ENVS], "next_obs": noisy[N_ENVS:]})
    return picture_bytes(noisy) | {"torchxb": buffer.stats().held_bytes / len(buffer)}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--scenes", nargs="+", choices=SCENES, default=list(SCENES))
    args = parser.parse_args()
    results: dict[str, dict[str, dict[str, float]]] = {"scenes": {}, "noisy": {}}
    for scene in args.scenes:
        with np.load(recording(scene, N_ENVS, SHORT_SCENES.get(scene, SCENE_STEPS))) as file:
            frames = file["frames"]
        sizes = picture_bytes(np.concatenate(frames)) | {"torchxb": resident_bytes(scene)}
        results["scenes"][scene] = sizes
        if scene == "Video":
            results["noisy"]["Video, with noise"] = with_sensor_noise(frames)
    for name, sizes in (results["scenes"] | results["noisy"]).items():
        print(f"{name:17}", *(f"{key} {size:7,.0f} " for key, size in sizes.items()))
    write_json(args.json, results, "pillow")


if __name__ == "__main__":
    main()
