"""ShardedBuffer on a real Ray. A shard takes seconds to start, so most of these are slow tests."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections import namedtuple
from itertools import islice

import numpy as np
import pytest
import torch

import pictures
import shards
from frequencies import assert_drawn_in_proportion
from oracle import assert_same_bits
from shards import crash, ids_in, ignoring_warnings, items, pid_of, sizes, wait_until, write
from torchxb import FormatError, TensorBuffer

ray, new_buffer = shards.ray, shards.new_buffer
slow = pytest.mark.slow
Step = namedtuple("Step", "reward task")


def everything_in(buffer):
    """All the ids. With twenty draws for each, one is missed once in millions of runs."""
    rounds = -(-20 * len(buffer) // 500)
    return sorted({i for batch in islice(buffer.batches(500), rounds) for i in ids_in(batch)})


def test_a_lone_writer_s_buffer_is_one_ring(new_buffer):
    buffer = new_buffer(301, shards=2, seed=0)
    assert (len(buffer), buffer.stats().items) == (0, 0)
    with pytest.raises(ValueError, match="empty"):
        buffer.sample(1)
    with pytest.raises(ValueError, match="items"):
        buffer.extend({"a": np.zeros(3), "b": np.zeros(4)})  # this fixes no fields

    write(buffer, range(100), 1)
    assert everything_in(buffer) == list(range(100))
    buffer.extend(items([]))
    buffer.extend(items(range(100, 450)))
    write(buffer, range(450, 777), 13)
    with pytest.raises(ValueError, match="'next_obs' is missing"):
        buffer.extend({"obs": items([0])["obs"]})
    assert everything_in(buffer) == list(range(777 - 301, 777))
    assert len(ids_in(buffer.sample(1))) == 1

    stats = buffer.stats()
    assert (stats.items, stats.capacity, stats.raw_bytes) == (301, 301, 301 * (56_448 + 8))
    assert stats.ratio > 50
    assert [field.codec for field in stats.fields.values()] == ["rle", "rle", "plain"]

    buffer.close()
    with pytest.raises(RuntimeError, match="closed"):
        len(buffer)


@pytest.mark.parametrize(("capacities", "streams"), [([1], 1), ([3, 3, 4], 2), ([9000, 9001], 3)])
def test_any_run_of_a_capacity_of_items_fills_every_shard_exactly(ray, capacities, streams):
    from torchxb.ray._rotation import Rotation

    rotation, chosen = Rotation(capacities, streams), []
    rotation.start_anywhere(np.random.PCG64(0))
    while len(chosen) < 3 * sum(capacities):
        shard, count = rotation.next_run(range(len(capacities)), 100)
        rotation.taken += count
        chosen += [shard] * count
    for start in 0, 1, sum(capacities) // 3:
        assert np.bincount(chosen[start : start + sum(capacities)]).tolist() == capacities


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"shards": 0}, "shards"),
        ({"shards": 11}, "capacity is at least 11"),
        ({"shards": 1, "storage": "device"}, "storage='host'"),
        ({"shards": 1, "codec": "zip"}, "unknown codec"),
    ],
)
def test_bad_options_are_refused(new_buffer, options, cause):
    with pytest.raises(ValueError, match=cause):
        new_buffer(10, **options)


def test_ray_is_never_started_implicitly():
    shards.skip_without_ray()
    program = """
import ray, pytest, torchxb.ray
ray.init = ray._private.worker.init = None  # were it called, it would fail
with pytest.raises(RuntimeError, match="call ray.init"):
    torchxb.ray.ShardedBuffer(10, shards=1)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@slow
def test_sampling_is_uniform_over_uneven_shards_and_within_a_batch(new_buffer):
    buffer = new_buffer(3 * 8 * 100, shards=3, seed=0)
    buffer.extend(torch.arange(110))
    assert sizes(buffer) == [100, 10, 0]
    assert_drawn_in_proportion(buffer.sample(50_000), np.ones(110))
    assert_drawn_in_proportion(buffer.sample(50_000)[:2000], np.ones(110))
    batches = buffer.batches(4)
    assert_drawn_in_proportion(torch.cat(list(islice(batches, 400))), np.ones(110))

    writer = pickle.loads(pickle.dumps(buffer))
    writer.extend(torch.arange(110, 1000))
    assert torch.cat(list(islice(batches, 20))).max() >= 110, "it should have heard of new items"
    assert_drawn_in_proportion(buffer.sample(50_000), np.ones(1000))


