"""Housekeeping comes in bounded slices, follows the items, and keeps every byte and the bound."""

import tracemalloc
from collections import Counter
from unittest import mock

import numpy as np
import pytest
from test_interruptions import ctrl_c_at

from oracle import assert_same_bits
from stored import written
from torchxb import TensorBuffer
from torchxb._core import cleaner, reencoder
from torchxb._core.array import refs_of, stored_field
from torchxb._core.cleaner import Cleaner
from toys import noise


@pytest.fixture
def small_slices(monkeypatch):
    """Makes a field of a few megabytes take as many slices as one of hundreds."""
    monkeypatch.setattr(cleaner, "_SLICE_BYTES", 1 << 17)
    monkeypatch.setattr(cleaner, "_SLICE_REFS", 1 << 9)
    monkeypatch.setattr(cleaner, "_ROWS_AT_A_TIME", 1000)
    monkeypatch.setattr(cleaner, "SLACK_BYTES", 0)
    monkeypatch.setattr(reencoder, "_MOST_OWED_BYTES", 0)
    monkeypatch.setattr(reencoder, "_RAW_BYTES_A_SLICE", 1 << 18)


def field_of(buffer):
    return stored_field(buffer._ring.table.columns[0])


def assert_counts_are_those_of_the_rows(buffer):
    table = field_of(buffer).table
    refs = np.concatenate([refs_of(column) for column in buffer._ring.table.columns])
    uses = Counter({number: table.uses(number) for number in table.pages})
    assert +uses == Counter((refs[refs != 0] >> table.shift).tolist())


def scenes(streams, steps):
    """Stacks of two frames, in turns. Each stream has a background, with a corner that changes."""
    frames = np.tile(noise(streams, 32, 32), (steps + 2, 1, 1, 1))
    frames[..., :10, :10] = noise(steps + 2, streams, 10, 10, seed=1)
    stacks = np.stack([frames[:-1], frames[1:]], axis=2).reshape(-1, 2, 32, 32)
    return {"obs": stacks[:-streams], "next_obs": stacks[streams:]}


def part(items, index):
    return {name: array[index] for name, array in items.items()}


@pytest.mark.usefixtures("small_slices")
@pytest.mark.parametrize("capacity", [8000, 10_000_000])
def test_random_updates_stay_within_the_bound_in_small_steps_at_any_fill(capacity):
    rng, model = np.random.default_rng(0), noise(8000, 256, seed=1).astype(np.float32)
    buffer = TensorBuffer(capacity)
    buffer.extend({"z": model})
    field, fresh, steps, peak = field_of(buffer), buffer.stats().held_bytes, [], 0
    tracemalloc.start()
    for _ in range(250):
        ids, before = rng.choice(8000, 32, replace=False), field.head
        model[ids] = rng.random((32, 256))
        tracemalloc.clear_traces()
        buffer.update(ids, {"z": model[ids]})
        steps.append(field.head - before)
        peak = max(peak, tracemalloc.get_traced_memory()[1])
        assert buffer.stats().held_bytes < 1.6 * fresh + field.table.page_bytes
    tracemalloc.stop()
    assert sum(steps) > 3 * fresh, "the field was not cleaned"
    assert max(*steps, peak) < fresh / 2
    assert_same_bits(buffer[:]["z"].numpy(), model)
    assert_counts_are_those_of_the_rows(buffer)


