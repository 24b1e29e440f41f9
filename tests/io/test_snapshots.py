"""A file or a pickle is the buffer as it was when the call began, and holds nothing else."""

import pickle
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from items import assert_same_items, noise, pick
from oracle import assert_same_bits, contents
from saved import members_of
from torchxb import PrioritizedSampler, TensorBuffer, sb3
from torchxb._core.array import refs_of, stored_field
from torchxb._core.lock import Guard, frozen_columns
from torchxb._io import archive, frozen_rows
from toys import noise as frames
from twins import add_each, filled


@pytest.fixture
def path(tmp_path):
    return tmp_path / "buffer"


@pytest.fixture(params=["file", "pickle"])
def stored(request, path):
    """Gives a buffer's saved bytes, and the buffer that they make."""

    def stored(buffer):
        if request.param == "pickle":
            data = pickle.dumps(buffer)
            return data, pickle.loads(data)
        buffer.save(path)
        return path.read_bytes(), type(buffer).load(path)

    return stored


def found_in(data, images):
    return [at for at, image in enumerate(images) if image.tobytes()[100:132] in data]


@pytest.mark.parametrize("codec", ["auto", "none", "zstd"])
def test_overwritten_and_blanked_frames_are_left_out(codec, backend, stored):
    buffer, images = TensorBuffer(300, codec=codec, backend=backend), frames(400, 32, 32)
    buffer.extend({"obs": images[:200]})
    buffer.extend({"obs": images[200:]})
    blanked = [150, 151, 300, 399]
    buffer.update(blanked, {"obs": np.zeros((4, 32, 32), np.uint8)})
    data, loaded = stored(buffer)
    assert found_in(data, images) == [at for at in range(100, 400) if at not in blanked]
    for each in buffer, loaded:
        each.extend({"obs": images[:7]})
    assert_same_items(loaded[:], buffer[:])


def test_a_replay_buffer_s_overwritten_frames_are_left_out(stored):
    images = frames(31, 32, 32)
    data, _ = stored(filled(images, rows=10))
    assert found_in(data, images) == list(range(20, 31))


def test_a_conversion_drops_a_blanked_frame_that_others_are_differences_from(stored):
    images = frames(1, 32, 32).repeat(10, axis=0)
    images[1:].reshape(9, -1)[:, 100:132] = np.arange(9)[:, None]
    buffer = TensorBuffer(10)
    buffer.extend(images)
    buffer.update([0], np.zeros((1, 32, 32), np.uint8))
    assert found_in(stored(buffer)[0], images[:1]) == [0]
    assert found_in(stored(buffer.converted())[0], images[:1]) == []


@pytest.mark.filterwarnings("ignore:At its recent rate")
def test_pages_whose_numbers_are_far_apart_load(stored):
    buffer, items = TensorBuffer(600), noise(600)
    buffer.extend(pick(items, slice(300)))
    field = stored_field(buffer._ring.table.named_columns()["obs"])
    # The next page's number collides with page 1 in a table of 2 ** 20 rows, as after 275 GB.
    field.table.head[0] = (1 << 20) + 1 << field.geometry.shift
    buffer.extend(pick(items, slice(300, None)))
    loaded = stored(buffer)[1]
    assert_same_items(loaded[:], items)
    loaded.extend(pick(items, slice(100)))
    assert_same_items(loaded[:500], pick(items, slice(100, None)))


@pytest.fixture
def meanwhile(monkeypatch):
    """Has another thread do some work before a save opens its file. It must not have to wait."""

    def meanwhile(work):
        def replace_file(*arguments):
            thread = threading.Thread(target=lambda: done.append(work()), daemon=True)
            thread.start()
            thread.join(20)
            assert done, "the save holds the lock"
            original(*arguments)

        done, original = [], archive.replace_file
        monkeypatch.setattr(archive, "replace_file", replace_file)

    return meanwhile


