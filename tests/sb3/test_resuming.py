"""What `load` and `load_replay_buffer` of a `compressed` algorithm do with the model's buffer."""

import numpy as np
import pytest
import stable_baselines3 as sb3
from stable_baselines3 import DQN, PPO
from stable_baselines3.common import buffers

import torchxb.sb3 as ours
from goals import goal_env
from oracle import assert_same_contents, assert_same_draws, contents
from torchxb import FormatError, TensorBuffer
from torchxb.sb3 import PrioritizedReplayBuffer, compressed
from toys import toy_env
from training import new_model

pytestmark = pytest.mark.filterwarnings("ignore:`n_steps=.` is ignored")


class Subclass(ours.ReplayBuffer): ...


def dqn(buffer_class=None, kwargs=None, toy="grey", options=None, algorithm=None, **arguments):
    env = goal_env("pictures") if buffer_class is sb3.HerReplayBuffer else toy_env(toy)
    algorithm = algorithm or compressed(DQN, **options or {})
    return new_model(algorithm, env, buffer_class, kwargs, **arguments)


def handed_over(saver, model, folder):
    saver.save_replay_buffer(folder / "buffer")
    model.load_replay_buffer(folder / "buffer", truncate_last_traj=False)
    assert_same_contents(model.replay_buffer, saver.replay_buffer)
    return model.replay_buffer


@pytest.mark.parametrize("saved", [{}, {"n_steps": 2}, {"buffer_class": PrioritizedReplayBuffer}])
def test_a_prioritized_model_keeps_its_kind_of_buffer(saved, tmp_path):
    model = dqn(PrioritizedReplayBuffer, {"alpha": 1}, n_steps=3, gamma=0.5)
    buffer = handed_over(dqn(**saved).learn(20), model, tmp_path)
    assert type(buffer) is PrioritizedReplayBuffer
    assert (buffer.alpha, buffer.n_steps, buffer.gamma) == (1, 3, 0.5)


def test_a_dict_model_keeps_its_n_steps(tmp_path):
    buffer = handed_over(dqn(toy="dict").learn(20), dqn(toy="dict", n_steps=3, gamma=0.5), tmp_path)
    assert buffer.sample(64).discounts.min() == 0.125


@pytest.mark.parametrize("options", [{}, {"backend": "numpy"}, {"codec": "lz4"}], ids=str)
@pytest.mark.parametrize("model_class", [None, PrioritizedReplayBuffer])
def test_loaded_priorities_and_beta_are_kept(model_class, options, tmp_path):
    saver = dqn(PrioritizedReplayBuffer).learn(20)
    saver.replay_buffer.update_priorities(range(20), np.arange(20))
    saver.replay_buffer.beta = 0.9
    buffer = handed_over(saver, dqn(model_class, options=options), tmp_path)
    assert_same_draws(buffer, saver.replay_buffer)


@pytest.mark.parametrize("codec", ["auto", "lz4"])
@pytest.mark.parametrize("buffer_class", [None, sb3.HerReplayBuffer, Subclass])
def test_a_loaded_buffer_takes_the_models_options(buffer_class, codec, tmp_path):
    saver = dqn(buffer_class, options={"max_bytes": 1e8}).learn(40)
    options = {"max_bytes": 1e9, "backend": "numpy", "codec": codec, "directory": tmp_path}
    model = dqn(buffer_class, options=options)
    buffer = handed_over(saver, model, tmp_path)
    assert (type(buffer), buffer.max_bytes) == (type(saver.replay_buffer), 10**9)
    stats = buffer.stats()
    assert {field.backend for field in stats.fields.values()} == {"numpy"}
    assert stats.disk_bytes > 0
    is_recoded = codec == "lz4" and buffer_class is not Subclass
    assert ("lz4" in {field.codec for field in stats.fields.values()}) == is_recoded
    model.learn(20)


def test_a_loaded_buffer_over_the_budget_is_refused(tmp_path):
    model = dqn(options={"max_bytes": 100})
    earlier = model.replay_buffer
    with pytest.raises(MemoryError):
        handed_over(dqn().learn(20), model, tmp_path)
    assert model.replay_buffer is earlier


def test_a_model_whose_buffer_was_dropped_loads_another(tmp_path):
    model = dqn(options={"max_bytes": 1e9})
    model.replay_buffer = None
    assert handed_over(dqn(algorithm=DQN).learn(20), model, tmp_path).max_bytes == 10**9


