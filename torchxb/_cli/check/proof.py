"""Has a device decode full batches under the conditions that would show a race."""

import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from itertools import cycle
from time import perf_counter
from typing import Any

import numpy as np
import torch

from torchxb._cli.check.scenes import FRAMES, observations
from torchxb._cli.check.setups import Setup
from torchxb._cli.timing import wait_for
from torchxb._tensor.buffer import TensorBuffer, ring_of

_CAPACITY, _BATCHES = 300, (256, 32)
_LAG_SECONDS = 0.03


def wrong_bytes(setup: Setup, scene: str, device: torch.device, laps: int) -> int:
    """Counts the sampled bytes that differ from those added, over some laps of a ring.

    Nothing waits for the device until the end. So each lap releases pages, and each sample takes a
    staging buffer, while the device has yet to read the earlier ones. Raises WayNotTakenError if
    the bytes are right but came another way than the setup's.
    """
    film = observations(scene)
    # Each proof has draws of its own, so memory that an earlier proof freed cannot hold the answer.
    seed = zlib.crc32(f"{setup} {scene}".encode())
    buffer = TensorBuffer(_CAPACITY, seed=seed, **setup.options(device))
    store = ring_of(buffer).table.store
    setup.apply(store, device)
    batches, streams = [], _streams(device)
    for lap in range(laps):
        step = (lap * _CAPACITY + np.arange(_CAPACITY)) % FRAMES
        buffer.extend({"obs": film[step], "next_obs": film[(step + 1) % FRAMES], "step": step})
        for size in _BATCHES:
            with next(streams):
                _lag(device)
                batches.append(buffer.sample(size, return_ids=True))
    wait_for(device)
    wrong = 0
    for batch, ids in batches:  # The ids never left the host.
        step = ids.numpy() % FRAMES
        added = {"obs": film[step], "next_obs": film[(step + 1) % FRAMES], "step": step}
        for name, expected in added.items():
            sampled = batch[name].cpu().numpy()
            wrong += int(np.count_nonzero(sampled.view(np.uint8) != expected.view(np.uint8)))
    if not wrong:
        setup.confirm(store, device)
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
