"""`load(path, mmap=True)`: the same buffer, read from the file, in this process and in workers."""

import copy
import json
import multiprocessing
import os
import pickle
import zipfile
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.utils.data import DataLoader

from items import assert_same_items, noise, pick
from oracle import assert_same_bits
from saved import members_of, rebuild
from torchxb import FormatError, PrioritizedSampler, TensorBuffer, sb3
from torchxb._io import checking
from torchxb._io import members as zip_members

ITEMS = 3000
FORMATS = Path(__file__).parents[1] / "formats"


@pytest.fixture
def path(tmp_path):
    buffer = TensorBuffer(ITEMS + 500, seed=0)
    buffer.extend(noise(ITEMS))
    buffer.save(tmp_path / "buffer")
    return tmp_path / "buffer"


def sent(buffer):
    return bytes(ForkingPickler.dumps(buffer))


class Subclass(TensorBuffer):
    pass


def test_it_is_the_buffer_that_load_gives(path):
    mapped, read = TensorBuffer.load(path, mmap=True), TensorBuffer.load(path)
    assert_same_items(mapped[:], noise(ITEMS))
    assert_same_items(mapped.sample(64), read.sample(64))
    ours, theirs = mapped.stats(), read.stats()
    assert (theirs.disk_bytes, ours.ratio) == (0, theirs.ratio)
    assert ours.held_bytes + ours.disk_bytes == theirs.held_bytes
    assert ours.held_bytes <= 1 << 18, "only the page that is being filled is in memory"
    assert "on disk" in repr(ours)


