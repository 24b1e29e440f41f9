"""`compressed(Algorithm)` picks the right buffer, trains alike, and saves what plain SB3 loads."""

import copy
import pickle
import subprocess
import sys
import tracemalloc
from functools import partial

import pytest
import stable_baselines3 as sb3
from sb3_contrib import ARS, QRDQN, TQC, TRPO, CrossQ, MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common import buffers

import torchxb.sb3 as ours
from goals import goal_env
from oracle import assert_same_contents, assert_same_draws
from torchxb.sb3 import compressed, contrib
from toys import SpriteEnv, image_space, sprite_env, toy_env
from training import TinyExtractor, assert_same_weights, new_model

SMALL = {"features_extractor_class": TinyExtractor, "net_arch": [8]}


def model_of(algorithm, toy="grey", wrap=compressed, **options):
    """A small model of `wrap(algorithm)`."""
    is_continuous = issubclass(algorithm, (SAC, TD3, TQC, CrossQ))
    env = (goal_env if toy == "pictures" else toy_env)(toy, continuous=is_continuous)
    if issubclass(algorithm, RecurrentPPO):
        policy = "MultiInputLstmPolicy" if "dict" in toy else "MlpLstmPolicy"
        options |= {"policy": policy, "policy_kwargs": SMALL | {"lstm_hidden_size": 4}}
        options |= {"n_steps": 8, "batch_size": 8, "n_epochs": 2}
    if algorithm is MaskablePPO:
        for inner in env.unwrapped.envs:
            inner.action_masks = partial(masks, inner)
    return new_model(wrap(algorithm), env, **options)


def masks(env: SpriteEnv):
    return [action != env.time % 3 for action in range(3)]


def plain(algorithm):
    return algorithm


def buffer_of(model):
    return getattr(model, "replay_buffer", None) or model.rollout_buffer


HER = {"toy": "pictures", "buffer_class": sb3.HerReplayBuffer}
CASES = [
    (DQN, {}, ours.ReplayBuffer),
    (DQN, {"toy": "dict"}, ours.DictReplayBuffer),
    (DQN, {"n_steps": 3, "gamma": 0.9}, ours.NStepReplayBuffer),
    (DQN, HER | {"buffer_kwargs": {"n_sampled_goal": 2}}, ours.HerReplayBuffer),
    (
        DQN,
        {"optimize_memory_usage": True, "buffer_kwargs": {"handle_timeout_termination": False}},
        ours.ReplayBuffer,
    ),
    (SAC, {"toy": "normalized", "n_steps": 2}, ours.NStepReplayBuffer),
    (TD3, {}, ours.ReplayBuffer),
    (DDPG, {}, ours.ReplayBuffer),
    (QRDQN, {}, ours.ReplayBuffer),
    (TQC, {}, ours.ReplayBuffer),
    (CrossQ, {}, ours.ReplayBuffer),
    (PPO, {}, ours.RolloutBuffer),
    (A2C, {"toy": "dict"}, ours.DictRolloutBuffer),
    (TRPO, {"toy": "float64"}, ours.RolloutBuffer),
    (MaskablePPO, {}, contrib.MaskableRolloutBuffer),
    (MaskablePPO, {"toy": "dict"}, contrib.MaskableDictRolloutBuffer),
    (RecurrentPPO, {}, contrib.RecurrentRolloutBuffer),
    (RecurrentPPO, {"toy": "dict"}, contrib.RecurrentDictRolloutBuffer),
]


@pytest.mark.parametrize(("algorithm", "options", "buffer_class"), CASES)
def test_the_right_buffer_and_the_same_weights(algorithm, options, buffer_class):
    model = assert_same_weights(
        lambda: model_of(algorithm, **options), lambda: model_of(algorithm, wrap=plain, **options)
    )
    assert isinstance(model, algorithm)
    assert type(buffer_of(model)) is buffer_class


def test_n_steps_on_a_dict_space_which_sb3_lacks():
    returns = {"n_steps": 3, "gamma": 0.9}
    by_class = {"buffer_class": ours.ReplayBuffer, "buffer_kwargs": returns, "gamma": 0.9}
    assert_same_weights(
        lambda: model_of(DQN, "dict", **returns), lambda: model_of(DQN, "dict", plain, **by_class)
    )


