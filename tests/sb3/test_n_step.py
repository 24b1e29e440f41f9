"""n-step returns, against SB3's buffer and against sums done by hand."""

from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import DQN, SAC, HerReplayBuffer
from stable_baselines3.common import buffers as stock
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.vec_env import VecNormalize

from goals import goal_env
from oracle import assert_same_bits, assert_same_contents, assert_same_draws
from torchxb.compat import CompressedReplayBuffer
from torchxb.sb3 import (
    DictReplayBuffer,
    NStepReplayBuffer,
    PrioritizedReplayBuffer,
    ReplayBuffer,
    compressed,
)
from toys import image_space, toy_env, transitions
from training import assert_same_weights, new_model

pytestmark = pytest.mark.filterwarnings("ignore:`n_steps=.` is ignored")

ACTIONS = spaces.Discrete(3)


def make(cls, env, capacity=24, **options):
    return cls(capacity, env.observation_space, env.action_space, "cpu", env.num_envs, **options)


@pytest.mark.parametrize("toy", ["grey", "vector", "discrete", "normalized"])
@pytest.mark.parametrize(("n_envs", "n_steps"), [(1, 1), (1, 3), (3, 2), (3, 11)])
def test_samples_are_sb3s_after_every_add(toy, n_envs, n_steps, backend):
    env = toy_env(toy, n_envs)
    normalizer = env if isinstance(env, VecNormalize) else None
    ours = make(NStepReplayBuffer, env, n_steps=n_steps, gamma=0.93, backend=backend)
    theirs = make(stock.NStepReplayBuffer, env, n_steps=n_steps, gamma=0.93)
    for step, transition in enumerate(transitions(env, 30)):
        ours.add(*transition)
        theirs.add(*transition)
        assert_same_draws(ours, theirs, lambda buffer: buffer.sample(9, normalizer), seed=step)
    assert_same_contents(ours, theirs)


@pytest.mark.parametrize(
    "options",
    [{}, {"gamma": np.float64(0.9)}, {"gamma": 1}, {"handle_timeout_termination": False}],
    ids=str,
)
@pytest.mark.parametrize("batch_size", [0, 1, 100])
def test_sb3s_defaults_and_dtypes(options, batch_size):
    env = toy_env("grey")
    buffers = [make(cls, env, **options) for cls in (NStepReplayBuffer, stock.NStepReplayBuffer)]
    for transition in transitions(env, 20):
        for buffer in buffers:
            buffer.add(*transition)
    assert_same_draws(*buffers, lambda buffer: buffer.sample(batch_size))


@pytest.mark.parametrize("cls", [ReplayBuffer, DictReplayBuffer, NStepReplayBuffer])
def test_each_key_of_a_dict_is_what_sb3_gives_for_that_key_alone(cls):
    env = toy_env("stacked dict")
    ours = make(cls, env, n_steps=3, gamma=0.9)
    theirs = {
        key: stock.NStepReplayBuffer(24, space, ACTIONS, "cpu", 2, n_steps=3, gamma=0.9)
        for key, space in env.observation_space.items()
    }
    for obs, next_obs, *rest in transitions(env, 20):
        ours.add(obs, next_obs, *rest)
        for key, buffer in theirs.items():
            buffer.add(obs[key], next_obs[key], *rest)
    for key, buffer in theirs.items():
        np.random.seed(1)
        obs, actions, next_obs, *rest = ours.sample(64)
        np.random.seed(1)
        assert_same_bits((obs[key], actions, next_obs[key], *rest), tuple(buffer.sample(64)))


@pytest.mark.parametrize("space", [image_space(20, 20), image_space(2)], ids=["image", "vector"])
@pytest.mark.parametrize("optimize_memory_usage", [False, True])
def test_windows_stop_at_the_cursor_and_at_ends(space, optimize_memory_usage):
    buffer = ReplayBuffer(5, space, ACTIONS, "cpu", 1, optimize_memory_usage, n_steps=3, gamma=0.5)
    for step in range(7):  # step 2 ends its episode, and step 4 runs out of time
        obs, next_obs = np.full((1, *space.shape), step), np.full((1, *space.shape), 100 + step)
        infos = [{"TimeLimit.truncated": step == 4}]
        buffer.add(obs, next_obs, [0], [10.0**step], [step in (2, 4)], infos)
    batch = buffer._get_samples(np.array([2, 3, 4, 0, 1]))
    assert batch.observations.flatten(1)[:, 0].tolist() == [2, 3, 4, 5, 6]
    assert batch.next_observations.flatten(1)[:, 0].tolist() == [102, 104, 104, 106, 106]
    assert batch.rewards[:, 0].tolist() == [1e2, 1e3 + 1e4 / 2, 1e4, 1e5 + 1e6 / 2, 1e6]
    assert batch.discounts[:, 0].tolist() == [0.5, 0.25, 0.5, 0.25, 0.5]
    assert batch.dones[:, 0].tolist() == [1, 0, 0, 0, 0]