def test_writes_go_to_memory_and_never_to_the_file(path):
    before = path.read_bytes()
    mapped, read = TensorBuffer.load(path, mmap=True), TensorBuffer.load(path)
    for buffer in mapped, read:
        buffer.update(np.arange(0, ITEMS, 3), noise(ITEMS // 3, 1))
        buffer.extend(noise(1000, 2))
    assert_same_items(mapped[:], read[:])
    assert mapped.stats().disk_bytes > 2e6, "the file's pages are not compacted into memory"
    for buffer in mapped, read:
        buffer.extend(noise(ITEMS + 500, 3))
    assert_same_items(mapped[:], read[:])
    assert mapped.stats().disk_bytes == 0
    assert path.read_bytes() == before


@pytest.fixture
def latents(tmp_path):
    """A full ring with a mapped plain column of 4 KB a row, and room in memory for 25 rows."""
    buffer = TensorBuffer(100, codec="plain")
    buffer.extend(np.ones((100, 1000), np.float32))
    buffer.save(tmp_path / "latents")
    buffer = TensorBuffer.load(tmp_path / "latents", mmap=True)
    buffer.max_bytes = 100_000
    return buffer


def test_a_refused_write_uses_none_of_the_budget(latents):
    before, zeros = latents.stats(), np.zeros((30, 1000), np.float32)
    with pytest.raises(MemoryError):
        latents.update(range(30), zeros)
    with pytest.raises(MemoryError):
        latents.extend(zeros)
    assert latents.stats() == before
    latents.extend(zeros[:20])
    assert latents.stats().held_bytes == 80_000


def test_a_row_that_is_written_again_counts_once(latents):
    for value in range(40):
        latents.update([0, 7], np.full((2, 1000), value, np.float32))
    latents.add(np.zeros(1000, np.float32))  # This replaces item 0.
    assert (latents.stats().held_bytes, latents.stats().disk_bytes) == (8_000, 392_000)


def test_the_budget_leaves_out_the_file(path):
    buffer = TensorBuffer.load(path, mmap=True)
    buffer.max_bytes = buffer.stats().held_bytes + 150_000
    buffer.extend(noise(100, 1))
    with pytest.raises(MemoryError):
        buffer.extend(noise(100, 2))
    assert buffer.stats().held_bytes <= buffer.max_bytes


def test_it_can_be_saved_over_its_own_file(path):
    buffer = TensorBuffer.load(path, mmap=True)
    buffer.extend(noise(10, 1))
    buffer.save(path)
    assert_same_items(buffer[:ITEMS], noise(ITEMS))
    assert_same_items(TensorBuffer.load(path, mmap=True)[:], buffer[:])
    assert_same_items(pickle.loads(sent(buffer))[:], buffer[:])


def test_new_files_align_every_member(path):
    with zip_members.Reader(path.open("rb", buffering=0)) as file:
        assert {member.start % 64 for member in file.members("manifest.json").values()} == {0}
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None


def test_a_file_that_is_not_aligned_is_mapped_too(path):
    rebuild(path, members_of(path))
    buffer = TensorBuffer.load(path, mmap=True)
    assert buffer.stats().disk_bytes > 2.8e6
    assert_same_items(pickle.loads(sent(buffer))[:], noise(ITEMS))


@pytest.mark.parametrize("version", ["1", "2"])
def test_files_of_every_version(version):
    file = FORMATS / version / "tensor.zip"
    assert_same_items(TensorBuffer.load(file, mmap=True)[:], TensorBuffer.load(file)[:])


def test_a_flipped_bit_anywhere_is_refused(path):
    whole = path.read_bytes()
    with zip_members.Reader(path.open("rb", buffering=0)) as file:
        members = file.members("manifest.json").values()
    for at in [m.start + offset for m in members for offset in (-1, 0, m.size - 1)]:
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        with pytest.raises(FormatError):
            TensorBuffer.load(path, mmap=True)
    for size in 0, 3, len(whole) // 2:
        path.write_bytes(whole[:size])
        with pytest.raises(FormatError):
            TensorBuffer.load(path, mmap=True)


def test_bad_records_are_refused_even_if_the_file_says_that_they_were_checked(path):
    members = members_of(path)
    manifest = json.loads(members["manifest.json"])
    manifest["content"]["fields"]["obs"]["is_checked"] = True
    pages = max(members, key=lambda name: len(members[name]))
    changed = {"manifest.json": json.dumps(manifest), pages: b"\xff" * len(members[pages])}
    rebuild(path, members | changed)
    with pytest.raises(FormatError, match="damaged"):
        TensorBuffer.load(path, mmap=True)


def test_pickles_and_copies_stand_alone(path):
    buffer = TensorBuffer.load(path, mmap=True)
    pickles, deep = [pickle.dumps(buffer, protocol) for protocol in (2, 5)], copy.deepcopy(buffer)
    del buffer
    path.write_bytes(b"")
    for alone in deep, *map(pickle.loads, pickles):
        assert alone.stats().disk_bytes == 0
        assert_same_items(alone[:], noise(ITEMS))


@pytest.mark.parametrize("cls", [TensorBuffer, Subclass])
def test_multiprocessing_sends_the_path_and_checks_no_record(path, cls, monkeypatch):
    buffer = cls.load(path, mmap=True)
    buffer.normalize("state", 0.5)
    buffer.label = "kept"
    buffer.sample(3)
    message = sent(buffer)
    assert len(message) < (1 << 18) + 10_000
    monkeypatch.delattr(checking, "require_sound")
    monkeypatch.delattr(zip_members, "crc32")
    received = pickle.loads(message)
    assert (type(received), received.label, received.stats()) == (cls, "kept", buffer.stats())
    assert_same_items(received.sample(64), buffer.sample(64))
    for each in buffer, received:  # The pages' counts came too, so that the right ones go.
        each.extend(noise(2000, 1))
    assert_same_items(received[:], buffer[:])
    assert received.stats().disk_bytes == buffer.stats().disk_bytes < 2e6


def test_changes_travel_with_the_path(path):
    buffer = TensorBuffer.load(path, mmap=True)
    buffer.extend(noise(300, 1))
    buffer.update([5, ITEMS - 1], noise(2, 2))
    message = sent(buffer)
    assert len(message) < 1e6
    assert_same_items(pickle.loads(sent(pickle.loads(message)))[:], buffer[:])
    buffer.clear()
    assert len(pickle.loads(sent(buffer))) == 0


def test_a_worker_refuses_another_file_and_is_sent_everything_if_that_is_known(path):
    buffer = TensorBuffer.load(path, mmap=True)
    message = sent(buffer)
    buffer.save(path)
    with pytest.raises(OSError, match="has since been replaced"):
        pickle.loads(message)
    path.unlink()
    assert_same_items(pickle.loads(sent(buffer))[:], noise(ITEMS))


def test_a_relative_path_survives_a_change_of_directory(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    buffer = TensorBuffer.load(path.name, mmap=True)
    monkeypatch.chdir(path.parent.parent)
    assert pickle.loads(sent(buffer)).stats().disk_bytes > 3e6


def require_mapped(_):
    assert torch.utils.data.get_worker_info().dataset.stats().disk_bytes > 3e6


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_the_workers_of_a_data_loader_read_the_file(path, method):
    if method not in multiprocessing.get_all_start_methods():
        pytest.skip(f"no {method}")
    buffer = TensorBuffer.load(path, mmap=True)
    loader = DataLoader(
        buffer, 1000, num_workers=2, multiprocessing_context=method, worker_init_fn=require_mapped
    )
    batches = list(loader)
    assert len(batches) == 3
    for at, batch in enumerate(batches):
        assert_same_items(batch, pick(noise(ITEMS), slice(1000 * at, 1000 * at + 1000)))


@pytest.mark.skipif(os.name == "nt", reason="Windows reads the columns")
def test_a_column_is_mapped_whatever_room_it_has_left(tmp_path):
    buffer, values = TensorBuffer(1 << 24), np.arange(1.0, 5001)
    buffer.extend(values)
    buffer.save(tmp_path / "buffer")
    mapped = TensorBuffer.load(tmp_path / "buffer", mmap=True)
    assert (mapped.stats().held_bytes, mapped.stats().disk_bytes) == (0, values.nbytes)
    assert not mapped._ring.table.columns[0][5000:10_000].any()
    mapped.extend(values)
    assert_same_items(mapped[:], np.tile(values, 2))


def test_priorities(path):
    sampler = PrioritizedSampler(TensorBuffer.load(path, mmap=True))
    sampler.update(np.arange(ITEMS), np.arange(ITEMS) + 1.0)
    sampler.save(path)
    mapped = pickle.loads(sent(PrioritizedSampler.load(path, mmap=True)))
    assert mapped.buffer.stats().disk_bytes > 3e6
    assert_same_bits(mapped.sample(32), sampler.sample(32))


@pytest.mark.parametrize("cls", [sb3.ReplayBuffer, sb3.PrioritizedReplayBuffer])
def test_a_replay_buffer_and_what_was_written_to_its_arrays(tmp_path, cls):
    frames = noise(2001)["obs"]
    box = spaces.Box(0, 255, (32, 32), np.uint8)
    buffer, one = cls(2500, box, spaces.Discrete(9), "cpu"), np.ones(1)
    for at in range(2000):
        buffer.add(frames[at, None], frames[at + 1, None], one, one * at, one * 0, [{}])
    buffer.save(tmp_path / "buffer")
    mapped = cls.load(tmp_path / "buffer", mmap=True)
    for each in buffer, mapped:
        each.rewards[:100] *= 2
        each.add(frames[:1], frames[1:2], one, one, one, [{}])
    message = sent(mapped)
    assert len(message) < 5e5 < 1.8e6 < mapped.stats().disk_bytes
    batches = []
    for each in buffer, mapped, pickle.loads(message):
        np.random.seed(0)
        batches.append(each.sample(500))
    assert_same_bits(batches[1], batches[0])
    assert_same_bits(batches[2], batches[0])
    assert cls.load(tmp_path / "buffer").rewards[99] == 99
