"""TensorBuffer gives back exactly what it was given, and refuses what it cannot."""

import copy
import enum
import os
import pickle
import pickletools
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler

from items import assert_same_items, pick, steps
from torchxb import TensorBuffer
from toys import noise

DATA = steps(90, streams=3)


def filled(capacity=40, data=DATA, **options):
    buffer = TensorBuffer(capacity, **{"streams": 3, "seed": 0} | options)
    buffer.extend(data)
    return buffer


@given(
    capacity=st.integers(1, 20),
    streams=st.integers(1, 4),
    sizes=st.lists(st.none() | st.integers(0, 30), min_size=1, max_size=3),
    backend=st.sampled_from(["native", "numpy"]),
)
def test_any_mix_of_add_and_extend_keeps_the_newest(capacity, streams, sizes, backend):
    buffer, end = TensorBuffer(capacity, streams=streams, backend=backend), 0
    for size in sizes:
        if size is None:
            buffer.add(pick(DATA, end))
        else:
            buffer.extend(pick(DATA, slice(end, end + size)))
        end += 1 if size is None else size
        assert len(buffer) == min(end, capacity)
        assert_same_items(buffer[:], pick(DATA, slice(end - len(buffer), end)))


DTYPE_NAMES = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64 "
    "complex64 complex128 float8_e4m3fn float8_e5m2"
)


@pytest.mark.parametrize("name", DTYPE_NAMES.split())
def test_every_bit_of_every_dtype_survives(name, tmp_path):
    dtype = getattr(torch, name)
    bits = torch.from_numpy(noise(5, 300 * dtype.itemsize) >> 7 * (name == "bool"))
    values = bits.view(dtype)
    batch = {"large": values, "small": {"vector": values[:, :3], "scalar": values[:, 0]}}
    buffer = TensorBuffer(8)
    buffer.add(pick(batch, 0))
    buffer.extend(pick(batch, slice(1, None)))
    buffer.save(tmp_path / "saved")
    for each in (buffer, TensorBuffer.load(tmp_path / "saved")):
        assert_same_items(each[:], batch)
        assert_same_items(each[2], pick(batch, 2))


@pytest.mark.parametrize(
    ("item", "expected"),
    [
        (0.1, torch.tensor(0.1, dtype=torch.float64)),
        (True, torch.tensor(True)),
        (np.float32(2), torch.tensor(2.0)),
        ([1, 2], torch.tensor([1, 2])),
        ([torch.ones(2).bfloat16()] * 3, torch.ones(3, 2).bfloat16()),
        (np.arange(300, dtype=">i4"), torch.arange(300, dtype=torch.int32)),
        (np.arange(300)[::-1], torch.arange(300).flip(0)),
        (np.zeros((0, 2)), torch.zeros(0, 2).double()),
        (torch.eye(20, 30, requires_grad=True).T, torch.eye(30, 20)),
        (torch.tensor([1j]).conj(), torch.tensor([complex(0, -1)])),
    ],
)
def test_an_item_may_be_any_array_like(item, expected):
    buffer = TensorBuffer(2)
    buffer.add(item)
    assert_same_items(buffer[0], expected)
    assert not buffer[0].requires_grad


def test_later_items_take_the_first_ones_dtypes_and_any_key_order():
    buffer = TensorBuffer(2)
    buffer.add({"r": np.float32(0), "a": np.uint8(0), "h": torch.zeros(()).bfloat16()})
    buffer.add({"h": 1.5, "a": 255.0, "r": 0.1})
    expected = {"r": np.float32(0.1), "a": np.uint8(255), "h": torch.tensor(1.5).bfloat16()}
    assert_same_items(buffer[1], expected)


def test_what_is_stored_and_what_is_returned_are_copies():
    data = {key: value.clone() for key, value in DATA.items()}
    buffer = filled(90, data)
    for tensor in (*data.values(), *buffer[:].values(), *buffer[3].values()):
        tensor.zero_()
    assert_same_items(buffer[:], DATA)


