"""The colour scenes' memory, beside PNG and lossless WebP as marks for what is possible.

    python benchmarks/benchmark_pictures.py
    python benchmarks/benchmark_pictures.py --baseline 9f9bf85 ../that-checkout    # built in place

Nothing is timed. benchmark_peers.py has the speeds.
"""

import io
import os
import subprocess
import sys
from pathlib import Path
from statistics import mean

import numpy as np
from PIL import Image

from harness.measure import argument_parser, write_json
from harness.scenes import SCENES
from harness.workload import N_ENVS, SCENE_STEPS, SHORT_SCENES, recording

HERE = Path(__file__).resolve().parent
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


def resident_bytes(scene: str, checkout: Path) -> float:
    """What a transition takes with that checkout's torchxb, in a new process."""
    path = os.pathsep.join(map(str, [checkout, checkout / "kernels", HERE]))
    command = [sys.executable, "-m", "harness.footprint", scene]
    return float(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path}))


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--scenes", nargs="+", choices=SCENES, default=list(SCENES))
    parser.add_argument("--baseline", nargs=2, metavar=("NAME", "PATH"), help="another checkout")
    args = parser.parse_args()
    baseline, path = args.baseline or (None, "")
    checkouts = {"torchxb": HERE.parent} | ({baseline: Path(path)} if baseline else {})
    scenes = {}
    for scene in args.scenes:
        with np.load(recording(scene, N_ENVS, SHORT_SCENES.get(scene, SCENE_STEPS))) as file:
            sizes = picture_bytes(np.concatenate(file["frames"]))
        sizes |= {name: resident_bytes(scene, path.resolve()) for name, path in checkouts.items()}
        scenes[scene] = sizes
        print(f"{scene:17}", *(f"{name} {size:7,.0f} " for name, size in sizes.items()), flush=True)
    write_json(args.json, {"baseline": baseline, "scenes": scenes}, "pillow")


if __name__ == "__main__":
    main()