@pytest.mark.parametrize("algorithm", [DQN, PPO, RecurrentPPO])
def test_sb3_allocates_no_observations(algorithm):
    env = sprite_env(image_space(4, 84, 84))
    size = {"buffer_size": 20_000} if algorithm is DQN else {"n_steps": 10_000, "batch_size": 100}
    policy, small = "MlpPolicy", SMALL
    if algorithm is RecurrentPPO:
        policy, small = "MlpLstmPolicy", SMALL | {"lstm_hidden_size": 4}
    model_of(algorithm)  # The first optimizer imports much of torch, which is slow to trace.
    tracemalloc.start()
    try:
        model = compressed(algorithm)(policy, env, policy_kwargs=small, **size)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < buffer_of(model).observations.nbytes / 20


@pytest.mark.parametrize("algorithm", [DQN, PPO, RecurrentPPO])
def test_options_come_from_the_class_and_then_from_the_model(algorithm, tmp_path):
    kwargs = {"max_bytes": 10**8}
    wrap = partial(compressed, codec="lz4", max_bytes=10**9)
    model = model_of(algorithm, wrap=wrap, buffer_kwargs=kwargs)
    assert buffer_of(model).stats().fields["observations"].codec == "lz4"
    assert buffer_of(model).max_bytes == 10**8
    model.save(tmp_path / "model")
    loaded = buffer_of(compressed(algorithm, codec="gzip").load(tmp_path / "model"))
    assert loaded.stats().fields["observations"].codec.startswith("gzip")
    assert loaded.max_bytes == 10**8


@pytest.mark.parametrize("options", [{}, HER], ids=["usual", "HER"])
@pytest.mark.parametrize("saver", [plain, compressed])
def test_a_loaded_buffer_goes_to_the_directory(saver, options, tmp_path):
    first = model_of(DQN, wrap=saver, **options).learn(40)
    first.save_replay_buffer(tmp_path / "buffer")
    model = model_of(DQN, wrap=partial(compressed, directory=tmp_path), **options)
    model.load_replay_buffer(tmp_path / "buffer", truncate_last_traj=False)
    assert model.replay_buffer.stats().disk_bytes > 0
    assert_same_contents(model.replay_buffer, first.replay_buffer)


@pytest.mark.parametrize("algorithm", [DQN, PPO, RecurrentPPO])
def test_a_saved_model_does_not_need_its_directory(algorithm, tmp_path):
    (directory := tmp_path / "scratch").mkdir()
    model = model_of(algorithm, buffer_kwargs={"directory": directory}).learn(8)
    assert buffer_of(model).stats().disk_bytes > 0
    model.save(tmp_path / "model")
    directory.rmdir()
    loaded = compressed(algorithm).load(tmp_path / "model", model.env).learn(8)
    assert buffer_of(loaded).stats().disk_bytes == 0


def test_the_callers_dict_is_not_changed():
    kwargs = {"codec": "rle", "handle_timeout_termination": False}
    model_of(DQN, n_steps=2, replay_buffer_kwargs=kwargs)
    assert kwargs == {"codec": "rle", "handle_timeout_termination": False}


@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored")  # Plain SB3, loading its own model.
@pytest.mark.parametrize("options", [{}, {"toy": "dict"}, {"n_steps": 3}, HER], ids=str)
def test_a_run_of_plain_sb3_resumes_compressed(options, tmp_path):
    first = model_of(DQN, wrap=plain, **options).learn(40)
    first.save(tmp_path / "model")
    first.save_replay_buffer(tmp_path / "buffer")

    def resumed(algorithm):
        env = model_of(DQN, wrap=plain, **options).learn(40).env  # It is where `first` stopped.
        model = algorithm.load(tmp_path / "model", env, device="cpu", force_reset=False)
        model.load_replay_buffer(tmp_path / "buffer", truncate_last_traj=False)
        return model

    model = assert_same_weights(
        lambda: resumed(compressed(DQN, codec="lz4")),
        lambda: resumed(DQN),
        lambda model: model.learn(16, reset_num_timesteps=False),
    )
    assert type(model.replay_buffer) is getattr(ours, type(first.replay_buffer).__name__)
    assert "lz4" in {field.codec for field in model.replay_buffer.stats().fields.values()}


