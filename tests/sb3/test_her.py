"""`HerReplayBuffer` against SB3's."""

import pickle
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import stable_baselines3 as sb3
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.her import GoalSelectionStrategy

from goals import GOAL_TOYS, goal_env
from oracle import assert_same_bits, assert_same_draws, contents
from torchxb._io import archive
from torchxb.sb3 import HerReplayBuffer
from toys import image_space, toy_env, transitions
from training import assert_same_weights, new_model

STRATEGIES = ["future", "final", "episode"]
BOTH = HerReplayBuffer, sb3.HerReplayBuffer


def make(cls, env, capacity=30, **options):
    spaces = env.observation_space, env.action_space
    return cls(capacity, *spaces, env, "cpu", env.num_envs, **options)


def filled(env, classes=BOTH, steps=25, **options):
    buffers = [make(cls, env, **options) for cls in classes]
    for transition in transitions(env, steps):
        for buffer in buffers:
            buffer.add(*transition)
    return buffers


def everything(buffer):
    episodes = buffer.ep_start, buffer.ep_length, buffer._current_ep_start
    return contents(buffer), [array.copy() for array in episodes], buffer.infos.tolist()


def assert_alike_after_every_add(env, ours, theirs):
    normalizer = env if isinstance(env, VecNormalize) else None
    compared = 0
    for step, transition in enumerate(transitions(env, 45)):
        ours.add(*transition)
        theirs.add(*transition)
        assert_same_bits(everything(ours), everything(theirs))
        if theirs.ep_length.any():
            assert_same_draws(ours, theirs, lambda buffer: buffer.sample(11, normalizer), step)
            compared += 1
        else:
            with pytest.raises(RuntimeError, match="Unable to sample before the end of the first"):
                ours.sample(11)
    assert compared


@pytest.mark.parametrize("toy", GOAL_TOYS)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_each_strategy_on_each_kind_of_goal(toy, strategy):
    env = goal_env(toy)
    buffers = [make(cls, env, goal_selection_strategy=strategy) for cls in BOTH]
    assert_alike_after_every_add(env, *buffers)


@pytest.mark.parametrize(
    "options",
    [
        {"copy_info_dict": True},
        {"n_sampled_goal": 0},
        {"n_sampled_goal": 1, "handle_timeout_termination": False},
        {"goal_selection_strategy": GoalSelectionStrategy.EPISODE},
        {"goal_selection_strategy": "FINAL"},
        {"capacity": 12},  # some episodes are longer than the ring
    ],
    ids=str,
)
def test_sb3s_options(options, backend):
    env = goal_env("pictures", n_envs=3)
    ours = make(HerReplayBuffer, env, backend=backend, **options)
    assert_alike_after_every_add(env, ours, make(sb3.HerReplayBuffer, env, **options))


@pytest.mark.parametrize("batch_size", [0, 1, 2, 500])
def test_any_batch_size(batch_size):
    assert_same_draws(*filled(goal_env("pictures")), lambda buffer: buffer.sample(batch_size))


def test_observations_and_goals_are_compressed():
    (buffer,) = filled(goal_env("pictures"), [HerReplayBuffer], codec={"desired_goal": "zstd/3"})
    codecs = {key: field.codec for key, field in buffer.stats().fields.items()}
    assert codecs.pop("desired_goal") == "zstd/3"
    assert set(codecs) == {"observation", "achieved_goal"}
    assert "plain" not in codecs.values()


def test_a_refused_add_changes_nothing():
    env = goal_env("pictures")
    (buffer,) = filled(env, [HerReplayBuffer], copy_info_dict=True)
    for obs, next_obs, action, reward, done, infos in transitions(env, 6):
        before = everything(buffer)
        with pytest.raises(ValueError, match="cannot store rewards"):
            buffer.add(obs, next_obs, action, np.zeros(3), done, infos)
        with pytest.raises(ValueError, match="broadcast"):
            buffer.add(obs, next_obs, action, reward, done, infos * 2)
        assert_same_bits(everything(buffer), before)
        buffer.add(obs, next_obs, action, reward, done, infos)


def test_infos_are_copied():
    env = goal_env("points")
    buffer = make(HerReplayBuffer, env, copy_info_dict=True)
    *arrays, _ = next(transitions(env, 1))
    infos = [{"bonus": [1]}, {"bonus": [2]}]
    buffer.add(*arrays, infos)
    infos[0]["bonus"][0] = 99
    assert buffer.infos[0].tolist() == [{"bonus": [1]}, {"bonus": [2]}]


def test_reset_forgets_the_episodes():
    env = goal_env("pictures")
    (used,) = filled(env, [HerReplayBuffer])
    used.reset()
    fresh = make(sb3.HerReplayBuffer, env)
    for transition in transitions(env, 8):
        used.add(*transition)
        fresh.add(*transition)
    assert_same_draws(used, fresh)