@pytest.mark.parametrize("is_prioritized", [False, True])
@pytest.mark.parametrize("count", [1500, 2500])
def test_a_tensor_buffer_goes_on_while_it_is_saved(is_prioritized, count, meanwhile, path):
    def work():
        buffer.update(buffer.ids[::3], noise(len(buffer.ids[::3]), 1))
        buffer.add(pick(noise(1, 2), 0))
        for seed in 3, 4, 5:
            buffer.extend(noise(900, seed))
        sampler.update(buffer.ids, np.arange(2000.0))

    buffer = TensorBuffer(2000, seed=0)
    buffer.extend(noise(count))
    sampler = PrioritizedSampler(buffer)
    saved = sampler if is_prioritized else buffer
    saved.save(path)
    before = members_of(path)
    meanwhile(work)
    saved.save(path)
    assert members_of(path) == before
    assert buffer.ids.stop == count + 2701


def test_a_buffer_grows_and_is_updated_while_it_is_saved(meanwhile, path):
    def work():
        buffer.extend(noise(3000, 1))
        buffer.update(range(1500), noise(1500, 2))

    buffer = TensorBuffer(None)
    buffer.extend(pick(noise(1500), slice(1000)))
    buffer.extend(pick(noise(1500), slice(1000, None)))
    meanwhile(work)
    buffer.save(path)
    assert_same_items(TensorBuffer.load(path)[:], noise(1500))


def test_items_are_moved_and_encoded_again_while_they_are_saved(meanwhile, path):
    def work():
        for _ in range(20):
            ids = random.choice(2000, 300, replace=False)
            buffer.update(ids, {"obs": frames(300, 32, 32, seed=int(ids[0]))})
        assert (refs[2100:] != untouched).all()

    buffer, random = TensorBuffer(4000), np.random.default_rng(0)
    buffer.extend(noise(4000))
    refs = refs_of(buffer._ring.table.named_columns()["obs"])
    before, untouched = buffer[:], refs[2100:].copy()
    meanwhile(work)
    buffer.save(path)
    assert_same_items(TensorBuffer.load(path)[:], before)


@pytest.mark.parametrize("cls", [sb3.ReplayBuffer, sb3.PrioritizedReplayBuffer])
def test_a_replay_buffer_goes_on_while_it_is_saved(cls, meanwhile, path):
    buffer = cls.from_sb3(filled(frames(41, 32, 32), rows=30))
    buffer.rewards[:] = 7
    before = contents(buffer)
    meanwhile(lambda: add_each(buffer, frames(45, 32, 32, seed=1)))
    buffer.save(path)
    assert_same_bits(contents(cls.load(path)), before)
    assert not (buffer.rewards == 7).any()


def test_a_torchrl_storage_goes_on_while_it_is_saved(meanwhile, path):
    torchrl = pytest.importorskip("torchxb.torchrl", exc_type=ImportError)
    import torch
    from tensordict import TensorDict

    def batch(seed):
        return TensorDict({k: torch.from_numpy(v) for k, v in noise(50, seed).items()}, [50])

    storage, loaded = torchrl.CompressedStorage(50), torchrl.CompressedStorage(50)
    storage.set(range(50), batch(0))
    meanwhile(lambda: storage.set(range(50), batch(1)))
    storage.dumps(path)
    loaded.loads(path)
    assert (loaded[:] == batch(0)).all()
    assert (storage[:] == batch(1)).all()


ROWS = st.integers(0, 299)
WRITES = ROWS | st.builds(slice, ROWS, ROWS) | st.lists(ROWS, max_size=5).map(np.int64)


@given(st.integers(0, 300), st.lists(st.lists(WRITES, max_size=4), min_size=6, max_size=6))
def test_a_frozen_column_is_unchanged_by_writes_at_any_moment(used, writes):
    def write(places, value):
        for at in places:
            for hook in guard.before_write:
                hook([column], at)
            column[at] = value

    frozen_columns.clear()  # An earlier test's traceback may still hold a save.
    column, guard = np.zeros((300, 500), np.int32), Guard()
    column[:used] = np.arange(1, used + 1)[:, None]
    expected, parts = column.copy(), []
    frozen = frozen_rows.FrozenRows(column, used, guard)
    write(writes.pop(), 0)
    write(writes.pop(), -1)
    for part in frozen.streamed().parts:
        parts.append(part)
        write(writes.pop(), -2)
    rows = np.concatenate(parts)
    assert len(rows) >= used
    assert np.array_equal(rows, expected[: len(rows)])
    del frozen
    write([0], 0)
    assert guard.before_write == ()