@pytest.mark.parametrize(
    "index",
    [
        *(0, -1, -40, np.int32(7), torch.tensor(5), [], [3, -3, 3], range(4)),
        *(slice(5, None, 3), slice(None, None, -1), slice(-5, 99), slice(9, 2)),
        *(torch.tensor([[1, 2], [39, -2]]), np.array([2, 30], np.uint8), np.arange(40) % 3 == 0),
    ],
    ids=repr,
)
def test_indexing_is_by_age(index):
    ids = np.arange(50, 90)[index.numpy() if isinstance(index, torch.Tensor) else index]
    assert_same_items(filled()[index], pick(DATA, torch.from_numpy(np.array(ids))))


@pytest.mark.parametrize("index", [40, -41, [0, 40], torch.tensor([-41]), np.uint64(2**64 - 1)])
def test_an_index_out_of_range_is_refused(index):
    with pytest.raises(IndexError, match="out of range for a buffer of 40 items"):
        filled()[index]


@pytest.mark.parametrize("index", [1.0, "obs", (0, 1), None, [True, False], True])
def test_other_kinds_of_index_are_refused(index):
    with pytest.raises(TypeError, match="index with an integer"):
        filled()[index]


def test_an_empty_buffer_says_so():
    buffer = TensorBuffer(5)
    assert (len(buffer), list(buffer), list(buffer.minibatches(2))) == (0, [], [])
    assert (buffer.stats().items, buffer.stats().fields) == (0, {})
    with pytest.raises(ValueError, match="the buffer is empty"):
        buffer.sample(1)


def test_samples_are_whole_items_drawn_evenly_and_follow_the_seed(backend):
    batch = filled(backend=backend).sample(200)
    assert_same_items(batch, pick(DATA, batch["id"]))
    assert_same_items(filled().sample(200), batch)
    assert not torch.equal(filled(seed=1).sample(200)["id"], batch["id"])
    counts = torch.bincount(filled(data=DATA["id"]).sample(40_000) - 50)
    assert len(counts) == 40
    assert ((counts - 1000) ** 2 / 1000).sum() < 72  # chi-squared, 39 degrees, p = 0.001


def test_an_epoch_has_each_item_once():
    buffer = filled()
    first, second = ([batch["id"] for batch in buffer.minibatches(16)] for _ in range(2))
    assert [len(ids) for ids in first] == [16, 16, 8]
    assert sorted(torch.cat(first).tolist()) == list(range(50, 90))
    assert not torch.equal(first[0], second[0])
    assert [len(list(buffer.minibatches(n, drop_last=True))) for n in (16, 20, 41)] == [2, 2, 0]


@pytest.mark.parametrize("context", [None, "fork", pytest.param("spawn", marks=pytest.mark.slow)])
@pytest.mark.filterwarnings("ignore:.*(use of fork|This DataLoader will create)")
def test_it_is_a_dataset(context):
    if context == "fork" and not hasattr(os, "fork"):
        pytest.skip("this system cannot fork")
    workers = {"num_workers": 2, "multiprocessing_context": context} if context else {}
    batches = list(DataLoader(filled(), batch_size=16, **workers))
    assert len(batches) == 3
    for at, batch in zip((50, 66, 82), batches, strict=True):
        assert_same_items(batch, pick(DATA, slice(at, at + 16)))


def test_a_loader_can_take_whole_batches():
    buffer = filled()
    sampler = BatchSampler(SequentialSampler(buffer), 16, drop_last=False)
    batch = next(iter(DataLoader(buffer, sampler=sampler, batch_size=None)))
    assert_same_items(batch, pick(DATA, slice(50, 66)))


def test_no_row_is_torn_while_another_thread_adds():
    def item(number):
        return {"image": np.full((30, 30), number), "number": number}

    def add():
        for number in range(1, 1500):
            buffer.add(item(number))

    buffer, writer = TensorBuffer(4), threading.Thread(target=add)
    buffer.add(item(0))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    writer.start()
    try:
        while writer.is_alive():
            for batch in (buffer.sample(8), buffer[:], *buffer.minibatches(4)):
                assert (batch["image"] == batch["number"][:, None, None]).all()
    finally:
        writer.join()
        sys.setswitchinterval(interval)
    assert buffer[-1]["number"] == 1499


