"""PrioritizedSampler, and the sum tree under it."""

import copy
import math
import pickle
import threading

import numpy as np
import pytest
import torch

from frequencies import assert_drawn_in_proportion
from oracle import assert_same_bits
from stream_model import StreamModel, use_small_parts
from torchxb import FormatError, PrioritizedSampler, TensorBuffer
from torchxb._core.backends import host_kernels
from torchxb._sampling.sum_tree import SumTree
from toys import sprite_stacks


def numbered(count, capacity=None, alpha=1.0, **options):
    """A sampler whose items are their own ids."""
    buffer = TensorBuffer(capacity or count, seed=0, **options)
    buffer.extend(np.arange(count))
    return PrioritizedSampler(buffer, alpha=alpha)


def masses_of(sampler):
    return sampler._state()["masses"].tolist()


def test_the_test_of_frequencies_sees_a_small_bias():
    masses = np.r_[np.full(20, 1.05), np.ones(20)]
    draws = np.random.default_rng(0).choice(40, 200_000, p=masses / masses.sum())
    assert_drawn_in_proportion(draws, masses)
    with pytest.raises(AssertionError, match="standard deviations"):
        assert_drawn_in_proportion(draws, np.ones(40))


@pytest.mark.parametrize("alpha", [0, 0.6, 1, 2])
def test_items_are_drawn_in_proportion(alpha, backend):
    sampler = numbered(130, capacity=100, alpha=alpha, backend=backend)
    priorities = np.random.default_rng(0).uniform(0.5, 5, 100)
    priorities[::7] = 0
    sampler.update(np.arange(30, 130), priorities)
    batch, ids, _ = sampler.sample(100_000)
    assert torch.equal(batch, ids)
    assert_drawn_in_proportion(ids - 30, priorities**alpha)


def test_no_epsilon_is_added():
    sampler = numbered(10)
    sampler.update(range(10), 1e-30 * np.arange(10))
    assert_drawn_in_proportion(sampler.sample(20_000)[1], np.arange(10))


@pytest.mark.parametrize("beta", [0, 0.4, 1])
def test_weights_are_divided_by_the_largest_in_the_batch(beta):
    sampler, priorities = numbered(50, alpha=0.7), np.geomspace(1e-6, 1e3, 50)
    sampler.update(torch.arange(50), torch.tensor(priorities, requires_grad=True)[:, None])
    _, ids, weights = sampler.sample(32, beta=beta)
    expected = (50 * priorities[ids] ** 0.7 / (priorities**0.7).sum()) ** -beta
    assert 0 not in ids
    assert (ids.dtype, weights.dtype, weights.max()) == (torch.int64, torch.float32, 1)
    np.testing.assert_allclose(weights, expected / expected.max(), rtol=1e-6)


def test_frames_are_exact():
    stacks, buffer = torch.from_numpy(sprite_stacks(61)), TensorBuffer(40)
    sampler = PrioritizedSampler(buffer)
    buffer.extend({"obs": stacks[:-1], "next_obs": stacks[1:]})
    batch, ids, _ = sampler.sample(64)
    assert_same_bits(batch, {"obs": stacks[ids], "next_obs": stacks[ids + 1]})


def test_weights_go_with_the_batch_and_ids_stay_on_the_host():
    batch, ids, weights = numbered(5, device="meta").sample(3)
    assert [tensor.device.type for tensor in (batch, ids, weights)] == ["meta", "cpu", "meta"]


def test_items_start_at_the_highest_priority_so_far():
    sampler = numbered(2, capacity=5)
    sampler.buffer.add(2)
    sampler.update([0], [8])
    sampler.buffer.add(3)
    sampler.update([0], [0.5])
    sampler.buffer.add(4)
    assert masses_of(sampler) == [0.5, 1, 1, 8, 8]
    sampler.buffer.extend(np.arange(5, 18))
    assert masses_of(sampler) == [8] * 5


def test_an_update_for_an_overwritten_item_is_dropped():
    sampler = numbered(4)
    sampler.buffer.extend([4, 5])
    sampler.update([0, 2, 1], [100, 3, 0])
    sampler.update([0], [7])
    sampler.buffer.add(6)
    assert masses_of(sampler) == [1, 1, 3, 1]


def test_the_last_mention_of_an_id_counts(backend):
    sampler = numbered(3, backend=backend)
    sampler.update([1, 2, 1, 1], [5, 4, 9, 2])
    assert (masses_of(sampler), sampler._masses.tree.total) == ([1, 2, 4], 7)


