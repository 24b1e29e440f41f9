"""Sequences are uniform over the valid starts, whichever way those are found."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from items import assert_same_items, pick, steps
from torchxb import TensorBuffer
from torchxb._core import codecs as _codecs
from torchxb._sampling import sequences as _sequences
from torchxb._sampling import steps as _steps
from torchxb._sampling import streams as _streams
from torchxb._sampling.episodes import EpisodeIndex
from torchxb_kernels.format import Kind


def valid_starts(done, live, streams, length):
    return [
        start
        for start in live
        if start + (length - 1) * streams in live
        and not any(done[start + step * streams] for step in range(length - 1))
    ]


def flagged(done, first=0):
    return {"id": np.arange(first, len(done)), "done": np.array(done[first:], bool)}


def test_windows_hold_consecutive_items_of_one_stream(backend):
    data = steps(100, streams=3)
    buffer = TensorBuffer(50, streams=3, seed=0, backend=backend)
    buffer.extend(data)
    batch = buffer.sample_sequences(20, 4)
    assert batch["obs"].shape == (20, 4, 4, 20, 20)
    assert_same_items(batch, pick(data, batch["id"][:, :1] + 3 * torch.arange(4)))
    assert not batch["done"][:, :-1].any()
    assert buffer.sample_sequences(0, 4)["obs"].shape == (0, 4, 4, 20, 20)


@pytest.mark.parametrize("rounds", [(2, 8), ()], ids=["drawn again", "listed"])
@given(
    capacity=st.integers(1, 30),
    streams=st.integers(1, 3),
    length=st.integers(1, 5),
    parts=st.lists(st.lists(st.sampled_from([0, 0, 0, 1]), min_size=1, max_size=25), max_size=5),
)
def test_every_valid_start_comes_up_and_no_other(rounds, capacity, streams, length, parts):
    buffer, done = TensorBuffer(capacity, streams=streams, seed=0), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_sequences, "_DRAWS_A_WINDOW", rounds)
        patch.setattr(_streams, "_ITEMS_A_PART", 7)
        for part in parts:
            done += part
            buffer.extend(flagged(done, len(done) - len(part)))
            live = range(len(done))[-capacity:]
            for boundary, ends in (("done", done), (None, [0] * len(done))):
                if expected := valid_starts(ends, live, streams, length):
                    starts = buffer.sample_sequences(600, length, boundary)["id"][:, 0]
                    assert starts.unique().tolist() == expected
                else:
                    with pytest.raises(ValueError, match=f"no sequence of {length} fits"):
                        buffer.sample_sequences(1, length, boundary)


@pytest.mark.parametrize("short_episodes", [0, 40, 3000])
def test_starts_are_equally_likely_however_rare(short_episodes):
    done = np.concatenate([np.arange(n) == n - 1 for n in [10, *[3] * short_episodes, 30]])
    buffer = TensorBuffer(len(done), seed=0)
    buffer.extend(flagged(done))
    ids = torch.cat([buffer.sample_sequences(100, 6)["id"][:, 0] for _ in range(150)])
    starts, counts = ids.unique(return_counts=True)
    assert starts.tolist() == valid_starts(done, range(len(done)), 1, 6)
    assert ((counts - 500) ** 2 / 500).sum() < 58.3  # chi-squared, 29 degrees, p = 0.001


@pytest.mark.parametrize("episode", [100, 3], ids=["common starts", "rare starts"])
def test_a_call_does_not_look_at_the_whole_buffer(episode, monkeypatch):
    done = np.arange(200_000) % episode == 0
    done[-50:] = False
    buffer, looked_at = TensorBuffer(len(done), seed=0), []
    buffer.extend(flagged(done))
    buffer.sample_sequences(4, 8)
    is_end = EpisodeIndex.is_end

    def counting(self, rule, rows, following):
        looked_at.append(rows.size)
        return is_end(self, rule, rows, following)

    monkeypatch.setattr(EpisodeIndex, "is_end", counting)
    buffer.add({"id": 0, "done": False})
    buffer.sample_sequences(4, 8)
    assert 0 < sum(looked_at) < 1000


def test_a_frame_is_decoded_once_a_window(backend, monkeypatch):
    buffer, expanded = TensorBuffer(60, seed=0, codec="gzip", backend=backend), []
    buffer.extend(steps(60))
    expand = _codecs._EXPANDERS[Kind.GZIP]
    monkeypatch.setitem(_codecs._EXPANDERS, Kind.GZIP, lambda *a: expanded.append(a) or expand(*a))
    buffer.sample_sequences(1, 32, None)
    assert len(expanded) == 32 + 4


def test_several_fields_of_any_dtype_can_mark_ends():
    ids = np.arange(12)
    buffer = TensorBuffer(12, seed=0)
    buffer.extend({"id": ids, "end": {"true": (ids == 3)[:, None] * 1.0}, "timeout": ids == 7})
    starts = buffer.sample_sequences(99, 4, ["end/true", "timeout"])["id"][:, 0]
    assert starts.unique().tolist() == [0, 4, 8]


@pytest.mark.parametrize(
    ("length", "boundary", "cause"),
    [
        (11, None, r"holds 20 items in 2 stream\(s\), so the longest has 10"),
        (8, "done", "'done' ends every stored episode sooner.*boundary=None"),
        (2, "terminal", "boundary='terminal' must name a field.*'done'"),
        (2, "obs", "one value an item"),
        (0, None, "length is at least 1"),
        (10**12, None, "the longest has 10"),
    ],
)
def test_the_error_says_why_no_window_fits(length, boundary, cause):
    buffer = TensorBuffer(20, streams=2)
    buffer.extend(steps(20, streams=2, episode=3))
    with pytest.raises(ValueError, match=cause):
        buffer.sample_sequences(1, length, boundary)


@pytest.mark.parametrize("lengths", [5, 40])
def test_many_lengths_in_turn_do_not_look_at_the_whole_buffer(lengths, monkeypatch):
    monkeypatch.setattr(_sequences, "_DRAWS_A_WINDOW", ())
    done = np.arange(200_000) % 2000 == 1999
    buffer, looked_at = TensorBuffer(len(done), seed=0), []
    buffer.extend(flagged(done))
    for length in range(2000, 2000 - lengths, -1):
        buffer.sample_sequences(2, length)
    is_end, wrapped_range = EpisodeIndex.is_end, _steps.wrapped_range

    def counting_ends(self, rule, rows, following):
        looked_at.append(rows.size)
        return is_end(self, rule, rows, following)

    def counting_rows(first, end, size):
        looked_at.append(end - first)
        return wrapped_range(first, end, size)

    monkeypatch.setattr(EpisodeIndex, "is_end", counting_ends)
    monkeypatch.setattr(_steps, "wrapped_range", counting_rows)
    for length in range(2000, 2000 - lengths, -1):
        looked_at.clear()
        buffer.add({"id": 0, "done": True})
        assert not buffer.sample_sequences(2, length)["done"][:, :-1].any()
        assert sum(looked_at) < 1000


@pytest.mark.parametrize("block", [1, 4, 128])
@pytest.mark.parametrize("streams", [1, 3])
def test_the_index_finds_the_nth_valid_start_through_wraps_and_gaps(block, streams, monkeypatch):
    monkeypatch.setattr(_sequences, "_DRAWS_A_WINDOW", ())
    monkeypatch.setattr(_steps, "_BLOCK_ITEMS", block)
    monkeypatch.setattr(_steps, "_MOST_ITEMS", 50)
    monkeypatch.setattr(_steps, "_LENGTHS_KEPT", 3)
    rng, buffer, done = np.random.default_rng(0), TensorBuffer(255, streams=streams), []
    for added in [100, *rng.choice([1, 2, 9, 70, 600], 60)]:
        done += list(rng.random(added) < rng.choice([0, 0.1, 0.2]))
        buffer.extend(flagged(done, len(done) - added))
        length = int(rng.integers(2, 7))
        valid = np.array(valid_starts(done, range(len(done))[-255:], streams, length))
        buffer.seed(0)
        ranks = np.random.RandomState(np.random.PCG64(0)).randint(0, len(valid), 300, np.int64)
        assert buffer.sample_sequences(300, length)["id"][:, 0].tolist() == valid[ranks].tolist()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float16])
def test_a_flag_of_minus_zero_is_not_set(dtype):
    buffer = TensorBuffer(5, seed=0)
    buffer.extend({"id": range(5), "done": torch.tensor([-0.0, -1, -0.0, -0.0, 1]).to(dtype)})
    assert set(buffer.sample_sequences(99, 2)["id"][:, 0].tolist()) == {0, 2, 3}
    assert buffer.get_around(buffer.ids, {"id": 9})[0]["id"].tolist() == [1, 1, 4, 4, 4]


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda b: b.converted(boundary=["done"]), TypeError, r"one field, not \['done'\]"),
        (lambda b: b.converted(boundary=True), TypeError, "one field, not True"),
        (lambda b: b.sample_sequences(1, 1, True), TypeError, "boundary is a field's name"),
        (lambda b: b.sample_around(1, {"done": 0}, [["done"]]), TypeError, "boundary is a field's"),
        (lambda b: b.sample_around(1, {}), ValueError, r"offsets is an empty dict.*\['done'\]"),
    ],
)
def test_a_wrong_boundary_or_no_offsets_is_named(call, error, cause):
    buffer = TensorBuffer(5)
    buffer.add({"done": False})
    with pytest.raises(error, match=cause):
        call(buffer)
