"""Named streams: sequences and offsets follow each one, and frames stay shared."""

import pickle

import numpy as np
import pytest
import torch

from frequencies import assert_drawn_in_proportion
from items import assert_same_items, pick, steps
from stream_model import StreamModel, assert_like_model, use_small_parts
from torchxb import FormatError, TensorBuffer
from torchxb._sampling import streams as _streams


@pytest.mark.parametrize("seed", range(24))
def test_any_history_agrees_with_a_plain_model(seed, monkeypatch, tmp_path):
    rng = np.random.default_rng(seed)
    use_small_parts(monkeypatch, seed)
    capacity, streams = int(rng.choice([1, 7, 40, 90])), int(rng.choice([1, 2, 3, 5, 300]))
    buffer, model = TensorBuffer(capacity, streams=streams, seed=0), StreamModel(capacity, streams)
    for step in range(50):
        done = rng.random(rng.choice([0, 1, 1, 3, 8, 30, 100])) < rng.choice([0, 0.2])
        some = rng.integers(0, min(streams, 6), len(done)) * (streams // 6 or 1)
        stream = [None, some, some, int(rng.integers(streams))][rng.integers(4) * (step > 4)]
        batch = model.extend(done, stream)
        if len(done) == 1:
            buffer.add(pick(batch, 0), stream)
        else:
            buffer.extend(batch, stream)
        match rng.integers(20):
            case 0:
                buffer = pickle.loads(pickle.dumps(buffer))
            case 1:
                buffer.save(tmp_path / "saved")
                buffer = TensorBuffer.load(tmp_path / "saved")
                model.end_episodes()
            case 2:
                buffer.clear()
                model.clear()
            case 3 | 4 | 5 | 6 | 7 if model.done:
                ids = rng.integers(max(0, model.ids.start - 3), model.ids.stop, 4)
                flags = rng.random(4) < 0.4
                buffer.update(ids, {"done": flags})
                for i, flag in zip(ids, flags, strict=True):
                    model.done[i] = flag
        if rng.random() < 0.7:
            assert_like_model(buffer, model, int(rng.integers(1, 6)), rng.choice(["done", None]))


@pytest.mark.parametrize("short_episodes", [0, 2000])
def test_windows_are_equally_likely_however_uneven_the_streams(short_episodes):
    rng, capacity = np.random.default_rng(0), 150 + 3 * short_episodes
    buffer, model = TensorBuffer(capacity, streams=4, seed=0), StreamModel(capacity, 4)
    for count in 100, 0, 100:
        stream = rng.choice(3, count, p=[0.7, 0.2, 0.1]) if count else 3
        done = rng.random(count) < 0.03 if count else np.arange(3 * short_episodes) % 3 == 2
        buffer.extend(model.extend(done, stream), stream)
    starts = torch.cat([buffer.sample_sequences(200, 6)["id"][:, 0] for _ in range(50)])
    is_start = np.isin(np.arange(model.ids.stop), [window[0] for window in model.windows(6)])
    assert_drawn_in_proportion(starts, is_start)


def test_a_draw_sorts_only_the_items_that_are_new(monkeypatch):
    buffer, looked_at = TensorBuffer(100_000, streams=8, seed=0), []
    stream = np.random.default_rng(0).integers(0, 8, 150_000)
    buffer.extend({"done": np.zeros(len(stream), bool)}, stream)
    buffer.sample_sequences(4, 8)
    sort = _streams.StreamIndex._sorted

    def counting(self, streams, positions):
        looked_at.append(len(positions))
        return sort(self, streams, positions)

    monkeypatch.setattr(_streams.StreamIndex, "_sorted", counting)
    for _ in range(30):
        buffer.extend({"done": np.zeros(500, bool)}, 5)
        buffer.sample_sequences(4, 8)
    assert sum(looked_at) == 15_000


def test_streams_at_an_even_pace_never_move_or_rebuild_the_index(monkeypatch):
    buffer, rng = TensorBuffer(4000, streams=4, seed=0), np.random.default_rng(0)
    for lap in range(100):
        buffer.extend({"done": np.zeros(400, bool)}, rng.integers(0, 4, 400))
        buffer.sample_sequences(4, 8)
        for name in ("_move", "_rebuild") if not lap else ():
            monkeypatch.delattr(_streams.StreamIndex, name)
    assert len(buffer.episodes()) == 4


def test_an_interrupted_index_is_rebuilt(monkeypatch):
    buffer, model = TensorBuffer(20, streams=2, seed=0), StreamModel(20, 2)
    buffer.extend(model.extend([0] * 18, 1), 1)
    buffer.sample_sequences(1, 2)
    buffer.extend(model.extend([0] * 9, 0), 0)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(_streams.StreamIndex, "_move", interrupt)
        with pytest.raises(KeyboardInterrupt):
            buffer.sample_sequences(1, 2)
    assert_like_model(buffer, model, 3, "done")


def ragged(count=1200, streams=6):
    """Transitions, and the ids of those left once each stream has run at a pace of its own."""
    data, rng = steps(count, streams, (40, 40), episode=10**6), np.random.default_rng(0)
    stream = rng.permutation(np.arange(count) % streams)
    ids = np.empty(count, np.int64)
    ids[np.argsort(stream, kind="stable")] = np.argsort(np.arange(count) % streams, kind="stable")
    return data, pick(data, ids), stream


def test_frames_stay_shared_in_any_order(backend):
    in_turns, shuffled, stream = ragged()
    turns, named = (TensorBuffer(1200, streams=6, backend=backend) for _ in range(2))
    turns.extend(in_turns)
    for at in range(0, 1200, 5):
        named.extend(pick(shuffled, slice(at, at + 5)), torch.from_numpy(stream[at : at + 5]))
    for buffer in named, named.converted():
        assert_same_items(buffer[:], shuffled)
        assert buffer.stats().held_bytes < 1.1 * turns.stats().held_bytes
        windows = buffer.sample_sequences(50, 4)
        assert torch.equal(windows["obs"][:, 1:], windows["next_obs"][:, :-1])


@pytest.mark.parametrize(("capacity", "streams"), [(100, 6), (300, 1), (200, 4)])
def test_a_conversion_splices_no_streams(capacity, streams):
    _, data, stream = ragged(300)
    buffer = TensorBuffer(250, streams=6, seed=0)
    buffer.extend(data, stream)
    copy = buffer.converted(capacity, streams=streams, boundary="done")
    assert sorted(copy[:]["id"].tolist()) == sorted(data["id"][-min(capacity, 250) :].tolist())
    assert (copy.sample_sequences(2000, 2)["id"].diff() == 6).all()


@pytest.mark.parametrize(
    ("stream", "error", "cause"),
    [
        (3, ValueError, "stream 3 is out of range.*streams=3"),
        ([0, -1], ValueError, "stream -1 is out of range"),
        (np.array([0, 2**63], np.uint64), ValueError, "stream 9223372036854775808 is out"),
        ([0, 1, 2], ValueError, r"shape \(3,\) for 2 item"),
        ([[0, 1]], ValueError, r"shape \(1, 2\) for 2 item"),
        ([0.0, 1.0], TypeError, "whole number"),
        ([True, False], TypeError, "flatnonzero"),
        ("0", TypeError, "whole number"),
    ],
)
def test_a_wrong_stream_changes_nothing(stream, error, cause):
    buffer = TensorBuffer(9, streams=3)
    with pytest.raises(error, match=cause):
        buffer.extend({"a": [1, 2]}, stream)
    buffer.add({"b": 1})
    assert (buffer.ids, buffer._ring.named_streams) == (range(1), None)


def test_a_write_that_is_refused_names_no_stream():
    buffer, data = TensorBuffer(8, streams=2, seed=0), steps(16, streams=2)
    buffer.extend(pick(data, slice(8)), np.arange(8) % 2)
    buffer.max_bytes = 1
    with pytest.raises(MemoryError):
        buffer.extend(pick(data, slice(8, 12)), 1)
    assert (buffer.sample_sequences(99, 2, None)["id"].diff() == 2).all()


@pytest.mark.parametrize(
    "damage",
    [
        {"named_streams": np.array([0, 2], np.uint8)},
        {"named_streams": np.zeros(3, np.uint8)},
        {"named_streams": np.zeros(2)},
        {"origin": -1},
    ],
)
def test_damaged_streams_are_refused(damage):
    buffer = TensorBuffer(9, streams=2)
    buffer.extend([1, 2], 1)
    with pytest.raises(FormatError):
        TensorBuffer(1).__setstate__(buffer.__getstate__() | damage)