def test_one_step_has_no_discounts_as_in_sb3s_algorithms():
    env = toy_env("vector")
    buffer = make(ReplayBuffer, env, n_steps=1, gamma=0.9)
    buffer.add(*next(transitions(env, 1)))
    assert buffer.sample(2).discounts is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *[({"n_steps": n, "gamma": 0.9}, "whole number from 1") for n in (0, 2.5, "3", True)],
        *[({"n_steps": 3, "gamma": g}, "from 0 to 1") for g in (-0.1, 99, "0.9", float("nan"))],
    ],
)
def test_bad_arguments_are_refused_at_construction(options, message):
    with pytest.raises(ValueError, match=message):
        new_model(DQN, toy_env("vector"), ReplayBuffer, options)


@pytest.mark.parametrize("cls", [ReplayBuffer, NStepReplayBuffer])
@pytest.mark.parametrize(("algorithm", "toy"), [(DQN, "grey"), (SAC, "normalized")])
def test_training_ends_in_sb3s_weights(cls, algorithm, toy):
    env = partial(toy_env, toy, continuous=algorithm is SAC)
    assert_same_weights(
        lambda: new_model(algorithm, env(), cls, {"n_steps": 3, "gamma": 0.9}, gamma=0.9),
        lambda: new_model(algorithm, env(), n_steps=3, gamma=0.9),
    )


class Subclass(ReplayBuffer):
    def __init__(self, size, observation_space, action_space, **options):
        super().__init__(size, observation_space, action_space, **options)


def first_return(buffer):
    """The return from the first of six steps that each have a reward of 1."""
    obs = np.zeros(buffer.obs_shape)
    for _ in range(6):
        buffer.add(obs, obs, [0] * buffer.n_envs, 1, False, [{}] * buffer.n_envs)
    return round(buffer._get_samples(np.array([0])).rewards.item(), 4)


@pytest.mark.parametrize("algorithm", [DQN, compressed(DQN)], ids=["plain", "compressed"])
@pytest.mark.parametrize(
    "cls",
    [ReplayBuffer, NStepReplayBuffer, PrioritizedReplayBuffer, CompressedReplayBuffer, Subclass],
)
@pytest.mark.parametrize(
    ("n_steps", "kwargs", "expected"),
    [(5, {}, 4.0951), (1, {"n_steps": 5}, 4.0951), (5, {"n_steps": 2}, 1.9), (2, {"gamma": 1}, 2)],
)
def test_a_buffer_takes_from_its_model_what_it_is_not_given(
    algorithm, cls, n_steps, kwargs, expected
):
    model = new_model(algorithm, toy_env("vector"), cls, kwargs, n_steps=n_steps, gamma=0.9)
    assert first_return(model.replay_buffer) == expected


def test_swapping_the_class_keeps_sb3s_weights():
    model = partial(new_model, DQN, n_steps=5, gamma=0.9)
    assert_same_weights(
        lambda: model(toy_env("grey"), ReplayBuffer), lambda: model(toy_env("grey"))
    )


def test_a_buffer_that_the_model_does_not_build_takes_nothing_from_it():
    class Copying(DQN):
        def train(self, **_):
            built.append(ReplayBuffer.from_sb3(make(stock.ReplayBuffer, self.env)).converted(8))

    built, env = [], toy_env("vector")
    callback = ConvertCallback(lambda *_: built.append(make(ReplayBuffer, env)) or True)
    new_model(Copying, env, n_steps=5).learn(24, callback)
    assert [buffer.n_steps for buffer in built] == [1] * 13
    with pytest.raises(ValueError, match="n_steps=3 needs gamma"):
        make(ReplayBuffer, env, n_steps=3)


def test_her_refuses_a_models_n_steps():
    with pytest.raises(ValueError, match="no n-step returns, and the model has n_steps=3"):
        new_model(compressed(DQN), goal_env("points"), HerReplayBuffer, n_steps=3)
