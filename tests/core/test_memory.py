"""Memory follows the content, levels off, and is reported truly. "SB3 n" names an SB3 issue."""

import gc
import pickle
import subprocess
import sys
import tracemalloc
from contextlib import contextmanager
from dataclasses import FrozenInstanceError
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from gymnasium import spaces

from torchxb._delivery import outputs
from torchxb._store.memory import free_bytes
from torchxb.sb3 import ReplayBuffer, RolloutBuffer
from toys import image_space, noise, sprite_stacks
from twins import ACTIONS, add_each, filled, replay_step, rollout_step

ATARI = image_space(4, 84, 84)
ITEM_BYTES = 4 * 84 * 84
MB = 1_000_000


def resident():
    return psutil.Process().memory_info().rss


@contextmanager
def measured():
    """The growth of the resident set, and the most that Python and NumPy had allocated."""
    cost, before = SimpleNamespace(), resident()
    tracemalloc.start()
    try:
        yield cost
        cost.peak, cost.resident = tracemalloc.get_traced_memory()[1], resident() - before
    finally:
        tracemalloc.stop()


@pytest.mark.filterwarnings("ignore:At its recent rate")
@pytest.mark.parametrize("our_class", [ReplayBuffer, RolloutBuffer])
@pytest.mark.parametrize("shape", [(4, 84, 84), (3, 960, 720)], ids=["cleanrl 453", "SB3 885"])
def test_a_million_rows_cost_nothing_until_they_are_written(our_class, shape):
    images = sprite_stacks(2, shape[1:], shape[0])
    obs, next_obs = ({"camera": image[None]} for image in images)
    with measured() as cost:
        buffer = our_class(1_000_000, spaces.Dict(camera=image_space(*shape)), ACTIONS)
        for _ in range(10):
            buffer.add(
                *(replay_step(obs, next_obs) if our_class is ReplayBuffer else rollout_step(obs))
            )
    assert cost.peak < 200 * MB  # addresses only: SB3 asks for 28 GB or more
    assert buffer.stats().held_bytes < 10 * images[0].nbytes / 4
    assert len(pickle.dumps(buffer)) < buffer.stats().held_bytes + 5 * images[0].nbytes


def test_stats_add_up():
    buffer = ReplayBuffer(1000, ATARI, ACTIONS, n_envs=2)
    empty = buffer.stats()
    assert (empty.items, empty.capacity, empty.raw_bytes, empty.held_bytes) == (0, 1000, 0, 0)
    assert empty.ratio == 1
    stacks = np.stack([sprite_stacks(501, seed=seed) for seed in (0, 1)], axis=1)
    for at in range(500):
        buffer.add(*replay_step(*stacks[at : at + 2]))
        if at == 249:
            half = buffer.stats()
    full = buffer.stats()
    assert (half.items, full.items) == (500, 1000)
    assert full.raw_bytes == 1000 * (2 * ITEM_BYTES + 8 + 3 * 4)
    assert half.projected_bytes == pytest.approx(full.held_bytes, rel=0.1)
    assert full.projected_bytes == pytest.approx(full.held_bytes, rel=0.05)
    assert full.ratio == full.raw_bytes / full.held_bytes
    assert all(
        part in repr(full) for part in ("1,000 of 1,000 items", "56.5 MB raw", "rle, by native")
    )
    with pytest.raises(FrozenInstanceError):
        full.items = 0


def test_the_projection_does_not_count_the_rows_from_before_a_reset_twice():
    buffer = filled(noise(301, 4, 42, 42))
    full = buffer.stats().held_bytes
    buffer.reset()
    assert buffer.stats().projected_bytes == pytest.approx(full, rel=0.1)


def test_ten_times_the_transitions_take_at_most_ten_times_the_memory():
    stacks = sprite_stacks(2001, (32, 32))
    assert filled(stacks).stats().held_bytes <= 10.2 * filled(stacks[:201]).stats().held_bytes


@pytest.mark.parametrize("codec", ["auto", "rle", "lz4", "zstd"])
def test_noise_after_blank_frames_costs_its_size_and_the_projection_follows(codec):  # SB3 37
    buffer = filled(np.zeros((200, 4, 42, 42), np.uint8), rows=2000, codec=codec)
    blank = buffer.stats()
    assert blank.projected_bytes < 2000 * 100
    add_each(buffer, noise(300, 4, 42, 42))
    stats, item_bytes = buffer.stats(), 4 * 42 * 42
    assert stats.held_bytes - blank.held_bytes == pytest.approx(300 * item_bytes, rel=0.03)
    assert stats.projected_bytes == pytest.approx(1800 * item_bytes, rel=0.05)