@pytest.mark.usefixtures("small_slices")
@pytest.mark.parametrize("streams", [1, 128])
def test_a_ring_of_still_scenes_keeps_sharing_while_it_is_cleaned_in_slices(streams):
    items, size = scenes(streams, 36_000 // streams), 12_032
    buffer, most = TensorBuffer(size, streams=streams), 0
    for at in range(0, len(items["obs"]), 128):
        buffer.extend(part(items, slice(at, at + 128)))
        if at % 4096 == 0:
            field_of(buffer).cleaner._move_slice(buffer._store._target.stored)
            field_of(buffer).clean_at = field_of(buffer).items_written
        most = max(most, buffer.stats().held_bytes)
    assert most < 1.8 * buffer.converted().stats().held_bytes
    assert_same_bits({k: v.numpy() for k, v in buffer[:].items()}, part(items, slice(-size, None)))
    assert_counts_are_those_of_the_rows(buffer)


@pytest.mark.usefixtures("small_slices")
def test_scattered_updates_of_many_streams_are_put_back_in_order():
    first, rng = scenes(16, 300), np.random.default_rng(0)
    second = {name: 255 - array for name, array in first.items()}
    buffer = TensorBuffer(4800, streams=16)
    buffer.extend(first)
    fresh = buffer.stats().held_bytes
    for ids in np.split(rng.permutation(4800), 300):
        buffer.update(ids, part(second, ids))
    assert buffer.stats().held_bytes < 2 * fresh
    assert_same_bits({k: v.numpy() for k, v in buffer[:].items()}, second)


@pytest.mark.usefixtures("small_slices")
def test_any_mix_of_writes_gives_the_same_bytes_on_both_back_ends():
    source, pages = scenes(4, 500), []
    for backend in "native", "numpy":
        rng, end = np.random.default_rng(1), 0
        buffer, model = TensorBuffer(300, streams=4, backend=backend), part(source, np.arange(2000))
        for _ in range(40):
            count = int(rng.integers(1, 40))
            buffer.extend(part(model, slice(end, end + count)))
            end += count
            ids, others = np.unique(rng.integers(buffer.ids.start, end, 3)), rng.integers(2000)
            for name in model:
                model[name][ids] = source[name][others]
            buffer.update(ids, part(model, ids))
            assert_counts_are_those_of_the_rows(buffer)
        stored = {name: tensor.numpy() for name, tensor in buffer[:].items()}
        assert_same_bits(stored, part(model, slice(end - 300, end)))
        pages.append(written(field_of(buffer)))
    assert_same_bits(*pages)


def test_a_budget_refuses_a_large_field_without_reading_its_records():
    items = noise(20_000, 1000)
    buffer = TensorBuffer(len(items))
    buffer.extend(items)
    buffer.max_bytes = buffer.stats().held_bytes
    with mock.patch.object(Cleaner, "count_live_bytes", side_effect=AssertionError):
        for item in items[:3]:
            with pytest.raises(MemoryError):
                buffer.add(item)


@pytest.mark.usefixtures("small_slices")
def test_a_budget_holds_while_a_field_is_cleaned_in_slices():
    rng, model = np.random.default_rng(0), noise(4000, 1000)
    buffer = TensorBuffer(len(model))
    buffer.extend(model)
    buffer.max_bytes = budget = round(1.25 * buffer.stats().held_bytes)
    for seed in range(100):
        ids = rng.choice(len(model), 40, replace=False)
        model[ids] = noise(40, 1000, seed=seed + 1)
        buffer.update(ids, model[ids])
        assert buffer.stats().held_bytes <= budget
    assert_same_bits(buffer[:].numpy(), model)


def test_a_codec_may_be_given_for_a_whole_nested_dict():
    buffer = TensorBuffer(5, codec={"obs": "zstd", "obs/b": "lz4"})
    buffer.add({"obs": dict.fromkeys("ab", noise(300)), "obscure": noise(300)})
    codecs = {name: field.codec for name, field in buffer.stats().fields.items()}
    assert codecs == {"obs/a": "zstd", "obs/b": "lz4", "obscure": "none"}


@pytest.mark.usefixtures("small_slices")
def test_ctrl_c_anywhere_in_an_update_or_its_housekeeping_loses_nothing():
    rng, model = np.random.default_rng(0), scenes(4, 1000)
    model = {name: array.copy() for name, array in model.items()}
    buffer, interrupted = TensorBuffer(4000, streams=4), 0
    buffer.extend(model)
    for _ in range(150):
        ids = np.unique(rng.integers(4000, size=16))
        new = {name: 255 - array[ids] for name, array in model.items()}
        try:
            with ctrl_c_at(rng.integers(12_000)):
                buffer.update(ids, new)
        except KeyboardInterrupt:
            interrupted += 1
        if np.array_equal(buffer.get(ids)["obs"], new["obs"]):
            for name in model:
                model[name][ids] = new[name]
    assert 20 < interrupted < 150
    assert_same_bits({k: v.numpy() for k, v in buffer[:].items()}, model)
    assert_counts_are_those_of_the_rows(buffer)
