"""What a user sees of a buffer during training: SB3's log, and ranges in torch's profiler."""

import csv
import runpy
import threading
from collections import Counter

import pytest
import torch
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.logger import configure

from torchxb import TensorBuffer
from torchxb._store import ranges as _ranges
from torchxb.sb3 import BufferStatsCallback, ReplayBuffer, RolloutBuffer
from toys import sprite_stacks, toy_env, transitions

SMALL = {"device": "cpu", "seed": 0, "policy_kwargs": {"net_arch": [4]}}


def logged(model, folder, steps):
    logger = configure(str(folder), ["csv"])
    model.set_logger(logger)
    model.learn(steps, callback=BufferStatsCallback(), log_interval=1)
    logger.close()
    with open(folder / "progress.csv") as file:
        return [
            {key[7:]: float(value) for key, value in row.items() if key.startswith("buffer/")}
            for row in csv.DictReader(file)
        ]


def test_each_off_policy_log_has_the_replay_buffers_size(tmp_path):
    env = toy_env("grey", n_envs=1)
    model = DQN("MlpPolicy", env, buffer_size=1000, replay_buffer_class=ReplayBuffer, **SMALL)
    rows = logged(model, tmp_path, 96)
    items = [row["items"] for row in rows]
    assert len(items) > 5
    assert items == sorted(set(items))
    assert 96 - 15 <= items[-1] <= 96
    for row in rows[1:]:
        assert row["raw_mb"] == pytest.approx(row["items"] * (2 * 4 * 20 * 20 + 20) / 1e6)
        assert row["ratio"] == pytest.approx(row["raw_mb"] / row["held_mb"])
        assert row["held_mb"] < row["projected_mb"]


def test_each_on_policy_log_has_the_full_rollouts_size(tmp_path):
    settings = {"n_steps": 16, "batch_size": 32, "n_epochs": 1, **SMALL}
    model = PPO("MlpPolicy", toy_env("grey"), rollout_buffer_class=RolloutBuffer, **settings)
    rows = logged(model, tmp_path, 96)
    assert [row["items"] for row in rows] == [32, 32, 32]
    assert rows[-1]["held_mb"] == model.rollout_buffer.stats().held_bytes / 1e6


@pytest.mark.parametrize(("algorithm", "fix"), [(DQN, "replay"), (PPO, "rollout")])
def test_the_callback_refuses_sb3s_own_buffer_before_the_first_step(algorithm, fix):
    model = algorithm("MlpPolicy", toy_env("vector"), **SMALL)
    with pytest.raises(TypeError, match=f"needs a torchxb buffer.* as {fix}_buffer_class"):
        model.learn(10, callback=BufferStatsCallback())
    assert model.num_timesteps == 0


def ranges(work):
    with torch.autograd.profiler.profile() as profile:
        work()
    names = [event.name for event in profile.function_events]
    return Counter(name[9:] for name in names if name.startswith("torchxb::"))


def use_replay_buffer(toy):
    env = toy_env(toy)
    buffer = ReplayBuffer(20, env.observation_space, env.action_space, "cpu", env.num_envs)
    for transition in transitions(env, 3):
        buffer.add(*transition)
    buffer.sample(4)
    buffer.sample(4)


@pytest.mark.parametrize("toy", ["grey", "vector", "dict"])
def test_each_call_of_a_replay_buffer_is_one_range(toy):
    assert ranges(lambda: use_replay_buffer(toy)) == {"add": 3, "gather": 2, "decode": 2}


def test_a_tensor_buffer_has_the_same_ranges():
    buffer = TensorBuffer(10)
    assert ranges(lambda: buffer.add(sprite_stacks(1)[0])) == {"add": 1}
    assert ranges(lambda: buffer.sample(2)) == {"gather": 1, "decode": 1}


def test_no_range_is_entered_without_a_profiler(monkeypatch):
    entered = []
    monkeypatch.setattr(_ranges.Range, "around", lambda self, *_: entered.append(self.name))
    use_replay_buffer("grey")
    assert entered == []


def test_a_range_closes_after_an_error():
    env = toy_env("vector")
    buffer = ReplayBuffer(4, env.observation_space, env.action_space, "cpu", env.num_envs)
    obs, *rest = next(transitions(env, 1))

    def work():
        with pytest.raises(ValueError, match="shape"):
            buffer.add(obs[:, :2], *rest)
        buffer.add(obs, *rest)

    assert ranges(work) == {"add": 2}


def test_a_range_in_one_thread_does_not_hide_anothers():
    seen = []

    def look_from_another_thread():
        thread = threading.Thread(target=lambda: seen.append(_ranges.ADD.is_closed))
        thread.start()
        thread.join()
        seen.append(_ranges.ADD.is_closed)

    _ranges.ADD.around(look_from_another_thread)
    assert seen == [True, False]


def test_a_torch_that_renames_the_profilers_flag_still_gets_ranges(monkeypatch):
    monkeypatch.delattr(torch.autograd.profiler, "_is_profiler_enabled")
    module = runpy.run_path(_ranges.__file__)
    assert module["profiler"]._is_profiler_enabled
    assert module["ADD"].around(sum, [1, 2]) == 3