def noisy_stacks(rows, streams, still=0):
    """Frames that no codec shrinks, so only sharing can. The first `still` ones are the same."""
    frames = noise(rows + 4, streams, 32, 32)
    frames[:still] = frames[still]
    stacks = np.stack([frames[at : at + rows + 1] for at in range(4)], 2).reshape(-1, 4, 32, 32)
    return stacks[:-streams], stacks[streams:]


@pytest.mark.parametrize(
    ("streams", "capacity", "chunk", "still"),
    [
        (1, 600, 1, 0),
        (3, 600, 1, 0),
        (3, 600, 3, 0),
        (3, 600, 7, 0),
        (3, 401, 600, 0),
        (2, 600, 600, 12),
    ],
)
def test_each_frame_is_stored_once_however_it_arrives(streams, capacity, chunk, still):
    obs, next_obs = noisy_stacks(600 // streams, streams, still)
    buffer = TensorBuffer(capacity, streams=streams)
    for at in range(0, 600, chunk):
        buffer.extend(pick({"next_obs": next_obs, "obs": obs}, slice(at, at + chunk)))
    assert buffer.stats().ratio > 7  # of 8


def test_stacks_with_no_twin_are_shared_when_streams_add_one_by_one():
    buffer = TensorBuffer(600, streams=3)
    for stack in noisy_stacks(200, 3)[0]:
        buffer.add(stack)
    assert buffer.stats().ratio > 3.5  # of 4


@pytest.mark.parametrize(
    "nest",
    [
        lambda now, then: {"obs": {"pixels": now}, "next_obs": {"pixels": then}},
        lambda now, then: {"robot": {"camera": now, "next_camera": then}},
        lambda now, then: {"next": {"pixels": then}, "pixels": now},
    ],
)
def test_nested_fields_pair_up_too(nest):
    batch = nest(*noisy_stacks(300, 1))
    buffer = filled(300, batch, streams=1)
    assert buffer.stats().ratio > 7
    assert_same_items(buffer[:], batch)


def test_fields_that_only_look_like_twins_stay_exact():
    x = noise(6, 400)
    batch = {"next_next_x": x[::-1].copy(), "x": x, "next_x": x + 1, "y": x, "next_y": x * 0.5}
    assert_same_items(filled(6, batch)[:], batch)


def test_a_codec_can_be_chosen_by_field():
    batch = {"a": {"b": DATA["obs"]}, "c": DATA["obs"], "next_c": DATA["next_obs"]}
    fields = filled(data=batch, codec={"a/b": "zstd/1", "c": "lz4"}).stats().fields
    assert [field.codec for field in fields.values()] == ["zstd/1", "lz4", "lz4"]
    with pytest.raises(ValueError, match="the field 'b'"):
        filled(data=batch, codec={"b": "lz4"})


TWO = pick(DATA, slice(2))


@pytest.mark.parametrize(
    ("batch", "cause"),
    [
        ({key: TWO[key] for key in TWO if key != "done"}, "'done' is missing"),
        (TWO | {"info": {"lives": [1, 2]}}, "'info/lives' is not a field"),
        (TWO | {"id": {"a": [1, 2]}}, "'id' is a dict"),
        (TWO["obs"], "'obs' is missing"),
        (TWO | {"next_obs": TWO["obs"].permute(0, 2, 3, 1)}, r"'next_obs' has shape \(2, 20, 20"),
        (TWO | {"id": [[1], [2]]}, r"'id' has shape \(2, 1\)"),
        (TWO | {"id": [1, 2, 3]}, "'id' has 3 items, and 'obs' has 2"),
        (TWO | {"id": 1}, r"'id' has shape \(\)"),
        (TWO | {"id": [1, [2, 3]]}, "cannot store 'id'"),
        (TWO | {"id": [1, 0.5]}, "'id' torch.int64, which cannot hold 0.5"),
        (TWO | {"id": [1, np.nan]}, "cannot hold nan"),
        (TWO | {"id": [1, 1j]}, "complex"),
        (TWO | {"obs": TWO["obs"].int() + 256}, "'obs' torch.uint8, which cannot hold"),
        (pick(DATA, 0), r"extend\(\) takes a batch"),
    ],
)
def test_a_refused_batch_names_the_field_and_adds_nothing(batch, cause):
    buffer = filled()
    with pytest.raises(ValueError, match=cause):
        buffer.extend(batch)
    assert_same_items(buffer[:], pick(DATA, slice(50, None)))


def test_a_batch_given_to_add_gets_a_hint():
    with pytest.raises(ValueError, match=r"add\(\) takes one item"):
        filled().add(TWO)


@pytest.mark.parametrize(
    ("batch", "error", "cause"),
    [
        ({"a": [b"bytes"]}, TypeError, "cannot store 'a'"),
        ({"a": [None, 1]}, TypeError, "cannot store 'a'"),
        ({"a": torch.eye(2).to_sparse()}, TypeError, "dense"),
        ({1.5: [1]}, TypeError, "strings"),
        ({"info": {}}, ValueError, "no fields"),
        ({"a/b": [1], "a": {"b": [1]}}, ValueError, "names of their own"),
        ({"a": [1], "b": [1, 2]}, ValueError, "'b' has 2 items"),
        (1.0, ValueError, "takes a batch"),
    ],
)
def test_a_refused_first_batch_fixes_no_fields(batch, error, cause):
    buffer = TensorBuffer(4)
    with pytest.raises(error, match=cause):
        buffer.extend(batch)
    buffer.extend(TWO)
    assert_same_items(buffer[:], TWO)


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda: TensorBuffer(0), ValueError, "capacity is at least 1"),
        (lambda: TensorBuffer(1.5), TypeError, "capacity is a whole number"),
        (lambda: TensorBuffer(9, streams=0), ValueError, "streams is at least 1"),
        (lambda: filled().sample(-1), ValueError, "n is at least 0"),
        (lambda: filled().minibatches(0), ValueError, "n is at least 1"),
    ],
)
def test_bad_arguments_are_named(call, error, cause):
    with pytest.raises(error, match=cause):
        call()


