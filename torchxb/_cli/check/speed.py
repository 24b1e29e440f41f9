"""Times the same calls on SB3's buffers and on torchxb's, in turns."""

import warnings
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers

from torchxb import sb3
from torchxb._cli.check.scenes import FRAMES, observations
from torchxb._cli.check.setups import Setup, wait_for

_ENVS, _REPLAY_STEPS, _ROLLOUT_STEPS = 8, 600, 128
_PROFILED_CALLS = 10


class Times(NamedTuple):
    """Microseconds for one call. Only CUDA tells of the last two, which may overlap the host's."""

    ready: float  # until the tensors can be read
    host: float  # until the call returns
    copy: float | None  # the device's, in copies and in fetching records
    kernel: float | None


def time_scene(
    scene: str, setups: list[Setup], device: torch.device, rounds: int
) -> dict[str, dict[str, Times]]:
    """By call, and then by buffer with SB3's first."""
    film = observations(scene)
    shared: dict[str, Any] = {
        "observation_space": spaces.Box(0, 255, film.shape[1:], np.uint8),
        "action_space": spaces.Discrete(4),
        "device": device,
        "n_envs": _ENVS,
    }
    replays = {"SB3": buffers.ReplayBuffer(_ENVS * _REPLAY_STEPS, **shared)}
    rollouts = {"SB3": buffers.RolloutBuffer(_ROLLOUT_STEPS, **shared)}
    for setup in setups:
        options = shared | setup.options(device)
        replays[str(setup)] = replay = sb3.ReplayBuffer(_ENVS * _REPLAY_STEPS, **options)
        setup.apply(replay._store, device)
        if setup.way in ("", "decoded", "resident"):  # A rollout is always resident if it can be.
            rollouts[str(setup)] = sb3.RolloutBuffer(_ROLLOUT_STEPS, **options)
    zeros, values = np.zeros(_ENVS, np.float32), torch.zeros(_ENVS)
    for step in range(_REPLAY_STEPS):
        at = step + np.arange(_ENVS) * (FRAMES // _ENVS)
        obs, next_obs = film[at % FRAMES], film[(at + 1) % FRAMES]
        for buffer in replays.values():
            buffer.add(obs, next_obs, zeros, zeros, zeros, [{}] * _ENVS)
        for rollout in rollouts.values() if step < _ROLLOUT_STEPS else ():
            rollout.add(obs, zeros, zeros, zeros, values, values)
    calls: dict[str, Mapping[str, Callable[[], Any]]] = {
        **{
            f"sample({n})": {name: partial(b.sample, n) for name, b in replays.items()}
            for n in (32, 256)
        },
        "PPO epoch": {name: partial(_epoch, rollout) for name, rollout in rollouts.items()},
    }
    return {call: time_calls(by_buffer, device, rounds) for call, by_buffer in calls.items()}


def time_calls(
    calls: Mapping[str, Callable[[], Any]], device: torch.device, rounds: int
) -> dict[str, Times]:
    """Medians. The calls take turns, so that a slow spell slows them all alike."""
    turns = [
        {name: _clock(call, device) for name, call in calls.items()} for _ in range(rounds + 2)
    ]
    results = {}
    for name, call in calls.items():
        ready, host = (median(turn[name][part] for turn in turns[2:]) for part in (0, 1))
        results[name] = Times(ready, host, *_on_device(call, device))
    return results


def _epoch(rollout: Any) -> None:
    deque(rollout.get(256), 1)  # A minibatch lives until the next is made, as in training.


def _clock(call: Callable[[], Any], device: torch.device) -> tuple[float, float]:
    start = perf_counter()
    call()
    returned = perf_counter()
    wait_for(device)
    return (perf_counter() - start) * 1e6, (returned - start) * 1e6


def _on_device(call: Callable[[], Any], device: torch.device) -> tuple[float | None, float | None]:
    """The mean time in copies and in other kernels, if the profiler sees the device."""
    if device.type != "cuda":
        return None, None
    with warnings.catch_warnings(action="ignore"):  # The profiler gives advice on its schedules.
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(_PROFILED_CALLS):
                call()
                wait_for(device)
        events = [e for e in profile.events() or () if e.device_type.name == "CUDA"]
    times = [0.0, 0.0]
    for event in (event for event in events if not event.name.startswith("torchxb::")):
        is_copy = event.name.startswith(("Memcpy HtoD", "fetch_records"))
        times[not is_copy] += event.time_range.elapsed_us() / _PROFILED_CALLS
    return (times[0], times[1]) if events else (None, None)
