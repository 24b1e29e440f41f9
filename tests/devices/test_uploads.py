"""What crosses the bus and who waits for it, counted on the simulated machine."""

import ctypes
import gc
from unittest import mock

import numpy as np
import pytest
import torch
from stable_baselines3.common.vec_env import VecNormalize

import simulation
import torchxb
from benchmark_devices import SMALL_RECORDING
from harness.workload import Playback, stacked
from harness.workload import transitions as played
from oracle import assert_same_bits
from torchxb._core import lock as _lock
from torchxb._delivery.device import choice, link, pinning
from torchxb.sb3 import ReplayBuffer, RolloutBuffer
from toys import noise, sprite_stacks, toy_env, transitions
from twins import add_each, filled, rollout_step

CUDA = torch.device("cuda", 0)


def tensor_buffer(items, capacity=None, **options):
    buffer = torchxb.TensorBuffer(capacity or len(items), **{"device": CUDA, **options})
    buffer.extend(items)
    return buffer


def counted(machine, call, *arguments):
    """Calls once to warm up, as the first use checks the back ends, and again to be counted."""
    call(*arguments)
    machine.catch_up()
    machine.count_afresh()
    return call(*arguments)


@pytest.mark.parametrize("storage", ["host", "device"])
def test_an_atari_batch_is_one_small_upload_one_launch_and_no_sync(machine, storage):
    env = stacked(Playback(SMALL_RECORDING))
    spaces = env.observation_space, env.action_space
    buffer = ReplayBuffer(2000, *spaces, CUDA, n_envs=4, storage=storage)
    for step in played(env, 500):
        buffer.add(*step)
    batch = counted(machine, buffer.sample, 256)
    assert (len(machine.uploads), machine.syncs, machine.triton_launches) == (1, 0, 1)
    assert machine.uploads[0] < 2 * batch.observations.nbytes / (10 if storage == "host" else 50)


@pytest.mark.parametrize("toy", ["normalized dict", "stacked dict", "float64", "vector"])
@pytest.mark.parametrize("codec", ["auto", "gzip"])
def test_what_the_host_works_out_rides_in_the_same_upload(machine, toy, codec):
    env = toy_env(toy)
    buffer = ReplayBuffer(8, env.observation_space, env.action_space, CUDA, 2, codec=codec)
    for step in transitions(env, 4):
        buffer.add(*step)
    counted(machine, buffer.sample, 8, env if isinstance(env, VecNormalize) else None)
    assert (len(machine.uploads), machine.syncs) == (1, 0)


@pytest.mark.parametrize("codec", ["lz4", "zstd"])
@pytest.mark.parametrize("backend", ["auto", "nvcomp"])
def test_a_library_codec_is_one_launch_on_the_current_stream(
    machine, nvcomp_stand_in, codec, backend
):
    launches = ctypes.c_int.in_dll(nvcomp_stand_in, "launches")
    buffer = tensor_buffer(sprite_stacks(20), codec=codec, backend=backend, device="cuda:1")
    counted(machine, buffer.sample, 16)
    before = launches.value
    machine.count_afresh()
    buffer.sample(16)
    assert (launches.value - before, machine.triton_launches, machine.syncs) == (1, 1, 0)
    stream = ctypes.c_void_p.in_dll(nvcomp_stand_in, "last_stream")
    assert stream.value == machine.streams[1].cuda_stream


def test_a_prioritised_sample_is_one_upload_with_its_weights(machine):
    sampler = torchxb.PrioritizedSampler(tensor_buffer(sprite_stacks(5)))
    counted(machine, sampler.sample, 4)
    assert (len(machine.uploads), machine.syncs) == (1, 0)


def test_the_host_decodes_each_distinct_frame_once_for_the_upload(machine):
    buffer = filled(sprite_stacks(2), codec="gzip")
    buffer.device = CUDA
    counted(machine, buffer.sample, 4)
    assert 5 * 84 * 84 < machine.uploads[0] < 6 * 84 * 84


@pytest.mark.parametrize("codec", ["rle", "lz4", "none"])
@pytest.mark.parametrize("storage", ["host", "device"])
def test_no_value_is_read_back(codec, storage):
    """The meta device has no values, so whatever would wait for one raises."""
    buffer = tensor_buffer(sprite_stacks(9), device="meta", codec=codec, storage=storage)
    assert buffer.sample(5).is_meta
    assert buffer.sample(5).shape == (5, 4, 84, 84)
    with pytest.raises(RuntimeError):
        buffer.sample(1).sum().item()


def test_device_storage_uploads_only_what_was_appended(machine):
    frames = noise(60, 100, 100)
    buffer = tensor_buffer(frames[:50], 60, storage="device")
    counted(machine, buffer.sample, 4)
    buffer.extend(frames[50:53])
    assert_same_bits(buffer[-3:].cpu().numpy(), frames[50:53])
    plan, update = machine.uploads
    assert plan < 2000
    assert 3 * frames[0].nbytes < update < 4 * frames[0].nbytes