@slow
def test_writers_in_other_processes_keep_their_frame_sharing(ray, new_buffer):
    buffer = new_buffer(100_000, shards=1)
    task = ray.remote(write)
    ray.get([task.remote(buffer, range(start, start + 300), 1) for start in (0, 300, 600)])
    assert everything_in(buffer) == list(range(900))
    local = TensorBuffer(100_000)
    write(local, range(900), 1)
    assert buffer.stats().held_bytes < 1.15 * local.stats().held_bytes

    with pytest.raises(ValueError, match="the first item fixed the fields"):
        ray.get(ray.remote(lambda handle: handle.extend({"other": [1]})).remote(buffer))


@slow
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_pixel_records_and_roots_travel(new_buffer, backend):
    frames = np.concatenate(
        [pictures.shots(kind, (3, 50, 70), 40) for kind in (pictures.drawn, pictures.filmed)]
    )
    buffer = new_buffer(80, shards=2, backend=backend)
    for ids in np.arange(80).reshape(-1, 5):
        buffer.extend({"obs": frames[ids], "id": ids})
    batch = buffer.sample(300)
    assert_same_bits(batch["obs"].numpy(), frames[batch["id"]])
    assert buffer.stats().fields["obs"].codec == "pixel"
    assert buffer.stats().held_bytes < frames.nbytes / 5


@slow
def test_only_compressed_bytes_travel(new_buffer, monkeypatch):
    buffer = new_buffer(4000, shards=2)
    call, sent, received = buffer._pool.call, [], []

    def counting_call(*arguments):
        made = call(*arguments)
        sent.append(len(pickle.dumps(arguments)))
        received.append(len(pickle.dumps(made.reply.result())))
        return made

    monkeypatch.setattr(buffer._pool, "call", counting_call)
    write(buffer, range(500), 1)
    assert sum(sent) < 500 * 56_448 / 10
    received.clear()
    ids_in(buffer.sample(32))
    assert 32 * 50 < sum(received) < 32 * 56_448 / 10


@slow
@pytest.mark.parametrize(
    "options", [{"codec": {"x": "zstd"}, "backend": "numpy"}, {"codec": "lz4", "backend": "torch"}]
)
def test_back_ends_codecs_and_dtypes_carry_over(new_buffer, options):
    buffer = new_buffer(40, shards=1, streams=3, **options)
    given = {"x": torch.randn(40, 200).round().bfloat16(), "id": torch.arange(40)}
    buffer.extend(given)
    batch = buffer.sample(64)
    assert torch.equal(batch["x"], given["x"][batch["id"]])
    assert buffer.stats().fields["x"].codec in str(options["codec"])


@slow
def test_a_budget_raises_in_the_writer_and_loses_nothing(new_buffer):
    buffer = new_buffer(10_000, shards=1, max_bytes=100_000, codec="none")
    write(buffer, range(5), 1)
    with pytest.raises(MemoryError, match=r"max_bytes.*the first 0 items were stored"):
        buffer.extend(items(range(5, 50)))
    buffer.extend(items([50]))
    assert everything_in(buffer) == [0, 1, 2, 3, 4, 50]


@slow
def test_a_save_is_no_more_open_than_the_one_that_it_replaces(new_buffer, tmp_path):
    buffer = new_buffer(100, shards=1)
    buffer.extend(np.arange(10))
    buffer.save(tmp_path)
    for file in tmp_path.iterdir():
        file.chmod(0o600)
    buffer.save(tmp_path)
    assert [file.stat().st_mode & 0o777 for file in tmp_path.iterdir()] == [0o600] * 2


@slow
def test_a_slow_shard_holds_a_writer_back(new_buffer):
    buffer, done = new_buffer(1000, shards=1), []
    buffer.extend([0])
    writer = threading.Thread(target=lambda: [done.append(buffer.extend([1])) for _ in range(50)])
    pid = pid_of(buffer, 0)
    os.kill(pid, signal.SIGSTOP)
    try:
        writer.start()
        time.sleep(0.5)
        assert not done
    finally:
        os.kill(pid, signal.SIGCONT)
    writer.join()
    assert len(buffer) == 51


