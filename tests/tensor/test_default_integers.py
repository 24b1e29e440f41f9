"""NumPy 1 on Windows makes int32 where other NumPys make int64, and nothing depends on it."""

import pickle
import sys

import numpy as np
import pytest
import torch
from gymnasium import spaces

from items import steps
from oracle import assert_same_bits
from torchxb import PrioritizedSampler, TensorBuffer, sb3
from toys import sprite_stacks

# These give the default integer when they are passed no arrays and no dtype.
MAKERS = [(np, name) for name in ("arange", "array", "asarray", "full", "cumsum")]
MAKERS += [(np.random, name) for name in ("randint", "permutation")]


def is_typed(value):
    if isinstance(value, (list, tuple)):
        return any(map(is_typed, value))
    return not isinstance(value, (int, range))


def as_on_windows(make):
    def narrowed(*arguments, **options):
        made = make(*arguments, **options)
        is_ours = sys._getframe(1).f_globals["__name__"].startswith("torchxb")
        if is_ours and not is_typed([*arguments, *options.values()]) and made.dtype == np.int64:
            return made.astype(np.int32) if np.abs(made).max(initial=0) < 2**31 else made
        return made

    return narrowed


def tensor_buffer(backend):
    buffer = TensorBuffer(50, streams=3, seed=0, backend=backend)
    for _ in range(3):
        buffer.extend(steps(33, streams=3, episode=5))
    sampler = PrioritizedSampler(buffer)
    sampler.update([60, 70], [2, 3])
    return [
        *(buffer.sample(5), buffer[3:40:7], buffer[[1, -1]], next(buffer.minibatches(9))),
        *(buffer.sample_sequences(50, length) for length in (2, 5)),
        *pickle.loads(pickle.dumps(sampler)).sample(8),
        *(buffer.converted(streams=streams, boundary="done")[:] for streams in (2, 3)),
    ]


def python_integers(backend):
    buffer = TensorBuffer(5, backend=backend)
    buffer.add({"one": 1, "nested": [[1, 2]], "narrow": [np.int32(1)]})
    buffer.add({"one": 2**40, "nested": [[1, 2**40]], "narrow": [2]})
    return [buffer[:]]


def dataset(backend):
    rows = np.arange(20.0)
    data = {"observations": sprite_stacks(20), "actions": rows, "rewards": rows}
    data["terminals"] = rows == 3
    return [TensorBuffer.from_d4rl(data, episode_length=6, backend=backend)[:]]


def sb3_buffers(backend):
    stacks, flags = sprite_stacks(26).reshape(13, 2, 4, 84, 84), np.zeros(2)
    both = spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Discrete(3)
    options = {"device": "cpu", "n_envs": 2, "backend": backend}
    replays = [cls(16, *both, **options) for cls in (sb3.ReplayBuffer, sb3.NStepReplayBuffer)]
    rollout = sb3.RolloutBuffer(12, *both, **options)
    for step in range(12):
        for replay in replays:
            replay.add(stacks[step], stacks[step + 1], flags, flags + step, flags, [{}, {}])
        rollout.add(stacks[step], flags, flags, flags, torch.zeros(2), torch.zeros(2))
    replays.append(replays[0].converted(10))
    samples = [*(replay.sample(6) for replay in replays), *rollout.get(8)]
    return [part for sample in samples for part in sample if part is not None]


@pytest.mark.parametrize("use", [tensor_buffer, python_integers, dataset, sb3_buffers])
def test_results_are_the_same_when_the_default_integer_is_int32(use, backend, monkeypatch):
    expected = use(backend)
    np.random.seed(0)
    for module, name in MAKERS:
        monkeypatch.setattr(module, name, as_on_windows(getattr(module, name)))
    results = use(backend)
    monkeypatch.undo()
    for result, wanted in zip(results, expected, strict=True):
        assert_same_bits(result, wanted)