def test_device_storage_levels_off_as_the_ring_wraps(machine):
    buffer, sizes = tensor_buffer(noise(40, 100, 100), storage="device"), []
    for lap in range(12):
        buffer.extend(frames := noise(40, 100, 100, seed=lap))
        assert_same_bits(buffer[:].cpu().numpy(), frames)
        (mirror,) = buffer._ring.table.store.delivery._route._mirrors.values()
        sizes.append(len(mirror.bytes))
    assert sizes[-1] == sizes[4] < 5 * frames.nbytes


def test_a_large_backlog_goes_straight_from_the_pages(machine):
    buffer = tensor_buffer(frames := noise(100, 300, 300), storage="device")
    assert_same_bits(buffer[::9].cpu().numpy(), frames[::9])
    assert max(machine.uploads) < frames.nbytes / 3


def test_a_rollout_is_uploaded_once_for_all_its_epochs(machine):
    env = toy_env("grey")
    buffer = RolloutBuffer(20, env.observation_space, env.action_space, CUDA, n_envs=2)
    for obs in noise(20, 2, 4, 20, 20):
        buffer.add(*rollout_step(obs))
    counted(machine, lambda: list(buffer.get(10)))
    assert len(machine.uploads) == 4
    assert sum(machine.uploads) < buffer.observations.nbytes / 3


def test_resident_pages_follow_a_change_of_stream(machine):
    buffer = tensor_buffer(sprite_stacks(5), storage="device")
    buffer.sample(2)
    first, second = machine.streams[0], type(machine.streams[0])(machine)
    machine.streams[0] = second
    buffer.sample(2)
    assert second.waited_for == [first]
    assert machine.recorded_streams == [second] * 2  # the mirror and the landing tensor


def test_staging_waits_for_a_device_that_lags(machine):
    buffer = tensor_buffer(sprite_stacks(20))
    counted(machine, buffer.sample, 8)
    for _ in range(10):
        buffer.sample(8)
    assert machine.syncs == 11 - link.MOST_IN_FLIGHT
    machine.catch_up()


def test_the_machine_notices_staging_that_is_reused_early(machine, monkeypatch):
    monkeypatch.setattr(link.Staging, "is_free", lambda self: True)
    buffer = tensor_buffer(sprite_stacks(20))
    for _ in range(2):
        buffer.sample(8)
    with pytest.raises(AssertionError, match="overwritten while in flight"):
        machine.catch_up()
    machine.streams[0].in_flight.clear()


def test_pinned_pages_are_read_in_place_and_pageable_ones_are_staged(machine, tmp_path):
    buffer = tensor_buffer(frames := noise(80, 100, 100), 200)
    counted(machine, buffer.sample, 8)
    assert machine.fetches == 1
    assert buffer._ring.table.store.delivery._route._link._ring[-1].used < frames[0].nbytes

    buffer.save(tmp_path / "buffer")
    loaded = torchxb.TensorBuffer.load(tmp_path / "buffer", CUDA)
    assert_same_bits(counted(machine, loaded.__getitem__, slice(80)).cpu().numpy(), frames)
    assert machine.fetches == 0
    loaded.extend(frames[::-1])  # its new pages are pinned, so a batch comes both ways
    both = counted(machine, loaded.__getitem__, slice(160)).cpu().numpy()
    assert_same_bits(both, np.concatenate([frames, frames[::-1]]))
    assert (machine.fetches, len(machine.uploads)) == (1, 1)


def test_pages_that_the_runtime_gives_no_address_for_are_staged(machine, monkeypatch):
    monkeypatch.setattr(pinning, "device_address", lambda address: None)
    buffer = tensor_buffer(frames := sprite_stacks(5))
    assert_same_bits(counted(machine, buffer.__getitem__, slice(5)).cpu().numpy(), frames)
    assert (machine.fetches, machine.triton_launches) == (0, 1)


def test_a_fetch_that_fails_its_self_check_warns_and_leaves_the_staged_way(machine, monkeypatch):
    fetch = simulation._Launcher._fetch
    monkeypatch.setattr(simulation._Launcher, "_fetch", lambda *a: fetch(*a) or 1 / 0)
    buffer = tensor_buffer(frames := sprite_stacks(5))
    with pytest.warns(RuntimeWarning, match="cannot read pinned pages.*ZeroDivisionError"):
        assert_same_bits(counted(machine, buffer.__getitem__, slice(5)).cpu().numpy(), frames)
    assert (machine.fetches, machine.triton_launches) == (0, 1)


def lap_while_a_read_is_in_flight(machine, buffer):
    counted(machine, buffer.sample, 30)
    for lap in range(3):
        buffer.extend(noise(80, 100, 100, seed=lap))
    machine.catch_up()


