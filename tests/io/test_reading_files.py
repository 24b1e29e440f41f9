"""How much of a mapped file or a `directory` is read, and what is checked when."""

import copy
import os
import pickle
import shutil
import sys
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmark_disk import bytes_read, evict
from items import assert_same_items, noise, pick
from oracle import assert_same_draws
from torchxb import FormatError, PrioritizedSampler, TensorBuffer, sb3
from torchxb._io import archive, checking
from toys import noise as frames
from toys import sprite_stacks
from twins import filled

FORMATS = Path(__file__).parents[1] / "formats"
MB = 1_000_000


def large(**options):
    """30 MB of stacks, whose frames are differences from keys, beside 8 MB of plain columns."""
    random, buffer = np.random.default_rng(0), TensorBuffer(40_000, seed=0, **options)
    for _ in range(400):
        film = random.integers(256, size=(1, 40, 40), dtype=np.uint8).repeat(103, axis=0)
        film[:, :14] = random.integers(256, size=(103, 14, 40), dtype=np.uint8)
        stacks = np.stack([film[at : at + 100] for at in range(4)], axis=1)
        buffer.extend({"obs": stacks, "state": random.random((100, 25))})
    return buffer


@pytest.fixture(scope="module")
def large_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("large") / "buffer"
    if sys.platform != "linux":
        pytest.skip("it counts what Linux reads")
    large().save(path)
    if read_when_cold(path.parent, path.read_bytes) < path.stat().st_size:
        pytest.skip("this file system is not on a disk")
    return path


def read_when_cold(folder, call):
    evict(folder)
    before = bytes_read()
    call()
    return bytes_read() - before


@pytest.mark.parametrize("backend", ["native", "torch"])  # The second plans as for a device.
@pytest.mark.parametrize("place", ["file", "directory"])
def test_a_cold_batch_reads_little_more_than_it_needs(place, backend, large_file, tmp_path):
    if place == "file":
        large(backend=backend).save(tmp_path / "buffer")
        buffer = TensorBuffer.load(tmp_path / "buffer", mmap=True)
    else:
        buffer = large(directory=tmp_path, backend=backend)
    buffer.sample(64)
    # The first batch starts with one ordinary fault, after which the system reads ahead.
    read_when_cold(tmp_path, lambda: buffer.sample(64))
    assert 0 < read_when_cold(tmp_path, lambda: buffer.sample(64)) < 64 * 8 * 4096


def test_a_cold_batch_of_a_replay_buffer_does_too(large_file, tmp_path):
    filled(frames(2001, 100, 100), rows=2000).save(tmp_path / "buffer")
    buffer = sb3.ReplayBuffer.load(tmp_path / "buffer", mmap=True)
    read_when_cold(tmp_path, lambda: buffer.sample(32))
    assert 0 < read_when_cold(tmp_path, lambda: buffer.sample(32)) < 32 * 10 * 4096


def test_a_file_larger_than_memory_is_read_once(large_file, monkeypatch):
    def forgetting(*arguments):
        require_sound(*arguments)
        if len(steps) % 4 == 0:
            evict(large_file.parent)
        steps.append(None)

    require_sound, steps = checking.require_sound, []
    monkeypatch.setattr(checking, "require_sound", forgetting)
    read = read_when_cold(large_file.parent, lambda: TensorBuffer.load(large_file, mmap=True))
    assert len(steps) > 4
    assert 1 <= read / large_file.stat().st_size < 1.4


def test_without_verify_next_to_nothing_is_read(large_file):
    def load():
        loaded.append(TensorBuffer.load(large_file, mmap=True, verify=False))

    loaded = []
    assert read_when_cold(large_file.parent, load) < large_file.stat().st_size / 10
    assert_same_items(loaded[0].sample(64), TensorBuffer.load(large_file).sample(64))


@pytest.fixture
def path(tmp_path):
    buffer = TensorBuffer(1200, seed=0)
    buffer.extend(noise(1000))
    buffer.save(tmp_path / "buffer")
    return tmp_path / "buffer"