@slow
def test_a_run_outlives_a_shard_which_comes_back_empty_and_then_from_its_save(new_buffer, tmp_path):
    buffer = new_buffer(1600, shards=2, seed=0)  # a turn is 100 items
    write(buffer, range(150), 10)
    batches = buffer.batches(32)
    next(batches)

    crash(buffer, 1)
    with pytest.warns(RuntimeWarning, match="^50 items were lost: shard 1") as caught:
        write(buffer, range(150, 200), 10)
    assert len(caught) == 1
    later = np.concatenate([ids_in(batch) for batch in islice(batches, 3, 10)])
    assert not np.isin(later, range(100, 150)).any()
    wait_until(lambda: buffer._pool.live() == [0, 1])
    write(buffer, range(200, 400), 10)
    assert everything_in(buffer) == [*range(100), *range(150, 400)]

    buffer.save(tmp_path / "saved")
    saved = sizes(buffer)
    write(buffer, range(400, 600), 10)
    crash(buffer, 0)
    with pytest.warns(RuntimeWarning, match=f"^100 items were lost.*its other {saved[0]}"):
        ids_in(buffer.sample(64))
    wait_until(lambda: len(buffer) == 450)
    assert everything_in(buffer)[:350] == [*range(100), *range(150, 400)]


@slow
def test_a_shard_keeps_its_pages_in_the_directory_after_a_restart_too(new_buffer, tmp_path):
    buffer = new_buffer(100, shards=1, directory=tmp_path)
    write(buffer, range(50), 10)
    before = buffer.stats()
    assert before.disk_bytes > before.held_bytes == 50 * 3 * 8
    buffer.save(tmp_path / "saved")
    crash(buffer, 0)
    with ignoring_warnings():
        write(buffer, range(50, 60), 10)
    assert everything_in(buffer) == list(range(60))
    assert buffer.stats().held_bytes == 60 * 3 * 8
    assert new_buffer(path=tmp_path / "saved").stats().disk_bytes == 0


@slow
def test_a_death_that_nobody_saw_is_reported_with_a_lost_save(new_buffer, tmp_path):
    buffer = new_buffer(100, shards=1)
    writer = pickle.loads(pickle.dumps(buffer))
    writer.extend(np.arange(10))
    writer.save(tmp_path / "saved")
    writer.extend(np.arange(7))
    wait_until(lambda: buffer._pool.registry.status(0, 0).items == 17)
    (tmp_path / "saved" / "index").unlink()
    crash(buffer, 0)
    with ignoring_warnings():
        writer.extend([5])  # with no other shard, this waits for the restart
    with pytest.warns(RuntimeWarning) as caught:
        assert buffer.sample(2).tolist() == [5, 5]
    death, restore_error = (str(warning.message) for warning in caught)
    assert death.startswith("7 items were lost")
    assert "its last save cannot be read" in restore_error


@slow
def test_shards_that_are_gone_for_good(ray, new_buffer, tmp_path):
    buffer = new_buffer(160, shards=2)
    buffer.extend(np.arange(20))
    buffer.save(tmp_path / "first")
    ray.kill(buffer._pool.actors[0])
    with pytest.warns(RuntimeWarning, match="^0 items were lost"):
        wait_until(lambda: len(buffer) == 10)
    buffer.extend(np.arange(20, 50))
    assert set(buffer.sample(1000).tolist()) == set(range(10, 50))
    with pytest.warns(RuntimeWarning, match=r"Shards \[0\] are down"):
        buffer.save(tmp_path / "second")
    assert len(new_buffer(path=tmp_path / "second")) == 50

    ray.kill(buffer._pool.actors[1])
    with pytest.warns(RuntimeWarning, match="shard 1"):
        wait_until(lambda: len(buffer) == 0)
    with pytest.raises(RuntimeError, match="dead for good"):
        buffer.extend([1])


