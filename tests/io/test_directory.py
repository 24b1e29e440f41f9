"""`directory=`: a live buffer's pages in files."""

import copy
import errno
import json
import multiprocessing
import os
import pickle
import signal
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import DQN

from items import assert_same_items, noise, pick
from saved import members_of, rebuild
from torchxb import FormatError, TensorBuffer, sb3
from torchxb._core import disk
from toys import toy_env

PAGE = 1 << 18
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc, or forks")


def segments(folder, process="self"):
    """The size of each file in the folder that a process has mapped."""
    lines = Path(f"/proc/{process}/maps").read_text().splitlines()
    ranges = [line.split()[0].split("-") for line in lines if f"{folder}/" in line]
    return [int(end, 16) - int(start, 16) for start, end in ranges]


@contextmanager
def files_limited_to(size):
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextmanager
def forked(function):
    """Runs `function(connection)` in a child, and yields the child and the other end."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=function, args=[theirs])
    child.start()
    theirs.close()
    try:
        yield child, ours
    finally:
        child.kill()
        child.join()


@pytest.fixture
def room(monkeypatch):
    """Makes the disk report that it is full once `room[0]` bytes more have been reserved."""
    left, reserve = [float("inf")], disk._reserve

    def limited(file, size):
        if size > left[0]:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        left[0] -= size
        reserve(file, size)

    monkeypatch.setattr(disk, "_reserve", limited)
    return left


@pytest.mark.parametrize("backend", ["native", "numpy"])
@pytest.mark.parametrize("codec", ["auto", "zstd"])
def test_it_gives_what_memory_gives(tmp_path, backend, codec):
    options = {"seed": 0, "backend": backend, "codec": codec}
    there, here = TensorBuffer(300, directory=tmp_path, **options), TensorBuffer(300, **options)
    for seed in range(4):
        for buffer in there, here:
            buffer.extend(noise(200, seed))
            buffer.add(pick(noise(1, seed), 0))
        assert_same_items(there.sample(20), here.sample(20))
    ours, theirs = there.stats(), here.stats()
    assert ours.held_bytes == ours.projected_bytes == 300 * (8 + 64 + 8)
    assert (ours.held_bytes + ours.disk_bytes, ours.ratio) == (theirs.held_bytes, theirs.ratio)
    assert theirs.disk_bytes == 0


@on_linux
def test_the_space_follows_the_content_and_takes_no_name_or_descriptor(tmp_path):
    descriptors = len(os.listdir("/proc/self/fd"))
    buffer = TensorBuffer(4000, directory=tmp_path)
    for seed in range(12):
        buffer.extend(noise(1000, seed))
    assert 4000 * 1024 < sum(segments(tmp_path)) < 4000 * 1100 + 3 * PAGE
    assert (os.listdir(tmp_path), len(os.listdir("/proc/self/fd"))) == ([], descriptors)
    buffer.extend(noise(4000) | {"obs": np.ones((4000, 32, 32), np.uint8)})
    assert sum(segments(tmp_path)) <= 3 * PAGE
    del buffer
    assert segments(tmp_path) == []


@on_linux
def test_segments_grow_with_the_field_and_shrink_to_fit_the_disk(tmp_path, monkeypatch, room):
    monkeypatch.setattr(disk, "_SEGMENTS_A_FIELD", 2)
    allocate = disk.DiskAllocator(str(tmp_path))
    pages = [allocate(PAGE) for _ in range(28)]
    assert sorted(size // PAGE for size in segments(tmp_path)) == [1, 1, 1, 1, 2, 3, 4, 6, 9]
    room[0] = PAGE
    pages.append(allocate(PAGE))
    assert len({page.ctypes.data for page in pages}) == 29


@on_linux
def test_two_hundred_large_fields_fit_in_a_process_s_mappings(tmp_path):
    allocate, *others = (disk.DiskAllocator(str(tmp_path)) for _ in range(200))
    pages = [allocate(PAGE // 64) for _ in range(512)]  # as many as a field of 128 MB has
    assert len(segments(tmp_path)) * (len(others) + 1) < 65_530 // 3
    assert sum(segments(tmp_path)) < 1.1 * sum(map(len, pages))


@on_linux
def test_a_killed_process_leaves_nothing(tmp_path):
    def fill(connection):
        buffer = TensorBuffer(1000, directory=tmp_path)
        buffer.extend(noise(1000))
        connection.send(len(buffer))
        connection.recv()

    with forked(fill) as (child, connection):
        assert connection.recv() == 1000
        assert sum(segments(tmp_path, child.pid)) > 1e6
    assert (child.exitcode, os.listdir(tmp_path)) == (-signal.SIGKILL, [])


@on_linux
def test_after_a_fork_each_process_has_its_own_items(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "_SEGMENTS_A_FIELD", 1)  # There are spare pages at the fork.
    buffer = TensorBuffer(3000, directory=tmp_path)
    buffer.extend(noise(1100))

    def add(seed):
        for at in range(600):
            buffer.add(pick(items[seed], at))

    def work(connection):
        connection.recv()
        add(1)
        connection.send(None)
        connection.recv()
        connection.send(buffer._ring.table.arrays(np.arange(1700), [0])[0])

    items = {seed: noise(600, seed) for seed in (1, 2)}
    with forked(work) as (_, connection):
        add(2)
        connection.send(None)
        connection.recv()
        assert_same_items(buffer[1100:], items[2])
        for seed in 3, 4:  # The parent frees every page that the child has.
            buffer.extend(noise(3000, seed))
        connection.send(None)
        assert (connection.recv() == np.concatenate([noise(1100)["obs"], items[1]["obs"]])).all()


@on_linux
def test_a_refusal_by_the_system_is_an_error_from_add_that_loses_nothing(tmp_path):
    buffer, items = TensorBuffer(1000, directory=tmp_path), noise(1000)
    buffer.extend(pick(items, slice(300)))
    with files_limited_to(PAGE // 2), pytest.raises(OSError, match="nothing was added") as caught:  # noqa: PT012
        for at in range(300, 1000):
            buffer.add(pick(items, at))
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(tmp_path))
    assert_same_items(buffer[:], pick(items, slice(at)))
    buffer.extend(pick(items, slice(at, None)))
    assert_same_items(buffer[:], items)


@on_linux
def test_a_refused_extend_gives_back_what_it_took(tmp_path, room):
    def items(count, seed):
        return {"a": noise(count, seed)["obs"], "b": noise(count, seed + 1)["obs"]}

    buffer = TensorBuffer(3000, directory=tmp_path)
    buffer.extend(items(100, 0))
    room[0] = 10 * PAGE
    with pytest.raises(OSError, match="No space left"):
        buffer.extend(items(2000, 2))
    assert sum(segments(tmp_path)) == 2 * PAGE
    buffer.extend(items(100, 2))
    assert_same_items(buffer[:100], items(100, 0))
    assert_same_items(buffer[100:], items(100, 2))


def test_a_compaction_with_no_room_waits(tmp_path, room):
    buffer, items = TensorBuffer(4000, directory=tmp_path), noise(4000)
    buffer.extend(items)
    ids = np.flatnonzero(np.arange(4000) % 4)
    items["obs"][ids] = 0
    room[0] = PAGE
    buffer.update(ids, {"obs": items["obs"][ids]})
    assert buffer.stats().disk_bytes > 4e6
    room[0], items["obs"][ids] = float("inf"), 1
    buffer.update(ids, {"obs": items["obs"][ids]})
    assert buffer.stats().disk_bytes < 2e6
    assert_same_items(buffer[:], items)


def test_space_is_reserved_by_writing_where_there_is_no_call_for_it(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "posix_fallocate", raising=False)
    buffer = TensorBuffer(600, directory=tmp_path)
    buffer.extend(noise(600))
    assert_same_items(buffer[:], noise(600))


def test_the_budget_counts_only_memory(tmp_path):
    buffer = TensorBuffer(2000, directory=tmp_path, max_bytes=100_000)
    buffer.extend(noise(1000))
    with pytest.raises(MemoryError):
        buffer.extend(noise(1000))
    assert buffer.stats().held_bytes == 80_000


def test_the_directory_is_not_saved_and_a_conversion_keeps_it(tmp_path):
    (folder := tmp_path / "pages").mkdir()
    buffer = TensorBuffer(600, directory=folder)
    buffer.extend(noise(600))
    buffer.save(tmp_path / "buffer")
    pickled = pickle.dumps(buffer)
    assert os.fsencode(folder) not in pickled + (tmp_path / "buffer").read_bytes()
    loaded = TensorBuffer.load(tmp_path / "buffer")
    in_memory = (
        loaded,
        pickle.loads(pickled),
        copy.deepcopy(buffer),
        buffer.converted(directory=None),
    )
    on_disk = buffer.converted(700), loaded.converted(directory=folder)
    for each in *in_memory, *on_disk:
        assert (each.stats().disk_bytes > 600_000) == (each in on_disk)
        assert_same_items(each[:], noise(600))


def test_a_file_cannot_name_a_directory(tmp_path):
    TensorBuffer(5).save(path := tmp_path / "buffer")
    members = members_of(path)
    manifest = json.loads(members["manifest.json"])
    manifest["content"]["options"]["directory"] = str(tmp_path)
    rebuild(path, members | {"manifest.json": json.dumps(manifest)})
    with pytest.raises(FormatError, match="directory"):
        TensorBuffer.load(path)


def test_a_wrong_directory_is_refused_at_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(FileNotFoundError, match="directory= must be a folder"):
        TensorBuffer(5, directory=tmp_path / "absent")
    with pytest.raises(OSError, match="directory= must be a folder"):
        TensorBuffer(5, directory=tmp_path / "file")
    for value in "", True, 3:
        with pytest.raises(ValueError, match="directory is the path of a folder"):
            TensorBuffer(5, directory=value)


def test_a_rollout_buffer_gives_its_space_back_at_each_reset(tmp_path):
    box, frames = spaces.Box(0, 255, (32, 32), np.uint8), noise(300)["obs"]
    buffer = sb3.RolloutBuffer(300, box, spaces.Discrete(2), "cpu", directory=tmp_path)
    zero = buffer.to_torch(np.zeros(1))
    for _ in range(3):
        buffer.reset()
        assert buffer.stats().disk_bytes == 0
        for frame in frames:
            buffer.add(frame[None], *[np.zeros(1)] * 3, zero, zero)
        assert 300_000 < buffer.stats().disk_bytes < 340_000
        assert (np.asarray(buffer.observations)[:, 0] == frames).all()


@pytest.mark.slow
def test_a_model_takes_the_option(tmp_path):
    algorithm = sb3.compressed(DQN, directory=tmp_path)
    model = algorithm("MlpPolicy", toy_env("grey"), buffer_size=50).learn(20)
    assert model.replay_buffer.stats().disk_bytes > 0
