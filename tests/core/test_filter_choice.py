"""`auto` chooses a filter for wide numbers, and everything that a buffer does works with it."""

import gc
import pickle
import weakref
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import wide
from oracle import assert_same_bits
from stored import filled, page_bytes
from torchxb import TensorBuffer
from torchxb._core import filter_choice
from torchxb._core.array import reader_of, refs_of


def filter_of(buffer):
    return buffer.stats().fields["obs"].filter


def later_bytes(items):
    """What the second half of the items takes. By then a table has seen most of its values."""
    return filled(items).stats().held_bytes - filled(items[: len(items) // 2]).stats().held_bytes


def channels_last(items):
    return np.moveaxis(items, 1, -1)


@pytest.mark.parametrize("name", wide.SCENES)
def test_auto_finds_each_filter_and_stats_name_it(name):
    items = wide.SCENES[name](40)
    buffer, unfiltered = filled(items), filled(items, codec="rle")
    assert (filter_of(buffer), filter_of(unfiltered)) == (name, None)
    assert f"obs: {name}, then " in repr(buffer.stats())
    assert buffer.stats().held_bytes < 0.7 * unfiltered.stats().held_bytes


def test_noise_gets_no_filter():
    assert filter_of(filled(wide.with_noise(wide.depth(30), range(30)))) is None


@pytest.mark.parametrize(
    ("dtype", "order"),
    [(np.float16, np.asarray), (np.float32, channels_last), (np.float64, np.asarray)],
)
@pytest.mark.parametrize("to_floats", [wide.scaled, wide.normalised])
def test_a_float_image_takes_what_its_bytes_do(to_floats, dtype, order):
    frames = wide.film(300)
    assert later_bytes(order(to_floats(frames, dtype))) < 1.1 * later_bytes(order(frames))


def test_a_blank_opening_does_not_decide_the_table():
    frames = wide.film(300)
    frames[:5] = np.arange(0, 250, 50)[:, None, None, None]
    assert later_bytes(wide.normalised(frames)) < 1.1 * later_bytes(frames)


def test_one_item_that_does_not_fit_costs_only_itself():
    items = wide.scaled(wide.film(200))
    plain, buffer = filled(items), filled(wide.with_noise(items, [150]))
    assert filter_of(buffer) == "table"
    assert buffer.stats().held_bytes < plain.stats().held_bytes + 1.2 * items[0].nbytes


def test_the_filter_follows_the_data():
    labels = (wide.depth(200) // 300).astype(np.float32)
    buffer, names = TensorBuffer(100), []
    for part in labels, wide.depth(200):
        for item in part:
            buffer.add({"obs": item})
        assert_same_bits(buffer[:]["obs"].numpy(), part[-100:])
        names.append(filter_of(buffer))
    assert names == ["table", "gradient"]


@settings(max_examples=12)
@given(st.data(), st.sampled_from(["f2", "f4", "f8", "i2", "i8"]), st.integers(1, 3))
def test_odd_values_at_any_time_are_exact_and_stored_alike_by_both_back_ends(data, dtype, stack):
    frames = wide.film(30, (1, 32, 36)).astype(dtype)
    for row in data.draw(st.sets(st.integers(0, 29), max_size=4)):
        frames[row, 0, row, :8] = wide.odd_bits(dtype)
    frames = wide.with_noise(frames, data.draw(st.sets(st.integers(0, 29), max_size=8)))
    items = np.stack([np.concatenate(frames[at : at + stack]) for at in range(28)])
    stored = []
    for backend in "native", "numpy":
        buffer = TensorBuffer(27, backend=backend)
        for obs, next_obs in pairwise(items):
            buffer.add({"obs": obs, "next_obs": next_obs})
        batch = {name: tensor.numpy() for name, tensor in buffer[:].items()}
        assert_same_bits(batch, {"obs": items[:-1], "next_obs": items[1:]})
        stored.append(page_bytes(buffer))
    assert stored[0] == stored[1]


def test_bfloat16():
    items = torch.from_numpy(wide.scaled(wide.film(60))).bfloat16()
    buffer = TensorBuffer(60)
    buffer.extend({"obs": items})
    assert filter_of(buffer) == "table"
    assert torch.equal(buffer[:]["obs"], items)


def test_stacked_frames_are_still_shared():
    frames = wide.scaled(wide.film(103))
    stacks = np.stack([np.concatenate(frames[at : at + 3]) for at in range(101)])
    buffer = TensorBuffer(100)
    buffer.extend({"obs": stacks[:-1], "next_obs": stacks[1:]})
    assert buffer.stats().held_bytes < 1.1 * filled(frames).stats().held_bytes


@pytest.mark.parametrize("name", wide.SCENES)
def test_files_pickles_and_updates(name, tmp_path):
    items = wide.with_noise(wide.SCENES[name](60), [7])
    buffer = filled(items[:40], 60)
    buffer.save(tmp_path / "file")
    loaded = (TensorBuffer.load(tmp_path / "file", mmap=mmap) for mmap in (False, True))
    expected = np.concatenate([items[50:], items[10:]])
    for copy in buffer, pickle.loads(pickle.dumps(buffer)), *loaded:
        copy.extend({"obs": items[40:]})
        copy.update(np.arange(10), {"obs": items[50:]})
        assert_same_bits(copy[:]["obs"].numpy(), expected)
        assert filter_of(copy) == name


@pytest.mark.slow
@pytest.mark.parametrize("name", ["table", "gradient"])
def test_a_ring_under_updates_stays_small_and_loads(name, tmp_path):
    items, rng = wide.SCENES[name](200), np.random.default_rng(0)
    buffer = filled(items)
    live = buffer.stats().held_bytes
    for _ in range(40):
        rows, ids = rng.permutation(200)[:50], rng.permutation(200)[:50]
        items[ids] = items[rows]
        buffer.update(ids, {"obs": items[ids]})
    assert buffer.stats().held_bytes < 2 * live + (2 << 20)
    buffer.save(tmp_path / "file")
    assert_same_bits(TensorBuffer.load(tmp_path / "file")[:]["obs"].numpy(), items)


def test_under_a_budget_a_loaded_buffer_goes_on_with_its_table_and_keys(tmp_path):
    still = wide.normalised(wide.film(16, (3, 64, 64)))
    steps = np.repeat(still[None], 4, axis=0)
    steps[np.arange(4), :, :, np.arange(4), 0] = still[:, :, 9, 9]
    buffer = TensorBuffer(64, streams=16)
    buffer.extend({"obs": np.concatenate(steps[:3])})
    buffer.save(tmp_path / "file")
    loaded = TensorBuffer.load(tmp_path / "file")
    loaded.max_bytes = 1.2 * loaded.stats().held_bytes
    loaded.extend({"obs": steps[3]})
    assert_same_bits(loaded[:]["obs"].numpy(), np.concatenate(steps))


def test_an_encoder_with_a_table_is_freed(monkeypatch):
    made, growth = [], filter_choice._Growth
    monkeypatch.setattr(filter_choice, "_Growth", lambda *a: made.append(growth(*a)) or made[-1])
    filled(wide.scaled(wide.film(5)))
    last = weakref.ref(made.pop())
    gc.collect()
    assert last() is None


@pytest.mark.parametrize("damaged", ["stack", "root"])
def test_new_items_do_not_build_on_damaged_ones(damaged, tmp_path):
    items, path = wide.scaled(wide.film(1)), tmp_path / "file"
    buffer = filled(items, 10, max_bytes=1e9)
    buffer.save(path)
    (page,) = page_bytes(buffer).values()
    data, stack = bytearray(path.read_bytes()), refs_of(buffer._ring.table.columns[0]).item(0)
    # The page starts with the root's header and digest.
    data[data.index(page[:32]) + {"stack": stack % (1 << 18), "root": 6}[damaged]] ^= 0xEE
    path.write_bytes(data)
    loaded = TensorBuffer.load(path, mmap=True, verify=False)
    loaded.extend({"obs": items})
    assert_same_bits(loaded[1:]["obs"].numpy(), items)
    column = loaded._ring.table.columns[0]
    assert filter_choice.filters_in_use(reader_of(column).table, refs_of(column)) == "table"