@pytest.mark.parametrize(
    ("ids", "priorities", "error", "cause"),
    [
        ([0, 1], [9, -1], ValueError, "-1"),
        ([0, 1], [9, math.nan], ValueError, "nan"),
        ([0, 1], [math.inf, 9], ValueError, "inf"),
        ([0, 1], [9, 1e200], ValueError, "too large"),
        ([0, 1], [9], ValueError, "2 ids and 1 priorities"),
        ([0, 3], [9, 9], ValueError, "no item has the id 3"),
        ([0, -1], [9, 9], ValueError, "no item has the id -1"),
        ([0.0], [9], TypeError, "whole numbers"),
        ([0], [9j], TypeError, "real numbers"),
    ],
)
def test_a_bad_update_changes_nothing(ids, priorities, error, cause):
    sampler = numbered(3, capacity=4, alpha=2)
    with pytest.raises(error, match=cause):
        sampler.update(ids, priorities)
    sampler.buffer.add(3)
    assert masses_of(sampler) == [1] * 4


def test_other_misuse_names_its_cause():
    sampler = numbered(2)
    sampler.update([], [])
    sampler.update([0, 1], [0, 0])
    for misuse, cause in [
        (lambda: sampler.sample(1), "every item's priority is 0"),
        (lambda: sampler.sample(1, beta=-1), "beta"),
        (lambda: PrioritizedSampler(sampler.buffer, alpha=math.nan), "alpha"),
        (lambda: PrioritizedSampler(TensorBuffer(3)).sample(1), "empty"),
    ]:
        with pytest.raises(ValueError, match=cause):
            misuse()
    with pytest.raises(TypeError, match="TensorBuffer"):
        PrioritizedSampler([])


def test_sums_do_not_drift(backend):
    sampler, rng = numbered(1000, backend=backend), np.random.default_rng(0)
    for _ in range(4000):
        sampler.update(rng.integers(1000, size=500), 10 ** rng.uniform(-6, 6, 500))
    smallest = 1e-6 * rng.integers(3, size=1000)
    sampler.update(np.arange(1000), smallest)
    assert sampler._masses.tree.total == pytest.approx(math.fsum(smallest), rel=1e-14, abs=0)
    assert_drawn_in_proportion(sampler.sample(50_000)[1], smallest)


