"""Copies between SB3's buffers and ours, and into other sizes, env counts and codecs."""

from copy import deepcopy
from itertools import product

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import her
from stable_baselines3.common import buffers

import torchxb.sb3
from goals import goal_env
from items import assert_same_items, pick, steps
from oracle import assert_same_bits, assert_same_contents, assert_same_draws
from torchxb import TensorBuffer
from torchxb._core import chunks as _chunks
from torchxb.sb3 import HerReplayBuffer, NStepReplayBuffer, ReplayBuffer
from toys import image_space, noise, toy_env, transitions
from twins import ACTIONS, replay_step

LEAN = {"optimize_memory_usage": True, "handle_timeout_termination": False}


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(_chunks, "_CHUNK_BYTES", 20_000)


def played(cls, env, count, **arguments):
    if issubclass(cls, her.HerReplayBuffer):
        arguments["env"] = env
    buffer = cls(40, env.observation_space, env.action_space, device="cpu", n_envs=2, **arguments)
    for step in transitions(env, count):
        buffer.add(*deepcopy(step))
    return buffer


@pytest.mark.parametrize("count", [13, 20, 33])
@pytest.mark.parametrize(
    ("stock_class", "toy", "arguments"),
    [
        (buffers.ReplayBuffer, "grey", {}),
        (buffers.ReplayBuffer, "discrete", {}),
        (buffers.ReplayBuffer, "grey", LEAN),
        (buffers.DictReplayBuffer, "dict", {}),
        (buffers.NStepReplayBuffer, "grey", {"n_steps": 4, "gamma": 0.9}),
        (her.HerReplayBuffer, "camera", {"copy_info_dict": True, "n_sampled_goal": 2}),
    ],
)
def test_to_and_from_sb3_samples_stay_the_same(stock_class, toy, arguments, count):
    env = goal_env(toy) if stock_class is her.HerReplayBuffer else toy_env(toy)
    stock = played(stock_class, env, count, **arguments)
    ours = getattr(torchxb.sb3, stock_class.__name__).from_sb3(stock, codec="lz4")
    back = ours.to_sb3()
    assert type(back) is stock_class
    for copy in (ours, back):
        assert_same_draws(copy, stock, lambda buffer: buffer.sample(99))
    if arguments is not LEAN:  # there SB3 loses an observation at each break
        for step in transitions(env, 5):
            for buffer in (stock, ours, back):
                buffer.add(*deepcopy(step))
        for copy in (ours, back):
            assert_same_contents(copy, stock)
            assert_same_draws(copy, stock)


def test_to_sb3_picks_the_class_that_does_the_same():
    for toy, arguments, stock_class in (
        ("dict", {}, buffers.DictReplayBuffer),
        ("grey", {"n_steps": 2, "gamma": 0.5}, buffers.NStepReplayBuffer),
    ):
        ours = played(ReplayBuffer, toy_env(toy), 9, **arguments)
        assert type(ours.to_sb3()) is stock_class
        assert_same_draws(ours, ours.to_sb3())
    with pytest.raises(TypeError, match="no n-step buffer for Dict"):
        played(NStepReplayBuffer, toy_env("dict"), 1).to_sb3()


def test_the_plain_class_takes_an_n_step_buffer():
    stock = played(buffers.NStepReplayBuffer, toy_env("grey"), 33, n_steps=4, gamma=0.9)
    assert_same_draws(ReplayBuffer.from_sb3(stock), stock)


def test_from_sb3_names_the_right_class():
    with pytest.raises(TypeError, match=r"HerReplayBuffer\.from_sb3"):
        ReplayBuffer.from_sb3(played(her.HerReplayBuffer, goal_env("points"), 1))
    for cls, source in product(
        (NStepReplayBuffer, HerReplayBuffer), (buffers.ReplayBuffer, ReplayBuffer)
    ):
        with pytest.raises(TypeError, match=r"sb3\.ReplayBuffer\.from_sb3"):
            cls.from_sb3(played(source, toy_env("vector"), 1))
    with pytest.raises(TypeError, match="not dict"):
        ReplayBuffer.from_sb3({})


def numbered(cls, count, n_envs, **arguments):
    """Transition `i` goes from the observation `i` to `i + n_envs`, with a reward of 1."""
    buffer = cls(100, spaces.Box(0, 999, (70,)), ACTIONS, "cpu", n_envs, **arguments)
    for ids in np.arange(count).reshape(-1, n_envs, 1):
        buffer.add(ids, ids + n_envs, ids % 3, 1, False, [{}] * n_envs)
    return buffer


