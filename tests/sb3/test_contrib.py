"""The maskable and recurrent buffers against sb3-contrib's, and its other algorithms."""

import subprocess
import sys
import tracemalloc
import zipfile
from functools import partial

import gymnasium
import numpy as np
import pytest
import sb3_contrib
import torch
from gymnasium import spaces
from sb3_contrib.common.maskable import buffers as maskable
from sb3_contrib.common.recurrent import buffers as recurrent
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3 import DDPG, TD3
from stable_baselines3.common.vec_env import DummyVecEnv

from oracle import assert_same_bits, assert_same_draws, contents
from torchxb.sb3 import ReplayBuffer, RolloutBuffer, contrib
from toys import TOYS, SpriteEnv, image_space, sprite_env, toy_env, transitions
from training import (
    TinyExtractor,
    assert_same_weights,
    assert_trains_identically,
    new_model,
)

STEPS, LAYERS, HIDDEN = 10, 2, 3
STATES = "hidden_states_pi", "cell_states_pi", "hidden_states_vf", "cell_states_vf"
KINDS = {"Maskable": maskable, "Recurrent": recurrent}


def make(module, kind, env, by_space=True, **options):
    is_dict = by_space and isinstance(env.observation_space, spaces.Dict)
    cls = getattr(module, f"{kind}{'Dict' * is_dict}RolloutBuffer")
    shape = [(STEPS, LAYERS, env.num_envs, HIDDEN)] if kind == "Recurrent" else []
    spaces_ = env.observation_space, env.action_space
    return cls(STEPS, *spaces_, *shape, "cpu", 0.9, 0.8, env.num_envs, **options)


def steps(env, buffer):
    """The arguments of each `add` of one rollout, and its keywords."""
    n_envs = env.num_envs
    for step, (obs, _, action, reward, done, _) in enumerate(transitions(env, STEPS)):
        if hasattr(buffer, "mask_dims"):
            masks = np.random.rand(n_envs * buffer.mask_dims) < 0.5
            keywords = {"action_masks": masks} if step % 3 else {}
        else:
            states = torch.randn(2, 2, LAYERS, n_envs, HIDDEN)
            keywords = {"lstm_states": RNNStates(*map(tuple, states))}
        yield (obs, action, reward, done, torch.randn(n_envs, 1), torch.randn(n_envs)), keywords


def everything(buffer):
    names = ["action_masks"] if hasattr(buffer, "mask_dims") else STATES
    return contents(buffer), [getattr(buffer, name).copy() for name in names]


def assert_alike(env, ours, theirs):
    for batch_sizes in (7, None), (1, 4):
        for buffer in ours, theirs:
            buffer.reset()
        for arguments, keywords in steps(env, ours):
            for buffer in ours, theirs:
                buffer.add(*arguments, **keywords)
        for buffer in ours, theirs:
            buffer.compute_returns_and_advantage(arguments[4], arguments[3])
        assert_same_bits(everything(ours), everything(theirs))
        for seed, size in enumerate(batch_sizes):
            assert_same_draws(ours, theirs, lambda b, size=size: list(b.get(size)), seed)
        assert_same_bits(everything(ours), everything(theirs))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("toy", ["grey", "dict", "vector", "discrete", "float64"])
@pytest.mark.parametrize("n_envs", [1, 3])
def test_rollouts_are_sb3_contribs(kind, toy, n_envs, backend):
    env = toy_env(toy, n_envs, continuous=kind == "Recurrent" and n_envs == 3)
    ours = make(contrib, kind, env, by_space=n_envs == 1, backend=backend)
    assert_alike(env, ours, make(KINDS[kind], kind, env))


@pytest.mark.parametrize("actions", [spaces.MultiDiscrete([2, 5]), spaces.MultiBinary(3)])
def test_masks_of_each_action_space(actions):
    env = toy_env("grey")
    env.action_space = actions
    assert_alike(env, make(contrib, "Maskable", env), make(maskable, "Maskable", env))


@pytest.mark.parametrize("kind", KINDS)
def test_a_refused_add_changes_nothing(kind):
    env = toy_env("grey")
    buffer = make(contrib, kind, env)
    *_, (arguments, keywords), _ = steps(env, buffer)
    before = everything(buffer)
    with pytest.raises(ValueError, match="cannot store observations"):
        buffer.add(np.zeros((2, 5)), *arguments[1:], **keywords)
    wrong = np.ones(7) if kind == "Maskable" else RNNStates(*[(torch.ones(7),) * 2] * 2)
    with pytest.raises(ValueError, match=r"cannot store (action_masks|hidden_states_pi)"):
        buffer.add(*arguments, **dict.fromkeys(keywords, wrong))
    assert_same_bits(everything(buffer), before)
    with pytest.raises(AssertionError, match="must be full before sampling"):
        next(buffer.get(4))