def test_without_verify_the_buffer_goes_on_as_any_other(path):
    unverified, read = TensorBuffer.load(path, mmap=True, verify=False), TensorBuffer.load(path)
    for buffer in unverified, read:
        buffer.update(np.arange(0, 900, 3), noise(300, 1))
        buffer.extend(noise(700, 2))
    assert_same_items(unverified[:], read[:])
    unverified.extend(noise(1200, 3))
    assert unverified.stats().disk_bytes == 0
    with pytest.raises(ValueError, match="verify=False needs mmap=True"):
        TensorBuffer.load(path, verify=False)


@pytest.mark.parametrize("version", ["1", "2"])
def test_without_verify_older_files_open(version):
    file = FORMATS / version / "replay.zip"
    load = sb3.ReplayBuffer.load
    assert_same_draws(load(file, mmap=True, verify=False), load(file))


@pytest.mark.parametrize("codec", ["rle", "pixel", "lz4"])
def test_without_verify_damage_is_refused_when_it_is_read_and_never_crashes(codec, path):
    random, outcomes = np.random.default_rng(0), set()
    buffer = TensorBuffer(40, codec=codec)
    buffer.extend({"obs": sprite_stacks(30, (21, 23))})
    for trial in range(30):
        buffer.save(path.with_name(str(trial)))
        state = archive.read(path.with_name(str(trial)))
        (page,), refs = state["fields"]["obs"]["pages"], state["columns"]["obs"]["rows"].array
        data = page if trial % 3 else refs[:30].view(np.uint8)
        data[random.integers(len(data), size=2)] = random.integers(256, size=2)
        archive.write(path, state)
        loaded = TensorBuffer.load(path, mmap=True, verify=False)
        try:
            TensorBuffer.load(path)
        except FormatError:
            for read in lambda b: b[:], lambda b: b.sample(500), type(buffer).converted, copy.copy:
                with pytest.raises(FormatError, match="'obs' is damaged"):
                    read(loaded)
            outcomes.add("refused")
        else:
            assert_same_items(loaded[:], TensorBuffer.load(path)[:])
            outcomes.add("sound")
    assert outcomes == {"refused", "sound"}


def test_a_worker_checks_what_its_sender_has_not(path):
    state = archive.read(path)
    state["fields"]["obs"]["pages"][0][:50] = 255
    archive.write(path, state)
    sent = ForkingPickler.dumps(TensorBuffer.load(path, mmap=True, verify=False))
    received = pickle.loads(sent)
    assert_same_items(received[500:], pick(noise(1000), slice(500, None)))
    with pytest.raises(FormatError, match="damaged"):
        received[0]


@pytest.mark.skipif(os.name == "nt", reason="Windows does not let a mapped file change")
@pytest.mark.parametrize("count", [1000, 3], ids=["as long", "shorter"])
def test_a_mapped_file_that_is_overwritten_in_place_raises(count, path):
    other = TensorBuffer(1200, seed=0)
    other.extend(noise(count, 1))
    other.save(path.with_name("other"))
    buffer = TensorBuffer.load(path, mmap=True)
    sampler, received = PrioritizedSampler(buffer), pickle.loads(ForkingPickler.dumps(buffer))
    shutil.copyfile(path.with_name("other"), path)
    for use in (
        lambda: buffer.sample(4),
        lambda: buffer.sample_sequences(2, 2, None),
        lambda: buffer.get(torch.arange(2)),
        lambda: buffer.extend(noise(300)),
        lambda: buffer.save(path),
        lambda: pickle.dumps(buffer),
        lambda: sampler.sample(4),
        lambda: received.sample(4),
    ):
        with pytest.raises(OSError, match="changed in place"):
            use()


@pytest.mark.skipif(os.name == "nt", reason="Windows does not let a mapped file change")
def test_a_replay_buffer_s_does_too(path):
    filled(frames(401, 32, 32), rows=400).save(path)
    buffer = sb3.ReplayBuffer.load(path, mmap=True)
    path.write_bytes(b"")
    for use in lambda: buffer.sample(4), lambda: buffer.observations[0]:
        with pytest.raises(OSError, match="changed in place"):
            use()
