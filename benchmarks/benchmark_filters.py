"""Float images, depth, segmentation, boards and tokens, beside zstd/3, blosc2 and an array.

    python benchmarks/benchmark_filters.py

Sizes are bytes an item; the libraries compress each item alone. A float image is also stored as the
8-bit picture that it was made from. Times are on one thread.
"""

from functools import partial
from statistics import mean
from typing import Any

import blosc2
import numpy as np
import zstandard

from harness.measure import argument_parser, microseconds, steady_timing, take_turns, write_json
from harness.tensors import FLOAT_IMAGES, OTHER_TENSORS, pictures
from torchxb import TensorBuffer

BATCH, LIBRARY_ITEMS = 256, 100


def filled(items: np.ndarray) -> tuple[TensorBuffer, dict[str, float]]:
    buffer = TensorBuffer(len(items), seed=0)
    time = microseconds(buffer.extend, items)
    return buffer, {"torchxb": buffer.stats().held_bytes / len(items), "extend": time / len(items)}


def library_bytes(items: np.ndarray) -> dict[str, float]:
    chosen = items[np.linspace(0, len(items) - 1, LIBRARY_ITEMS, dtype=int)]
    shuffled = partial(blosc2.compress2, typesize=items.itemsize, nthreads=1)
    libraries = {"zstd/3": partial(zstandard.compress, level=3), "blosc2": shuffled}
    return {
        name: mean(len(compress(item.tobytes())) for item in chosen)
        for name, compress in libraries.items()
    }


def measure(items: np.ndarray, rounds: int) -> dict[str, Any]:
    buffer, figures = filled(items)
    if buffer[np.arange(len(items))].numpy().tobytes() != items.tobytes():
        raise RuntimeError("the buffer did not give back what it was given")
    rng = np.random.default_rng(0)
    calls = {
        "sample": partial(buffer.sample, BATCH),
        "np.take": lambda: np.take(items, rng.integers(len(items), size=BATCH), axis=0),
    }
    (field,) = buffer.stats().fields.values()
    chosen = {"filter": getattr(field, "filter", None), "codec": field.codec}
    sizes = {"raw": items[0].nbytes} | library_bytes(items)
    return chosen | sizes | figures | take_turns(calls, rounds)


def show(name: str, row: dict[str, Any], mark: str) -> None:
    print(
        f"{name:42}{row['filter'] or '':9}{row['codec']:10}{row['torchxb']:7,.0f} B, "
        f"{row['torchxb'] / row[mark]:4.2f} of {mark}; sample {row['sample']:6,.0f} us, "
        f"{row['sample'] / row['np.take']:4.2f} of np.take; extend {row['extend']:5.1f} us an item",
        flush=True,
    )


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--only", default="", help="a part of the workloads' names")
    args = parser.parse_args()
    steady_timing()
    images, others = {}, {}
    for name, (scene, is_channels_first, to_floats) in FLOAT_IMAGES.items():
        if args.only in name:
            frames = pictures(scene, is_channels_first)
            images[name] = measure(to_floats(frames), args.rounds)
            images[name]["8-bit"] = filled(frames)[1]["torchxb"]
            show(name, images[name], "8-bit")
    for name, make in OTHER_TENSORS.items():
        if args.only in name:
            others[name] = measure(make(), args.rounds)
            show(name, others[name], "zstd/3")
    write_json(args.json, {"images": images, "others": others}, "zstandard", "blosc2")


if __name__ == "__main__":
    main()