def test_a_loaded_dict_buffer_keeps_the_models_n_steps(tmp_path):
    first = model_of(DQN, "dict", plain).learn(20)
    first.save_replay_buffer(tmp_path / "buffer")
    model = model_of(DQN, "dict", n_steps=3, gamma=0.5)
    model.load_replay_buffer(tmp_path / "buffer")
    assert_same_contents(model.replay_buffer, first.replay_buffer)
    assert model.replay_buffer.sample(64).discounts.min() == 0.125


class StockSubclass(buffers.ReplayBuffer):
    pass


class OurSubclass(ours.ReplayBuffer):
    pass


def test_a_loaded_custom_buffer_is_kept_with_a_warning(tmp_path):
    model_of(DQN, wrap=plain, buffer_class=StockSubclass).save_replay_buffer(tmp_path / "buffer")
    model = model_of(DQN)
    with pytest.warns(RuntimeWarning, match="StockSubclass is a custom class"):
        model.load_replay_buffer(tmp_path / "buffer")
    assert type(model.replay_buffer) is StockSubclass


def test_a_load_that_fails_leaves_the_buffer(tmp_path):
    model_of(DQN, wrap=plain).learn(20).save_replay_buffer(tmp_path / "buffer")
    model = model_of(DQN, buffer_kwargs={"max_bytes": 100})
    earlier = model.replay_buffer
    with pytest.raises(MemoryError):
        model.load_replay_buffer(tmp_path / "buffer")
    assert model.replay_buffer is earlier


WITHOUT_TORCHXB = """
import pathlib, sys, warnings
sys.modules["torchxb"] = sys.modules["torchxb_kernels"] = None
import sb3_contrib, stable_baselines3
from stable_baselines3.common.envs import BitFlippingEnv

for path in sorted(pathlib.Path().glob("*.zip")):
    name = path.stem.split("-")[1]
    algorithm = getattr(stable_baselines3, name, None) or getattr(sb3_contrib, name)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = algorithm.load(path, BitFlippingEnv(4) if "her" in path.stem else None, "cpu")
    buffer = getattr(model, "replay_buffer", None) or model.rollout_buffer
    print(type(buffer).__name__, getattr(buffer, "n_steps", 1), len(caught))
by_class = {"replay_buffer_class": None, "replay_buffer_kwargs": {}}
print(type(stable_baselines3.DQN.load("by.class", custom_objects=by_class).replay_buffer).__name__)
"""


@pytest.mark.slow
def test_plain_sb3_loads_the_models_where_torchxb_is_absent(tmp_path):
    from stable_baselines3.common.envs import BitFlippingEnv

    def dqn(env="CartPole-v1", **options):
        policy = "MlpPolicy" if isinstance(env, str) else "MultiInputPolicy"
        return compressed(DQN, codec="rle")(policy, env, buffer_size=100, **options)

    lz4 = {"codec": "lz4"}
    cases = {
        "0-DQN": (dqn(replay_buffer_kwargs=lz4), "ReplayBuffer 1 0"),
        "1-DQN": (dqn(n_steps=4), "NStepReplayBuffer 4 0"),
        "2-DQN": (dqn(BitFlippingEnv(4), n_steps=4), "DictReplayBuffer 1 1"),
        "3-DQN": (dqn(optimize_memory_usage=True), "ReplayBuffer 1 0"),
        "4-DQN": (dqn(replay_buffer_class=ours.ReplayBuffer), "ReplayBuffer 1 0"),
        "5-DQN-her": (
            dqn(BitFlippingEnv(4), replay_buffer_class=ours.HerReplayBuffer),
            "HerReplayBuffer 1 0",
        ),
        "6-PPO": (
            compressed(PPO)("MlpPolicy", "CartPole-v1", rollout_buffer_kwargs=lz4),
            "RolloutBuffer 1 0",
        ),
        "7-MaskablePPO": (
            compressed(MaskablePPO)("MlpPolicy", "CartPole-v1"),
            "MaskableRolloutBuffer 1 0",
        ),
        "8-RecurrentPPO": (
            compressed(RecurrentPPO)("MlpLstmPolicy", "CartPole-v1"),
            "RecurrentRolloutBuffer 1 0",
        ),
    }
    for name, (model, _) in cases.items():
        model.save(tmp_path / name)
    by_class = {"replay_buffer_class": ours.ReplayBuffer, "replay_buffer_kwargs": lz4}
    DQN("MlpPolicy", "CartPole-v1", **by_class).save(tmp_path / "by.class")
    command = [sys.executable, "-c", WITHOUT_TORCHXB]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    expected = [line for _, line in cases.values()]
    assert result.stdout.splitlines() == [*expected, "ReplayBuffer"], result.stderr


