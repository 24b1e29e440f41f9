"""Files and pickles of every format version open whole."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest

import shards
from items import assert_same_items, pick
from oracle import assert_same_bits, assert_same_contents, assert_same_draws
from samples import (
    FIRST_VERSIONS,
    HERE,
    MAKERS,
    Pose,
    WithCosts,
    WithHistory,
    items,
    named_streams,
    pictures,
    replay,
    storage,
    wide_numbers,
    with_history,
)
from stored import chains
from torchxb import TensorBuffer, sb3
from torchxb._core.array import refs_of, stored_field
from torchxb._core.filter_choice import filters_in_use
from torchxb._io.archive import FORMAT_VERSION
from torchxb_kernels.format import Kind
from twins import epoch

ray, new_buffer = shards.ray, shards.new_buffer


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def folder(request):
    return HERE / str(request.param)


def require_version(folder, first):
    if int(folder.name) < first:
        pytest.skip(f"it is new in version {first}")


@pytest.fixture(params=["file", "pickle"])
def opened(request, folder):
    """Gives the saved buffer of a name, and a new one with the same contents."""

    def opened(name):
        require_version(folder, FIRST_VERSIONS.get(name, 1))
        new = MAKERS[name]()
        if request.param == "file" and name != "rollout":
            return type(new).load(folder / f"{name}.zip"), new
        if np.lib.NumpyVersion(np.__version__) < "1.26.1":
            pytest.skip("this NumPy cannot read the arrays in NumPy 2's pickles")
        return pickle.loads((folder / f"{name}.pkl").read_bytes()), new

    return opened


def test_a_tensor_buffer(opened):
    old, new = opened("tensor")
    expected = pick(items(), slice(2, None))
    assert_same_items(old[:] | {"value": expected["value"]}, expected)
    for buffer in old, new:
        buffer.extend(items(3))
    assert_same_items(old.sample(20), new.sample(20))


def test_named_streams(folder):
    require_version(folder, 2)
    old, new = TensorBuffer.load(folder / "streams.zip"), named_streams()
    assert old.ids == range(10, 16)
    assert_same_items(old[:], new[:])
    assert old.sample_sequences(1, 3, None)["step"].tolist() == [[2, 4, 5]]


def test_pixel_records_and_roots(opened):
    old = opened("pictures")[0]
    assert_same_items(old[:], pictures())
    found = {tuple(record.kind for record in chain) for c in range(3) for chain in chains(old, c)}
    assert (Kind.DELTA, Kind.DELTA, Kind.ROOT) in found
    assert {(Kind.PIXEL_DELTA, Kind.PIXEL_DELTA, Kind.PIXEL_ROOT), (Kind.PIXEL_KEY,)} <= found
    old.extend(pick(pictures(), slice(5)))
    assert_same_items(old[:], pick(pictures(), np.arange(5, 19) % 14))


def test_filtered_stacks(opened):
    old, expected = opened("filtered")[0], wide_numbers()
    assert_same_items(old[:], expected)
    columns = old._ring.table.columns
    found = [filters_in_use(stored_field(c).table, refs_of(c)[:11]) for c in columns]
    assert found == ["table", "gradient", "planes"]
    old.extend(pick(expected, slice(5)))
    assert_same_items(old[:], pick(expected, np.arange(5, 17) % 12))


def test_containers_text_and_widening(opened):
    old = opened("containers")[0]
    batch = old[:]
    assert (batch["task"], batch["info"]) == (["lift", None, "lift", "sm\u00f8r"], {})
    assert [(key, type(agent)) for key, agent in batch["agents"].items()] == [(0, tuple), (7, Pose)]
    assert batch["agents"][7].place[:, 0].tolist() == [0.25, 0.5, 0.75, 1]
    old.add(old[0] | {"reward": 0.5, "task": "push"})
    assert old[:]["reward"].tolist() == [2, 3, 4, 0.5]
    assert old[:]["task"] == [None, "lift", "sm\u00f8r", "push"]


def test_episodes_and_metadata_of_a_buffer_with_no_capacity(opened):
    old = opened("episodes")[0]
    assert (old.capacity, old.metadata) == (None, {"env": "Counting-v0", "seeds": [1, 2]})
    obs = np.arange(13.0, 5013)
    old.extend({"obs": obs, "next_obs": obs + 1})
    assert [len(ids) for ids in old.episodes()] == [3, 2, 3, 5001]


def test_a_tensor_buffer_s_own_attributes(folder):
    require_version(folder, 3)
    old, new = WithHistory.load(folder / "history.zip"), with_history()
    assert repr((old.recent, old.seen, old.long)) == repr((new.recent, new.seen, new.long))


def test_priorities(opened):
    (batch, *old), (expected, *new) = (sampler.sample(50) for sampler in opened("priorities"))
    assert_same_items(batch, expected)
    assert_same_bits(old, new)


@pytest.mark.parametrize("name", ["replay", "n-step", "her", "compat"])
def test_a_replay_buffer(opened, name):
    old, new = opened(name)
    if name == "her":
        old.env = new.env = SimpleNamespace(
            env_method=lambda _, achieved, *rest, **more: [achieved.mean(axis=(1, 2, 3))]
        )
    assert type(old) is type(new)
    assert (old.observation_space, old.action_space) == (new.observation_space, new.action_space)
    assert_same_contents(old, new)
    assert_same_draws(old, new)


def test_a_prioritized_replay_buffer(opened):
    old, new = opened("prioritized")
    assert_same_contents(old, new)
    assert_same_draws(old, new)


def test_a_torchrl_storage(folder):
    pytest.importorskip("torchrl")
    require_version(folder, 2)
    new = storage()
    old = type(new)(12, ndim=2)
    old.loads(folder / "torchrl")
    assert (old[:].batch_size, old[:].names) == ((5, 2), [None, "env"])
    assert (old[:] == new[:]).all()


def test_a_subclass(folder):
    new = replay(WithCosts)
    if folder.name == "1":
        old = WithCosts.from_sb3(sb3.ReplayBuffer.load(folder / "replay.zip"))
    else:
        old = WithCosts.load(folder / "subclass.zip")
        assert_same_bits(old.costs, new.costs)
        assert repr(old.summary) == repr(new.summary)
    assert_same_draws(old, new)


def test_a_rollout(opened):
    old, new = opened("rollout")
    assert_same_contents(old, new)
    assert_same_draws(old, new, epoch(4))


@pytest.mark.slow
def test_a_sharded_buffer(folder, new_buffer):
    batch = new_buffer(path=folder / "sharded").sample(200)
    ids = batch["value"].long().numpy()
    assert_same_bits(np.unique(ids), np.arange(8))
    assert_same_items(batch, pick(items(), ids))