@pytest.mark.parametrize("duplicate", [copy.copy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_as_the_original_would(duplicate):
    buffer = filled()
    buffer.note = "mine"
    other = duplicate(buffer)
    assert other.note == "mine"
    for each in (buffer, other):
        each.extend(TWO)
    assert_same_items(other.sample(50), buffer.sample(50))


def test_a_pickle_names_nothing_private():
    words = {word for _, word, _ in pickletools.genops(pickle.dumps(filled())) if type(word) is str}
    assert {word for word in words if word.startswith("torchxb")} == {"torchxb"}


@pytest.mark.slow
def test_batches_go_to_the_assigned_device():
    buffer = filled()
    buffer.device = "meta"
    assert {tensor.device.type for tensor in buffer.sample(2).values()} == {"meta"}


@pytest.mark.slow
def test_it_does_not_import_sb3():
    code = "import sys, torchxb; torchxb.TensorBuffer(1).add(1); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "torchxb" in modules
    assert not {"stable_baselines3", "gymnasium"} & set(modules)


@pytest.mark.parametrize("name", ["obs", "next_obs"])
def test_a_twin_of_another_dtype_is_normalised_too(name):
    buffer = TensorBuffer(1)
    buffer.add({"obs": np.float32([100]), "next_obs": np.float64([120]), "next_other": 5.0})
    buffer.normalize(name, 100, 10)
    assert [value.item() for value in buffer[0].values()] == [0, 2, 5]


def test_keys_may_be_string_enums():
    key = enum.Enum("Key", {"OBS": "obs"}, type=str).OBS
    buffer = TensorBuffer(1)
    buffer.add({key: 3})
    assert buffer[0] == {"obs": 3}