def test_one_warning_when_the_projection_passes_free_memory():  # SB3 37
    images = noise(50, 1, 128, 128)
    rows = 4 * psutil.virtual_memory().total // images[0].nbytes
    buffer = filled(np.zeros_like(images, shape=(300, 1, 128, 128)), rows=rows)
    with pytest.warns(RuntimeWarning, match="when full.*is free.*Lower its capacity") as caught:
        add_each(buffer, np.tile(images, (50, 1, 1, 1)))
    assert len(caught) == 1
    assert Path(caught[0].filename).name == "twins.py"  # the caller of add


def test_get_does_not_decode_the_whole_rollout():  # SB3 834
    buffer = RolloutBuffer(256, ATARI, ACTIONS, "cpu", n_envs=16)
    for obs in sprite_stacks(256):
        buffer.add(*rollout_step(np.broadcast_to(obs, (16, *obs.shape))))
    with measured() as cost:
        assert sum(len(batch.observations) for batch in buffer.get(64)) == 4096
    assert max(cost.peak, cost.resident) < buffer.observations.nbytes / 8


def test_no_call_allocates_in_proportion_to_the_buffer():  # pytorch/rl 2669
    def peak(rows):
        buffer = filled(stacks, rows=rows)
        buffer.full = True
        with measured() as cost:
            add_each(buffer, stacks)
            buffer.sample(32)
            buffer.stats()
        return cost.peak

    stacks = sprite_stacks(5, (16, 16))
    assert peak(1_000_000) < peak(1000) + 50_000


@pytest.mark.parametrize("frozen", [False, True], ids=["moving", "beside a frozen environment"])
def test_a_ring_levels_off(frozen):  # SB3 1966
    buffer = ReplayBuffer(40, image_space(4, 42, 42), ACTIONS, n_envs=2)
    images, held = noise(21, 2, 4, 42, 42), []
    if frozen:
        images[:, 0] = images[0, 0]
    for _ in range(50):
        for at in range(20):
            buffer.add(*replay_step(*images[at : at + 2]))
        held.append(buffer.stats().held_bytes)
    assert max(held[25:]) < 1.1 * max(held[:25]) < 1.5 * MB


def test_a_loaded_ring_frees_the_pages_that_it_came_with():
    buffer = pickle.loads(pickle.dumps(filled(noise(401, 4, 42, 42))))
    before = buffer.stats().held_bytes
    add_each(buffer, np.zeros((401, 4, 42, 42), np.uint8))
    assert buffer.stats().held_bytes < before / 3


def test_a_dropped_buffer_is_freed_at_once_not_by_the_cycle_collector():
    images = noise(100, 4, 84, 84)
    gc.disable()
    tracemalloc.start()
    try:
        filled(images).sample(4)
        left, peak = tracemalloc.get_traced_memory()
        assert left < images.nbytes / 10 < peak / 5
    finally:
        tracemalloc.stop()
        gc.enable()


def cycle_buffers():
    """Prints the growth after warming up. Runs in a fresh process, whose heap has no holes."""
    images = noise(40, 4, 84, 84)
    rollout = RolloutBuffer(40, ATARI, ACTIONS, "cpu")
    for lap in range(60):
        if lap == 10:
            before = resident()
        buffer = filled(images, codec=["auto", "zstd"][lap % 2])
        pickle.loads(pickle.dumps(buffer)).sample(16 + lap % 5)
        rollout.reset()
        for obs in images:
            rollout.add(*rollout_step(obs[None]))
        list(rollout.get(8))
    print(resident() - before)


def fill_with_sprites(codec):
    """Prints the growth from filling a buffer, and what the buffer says that it holds."""
    stacks = sprite_stacks(500)
    buffer = filled(stacks, rows=100_000, codec=codec)
    before, held = resident(), buffer.stats().held_bytes
    for _ in range(120):
        add_each(buffer, stacks)
    print(resident() - before, buffer.stats().held_bytes - held)