@pytest.mark.parametrize("step", ["_sample_goals", "_get_real_samples", "_get_virtual_samples"])
def test_a_subclass_can_change_each_of_sb3s_steps(step):
    def changed(cls):
        def backwards(self, rows, envs, *rest):
            return getattr(cls, step)(self, rows[::-1], envs[::-1], *rest)

        return type("Changed", (cls,), {step: backwards})

    assert_same_draws(*filled(goal_env("pictures"), map(changed, BOTH)))


@pytest.mark.parametrize("copy_info_dict", [False, True])
def test_a_pickle_keeps_all_but_the_env(copy_info_dict):
    env = goal_env("pictures")
    ours, theirs = filled(env, copy_info_dict=copy_info_dict, goal_selection_strategy="episode")
    loaded = pickle.loads(pickle.dumps(ours))
    assert_same_bits(everything(loaded), everything(theirs))
    with pytest.raises(AssertionError, match=r"with a VecEnv.*set_env"):
        loaded.sample(4)
    loaded.set_env(env)
    with pytest.warns(UserWarning, match="will be truncated"):  # The env is about to be reset.
        theirs.truncate_last_trajectory()
    assert_alike_after_every_add(env, loaded, theirs)


def test_a_reward_function_that_is_not_vectorised_is_named():
    env = goal_env("points")
    (buffer,) = filled(env, [HerReplayBuffer])
    env.envs[0].compute_reward = lambda *_: np.float32(0)
    with pytest.raises(ValueError, match=r"compute_reward gave 1 reward\(s\) for 8 goals"):
        buffer.sample(10)


@pytest.mark.parametrize(
    ("make_env", "options", "error", "message"),
    [
        (partial(toy_env, "grey"), {}, AssertionError, "Dict obs space only.*use ReplayBuffer"),
        (partial(toy_env, "dict"), {}, ValueError, "'camera'.*'achieved_goal'.*use ReplayBuffer"),
        (None, {"goal_selection_strategy": "soon"}, KeyError, "use one of.*future"),
        (None, {"goal_selection_strategy": 3}, AssertionError, "use one of.*future"),
        (None, {"n_sampled_goal": -1}, ValueError, "cannot be negative"),
        (None, {"n_steps": 3, "gamma": 0.9}, TypeError, "no n-step returns"),
        (None, {"codex": "rle"}, TypeError, "unexpected keyword argument 'codex'"),
    ],
)
def test_a_wrong_pairing_is_refused_at_construction(make_env, options, error, message):
    env = make_env() if make_env else goal_env("points")
    with pytest.raises(error, match=message):
        new_model(sb3.DQN, env, HerReplayBuffer, options)


def test_goals_of_two_shapes_are_refused():
    space = spaces.Dict(achieved_goal=image_space(2), desired_goal=image_space(3))
    with pytest.raises(ValueError, match=r"one shape, not \(2,\) and \(3,\)"):
        HerReplayBuffer(10, space, spaces.Discrete(2), None)


def assert_trains_as_sb3s(algorithm, toy, options, **run):
    def model(cls):
        env = goal_env(toy, continuous=algorithm is not sb3.DQN)
        return new_model(algorithm, env, cls, options, buffer_size=40)

    trained = assert_same_weights(*(partial(model, cls) for cls in BOTH), **run)
    assert type(trained.replay_buffer) is HerReplayBuffer


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(("algorithm", "toy"), [(sb3.DQN, "pictures"), (sb3.SAC, "normalized")])
def test_training_ends_in_sb3s_weights(algorithm, toy, strategy):
    options = {"goal_selection_strategy": strategy, "copy_info_dict": strategy == "future"}
    assert_trains_as_sb3s(algorithm, toy, options)


@pytest.mark.parametrize("truncate", [True, False])
def test_save_and_resume(truncate, tmp_path):
    def run(model):
        model.learn(24).save(tmp_path / "model")
        assert (model.replay_buffer._current_ep_start != model.replay_buffer.pos).any()
        model.save_replay_buffer(tmp_path / "buffer")
        resumed = sb3.DQN.load(tmp_path / "model", model.env, "cpu", force_reset=truncate)
        with pytest.warns(UserWarning, match="will be truncated") if truncate else nullcontext():
            resumed.load_replay_buffer(tmp_path / "buffer", truncate_last_traj=truncate)
        return resumed.learn(24, reset_num_timesteps=False)

    assert_trains_as_sb3s(sb3.DQN, "pictures", {"copy_info_dict": True}, run=run)


def test_a_save_holds_the_episodes_of_the_moment_that_it_began(tmp_path, monkeypatch):
    env = goal_env("pictures")
    (buffer,) = filled(env, [HerReplayBuffer])
    before, write = everything(buffer), archive.write

    def write_after_more_steps(*arguments):
        for transition in transitions(env, 7):
            buffer.add(*transition)
        buffer.reset()
        write(*arguments)

    monkeypatch.setattr(archive, "write", write_after_more_steps)
    buffer.save(tmp_path / "saved")
    assert_same_bits(everything(HerReplayBuffer.load(tmp_path / "saved")), before)
