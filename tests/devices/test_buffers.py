"""Each buffer class gives on a device what it gives on the CPU."""

import pickle
from copy import deepcopy

import numpy as np
import pytest
import torch
from stable_baselines3.common.vec_env import unwrap_vec_normalize
from torch.utils._pytree import tree_map_only

import torchxb
from goals import goal_env
from oracle import assert_same_bits, tensors_in
from torchxb.sb3 import HerReplayBuffer, ReplayBuffer, RolloutBuffer
from toys import TOYS, sprite_stacks, toy_env, transitions
from twins import epoch, filled, rollout_step

both_storages = pytest.mark.parametrize("storage", ["host", "device"])


def assert_arrives(batch, on_cpu, device):
    if device.type == "mps":
        on_cpu = tree_map_only(
            torch.Tensor, lambda t: t.float() if t.dtype == torch.float64 else t, on_cpu
        )
    for tensor in tensors_in(batch):
        assert tensor.device.type == device.type
        assert device.index in (None, tensor.device.index)
    assert_same_bits(batch, on_cpu)


def assert_draws_alike(there, here, draw):
    batches = []
    for buffer in there, here:
        np.random.seed(1)
        batches.append(draw(buffer))
    assert_arrives(*batches, there.device)


def pair(cls, size, env, device, *more, **options):
    spaces = env.observation_space, env.action_space
    there = cls(size, *spaces, *more, device=device, n_envs=env.num_envs, **options)
    options.pop("storage", None)
    return there, cls(size, *spaces, *more, device="cpu", n_envs=env.num_envs, **options)


@both_storages
@pytest.mark.parametrize("toy", TOYS)
def test_replay_while_it_fills_and_wraps(device, toy, storage):
    env = toy_env(toy)
    buffers = pair(ReplayBuffer, 8, env, device, storage=storage)
    for at, step in enumerate(transitions(env, 7)):
        for buffer in buffers:
            buffer.add(*step)
        if at % 3 == 0:
            assert_draws_alike(*buffers, lambda b: b.sample(5, unwrap_vec_normalize(env)))


@pytest.mark.parametrize("toy", ["grey", "stacked dict", "float64"])
def test_rollouts_one_after_another(device, toy):
    env = toy_env(toy)
    buffers = pair(RolloutBuffer, 4, env, device)
    for _ in range(2):
        for buffer in buffers:
            buffer.reset()
        for step in [rollout_step(step[0]) for step in transitions(env, 4)]:
            for buffer in buffers:
                buffer.add(*step)
        for _ in range(2):
            assert_draws_alike(*buffers, epoch(3))


def test_n_step_returns(device):
    env = toy_env("grey")
    buffers = pair(ReplayBuffer, 20, env, device, n_steps=3, gamma=0.9)
    for step in transitions(env, 12):
        for buffer in buffers:
            buffer.add(*step)
    assert_draws_alike(*buffers, lambda buffer: buffer.sample(9))


@pytest.mark.parametrize("toy", ["pictures", "normalized"])
def test_hindsight(device, toy):
    env = goal_env(toy)
    buffers = pair(HerReplayBuffer, 40, env, device, env)
    for step in transitions(env, 14):
        for buffer in buffers:
            buffer.add(*deepcopy(step))
    assert_draws_alike(*buffers, lambda buffer: buffer.sample(10, unwrap_vec_normalize(env)))


@both_storages
@pytest.mark.parametrize("codec", ["auto", "zstd"])
def test_tensor_buffers_with_sequences_and_priorities(device, storage, codec):
    frames = torch.from_numpy(sprite_stacks(13, (20, 20)))
    items = {"obs": frames[:-1], "next_obs": frames[1:], "done": torch.arange(12) == 5}
    items["features"] = torch.randn(12, 200).bfloat16()
    results = []
    for options in {"device": device, "storage": storage}, {}:
        buffer = torchxb.TensorBuffer(10, seed=0, codec=codec, **options)
        buffer.extend(items)
        batch, _, weights = torchxb.PrioritizedSampler(buffer).sample(4)
        batches = [buffer.sample(5), buffer[-1], buffer.sample_sequences(2, 3), batch]
        results.append([[b | {"features": b["features"].float()} for b in batches], weights])
    assert_arrives(*results, device)


