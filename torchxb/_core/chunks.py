"""Long work on a buffer, a bounded piece at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchxb_kernels.interface import Refs

_CHUNK_BYTES = 1 << 23
_QUIET_SECONDS = 2


def progress_bar(total: int, label: str) -> Any:
    """A bar that appears only on a terminal, and only after the work has taken a while."""
    from tqdm import tqdm

    return tqdm(total=total, desc=label, unit_scale=True, delay=_QUIET_SECONDS, disable=None)


def in_chunks(count: int, item_bytes: int, label: str) -> Iterator[slice]:
    """Cuts `count` items into slices of a few megabytes, and shows the progress through them."""
    step = max(1, _CHUNK_BYTES // max(item_bytes, 1))
    with progress_bar(count, label) as bar:
        for start in range(0, count, step):
            stop = min(start + step, count)
            yield slice(start, stop)
            bar.update(stop - start)


def regroup(count: int, streams: int | Refs, new_streams: int) -> tuple[Refs, NDArray[np.bool_]]:
    """Deals `count` items into another number of streams, which take turns.

    `streams` is how many take turns now, or else the stream of each item.

    The old streams are laid end to end and cut into equal parts, so that nearly every item keeps
    its successor. The few oldest that would make the parts uneven are left out. Returns the items'
    ages in their new order, and which of them have lost their successor.
    """
    if not isinstance(streams, np.ndarray) and streams == new_streams:
        return np.arange(count, dtype=np.int64), np.zeros(count, np.bool_)
    ages = np.arange(count % new_streams, count, dtype=np.int64)
    numbers = streams[ages] if isinstance(streams, np.ndarray) else ages % streams
    parts = np.argsort(numbers, kind="stable").reshape(new_streams, -1)
    is_cut = np.diff(numbers[parts], append=-1) != 0
    return ages[parts].T.ravel(), is_cut.T.ravel()
