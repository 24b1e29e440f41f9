"""Gives SB3's replay buffer and torchxb's the same recording, and measures each."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from tqdm import tqdm

from torchxb._cli.recording import Recording
from torchxb._cli.terminal import CommandError
from torchxb._cli.timing import Stopwatch, keep_freed_memory, seeded_sample
from torchxb._core.backends import Backend
from torchxb._store.memory import free_bytes
from torchxb.sb3 import ReplayBuffer

_Label = tuple[str, str, str]


@dataclass
class Result:
    buffer: str
    codec: str
    backend: str
    bytes_per_transition: float
    add_seconds: float
    sample_seconds: dict[int, float]  # By batch size.

    @property
    def seconds(self) -> list[float]:
        return [self.add_seconds, *self.sample_seconds.values()]


def compare(
    recording: Recording,
    choices: Sequence[tuple[str, str]],
    batch_sizes: Sequence[int],
    device: torch.device,
    threads: int,
) -> list[Result]:
    """SB3's result, then one for each codec and back end in `choices`."""
    members = recording.observation_space, recording.action_space
    if device.type == "mps" and "float64" in repr(members):
        raise CommandError("SB3's buffer cannot send float64 to MPS: cast the spaces to float32")
    if max(batch_sizes) * recording.step_bytes // recording.n_envs > free_bytes() // 3:
        raise CommandError(f"batches of {max(batch_sizes):,} would not fit in the free memory")
    keep_freed_memory()
    stopwatch, expected = Stopwatch(device, threads), None
    results: dict[_Label, Result] = {}
    for choice in tqdm([None, *choices], desc="Measuring", leave=False, disable=None):
        buffer = _filled(recording, device, choice)
        batch = seeded_sample(buffer)
        expected = expected or batch
        if batch != expected:
            raise CommandError(
                f"codec and back end {choice} gave other values than SB3's buffer: please report "
                "this, with the output of `torchxb info`"
            )
        label, held = _describe(buffer, choice)
        if label not in results:  # Two choices may end up with the same codec and back end.
            samples = {size: stopwatch.time_sample(buffer, size) for size in batch_sizes}
            add = stopwatch.time_add(buffer, recording)
            results[label] = Result(*label, held / recording.transitions, add, samples)
        del buffer  # Frees it before the next one is filled.
    return list(results.values())


def _describe(buffer: Any, choice: tuple[str, str] | None) -> tuple[_Label, int]:
    """What the buffer turned out to use, and the bytes that it holds."""
    if choice is None:
        return ("SB3", "", ""), _array_bytes(vars(buffer))
    stats = buffer.stats()
    compressed = [field for field in stats.fields.values() if field.codec != "plain"]
    backends = "+".join(sorted({field.backend for field in compressed or stats.fields.values()}))
    return ("torchxb", choice[0] if compressed else "plain", backends), stats.held_bytes


def _filled(recording: Recording, device: torch.device, choice: tuple[str, str] | None) -> Any:
    space = recording.observation_space
    make: Any = buffers.DictReplayBuffer if isinstance(space, spaces.Dict) else buffers.ReplayBuffer
    if choice is not None:
        make = partial(ReplayBuffer, codec=choice[0], backend=cast(Backend, choice[1]))
    buffer = make(recording.transitions, space, recording.action_space, device, recording.n_envs)
    for step in recording.steps:
        buffer.add(*step)
    return buffer


def _array_bytes(value: object) -> int:
    if isinstance(value, dict):
        return sum(map(_array_bytes, value.values()))
    return value.nbytes if isinstance(value, np.ndarray) else 0