def test_a_page_outlives_the_reads_in_flight_and_no_longer(machine):
    buffer = tensor_buffer(noise(80, 100, 100))
    lap_while_a_read_is_in_flight(machine, buffer)
    assert machine.syncs == 0
    buffer.sample(1)
    assert len(machine.pinned) <= len(pages_of(buffer)) + link.MOST_IN_FLIGHT + 2


def test_the_machine_notices_a_page_that_is_freed_early(machine, monkeypatch):
    buffer = tensor_buffer(noise(80, 100, 100))
    monkeypatch.setattr(simulation.Event, "query", lambda self: True)
    with pytest.raises(AssertionError, match="while in flight"):
        lap_while_a_read_is_in_flight(machine, buffer)
    machine.streams[0].in_flight.clear()


def test_a_buffer_that_goes_waits_for_its_reads(machine):
    buffer = tensor_buffer(noise(80, 100, 100))
    counted(machine, buffer.sample, 30)
    del buffer
    gc.collect()
    assert machine.syncs == 1
    assert not machine.streams[0].in_flight


def test_ctrl_c_between_a_launch_and_its_event_leaves_staging_guarded(machine, monkeypatch):
    buffer = tensor_buffer(sprite_stacks(20))
    counted(machine, buffer.sample, 8)
    machine.catch_up()
    interrupted = mock.patch.object(
        simulation.Stream, "record_event", side_effect=KeyboardInterrupt
    )
    with interrupted, pytest.raises(KeyboardInterrupt):
        buffer.sample(8)
    buffer.sample(8)
    machine.catch_up()


def test_all_fields_share_one_launch_and_few_torch_calls(machine):
    frames = sprite_stacks(9)
    items = {"obs": frames[:-1], "next_obs": frames[1:], "depth": frames[1:, 0].astype(np.float32)}
    buffer = tensor_buffer(
        items | {"action": np.arange(8), "reward": np.ones(8, np.float32)}, codec="rle"
    )
    counted(machine, buffer.sample, 4)
    assert (len(machine.uploads), machine.triton_launches) == (1, 1)
    # An output for each column. Reading a tensor's address is not an operation.
    assert [call for call in machine.calls if call != "data_ptr"] == ["empty_like"] * 5


def test_auto_builds_a_back_end_only_when_a_batch_needs_it(machine):
    vectors, pictures = tensor_buffer(np.ones((5, 3))), tensor_buffer(sprite_stacks(5), codec="rle")
    vectors.sample(2)
    assert pictures.stats().fields["item"].backend == "triton"
    assert not choice._problems
    pictures.sample(2)
    assert {(name, subject) for name, _, subject in choice._problems} == {
        ("triton", "rle"),
        ("triton", "fetch"),
    }


def pages_of(buffer):
    return list(buffer._ring.table.columns[0]._field.pages.table.pages.values())


def test_pages_and_staging_are_pinned_for_their_own_gpu(machine):
    buffer = tensor_buffer(noise(80, 100, 100), device="cuda:1")
    assert len(pages_of(buffer)) > 1
    assert all(page.base.untyped_storage() in machine.pinned for page in pages_of(buffer))
    counted(machine, buffer.sample, 2)
    assert machine.syncs == 0
    assert set(machine.pins) == {1}
    assert machine.current == 0


@pytest.mark.parametrize(
    "options", [{"pin_memory": False}, {"device": "mps", "backend": "torch"}], ids=str
)
def test_nothing_is_pinned_when_asked_or_on_mps(machine, options):
    buffer = tensor_buffer(frames := sprite_stacks(5), **options)
    assert_same_bits(counted(machine, buffer.__getitem__, slice(5)).cpu().numpy(), frames)
    assert len(machine.uploads) == 1
    assert not machine.pins


def test_a_refused_pin_warns_once_and_loses_nothing(machine):
    machine.refuses_pins = True
    with pytest.warns(RuntimeWarning, match=r"Pinning .*\(CUDA error: out of memory\)") as caught:
        buffer = tensor_buffer(frames := noise(80, 100, 100))
    assert len(caught) == len(machine.pins) == 1
    assert_same_bits(buffer[:].cpu().numpy(), frames)


def test_a_forked_child_is_refused_pinned_pages(machine):
    pinned, pageable = (tensor_buffer(sprite_stacks(2), pin_memory=pin) for pin in (True, False))
    _lock._renew_locks()
    assert len(pageable.sample(1)) == 1
    with pytest.raises(RuntimeError, match=r"forked process.*pin_memory=False"):
        pinned.sample(1)


def test_float64_is_exact_in_storage_and_float32_on_mps(machine):
    values = np.random.rand(4, 50)
    buffer = filled(values[:2], rows=3, backend="torch")
    buffer.device = "mps"
    add_each(buffer, values[1:])
    assert buffer.sample(4).observations.dtype == torch.float32
    assert_same_bits(buffer.observations[:, 0], values[:3])
