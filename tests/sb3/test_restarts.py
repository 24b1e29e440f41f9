"""n-step returns and HER's goals do not run on from an episode that a restart abandoned."""

import pickle

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import DQN, her

from goals import goal_env
from oracle import assert_same_bits, assert_same_contents, assert_same_draws, contents
from torchxb.sb3 import HerReplayBuffer, PrioritizedReplayBuffer, ReplayBuffer, compressed
from toys import image_space, toy_env, transitions
from training import new_model


@pytest.fixture(params=["file", "pickle", "converted"])
def reloaded(request, tmp_path):
    def reloaded(buffer):
        if request.param == "pickle":
            return pickle.loads(pickle.dumps(buffer))
        buffer.save(tmp_path / "saved")
        loaded = type(buffer).load(tmp_path / "saved")
        return loaded if request.param == "file" else loaded.converted(codec="lz4")

    return reloaded


def add(buffer, numbers, reward=1):
    """A step of each env, from the observation that is filled with its number to the next."""
    obs = np.reshape(numbers, (-1, *[1] * len(buffer.obs_shape)))
    buffer.add(obs, obs + 1, [0, 0], reward, False, [{}, {}])


@pytest.mark.parametrize(
    "space", [image_space(20, 20), spaces.Discrete(99)], ids=["image", "number"]
)
@pytest.mark.parametrize("cls", [ReplayBuffer, PrioritizedReplayBuffer])
def test_only_an_episode_that_is_not_continued_ends(cls, space, reloaded):
    buffer = cls(20, space, spaces.Discrete(2), "cpu", 2, n_steps=3, gamma=1)
    for step in range(2):
        add(buffer, [step, step])
    buffer = reloaded(buffer)
    before = contents(buffer)
    with pytest.raises(ValueError, match="cannot store rewards"):
        add(buffer, [70, 70], reward=[1, 2, 3])
    assert_same_bits(contents(buffer), before)
    for step in range(2, 4):
        add(buffer, [step, 50 + step], reward=10)
    batch = buffer._samples_at(np.array([0, 0]), np.array([0, 1]), None)
    assert batch.rewards.ravel().tolist() == [12, 2]
    assert batch.next_observations.flatten(1)[:, 0].tolist() == [3, 2]
    assert not batch.dones.any()


@pytest.mark.filterwarnings("ignore:The last trajectory")
@pytest.mark.parametrize("is_continued", [False, True])
@pytest.mark.parametrize("count", range(7, 13))
def test_her_ends_the_episode_as_truncating_it_would(count, is_continued, reloaded):
    env = goal_env("pictures")
    arguments = 26, env.observation_space, env.action_space, env, "cpu", 2
    ours, theirs = HerReplayBuffer(*arguments), her.HerReplayBuffer(*arguments)
    steps = list(transitions(env, count + 8))
    for step in steps[:count]:
        ours.add(*step)
        theirs.add(*step)
    ours = reloaded(ours)
    ours.set_env(env)
    if not is_continued:
        theirs.truncate_last_trajectory()
    for step in steps[count:] if is_continued else transitions(env, 8):
        ours.add(*step)
        theirs.add(*step)
        assert_same_contents(ours, theirs)
        assert_same_bits(*((buffer.ep_start, buffer.ep_length) for buffer in (ours, theirs)))
    assert_same_draws(ours, theirs)


@pytest.mark.parametrize("through_sb3s_pickle", [False, True])
def test_no_window_of_a_compressed_model_crosses_a_reset(through_sb3s_pickle, tmp_path):
    def model_of(algorithm):
        return new_model(algorithm, toy_env("grey"), n_steps=3, buffer_size=100)

    model = model_of(compressed(DQN))
    if through_sb3s_pickle:
        model_of(DQN).learn(16).save_replay_buffer(tmp_path / "buffer")
        model.load_replay_buffer(tmp_path / "buffer")
    else:
        model.learn(16)
    assert not model.replay_buffer.dones[7].all()
    buffer = model.learn(16).replay_buffer
    is_break = (buffer.next_observations[:15] != buffer.observations[1:16]).any(axis=(2, 3, 4))
    assert is_break[7].all()
    assert buffer.dones[:15][is_break].all()
