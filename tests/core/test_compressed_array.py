"""`buffer.observations` reads like the ndarray that it stands for, and refuses every write."""

import copy
import operator
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from oracle import assert_same_bits
from torchxb.sb3 import ReplayBuffer, RolloutBuffer
from toys import image_space, noise, sprite_stacks
from twins import Twins, filled, replay_step, rollout_step

ITEM = (4, 8, 9)


@pytest.fixture(scope="module", params=["replay", "flattened rollout"])
def arrays(request):
    """Ours and SB3's. The replay buffer's last row was never written."""
    if request.param == "replay":
        twins = Twins(ReplayBuffer, 15, image_space(*ITEM), n_envs=3)
        for obs in noise(4, 3, *ITEM):
            twins.add(*replay_step(obs, obs))
    else:
        twins = Twins(RolloutBuffer, 5, image_space(*ITEM), n_envs=3)
        for obs in noise(5, 3, *ITEM):
            twins.add(*rollout_step(obs))
        twins.check()
    assert not isinstance(twins.ours.observations, np.ndarray)
    return twins.ours.observations, twins.theirs.observations


def assert_indexes_alike(arrays, key):
    ours, theirs = arrays
    try:
        expected = theirs[key]
    except IndexError:
        with pytest.raises(IndexError):
            ours[key]
        return
    actual = ours[key]
    assert isinstance(actual, (np.ndarray, np.generic))
    assert_same_bits(actual, expected)
    assert not actual.flags.writeable


@given(data=st.data())
def test_basic_indices(arrays, data):
    assert_indexes_alike(arrays, data.draw(hnp.basic_indices(arrays[1].shape, allow_newaxis=True)))


NUMBERS = st.integers(-3, 3)
PARTS = st.one_of(
    NUMBERS,
    NUMBERS.map(np.int64),
    st.slices(5),
    st.sampled_from([None, ..., True, False, slice(None), [], np.array(1)]),
    st.lists(NUMBERS, min_size=2, max_size=2),
    hnp.arrays(np.int32, st.sampled_from([(1,), (2,), (3, 1)]), elements=NUMBERS),
    hnp.arrays(bool, st.sampled_from([(5,), (3,), (4,), (15,), (5, 3), (3, 4), (15, 4), (8, 9)])),
)


@settings(max_examples=settings().max_examples * 3)
@given(key=PARTS | st.lists(PARTS, max_size=5).map(tuple))
def test_any_index(arrays, key):
    assert_indexes_alike(arrays, key)


@pytest.mark.parametrize(
    "key",
    [
        np.s_[[0, 2], [1, 0], :],
        np.s_[[0, 2], :, 1],
        np.s_[1, :, [0, 1]],
        np.s_[..., 0],
        np.s_[:, :, -1],
        np.s_[99],
        np.s_[0, 99],
        np.s_[0, 0, 0, 0, 0, 0],
        np.s_[..., ...],
        np.s_[1.0],
        np.s_["pixels"],
        np.s_[range(2)],
        np.s_[torch.tensor([2, 0])],
        np.s_[torch.tensor(1), 0],
    ],
    ids=repr,
)
def test_chosen_indices(arrays, key):
    assert_indexes_alike(arrays, key)


USES = {
    "description": lambda a: (a.shape, a.dtype, a.ndim, a.size, a.itemsize, a.nbytes, len(a)),
    "iteration": list,
    "reversed": lambda a: list(reversed(a)),
    "asarray": np.asarray,
    "cast": lambda a: np.asarray(a, np.float32),
    "astype": lambda a: a.astype(np.float32),
    "reshape": lambda a: a.reshape(-1, *ITEM),
    "transpose": lambda a: a.T,
    "mean": lambda a: a.mean(axis=0),
    "np.mean": lambda a: np.mean(a, axis=0),
    "np.max": np.max,
    "np.sort": np.sort,
    "np.concatenate": lambda a: np.concatenate([a, a[:1]]),
    "arithmetic": lambda a: 1 - a / 255,
    "comparison": lambda a: a == 7,
    "membership": lambda a: (7 in a, 0.5 in a),
    "mask": lambda a: a[a > 250],
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda a: pickle.loads(pickle.dumps(a)),
    "torch.tensor": torch.tensor,
    "torch.as_tensor": torch.as_tensor,
}


@pytest.mark.filterwarnings("ignore:Creating a tensor from a list")  # from torch 2.4
@pytest.mark.parametrize("use", USES)
def test_other_uses(arrays, use):
    assert_same_bits(*map(USES[use], arrays))


@pytest.mark.parametrize("duplicate", [np.array, copy.deepcopy, lambda a: a.copy()])
def test_a_copy_is_writable_and_apart(arrays, duplicate):
    duplicate(arrays[0])[...] = 1
    assert_same_bits(*arrays)


WRITES = {
    "item": lambda a: operator.setitem(a, 0, 1),
    "slice": lambda a: operator.setitem(a, np.s_[:], 1),
    "in place": lambda a: operator.iadd(a, 1),
    "out": lambda a: np.add(a, 1, out=a),
    "at": lambda a: np.add.at(a, 0, 1),
    "fill": lambda a: a.fill(1),
    "sort": lambda a: a.sort(),
    "np.put": lambda a: np.put(a, 0, 1),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_is_refused_and_names_add(arrays, write):
    with pytest.raises(TypeError, match=r"add\(\)"):
        WRITES[write](arrays[0])
    assert_same_bits(*arrays)


@pytest.mark.parametrize(
    "view", [lambda a: a[0], lambda a: a[[0]], np.asarray, lambda a: a.reshape(-1), next]
)
def test_a_write_cannot_get_lost_in_a_decoded_copy(arrays, view):
    with pytest.raises(ValueError, match="read-only"):
        view(iter(arrays[0]) if view is next else arrays[0])[...] = 1


def test_indexing_decodes_only_the_items_named():
    observations = filled(sprite_stacks(3), rows=10_000).observations
    tracemalloc.start()
    for key in (np.s_[1], np.s_[:2, 0, -1], np.s_[[0, 1], [0, 0], :], np.s_[[0, 1], 0, 3]):
        observations[key]
    assert observations[:, 0, 0, 0, 0].shape == observations[[0] * 10_000, 0, -1, 0, 0].shape
    assert not observations.flags.writeable
    assert "(10000, 1, 4, 84, 84)" in repr(observations)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < observations.nbytes / 50


@pytest.mark.parametrize("key", [np.s_[:, ..., 0], np.s_[[1, 0, 2], 0, -1], np.s_[::2, :, 1:, 2]])
def test_parts_of_many_items_are_picked_a_few_items_at_a_time(arrays, key, monkeypatch):
    monkeypatch.setattr("torchxb._core.array._CHUNK_BYTES", 2 * np.prod(ITEM))
    assert_indexes_alike(arrays, key)
