"""A buffer's `state_dict` and `metadata`."""

import copy

import pytest
import torch

from items import assert_same_items, pick, steps
from torchxb import FormatError, PrioritizedSampler, TensorBuffer


def filled():
    buffer = TensorBuffer(30, streams=2, seed=0, codec="lz4")
    buffer.extend(steps(40, streams=2))
    buffer.metadata |= {"env": "Pong", "fps": 7.5, "cameras": ["top"], "split": {"test": None}}
    return buffer


def through_torch(owner, path):
    torch.save({"step": 1, "replay": owner.state_dict()}, path)
    return torch.load(path, weights_only=True)["replay"]


def test_a_state_goes_through_torch_load_and_on_with_the_same_draws(tmp_path):
    buffer, other = filled(), TensorBuffer(None, backend="numpy", max_bytes=1e9)
    other.add(1)
    state = through_torch(buffer, tmp_path / "checkpoint")
    other.load_state_dict(state)
    assert (other.capacity, other.streams, other.max_bytes) == (30, 2, 1e9)
    assert (other.ids, other.metadata) == (buffer.ids, buffer.metadata)
    assert other.stats().fields["obs"].backend == "numpy"
    for each in buffer, other:
        each.extend(pick(steps(44, streams=2), slice(40, None)))
    assert_same_items(other.sample_sequences(20, 3), buffer.sample_sequences(20, 3))
    other.load_state_dict(state)
    assert_same_items(other[:], filled()[:])


def test_loading_a_state_ends_the_open_episodes():
    buffer = TensorBuffer(9)
    buffer.add({"done": False})
    buffer.load_state_dict(buffer.state_dict())
    buffer.add({"done": False})
    assert len(buffer.episodes()) == 2


def test_a_sampler_s_state_has_its_priorities_and_other_items_reset_them(tmp_path):
    sampler, other = PrioritizedSampler(filled(), 1), PrioritizedSampler(TensorBuffer(5))
    sampler.update(range(10, 39), torch.zeros(29))
    other.load_state_dict(through_torch(sampler, tmp_path / "checkpoint"))
    assert (other.alpha, other.sample(9)[0]["id"].tolist()) == (1, [39] * 9)
    with pytest.raises(FormatError, match="no priorities"):
        other.load_state_dict(TensorBuffer(3).state_dict())
    assert other.sample(9)[1].tolist() == [39] * 9
    other.buffer.load_state_dict(sampler.buffer.state_dict())
    assert other.sample(9)[1].tolist() == [39] * 9
    sampler.buffer.add(sampler.buffer[0])
    other.buffer.load_state_dict(sampler.state_dict())
    assert len(other.sample(999)[1].unique()) == 30


def test_a_wrong_state_changes_nothing():
    buffer, file = filled(), filled().state_dict()["file"]
    flipped = file.clone()
    flipped[len(file) // 2] ^= 1
    for state in {}, None, {"file": 3}, {"file": file[:-9]}, {"file": flipped}:
        with pytest.raises(FormatError):
            buffer.load_state_dict(state)
    assert_same_items(buffer.sample(9), filled().sample(9))


def test_every_copy_has_metadata_of_its_own(tmp_path):
    buffer = filled()
    buffer.save(tmp_path / "saved")
    copies = TensorBuffer.load(tmp_path / "saved"), buffer.converted(), copy.deepcopy(buffer)
    buffer.metadata["cameras"].append(print)
    assert [each.metadata for each in copies] == [filled().metadata] * 3
    assert TensorBuffer(1).metadata == {}
    with pytest.raises(ValueError, match="cannot keep 'metadata'"):
        buffer.save(tmp_path / "saved")
