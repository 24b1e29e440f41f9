"""Times the same calls on SB3's buffers and on torchxb's, in turns.

Once torch's profiler has run, CUPTI stays attached and slows every later launch. So a process takes
all its `wall_times` before its first `device_times`.
"""

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers

from torchxb import sb3
from torchxb._cli.check.scenes import FRAMES, observations
from torchxb._cli.check.setups import Setup
from torchxb._cli.timing import wait_for

LIMIT = "uncompressed on the device"  # the name of the row that no buffer can beat by much
_ENVS, _REPLAY_STEPS, _ROLLOUT_STEPS = 8, 600, 128
_BATCHES = 32, 256
_PROFILED_CALLS = 10

Call: TypeAlias = Callable[[], Any]
Times: TypeAlias = dict[str, float]  # microseconds for one call


class Workload(NamedTuple):
    observation_space: spaces.Space[Any]
    action_space: spaces.Space[Any]
    n_envs: int
    steps: int
    transitions: Iterable[tuple[Any, ...]]  # the arguments of each `ReplayBuffer.add`


def made_up(scene: str) -> Workload:
    film, zeros = observations(scene), np.zeros(_ENVS, np.float32)
    frames = (step + np.arange(_ENVS) * (FRAMES // _ENVS) for step in range(_REPLAY_STEPS))
    transitions: Iterable[tuple[Any, ...]] = (
        (film[at % FRAMES], film[(at + 1) % FRAMES], zeros, zeros, zeros, [{}] * _ENVS)
        for at in frames
    )
    space = spaces.Box(0, 255, film.shape[1:], film.dtype.type)
    return Workload(space, spaces.Discrete(4), _ENVS, _REPLAY_STEPS, transitions)


class Contest:
    """SB3's buffers and one of torchxb's for each setup, filled with the same steps."""

    def __init__(self, workload: Workload, setups: list[Setup], device: torch.device) -> None:
        observation_space, action_space, n_envs, steps, transitions = workload
        shared = {"observation_space": observation_space, "action_space": action_space}
        self._arguments: dict[str, Any] = shared | {"device": device, "n_envs": n_envs}
        self._device, self._ours = device, list[tuple[Setup, Any]]()
        replays = self._make(buffers.ReplayBuffer, sb3.ReplayBuffer, n_envs * steps, setups)
        # A rollout is always resident if it can be.
        setups = [setup for setup in setups if setup.way in ("", "decoded", "resident")]
        rollouts = self._make(buffers.RolloutBuffer, sb3.RolloutBuffer, _ROLLOUT_STEPS, setups)
        values = torch.zeros(n_envs, device="cpu")
        for step, (obs, next_obs, action, reward, done, infos) in enumerate(transitions):
            for replay in replays.values():
                replay.add(obs, next_obs, action, reward, done, infos)
            for rollout in rollouts.values() if step < _ROLLOUT_STEPS else ():
                rollout.add(obs, action, reward, done, values, values)
        samplers = {name: replay.sample for name, replay in replays.items()}
        samplers[LIMIT] = _uncompressed_sampler(replays["SB3"], device)
        # By call, and then by buffer with SB3's first.
        self.calls: dict[str, dict[str, Call]] = {
            f"sample({size})": {name: partial(sample, size) for name, sample in samplers.items()}
            for size in _BATCHES
        }
        self.calls["PPO epoch"] = {name: partial(_epoch, each) for name, each in rollouts.items()}

    def confirm(self) -> None:
        """Raises if a buffer's batches went another way than its name says."""
        for setup, buffer in self._ours:
            setup.confirm(buffer._store, self._device)

    def _make(self, theirs: Any, ours: Any, size: int, setups: list[Setup]) -> dict[str, Any]:
        made = {"SB3": theirs(size, **self._arguments)}
        for setup in setups:
            made[str(setup)] = buffer = ours(size, **self._arguments | setup.options(self._device))
            setup.apply(buffer._store, self._device)
            self._ours.append((setup, buffer))
        return made


def _uncompressed_sampler(replay: buffers.ReplayBuffer, device: torch.device) -> Callable[..., Any]:
    """Keeps what SB3's buffer holds as plain tensors on the device, which torch indexes."""
    names = "observations", "next_observations", "actions", "dones", "rewards"
    columns = [torch.from_numpy(getattr(replay, name)).to(device).flatten(0, 1) for name in names]

    def sample(size: int) -> list[torch.Tensor]:
        rows = torch.randint(len(columns[0]), (size,), device=device)
        return [column.index_select(0, rows) for column in columns]

    return sample


def _epoch(rollout: Any) -> None:
    deque(rollout.get(256), 1)  # A minibatch lives until the next is made, as in training.


def wall_times(calls: Mapping[str, Call], device: torch.device, rounds: int) -> dict[str, Times]:
    """The medians until the tensors are "ready" to read, and until the "host" has returned.

    The calls take turns, so that a slow spell slows them all alike. Two more rounds warm them up.
    """
    turns = [
        {name: _clock(call, device) for name, call in calls.items()} for _ in range(rounds + 2)
    ]
    return {
        name: {part: median(turn[name][part] for turn in turns[2:]) for part in ("ready", "host")}
        for name in calls
    }


def _clock(call: Call, device: torch.device) -> Times:
    start = perf_counter()
    call()
    returned = perf_counter()
    wait_for(device)
    return {"ready": (perf_counter() - start) * 1e6, "host": (returned - start) * 1e6}


def can_profile(device: torch.device) -> bool:
    """False for a build of torch without CUPTI, too."""
    activities = torch.profiler.supported_activities()  # type: ignore[no-untyped-call]
    return device.type == "cuda" and torch.profiler.ProfilerActivity.CUDA in activities


def device_times(call: Call, device: torch.device) -> Times:
    """The device's mean time to "copy" or fetch, and in any other "kernel". Empty if unseen."""
    call()  # The first call may upload a mirror.
    wait_for(device)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The profiler gives advice on its schedules.
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(_PROFILED_CALLS):
                call()
                wait_for(device)
        events = [e for e in profile.events() or () if e.device_type.name == "CUDA"]
    times = {"copy": 0.0, "kernel": 0.0}
    for event in (event for event in events if not event.name.startswith("torchxb::")):
        part = "copy" if event.name.startswith(("Memcpy HtoD", "fetch_records")) else "kernel"
        times[part] += event.time_range.elapsed_us() / _PROFILED_CALLS
    return times if events else {}
