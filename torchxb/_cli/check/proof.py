"""Has a device decode full batches under the conditions that would show a race."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from itertools import cycle
from time import perf_counter
from typing import Any

import numpy as np
import torch

from torchxb._cli.check.scenes import FRAMES, observations
from torchxb._cli.check.setups import Setup, wait_for
from torchxb._tensor.buffer import TensorBuffer, ring_of

_CAPACITY, _BATCHES = 300, (256, 32)
_LAG_SECONDS = 0.03


def wrong_bytes(setup: Setup, scene: str, device: torch.device, laps: int) -> int:
    """Counts the sampled bytes that differ from those added, over some laps of a ring.

    Nothing waits for the device until the end. So each lap releases pages, and each sample takes a
    staging buffer, while the device has yet to read the earlier ones.
    """
    film = observations(scene)
    buffer = TensorBuffer(_CAPACITY, seed=0, **setup.options(device))
    setup.apply(ring_of(buffer).table.store, device)
    batches, streams = [], _streams(device)
    for lap in range(laps):
        step = (lap * _CAPACITY + np.arange(_CAPACITY)) % FRAMES
        buffer.extend({"obs": film[step], "next_obs": film[(step + 1) % FRAMES], "step": step})
        for size in _BATCHES:
            with next(streams):
                _lag(device)
                batches.append(buffer.sample(size))
    wait_for(device)
    wrong = 0
    for batch in batches:
        step = batch["step"].cpu().numpy()
        wrong += int(np.sum((step < 0) | (step >= FRAMES)))
        for name, ahead in ("obs", 0), ("next_obs", 1):
            wrong += int(np.sum(batch[name].cpu().numpy() != film[(step + ahead) % FRAMES]))
    return wrong


def _streams(device: torch.device) -> Iterator[AbstractContextManager[Any]]:
    """The default stream twice, then another, and so on."""
    other = torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]
    for stream in cycle([None, None, other]):
        yield nullcontext() if stream is None else torch.cuda.stream(stream)


def _lag(device: torch.device) -> None:
    """Queues work that keeps the device behind the host."""
    if device.type != "cpu":
        matrix, products = _busywork(device)
        for _ in range(products):
            torch.mm(matrix, matrix)


@cache
def _busywork(device: torch.device) -> tuple[torch.Tensor, int]:
    matrix = torch.ones(2048, 2048, device=device)
    for _ in range(2):  # The first product loads a library.
        wait_for(device)
        start = perf_counter()
        torch.mm(matrix, matrix)
        wait_for(device)
    return matrix, int(_LAG_SECONDS / (perf_counter() - start)) + 1