@pytest.mark.parametrize("size", [1, 7, 8, 9, 64, 65, 513, 5000])
@pytest.mark.parametrize("scale", [1, 1e-320])
def test_both_trees_find_the_same_leaves_and_never_an_empty_one(size, scale):
    rng = np.random.default_rng(size)
    values = scale * 10 ** rng.uniform(-6, 6, size) * (rng.random(size) < 0.3)
    values[size // 2] = scale
    borders = values.cumsum() / values.sum()
    fractions = np.r_[0, 1, borders, np.nextafter(borders, 0), rng.random(500)]
    found = []
    for backend in "native", "numpy":
        tree = SumTree(size, host_kernels(backend))
        tree.set(np.arange(size), values)
        found.append(tree.find(fractions))
    assert_same_bits(*found)
    assert values[found[0]].all()
    if scale == 1:
        assert_same_bits(found[0][-500:], np.searchsorted(borders, fractions[-500:]))


def test_a_thread_may_add_meanwhile():
    sampler = numbered(8)
    adder = threading.Thread(target=lambda: [sampler.buffer.add(i) for i in range(8, 20_000)])
    adder.start()
    while adder.is_alive():
        batch, ids, _ = sampler.sample(16)
        sampler.update(ids, ids % 3 + 1)
        assert torch.equal(batch, ids)


def through_a_file(sampler, path):
    sampler.save(path)
    assert len(TensorBuffer.load(path)) == len(sampler.buffer)
    return PrioritizedSampler.load(path)


@pytest.mark.parametrize("count", [0, 6, 25])
@pytest.mark.parametrize(
    "duplicate",
    [through_a_file, lambda s, _: pickle.loads(pickle.dumps(s)), lambda s, _: copy.deepcopy(s)],
)
def test_a_saved_sampler_goes_on_as_the_original(duplicate, count, tmp_path):
    sampler = numbered(count, capacity=10, alpha=0.3)
    sampler.update(np.arange(count), 2.0 ** np.arange(count))
    results = []
    for each in sampler, duplicate(sampler, tmp_path / "saved"):
        each.buffer.extend([count, count + 1])
        each.update([count], [3])
        results.append(dict(zip("abc", each.sample(200), strict=True)))
    assert_same_bits(*results)


@pytest.mark.parametrize(
    "damage",
    [
        {"masses": np.array([1, -1, 1.0])},
        {"masses": np.array([1, np.nan, 1])},
        {"masses": np.ones(2)},
        {"masses": None},
        {"seen": 4},
        {"alpha": "one"},
        {"highest_mass": 1e308},
    ],
)
def test_impossible_priorities_are_refused(damage, tmp_path):
    sampler = numbered(3)
    sampler.buffer._ring.save(tmp_path / "saved", {"priorities": sampler._state() | damage})
    with pytest.raises(FormatError, match="priorities are damaged"):
        PrioritizedSampler.load(tmp_path / "saved")


def test_a_file_without_priorities_says_what_to_do(tmp_path):
    numbered(3).buffer.save(tmp_path / "saved")
    with pytest.raises(FormatError, match=r"TensorBuffer\.load"):
        PrioritizedSampler.load(tmp_path / "saved")


def test_a_buffer_may_hold_its_own_sampler():
    buffer = TensorBuffer(3)
    buffer.extend(np.arange(3))
    buffer.sampler = PrioritizedSampler(buffer)
    buffer.sampler.update([0, 1], [0, 0])
    loaded = pickle.loads(pickle.dumps(buffer))
    assert loaded.sampler.buffer is loaded
    assert loaded.sampler.sample(9)[0].tolist() == [2] * 9


@pytest.mark.parametrize("seed", range(8))
def test_windows_are_drawn_by_their_first_item_s_priority_through_any_history(seed, monkeypatch):
    use_small_parts(monkeypatch, seed)
    rng, streams = np.random.default_rng(seed), [1, 3][seed % 2]
    buffer, model = TensorBuffer(40, streams=streams, seed=0), StreamModel(40, streams)
    sampler, priorities = PrioritizedSampler(buffer, alpha=1), {}
    for _ in range(40):
        done = rng.random(rng.choice([1, 4, 50])) < 0.15
        stream = rng.integers(0, streams, len(done)) if seed > 3 else None
        buffer.extend(model.extend(done, stream), stream)
        ids, given = rng.choice(model.ids, 8), rng.choice([0, 0.5, 1], 8)
        sampler.update(ids, given)
        priorities |= dict(zip(ids.tolist(), given, strict=True))
        model.done[ids[0]] ^= True
        buffer.update(ids[0], {"done": model.done[ids[0]]})
        length, boundary = int(rng.choice([1, 3, 3, 6])), rng.choice(["auto", "auto", None])
        windows = [w for w in model.windows(length, boundary) if priorities.get(w[0], 1)]
        if not windows:
            with pytest.raises(ValueError, match=r"no sequence of|every window's priority is 0"):
                sampler.sample_sequences(1, length, boundary=boundary)
            continue
        batch, ids, weights = sampler.sample_sequences(2000, length, 1, boundary)
        assert np.unique(batch["id"], axis=0).tolist() == windows
        assert torch.equal(ids, batch["id"][:, 0])
        drawn = np.array([priorities.get(i, 1) for i in ids.tolist()])
        assert weights.tolist() == (drawn.min() / drawn).tolist()
        if rng.random() < 0.05:
            buffer.clear()
            model.clear()


def test_items_that_begin_no_window_take_no_share_however_high_their_priority():
    sampler = PrioritizedSampler(TensorBuffer.from_episodes([range(5), range(2)], seed=0), 1)
    sampler.update(range(7), [1, 2, 5, 1e30, 1e30, 1e30, 1e30])
    assert_drawn_in_proportion(sampler.sample_sequences(9000, 3)[1], np.array([1, 2, 5]))
    for length in 6, 10**12:
        with pytest.raises(ValueError, match=f"no sequence of {length} fits"):
            sampler.sample_sequences(1, length)


def test_ids_are_on_the_cpu_whatever_the_default_device():
    buffer = TensorBuffer.from_episodes([range(5)])
    sampler = PrioritizedSampler(buffer)
    with torch.device("meta"):
        ids = [sampler.sample(2)[1], sampler.sample_sequences(2, 2)[1], buffer.episodes()[0]]
        ids += buffer.sample(2, return_ids=True)[1], buffer.state_dict()["file"]
    assert {each.device.type for each in ids} == {"cpu"}
