"""A buffer with no capacity keeps everything, and otherwise acts as one that is large enough."""

import copy

import numpy as np
import pytest
import torch

from items import assert_same_items, pick, steps
from torchxb import FormatError, PrioritizedSampler, TensorBuffer
from torchxb._tensor import buffer as _buffer
from torchxb._tensor import growth


@pytest.fixture(autouse=True)
def _small_steps(monkeypatch):
    monkeypatch.setattr(_buffer, "FIRST_CAPACITY", 2)
    monkeypatch.setattr(growth, "_RESERVED_ROWS_A_ROW", 4)


def reads(sampler):
    buffer = sampler.buffer
    return {
        "items": buffer[:],
        "sample": buffer.sample(9),
        "around": buffer.sample_around(9, {"id": [-70, -1, 2]})[0],
        "episodes": torch.cat(list(buffer.episodes())),
        "priorities": sampler.sample(9)[1],
        "windows": sampler.sample_sequences(9, 1)[1],
    }


@pytest.mark.parametrize("seed", range(6))
def test_it_agrees_with_a_buffer_of_the_right_size(seed, backend, tmp_path):
    rng, data, end = np.random.default_rng(seed), steps(400, streams=2), 0
    buffers = (TensorBuffer(size, streams=2, seed=0, backend=backend) for size in (None, 400))
    samplers = [PrioritizedSampler(buffer, 1) for buffer in buffers]
    for count in rng.choice([1, 1, 1, 2, 5, 30], 12).tolist():
        at, end = np.arange(end, end + count), end + count
        action, ids = rng.integers(8), rng.integers(0, end, 2)
        for number, sampler in enumerate(samplers):
            buffer, stream = sampler.buffer, at % 2 if seed % 2 else None
            if count == 1:
                buffer.add(pick(data, at[0]), stream)
            else:
                buffer.extend(pick(data, at), stream)
            sampler.update(ids, [2, 4])
            if action == 0:
                sampler.save(tmp_path / str(number))
                samplers[number] = PrioritizedSampler.load(tmp_path / str(number), mmap=seed > 3)
            elif action == 1:
                samplers[number] = copy.deepcopy(sampler)
            elif action == 2:
                buffer.end_episodes(0)
                buffer.update(ids, pick(data, ids))
        assert_same_items(*map(reads, samplers))
    grown = samplers[0].buffer
    for each in grown, grown.converted():
        assert (each.capacity, each.ids, each.stats().capacity) == (None, range(end), end)
        assert_same_items(each[:], pick(data, slice(end)))
    assert sorted(grown.converted(streams=7)[:]["id"].tolist()) == [*range(end)]
    assert_same_items(grown.converted(3)[:], grown[-3:])


def test_it_can_be_cleared_and_a_refused_write_adds_nothing():
    buffer = TensorBuffer(None)
    buffer.extend(np.arange(9))
    buffer.clear()
    buffer.max_bytes = 400
    with pytest.raises(MemoryError):
        buffer.extend(np.arange(99))
    assert buffer.extend(np.arange(20)) == range(9, 29)
    assert buffer[:].tolist() == [*range(20)]
    assert repr(buffer) == "TensorBuffer(20 items, fields=['item'])"
    with pytest.raises(FormatError, match="more items than rows"):
        buffer.__setstate__(buffer.__getstate__() | {"inserted": 999})


def test_growing_seldom_copies():
    first = growth.lengthened(np.ones((2, 3)), 4)
    second = growth.lengthened(first, 16)
    third = growth.lengthened(second, 17)
    assert np.shares_memory(first, second)
    assert third.sum(axis=1).tolist() == [3, 3] + [0] * 15


@pytest.mark.parametrize("streams", [1, 3])
def test_whole_episodes_are_kept_apart_and_more_may_follow(streams, tmp_path):
    lengths = [3, 0, 1, 4]
    episodes = ({"step": np.arange(length)} for length in lengths)
    TensorBuffer.from_episodes(episodes, streams=streams).save(tmp_path / "saved")
    buffer = TensorBuffer.load(tmp_path / "saved")
    buffer.extend({"step": np.arange(30)}, 0)
    steps_of = [buffer.get(ids)["step"].tolist() for ids in buffer.episodes()]
    assert steps_of == [[*range(length)] for length in (3, 1, 4, 30)]
    assert TensorBuffer.from_episodes([[1, 2], [3]], capacity=2)[:].tolist() == [2, 3]
    with pytest.raises(TypeError, match="a batch for each episode"):
        TensorBuffer.from_episodes({"step": np.arange(3)})


def test_a_capacity_may_be_written_as_a_float_and_a_device_as_auto(tmp_path):
    buffer = TensorBuffer(1e6, device="auto")
    buffer.device = "auto"
    buffer.save(tmp_path / "saved")
    for each in buffer, buffer.converted(device="auto"), buffer.load(tmp_path / "saved", "auto"):
        assert repr(each.capacity) == "1000000"
        assert each.device.type == ("cuda" if torch.cuda.is_available() else "cpu")
