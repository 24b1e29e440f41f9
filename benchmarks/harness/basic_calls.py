"""Prints, as JSON, what a TensorBuffer's basic calls cost on small items.

    python -m harness.basic_calls

It uses only torchxb's public interface, so it can measure any release.
"""

import json
from timeit import repeat

import numpy as np
import psutil

from torchxb import TensorBuffer

ITEMS = 1_000_000


def transitions(count: int, first: int = 0) -> dict[str, np.ndarray]:
    """Part of one long stream of 17 floats, in episodes of 1,000 steps."""
    at = np.arange(first, first + count + 1)
    states = np.repeat(at.astype(np.float32)[:, None], 17, axis=1)
    flags = {"terminated": np.zeros(count, bool), "truncated": at[:-1] % 1000 == 999}
    return {"obs": states[:-1], "next_obs": states[1:], "action": states[:-1, :6], **flags}


def main() -> None:
    batch, process = transitions(1000), psutil.Process()
    before, buffer = process.memory_info().rss, TensorBuffer(ITEMS, seed=0)
    for _ in range(ITEMS // 1000):
        buffer.extend(batch)
    figures = {"bytes an item": (process.memory_info().rss - before) / ITEMS}
    item, some = (
        {name: value[at].copy() for name, value in batch.items()} for at in (0, slice(16))
    )
    item |= {"terminated": False, "truncated": False}
    calls = {
        "add": lambda: buffer.add(item),
        "extend(16)": lambda: buffer.extend(some),
        "sample(32)": lambda: buffer.sample(32),
    }
    figures |= {
        name: min(repeat(call, number=500, repeat=30)) * 2000 for name, call in calls.items()
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
