"""Measures one replay buffer on a recording."""

import ctypes
import platform
from collections import deque
from copy import deepcopy
from itertools import cycle
from statistics import mean
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch.utils.benchmark import Timer

from torchxb._cli.recording import Recording, Transition

_SECONDS_A_FIGURE = 0.5
_CACHED_BYTES = 1 << 19
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # The numbers of two settings of glibc's mallopt.


def keep_freed_memory(is_kept: bool = True) -> None:
    """Makes the allocator keep freed memory, or else never do so.

    Left alone, glibc does either, by the history of the process. That changes the time of buffers
    that allocate each batch, as SB3's does, severalfold. Keeping the memory is their best case.
    """
    if platform.libc_ver()[0] == "glibc":
        kept = {_TRIM_THRESHOLD: 2**31 - 1, _MMAP_THRESHOLD: 1 << 25}
        for setting, value in (kept if is_kept else {_MMAP_THRESHOLD: 1 << 17}).items():
            ctypes.CDLL(None).mallopt(setting, value)


def wait_for(device: torch.device) -> None:
    if device.type == "mps":
        torch.mps.synchronize()
    else:
        getattr(torch, device.type).synchronize(device)


class Stopwatch:
    """`torch.utils.benchmark`, waiting for the device before each reading of the clock."""

    def __init__(self, device: torch.device, threads: int) -> None:
        self._device, self._threads = device, threads

    def time_add(self, buffer: Any, recording: Recording) -> float:
        """The mean seconds of an `add`. The ring is full, so it has no pages left to fault in."""
        source = cycle(recording.steps)
        pending: deque[Transition] = deque()
        calls = min(max(_CACHED_BYTES // recording.step_bytes, 2), 200)

        def refill() -> None:
            """Copies the next few steps into the cache, where an environment would leave them."""
            while len(pending) < calls:
                pending.append(tuple(map(deepcopy, next(source))))

        timer = self._timer(
            "add(*pop())", "refill()", add=buffer.add, pop=pending.popleft, refill=refill
        )
        times, deadline = [timer.timeit(calls).mean], perf_counter() + _SECONDS_A_FIGURE
        while perf_counter() < deadline:
            times.append(timer.timeit(calls).mean)
        return mean(times)

    def time_sample(self, buffer: Any, size: int) -> float:
        """The median seconds of a `sample`."""
        timer = self._timer("sample(size)", "pass", sample=buffer.sample, size=size)
        return timer.blocked_autorange(min_run_time=_SECONDS_A_FIGURE).median

    def _timer(self, statement: str, setup: str, **names: Any) -> Timer:
        return Timer(statement, setup, timer=self._now, globals=names, num_threads=self._threads)

    def _now(self) -> float:
        wait_for(self._device)
        return perf_counter()


def seeded_sample(buffer: Any) -> list[bytes]:
    """The bytes of a batch that is the same for every exact buffer."""
    np.random.seed(0)
    tensors: list[torch.Tensor] = []
    for field in buffer.sample(64):
        if field is not None:
            tensors += field.values() if isinstance(field, dict) else [field]
    return [tensor.cpu().numpy().tobytes() for tensor in tensors]