@pytest.mark.parametrize("by_custom_objects", [False, True])
@pytest.mark.parametrize(
    ("replaced", "expected"),
    [
        ({"class": None, "kwargs": {}}, (ours.ReplayBuffer, None, None)),
        ({"class": None}, (ours.ReplayBuffer, None, 10**8)),
        ({"class": buffers.ReplayBuffer}, (ours.ReplayBuffer, None, 10**8)),
        ({"class": ours.ReplayBuffer}, (ours.ReplayBuffer, None, 10**8)),
        ({"class": Subclass}, (Subclass, None, 10**8)),
        ({"class": PrioritizedReplayBuffer}, (PrioritizedReplayBuffer, 0.3, 10**8)),
        ({"kwargs": {}}, (PrioritizedReplayBuffer, 0.6, None)),
        ({}, (PrioritizedReplayBuffer, 0.3, 10**8)),
    ],
)
def test_load_replaces_the_class_and_its_keywords(replaced, expected, by_custom_objects, tmp_path):
    dqn(PrioritizedReplayBuffer, {"alpha": 0.3, "max_bytes": 1e8}).save(tmp_path / "model")
    given = {f"replay_buffer_{name}": value for name, value in replaced.items()}
    for arguments in {"custom_objects": given} if by_custom_objects else given, {}:
        model = compressed(DQN).load(tmp_path / "model", **arguments)
        buffer = model.replay_buffer
        assert (type(buffer), getattr(buffer, "alpha", None), buffer.max_bytes) == expected
        model.save(tmp_path / "model")


def test_load_replaces_a_rollouts_keywords_and_optimize_memory_usage(tmp_path):
    new_model(compressed(PPO), toy_env("grey"), None, {"max_bytes": 1e8}).save(tmp_path / "ppo")
    model = compressed(PPO).load(tmp_path / "ppo", rollout_buffer_kwargs={})
    assert model.rollout_buffer.max_bytes is None
    dqn(optimize_memory_usage=True).save(tmp_path / "dqn")
    for given, expected in ("optimize_memory_usage", False), ("replay_buffer_kwargs", True):
        model = compressed(DQN).load(tmp_path / "dqn", **{given: {} if expected else False})
        assert model.replay_buffer.optimize_memory_usage is expected


@pytest.mark.parametrize(
    ("buffer_class", "toy"),
    [
        (buffers.ReplayBuffer, "grey"),
        (buffers.NStepReplayBuffer, "grey"),
        (buffers.DictReplayBuffer, "dict"),
    ],
)
def test_a_class_of_sb3_takes_the_models_n_steps_too(buffer_class, toy, tmp_path):
    model = dqn(buffer_class, toy=toy, n_steps=5, gamma=0.5)
    model.save(tmp_path / "model")
    for buffer in model.replay_buffer, compressed(DQN).load(tmp_path / "model").replay_buffer:
        assert (buffer.n_steps, buffer.gamma) == (5, 0.5)


@pytest.mark.parametrize("algorithm", [DQN, None], ids=["plain", "compressed"])
@pytest.mark.parametrize(("saved", "wanted"), [(1, 5), (3, 5), (5, 1)])
def test_a_loaded_buffer_takes_the_models_n_steps_and_gamma(saved, wanted, algorithm, tmp_path):
    saver = dqn(algorithm=algorithm, n_steps=saved).learn(20)
    buffer = handed_over(saver, dqn(n_steps=wanted, gamma=0.5), tmp_path)
    expected = dqn(algorithm=DQN, n_steps=wanted, gamma=0.5).replay_buffer
    vars(expected).update({name: np.array(value) for name, value in contents(buffer).items()})
    assert_same_draws(buffer, expected, lambda each: each.sample(64)[:5])


def test_an_n_step_subclass_takes_a_one_step_pickle(tmp_path):
    cls = type("Mine", (ours.NStepReplayBuffer,), {})
    buffer = handed_over(dqn(algorithm=DQN).learn(20), dqn(cls, n_steps=5, gamma=0.5), tmp_path)
    assert (type(buffer), buffer.n_steps, buffer.gamma) == (cls, 5, 0.5)


def test_a_buffer_with_no_n_step_returns_is_refused_by_an_n_step_model(tmp_path):
    with pytest.raises(ValueError, match="the model has n_steps=3"):
        handed_over(dqn(sb3.HerReplayBuffer), dqn(n_steps=3), tmp_path)


@pytest.mark.filterwarnings("ignore:The last trajectory")
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"toy": "dict"},
        {"n_steps": 3},
        *(
            {"buffer_class": cls}
            for cls in (sb3.HerReplayBuffer, PrioritizedReplayBuffer, Subclass)
        ),
    ],
    ids=str,
)
def test_load_replay_buffer_reads_what_save_wrote(arguments, tmp_path):
    saver = dqn(**arguments).learn(40)
    saver.replay_buffer.save(tmp_path / "buffer.zip")
    saver.save_replay_buffer(tmp_path / "buffer.pkl")
    models = [dqn(**arguments, options={"max_bytes": 1e9}) for _ in range(2)]
    for model, name in zip(models, ("buffer.zip", "buffer.pkl"), strict=True):
        model.load_replay_buffer(tmp_path / name)
        assert type(model.replay_buffer) is type(saver.replay_buffer)
        assert model.replay_buffer.max_bytes == 10**9
    assert_same_draws(*(model.replay_buffer for model in models))


def test_load_replay_buffer_names_another_kind_of_file(tmp_path):
    TensorBuffer(3).save(tmp_path / "buffer")
    with pytest.raises(FormatError, match="holds a TensorBuffer, not an SB3 replay buffer"):
        dqn().load_replay_buffer(tmp_path / "buffer")
