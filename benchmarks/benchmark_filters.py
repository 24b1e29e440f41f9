"""Float images, depth, segmentation, boards and tokens, beside zstd/3, blosc2 and an array.

    python benchmarks/benchmark_filters.py

Sizes are bytes an item; the libraries compress each item alone. A float image is also stored as the
8-bit picture that it was made from, and both sizes are over up to 10,000 frames. Times are on one
thread, with up to 2,000 items.
"""

from collections.abc import Callable
from functools import partial
from statistics import mean
from typing import Any

import blosc2
import numpy as np
import zstandard

from harness.measure import argument_parser, microseconds, steady_timing, take_turns, write_json
from harness.tensors import FLOAT_IMAGES, ITEMS, OTHER_TENSORS, one_hot_vectors, pictures
from torchxb import TensorBuffer

BATCH, LIBRARY_ITEMS = 256, 100


def bytes_an_item(frames: np.ndarray, convert: Callable[[np.ndarray], np.ndarray]) -> float:
    """What these take once converted, which is done a part at a time to save memory."""
    buffer = TensorBuffer(len(frames))
    for start in range(0, len(frames), ITEMS):
        buffer.extend(convert(frames[start : start + ITEMS]))
    return buffer.stats().held_bytes / len(frames)


def library_bytes(items: np.ndarray) -> dict[str, float]:
    chosen = items[np.linspace(0, len(items) - 1, LIBRARY_ITEMS, dtype=int)]
    shuffled = partial(blosc2.compress2, typesize=items.itemsize, nthreads=1)
    libraries = {"zstd/3": partial(zstandard.compress, level=3), "blosc2": shuffled}
    return {
        name: mean(len(compress(item.tobytes())) for item in chosen)
        for name, compress in libraries.items()
    }


def measure(items: np.ndarray, rounds: int) -> dict[str, Any]:
    buffer = TensorBuffer(len(items), seed=0)
    time = microseconds(buffer.extend, items)
    figures = {"torchxb": buffer.stats().held_bytes / len(items), "extend": time / len(items)}
    if buffer[np.arange(len(items))].numpy().tobytes() != items.tobytes():
        raise RuntimeError("the buffer did not give back what it was given")
    rng = np.random.default_rng(0)
    calls = {
        "sample": partial(buffer.sample, BATCH),
        "np.take": lambda: np.take(items, rng.integers(len(items), size=BATCH), axis=0),
    }
    (field,) = buffer.stats().fields.values()
    chosen = {"filter": field.filter, "codec": field.codec}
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
    parser.add_argument("--rounds", type=int, default=25)
    parser.add_argument("--only", default="", help="a part of the workloads' names")
    args = parser.parse_args()
    steady_timing()
    images, others = {}, {}
    for name, (scene, is_channels_first, to_floats) in FLOAT_IMAGES.items():
        if args.only in name:
            frames = pictures(scene, is_channels_first)
            images[name] = measure(to_floats(frames[:ITEMS]), args.rounds) | {
                "torchxb": bytes_an_item(frames, to_floats),
                "8-bit": bytes_an_item(frames, np.asarray),
            }
            show(name, images[name], "8-bit")
    for name, make in OTHER_TENSORS.items():
        if args.only in name:
            others[name] = measure(make(), args.rounds)
            show(name, others[name], "zstd/3")
    vectors = one_hot_vectors()
    one_hot = {"raw": vectors[0].nbytes, "torchxb": bytes_an_item(vectors, np.asarray)}
    print(f"One-hot vectors are {one_hot['raw'] / one_hot['torchxb']:.0f} times smaller")
    results = {"images": images, "others": others, "one-hot": one_hot}
    write_json(args.json, results, "zstandard", "blosc2")


if __name__ == "__main__":
    main()