@pytest.mark.parametrize(
    "options",
    [
        {"n_steps": 3, "gamma": 0.5},
        {"toy": "dict", "n_steps": 3},
        {"optimize_memory_usage": True},
        {"buffer_class": ours.NStepReplayBuffer, "buffer_kwargs": {"n_steps": 2}},
        {"buffer_class": OurSubclass, "n_steps": 3},
        HER | {"buffer_kwargs": {"goal_selection_strategy": "final"}},
    ],
    ids=str,
)
def test_its_own_models_load_with_the_same_kind_of_buffer(options, tmp_path):
    model = model_of(DQN, **options)
    model.save(tmp_path / "model")
    buffer = compressed(DQN).load(tmp_path / "model", model.env).replay_buffer
    assert type(buffer) is type(model.replay_buffer)
    assert buffer._arguments() == model.replay_buffer._arguments()


class Counting(RecurrentPPO):
    def _setup_model(self):
        super()._setup_model()
        self.steps_seen = self.n_steps, self.rollout_buffer.buffer_size


class Derived(compressed(DQN, codec="lz4")):
    pass


def test_subclasses_on_either_side():
    model = model_of(Counting).learn(16)
    assert model.steps_seen == (8, 8)
    assert type(model.rollout_buffer) is contrib.RecurrentRolloutBuffer
    assert type(model_of(contrib.RecurrentPPO).rollout_buffer) is contrib.RecurrentRolloutBuffer
    buffer = model_of(Derived, wrap=partial(compressed, max_bytes=1e9)).replay_buffer
    assert (buffer.stats().fields["observations"].codec, buffer.max_bytes) == ("lz4", 10**9)


@pytest.mark.parametrize("algorithm", [compressed(DQN, codec="lz4"), Derived])
def test_a_model_pickles_as_sb3s_does(algorithm):
    model = algorithm("MlpPolicy", "CartPole-v1", buffer_size=100).learn(20)
    for other in pickle.loads(pickle.dumps(model)), copy.deepcopy(model):
        assert type(other).__mro__[1:] == algorithm.__mro__[1:]
        assert_same_draws(other.replay_buffer, model.replay_buffer)


class LikeSbx(DQN):
    """SBX's algorithms always build a buffer from `replay_buffer_class`, and keep it on the CPU."""

    def _setup_model(self):
        self.replay_buffer = None
        super()._setup_model()


def test_an_algorithm_that_always_builds_its_buffer():
    buffer = model_of(LikeSbx, wrap=partial(compressed, codec="lz4"), n_steps=3).replay_buffer
    assert (buffer.n_steps, buffer.stats().fields["observations"].codec) == (3, "lz4")


class OwnBuffer(PPO):
    def _setup_model(self):
        super()._setup_model()
        self.rollout_buffer = buffers.RolloutBuffer(8, self.observation_space, self.action_space)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: compressed(model_of(DQN, wrap=plain)), TypeError, "takes an algorithm's class"),
        (lambda: compressed(buffers.ReplayBuffer), TypeError, "takes an algorithm's class"),
        (lambda: compressed(ARS), TypeError, "ARS has no buffer"),
        (lambda: compressed(DQN, codec="zip"), ValueError, "zip"),
        (lambda: compressed(DQN, n_steps=3), TypeError, "n_steps"),
        (lambda: model_of(DQN, buffer_kwargs={"codecs": "rle"}), TypeError, "codecs"),
        (lambda: model_of(DQN, buffer_class=StockSubclass), TypeError, "derive it from torchxb's"),
        (lambda: model_of(OwnBuffer), TypeError, "makes its own RolloutBuffer"),
    ],
)
def test_what_is_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()