@pytest.mark.parametrize(
    ("old_envs", "size", "n_envs", "kept"),
    [(1, 50, 4, 48), (4, 50, 1, 50), (4, 200, 3, 99), (2, 10, None, 10), (2, None, None, 100)],
)
def test_a_conversion_keeps_the_newest(old_envs, size, n_envs, kept):  # tianshou 690
    copy = numbered(ReplayBuffer, 140, old_envs).converted(size, n_envs=n_envs, codec="zstd")
    assert copy.n_envs == (n_envs or old_envs)
    assert copy.stats().fields["observations"].codec == "zstd"
    rows = slice(copy.size())
    ids = copy.observations[rows, :, 0]
    assert sorted(ids.ravel()) == list(range(140 - kept, 140))
    assert np.array_equal(copy.next_observations[rows, :, 0], ids + old_envs)
    assert np.array_equal(copy.actions[rows, :, 0], ids % 3)
    assert not copy.dones.any()
    assert (np.diff(ids, axis=0) != old_envs).sum() < old_envs  # each env's run stays in order


def test_without_a_conversion_add_explains_the_mismatch():  # tianshou 690
    with pytest.raises(ValueError, match=r"Pass 1 item\(s\)"):
        numbered(ReplayBuffer, 5, 1).add(*replay_step(*np.zeros((2, 4, 70))))


@pytest.mark.parametrize("handles_timeouts", [True, False])
def test_n_step_returns_do_not_cross_from_one_old_env_to_another(handles_timeouts):
    buffer = numbered(NStepReplayBuffer, 40, 4, handle_timeout_termination=handles_timeouts)
    batch = buffer.converted(n_envs=3).sample(500)
    advance = (batch.next_observations - batch.observations)[:, 0]
    assert advance.unique().tolist() == [4, 8, 12]
    assert not batch.dones.any()


def test_her_episodes_stay_whole():
    buffer = played(HerReplayBuffer, goal_env("points"), 33, copy_info_dict=True)
    copy = buffer.converted(60, n_envs=1)
    ends = np.flatnonzero(copy.dones)
    lengths = np.diff(ends, prepend=-1)
    assert np.array_equal(copy.ep_length[:40, 0], np.repeat(lengths, lengths))
    assert {19, 39} <= set(ends)
    assert_same_bits(copy.infos[0, 0]["bonus"], buffer.infos[13, 0]["bonus"])
    assert len(copy.sample(8).rewards) == 8


def test_frames_stay_shared_in_other_envs():
    frames = noise(204, 2, 32, 32)
    stacks = np.stack([frames[at : at + 201] for at in range(4)], 2)
    buffer = ReplayBuffer(400, image_space(4, 32, 32), ACTIONS, n_envs=2)
    for at in range(200):
        buffer.add(*replay_step(*stacks[at : at + 2]))
    tensors = TensorBuffer(400, streams=2)
    tensors.extend(stacks.reshape(-1, 4, 32, 32))
    assert buffer.converted(n_envs=5).stats().ratio > 7  # of 8
    assert tensors.converted(streams=5).stats().ratio > 3.5  # of 4


@pytest.mark.parametrize("capacity", [1, 20, 41, 99])
def test_a_tensor_buffers_copy_keeps_the_newest_and_their_streams(capacity):
    data = steps(80, streams=3) | {"half": torch.randn(80, 200).bfloat16()}
    buffer = TensorBuffer(41, streams=3, codec="lz4")
    buffer.extend(pick(data, slice(70)))
    copy = buffer.converted(capacity, backend="numpy")
    assert_same_items(copy[:], pick(data, slice(70 - min(capacity, 41), 70)))
    assert copy.stats().fields["obs"] == torchxb.FieldStats("lz4", "numpy")
    copy.extend(pick(data, slice(70, None)))
    assert (copy.streams, copy[-1]["id"], buffer[-1]["id"]) == (3, 79, 69)


def test_a_boundary_keeps_sequences_within_an_old_stream():
    buffer = TensorBuffer(50, streams=3)
    buffer.extend({"id": np.arange(50), "cut": np.zeros((50, 1), np.float32)})
    copy = buffer.converted(streams=4, boundary="cut")
    assert sorted(copy[:]["id"].tolist()) == list(range(2, 50))
    assert copy[:]["cut"].sum() == 2 + 4
    assert copy.sample_sequences(200, 3, "cut")["id"].diff().unique().tolist() == [3]


def test_empty_buffers_convert_too():
    assert len(TensorBuffer(5).converted(9, streams=2)) == 0
    stock = played(buffers.ReplayBuffer, toy_env("grey"), 0)
    assert ReplayBuffer.from_sb3(stock).converted(n_envs=3).to_sb3().size() == 0


def test_the_time_limit_at_a_cut_goes_when_its_row_does():
    options = {"handle_timeout_termination": False, "n_steps": 3, "gamma": 0.9}
    buffer = ReplayBuffer(8, image_space(300), ACTIONS, "cpu", 2, **options)
    for obs in noise(4, 2, 300):
        buffer.add(*replay_step(obs, obs))
    buffer = buffer.converted(n_envs=1)
    assert buffer.timeouts.any()
    for obs in noise(8, 1, 300):
        buffer.add(*replay_step(obs, obs, done=True))
    assert buffer.sample(100).dones.all()


def test_a_step_of_other_environments_is_told_of_converted():
    buffer = ReplayBuffer(8, image_space(300), ACTIONS)
    with pytest.raises(ValueError, match=r"converted\(n_envs=4\)"):
        buffer.add(*replay_step(*noise(2, 4, 300)))
