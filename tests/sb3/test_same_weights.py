"""Under one seed, training on torchxb's buffers ends in the very weights that SB3's give."""

from functools import partial

import pytest
from stable_baselines3 import A2C, DQN, PPO, SAC

from harness import workload
from torchxb.sb3 import DictReplayBuffer, DictRolloutBuffer, ReplayBuffer, RolloutBuffer
from toys import TOYS, toy_env
from training import assert_trains_identically

BUFFERS = {DQN: ReplayBuffer, SAC: ReplayBuffer, PPO: RolloutBuffer, A2C: RolloutBuffer}

each_algorithm = pytest.mark.parametrize("algorithm", BUFFERS)


def check(algorithm, toy, buffer_class=None, n_envs=2, **options):
    make_env = partial(toy_env, toy, n_envs, continuous=algorithm in (SAC, A2C))
    buffer_class = buffer_class or BUFFERS[algorithm]
    return assert_trains_identically(algorithm, make_env, buffer_class, **options)


@each_algorithm
@pytest.mark.parametrize("toy", TOYS)
def test_each_kind_of_observation(algorithm, toy):
    check(algorithm, toy)


@pytest.mark.parametrize(
    ("algorithm", "buffer_class"), [(DQN, DictReplayBuffer), (PPO, DictRolloutBuffer)]
)
def test_dict_classes(algorithm, buffer_class):
    check(algorithm, "stacked dict", buffer_class)


@pytest.mark.parametrize("algorithm", [DQN, PPO])
@pytest.mark.parametrize("options", [{"codec": "zstd/3"}, {"backend": "numpy"}], ids=str)
def test_options_with_one_env(algorithm, options):
    check(algorithm, "grey", n_envs=1, buffer_kwargs=options)


@each_algorithm
def test_a_second_learn(algorithm):
    # It resets the environments, so the streams break with no done flag.
    check(algorithm, "grey", run=lambda model: model.learn(32).learn(32))


@each_algorithm
@pytest.mark.parametrize("toy", ["grey", "dict"])
def test_save_and_resume(algorithm, toy, tmp_path):
    def run(model):
        model.learn(32).save(tmp_path / "model")
        resumed = algorithm.load(tmp_path / "model", env=model.env, device="cpu")
        if BUFFERS[algorithm] is ReplayBuffer:
            model.save_replay_buffer(tmp_path / "buffer")
            resumed.load_replay_buffer(tmp_path / "buffer")
            assert resumed.replay_buffer.full
        return resumed.learn(16, reset_num_timesteps=False)

    check(algorithm, toy, buffer_kwargs={"codec": "rle"}, run=run)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "options"),
    [(DQN, {"buffer_size": 200}), (PPO, {"n_steps": 64, "batch_size": 64})],
)
def test_on_the_real_emulator(algorithm, options):
    def make_env():
        return workload.stacked(workload.atari_env("Breakout", n_envs=2))

    model = assert_trains_identically(
        algorithm,
        make_env,
        BUFFERS[algorithm],
        run=lambda model: model.learn(256),
        policy="CnnPolicy",
        policy_kwargs={"features_extractor_kwargs": {"features_dim": 16}},
        **options,
    )
    buffer = model.replay_buffer if algorithm is DQN else model.rollout_buffer
    assert (buffer.dones if algorithm is DQN else buffer.episode_starts[1:]).any()  # a lost life
    assert buffer.stats().ratio > 50


def test_the_comparison_sees_one_wrong_bit_in_a_pixel():
    class Faulty(ReplayBuffer):
        def add(self, obs, *rest):
            obs = obs.copy()
            obs[0, 0, 0, 0] ^= 1
            super().add(obs, *rest)

    with pytest.raises(AssertionError, match=r"weights\["):
        check(DQN, "grey", Faulty)