def start_a_million_rows():
    """Prints each buffer's growth. In a used heap, calloc would touch the holes that it refills."""
    buffers = []
    for shape in (4, 84, 84), (3, 960, 720):
        obs, next_obs = ({"camera": one[None]} for one in sprite_stacks(2, shape[1:], shape[0]))
        steps = {ReplayBuffer: replay_step(obs, next_obs), RolloutBuffer: rollout_step(obs)}
        for our_class, step in steps.items():
            before = resident()
            buffers.append(our_class(1_000_000, spaces.Dict(camera=image_space(*shape)), ACTIONS))
            for _ in range(10):
                buffers[-1].add(*step)
            print(resident() - before)


def in_a_fresh_process(call):
    script = f"import sys; sys.path += {sys.path!r}; import test_memory; test_memory.{call}"
    output = subprocess.check_output([sys.executable, "-c", script])
    return list(map(int, output.split()))


@pytest.mark.slow
def test_a_million_rows_are_not_resident_until_they_are_written():
    assert max(in_a_fresh_process("start_a_million_rows()")) < 40 * MB


@pytest.mark.slow
def test_creating_filling_and_dropping_buffers_levels_off():  # SB3 1966
    (growth,) = in_a_fresh_process("cycle_buffers()")
    assert growth < 6 * MB  # of 300 MB that passed through


@pytest.mark.slow
@pytest.mark.parametrize("codec", ["auto", "zstd/1"])
def test_held_bytes_are_what_the_process_grows_by(codec):
    growth, held = in_a_fresh_process(f"fill_with_sprites({codec!r})")
    assert growth < 1.1 * held + 8 * MB  # NumPy asks for huge pages, 2 MB at a time
    assert held < 1.2 * growth


MEMINFO = {"proc/meminfo": "MemTotal: 9000 kB\nMemFree: 1 kB\nMemAvailable:    8000 kB\n"}
V1, V2 = "sys/fs/cgroup/memory/", "sys/fs/cgroup/"
MACHINES = {
    "no control group": ({}, 8000 * 1024),
    "v2 in a container": (
        {
            "proc/self/cgroup": "0::/\n",
            V2 + "memory.max": "5000\n",
            V2 + "memory.current": "3000\n",
            V2 + "memory.stat": "anon 1\nactive_file 7\ninactive_file 500\n",
        },
        2500,
    ),
    "v2 with no limit": (
        {"proc/self/cgroup": "0::/\n", V2 + "memory.max": "max\n", V2 + "memory.current": "3\n"},
        8000 * 1024,
    ),
    "v2 with the limit on a parent, as in Slurm": (
        {
            "proc/self/cgroup": "0::/job:1/step\n",
            V2 + "job:1/step/memory.max": "max\n",
            V2 + "job:1/step/memory.current": "10\n",
            V2 + "job:1/memory.max": "900\n",
            V2 + "job:1/memory.current": "200\n",
        },
        700,
    ),
    "v1 in a container that sees the host's path": (
        {
            "proc/self/cgroup": "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n0::/\n",
            V1 + "memory.limit_in_bytes": "4000\n",
            V1 + "memory.usage_in_bytes": "1000\n",
            V1 + "memory.stat": "inactive_file 1\ntotal_inactive_file 20\n",
        },
        3020,
    ),
    "over its limit": (
        {"proc/self/cgroup": "0::/\n", V2 + "memory.max": "5\n", V2 + "memory.current": "9\n"},
        0,
    ),
    "odd lines": ({"proc/self/cgroup": "\nnonsense\n"}, 8000 * 1024),
}


@pytest.mark.parametrize("machine", MACHINES)
def test_free_memory_heeds_control_groups(machine, tmp_path):
    files, expected = MACHINES[machine]
    for name, text in (MEMINFO | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_bytes(tmp_path) == expected


def test_free_memory_without_proc(tmp_path):
    assert 0 < free_bytes(tmp_path) <= psutil.virtual_memory().total


def test_the_output_pool_has_a_limit_and_forgets_a_large_batch(monkeypatch):
    monkeypatch.setattr(outputs, "_MOST_POOL_BYTES", 5 << 20)
    buffer = filled(sprite_stacks(4))
    pool = buffer._store.outputs

    def pooled():
        return sum(len(block.memory) for block in pool._blocks)

    kept = [buffer.sample(size) for size in (1000, 64, 64, 64)]
    assert kept[1].observations.nbytes <= pooled() <= 5 << 20
    for _ in range(outputs._REQUESTS_BEFORE_DROPPING):
        buffer.sample(1)
    assert pooled() == 0