def test_wrong_pairings_are_refused_at_construction():
    image, choice = image_space(8, 8), spaces.Discrete(2)
    with pytest.raises(ValueError, match=r"Unsupported action space.*RolloutBuffer with PPO"):
        contrib.MaskableRolloutBuffer(4, image, spaces.Box(-1, 1, (2,)))
    with pytest.raises(AssertionError, match=r"Multi-dimensional MultiBinary.*flatten"):
        contrib.MaskableRolloutBuffer(4, image, spaces.MultiBinary([2, 2]))
    with pytest.raises(AssertionError, match="use the class without Dict"):
        contrib.MaskableDictRolloutBuffer(4, image, choice)
    with pytest.raises(AssertionError, match="use the class without Dict"):
        contrib.RecurrentDictRolloutBuffer(4, image, choice, (4, 1, 1, 8))
    with pytest.raises(ValueError, match=r"must be \(4, layers, 1, hidden size\)"):
        contrib.RecurrentRolloutBuffer(4, image, choice, (4, 1, 2, 8))
    with pytest.raises(TypeError, match=r"RolloutBuffer keeps no LSTM states.*RecurrentRollout"):
        recurrent_model(contrib.RecurrentPPO, "grey", RolloutBuffer)


class Masked(gymnasium.Wrapper):
    def action_masks(self):
        return np.arange(3) != self.unwrapped.time % 3


@pytest.mark.parametrize(
    ("toy", "cls"),
    [("grey", contrib.MaskableRolloutBuffer), ("dict", contrib.MaskableDictRolloutBuffer)],
)
def test_maskable_ppo_ends_in_the_same_weights(toy, cls):
    space, wrap = TOYS[toy]
    model = assert_trains_identically(
        sb3_contrib.MaskablePPO, lambda: wrap(sprite_env(space, wrap=Masked)), cls
    )
    assert not model.rollout_buffer.action_masks.all()


def recurrent_model(algorithm, toy, *buffer):
    policy = "MultiInputLstmPolicy" if "dict" in toy else "MlpLstmPolicy"
    network = {"features_extractor_class": TinyExtractor, "net_arch": [8], "lstm_hidden_size": 4}
    options = {"n_steps": 8, "batch_size": 8, "n_epochs": 2, "policy_kwargs": network}
    return new_model(algorithm, toy_env(toy), *buffer, policy=policy, **options)


@pytest.mark.parametrize(
    ("toy", "cls"),
    [("grey", contrib.RecurrentRolloutBuffer), ("dict", contrib.RecurrentDictRolloutBuffer)],
)
def test_recurrent_ppo_ends_in_the_same_weights_across_a_load(toy, cls, tmp_path):
    def run(model):
        model.learn(32).save(tmp_path / "model")
        resumed = type(model).load(tmp_path / "model", env=model.env, device="cpu")
        return resumed.learn(16, reset_num_timesteps=False)

    model = assert_same_weights(
        partial(recurrent_model, contrib.RecurrentPPO, toy, None, {"codec": "zstd/3"}),
        partial(recurrent_model, sb3_contrib.RecurrentPPO, toy),
        run,
    )
    assert type(model.rollout_buffer) is cls
    assert "zstd/3" in [field.codec for field in model.rollout_buffer.stats().fields.values()]


def test_either_recurrent_ppo_loads_the_others_model(tmp_path):
    recurrent_model(sb3_contrib.RecurrentPPO, "grey").save(tmp_path / "theirs")
    ours = contrib.RecurrentPPO.load(tmp_path / "theirs", device="cpu")
    assert type(ours.rollout_buffer) is contrib.RecurrentRolloutBuffer
    ours.save(tmp_path / "ours")
    assert b"torchxb" not in zipfile.ZipFile(tmp_path / "ours.zip").read("data")
    assert sb3_contrib.RecurrentPPO.load(tmp_path / "ours", device="cpu").n_steps == 8


def test_recurrent_ppo_never_allocates_raw_observations():
    env = DummyVecEnv([partial(SpriteEnv, image_space(1, 64, 64))])
    network = {"features_extractor_class": TinyExtractor, "net_arch": [], "lstm_hidden_size": 1}
    build = partial(contrib.RecurrentPPO, "MlpLstmPolicy", env, policy_kwargs=network, device="cpu")
    build()  # imports what it needs
    tracemalloc.start()
    try:
        raw_bytes = build(n_steps=100_000).rollout_buffer.observations.nbytes
        assert tracemalloc.get_traced_memory()[1] < raw_bytes / 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("toy", ["grey", "vector"])
@pytest.mark.parametrize(
    "algorithm",
    [TD3, DDPG, sb3_contrib.QRDQN, sb3_contrib.TQC, sb3_contrib.CrossQ, sb3_contrib.TRPO],
)
def test_other_algorithms_end_in_the_same_weights(algorithm, toy):
    env = partial(toy_env, toy, continuous=algorithm is not sb3_contrib.QRDQN)
    cls = RolloutBuffer if algorithm is sb3_contrib.TRPO else ReplayBuffer
    assert_trains_identically(algorithm, env, cls)


@pytest.mark.slow
def test_only_this_module_needs_sb3_contrib():
    script = (
        "import sys; sys.modules['sb3_contrib'] = None\n"
        "import torchxb.sb3, torchxb.compat; print('imported')\n"
        "import torchxb.sb3.contrib"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "imported\n"
    assert "pip install 'torchxb[contrib]'" in result.stderr