@slow
def test_a_loaded_buffer_goes_on_as_the_original(new_buffer, tmp_path, monkeypatch):
    from torchxb.ray import _folder

    buffer, path = new_buffer(200, shards=2, streams=2, seed=0, codec="lz4"), tmp_path / "saved"
    buffer.save(path)
    write(buffer, range(270), 27)
    buffer.save(path)
    files = sorted(path.iterdir())
    assert len(files) == 3

    with monkeypatch.context() as patch:
        patch.setattr(_folder, "write_index", lambda *_: open(tmp_path / "no" / "room"))  # noqa: SIM115
        with pytest.raises(FileNotFoundError):
            buffer.save(path)
    assert sorted(path.iterdir()) == files

    loaded = new_buffer(path=path)
    for each in buffer, loaded:
        each.extend(items(range(270, 300)))
    assert_same_bits(loaded.sample(64), buffer.sample(64))
    assert everything_in(loaded) == list(range(100, 300))

    for file in files[:0:-2] + files[:1]:
        file.write_bytes(file.read_bytes()[:-1])
        with pytest.raises(FormatError, match="cut short"):
            new_buffer(path=path)
    with pytest.raises(FormatError, match="not a saved ShardedBuffer"):
        new_buffer(path=tmp_path)


@slow
def test_a_save_that_a_shard_could_not_read_is_kept(new_buffer, tmp_path):
    buffer, path = new_buffer(100, shards=1), tmp_path / "saved"
    buffer.extend(np.arange(10))
    buffer.save(path)
    away = path.rename(tmp_path / "away")
    crash(buffer, 0)
    with ignoring_warnings():
        buffer.extend([5])
    away.rename(path)
    (path / ".shard-0-0123abcd.0123abcd.partial").touch()
    with pytest.warns(RuntimeWarning, match="could not read its last save"):
        buffer.save(path)
    buffer.save(path)
    _, _, unread = sorted(path.iterdir())
    assert TensorBuffer.load(unread)[:].tolist() == list(range(10))


def test_shards_take_one_call_at_a_time(new_buffer):
    with pytest.raises(ValueError, match="max_concurrency"):
        new_buffer(10, shards=1, actor_options={"max_concurrency": 4})


@slow
def test_named_streams_share_frames_and_only_chosen_fields_travel(new_buffer):
    stream = np.random.default_rng(0).permutation(np.arange(900) % 3)
    ids = np.empty(900, np.int64)
    ids[np.argsort(stream, kind="stable")] = np.arange(900)
    buffer = new_buffer(9000, shards=2, streams=3, seed=0)
    with pytest.raises(ValueError, match="stream 3 is out of range"):
        buffer.extend({"a": np.zeros(2)}, [0, 3])  # this fixes no fields
    for at in range(0, 900, 100):
        buffer.extend(items(ids[at : at + 100]), stream[at : at + 100])
    alone = TensorBuffer(900)
    alone.extend(items(range(900)))
    assert buffer.stats().held_bytes < 1.5 * alone.stats().held_bytes

    with pytest.raises(ValueError, match="no field 'reward'"):
        buffer.sample(1, ["reward"])
    fields = ["next_obs", "info"]
    for batch in buffer.sample(50, fields), next(buffer.batches(50, fields=fields)):
        assert list(batch) == fields
        assert_same_bits(batch["next_obs"].numpy(), items(batch["info"]["id"])["next_obs"])
    assert list(buffer.sample(5, "info/id")) == ["info"]


@slow
def test_ordinary_input_is_taken_and_a_field_widens_in_the_whole_buffer(new_buffer, tmp_path):
    buffer = new_buffer(1.6e3, shards=2, device="auto", seed=0)  # a turn is 100 items
    buffer.extend([])
    buffer.extend({"reward": []})
    buffer.extend([Step(1, "lift")] * 100)
    assert buffer.sample(1).reward.dtype == torch.int64
    buffer.extend([Step(0.5, None)])
    buffer.save(tmp_path / "saved")
    for each in buffer, new_buffer(path=tmp_path / "saved"):
        assert {each.sample(1).reward.dtype for _ in range(5)} == {torch.float64}
        batch = each.sample(3000)
        assert set(zip(batch.reward.tolist(), batch.task, strict=True)) == {
            (1, "lift"),
            (0.5, None),
        }