@both_storages
def test_a_tensor_buffers_fields_and_offsets_follow_its_updates(device, storage):
    frames = torch.from_numpy(sprite_stacks(13, (20, 20)))
    items = {"obs": frames[:-1], "next_obs": frames[1:], "done": torch.arange(12) == 5}
    results = []
    for options in {"device": device, "storage": storage}, {}:
        buffer, batches = torchxb.TensorBuffer(10, seed=0, **options), []
        for _ in range(2):
            buffer.extend(items)
            batches.append(buffer.sample(3, ["next_obs"]))
            buffer.update(buffer.ids[::3], {"obs": frames[:4]})
            batches.append(buffer.sample_around(4, {"obs": [-1, 0], "next_obs": 2, "done": [0, 1]}))
            buffer.clear()
        results.append(batches)
    assert_arrives(*results, device)


def test_tensors_on_the_device_are_added_as_they_are(device):
    frames = torch.from_numpy(sprite_stacks(3, (20, 20))).float()
    buffer = torchxb.TensorBuffer(3)
    buffer.extend(frames.to(device).requires_grad_().transpose(2, 3))
    assert_same_bits(buffer[:], frames.transpose(2, 3))

    stacks = torch.from_numpy(sprite_stacks(3, (20, 20)))
    replay = filled(stacks.numpy()[:2], rows=2)
    row = stacks[1:2], stacks[2:], torch.tensor([1]), torch.tensor([0.5]), torch.tensor([False])
    replay.add(*(tensor.to(device) for tensor in row), [{}])
    assert_same_bits(replay.next_observations[1], stacks[2:].numpy())


@both_storages
def test_a_buffer_from_a_device_loads_anywhere_and_goes_back(device, storage, tmp_path):
    env = toy_env("grey")
    there, here = pair(ReplayBuffer, 8, env, device, storage=storage)
    for step in transitions(env, 4):
        there.add(*step)
        here.add(*step)
    there.sample(3)
    there.save(tmp_path / "buffer")
    for loaded in pickle.loads(pickle.dumps(there)), ReplayBuffer.load(tmp_path / "buffer"):
        for loaded.device in torch.device("cpu"), device:
            assert_draws_alike(loaded, here, lambda buffer: buffer.sample(6))


def test_batches_are_the_callers_to_keep_and_to_change(device):
    buffer = torchxb.TensorBuffer(9, device=device, storage="device")
    buffer.extend(frames := sprite_stacks(9, (20, 20)))
    kept = [buffer[at : at + 1] for at in range(9)]
    buffer[:].zero_()
    assert_same_bits(torch.cat([*kept, buffer[:]]).cpu().numpy(), np.concatenate([frames] * 2))


@both_storages
@pytest.mark.parametrize("codec", ["rle", "lz4"])
@pytest.mark.parametrize("place", ["directory", "mapped file"])
def test_pages_in_files(device, storage, codec, place, tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(90, 4, 2048), dtype=np.uint8)
    frames[:, :, 1024:] = 0
    options = {"seed": 0, "codec": codec}
    here = torchxb.TensorBuffer(80, **options)
    there = torchxb.TensorBuffer(80, device=device, storage=storage, directory=tmp_path, **options)
    for buffer in here, there:
        buffer.extend(frames[:75])
    if place == "mapped file":
        there.save(tmp_path / "buffer")
        there = torchxb.TensorBuffer.load(tmp_path / "buffer", device, mmap=True)
    assert there.stats().disk_bytes >= 1 << 18
    assert_arrives(there.sample(4), here.sample(4), device)
    for buffer in here, there:
        buffer.extend(frames[75:])
    assert_arrives(there[[0, 40, -1]], here[[0, 40, -1]], device)
